"""Writes the pretrained workloads that compare_deployed.py scores.

    python -m benches.make_deployed FOLDER [NAME ...] [--imagenet ZIP] [--sst2 TSV_FOLDER]

Each is FOLDER/NAME/{float.onnx, train.npz, test.npz}, has no labels, and downloads its model from Hugging Face.
`resnet18` and `dinov2` need a zip file of ImageNet photographs in RGB, cut to 224 × 224. `minilm` and `distilbert` need
SST-2's train.tsv and dev.tsv, with lines of a sentence, a tab and a label.
"""

import argparse
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import timm
import torch
from PIL import Image
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from tests.python.recording.record import export
from tests.python.support.arrays import Arrays, batches

IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)
TOKENS = 64
TEST_SENTENCES = 400


class Network(torch.nn.Module):
    """A pretrained model with one output, which `output` computes from the model and its inputs."""

    def __init__(self, model: Any, output: Callable[..., Any]) -> None:
        super().__init__()
        self.model = model
        self.output = output

    def forward(self, *inputs: Any) -> Any:
        return self.output(self.model, *inputs)


def resnet18(name: str) -> Network:
    return Network(timm.create_model(name, pretrained=True), lambda model, pixels: model(pixels))


def dinov2(name: str) -> Network:
    model = AutoModel.from_pretrained(name, attn_implementation="eager")
    return Network(model, lambda model, pixels: model(pixels).pooler_output)


def minilm(name: str) -> Network:
    def mean_of_tokens(model: Any, ids: Any, mask: Any) -> Any:
        tokens = model(input_ids=ids, attention_mask=mask).last_hidden_state
        return (tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    return Network(AutoModel.from_pretrained(name, attn_implementation="eager"), mean_of_tokens)


def distilbert(name: str) -> Network:
    model = AutoModelForSequenceClassification.from_pretrained(name, attn_implementation="eager")
    return Network(model, lambda model, ids, mask: model(input_ids=ids, attention_mask=mask).logits)


@dataclass(frozen=True)
class Workload:
    """A pretrained model, and the flag that names its data."""

    load: Callable[[str], Network]
    model: str
    data: str


WORKLOADS = {
    "resnet18": Workload(resnet18, "resnet18.a1_in1k", "imagenet"),
    "dinov2": Workload(dinov2, "facebook/dinov2-small", "imagenet"),
    "minilm": Workload(minilm, "sentence-transformers/all-MiniLM-L6-v2", "sst2"),
    "distilbert": Workload(distilbert, "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "sst2"),
}


def photographs(imagenet: Path) -> tuple[Arrays, Arrays]:
    """Returns the normalized photographs to train on, and every fifth one to test on."""
    with zipfile.ZipFile(imagenet) as archive:
        pixels = np.array([np.asarray(Image.open(archive.open(name))) for name in archive.namelist()], np.float32)
    normalized = ((pixels / 255 - IMAGENET_MEAN) / IMAGENET_STD).transpose(0, 3, 1, 2)
    tested = np.arange(len(pixels)) % 5 == 0
    return {"pixel_values": normalized[~tested]}, {"pixel_values": normalized[tested]}


def sentences(sst2: Path, model: str) -> tuple[Arrays, Arrays]:
    """Returns the sentences to train on and to test on, in the model's tokens."""
    tokenizer = AutoTokenizer.from_pretrained(model)

    def encoded(file: str, count: int | None = None) -> Arrays:
        texts = [line.rsplit("\t", 1)[0] for line in (sst2 / file).read_text().splitlines()[:count]]
        tokens = tokenizer(texts, padding="max_length", truncation=True, max_length=TOKENS, return_tensors="np")
        return {name: tokens[name].astype(np.int64) for name in ("input_ids", "attention_mask")}

    return encoded("train.tsv"), encoded("dev.tsv", TEST_SENTENCES)


def write(workload: Workload, data: Path, folder: Path) -> None:
    train, test = photographs(data) if workload.data == "imagenet" else sentences(data, workload.model)
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(export(workload.load(workload.model), next(batches(train, 2))), folder / "float.onnx")
    np.savez(folder / "train.npz", **train)
    np.savez(folder / "test.npz", **test)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--imagenet", type=Path)
    parser.add_argument("--sst2", type=Path)
    args = parser.parse_args()
    for name in args.names:
        if name not in WORKLOADS:
            parser.error(f"{name} is not one of {', '.join(WORKLOADS)}")
        if not getattr(args, WORKLOADS[name].data):
            parser.error(f"{name} needs --{WORKLOADS[name].data}")
    for name in args.names:
        write(WORKLOADS[name], getattr(args, WORKLOADS[name].data), args.folder / name)


if __name__ == "__main__":
    main()
