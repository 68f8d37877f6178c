"""Times feeding from PyTorch's DataLoader against feeding from memory: python -m benches.time_loader FOLDER/NAME

The workload comes from make_benchmarks.py. The loader draws from tensors, so that only the feeding is timed, and not
the decoding of images. The two take turns, and each keeps its best round.
"""

import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

import onnx_qat
from onnx_qat.training import api, artifacts
from tests.python.support.arrays import repeated

STEPS = 24
ROUNDS = 3


def time_finetune(model: Path, data: Any, batch_size: int, scratch: Path) -> float:
    start = time.perf_counter()
    options: dict[str, Any] = {"steps": STEPS, "batch_size": batch_size, "lr": 1e-6, "no_engine_check": True}
    onnx_qat.finetune(model, data, scratch / "trained.onnx", **options)
    return time.perf_counter() - start


def time_module(module: api.Module, optimizer: api.Optimizer, batches: Iterable[Any]) -> float:
    start = time.perf_counter()
    for batch in batches:
        module(*batch)
        optimizer.step()
        module.lazy_reset_grad()
    return time.perf_counter() - start


def main(workload: Path, scratch: Path) -> None:
    batch = dict(np.load(workload / "batch.npz"))
    batch_size = len(batch["labels"])
    arrays = repeated(batch, STEPS)
    np.savez(scratch / "data.npz", **arrays)
    loader = DataLoader(TensorDataset(*map(torch.from_numpy, arrays.values())), batch_size, shuffle=True)

    loss = artifacts.LossType.CrossEntropyLoss
    artifacts.generate_artifacts(workload / "float.onnx", None, None, loss, artifacts.OptimType.AdamW, scratch)
    module = api.Module(scratch / "training_model.onnx", api.CheckpointState.load_checkpoint(scratch / "checkpoint"))
    optimizer = api.Optimizer(scratch / "optimizer_model.onnx", module)
    optimizer.set_learning_rate(1e-6)

    rounds = [
        (
            time_finetune(workload / "model.onnx", loader, batch_size, scratch),
            time_finetune(workload / "model.onnx", scratch / "data.npz", batch_size, scratch),
            time_module(module, optimizer, loader),
            time_module(module, optimizer, [list(batch.values())] * STEPS),
        )
        for _ in range(ROUNDS)
    ]
    best = np.min(rounds, axis=0)
    print(f"finetune: {best[0]:.1f} s from the loader, {best[0] / best[1] - 1:+.1%} against a file")
    print(f"Module: {best[2]:.1f} s from the loader, {best[2] / best[3] - 1:+.1%} against arrays")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), Path(folder))
