"""Writes the accuracy workloads: python -m benches.make_accuracy FOLDER [--sst2 TSV_FOLDER]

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
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from onnxruntime.quantization import QuantType

from tests.python.recording.record import export
from tests.python.support.mnist import idx_paths, read_idx
from tests.python.support.paths import ARTIFACTS
from tests.python.support.peer import quantize_static

FASHION_MODEL = ARTIFACTS / "fashion/float.onnx"
FASHION_DATA = Path("/usr/share/datasets/fashion-mnist")


def saved_and_raised(model: onnx.ModelProto, folder: Path) -> onnx.ModelProto:
    """Saves the float model, and returns it at the opset that 4 bits need."""
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / "float.onnx")
    model = onnx.version_converter.convert_version(model, 21)
    model.ir_version = 10
    return model


def with_batch_norm(model: onnx.ModelProto, images: Any) -> onnx.ModelProto:
    """Returns the same function, with a BatchNormalization after each Conv that holds its output's statistics."""
    model = copy.deepcopy(model)
    convs = [node.output[0] for node in model.graph.node if node.op_type == "Conv"]
    outputs: Any = ReferenceEvaluator(model).run(None, {"input": images}, intermediate=True)
    for name in convs:
        mean = outputs[name].mean((0, 2, 3))
        variance = outputs[name].var((0, 2, 3))
        vectors = {"gain": np.sqrt(variance + np.float32(1e-5)), "shift": mean, "mean": mean, "variance": variance}
        model.graph.initializer.extend(numpy_helper.from_array(v, f"{name}_{key}") for key, v in vectors.items())
        at = [node.output[0] for node in model.graph.node].index(name)
        model.graph.node[at].output[0] = f"{name}_raw"
        inputs = [f"{name}_{key}" for key in ("raw", *vectors)]
        model.graph.node.insert(at + 1, onnx.helper.make_node("BatchNormalization", inputs, [name]))
    return model


def fashion(folder: Path) -> None:
    """Writes the tutorial's CNN on Fashion-MNIST, with 4-bit weights and activations of 8 and 4 bits."""
    model = saved_and_raised(onnx.load(FASHION_MODEL), folder)
    for split, stem in (("test", "t10k"), ("train", "train")):
        pixels, classes = map(read_idx, idx_paths(FASHION_DATA, stem))
        images = pixels.reshape(-1, 1, 28, 28) / np.float32(255)
        labels = classes.astype(np.int64)
        np.savez(folder / f"{split}.npz", input=images, labels=labels)
    np.savez(folder / "unlabelled.npz", input=images)
    onnx.save(with_batch_norm(model, images[:512]), folder / "batch_norm.onnx")

    edges = [node.output[0] for node in model.graph.node if node.op_type in ("GlobalAveragePool", "Flatten", "Gemm")]
    eight_bit = {"TensorQuantOverrides": {name: [{"quant_type": QuantType.QUInt8}] for name in ["input", *edges]}}
    for name, activations, extra in (("w4a8", QuantType.QUInt8, {}), ("w4a4", QuantType.QUInt4, eight_bit)):
        types = {"per_channel": True, "weight_type": QuantType.QInt4, "activation_type": activations}
        onnx.save(
            quantize_static(model, {"input": images[:512]}, extra_options=extra, **types), folder / f"{name}.onnx"
        )


def sst2(folder: Path, sentences: Path) -> None:
    """Writes DistilBERT fine-tuned on SST-2, from Hugging Face, with 4 bits in its layers."""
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
    quantized = quantize_static(
        model,
        feeds,
        per_channel=True,
        weight_type=QuantType.QInt4,
        activation_type=QuantType.QUInt4,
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
