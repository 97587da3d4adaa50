"""Reading data files and saved objects, and writing a model for other programs."""

from refimpl.io.onnx import export_onnx
from refimpl.io.saved import load

__all__ = ["export_onnx", "load"]
