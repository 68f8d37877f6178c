"""Compares models in QOperator form and with dynamic quantization with onnxruntime, before and after training."""

import re
import warnings
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnxruntime.quantization import QuantType

from tests.python.support import integer_models as models
from tests.python.support.arrays import first, relative_error
from tests.python.support.integer_models import CLASSES, Network, dynamic, optimized, qoperator
from tests.python.support.peer import count_operators, outputs_of, run_session, session

# A rounding that falls the other way moves a few results by one level, which is about 1% of their size.
TOLERANCE = 3e-3
EVERY_OPTIMIZATION = ort.GraphOptimizationLevel.ORT_ENABLE_ALL

# Each case has a network, a way to quantize it, and the operators that this must give.
CASES = {
    "qoperator": (
        models.residual_cnn,
        qoperator(),
        "QLinearConv QLinearAdd QLinearMul QLinearSigmoid QLinearLeakyRelu QLinearConcat QLinearAveragePool "
        "QLinearGlobalAveragePool QGemm QLinearSoftmax",
    ),
    "qoperator-per-channel": (models.residual_cnn, qoperator(per_channel=True), "QLinearConv QGemm"),
    "qoperator-channels-last": (models.residual_cnn, optimized(qoperator(), EVERY_OPTIMIZATION), "NhwcMaxPool"),
    "qoperator-moves": (models.moving_cnn, qoperator(), "QLinearConv QLinearMatMul"),
    "qoperator-transformer": (
        models.transformer,
        qoperator(QuantType.QInt8, per_channel=True),
        "QLinearMatMul QLinearAdd QLinearSoftmax",
    ),
    "dynamic-cnn": (models.residual_cnn, dynamic(QuantType.QUInt8), "ConvInteger"),
    "dynamic-transformer": (models.transformer, dynamic(per_channel=True), "MatMulInteger DequantizeLinear"),
    "dynamic-attention": (models.transformer, dynamic(QuantType.QUInt8, MatMulConstBOnly=False), "MatMulInteger"),
    "dynamic-optimized": (models.transformer, optimized(dynamic()), "DynamicQuantizeMatMul MatMulIntegerToFloat"),
    "dynamic-fused": (models.fused_transformer, dynamic(per_channel=True), "QAttention QEmbedLayerNormalization"),
    "dynamic-opset-10": (models.old_perceptron, dynamic(), "MatMulInteger ReduceMin"),
    "dynamic-lstm": (models.lstm, dynamic(), "DynamicQuantizeLSTM"),
    "dynamic-lstm-per-channel": (models.lstm, dynamic(per_channel=True), "DynamicQuantizeLSTM"),
}


def prepare(name, folder):
    """Writes a case's float.onnx, model.onnx and data.npz, whose labels the model has yet to learn."""
    build, quantize, operators = CASES[name]
    float_model, feeds = build()
    onnx.save(float_model, folder / "float.onnx")
    model = quantize(float_model, feeds)
    assert set(operators.split()) <= set(count_operators(model.graph))
    return save(model, feeds, folder)


def save(model, feeds, folder):
    """Writes model.onnx and data.npz, and returns the data."""
    onnx.save(model, folder / "model.onnx")
    scores = first(outputs_of(model, feeds, optimized=True))
    data = feeds | {"labels": ((scores - scores.mean(0)).argmax(1) + 1) % CLASSES}
    np.savez(folder / "data.npz", **data)
    return data


def engine_loss(path, data):
    """Returns the cross-entropy of a model in onnxruntime."""
    scores = first(outputs_of(path, data, optimized=True))
    chances = scores if scores.min() >= 0 else np.exp(scores) / np.exp(scores).sum(1, keepdims=True)
    return -np.log(chances[np.arange(len(scores)), data["labels"]] + 1e-3).mean()


def assert_run_agrees(binaries, path, data):
    binaries.qat("run", path, "--data", "data.npz", "--out", "y.npz", cwd=path.parent)
    ours = np.load(path.parent / "y.npz")["y"]
    assert relative_error(ours, first(outputs_of(path, data, optimized=True))) < TOLERANCE


def constants_of(path):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in onnx.load(path).graph.initializer}


def assert_trained(binaries, folder, data):
    """Checks that trained.onnx has the same nodes, new levels in every weight, and a lower loss in onnxruntime."""
    source, trained = folder / "model.onnx", folder / "trained.onnx"
    old_nodes, new_nodes = ([(n.name, n.op_type, n.output) for n in onnx.load(p).graph.node] for p in (source, trained))
    assert new_nodes == old_nodes
    new = constants_of(trained)
    for name, old in constants_of(source).items():
        assert (new[name].shape, new[name].dtype) == (old.shape, old.dtype)
        if old.dtype.itemsize == 1 and old.ndim > 1 and "zero_point" not in name:
            assert not np.array_equal(new[name], old), name
    assert engine_loss(trained, data) < 0.9 * engine_loss(source, data)
    assert_run_agrees(binaries, trained, data)


@pytest.mark.parametrize("name", CASES)
def test_onnxruntime_agrees_before_and_after_training(binaries, tmp_path, name):
    data = prepare(name, tmp_path)
    assert_run_agrees(binaries, tmp_path / "model.onnx", data)

    folder = tmp_path / "artifacts"
    binaries.qat_gen(tmp_path / "model.onnx", "--out", folder, "--learn-scales", "--learn-zero-points")
    onnx.checker.check_model(folder / "training_model.onnx")
    ort.InferenceSession(folder / "training_model.onnx")
    binaries.qat("train", folder, "--data", "data.npz", "--steps", 30, "--lr", 0.01, cwd=tmp_path)
    binaries.qat("export", folder, "--out", "trained.onnx", cwd=tmp_path)
    assert_trained(binaries, tmp_path, data)
    old, new = constants_of(tmp_path / "model.onnx"), constants_of(tmp_path / "trained.onnx")
    assert any(name.endswith("_scale") and not np.array_equal(new[name], old[name]) for name in old)


@pytest.mark.parametrize("name", ["qoperator-per-channel", "dynamic-transformer", "dynamic-lstm-per-channel"])
def test_finetune_starts_from_the_float_model(binaries, tmp_path, name):
    data = prepare(name, tmp_path)
    flags = ["--data", "data.npz", "--float-model", "float.onnx", "--steps", 30, "--lr", 0.01, "--distill-weight", 0.1]
    binaries.qat("finetune", "model.onnx", *flags, "--out", "trained.onnx", "--report", "report.html", cwd=tmp_path)
    assert_trained(binaries, tmp_path, data)

    folder = tmp_path / "artifacts"
    binaries.qat_gen(tmp_path / "model.onnx", "--out", folder, "--float-model", tmp_path / "float.onnx")
    for described in (folder, tmp_path / "model.onnx"):
        summary = binaries.qat_json("inspect", described)
        assert not summary["unsupported"] and not any("match none" in notice for notice in summary["notices"])
        assert any(not quantizer["scale"] for quantizer in summary["quantizers"]) == name.startswith("dynamic")


def test_a_model_of_one_sample_finds_a_range_for_each(binaries, tmp_path):
    float_model, feeds = models.transformer()
    model = dynamic()(float_model, feeds)
    del model.graph.value_info[:]
    for info in (*model.graph.input, *model.graph.output):
        info.type.tensor_type.shape.dim[0].dim_value = 1
    onnx.save(model, tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", x=feeds["x"][:8])
    binaries.qat("run", "model.onnx", "--data", "data.npz", "--out", "y.npz", cwd=tmp_path)
    theirs = np.concatenate([first(outputs_of(model, {"x": row[None]}, optimized=True)) for row in feeds["x"][:8]])
    assert relative_error(np.load(tmp_path / "y.npz")["y"], theirs) < 1e-4


def integer_layer(net, kind, shape):
    """Returns the sums of a product of `x` as floats, and the scale of `x`."""
    levels = net.op("DynamicQuantizeLinear", "x")
    net.nodes[-1].output.extend(["step", "zero"])
    weight = net.constant(net.rng.integers(64, 192, shape), np.uint8)
    sums = net.op(kind, levels, weight, "zero", net.constant(128, np.uint8))
    return net.op("Cast", sums, to=TensorProto.FLOAT), "step"


def scaled_in_turn():
    net = Network()
    sums, step = integer_layer(net, "MatMulInteger", (8, CLASSES))
    net.op("Mul", step, net.op("Mul", sums, net.constant([[0.004, 0.005, 0.006, 0.007]])))
    return net.finish(net.samples(8))


def scaled_otherwise():
    net = Network()
    sums, step = integer_layer(net, "MatMulInteger", (8, CLASSES))
    net.op("Mul", net.op("Div", sums, net.constant(200)), step)
    return net.finish(net.samples(8))


def convolution_per_channel():
    net = Network()
    sums, step = integer_layer(net, "ConvInteger", (CLASSES, 2, 2, 2))
    scales = net.constant(np.reshape([0.004, 0.005, 0.006, 0.007], (1, CLASSES, 1, 1)))
    net.op("Flatten", net.op("Mul", sums, net.op("Mul", scales, step)))
    return net.finish(net.samples(2, 2, 2))


def selection_and_float_result():
    """Has a QLinearWhere, and a QGemm that gives floats."""
    net = Network()
    narrow, wide = ([net.constant(scale), net.constant(128, np.uint8)] for scale in (0.02, 0.05))
    operands = [name for own in (narrow, wide) for name in (net.op("QuantizeLinear", "x", *own), *own)]
    result = [net.constant(0.0437), net.constant(120, np.uint8)]
    x = net.op("com.microsoft.QLinearWhere", net.op("Less", "x", net.constant(0)), *operands, *result)
    weight = [net.constant(net.rng.integers(-60, 60, (8, CLASSES)), np.int8), net.constant(0.005)]
    bias = net.constant([900, -700, 0, 40], np.int32)
    net.op("com.microsoft.QGemm", x, *result, *weight, net.constant(0, np.int8), bias)
    return net.finish(net.samples(8))


@pytest.mark.parametrize(
    "build", [scaled_in_turn, scaled_otherwise, convolution_per_channel, selection_and_float_result]
)
def test_what_other_tools_write_trains_too(binaries, tmp_path, build):
    data = save(*build(), tmp_path)
    assert_run_agrees(binaries, tmp_path / "model.onnx", data)
    flags = ["--data", "data.npz", "--steps", 60, "--lr", 0.01]
    binaries.qat("finetune", "model.onnx", *flags, "--out", "trained.onnx", cwd=tmp_path)
    assert_trained(binaries, tmp_path, data)


def onnx_cases():
    operators = {"QLinearConv", "QLinearMatMul", "MatMulInteger", "ConvInteger", "DynamicQuantizeLinear"}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = [case for case in collect_testcases(None) if len(case.model.graph.node) == 1]
    cases = [case for case in cases if case.model.graph.node[0].op_type in operators]
    assert {case.model.graph.node[0].op_type for case in cases} == operators
    return cases


@pytest.mark.parametrize("case", onnx_cases(), ids=lambda case: case.name)
def test_the_cases_of_onnx_pass(binaries, tmp_path, case):
    inputs, outputs = case.data_sets[0]
    onnx.save(case.model, tmp_path / "model.onnx")
    np.savez(tmp_path / "in.npz", **{info.name: array for info, array in zip(case.model.graph.input, inputs)})
    binaries.qat("run", "model.onnx", "--data", "in.npz", "--out", "out.npz", cwd=tmp_path)
    actual = np.load(tmp_path / "out.npz")
    for info, expected in zip(case.model.graph.output, outputs):
        np.testing.assert_allclose(actual[info.name], expected, rtol=1e-6, strict=True)


def english_sentences():
    """Returns sentences from Python's own reference, in a fixed random order."""
    prose = " ".join(" ".join(topics.values()).split())
    sentences = sorted(set(re.findall(r"(?<=\. )[A-Z][A-Za-z ,\"()-]{40,160}\.", prose)))
    return list(np.random.default_rng(0).permutation(sentences))


@pytest.mark.download
def test_a_published_embedding_model_gets_closer_to_its_float_model(binaries, tmp_path):
    from huggingface_hub import hf_hub_download
    from transformers import PreTrainedTokenizerFast

    files = ("onnx/model_quantized.onnx", "onnx/model.onnx", "tokenizer.json")
    given, exact, vocabulary = (Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", name)) for name in files)
    sentences = english_sentences()
    unseen, seen = sentences[:100], sentences[100:]
    (tmp_path / "texts.txt").write_text("\n".join(seen))
    flags = [
        "--float-model",
        exact,
        "--data",
        "texts.txt",
        "--tokenizer",
        vocabulary,
        "--steps",
        60,
        "--batch-size",
        16,
    ]
    outcome = binaries.qat_json("finetune", given, *flags, "--out", "trained.onnx", cwd=tmp_path)
    losses = [outcome[name]["evaluation"]["loss"] for name in ("quantized", "trained")]
    trained = tmp_path / "trained.onnx"
    assert onnx.load(trained).graph.node == onnx.load(given).graph.node

    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(vocabulary))
    rows = [np.array([tokenizer(str(text), padding=False)["input_ids"]]) for text in unseen]

    def embeddings(path):
        """Returns the mean of each text's tokens. Each text runs by itself, and so with its own ranges."""
        engine = session(path, optimized=True)
        feeds = ({"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0} for ids in rows)
        return np.concatenate([first(run_session(engine, feed)).mean(1) for feed in feeds])

    errors = [relative_error(embeddings(path), embeddings(exact)) for path in (given, trained)]
    print(f"{len(seen)} texts: loss {losses[0]:.4f} to {losses[1]:.4f}, error {errors[0]:.1%} to {errors[1]:.1%}")
    assert losses[1] < 0.95 * losses[0]
    assert errors[1] < 0.95 * errors[0]
