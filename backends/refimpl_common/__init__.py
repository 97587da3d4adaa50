"""What a fit needs on any array library beyond its algorithm: blocks, streams, threads, workers."""

import refimpl  # noqa: F401  # its estimators import this package's modules, so it must go first
