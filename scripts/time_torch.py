"""Times one PyTorch AdamW training step: python time_torch.py FOLDER/NAME MODE [--device cuda] [--bf16]

Modes: eager (torch.ao's fake-quant kernels), compile (torch.compile, which fuses them), float (no quantizers).
Prints JSON: the median step in ms, and the growth of peak memory during training in MiB.
"""

import argparse
import json
import statistics
import time
from pathlib import Path

import numpy as np
import torch
from torch_reference import load


def status_mib(field: str) -> float:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) / 1024


parser = argparse.ArgumentParser()
parser.add_argument("workload", type=Path)
parser.add_argument("mode", choices=["eager", "compile", "float"])
parser.add_argument("--device", default="cpu")
parser.add_argument("--bf16", action="store_true")
parser.add_argument("--repeat", type=int, default=1, help="copies of the batch to stack, to fill a GPU")
parser.add_argument("--seconds", type=float, default=6)
args = parser.parse_args()

baseline = status_mib("VmRSS")
feeds = {
    k: torch.from_numpy(np.concatenate([v] * args.repeat)) for k, v in np.load(args.workload / "batch.npz").items()
}
labels = feeds.pop("labels").to(args.device)
path = args.workload / ("float.onnx" if args.mode == "float" else "model.onnx")
model = load(path, style="native" if args.mode == "eager" else "fusable")
with torch.no_grad():
    model.specialize(feeds)
model.to(args.device)
feeds = {k: v.to(args.device) for k, v in feeds.items()}
feeds = {k: v.contiguous(memory_format=torch.channels_last) if v.dim() == 4 else v for k, v in feeds.items()}
optimizer = torch.optim.AdamW(model.parameters.values(), 1e-5, fused=True)


def forward() -> torch.Tensor:
    with torch.autocast(args.device, torch.bfloat16, enabled=args.bf16):
        return torch.nn.functional.cross_entropy(model(feeds), labels)


forward = torch.compile(forward) if args.mode == "compile" else forward


def step() -> tuple[float, float]:
    start = time.perf_counter()
    optimizer.zero_grad()
    loss = forward()
    loss.backward()
    optimizer.step()
    value = loss.item()
    return time.perf_counter() - start, value


first_seconds, first_loss = step()
Path("/proc/self/clear_refs").write_text("5")  # forget the peak that loading and compiling made
step()
times: list[float] = []
while len(times) < 5 or sum(times) < args.seconds:
    times.append(step()[0])
memory = torch.cuda.max_memory_allocated() / 2**20 if args.device == "cuda" else status_mib("VmHWM") - baseline
print(
    json.dumps(
        {
            "step_ms": round(1000 * statistics.median(times), 3),
            "memory_mib": round(memory),
            "first_step_s": round(first_seconds, 1),
            "first_loss": round(first_loss, 4),
        }
    )
)
