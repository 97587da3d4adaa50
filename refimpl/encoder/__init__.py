"""Noise on the client, and the network that wins back its utility."""

from refimpl.encoder.noise_layer import NoiseLayer
from refimpl.encoder.privacy_encoder import PrivacyEncoder

__all__ = ["NoiseLayer", "PrivacyEncoder"]
