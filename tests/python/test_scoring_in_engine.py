"""Checks `--engine onnxruntime`, and the check that `quantize` and `finetune` make in that library."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, numpy_helper
from onnx.helper import make_node
from onnxruntime.quantization import QuantType

from tests.python.support.arrays import first
from tests.python.support.graphs import float_model
from tests.python.support.integer_models import dynamic, qoperator
from tests.python.support.peer import outputs_of

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(203, 16)).astype(np.float32)
WEIGHTS = {
    "w1": RANDOM.normal(size=(16, 32)).astype(np.float32) / 4,
    "w2": RANDOM.normal(size=(32, 5)).astype(np.float32) / 4,
}
LOGITS = np.maximum(X @ WEIGHTS["w1"], 0) @ WEIGHTS["w2"]
LABELS = (LOGITS + RANDOM.normal(size=LOGITS.shape) / 2).argmax(1)
ENGINE = ["--engine", "onnxruntime"]


@pytest.fixture(autouse=True)
def _workplace(monkeypatch, tmp_path, engine_library):
    """Moves to a folder with labelled data in d.npz."""
    monkeypatch.chdir(tmp_path)
    np.savez("d.npz", x=X, labels=LABELS)


def classifier(last="Identity", batch="n"):
    nodes = [
        make_node("MatMul", ["x", "w1"], ["h"]),
        make_node("Relu", ["h"], ["a"]),
        make_node("MatMul", ["a", "w2"], ["z"]),
        make_node(last, ["z"], ["y"]),
    ]
    return float_model("classifier", nodes, {"x": [batch, 16]}, {"y": [batch, 5]}, WEIGHTS)


def in_float16(model):
    for tensor in model.graph.initializer:
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float16), tensor.name))
    for info in [*model.graph.input, *model.graph.output]:
        info.type.tensor_type.elem_type = TensorProto.FLOAT16
    return model


def with_best_class(model):
    """Makes the model return its best class alone."""
    model.graph.node.append(make_node("ArgMax", ["y"], ["best"], axis=1, keepdims=0))
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("best", TensorProto.INT64, ["n"]))
    return model


def error_of(actual, exact):
    return np.linalg.norm(actual - exact) / np.linalg.norm(exact - exact.mean(0))


MODELS = {
    "logits": classifier(),
    "softmax": classifier("Softmax"),
    "batch of one": classifier("Softmax", batch=1),
    "batch of eight": classifier(batch=8),
    "float16": in_float16(classifier("Softmax")),
    "argmax": with_best_class(classifier()),
}


@pytest.mark.parametrize("flags", [[], ["--class-weights", "balanced"], ["--loss", "distill"]], ids=" ".join)
@pytest.mark.parametrize("name", MODELS)
def test_the_engine_gives_the_scores_that_we_do(binaries, name, flags):
    onnx.save(MODELS[name], "float.onnx")
    assert binaries.qat_json("quantize", "float.onnx", "--data", "d.npz", "--out", "q.onnx")["engine"]
    line = ["eval", "q.onnx", "--data", "d.npz", "--float-model", "float.onnx", *flags]
    ours = binaries.qat_json(*line)
    theirs = binaries.qat_json(*line, *ENGINE)
    assert theirs.pop("latency_ms") > 0
    assert theirs.keys() == ours.keys()
    assert theirs["samples"] == len(X)
    for key in ("loss", "accuracy", "value", "agreement", "error"):
        assert theirs[key] == pytest.approx(ours[key], abs=0.011 if name == "float16" else 1e-3), key


def with_foreign_operator(model):
    """Puts one of onnxruntime's own operators, which we lack, in the place of the first layer and its Relu."""
    fused = make_node(
        "FusedGemm", ["x", "w1"], ["a"], domain="com.microsoft", activation="LeakyRelu", activation_alpha=0.1
    )
    model.graph.node[0].CopyFrom(fused)
    del model.graph.node[1]
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


@pytest.mark.parametrize("quantize", [dynamic(), qoperator(QuantType.QInt8)], ids=["dynamic", "qoperator"])
def test_an_integer_form_is_scored_by_the_logits_before_its_softmax(binaries, quantize):
    onnx.save(quantize(classifier("Softmax"), {"x": X}), "peer.onnx")
    line = ["eval", "peer.onnx", "--data", "d.npz", "--batch-size", len(X)]
    ours, theirs = binaries.qat_json(*line), binaries.qat_json(*line, *ENGINE)
    assert theirs["loss"] == pytest.approx(ours["loss"], rel=1e-3)
    assert theirs["accuracy"] == pytest.approx(ours["accuracy"], abs=0.01)


@pytest.mark.parametrize("last", ["Identity", "Softmax"])
def test_a_file_with_operators_that_we_lack_is_scored_by_its_outputs(binaries, last):
    onnx.save(classifier(last), "float.onnx")
    onnx.save(with_foreign_operator(classifier(last)), "peer.onnx")
    line = ["eval", "peer.onnx", "--data", "d.npz", "--batch-size", len(X), *ENGINE]
    output = first(outputs_of(Path("peer.onnx"), {"x": X}, optimized=True))
    chances = output if last == "Softmax" else np.exp(output) / np.exp(output).sum(1, keepdims=True)
    for flags in ([], ["--float-model", "float.onnx"]):
        scores = binaries.qat_json(*line, *flags)
        assert scores["accuracy"] == pytest.approx((output.argmax(1) == LABELS).mean())
        assert scores["loss"] == pytest.approx(-np.log(chances[np.arange(len(X)), LABELS]).mean(), rel=1e-4)
    exact = first(outputs_of(Path("float.onnx"), {"x": X}, optimized=True))
    assert scores["error"] == pytest.approx(error_of(output, exact), rel=1e-3)


@pytest.mark.parametrize("command", [["quantize"], ["finetune", "--steps", "4"]], ids=" ".join)
def test_a_job_shows_its_file_in_the_engine(binaries, command):
    onnx.save(classifier(), "float.onnx")
    line = [*command, "float.onnx", "--data", "d.npz", "--eval-data", "d.npz", "--out", "out.onnx"]
    engine = binaries.qat_json(*line)["engine"]
    output = first(outputs_of(Path("out.onnx"), {"x": X}, optimized=True))
    assert onnxruntime.__version__.startswith(engine["version"] + ".")
    assert engine["evaluation"]["error"] == pytest.approx(error_of(output, LOGITS), rel=1e-2)
    assert min(engine["evaluation"]["latency_ms"], engine["float_latency_ms"]) > 0
    assert "In onnxruntime" in binaries.qat(*line)
    assert binaries.qat_json(*line, "--no-engine-check")["engine"] is None
    assert binaries.qat_json(*line, "--target", "qnn")["engine"] is None


def refused_by_the_engine(model):
    """We compute an Erf of doubles, for which onnxruntime has no kernel."""
    model.graph.node.extend(
        [
            make_node("Cast", ["y"], ["wide"], to=TensorProto.DOUBLE),
            make_node("Erf", ["wide"], ["erf"]),
        ]
    )
    model.graph.output.append(onnx.helper.make_tensor_value_info("erf", TensorProto.DOUBLE, ["n", 5]))
    return model


def rounded_by_the_engine(model):
    """Adds 2,000 to the input in float16, and takes it off again. We do that in float32, and lose nothing."""
    for node in model.graph.node:
        node.input[:] = ["coarse" if name == "x" else name for name in node.input]
    model.graph.initializer.append(numpy_helper.from_array(np.array(2000, np.float32), "offset"))
    nodes = [
        make_node("Add", ["x", "offset"], ["shifted"]),
        make_node("Cast", ["shifted"], ["half"], to=TensorProto.FLOAT16),
        make_node("Transpose", ["half"], ["turned"]),
        make_node("Cast", ["turned"], ["single"], to=TensorProto.FLOAT),
        make_node("Transpose", ["single"], ["back"]),
        make_node("Sub", ["back", "offset"], ["coarse"]),
    ]
    for position, node in enumerate(nodes):
        model.graph.node.insert(position, node)
    return model


@pytest.mark.parametrize(
    ("spoil", "message"), [(refused_by_the_engine, "cannot load it"), (rounded_by_the_engine, "computes other values")]
)
def test_a_file_that_fails_in_the_engine_does_not_replace_the_output(binaries, spoil, message):
    onnx.save(classifier(), "float.onnx")
    binaries.qat("quantize", "float.onnx", "--data", "d.npz", "--out", "q.onnx")
    onnx.save(spoil(onnx.load("q.onnx")), "spoilt.onnx")
    Path("out.onnx").write_text("earlier")
    line = ["finetune", "spoilt.onnx", "--float-model", "float.onnx", "--data", "d.npz", "--out", "out.onnx"]
    with pytest.raises(AssertionError, match=f"exited 1(?s:.*){message}"):
        binaries.qat(*line, "--steps", 2)
    assert Path("out.onnx").read_text() == "earlier"
    binaries.qat(*line, "--steps", 2, "--no-engine-check")
    onnx.load("out.onnx")


@pytest.mark.parametrize("spoil", [refused_by_the_engine, rounded_by_the_engine])
def test_what_the_float_model_shares_is_no_fault_of_the_result(binaries, spoil):
    onnx.save(spoil(classifier()), "float.onnx")
    binaries.qat("quantize", "float.onnx", "--data", "d.npz", "--out", "q.onnx")
    onnx.load("q.onnx")


def test_external_data_and_a_fixed_input_reach_the_engine(binaries):
    model = classifier("Softmax")
    model.graph.node.insert(0, make_node("Mul", ["x", "gain"], ["louder"]))
    model.graph.node[1].input[0] = "louder"
    model.graph.input.append(onnx.helper.make_tensor_value_info("gain", TensorProto.FLOAT, []))
    onnx.save(model, "float.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    line = ["eval", "float.onnx", "--data", "d.npz", "--fix-input", "gain=2"]
    assert binaries.qat_json(*line, *ENGINE)["loss"] == pytest.approx(binaries.qat_json(*line)["loss"], rel=1e-5)


def test_a_decoder_gets_its_empty_cache(binaries):
    nodes = [
        make_node("Gather", ["table", "input_ids"], ["tokens"]),
        make_node("Unsqueeze", ["tokens", "axis"], ["keys"]),
        make_node("Concat", ["past_key_values.0.key", "keys"], ["present.0.key"], axis=2),
        make_node("Squeeze", ["present.0.key", "axis"], ["seen"]),
        make_node("MatMul", ["seen", "w1"], ["logits"]),
    ]
    constants = {"table": X[:32], "axis": np.array([1]), "w1": WEIGHTS["w1"]}
    inputs = {"input_ids": ["n", "length"], "past_key_values.0.key": ["n", 1, "past", 16]}
    outputs = {"logits": ["n", "length", 32], "present.0.key": ["n", 1, "total", 16]}
    model = float_model("decoder", nodes, inputs, outputs, constants)
    model.graph.input[0].type.tensor_type.elem_type = TensorProto.INT64
    onnx.save(model, "float.onnx")
    tokens = np.random.default_rng(1).integers(32, size=(20, 7))
    np.savez("d.npz", input_ids=tokens[:, :-1], labels=tokens[:, 1:])
    line = ["eval", "float.onnx", "--data", "d.npz"]
    assert binaries.qat_json(*line, *ENGINE)["loss"] == pytest.approx(binaries.qat_json(*line)["loss"], rel=1e-5)
