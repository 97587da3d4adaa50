"""Accounting for Gaussian releases, sampled or not, and a budget that several fits share."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
