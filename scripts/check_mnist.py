"""Trains a quantized MLP on MNIST from scratch: python check_mnist.py BIN_FOLDER MNIST_FOLDER [--seeds N]

Needs numpy, onnx and onnxruntime, and the four gzipped IDX files of the full MNIST. From each random start, with and
without learned scales, and also with every axis of the input dynamic, the export must score at least 97% in
onnxruntime, 93% on every digit, and within 0.1 points of `qat eval`. Folded, it must be under 0.3 of the source's size.
"""

import argparse
import itertools
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnx
from mnist_tools import idx_paths, predict, quantize, read_digits
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

MIN_ACCURACY = 97.0
MIN_RECALL = 93.0
MAX_GAP = 0.1
MAX_FOLDED_SHARE = 0.3
CALIBRATION_DIGITS = 512
# Float weights behind Q and DQ and float biases, as ONNX Runtime's QAT example has them.
QUANTIZER_OPTIONS = {"AddQDQPairToWeight": True, "QuantizeBias": False}


def call(*command: object) -> str:
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    assert done.returncode == 0, f"{command[0]} exited {done.returncode}: {done.stderr.strip()[-600:]}"
    return done.stdout


def untrained_mlp(seed: int, is_dynamic: bool) -> onnx.ModelProto:
    """784-500-10, as PyTorch would initialize and export it."""
    rng = np.random.default_rng(seed)
    tensors = []
    for layer, inputs, outputs in (("fc1", 784, 500), ("fc2", 500, 10)):
        bound = inputs**-0.5
        for name, shape in (("weight", [outputs, inputs]), ("bias", [outputs])):
            values = rng.uniform(-bound, bound, shape).astype(np.float32)
            tensors.append(numpy_helper.from_array(values, f"{layer}.{name}"))
    nodes = [
        helper.make_node("Gemm", ["input", "fc1.weight", "fc1.bias"], ["hidden"], "fc1", transB=1),
        helper.make_node("Relu", ["hidden"], ["active"], "relu"),
        helper.make_node("Gemm", ["active", "fc2.weight", "fc2.bias"], ["logits"], "fc2", transB=1),
    ]
    pixels = helper.make_tensor_value_info("input", TensorProto.FLOAT, ["batch", "pixels" if is_dynamic else 784])
    logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", "digits" if is_dynamic else 10])
    graph = helper.make_graph(nodes, "mlp", [pixels], [logits], tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=7)


def check_run(
    binaries: Path, mnist: Path, source: Path, flags: list[str], test: tuple[NDArray[np.float32], NDArray[np.int64]]
) -> tuple[float, float]:
    """Returns the export's accuracy and its least recall of a digit, in percent."""
    qat = binaries / "qat"
    artifacts = source.with_name("artifacts")
    train_path, test_path = (idx_paths(mnist, split)[0] for split in ("train", "t10k"))
    call(binaries / "qat-gen", source, "--out", artifacts, "--overwrite", *flags)
    call(qat, "train", artifacts, "--data", train_path, "--epochs", 5, "--batch-size", 64, "--lr", "1e-3")
    reported = 100 * json.loads(call(qat, "eval", artifacts, "--data", test_path, "--json"))["accuracy"]

    trained, folded = source.with_name("trained.onnx"), source.with_name("folded.onnx")
    call(qat, "export", artifacts, "--out", trained)
    call(qat, "export", artifacts, "--out", folded, "--fold-weights")
    share = folded.stat().st_size / source.stat().st_size
    assert share < MAX_FOLDED_SHARE, f"folded.onnx is {share:.3f} of the source's size"

    images, labels = test
    scores = []
    for path in (trained, folded):
        is_right = predict(path, images) == labels
        score = 100 * float(is_right.mean())
        recall = min(100 * float(is_right[labels == digit].mean()) for digit in range(10))
        # Scores are multiples of 0.01. Rounding keeps float error from deciding a case that lies on a limit.
        assert round(score, 4) >= MIN_ACCURACY, f"{path.name} scores {score:.2f}%"
        assert recall >= MIN_RECALL, f"{path.name} scores {recall:.2f}% on its worst digit"
        assert round(abs(score - reported), 4) <= MAX_GAP, f"{path.name} scores {score:.2f}%, not {reported:.2f}%"
        scores.append((score, recall))
    return min(scores)


def check(binaries: Path, mnist: Path, seeds: int, scratch: Path) -> None:
    source = scratch / "model.onnx"
    calibration = read_digits(mnist, "train")[0][:CALIBRATION_DIGITS]
    test = read_digits(mnist, "t10k")
    for seed, is_dynamic in itertools.product(range(seeds), (False, True)):
        quantize(untrained_mlp(seed, is_dynamic), source, calibration, extra_options=QUANTIZER_OPTIONS)
        for flags in ([], ["--learn-scales"]):
            score, recall = check_run(binaries, mnist, source, flags, test)
            run = " ".join([f"seed {seed}", *["dynamic"] * is_dynamic, *flags])
            print(f"{run}: {score:.2f}%, and {recall:.2f}% on the worst digit", flush=True)
    print("passed")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Path)
    parser.add_argument("mnist", type=Path)
    parser.add_argument("--seeds", type=int, default=10)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        check(args.binaries.resolve(), args.mnist, args.seeds, Path(folder))
