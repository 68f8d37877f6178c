"""Trains full-size pretrained models for a few steps on one batch, and compares them with onnxruntime.

The first run downloads the models and needs requirements-torch.txt. It leaves them, quantized, in the folder of
`--pretrained`; delete a model's folder to rebuild it.

Tolerances come from onnxruntime alone. Engines sum in different orders, so some values round the other way, and each
flip causes more in the layers after it. `tolerances` measures how far that moves onnxruntime from itself.
"""

import json
import sys
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import helper

from tests.python.support.arrays import first, relative_error
from tests.python.support.commands import run
from tests.python.support.graphs import QUANTIZERS, stored_tensors
from tests.python.support.peer import outputs_of, run_session, session

IGNORED_LABEL = -100
# About the relative error of a float32 sum over a few hundred products.
JITTER = 1e-6
# A tolerance is the worst of DRAWS jittered runs times a margin. An output's error is a norm over many values and
# varies little between draws; a loss's error is one number, and varies a lot.
DRAWS = 6
OUTPUT_MARGIN = 2
LOSS_MARGIN = 4
MIN_TOLERANCE = 1e-3
ANSWER_FLAGS = ["--loss-on", "start_logits", "--loss-on", "end_logits", "--class-axis", "1"]
# The flags of qat-gen, by the function in recording/pretrained.py that builds the model.
MODELS = {
    "resnet18": [],
    "resnet18_torch_qat": [],
    "distilbert": ANSWER_FLAGS,
    "distilbert_fused": ANSWER_FLAGS,
    "distilgpt2": [],
    "vit": [],
}

# A child's peak memory starts at its parent's, and this process holds whole models. So a small one starts the command.
MEASURE = """
import os, sys
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
sys.exit(os.waitstatus_to_exitcode(status))
"""

pytestmark = pytest.mark.download


def fused_operators(model):
    """Counts the operators of onnxruntime's own domain, quantizers aside."""
    contributed = (node.op_type for node in model.graph.node if node.domain == "com.microsoft")
    return Counter(kind for kind in contributed if kind not in QUANTIZERS)


def cross_entropy(outputs, batch):
    """Returns the mean over the labelled terms of every output. Classes are on the last axis."""
    terms = []
    for name, logits in outputs.items():
        labels = batch["labels" if "labels" in batch else f"{name}_labels"]
        is_labelled = labels != IGNORED_LABEL
        rows = logits[is_labelled].astype(np.float64)
        rows -= rows.max(1, keepdims=True)
        terms.append(np.log(np.exp(rows).sum(1)) - rows[np.arange(len(rows)), labels[is_labelled]])
    return float(np.concatenate(terms).mean())


def worst_error(actual, expected):
    """Returns the greatest relative error of one output."""
    for name, array in expected.items():
        assert actual[name].shape == array.shape, name
    return float(np.max([relative_error(actual[name], array) for name, array in expected.items()]))


def insert_jitter(graph):
    """Multiplies by a new input in front of each activation's quantizer. Returns the names of those inputs."""
    stored = stored_tensors(graph)
    nodes = []
    factors = []
    for node in graph.node:
        if node.op_type == "QuantizeLinear" and node.input[0] not in stored:
            factor = f"{node.output[0]}/jitter"
            product = f"{node.output[0]}/jittered"
            nodes.append(helper.make_node("Mul", [node.input[0], factor], [product]))
            node.input[0] = product
            factors.append(factor)
        nodes.append(node)
    del graph.node[:]
    graph.node.extend(nodes)
    graph.input.extend(helper.make_tensor_value_info(factor, onnx.TensorProto.FLOAT, []) for factor in factors)
    return factors


def tolerances(path, batch, expected):
    """Returns the relative tolerance of a model's outputs, and the absolute tolerance of its loss."""
    model = onnx.load(path)
    factors = insert_jitter(model.graph)
    engine = session(model, optimized=False)
    random = np.random.default_rng(0)
    loss = cross_entropy(expected, batch)
    output_noise = 0.0
    loss_noise = 0.0
    for _ in range(DRAWS):
        jitter = {name: np.array(random.normal(1, JITTER), np.float32) for name in factors}
        outputs = run_session(engine, batch | jitter)
        output_noise = max(output_noise, worst_error(outputs, expected))
        loss_noise = max(loss_noise, abs(cross_entropy(outputs, batch) - loss))
    return max(MIN_TOLERANCE, OUTPUT_MARGIN * output_noise), max(MIN_TOLERANCE, LOSS_MARGIN * loss_noise)


def record(name, folder):
    """Builds a model, and writes model.onnx, batch.npz, expected.npz and, last, case.json."""
    # Only the first run needs PyTorch.
    from tests.python.recording import pretrained

    model, batch = getattr(pretrained, name)()
    assert any(node.op_type == "QuantizeLinear" for node in model.graph.node), "no activation is quantized"
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "batch.npz", **batch)
    expected = outputs_of(folder / "model.onnx", batch, optimized=False)
    np.savez(folder / "expected.npz", **expected)
    output_tolerance, loss_tolerance = tolerances(folder / "model.onnx", batch, expected)
    facts = {
        "loss": cross_entropy(expected, batch),
        "loss_tolerance": loss_tolerance,
        "output_tolerance": output_tolerance,
        "fused_operators": fused_operators(model),
    }
    (folder / "case.json").write_text(json.dumps(facts, indent=1) + "\n")


@pytest.fixture(params=MODELS)
def folder(request, pytestconfig):
    """The folder of a recorded model, which has that model's name."""
    path = pytestconfig.getoption("pretrained") / request.param
    if not (path / "case.json").exists():
        record(request.param, path)
    return path


def test_run_agrees_with_onnxruntime(binaries, folder, tmp_path):
    binaries.qat("run", folder / "model.onnx", "--data", folder / "batch.npz", "--out", tmp_path / "outputs.npz")
    error = worst_error(dict(np.load(tmp_path / "outputs.npz")), dict(np.load(folder / "expected.npz")))
    tolerance = json.loads((folder / "case.json").read_text())["output_tolerance"]
    print(f"{folder.name}: the output's error is {error:.4f}, and its tolerance {tolerance:.4f}")
    assert error <= tolerance


def test_training_lowers_the_loss_and_the_export_keeps_it(binaries, folder, tmp_path):
    data = folder / "batch.npz"
    batch = dict(np.load(data))
    facts = json.loads((folder / "case.json").read_text())
    artifacts = tmp_path / "artifacts"
    binaries.qat_gen(folder / "model.onnx", "--out", artifacts, *MODELS[folder.name])

    bench = [binaries.folder / "qat", "bench", artifacts, "--data", data, "--json"]
    report, _, peak_bytes = run(sys.executable, "-S", "-c", MEASURE, *bench).strip().rpartition("\n")
    print(f"{folder.name}: a step takes {json.loads(report)['step_ms']:.0f} ms and {int(peak_bytes) / 2**20:.0f} MiB")

    schedule = ["--steps", 5, "--lr", 2e-4, "--schedule", "constant"]
    binaries.qat("train", artifacts, "--data", data, "--batch-size", len(first(batch)), *schedule)
    reported = binaries.qat_json("eval", artifacts, "--data", data)["loss"]

    trained = tmp_path / "trained.onnx"
    binaries.qat("export", artifacts, "--out", trained)
    outputs = outputs_of(trained, batch, optimized=False)
    deployed = cross_entropy(outputs, batch)
    print(f"{folder.name}: the loss goes from {facts['loss']:.3f} to {deployed:.3f}")
    assert deployed < facts["loss"] - facts["loss_tolerance"], "it must fall by more than rounding moves it"
    _, loss_tolerance = tolerances(trained, batch, outputs)
    assert abs(reported - deployed) <= loss_tolerance
    assert fused_operators(onnx.load(trained)) == facts["fused_operators"]
