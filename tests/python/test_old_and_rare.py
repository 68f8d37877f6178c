"""Models of old opsets and with rare operators: they run, quantize and train as onnxruntime computes them."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node

from tests.python.support.graphs import float_model
from tests.python.support.peer import count_operators, outputs_of

RANDOM = np.random.default_rng(0)
MICROSOFT = "com.microsoft"


def normal(*shape, deviation=0.3):
    return RANDOM.normal(0, deviation, shape).astype(np.float32)


def node(kind, *others, **attributes):
    """The node under test, which makes `out` of the images `h`."""
    return [make_node(kind, ["h", *others], ["out"], **attributes)]


def statistics(*shape):
    return {"g": 1 + normal(*shape), "b": normal(*shape), "m": normal(*shape), "v": 1 + normal(*shape) ** 2}


# Each case has its opset, its nodes and their constants. `h` has the shape [n, 4, 6, 6], and `out` has 4 channels.
CASES = {
    "nearest_7": (7, node("Upsample", scales=[1.0, 1.0, 2.0, 1.5]), {}),
    "linear_9": (9, node("Upsample", "s", mode="linear"), {"s": np.array([1, 1, 2, 3], np.float32)}),
    "slice": (8, node("Slice", starts=[1, -4], ends=[100, -1], axes=[2, 3]), {}),
    "slice_without_axes": (9, node("Slice", starts=[0, 0, 2], ends=[1000, 4, 5]), {}),
    "pad": (7, node("Pad", pads=[0, 0, 1, 2, 0, 0, 0, 1], value=0.5), {}),
    "clip": (7, node("Clip", min=-0.2, max=1.0), {}),
    "top_k": (9, [make_node("TopK", ["h"], ["out", "where"], k=3, axis=2)], {}),
    "dropout": (7, [make_node("Dropout", ["h"], ["out", "mask"], ratio=0.4)], {}),
    "spatial": (7, node("BatchNormalization", *"gbmv", spatial=1), statistics(4)),
    "not_spatial": (7, node("BatchNormalization", *"gbmv", spatial=0), statistics(4, 6, 6)),
    "softmax": (7, node("Softmax", axis=2), {}),
    "image_scaler": (7, node("ImageScaler", scale=0.5, bias=[0.1, -0.2, 0.3, 0.0]), {}),
    "affine": (8, node("Affine", alpha=2.0, beta=0.5), {}),
    "scale": (8, node("Scale", scale=2.0), {}),
    "scaled_tanh": (8, node("ScaledTanh", alpha=2.0, beta=0.5), {}),
    "softplus": (8, node("ParametricSoftplus", alpha=2.0, beta=0.5), {}),
    "crop": (8, node("Crop", border=[1, 2, 0, 1]), {}),
    "crop_to_size": (8, node("Crop", border=[1, 2, 0, 0], scale=[3, 4]), {}),
    "mean_variance": (8, node("MeanVarianceNormalization", across_channels=1), {}),
    "mean_alone": (8, node("MeanVarianceNormalization", normalize_variance=0), {}),
    "fused_clip": (
        13,
        node("FusedConv", "w", "b", domain=MICROSOFT, activation="Clip", activation_params=[0.0, 1.0]),
        {"w": normal(4, 4, 3, 3), "b": normal(4)},
    ),
    "fused_sum": (
        10,
        node("FusedConv", "w", "b", "h", domain=MICROSOFT, activation="LeakyRelu", activation_params=[0.3]),
        {"w": normal(4, 4, 1, 1), "b": normal(4)},
    ),
    "grid_sample": (
        16,
        [make_node("Conv", ["h", "w"], ["flow"]), make_node("Transpose", ["flow"], ["grid"], perm=[0, 2, 3, 1])]
        + node("GridSample", "grid", mode="bilinear", padding_mode="border"),
        {"w": normal(2, 4, 1, 1, deviation=0.1)},
    ),
    "deformable": (
        19,
        [make_node("Conv", ["h", "moves"], ["offsets"])] + node("DeformConv", "w", "offsets", "b", pads=[1] * 4),
        {"moves": normal(18, 4, 1, 1), "w": normal(4, 4, 3, 3), "b": normal(4)},
    ),
}


def distance(ours, theirs):
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


def between_layers(opset, nodes, constants):
    """Puts the nodes between two convolutions. An old model lists its weights as inputs, as IR 3 demands."""
    nodes = [make_node("Conv", ["x", "first"], ["h"]), *nodes, make_node("Conv", ["out", "last"], ["y"])]
    constants = {"first": normal(4, 3, 1, 1), "last": normal(5, 4, 1, 1), **constants}
    is_old = opset < 9
    inputs = {"x": ["n", 3, 6, 6]} | {name: value.shape for name, value in constants.items() if is_old}
    model = float_model("rare", nodes, inputs, {"y": ["n", 5, "a", "b"]}, constants, opset, 3 if is_old else 9)
    if any(each.domain for each in nodes):
        model.opset_import.append(helper.make_opsetid(MICROSOFT, 1))
    return model


def finetuned(binaries, folder, model, x, *flags):
    """Checks `qat run` and `qat finetune` against onnxruntime, and returns the trained model."""
    onnx.save(model, folder / "float.onnx")
    np.savez(folder / "data.npz", x=x)
    expected = outputs_of(model, {"x": x}, optimized=True)["y"]
    binaries.qat("run", "float.onnx", "--data", "data.npz", "--out", "y.npz", cwd=folder)
    assert distance(np.load(folder / "y.npz")["y"], expected) < 1e-5
    binaries.qat("finetune", "float.onnx", "--data", "data.npz", "--steps", 2, "--out", "out.onnx", *flags, cwd=folder)
    trained = onnx.load(folder / "out.onnx")
    onnx.checker.check_model(trained, full_check=True)
    assert [info.name for info in trained.graph.input] == ["x"]
    assert distance(outputs_of(trained, {"x": x}, optimized=True)["y"], expected) < 0.06
    return trained


@pytest.mark.parametrize("name", CASES)
def test_model_runs_quantizes_and_trains(binaries, tmp_path, name):
    model = between_layers(*CASES[name])
    trained = finetuned(binaries, tmp_path, model, normal(32, 3, 6, 6, deviation=1))
    producers = {each.output[0]: each.op_type for each in trained.graph.node}
    layers = [each for each in trained.graph.node if each.op_type.endswith("Conv")]
    assert {producers.get(layer.input[1]) for layer in layers} == {"DequantizeLinear"}


def test_a_fourier_front_end_stays_float_and_fixed(binaries, tmp_path):
    nodes = [
        make_node("Mul", ["x", "fade"], ["faded"]),
        make_node("STFT", ["faded", "step", "window"], ["spectrum"]),
        make_node("ReduceSumSquare", ["spectrum"], ["power"], axes=[3], keepdims=0),
        make_node("MelWeightMatrix", ["bands", "length", "rate", "low", "high"], ["filters"]),
        make_node("MatMul", ["power", "filters"], ["mel"]),
        make_node("Log", ["mel"], ["features"]),
        make_node("MatMul", ["features", "w"], ["y"]),
    ]
    numbers = {"step": 16, "bands": 8, "length": 48, "rate": 8000}
    constants = {name: np.array(value, np.int64) for name, value in numbers.items()}
    constants |= {"low": np.array(200, np.float32), "high": np.array(3900, np.float32), "w": normal(8, 4)}
    constants |= {"fade": 1 + normal(128, 1), "window": np.hanning(48).astype(np.float32)}
    model = float_model("speech", nodes, {"x": ["n", 128, 1]}, {"y": ["n", 6, 4]}, constants)
    trained = finetuned(binaries, tmp_path, model, normal(64, 128, 1))

    counts = count_operators(trained.graph)
    assert counts["STFT"] == counts["MelWeightMatrix"] == 1
    quantized = {each.input[0] for each in trained.graph.node if each.op_type == "QuantizeLinear"}
    assert not quantized & {"x", "faded", "spectrum", "power", "filters", "mel"}
    floats = [tensor for tensor in trained.graph.initializer if tensor.data_type == TensorProto.FLOAT]
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in floats}
    assert "w" not in stored
    assert all(np.array_equal(stored[name], constants[name]) for name in ("fade", "window"))
