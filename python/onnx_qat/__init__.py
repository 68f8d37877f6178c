"""Wins back the accuracy that quantization takes from an ONNX model."""

from onnx_qat._native import __version__
from onnx_qat.errors import Error

__all__ = ["Error", "__version__"]
