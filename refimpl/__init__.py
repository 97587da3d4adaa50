"""Differential privacy on embeddings: one readable reference, tuned for torch and JAX."""

import lazy_loader as _lazy_loader

# The stub beside this file lists the public names. Each is imported when it is first used.
_public, __dir__, _names = _lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _names if name not in ("accounting", "dp_transfer")]


def __getattr__(name: str) -> object:
    if name != "__version__":
        return _public(name)
    from importlib.metadata import version  # nearly as slow to import as NumPy

    return version("refimpl")
