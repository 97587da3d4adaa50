from .codebook_noise import CodebookNoise, Shares
from .noise_layer import NoiseLayer
from .privacy_encoder import PrivacyEncoder

__all__ = ["CodebookNoise", "NoiseLayer", "PrivacyEncoder", "Shares"]
