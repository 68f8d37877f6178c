"""Takes a run from ONNX Runtime's training API to `qat import`, and back with `qat export --ort-checkpoint`.

It needs requirements-ort-training.txt, in an environment of its own. For each case ONNX Runtime generates artifacts and
trains three steps, we train three, and it trains three more. The losses must be those of nine steps there.
"""

import json
import sys
from unittest.mock import MagicMock

import numpy as np
import onnx
import pytest
from onnx import helper

from tests.python.support.graphs import float_model

LEARNING_RATE = 0.02
TOLERANCE = 1e-4
TRAINABLE = ["w", "gain", "shift", "head"]
FROZEN = ["mean", "variance", "bias"]
PROPERTIES = {"epoch": 3, "best": 0.25, "note": "é"}

pytestmark = pytest.mark.ort_training


@pytest.fixture(scope="module")
def training():
    """The package `onnxruntime.training`. It is imported late, so that other environments can collect this file."""
    # These two modules need PyTorch, and the training API does not need them.
    sys.modules["onnxruntime.training.optim"] = MagicMock()
    sys.modules["onnxruntime.training.ortmodule"] = MagicMock()
    import onnxruntime.training.api
    import onnxruntime.training.artifacts
    import onnxruntime.training.onnxblock

    onnxruntime.set_default_logger_severity(3)
    return onnxruntime.training


def settings(training, case):
    """Returns a case's loss and optimizer, and the operator that ends its model, if any."""
    losses = training.artifacts.LossType
    optimizers = training.artifacts.OptimType
    blocks = training.onnxblock
    match case:
        case "cross_entropy_adamw":
            return losses.CrossEntropyLoss, optimizers.AdamW, None
        case "squared_error_sgd":
            return losses.MSELoss, optimizers.SGD, None
        case "absolute_error_decay":
            return losses.L1Loss, blocks.optim.AdamW(weight_decay=0.5, betas=(0.8, 0.9), eps=1e-2), None
        case "binary_clipping":
            return losses.BCEWithLogitsLoss, blocks.optim.AdamW(clip_grad=blocks.optim.ClipGradNorm(0.1)), None
        case "no_bias_correction":
            return losses.CrossEntropyLoss, blocks.optim.AdamW(bias_correction=False), None
        case "loss_after_softmax":
            return losses.CrossEntropyLoss, optimizers.AdamW, "Softmax"
        case "summed_loss":
            return blocks.loss.MSELoss(reduction="sum"), optimizers.AdamW, "Tanh"


def noise(random, *shape):
    return random.normal(0, 0.3, shape).astype(np.float32)


def small_cnn(random, last_operator):
    """Builds a model with a BatchNormalization, whose statistics ONNX Runtime updates in training."""
    constants = {
        "w": noise(random, 3, 1, 3, 3),
        "gain": 1 + noise(random, 3),
        "shift": noise(random, 3),
        "mean": noise(random, 3),
        "variance": 1 + abs(noise(random, 3)),
        "head": noise(random, 4, 12),
        "bias": noise(random, 4),
    }
    nodes = [
        helper.make_node("Conv", ["x", "w"], ["h"]),
        helper.make_node("BatchNormalization", ["h", "gain", "shift", "mean", "variance"], ["n"], momentum=0.8),
        helper.make_node("Relu", ["n"], ["r"]),
        helper.make_node("Flatten", ["r"], ["f"]),
        helper.make_node("Gemm", ["f", "head", "bias"], ["y0"], transB=1),
    ]
    if last_operator:
        nodes.append(helper.make_node(last_operator, ["y0"], ["y1"]))
    return float_model("net", nodes, {"x": ["N", 1, 4, 4]}, {nodes[-1].output[0]: ["N", 4]}, constants)


class TheirRun:
    """Some steps in ONNX Runtime from a checkpoint: each step's loss, the eval loss around them, and the last state."""

    def __init__(self, api, checkpoint, batch, steps):
        folder = checkpoint.parent
        self.state = api.CheckpointState.load_checkpoint(checkpoint)
        module = api.Module(folder / "training_model.onnx", self.state, folder / "eval_model.onnx")
        optimizer = api.Optimizer(folder / "optimizer_model.onnx", module)
        optimizer.set_learning_rate(LEARNING_RATE)
        self.eval_before = float(module.eval()(*batch.values()))
        self.losses = []
        for _ in range(steps):
            self.losses.append(float(module.train()(*batch.values())))
            optimizer.step()
            module.lazy_reset_grad()
        self.eval_after = float(module.eval()(*batch.values()))


@pytest.mark.parametrize("has_their_graphs", [False, True])
@pytest.mark.parametrize("loss", ["CrossEntropyLoss", "MSELoss", "L1Loss", "BCEWithLogitsLoss"])
def test_either_package_trains_with_the_artifacts_of_either(training, tmp_path, loss, has_their_graphs):
    import onnx_qat.training

    random = np.random.default_rng(0)
    model = small_cnn(random, None)
    batch = {"x": noise(random, 8, 1, 4, 4)}
    batch["y"] = np.arange(8) % 4 if loss == "CrossEntropyLoss" else abs(noise(random, 8, 4))
    artifacts = (training if has_their_graphs else onnx_qat.training).artifacts
    artifacts.generate_artifacts(
        model, TRAINABLE, FROZEN, artifacts.LossType[loss], artifacts.OptimType.AdamW, tmp_path
    )

    theirs = TheirRun(training.api, tmp_path / "checkpoint", batch, steps=6)
    ours = TheirRun(onnx_qat.training.api, tmp_path / "checkpoint", batch, steps=3)
    assert theirs.losses[-1] < theirs.losses[0]
    assert ours.losses == pytest.approx(theirs.losses[:3], rel=TOLERANCE)
    onnx_qat.training.api.CheckpointState.save_checkpoint(ours.state, tmp_path / "ours", include_optimizer_state=True)
    resumed = TheirRun(training.api, tmp_path / "ours", batch, steps=3)
    assert resumed.losses == pytest.approx(theirs.losses[3:], rel=TOLERANCE)
    assert resumed.eval_after == pytest.approx(theirs.eval_after, rel=TOLERANCE)


@pytest.mark.parametrize(
    "case",
    [
        "cross_entropy_adamw",
        "squared_error_sgd",
        "absolute_error_decay",
        "binary_clipping",
        "no_bias_correction",
        "loss_after_softmax",
        "summed_loss",
    ],
)
def test_a_run_goes_there_and_back(binaries, training, tmp_path, case):
    random = np.random.default_rng(0)
    loss, optimizer, last_operator = settings(training, case)
    model = small_cnn(random, last_operator)
    training.artifacts.generate_artifacts(model, TRAINABLE, FROZEN, loss, optimizer, tmp_path)
    batch = {"x": noise(random, 8, 1, 4, 4)}
    if loss == training.artifacts.LossType.CrossEntropyLoss:
        batch["labels"] = np.arange(8) % 4
    else:
        batch["target"] = abs(noise(random, 8, 4))
    np.savez(tmp_path / "batch.npz", **batch)
    calm = TheirRun(training.api, tmp_path / "checkpoint", batch, steps=9)

    first = TheirRun(training.api, tmp_path / "checkpoint", batch, steps=3)
    for name, value in PROPERTIES.items():
        first.state.properties[name] = value
    training.api.CheckpointState.save_checkpoint(first.state, tmp_path / "theirs", include_optimizer_state=True)

    schedule = f"--steps 3 --lr {LEARNING_RATE} --schedule constant"
    for line in (
        "import . --out ours --checkpoint theirs",
        f"train ours --data batch.npz {schedule} --no-shuffle --metrics steps.jsonl",
        "export ours --ort-checkpoint returned --out trained.onnx",
    ):
        binaries.qat(*line.split(), cwd=tmp_path)
    our_losses = [json.loads(line)["loss"] for line in (tmp_path / "steps.jsonl").read_text().splitlines()]
    our_eval = binaries.qat_json("eval", "ours", "--data", "batch.npz", cwd=tmp_path)["loss"]
    onnx.checker.check_model(tmp_path / "trained.onnx", full_check=True)

    last = TheirRun(training.api, tmp_path / "returned", batch, steps=3)
    assert dict(iter(last.state.properties)) == PROPERTIES
    assert [*first.losses, *our_losses, *last.losses] == pytest.approx(calm.losses, rel=TOLERANCE)
    assert first.eval_before == pytest.approx(calm.eval_before, rel=TOLERANCE)
    assert our_eval == pytest.approx(last.eval_before, rel=TOLERANCE)
    assert last.eval_after == pytest.approx(calm.eval_after, rel=TOLERANCE)
