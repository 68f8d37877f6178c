"""Finds the onnxruntime in which results are checked."""

import importlib.util
from pathlib import Path

from onnx_qat import _native


def suggest_installed_onnxruntime() -> None:
    """Names the library of the package `onnxruntime`, if that is installed. It does not import the package."""
    try:
        package = importlib.util.find_spec("onnxruntime")
    except ValueError:
        return
    if package is None or package.origin is None:
        return
    folder = Path(package.origin).parent / "capi"
    for library in (*folder.glob("libonnxruntime.*"), *folder.glob("onnxruntime.dll")):
        _native.suggest_onnxruntime(library)
