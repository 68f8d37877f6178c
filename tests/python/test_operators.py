"""Runs ONNX's own operator tests through `qat run`. Each must pass, except those that REFUSED lists."""

import subprocess
import warnings
from dataclasses import dataclass

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

from tests.python.support.arrays import Arrays

OPERATORS = set(
    """
Abs Add And ArgMax ArgMin Attention AveragePool BatchNormalization Ceil Clip Concat ConstantOfShape Conv ConvTranspose
Cos CumSum DepthToSpace DequantizeLinear Div Dropout Einsum Elu Equal Erf Exp Expand Flatten Floor Gather
GatherElements GatherND Gelu Gemm GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual GroupNormalization GRU
HardSigmoid HardSwish Identity InstanceNormalization IsNaN LayerNormalization LeakyRelu Less LessOrEqual Log
LogSoftmax LSTM MatMul Max MaxPool Mean Min Mish Mod Mul Neg Not Or Pad Pow PRelu QuantizeLinear Range Reciprocal
ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Relu Reshape Resize RMSNormalization RotaryEmbedding
Round ScatterND Shape Sigmoid Sign Sin Size Slice Softmax Softplus SpaceToDepth Split Sqrt Squeeze Sub Sum Tanh Tile
Transpose Trilu Unsqueeze Where
""".split()
)
TYPES = {np.dtype(name) for name in ("float32", "int64", "int32", "bool", "uint8", "int8")}
# The operators whose later inputs decide a shape. Exporters store those as initializers, so the cases do too.
SHAPING = {"CumSum", "Expand", "Pad", "Reshape", "Resize", "Slice", "Split", "Squeeze", "Tile", "Trilu", "Unsqueeze"}
# The oldest opset that qat reads. The operators of older cases did not change before it.
MIN_OPSET = 10
# The cases that `qat run` must refuse, with a message that names the operator.
REFUSED = {
    # ONNX and onnxruntime disagree on its divisor.
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    # The shape of their result depends on the values of the inputs.
    "test_constantofshape_float_ones",
    "test_constantofshape_int_shape_zero",
    "test_constantofshape_int_zeros",
    "test_range_float_type_positive_delta",
    "test_range_int32_type_negative_delta",
}


@dataclass
class Case:
    """A model of one node, its inputs, and the outputs that ONNX expects."""

    name: str
    model: onnx.ModelProto
    feeds: Arrays
    expected: Arrays

    @property
    def operator(self):
        return self.model.graph.node[0].op_type


def narrow_to_float32(graph, arrays):
    """Declares a graph's float64 inputs and outputs as float32, and returns the arrays cast alike."""
    for info in (*graph.input, *graph.output):
        if info.type.tensor_type.elem_type == onnx.TensorProto.DOUBLE:
            info.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    return [np.float32(array) if array.dtype == np.float64 else array for array in arrays]


def adapted(original):
    """Rewrites a case of ONNX's as an exporter would write it. Returns None unless it is one node on plain tensors."""
    model = original.model
    graph = model.graph
    inputs, outputs = original.data_sets[0]
    if len(graph.node) != 1 or not inputs or "training" in original.name:
        return None
    operator = graph.node[0].op_type
    if operator not in OPERATORS:
        return None
    if operator == "Einsum":
        inputs = narrow_to_float32(graph, inputs)
        outputs = narrow_to_float32(graph, outputs)
    if not all(isinstance(array, np.ndarray | np.generic) and array.dtype in TYPES for array in (*inputs, *outputs)):
        return None

    if model.opset_import[0].version < MIN_OPSET:
        model.opset_import[0].version = MIN_OPSET
        model.ir_version = 5
    feeds = {info.name: np.asarray(array) for info, array in zip(graph.input, inputs)}
    if operator in SHAPING or operator.startswith("Reduce"):
        for info in graph.input[1:]:
            graph.initializer.append(numpy_helper.from_array(feeds.pop(info.name), info.name))
        del graph.input[1:]
    expected = {info.name: array for info, array in zip(graph.output, outputs)}
    return Case(original.name, model, feeds, expected)


def all_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        originals = collect_testcases(None)
    return [case for case in map(adapted, originals) if case is not None]


CASES = all_cases()


def qat_run(binaries, case, folder):
    """Runs a case, whose outputs go to out.npz in the folder."""
    onnx.save(case.model, folder / "model.onnx")
    np.savez(folder / "in.npz", **case.feeds)
    command = [binaries.folder / "qat", "run", "model.onnx", "--data", "in.npz", "--out", "out.npz"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60)


def case_id(case):
    return f"{case.operator}-{case.name}"


def test_the_lists_name_only_what_has_cases():
    assert {case.operator for case in CASES} == OPERATORS
    assert REFUSED <= {case.name for case in CASES}


@pytest.mark.parametrize("case", [case for case in CASES if case.name not in REFUSED], ids=case_id)
def test_outputs_are_as_expected(binaries, tmp_path, case):
    done = qat_run(binaries, case, tmp_path)
    assert done.returncode == 0, done.stderr
    actual = np.load(tmp_path / "out.npz")
    for name, expected in case.expected.items():
        assert actual[name].shape == expected.shape
        assert actual[name].dtype == expected.dtype
        assert np.allclose(actual[name], expected, rtol=1e-3, atol=1e-5, equal_nan=True), name


@pytest.mark.parametrize("case", [case for case in CASES if case.name in REFUSED], ids=case_id)
def test_refusal_names_the_operator(binaries, tmp_path, case):
    done = qat_run(binaries, case, tmp_path)
    assert done.returncode == 1, done.stderr
    assert case.operator in done.stderr
