"""Runs ONNX's own operator tests through `qat run`: python check_operators.py BIN_FOLDER [OPERATOR ...]

Needs numpy and onnx. A case passes, is refused (exit 1 with a message that names the operator), or fails.
Holds when nothing fails and at least 90% pass.
"""

import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

# Arrays by name. numpy's stubs refuse `**arrays` in savez unless the values are Any.
Arrays = dict[str, Any]

OPERATORS = set(
    """
Abs Add And ArgMax ArgMin Attention AveragePool BatchNormalization Cast CastLike Ceil Clip Concat Constant
ConstantOfShape Conv ConvTranspose Cos CumSum DepthToSpace DequantizeLinear Div Dropout Einsum Elu Equal Erf Exp
Expand Flatten Floor Gather GatherElements GatherND Gelu Gemm GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual
GroupNormalization GRU HardSigmoid HardSwish Identity InstanceNormalization IsNaN LayerNormalization LeakyRelu Less
LessOrEqual Log LogSoftmax LSTM MatMul Max MaxPool Mean Min Mish Mod Mul Neg Not Or Pad Pow PRelu QuantizeLinear Range
Reciprocal ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Relu Reshape Resize RMSNormalization
RotaryEmbedding Round ScatterND Shape Sigmoid Sign Sin Size Slice Softmax Softplus SpaceToDepth Split Sqrt Squeeze Sub
Sum Tanh Tile Transpose Trilu Unsqueeze Where
""".split()
)
TYPES = {np.dtype(name) for name in ("float32", "int64", "int32", "bool", "uint8", "int8")}
# Inputs that decide a shape. Exporters store them as initializers, so the cases are rewritten that way.
SHAPING = {"CumSum", "Expand", "Pad", "Reshape", "Resize", "Slice", "Split", "Squeeze", "Tile", "Trilu", "Unsqueeze"}


def cases(operators: set[str]) -> Iterator[tuple[str, onnx.ModelProto, Arrays, Arrays]]:
    """Yields (name, model, feeds, expected outputs) for each single-node case on ordinary tensors."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        everything: list[Any] = collect_testcases(None)
    for case in everything:
        graph, (inputs, outputs) = case.model.graph, case.data_sets[0]
        if len(graph.node) != 1 or graph.node[0].op_type not in operators or not inputs or "training" in case.name:
            continue
        if graph.node[0].op_type == "Einsum":  # its cases are in float64
            inputs, outputs = (
                [np.float32(a) if a.dtype == np.float64 else a for a in arrays] for arrays in (inputs, outputs)
            )
            for info in (*graph.input, *graph.output):
                if info.type.tensor_type.elem_type == onnx.TensorProto.DOUBLE:
                    info.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
        if not all(isinstance(a, np.ndarray | np.generic) and a.dtype in TYPES for a in (*inputs, *outputs)):
            continue
        if case.model.opset_import[0].version < 10:  # the oldest that the product reads; these operators did not change
            case.model.opset_import[0].version, case.model.ir_version = 10, 5
        feeds = {info.name: np.asarray(array) for info, array in zip(graph.input, inputs)}
        if graph.node[0].op_type in SHAPING or graph.node[0].op_type.startswith("Reduce"):
            graph.initializer.extend(
                numpy_helper.from_array(feeds.pop(info.name), info.name) for info in graph.input[1:]
            )
            del graph.input[1:]
        yield case.name, case.model, feeds, dict(zip((info.name for info in graph.output), outputs))


def verdict(qat: Path, folder: Path, model: onnx.ModelProto, feeds: Arrays, expected: Arrays) -> tuple[str, str]:
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "in.npz", **feeds)
    (folder / "out.npz").unlink(missing_ok=True)
    done = subprocess.run(
        [qat, "run", folder / "model.onnx", "--data", folder / "in.npz", "--out", folder / "out.npz"],
        capture_output=True,
        text=True,
        timeout=60,
    )
    if done.returncode:
        named = done.returncode == 1 and model.graph.node[0].op_type in done.stderr
        return "refused" if named else "failed", done.stderr.strip()[-160:]
    actual = np.load(folder / "out.npz")
    for name, value in expected.items():
        if name not in actual or actual[name].shape != value.shape or actual[name].dtype != value.dtype:
            return "failed", f"{name} is missing, or has another shape or type"
        if not np.allclose(actual[name], value, rtol=1e-3, atol=1e-5, equal_nan=True):
            return "failed", f"{name} has wrong values"
    return "passed", ""


def main(binaries: str | Path, operators: set[str]) -> int:
    counts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        for name, model, feeds, expected in cases(operators):
            result, detail = verdict(Path(binaries) / "qat", Path(scratch), model, feeds, expected)
            counts[result] += 1
            if result != "passed":
                print(f"{name} {result}: {detail}")
    print(f"{counts['passed']} passed, {counts['failed']} failed, {counts['refused']} skipped")
    return int(counts["failed"] > 0 or counts["passed"] < 0.9 * max(counts.total(), 1))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], set(sys.argv[2:]) or OPERATORS))
