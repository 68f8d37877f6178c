"""Wins back the accuracy that 3-bit weights took from a digit classifier, with ONNX Runtime's training API.

It uses the digits that ship with the project, or the full MNIST if FOLDER has its four gzipped IDX files:

    python examples/mnist.py [FOLDER]
"""

import gzip
import sys
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import onnx_qat
from onnx_qat.training import artifacts
from onnx_qat.training.api import CheckpointState, LinearLRScheduler, Module, Optimizer

SHIPPED = Path(__file__).resolve().parents[1] / "artifacts/mnist"
MODEL = SHIPPED / "model.onnx"
EPOCHS = 5
BATCH_SIZE = 64


def read_digits(folder: Path, split: str) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Returns the flat images of "train" or "t10k", scaled to 0..1, and their labels."""
    images = gzip.decompress((folder / f"{split}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((folder / f"{split}-labels-idx1-ubyte.gz").read_bytes())
    pixels = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28 * 28).astype(np.float32)
    return pixels / np.float32(255), np.frombuffer(labels, np.uint8, offset=8).astype(np.int64)


def generate(folder: Path) -> None:
    """Writes the training, eval and optimizer graphs, and the first checkpoint."""
    summary = onnx_qat.inspect(MODEL)
    for quantizer in summary["quantizers"]:
        if quantizer["zero_point_created"]:
            print(f"The zero point of '{quantizer['tensor']}' is missing, and will be created.")
    artifacts.generate_artifacts(
        MODEL,
        requires_grad=[weight["name"] for weight in summary["trained"]],
        loss=artifacts.LossType.CrossEntropyLoss,
        optimizer=artifacts.OptimType.AdamW,
        artifact_directory=folder,
        prefix="mnist_",
    )


def train(folder: Path, images: NDArray[np.float32], labels: NDArray[np.int64]) -> Path:
    """Trains with the artifacts, and returns the path of the trained model."""
    state = CheckpointState.load_checkpoint(folder / "mnist_checkpoint")
    module = Module(folder / "mnist_training_model.onnx", state, folder / "mnist_eval_model.onnx")
    optimizer = Optimizer(folder / "mnist_optimizer_model.onnx", module)
    steps_per_epoch = len(images) // BATCH_SIZE
    scheduler = LinearLRScheduler(optimizer, 10, EPOCHS * steps_per_epoch, 2e-3)
    random = np.random.default_rng(0)
    for epoch in range(1, EPOCHS + 1):
        losses = []
        for batch in np.array_split(random.permutation(len(images)), steps_per_epoch):
            losses.append(module(images[batch], labels[batch]))
            optimizer.step()
            scheduler.step()
            module.lazy_reset_grad()
        print(f"Epoch {epoch}: loss {np.mean(losses):.4f}")
    module.export_model_for_inferencing(folder / "trained.onnx", ["logits"])
    return folder / "trained.onnx"


def main() -> None:
    digits = Path(sys.argv[1]) if len(sys.argv) > 1 else SHIPPED
    with tempfile.TemporaryDirectory() as scratch:
        generate(Path(scratch))
        trained = train(Path(scratch), *read_digits(digits, "train"))
        for when, model in (("before", MODEL), ("after", trained)):
            scores = onnx_qat.evaluate(model, data=read_digits(digits, "t10k"))
            print(f"Accuracy {when} training: {scores['accuracy']:.2%} of {scores['samples']} test digits")


if __name__ == "__main__":
    main()
