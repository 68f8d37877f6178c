"""Trains a quantized MLP on MNIST from scratch: python check_mnist.py BIN_FOLDER MNIST_FOLDER

Needs numpy, onnx and onnxruntime, and the four gzipped IDX files of the full MNIST. Holds when both exports score at
least 97.5% in onnxruntime, within 0.05 points of `qat eval`, and the folded one is under 0.3 of the source's size.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnx
from mnist_tools import accuracy, idx_paths, quantize, read_digits
from onnx import TensorProto, helper, numpy_helper

LEAST_ACCURACY = 97.5
GREATEST_GAP = 0.05
GREATEST_FOLDED_SHARE = 0.3
CALIBRATION_DIGITS = 512


def call(*command: object) -> str:
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    assert done.returncode == 0, f"{command[0]} exited {done.returncode}: {done.stderr.strip()[-600:]}"
    return done.stdout


def untrained_mlp() -> onnx.ModelProto:
    """784-500-10, as PyTorch would initialize and export it."""
    rng = np.random.default_rng(0)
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
    pixels = helper.make_tensor_value_info("input", TensorProto.FLOAT, ["batch", 784])
    logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 10])
    graph = helper.make_graph(nodes, "mlp", [pixels], [logits], tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=7)


def write_source(path: Path, mnist: Path) -> None:
    """Float weights behind Q and DQ, and float biases, as in the corpus case ort_float_weights."""
    images = read_digits(mnist, "train")[0][:CALIBRATION_DIGITS]
    quantize(untrained_mlp(), path, images, extra_options={"AddQDQPairToWeight": True, "QuantizeBias": False})


def check(binaries: Path, mnist: Path, scratch: Path) -> None:
    qat, source, artifacts = binaries / "qat", scratch / "model.onnx", scratch / "artifacts"
    train, test = (idx_paths(mnist, split)[0] for split in ("train", "t10k"))
    write_source(source, mnist)
    call(binaries / "qat-gen", source, "--out", artifacts, "--learn-scales")
    call(qat, "train", artifacts, "--data", train, "--epochs", 5, "--batch-size", 64, "--lr", "1e-3")
    reported = 100 * json.loads(call(qat, "eval", artifacts, "--data", test, "--json"))["accuracy"]
    print(f"qat eval: {reported:.2f}%")

    images, labels = read_digits(mnist, "t10k")
    scores, shares = {}, {}
    for name, flags in (("trained", []), ("folded", ["--fold-weights"])):
        path = scratch / f"{name}.onnx"
        call(qat, "export", artifacts, "--out", path, *flags)
        scores[name], shares[name] = accuracy(path, images, labels), path.stat().st_size / source.stat().st_size
        print(
            f"{path.name} in onnxruntime: {scores[name]:.2f}% with graph optimizations disabled, "
            f"{accuracy(path, images, labels, optimized=True):.2f}% by default; {shares[name]:.3f} of the source's size"
        )

    # Scores are multiples of 0.01. Rounding keeps float error from deciding a case that lies on a limit.
    for name, score in scores.items():
        assert round(score, 4) >= LEAST_ACCURACY, f"{name}.onnx scores {score:.2f}%, under {LEAST_ACCURACY}%"
        gap = round(abs(score - reported), 4)
        assert gap <= GREATEST_GAP, f"{name}.onnx scores {score:.2f}%, and qat eval reports {reported:.2f}%"
    assert shares["folded"] < GREATEST_FOLDED_SHARE, f"folded.onnx is {shares['folded']:.3f} of the source's size"
    print("passed")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Path)
    parser.add_argument("mnist", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        check(args.binaries.resolve(), args.mnist, Path(folder))
