"""Times one PyTorch AdamW training step: python -m benches.time_torch FOLDER/NAME MODE [--device cuda] [--bf16]

Modes: eager (torch.ao's fake-quant kernels), compile (torch.compile, which fuses them), float (no quantizers).
Prints JSON: the median step in ms, and the growth of peak memory during training in MiB.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from tests.python.recording.torch_reference import load


def status_mib(field: str) -> float:
    """Reads one of Linux's figures for this process's memory."""
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) / 1024


def training_step(args: argparse.Namespace) -> Callable[[], float]:
    """Loads the workload, and returns a function that takes a step and returns its loss."""
    batch = dict(np.load(args.workload / "batch.npz"))
    feeds = {name: torch.from_numpy(array) for name, array in batch.items()}
    labels = feeds.pop("labels").to(args.device)
    path = args.workload / ("float.onnx" if args.mode == "float" else "model.onnx")
    model = load(path, style="native" if args.mode == "eager" else "fusable")
    with torch.no_grad():
        model.specialize(feeds)
    model.to(args.device)
    for name, tensor in feeds.items():
        feeds[name] = tensor.to(args.device)
        if tensor.dim() == 4:
            feeds[name] = feeds[name].contiguous(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters.values(), 1e-5, fused=True)

    def eager_forward() -> torch.Tensor:
        with torch.autocast(args.device, torch.bfloat16, enabled=args.bf16):
            return torch.nn.functional.cross_entropy(model(feeds), labels)

    forward = torch.compile(eager_forward, fullgraph=True) if args.mode == "compile" else eager_forward

    def step() -> float:
        optimizer.zero_grad()
        loss = forward()
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def timed(step: Callable[[], float]) -> tuple[float, float]:
    """Takes a step, and returns its seconds and its loss."""
    start = time.perf_counter()
    loss = step()
    return time.perf_counter() - start, loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", type=Path)
    parser.add_argument("mode", choices=["eager", "compile", "float"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--seconds", type=float, default=6)
    args = parser.parse_args()

    baseline = status_mib("VmRSS")
    step = training_step(args)
    first_seconds, first_loss = timed(step)
    # Forget the peak that loading and compiling made.
    Path("/proc/self/clear_refs").write_text("5")
    step()
    times: list[float] = []
    while len(times) < 5 or sum(times) < args.seconds:
        times.append(timed(step)[0])
    memory = torch.cuda.max_memory_allocated() / 2**20 if args.device == "cuda" else status_mib("VmHWM") - baseline
    report = {
        "step_ms": round(1000 * statistics.median(times), 3),
        "memory_mib": round(memory),
        "first_step_s": round(first_seconds, 1),
        "first_loss": round(first_loss, 4),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
