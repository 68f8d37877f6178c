"""Takes each case of the corpus from generation to export, beside onnxruntime and PyTorch's recorded gradients."""

import json
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from safetensors.numpy import load_file

from tests.python.support.arrays import first, relative_error
from tests.python.support.graphs import QUANTIZERS, stored_tensors
from tests.python.support.paths import CORPUS, corpus_cases
from tests.python.support.peer import outputs_of

# What bfloat16 may add to a gradient's error: ten roundings of 2^-8, one after the other.
BF16_TOLERANCE = 10 / 256


class Case:
    """A QDQ model, one batch, and the output, loss and gradients that were recorded for them."""

    def __init__(self, folder):
        self.model = folder / "model.onnx"
        self.data = folder / "batch.npz"
        self.batch = dict(np.load(self.data))

        facts = json.loads((folder / "case.json").read_text())
        self.loss = facts["loss"]
        self.loss_value = facts["loss_value"]
        self.output_tolerance = facts["output_tolerance"]
        self.gradient_tolerance = facts["gradient_tolerance"]

        expected = np.load(folder / "expected.npz")
        self.output = expected["output"]
        self.gradients = {key.removeprefix("grad:"): expected[key] for key in expected if key != "output"}

    def assert_gradients(self, gradient_of, rounding=0):
        """Compares with PyTorch's gradients. Those near zero are judged against the largest."""
        floor = 0.01 * max(np.linalg.norm(gradient) for gradient in self.gradients.values())
        for name, expected in self.gradients.items():
            assert_close(f"gradient of {name}", gradient_of(name), expected, self.gradient_tolerance + rounding, floor)


class Scales:
    """The scales of a model's quantizers."""

    def __init__(self, path):
        graph = onnx.load(path).graph
        stored = stored_tensors(graph)
        # Each Q and DQ, and its scale, by its output.
        self.nodes = {node.output[0]: node for node in graph.node if node.op_type in QUANTIZERS}
        self.values = {
            name: np.float64(numpy_helper.to_array(stored[node.input[1]])).ravel() for name, node in self.nodes.items()
        }
        # The outputs of the DQs that read int32, which are biases.
        self.int32 = {
            name
            for name, node in self.nodes.items()
            if node.input[0] in stored and stored[node.input[0]].data_type == onnx.TensorProto.INT32
        }
        # The input, weight and bias of each layer that has all three quantized, by its output.
        self.layers = {
            node.output[0]: node.input
            for node in graph.node
            if len(node.input) == 3 and node.input[2] in self.int32 and set(node.input) <= set(self.nodes)
        }

    def bias_is_tied(self, layer):
        """Tells whether a layer's bias scale is its input scale times its weight scale."""
        x, weight, bias = (self.values[name] for name in self.layers[layer])
        return x.size == 1 and weight.size in (1, bias.size) and np.allclose(bias, x * weight, rtol=1e-5, atol=0)


@pytest.fixture(params=corpus_cases())
def case(request):
    return Case(CORPUS / request.param)


@pytest.fixture
def artifacts(binaries, case, tmp_path):
    """The case's artifact folder, with SGD as its optimizer."""
    folder = tmp_path / "artifacts"
    binaries.qat_gen(case.model, "--out", folder, "--loss", case.loss, "--optimizer", "sgd")
    return folder


def assert_close(what, actual, expected, tolerance, floor=0.0):
    assert np.shape(actual) == np.shape(expected), f"the shape of {what}"
    assert relative_error(actual, expected, floor) <= tolerance, what


def run_stored_graph(artifacts, name, batch):
    """Runs the training or eval graph in onnxruntime, on the untrained checkpoint."""
    state = load_file(artifacts / "checkpoint.safetensors")
    return outputs_of(artifacts / f"{name}_model.onnx", state | batch, optimized=False)


def train(binaries, case, artifacts, steps, learning_rate, precision="f32"):
    """Trains on the case's whole batch in each step."""
    batching = ["--data", case.data, "--batch-size", len(first(case.batch)), "--no-shuffle"]
    schedule = ["--steps", steps, "--lr", learning_rate, "--schedule", "constant"]
    binaries.qat("train", artifacts, *batching, *schedule, *(["--precision", precision] if precision else []))


def loss_of(kind, output, batch):
    """Computes one of our losses in numpy."""
    if kind == "cross-entropy":
        log_probabilities = output - np.logaddexp.reduce(output, 1, keepdims=True)
        return -np.take_along_axis(log_probabilities, batch["labels"][:, None], 1).mean()
    if kind == "bce-with-logits":
        return (np.logaddexp(0, output) - output * batch["target"]).mean()
    power = {"l1": 1, "mse": 2}[kind]
    return (np.abs(output - batch["target"]) ** power).mean()


def assert_scales_learned(source, exported):
    """Asserts that some scale has moved, and that the scales that were tied or shared still are."""
    before = Scales(source)
    after = Scales(exported)
    kept = before.nodes.keys() - before.int32
    assert kept <= after.nodes.keys(), "the export lacks a quantizer"
    moved = [name for name in kept if not np.allclose(after.values[name], before.values[name], rtol=1e-5, atol=0)]
    assert moved

    for layer in filter(before.bias_is_tied, before.layers):
        assert layer in after.layers
        assert after.bias_is_tied(layer), layer

    first_readers = {}
    for name in sorted(kept):
        scale = before.nodes[name].input[1]
        first_reader = first_readers.setdefault(scale, name)
        assert np.array_equal(after.values[name], after.values[first_reader]), f"the readers of {scale} now differ"


def test_artifacts_are_valid_and_every_quantizer_is_fused(artifacts):
    for name in ("training", "eval", "optimizer"):
        onnx.checker.check_model(artifacts / f"{name}_model.onnx")
    operators = {node.op_type for node in onnx.load(artifacts / "training_model.onnx").graph.node}
    assert "FakeQuant" in operators
    assert not operators & QUANTIZERS


def test_run_agrees_with_onnxruntime(binaries, case, tmp_path):
    binaries.qat("run", case.model, "--data", case.data, "--out", tmp_path / "output.npz")
    assert_close("output", first(np.load(tmp_path / "output.npz")), case.output, case.output_tolerance)


def test_untrained_export_keeps_its_output_and_operators(binaries, case, artifacts, tmp_path):
    exported = tmp_path / "same.onnx"
    binaries.qat("export", artifacts, "--out", exported)
    output = first(outputs_of(exported, case.batch, optimized=False))
    assert_close("output", output, case.output, 1e-6 + case.output_tolerance)

    def operators(path):
        kinds = (node.op_type for node in onnx.load(path).graph.node)
        return Counter(kind for kind in kinds if kind not in ("Constant", "Identity", "Cast"))

    assert operators(exported) == operators(case.model)


def test_training_graph_gives_pytorchs_gradients_in_onnxruntime(case, artifacts):
    outputs = run_stored_graph(artifacts, "training", case.batch)
    assert_close("loss", outputs["loss"], case.loss_value, case.output_tolerance)
    case.assert_gradients(lambda name: outputs[f"{name}_grad"])


def test_eval_graph_gives_the_loss_and_the_output_in_onnxruntime(case, artifacts):
    outputs = run_stored_graph(artifacts, "eval", case.batch)
    assert_close("loss", outputs["loss"], case.loss_value, case.output_tolerance)
    name = onnx.load(case.model).graph.output[0].name
    assert_close(name, outputs[name], case.output, case.output_tolerance)


def test_optimizer_graph_takes_an_sgd_step_in_onnxruntime(case, artifacts):
    path = artifacts / "optimizer_model.onnx"
    state = load_file(artifacts / "checkpoint.safetensors")
    random = np.random.default_rng(0)
    gradients = {f"{name}_grad": np.array(random.normal(size=value.shape), np.float32) for name, value in state.items()}
    feeds = state | gradients | {"learning_rate": np.array(0.5, np.float32), "step": np.array(1, np.int64)}
    # State that the checkpoint lacks starts at zero.
    for info in onnx.load(path).graph.input:
        kind = info.type.tensor_type
        shape = [dim.dim_value for dim in kind.shape.dim]
        feeds.setdefault(info.name, np.zeros(shape, helper.tensor_dtype_to_np_dtype(kind.elem_type)))

    outputs = outputs_of(path, feeds, optimized=False)
    for name in case.gradients:
        assert_close(f"{name}_next", outputs[f"{name}_next"], state[name] - 0.5 * gradients[f"{name}_grad"], 1e-5)


def test_a_step_moves_only_the_parameters_and_by_pytorchs_gradients(binaries, case, artifacts):
    train(binaries, case, artifacts, steps=1, learning_rate=1)
    before = load_file(artifacts / "checkpoint.safetensors")
    after = load_file(artifacts / "trained.safetensors")
    case.assert_gradients(lambda name: before[name] - after[name])
    assert before.keys() <= after.keys()

    graph = onnx.load(artifacts / "training_model.onnx").graph
    only_read = {info.name for info in graph.input} - {info.name.removesuffix("_next") for info in graph.output}
    in_source = stored_tensors(onnx.load(case.model).graph).keys()
    frozen = (before.keys() & (only_read | in_source)) - case.gradients.keys()
    for name in sorted(frozen):
        assert np.array_equal(before[name], after[name]), f"{name} changed, and is not a parameter"


@pytest.mark.parametrize("precision", [None, "bf16"])
def test_a_rounded_backward_pass_keeps_pytorchs_gradients(binaries, case, artifacts, precision):
    """A device's default must meet the same tolerance as float32."""
    train(binaries, case, artifacts, steps=1, learning_rate=1, precision=precision)
    before = load_file(artifacts / "checkpoint.safetensors")
    after = load_file(artifacts / "trained.safetensors")
    case.assert_gradients(lambda name: before[name] - after[name], BF16_TOLERANCE if precision else 0)


def test_training_lowers_the_loss_and_the_export_keeps_it(binaries, case, tmp_path):
    artifacts = tmp_path / "learned"
    binaries.qat_gen(case.model, "--out", artifacts, "--loss", case.loss, "--learn-scales")
    train(binaries, case, artifacts, steps=30, learning_rate=2e-3)
    reported = binaries.qat_json("eval", artifacts, "--data", case.data)["loss"]
    assert reported < case.loss_value * (1 - case.output_tolerance)

    exported = tmp_path / "trained.onnx"
    binaries.qat("export", artifacts, "--out", exported)
    output = np.float64(first(outputs_of(exported, case.batch, optimized=False)))
    assert_close("exported loss", loss_of(case.loss, output, case.batch), reported, 0.02, floor=0.25)
    assert_scales_learned(case.model, exported)
