"""refimpl's torch backend, which the reference loads on first use, and its `torch.nn` classes."""

from refimpl_torch.removal.strategy import LastKCertifiedRemoval, Strategy

__all__ = ["LastKCertifiedRemoval", "Strategy"]
