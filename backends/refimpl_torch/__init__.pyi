from .gradients import clipped_gradient_sum
from .last_k.certified_removal import LastKCertifiedRemoval, Strategy
from .nn import (
    CodebookNoise,
    NoiseLayer,
    PostProcessor,
    PrivacyEncoder,
    PrivacyEncoderConfig,
    ResidualMLPBlock,
)
from .text.audit import audit_encoder
from .text.client import TextClient
from .text.training import train_encoder

__all__ = [
    "CodebookNoise",
    "LastKCertifiedRemoval",
    "NoiseLayer",
    "PostProcessor",
    "PrivacyEncoder",
    "PrivacyEncoderConfig",
    "ResidualMLPBlock",
    "Strategy",
    "TextClient",
    "audit_encoder",
    "clipped_gradient_sum",
    "train_encoder",
]
