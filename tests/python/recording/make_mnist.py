"""Rebuilds artifacts/mnist.

    python -m tests.python.recording.make_mnist MNIST_FOLDER [--out FOLDER]

MNIST_FOLDER holds the four gzipped IDX files. The same package versions on the same kind of CPU give the same bytes.
"""

import argparse
from collections import OrderedDict
from pathlib import Path

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from onnxruntime.quantization import QuantType
from torch import nn

from tests.python.recording.record import export
from tests.python.support.mnist import idx_paths, predict, read_digits, read_idx, write_idx
from tests.python.support.paths import ARTIFACTS
from tests.python.support.peer import FLOAT_WEIGHTS, quantize_static

# How many digits of each split ship with the project.
DIGITS = {"train": 6000, "t10k": 2000}
HIDDEN = 32
EPOCHS = 10
CALIBRATION_DIGITS = 512
WEIGHT_LIMIT = 3  # weights are whole steps from -3 to 3, which fit in 3 bits


def train_float(images: NDArray[np.float32], labels: NDArray[np.int64]) -> nn.Module:
    """Trains the float MLP."""
    torch.manual_seed(0)
    torch.set_num_threads(1)  # the order of a sum depends on the number of threads
    net = nn.Sequential(OrderedDict(fc1=nn.Linear(784, HIDDEN), relu=nn.ReLU(), fc2=nn.Linear(HIDDEN, 10)))
    optimizer = torch.optim.AdamW(net.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    x = torch.from_numpy(images)
    y = torch.from_numpy(labels)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(x)).split(128):
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(x[rows]), y[rows]).backward()
            optimizer.step()
        schedule.step()
    return net


def narrow_weights(model: onnx.ModelProto) -> None:
    """Moves each weight to a coarse grid, as Q, Clip, DQ. On int8's own grid there would be no accuracy to win back."""
    graph = model.graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    bounds = {"weight_low": -WEIGHT_LIMIT, "weight_high": WEIGHT_LIMIT}
    graph.initializer.extend(numpy_helper.from_array(np.array(value, np.int8), name) for name, value in bounds.items())
    for node in [node for node in graph.node if node.op_type == "QuantizeLinear" and node.input[0] in stored]:
        weight = node.input[0]
        scale = node.input[1]
        integers = node.output[0]
        step = np.abs(numpy_helper.to_array(stored[weight])).max() / WEIGHT_LIMIT
        stored[scale].CopyFrom(numpy_helper.from_array(np.array(step, np.float32), scale))
        node.output[0] = f"{weight}_unclipped"
        clip = helper.make_node("Clip", [node.output[0], *bounds], [integers], f"{weight}_Clip")
        graph.node.insert(list(graph.node).index(node) + 1, clip)


def omit_input_zero_point(model: onnx.ModelProto) -> None:
    """Drops the input's zero point, which is ONNX's default of 0, so that the example shows qat-gen creating one."""
    name = next(node for node in model.graph.node if node.input[0] == "input").input[2]
    stored = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    assert stored.data_type == onnx.TensorProto.UINT8 and numpy_helper.to_array(stored) == 0
    readers = [node for node in model.graph.node if name in node.input]
    assert [node.op_type for node in readers] == ["QuantizeLinear", "DequantizeLinear"]
    for node in readers:
        del node.input[2]
    model.graph.initializer.remove(stored)


def main(mnist: Path, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    for split, count in DIGITS.items():
        for source, subset in zip(idx_paths(mnist, split), idx_paths(out, split)):
            write_idx(subset, read_idx(source)[:count])

    images, labels = read_digits(mnist, "train")
    float_model = export(train_float(images, labels), {"input": images[:2]})
    onnx.save(float_model, out / "float.onnx")
    calibration = {"input": images[:CALIBRATION_DIGITS]}
    model = quantize_static(float_model, calibration, activation_type=QuantType.QUInt8, extra_options=FLOAT_WEIGHTS)
    narrow_weights(model)
    omit_input_zero_point(model)
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, out / "model.onnx")

    images, labels = read_digits(out, "t10k")
    for name in ("float.onnx", "model.onnx"):
        print(f"{name}: {np.mean(predict(out / name, images) == labels):.2%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mnist", type=Path)
    parser.add_argument("--out", type=Path, default=ARTIFACTS / "mnist")
    args = parser.parse_args()
    main(args.mnist, args.out)
