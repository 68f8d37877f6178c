"""Compares packed weights with onnxruntime: MatMulNBits and GatherBlockQuantized, before and after training."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from tests.python.support.arrays import first, relative_error
from tests.python.support.peer import outputs_of

ROWS = 24
WIDTH = 96
BLOCK_SIZE = 32
BLOCKS = WIDTH // BLOCK_SIZE


def model_of(nodes, constants):
    """Builds a model from `ids` to `y`."""
    graph = helper.make_graph(
        nodes,
        "packed",
        [helper.make_tensor_value_info("ids", TensorProto.INT64, ["batch"])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["batch", None])],
        constants,
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def random_scales(rng, bits):
    """Returns scales of both signs."""
    return numpy_helper.from_array((rng.normal(size=(ROWS, BLOCKS)) / 2 ** (bits + 1)).astype(np.float32), "scales")


def tied_table(bits, has_zero_points):
    """Builds a lookup and a product that read the same bytes, as onnxruntime-genai's builder ties them."""
    rng = np.random.default_rng(bits)
    constants = [
        numpy_helper.from_array(rng.integers(0, 256, (ROWS, BLOCKS, BLOCK_SIZE * bits // 8), np.uint8), "table"),
        numpy_helper.from_array(np.array([ROWS, -1]), "shape"),
        random_scales(rng, bits),
    ]
    parameters = ["scales"]
    if has_zero_points:
        zeros = rng.integers(0, 256, (ROWS, -(-BLOCKS * bits // 8)), np.uint8)
        constants.append(numpy_helper.from_array(zeros, "zeros"))
        parameters.append("zeros")
    shared = {"domain": "com.microsoft", "bits": bits, "block_size": BLOCK_SIZE}
    nodes = [
        helper.make_node("Reshape", ["table", "shape"], ["rows"]),
        helper.make_node("GatherBlockQuantized", ["rows", "ids", *parameters], ["h"], **shared),
        helper.make_node("MatMulNBits", ["h", "table", *parameters], ["y"], K=WIDTH, N=ROWS, **shared),
    ]
    return model_of(nodes, constants)


def four_bit_table(dtype, has_zero_points):
    """Builds a lookup in a table of ONNX's own 4-bit integers."""
    rng = np.random.default_rng(0)

    def levels(name, columns):
        return helper.make_tensor(name, dtype, [ROWS, columns], rng.bytes(ROWS * columns // 2), raw=True)

    constants = [levels("table", WIDTH), random_scales(rng, 4)]
    if has_zero_points:
        constants.append(levels("zeros", BLOCKS))
    inputs = ["table", "ids", *(constant.name for constant in constants[1:])]
    lookup = helper.make_node("GatherBlockQuantized", inputs, ["y"], domain="com.microsoft", block_size=BLOCK_SIZE)
    return model_of([lookup], constants)


MODELS = [
    pytest.param(build(kind, has_zero_points), id=f"{build.__name__}-{kind}-{has_zero_points}")
    for build, kinds in ((tied_table, (2, 4, 8)), (four_bit_table, (TensorProto.INT4, TensorProto.UINT4)))
    for kind in kinds
    for has_zero_points in (False, True)
]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("flags", [[], ["--freeze", "table"]], ids=["levels", "scales"])
def test_onnxruntime_agrees_before_and_after_training(binaries, tmp_path, model, flags):
    ids = {"ids": np.arange(ROWS)}
    before = first(outputs_of(model, ids, optimized=True))
    target = 1.2 * before
    onnx.save(model, tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", **ids, target=target)
    folder = tmp_path / "artifacts"
    binaries.qat_gen(tmp_path / "model.onnx", "--out", folder, "--loss", "mse", "--learn-scales", *flags)
    onnx.checker.check_model(folder / "training_model.onnx")
    binaries.qat("train", folder, "--data", "data.npz", "--steps", 40, "--lr", 0.01, cwd=tmp_path)
    binaries.qat("export", folder, "--out", "trained.onnx", cwd=tmp_path)

    for name in ("model.onnx", "trained.onnx"):
        binaries.qat("run", name, "--data", "data.npz", "--out", "y.npz", cwd=tmp_path)
        theirs = first(outputs_of(tmp_path / name, ids, optimized=True))
        np.testing.assert_allclose(np.load(tmp_path / "y.npz")["y"], theirs, rtol=1e-4, atol=1e-5)
    assert relative_error(theirs, target) < 0.8 * relative_error(before, target)
