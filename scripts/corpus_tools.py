"""Exports, quantizes and records one corpus case."""

import contextlib
import io
import json
import logging
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
import torch
from numpy.typing import NDArray
from onnxruntime import quantization as oq
from torch_reference import load, loss_of

# Arrays by name. numpy's stubs refuse `**arrays` in savez unless the values are Any.
Arrays = dict[str, Any]

warnings.filterwarnings("ignore")
logging.disable(logging.WARNING)
ort.set_default_logger_severity(3)


def export(
    module: torch.nn.Module,
    feeds: Arrays,
    opset: int = 17,
    dynamo: bool = False,
    output: str = "logits",
    **options: Any,
) -> onnx.ModelProto:
    """Exports with a dynamic batch axis, and a dynamic sequence axis for token inputs."""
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


def quantize(model: onnx.ModelProto, feeds: Arrays, **options: Any) -> onnx.ModelProto:
    """Runs onnxruntime's quantize_static, calibrated on one batch."""

    class Reader(oq.CalibrationDataReader):
        batches = iter([feeds])

        def get_next(self) -> Arrays | None:
            return next(self.batches, None)

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        onnx.save(model, f"{folder}/float.onnx")
        oq.quantize_static(f"{folder}/float.onnx", f"{folder}/qdq.onnx", Reader(), **options)
        return onnx.load(f"{folder}/qdq.onnx")


def run_literally(path: Path, feeds: Arrays) -> NDArray[Any]:
    """The model's first output in onnxruntime, each node computed as the ONNX spec words it."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(str(path), options).run(None, feeds)[0]


def distance(actual: Any, expected: Any, floor: float = 0.0) -> float:
    gap = np.linalg.norm(np.float64(actual) - np.float64(expected))
    norm: Any = np.linalg.norm(np.float64(expected))
    return float(gap / max(norm, floor, 1e-30))


def gradient_distance(actual: Arrays, expected: Arrays) -> float:
    """The worst relative L2 error of one tensor. Near-zero gradients are judged against the largest."""
    floor = 0.01 * max(np.linalg.norm(g) for g in expected.values())
    return max(distance(actual[name], g, floor) for name, g in expected.items())


def differentiate(
    path: Path, feeds: Arrays, target: NDArray[Any], loss: str, jitter: float = 0.0
) -> tuple[NDArray[Any], float, Arrays]:
    reference = load(path, jitter=jitter)
    output = reference(
        {k: torch.from_numpy(v.astype(np.float32) if v.dtype == np.float16 else v) for k, v in feeds.items()}
    )
    value = loss_of(loss, output, torch.from_numpy(target))
    value.backward()
    reached = {k: p for k, p in reference.parameters.items() if p.grad is not None and "inv_freq" not in k}
    weights = {k: p for k, p in reached.items() if p.numel() > 1 or "bias" in k}
    return output.detach().numpy(), value.item(), {k: p.grad.numpy() for k, p in weights.items()}


def record(
    folder: str | Path,
    model: onnx.ModelProto,
    feeds: Arrays,
    about: str,
    loss: str = "cross-entropy",
    external: bool = False,
    least: float = 0.002,
) -> float:
    """Writes model.onnx, batch.npz, expected.npz and case.json. Returns the gradient tolerance."""
    folder = Path(folder)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    path = folder / "model.onnx"
    onnx.save(model, path, save_as_external_data=external, location="model.onnx.data", size_threshold=256)
    expected = run_literally(path, feeds).astype(np.float32)
    rng = np.random.default_rng(0)
    target: Any
    if loss == "cross-entropy":
        name, target = "labels", rng.integers(expected.shape[1], size=expected.shape[:1] + expected.shape[2:])
    else:
        name, target = "target", rng.random(expected.shape, np.float32)
    output, value, gradients = differentiate(path, feeds, target, loss)
    torch.manual_seed(0)
    shaken = [differentiate(path, feeds, target, loss, jitter=1e-6) for _ in range(24)]
    agreement = distance(output, expected)
    output_noise = max(distance(s[0], expected) for s in shaken)
    gradient_noise = max(gradient_distance(s[2], gradients) for s in shaken)
    case: dict[str, Any] = {
        "about": about,
        "loss": loss,
        "loss_value": value,
        "output_tolerance": round(max(least, 2 * output_noise), 4),
        "gradient_tolerance": round(max(least, 2 * gradient_noise), 4),
    }
    np.savez_compressed(folder / "batch.npz", **feeds, **{name: target})
    np.savez_compressed(folder / "expected.npz", output=expected, **{f"grad:{k}": g for k, g in gradients.items()})
    (folder / "case.json").write_text(json.dumps(case, indent=1) + "\n")
    size = sum(f.stat().st_size for f in folder.iterdir()) // 1024
    print(
        f"{folder.name:32} reference vs onnxruntime {agreement:.1e}, tolerances {case['output_tolerance']} and "
        f"{case['gradient_tolerance']}, {len(gradients)} weights, {size} KiB",
        flush=True,
    )
    return case["gradient_tolerance"]
