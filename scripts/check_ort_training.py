"""Checks `qat import` and `qat export --ort-checkpoint` against ONNX Runtime: python check_ort_training.py BIN_FOLDER

It needs requirements-ort-training.txt, in an environment of its own. For each case ONNX Runtime generates artifacts and
trains three steps, we train three, and it trains three more. The losses must be those of nine steps there.
"""

import json
import logging
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

import numpy as np
import onnx
from onnx import helper, numpy_helper

# These two modules need PyTorch, and the training API does not need them.
sys.modules["onnxruntime.training.optim"] = sys.modules["onnxruntime.training.ortmodule"] = MagicMock()
import onnxruntime  # noqa: E402
from onnxruntime.training import api, artifacts, onnxblock  # noqa: E402

RATE, TOLERANCE = 0.02, 1e-4
RANDOM = np.random.default_rng(0)
LOSS, OPTIMIZER, ADAMW = artifacts.LossType, artifacts.OptimType, onnxblock.optim.AdamW
# The last operators of the model, and the loss and the optimizer.
CASES: dict[str, tuple[list[str], Callable[[], tuple[Any, Any]]]] = {
    "cross-entropy, AdamW": ([], lambda: (LOSS.CrossEntropyLoss, OPTIMIZER.AdamW)),
    "squared error, SGD": ([], lambda: (LOSS.MSELoss, OPTIMIZER.SGD)),
    "absolute error, decay": ([], lambda: (LOSS.L1Loss, ADAMW(weight_decay=0.5, betas=(0.8, 0.9), eps=1e-2))),
    "binary, clipping": ([], lambda: (LOSS.BCEWithLogitsLoss, ADAMW(clip_grad=onnxblock.optim.ClipGradNorm(0.1)))),
    "no bias correction": ([], lambda: (LOSS.CrossEntropyLoss, ADAMW(bias_correction=False))),
    "a loss after Softmax": (["Softmax"], lambda: (LOSS.CrossEntropyLoss, OPTIMIZER.AdamW)),
    "a summed loss": (["Tanh"], lambda: (onnxblock.loss.MSELoss(reduction="sum"), OPTIMIZER.AdamW)),
}


def noise(*shape: int) -> Any:
    return RANDOM.normal(0, 0.3, shape).astype(np.float32)


def model(tail: list[str]) -> onnx.ModelProto:
    """With BatchNormalization, which trains there, and a frozen bias."""
    values = {"w": noise(3, 1, 3, 3), "gain": 1 + noise(3), "shift": noise(3), "mean": noise(3)}
    values |= {"variance": 1 + abs(noise(3)), "head": noise(4, 12), "bias": noise(4)}
    nodes = [
        helper.make_node("Conv", ["x", "w"], ["h"]),
        helper.make_node("BatchNormalization", ["h", "gain", "shift", "mean", "variance"], ["n"], momentum=0.8),
        helper.make_node("Relu", ["n"], ["r"]),
        helper.make_node("Flatten", ["r"], ["f"]),
        helper.make_node("Gemm", ["f", "head", "bias"], ["y0"], transB=1),
        *(helper.make_node(kind, [f"y{at}"], [f"y{at + 1}"]) for at, kind in enumerate(tail)),
    ]
    inputs = [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["N", 1, 4, 4])]
    outputs = [helper.make_tensor_value_info(f"y{len(tail)}", onnx.TensorProto.FLOAT, ["N", 4])]
    graph = helper.make_graph(nodes, "net", inputs, outputs, [numpy_helper.from_array(v, k) for k, v in values.items()])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def train_there(folder: Path, checkpoint: str, batch: dict[str, Any], steps: int) -> tuple[list[float], Any]:
    """Returns the eval loss at the start, each step's loss and the eval loss at the end; and the state."""
    state = api.CheckpointState.load_checkpoint(folder / checkpoint)
    module = api.Module(folder / "training_model.onnx", state, folder / "eval_model.onnx")
    optimizer = api.Optimizer(folder / "optimizer_model.onnx", module)
    optimizer.set_learning_rate(RATE)
    losses = [float(module.eval()(*batch.values()))]
    for _ in range(steps):
        losses.append(float(module.train()(*batch.values())))
        optimizer.step()
        module.lazy_reset_grad()
    return [*losses, float(module.eval()(*batch.values()))], state


def check(qat: Path, folder: Path, tail: list[str], loss: Any, optimizer: Any) -> float:
    def call(line: str) -> str:
        done = subprocess.run([qat, *line.split()], cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    trainable, frozen = ["w", "gain", "shift", "head"], ["mean", "variance", "bias"]
    artifacts.generate_artifacts(model(tail), trainable, frozen, loss, optimizer, folder)
    answers = {"labels": np.arange(8) % 4} if loss == LOSS.CrossEntropyLoss else {"target": abs(noise(8, 4))}
    np.savez(folder / "batch.npz", **(batch := {"x": noise(8, 1, 4, 4)} | answers))
    calm, _ = train_there(folder, "checkpoint", batch, 9)

    first, state = train_there(folder, "checkpoint", batch, 3)
    properties = {"epoch": 3, "best": 0.25, "note": "é"}
    for name, value in properties.items():
        state.properties[name] = value
    api.CheckpointState.save_checkpoint(state, folder / "theirs", include_optimizer_state=True)
    call("import . --out ours --checkpoint theirs")
    call(f"train ours --data batch.npz --steps 3 --lr {RATE} --schedule constant --no-shuffle --metrics steps.jsonl")
    ours = [json.loads(line)["loss"] for line in (folder / "steps.jsonl").read_text().splitlines()]
    call("export ours --ort-checkpoint returned --out trained.onnx")
    onnx.checker.check_model(folder / "trained.onnx", full_check=True)
    last, state = train_there(folder, "returned", batch, 3)
    assert dict(iter(state.properties)) == properties, "the properties have changed"

    scored = json.loads(call("eval ours --data batch.npz --json"))["loss"]
    return float(np.abs(np.array([*first[:-1], *ours, *last[1:], scored]) / [*calm, last[0]] - 1).max())


def main() -> None:
    logging.disable(logging.WARNING)
    onnxruntime.set_default_logger_severity(3)
    errors = []
    for name, (tail, settings) in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            errors.append(check(Path(sys.argv[1]).resolve() / "qat", Path(folder), tail, *settings()))
        print(f"{name}: the losses differ by at most {errors[-1]:.1e}", flush=True)
    sys.exit(0 if all(error < TOLERANCE for error in errors) else 1)


if __name__ == "__main__":
    main()
