"""The API of `onnxruntime.training`, on the same files. A script for that needs only its imports changed.

`artifacts` generates graphs and a checkpoint, and `api` trains with them. `onnxblock` builds custom losses and
optimizers, and is the one part that needs the package `onnx`.
"""

from onnx_qat.training import api, artifacts, onnxblock

__all__ = ["api", "artifacts", "onnxblock"]
