"""Trains a quantized MLP on the full MNIST from random weights, and scores its exports in onnxruntime."""

import numpy as np
import onnx
import pytest
from onnx import helper

from tests.python.support.graphs import float_model
from tests.python.support.mnist import idx_paths, predict, read_digits
from tests.python.support.peer import FLOAT_WEIGHTS, quantize_static

# In percent: the accuracy, the recall of the worst digit, and the gap between `qat eval` and onnxruntime.
MIN_ACCURACY = 97.0
MIN_RECALL = 93.0
MAX_GAP = 0.1
# The size of the export with folded weights, as a share of the source's.
MAX_FOLDED_SHARE = 0.3
CALIBRATION_DIGITS = 512

pytestmark = pytest.mark.slow


@pytest.fixture
def mnist(pytestconfig):
    folder = pytestconfig.getoption("mnist")
    if folder is None:
        pytest.skip("--mnist names no folder")
    return folder


def untrained_mlp(seed, is_dynamic):
    """Builds a 784-500-10 network as PyTorch would initialize and export it. If dynamic, no size is declared."""
    random = np.random.default_rng(seed)
    constants = {}
    for layer, inputs, outputs in (("fc1", 784, 500), ("fc2", 500, 10)):
        bound = inputs**-0.5
        for name, shape in (("weight", [outputs, inputs]), ("bias", [outputs])):
            constants[f"{layer}.{name}"] = random.uniform(-bound, bound, shape).astype(np.float32)
    nodes = [
        helper.make_node("Gemm", ["input", "fc1.weight", "fc1.bias"], ["hidden"], "fc1", transB=1),
        helper.make_node("Relu", ["hidden"], ["active"], "relu"),
        helper.make_node("Gemm", ["active", "fc2.weight", "fc2.bias"], ["logits"], "fc2", transB=1),
    ]
    pixels = {"input": ["batch", "pixels" if is_dynamic else 784]}
    logits = {"logits": ["batch", "digits" if is_dynamic else 10]}
    return float_model("mlp", nodes, pixels, logits, constants, opset=14, ir_version=7)


@pytest.mark.parametrize("flags", [[], ["--learn-scales"]], ids=["fixed_scales", "learned_scales"])
@pytest.mark.parametrize("is_dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("seed", range(10), ids="seed_{}".format)
def test_exports_read_every_digit(binaries, mnist, tmp_path, seed, is_dynamic, flags):
    source = tmp_path / "model.onnx"
    calibration = {"input": read_digits(mnist, "train")[0][:CALIBRATION_DIGITS]}
    onnx.save(quantize_static(untrained_mlp(seed, is_dynamic), calibration, extra_options=FLOAT_WEIGHTS), source)

    artifacts = tmp_path / "artifacts"
    train_images, _ = idx_paths(mnist, "train")
    test_images, _ = idx_paths(mnist, "t10k")
    binaries.qat_gen(source, "--out", artifacts, *flags)
    binaries.qat("train", artifacts, "--data", train_images, "--epochs", 5, "--batch-size", 64, "--lr", "1e-3")
    reported = 100 * binaries.qat_json("eval", artifacts, "--data", test_images)["accuracy"]

    trained = tmp_path / "trained.onnx"
    folded = tmp_path / "folded.onnx"
    binaries.qat("export", artifacts, "--out", trained)
    binaries.qat("export", artifacts, "--out", folded, "--fold-weights")
    assert folded.stat().st_size / source.stat().st_size < MAX_FOLDED_SHARE

    images, labels = read_digits(mnist, "t10k")
    for path in (trained, folded):
        is_right = predict(path, images) == labels
        accuracy = 100 * float(is_right.mean())
        recall = min(100 * float(is_right[labels == digit].mean()) for digit in range(10))
        print(f"{path.name}: {accuracy:.2f}%, and {recall:.2f}% on the worst digit")
        # Accuracies are multiples of 0.01. Rounding keeps float error from deciding a case that lies on a limit.
        assert round(accuracy, 4) >= MIN_ACCURACY
        assert recall >= MIN_RECALL
        assert round(abs(accuracy - reported), 4) <= MAX_GAP
