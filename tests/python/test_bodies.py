"""Runs the cases of the Rust operator tests in onnxruntime.

`QAT_DUMP_CASES=FOLDER cargo test -p qat-runtime` writes the cases, and these tests read the same variable. In each
case, `source.onnx` is the node as a user's model has it, and `training.onnx` is its expansion and gradient, with
function bodies in place of our kernels. Both must give the numbers that our runtime got, which `values.onnx` holds.
"""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi.onnxruntime_pybind11_state import Fail
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

from tests.python.support.peer import outputs_of

FOLDER = os.environ.get("QAT_DUMP_CASES")
# onnxruntime's messages for valid ONNX that it lacks: the newest opset, and LRN with an even size.
BEYOND_ONNXRUNTIME = ("ValidateOpsetForDomain", "size_ % 2 == 1")

pytestmark = pytest.mark.skipif(not FOLDER, reason="QAT_DUMP_CASES names no folder")


def dumped(file_name):
    """Returns the file of this name in each case, as parameters."""
    paths = sorted(Path(FOLDER).glob(f"*/{file_name}")) if FOLDER else []
    return [pytest.param(path, id=path.parent.name) for path in paths]


def our_values(path):
    """Reads the inputs of a case, and what our runtime computed from them."""
    graph = onnx.load(path.with_name("values.onnx")).graph
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}


def assert_same(ours, theirs):
    for name, value in theirs.items():
        np.testing.assert_allclose(ours[name], value, rtol=1e-4, atol=1e-4, err_msg=name, strict=True)


def test_cases_were_dumped():
    assert dumped("source.onnx")
    assert dumped("training.onnx")


@pytest.mark.parametrize("path", dumped("source.onnx"))
def test_source_gives_our_values(path):
    ours = our_values(path)
    try:
        theirs = outputs_of(path, ours, optimized=False)
    except NoKernel:
        pytest.skip("onnxruntime has no kernel for the source")
    except Fail as error:
        if not any(refusal in str(error) for refusal in BEYOND_ONNXRUNTIME):
            raise
        reference = ReferenceEvaluator(str(path))
        feeds = {name: ours[name] for name in reference.input_names}
        theirs = dict(zip(reference.output_names, reference.run(None, feeds)))
    assert_same(ours, theirs)


@pytest.mark.parametrize("path", dumped("training.onnx"))
def test_training_graph_gives_our_values(path):
    onnx.checker.check_model(path)
    ours = our_values(path)
    assert_same(ours, outputs_of(path, ours, optimized=False))
