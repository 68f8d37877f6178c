"""Exports a PyTorch module, and records a corpus case: its output in onnxruntime and its gradients in PyTorch."""

import contextlib
import io
import json
import logging
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import onnx
import torch
from numpy.typing import NDArray

from tests.python.recording.torch_reference import OPS, load, loss_of
from tests.python.support.arrays import Arrays, first, relative_error
from tests.python.support.paths import CORPUS
from tests.python.support.peer import outputs_of

# The operators that meant something else before opset 13.
BEFORE_OPSET_13 = {"Softmax": lambda a, x: x.flatten(a.get("axis", 1)).softmax(-1).reshape(x.shape)}
# A case whose gradients are less certain than this is drawn again.
MAX_GRADIENT_TOLERANCE = 0.02

# The exporters and quantizers warn at length.
warnings.filterwarnings("ignore")
logging.disable(logging.WARNING)


@dataclass
class Case:
    """A quantized model and a batch, ready to be recorded."""

    model: onnx.ModelProto
    feeds: Arrays
    about: str
    loss: str = "cross-entropy"
    has_external_data: bool = False
    min_tolerance: float = 0.002


@dataclass
class Pass:
    """The results of a forward and a backward pass in PyTorch."""

    output: NDArray[Any]
    loss: float
    gradients: Arrays


def export(
    module: torch.nn.Module,
    feeds: Arrays,
    opset: int = 17,
    dynamo: bool = False,
    output: str = "logits",
    **options: Any,
) -> onnx.ModelProto:
    """Exports a module with a dynamic batch axis, and a dynamic sequence axis for token inputs."""
    args = tuple(torch.from_numpy(v) for v in feeds.values())
    axes = {k: {0: "batch", 1: "sequence"} if v.dtype == np.int64 else {0: "batch"} for k, v in feeds.items()}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        path = f"{folder}/model.onnx"
        torch.onnx.export(
            module.eval(),
            args,
            path,
            input_names=list(feeds),
            output_names=[output],
            opset_version=opset,
            dynamo=dynamo,
            dynamic_axes=axes | {output: {0: "batch"}},
            **options,
        )
        model = onnx.load(path)
    # The default exporter records stack traces, which are large and hold local paths.
    for item in (model.graph, *model.graph.node):
        del item.metadata_props[:]
    return model


def gradient_error(actual: Arrays, expected: Arrays) -> float:
    """Returns the worst relative error of one gradient. Those near zero are judged against the largest."""
    floor = 0.01 * max(np.linalg.norm(gradient) for gradient in expected.values())
    return max(relative_error(actual[name], gradient, floor) for name, gradient in expected.items())


def differentiate(path: Path, case: Case, target: NDArray[Any], jitter: float = 0.0) -> Pass:
    """Runs a model in PyTorch, and takes the gradients of its weights and biases."""
    reference = load(path, jitter=jitter)
    widened = {name: x.astype(np.float32) if x.dtype == np.float16 else x for name, x in case.feeds.items()}
    output = reference({name: torch.from_numpy(x) for name, x in widened.items()})
    loss = loss_of(case.loss, output, torch.from_numpy(target))
    loss.backward()
    gradients = {
        name: parameter.grad.numpy()
        for name, parameter in reference.parameters.items()
        if parameter.grad is not None and "inv_freq" not in name and (parameter.numel() > 1 or "bias" in name)
    }
    return Pass(output.detach().numpy(), loss.item(), gradients)


def record(folder: Path, case: Case) -> float:
    """Writes model.onnx, batch.npz, expected.npz and case.json. Returns the gradient tolerance."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    path = folder / "model.onnx"
    onnx.save(
        case.model, path, save_as_external_data=case.has_external_data, location="model.onnx.data", size_threshold=256
    )
    expected = first(outputs_of(path, case.feeds, optimized=False)).astype(np.float32)

    random = np.random.default_rng(0)
    target: Any
    if case.loss == "cross-entropy":
        target_name = "labels"
        target = random.integers(expected.shape[1], size=expected.shape[:1] + expected.shape[2:])
    else:
        target_name = "target"
        target = random.random(expected.shape, np.float32)
    exact = differentiate(path, case, target)

    # The tolerances are twice what a rounding that flips can do.
    torch.manual_seed(0)
    jittered = [differentiate(path, case, target, jitter=1e-6) for _ in range(24)]
    output_noise = max(relative_error(result.output, expected) for result in jittered)
    gradient_noise = max(gradient_error(result.gradients, exact.gradients) for result in jittered)
    facts: dict[str, Any] = {
        "about": case.about,
        "loss": case.loss,
        "loss_value": exact.loss,
        "output_tolerance": round(max(case.min_tolerance, 2 * output_noise), 4),
        "gradient_tolerance": round(max(case.min_tolerance, 2 * gradient_noise), 4),
    }

    gradients = {f"grad:{name}": gradient for name, gradient in exact.gradients.items()}
    np.savez_compressed(folder / "batch.npz", **case.feeds, **{target_name: target})
    np.savez_compressed(folder / "expected.npz", output=expected, **gradients)
    (folder / "case.json").write_text(json.dumps(facts, indent=1) + "\n")
    kib = sum(file.stat().st_size for file in folder.iterdir()) // 1024
    print(
        f"{folder.name:32} reference vs onnxruntime {relative_error(exact.output, expected):.1e}, tolerances "
        f"{facts['output_tolerance']} and {facts['gradient_tolerance']}, {len(gradients)} weights, {kib} KiB",
        flush=True,
    )
    return facts["gradient_tolerance"]


class Recorder:
    """The functions that build cases, by name."""

    def __init__(self) -> None:
        self.builders: dict[str, Callable[[], Case]] = {}

    def case(self, build: Callable[[], Case]) -> Callable[[], Case]:
        """Registers a function, as a decorator. The case takes its name."""
        self.builders[build.__name__] = build
        return build

    def main(self) -> None:
        """Records the cases that the command line names, or all.

        Each takes the first seed that keeps its values clear enough of rounding boundaries.
        """
        for name in sys.argv[1:] or self.builders:
            for seed in range(20):
                torch.manual_seed(seed)
                case = self.builders[name]()
                is_old = any(not opset.domain and opset.version < 13 for opset in case.model.opset_import)
                with patch.dict(OPS, BEFORE_OPSET_13 if is_old else {}):
                    if record(CORPUS / name, case) <= MAX_GRADIENT_TOLERANCE:
                        break
            else:
                raise SystemExit(f"{name}: no seed gives a usable tolerance")
