"""Writes the accuracy workloads: python make_accuracy.py FOLDER [--sst2 TSV_FOLDER]

Each is FOLDER/NAME/{float.onnx, train.npz, test.npz} and QDQ models from quantize_static. `fashion` needs Debian's
dataset-fashion-mnist. `sst2` needs a folder with SST-2's train.tsv and dev.tsv: lines of a sentence, a tab and a label.
"""

import argparse
import copy
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from corpus_tools import export, quantize
from make_corpus import Q
from mnist_tools import read_idx
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

FASHION_MODEL = Path(__file__).resolve().parent.parent / "artifacts/fashion/float.onnx"
FASHION_DATA = Path("/usr/share/datasets/fashion-mnist")


def saved_and_raised(model: onnx.ModelProto, folder: Path) -> onnx.ModelProto:
    """Saves the float model, and returns it at the opset that 4 bits need."""
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / "float.onnx")
    model = onnx.version_converter.convert_version(model, 21)
    model.ir_version = 10
    return model


def with_batch_norm(model: onnx.ModelProto, images: Any) -> onnx.ModelProto:
    """The same function, with a BatchNormalization after each Conv that holds the statistics of that Conv's output."""
    model, convs = copy.deepcopy(model), [node.output[0] for node in model.graph.node if node.op_type == "Conv"]
    outputs: Any = ReferenceEvaluator(model).run(None, {"input": images}, intermediate=True)
    for name in convs:
        mean, variance = outputs[name].mean((0, 2, 3)), outputs[name].var((0, 2, 3))
        vectors = {"gain": np.sqrt(variance + np.float32(1e-5)), "shift": mean, "mean": mean, "variance": variance}
        model.graph.initializer.extend(numpy_helper.from_array(v, f"{name}_{key}") for key, v in vectors.items())
        at = [node.output[0] for node in model.graph.node].index(name)
        model.graph.node[at].output[0] = f"{name}_raw"
        inputs = [f"{name}_{key}" for key in ("raw", *vectors)]
        model.graph.node.insert(at + 1, onnx.helper.make_node("BatchNormalization", inputs, [name]))
    return model


def fashion(folder: Path) -> None:
    model = saved_and_raised(onnx.load(FASHION_MODEL), folder)
    for split, stem in (("test", "t10k"), ("train", "train")):
        images = read_idx(FASHION_DATA / f"{stem}-images-idx3-ubyte.gz").reshape(-1, 1, 28, 28) / np.float32(255)
        labels = read_idx(FASHION_DATA / f"{stem}-labels-idx1-ubyte.gz").astype(np.int64)
        np.savez(folder / f"{split}.npz", input=images, labels=labels)
    np.savez(folder / "unlabelled.npz", input=images)
    onnx.save(with_batch_norm(model, images[:512]), folder / "batch_norm.onnx")

    edges = [node.output[0] for node in model.graph.node if node.op_type in ("GlobalAveragePool", "Flatten", "Gemm")]
    eight_bit = {"TensorQuantOverrides": {name: [{"quant_type": Q.QUInt8}] for name in ["input", *edges]}}
    for name, activations, extra in (("w4a8", Q.QUInt8, {}), ("w4a4", Q.QUInt4, eight_bit)):
        types = {"per_channel": True, "weight_type": Q.QInt4, "activation_type": activations}
        onnx.save(quantize(model, {"input": images[:512]}, extra_options=extra, **types), folder / f"{name}.onnx")


def sst2(folder: Path, sentences: Path) -> None:
    """DistilBERT fine-tuned on SST-2, from Hugging Face."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer = AutoTokenizer.from_pretrained(name)
    folder.mkdir(parents=True, exist_ok=True)
    for split, stem in (("test", "dev"), ("train", "train")):
        texts, labels = zip(*(line.rsplit("\t", 1) for line in (sentences / f"{stem}.tsv").read_text().splitlines()))
        encoded = tokenizer(list(texts), padding="max_length", truncation=True, max_length=48, return_tensors="np")
        feeds = {key: encoded[key].astype(np.int64) for key in ("input_ids", "attention_mask")}
        np.savez(folder / f"{split}.npz", **feeds, labels=np.array(labels, np.int64))

    class Logits(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = AutoModelForSequenceClassification.from_pretrained(name, attn_implementation="eager")

        def forward(self, input_ids: Any, attention_mask: Any) -> Any:
            return self.model(input_ids=input_ids, attention_mask=attention_mask).logits

    feeds = {key: value[:64] for key, value in feeds.items()}
    model = saved_and_raised(export(Logits(), feeds, 20), folder)
    weights = {tensor.name for tensor in model.graph.initializer}
    quantized = quantize(
        model,
        feeds,
        per_channel=True,
        weight_type=Q.QInt4,
        activation_type=Q.QUInt4,
        nodes_to_quantize=[
            node.name for node in model.graph.node if node.op_type == "MatMul" and node.input[1] in weights
        ],
        op_types_to_quantize=["MatMul"],
        extra_options={"MatMulConstBOnly": True, "OpTypesToExcludeOutputQuantization": ["MatMul"]},
    )
    onnx.save(quantized, folder / "w4a4.onnx")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sst2", type=Path)
    args = parser.parse_args()
    fashion(args.folder / "fashion")
    if args.sst2:
        sst2(args.folder / "sst2", args.sst2)


if __name__ == "__main__":
    main()
