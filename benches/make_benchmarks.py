"""Writes the four benchmark workloads: python -m benches.make_benchmarks FOLDER [NAME ...]

Each is FOLDER/NAME/model.onnx (int8 QDQ from quantize_static), float.onnx and batch.npz (one batch).
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnxruntime.quantization import QuantType
from torch import nn

from tests.python.recording.networks import Logits, noise, settled, tokens
from tests.python.recording.record import export
from tests.python.support.arrays import Arrays, first
from tests.python.support.peer import FLOAT_WEIGHTS, quantize_static


@dataclass
class Workload:
    """A classifier with random weights, and one batch."""

    net: nn.Module
    feeds: Arrays
    classes: int
    # The options of quantize_static.
    options: dict[str, Any]
    opset: int = 17


def mlp() -> Workload:
    net = nn.Sequential(nn.Linear(784, 500), nn.ReLU(), nn.Linear(500, 10))
    return Workload(net, noise(64, 784), 10, {"extra_options": FLOAT_WEIGHTS})


def vision(name: str) -> Workload:
    import torchvision

    net = settled(torchvision.models.get_model(name), 4, 3, 64, 64)
    return Workload(net, noise(16, 3, 224, 224), 1000, {"per_channel": True, "activation_type": QuantType.QUInt8})


def bert() -> Workload:
    from transformers import BertConfig, BertForSequenceClassification

    config = BertConfig(
        hidden_size=384,
        num_hidden_layers=6,
        num_attention_heads=12,
        intermediate_size=1536,
        attn_implementation="eager",
    )
    options = {
        "per_channel": True,
        "op_types_to_quantize": ["MatMul", "Gemm"],
        "extra_options": {"OpTypesToExcludeOutputQuantization": ["MatMul", "Gemm"]},
    }
    return Workload(Logits(BertForSequenceClassification(config)), tokens(16, 128, 30522), 2, options, opset=20)


WORKLOADS = {
    "mlp": mlp,
    "resnet18": lambda: vision("resnet18"),
    "mobilenet_v2": lambda: vision("mobilenet_v2"),
    "bert": bert,
}


def write(workload: Workload, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    model = export(workload.net, workload.feeds, workload.opset)
    onnx.save(model, folder / "float.onnx")
    onnx.save(quantize_static(model, workload.feeds, **workload.options), folder / "model.onnx")
    labels = torch.randint(workload.classes, (len(first(workload.feeds)),)).numpy()
    np.savez(folder / "batch.npz", **workload.feeds, labels=labels)


if __name__ == "__main__":
    for name in sys.argv[2:] or WORKLOADS:
        torch.manual_seed(0)
        write(WORKLOADS[name](), Path(sys.argv[1]) / name)
