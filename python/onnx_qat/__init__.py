"""Wins back the accuracy that quantization takes from an ONNX model.

    result = onnx_qat.finetune("float.onnx", data=loader, out="trained.onnx", weights="int4")

`quantize`, `finetune`, `evaluate` and `inspect` do what the commands do, and their keywords are the flags' names with
underscores. `onnx_qat.training` takes the place of `onnxruntime.training`.
"""

import importlib
from typing import TYPE_CHECKING

from onnx_qat._native import __version__
from onnx_qat.errors import Error

__all__ = ["Error", "Result", "__version__", "evaluate", "finetune", "inspect", "quantize"]

if TYPE_CHECKING:
    from onnx_qat._jobs import Result, evaluate, finetune, inspect, quantize
else:
    # The commands start through this package too, and would otherwise wait for numpy.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'onnx_qat' has no attribute '{name}'")
        return getattr(importlib.import_module("onnx_qat._jobs"), name)

    def __dir__() -> list[str]:
        return [*__all__, "errors"]
