"""Runs the operator tests' cases in onnxruntime: python check_bodies.py FOLDER

`QAT_DUMP_CASES=FOLDER cargo test -p qat-runtime` writes the cases. In each, `source.onnx` is the node as a user's
model has it, and `training.onnx` is its expansion and gradient, with function bodies in place of our kernels. Both
must give the numbers that our runtime got. A source that onnxruntime has no kernel for is skipped.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from check_corpus import run_in_onnxruntime
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi.onnxruntime_pybind11_state import Fail
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

# Its messages for valid ONNX that it lacks: the newest opset, and LRN with an even size.
BEYOND_ONNXRUNTIME = ("ValidateOpsetForDomain", "size_ % 2 == 1")


def run(path: Path, values: dict[str, np.ndarray]) -> dict[str, Any]:
    """Runs in onnxruntime, or in ONNX's reference for a source that onnxruntime does not load."""
    try:
        return run_in_onnxruntime(path, values)
    except Fail as error:
        if path.stem != "source" or not any(refusal in str(error) for refusal in BEYOND_ONNXRUNTIME):
            raise
    reference = ReferenceEvaluator(str(path))
    feeds = {name: values[name] for name in reference.input_names}
    return dict(zip(reference.output_names, reference.run(None, feeds)))


def check(path: Path) -> None:
    values = {t.name: numpy_helper.to_array(t) for t in onnx.load(path.with_name("values.onnx")).graph.initializer}
    if path.stem == "training":
        onnx.checker.check_model(path)
    for name, theirs in run(path, values).items():
        np.testing.assert_allclose(values[name], theirs, rtol=1e-4, atol=1e-4, err_msg=name, strict=True)


def main(folder: Path) -> int:
    ort.set_default_logger_severity(4)
    passed = failed = skipped = 0
    for path in sorted([*folder.glob("*/source.onnx"), *folder.glob("*/training.onnx")]):
        try:
            check(path)
            passed += 1
        except Exception as error:
            if isinstance(error, NoKernel) and path.stem == "source":
                skipped += 1
            else:
                failed += 1
                print(f"{path.parent.name}/{path.name}: {' '.join(str(error).split())[:400]}")
    print(f"{passed} passed, {failed} failed, {skipped} skipped")
    return int(failed > 0 or passed == 0)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
