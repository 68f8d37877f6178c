"""Writes the four benchmark workloads: python make_benchmarks.py FOLDER [NAME ...]

Each is FOLDER/NAME/model.onnx (int8 QDQ from quantize_static), float.onnx and batch.npz (one batch).
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from corpus_tools import Arrays, export, quantize
from make_corpus import FLOAT_WEIGHTS, Logits, Q, noise, settled, tokens
from torch import nn

# The network, one batch, the number of classes, and the options of quantize_static.
Workload = tuple[nn.Module, Arrays, int, dict[str, Any]]


def mlp() -> Workload:
    net = nn.Sequential(nn.Linear(784, 500), nn.ReLU(), nn.Linear(500, 10))
    return net, noise(64, 784), 10, {"extra_options": FLOAT_WEIGHTS}


def vision(name: str) -> Workload:
    import torchvision

    net = settled(torchvision.models.get_model(name), 4, 3, 64, 64)
    return net, noise(16, 3, 224, 224), 1000, {"per_channel": True, "activation_type": Q.QUInt8}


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
    return Logits(BertForSequenceClassification(config)), tokens(16, 128, 30522), 2, options


WORKLOADS = {
    "mlp": mlp,
    "resnet18": lambda: vision("resnet18"),
    "mobilenet_v2": lambda: vision("mobilenet_v2"),
    "bert": bert,
}

if __name__ == "__main__":
    for name in sys.argv[2:] or WORKLOADS:
        torch.manual_seed(0)
        net, feeds, classes, options = WORKLOADS[name]()
        folder = Path(sys.argv[1]) / name
        folder.mkdir(parents=True, exist_ok=True)
        model = export(net, feeds, 20 if name == "bert" else 17)
        onnx.save(model, folder / "float.onnx")
        onnx.save(quantize(model, feeds, **options), folder / "model.onnx")
        np.savez(
            folder / "batch.npz", **feeds, labels=torch.randint(classes, (len(next(iter(feeds.values()))),)).numpy()
        )
