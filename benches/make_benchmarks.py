"""Writes the six benchmark workloads: python -m benches.make_benchmarks FOLDER [NAME ...]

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

CONVOLUTIONAL = {"per_channel": True, "activation_type": QuantType.QUInt8}
TRANSFORMER = {
    "per_channel": True,
    "op_types_to_quantize": ["MatMul", "Gemm"],
    "extra_options": {"OpTypesToExcludeOutputQuantization": ["MatMul", "Gemm"]},
}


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
    return Workload(net, noise(16, 3, 224, 224), 1000, CONVOLUTIONAL)


def bert() -> Workload:
    from transformers import BertConfig, BertForSequenceClassification

    config = BertConfig(
        hidden_size=384,
        num_hidden_layers=6,
        num_attention_heads=12,
        intermediate_size=1536,
        attn_implementation="eager",
    )
    return Workload(Logits(BertForSequenceClassification(config)), tokens(16, 128, 30522), 2, TRANSFORMER, opset=20)


def vit() -> Workload:
    """ViT-S/16 cut to six layers, on 577 tokens, so that attention is a large part."""
    from transformers import ViTConfig, ViTForImageClassification

    config = ViTConfig(
        hidden_size=384,
        num_hidden_layers=6,
        num_attention_heads=6,
        intermediate_size=1536,
        image_size=384,
        attn_implementation="eager",
    )

    class Classifier(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = ViTForImageClassification(config)

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return self.model(x).logits

    return Workload(Classifier(), noise(4, 3, 384, 384), 2, TRANSFORMER, opset=20)


def conv_silu(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2), nn.SiLU())


class Stage(nn.Module):
    """Splits its channels, works on one half, and joins all."""

    def __init__(self, inputs: int, width: int, stride: int = 2) -> None:
        super().__init__()
        self.part = width // 2
        self.enter = conv_silu(inputs, width, 2 * stride - 1, stride)
        self.leave = conv_silu(3 * width // 2, width, 1)
        self.inner = nn.Sequential(conv_silu(self.part, self.part), conv_silu(self.part, self.part))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        kept, worked = self.enter(x).split(self.part, 1)
        return self.leave(torch.cat([kept, worked, worked + self.inner(worked)], 1))


class Pyramid(nn.Module):
    """A detector's habits: SiLU, split and joined channels, and upsampling."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(conv_silu(3, 16, 3, 2), Stage(16, 32), Stage(32, 64))
        self.down = nn.ModuleList([Stage(64, 128), Stage(128, 256)])
        self.up = nn.ModuleList([Stage(384, 128, 1), Stage(192, 64, 1)])
        self.head = nn.Linear(64, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        levels = [self.stem(x)]
        for stage in self.down:
            levels.append(stage(levels[-1]))
        x = levels.pop()
        for stage in self.up:
            x = stage(torch.cat([nn.functional.interpolate(x, scale_factor=2.0), levels.pop()], 1))
        return self.head(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))


WORKLOADS = {
    "mlp": mlp,
    "resnet18": lambda: vision("resnet18"),
    "mobilenet_v2": lambda: vision("mobilenet_v2"),
    "bert": bert,
    "vit": vit,
    "pyramid": lambda: Workload(Pyramid(), noise(16, 3, 320, 320), 10, CONVOLUTIONAL),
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
