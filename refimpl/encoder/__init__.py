"""Noise that a client adds to its vectors, and a network that repairs the damage."""

from refimpl.encoder.codebook.noise import CodebookNoise
from refimpl.encoder.codebook.shares import Shares
from refimpl.encoder.noise_layer import NoiseLayer
from refimpl.encoder.privacy_encoder import PrivacyEncoder

__all__ = ["CodebookNoise", "NoiseLayer", "PrivacyEncoder", "Shares"]
