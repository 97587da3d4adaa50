"""Differentially private training of a linear head: the estimator, its guards and its reports."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
