"""Times feeding from PyTorch's DataLoader against feeding from memory: python -m benches.time_loader FOLDER/NAME

The workload comes from make_benchmarks.py. The loader draws from tensors, so that only the feeding is timed, and not
the decoding of images. The two take turns. Each keeps its best job, and the median of its steps.
"""

import itertools
import sys
import tempfile
import time
from collections.abc import Iterator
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


def time_step(module: api.Module, optimizer: api.Optimizer, batches: Iterator[Any]) -> float:
    start = time.perf_counter()
    module(*next(batches))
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

    model = workload / "model.onnx"
    sources = [loader, scratch / "data.npz"]
    jobs = [[time_finetune(model, data, batch_size, scratch) for data in sources] for _ in range(ROUNDS)]
    fed, stored = np.min(jobs, axis=0)
    print(f"finetune: {fed:.1f} s from the loader, {fed / stored - 1:+.1%} against a file")

    feeds = [itertools.chain(*[loader] * ROUNDS), itertools.repeat(list(batch.values()))]
    steps = [[time_step(module, optimizer, batches) for batches in feeds] for _ in range(ROUNDS * STEPS)]
    fed, held = np.median(steps, axis=0)
    print(f"Module: {1000 * fed:.0f} ms a step from the loader, {fed / held - 1:+.1%} against arrays")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), Path(folder))
