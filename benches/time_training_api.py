"""Times a step of ONNX Runtime's training API: python -m benches.time_training_api PACKAGE MODEL BATCH

PACKAGE is onnxruntime or onnx_qat, and is all that differs between the two. It prints JSON.
"""

import importlib
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import onnx

SECONDS = 3
MIN_STEPS = 6


def main(package: str, model_path: str, batch_path: str) -> None:
    if package == "onnxruntime":
        # These two modules need PyTorch, and the training API does not need them.
        sys.modules["onnxruntime.training.optim"] = sys.modules["onnxruntime.training.ortmodule"] = MagicMock()
    artifacts = importlib.import_module(f"{package}.training.artifacts")
    api = importlib.import_module(f"{package}.training.api")
    model = onnx.load(model_path)
    weights = [own.name for own in model.graph.initializer if own.data_type == onnx.TensorProto.FLOAT and own.dims]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        loss = artifacts.LossType.CrossEntropyLoss
        artifacts.generate_artifacts(model, weights, [], loss, artifacts.OptimType.AdamW, folder)
        state = api.CheckpointState.load_checkpoint(folder / "checkpoint")
        module = api.Module(folder / "training_model.onnx", state, folder / "eval_model.onnx")
        optimizer = api.Optimizer(folder / "optimizer_model.onnx", module)
    optimizer.set_learning_rate(1e-6)
    batch = list(np.load(batch_path).values())

    losses = []
    seconds: list[float] = []
    end = time.perf_counter() + SECONDS
    while time.perf_counter() < end or len(seconds) < MIN_STEPS:
        start = time.perf_counter()
        losses.append(float(module(*batch)))
        optimizer.step()
        module.lazy_reset_grad()
        seconds.append(time.perf_counter() - start)
    print(json.dumps({"step_ms": 1000 * statistics.median(seconds[1:]), "first_loss": losses[0]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
