"""Checks and times built binaries on a machine with a GPU: python -m benches.check_gpu BIN_FOLDER [--workloads FOLDER]

It runs the self-test in each precision, the corpus, and the four benchmarks beside PyTorch, eager and compiled, and
needs no Rust. The workloads come from make_benchmarks.py, which runs here for those that FOLDER lacks. A failed check
is exit 1. A speed below its target is only reported.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benches.compare_speed import fastest, time_torch
from tests.python.support.arrays import repeated
from tests.python.support.commands import Binaries, run
from tests.python.support.paths import REPOSITORY


@dataclass(frozen=True)
class Goal:
    """How to run a workload on a GPU, and what to expect."""

    # The copies of the batch that fill a large GPU.
    copies: int
    # The target, against PyTorch's best QAT step.
    speedup: float


GOALS = {"mlp": Goal(1, 5.0), "resnet18": Goal(8, 2.0), "mobilenet_v2": Goal(8, 2.0), "bert": Goal(8, 2.0)}
# The target for FakeQuant, as a share of a copy's bandwidth.
BANDWIDTH_TARGET = 0.8


def copy_rate(device: str) -> float:
    """Measures the GB/s of PyTorch's copy, read and written together."""
    import torch

    source = torch.zeros(2**26, device=device)
    target = torch.empty_like(source)
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        for _ in range(20):
            target.copy_(source)
        # Reading a value waits for the device.
        target[0].item()
        seconds.append((time.perf_counter() - start) / 20)
    return 2 * source.nbytes / min(seconds) / 1e9


def selftest(args: argparse.Namespace) -> bool:
    """Runs `qat selftest` in each precision, and compares FakeQuant's bandwidth with a copy's."""
    passed = True
    rates = []
    for precision in ("f32", "tf32", "bf16"):
        flags = ["--json", "--device", args.device, "--precision", precision]
        done = subprocess.run([args.binaries.folder / "qat", "selftest", *flags], stdout=subprocess.PIPE, text=True)
        report = json.loads(done.stdout or '{"checks": []}')
        failed = [check for check in report["checks"] if not check["passed"]]
        print(*failed, f"selftest in {precision}: {len(report['checks']) - len(failed)} passed", sep="\n", flush=True)
        passed &= done.returncode == 0
        rates.append(report.get("fake_quant_gb_per_s") or 0.0)
    ours = max(rates)
    peak = copy_rate(args.torch_device)
    print(f"FakeQuant: {ours:.0f} GB/s, {ours / peak:.0%} of a copy's {peak:.0f} (target {BANDWIDTH_TARGET:.0%})")
    return passed


def corpus(args: argparse.Namespace) -> bool:
    """Runs the corpus's tests on the device."""
    command = [sys.executable, "-m", "pytest", "tests/python/test_corpus.py", f"--binaries={args.binaries.folder}"]
    return subprocess.run(command, cwd=REPOSITORY, env=os.environ | {"QAT_DEVICE": args.device}).returncode == 0


def compare(args: argparse.Namespace, workload: Path, goal: Goal) -> bool:
    """Times a workload on both sides, and tells whether their first losses agree."""
    copies = args.repeat or goal.copies
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "batch.npz")
        artifacts = Path(scratch, "artifacts")
        np.savez(data, **repeated(dict(np.load(workload / "batch.npz")), copies))
        args.binaries.qat_gen(workload / "model.onnx", "--out", artifacts)
        precision = ["--precision", "bf16"] if args.bf16 else []
        ours = args.binaries.qat_json("bench", artifacts, "--data", data, "--device", args.device, *precision)

    qat_modes = ["eager"] if args.no_compile else ["eager", "compile"]
    flags = ["--device", args.torch_device, "--repeat", copies]
    peers = {mode: time_torch(workload, mode, "bf16" if args.bf16 else "f32", *flags) for mode in ["float", *qat_modes]}
    speedup = fastest(peers[mode] for mode in qat_modes)["step_ms"] / ours["step_ms"]
    times = ", ".join(f"{mode} {peer['step_ms']:.3f}" for mode, peer in peers.items())
    print(
        f"{workload.name}, batch {ours['batch_size']}: {ours['step_ms']:.3f} ms, {speedup:.2f}x PyTorch's best QAT "
        f"step (target {goal.speedup:g}x); PyTorch: {times}",
        flush=True,
    )
    agrees = abs(ours["first_loss"] / peers["eager"]["first_loss"] - 1) < 0.01
    if not agrees:
        print(f"{workload.name}: the first loss is {ours['first_loss']}, and {peers['eager']['first_loss']} in PyTorch")
    return agrees


def speed(args: argparse.Namespace) -> bool:
    """Times each workload, and goes on after a command that fails."""
    passed = True
    for name in args.only:
        try:
            if not (args.workloads / name / "batch.npz").exists():
                run(sys.executable, "-m", "benches.make_benchmarks", args.workloads, name)
            passed &= compare(args, args.workloads / name, GOALS[name])
        except AssertionError as error:
            print(f"{name}: {error}", flush=True)
            passed = False
    return passed


PARTS = {"selftest": selftest, "corpus": corpus, "speed": speed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Binaries.at)
    parser.add_argument("--workloads", type=Path, default=Path(tempfile.gettempdir()) / "qat-workloads")
    parser.add_argument("--device", default="cuda", help="as qat takes it")
    parser.add_argument("--torch-device", default="cuda", help="the same GPU, as PyTorch takes it")
    parser.add_argument("--parts", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--only", nargs="+", choices=list(GOALS), default=list(GOALS), help="workloads to time")
    parser.add_argument("--repeat", type=int, help="copies of the batch to stack, in place of each workload's own")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--no-compile", action="store_true", help="skip torch.compile, which takes minutes to start")
    args = parser.parse_args()
    print(args.binaries.qat("devices"), end="", flush=True)
    results = [PARTS[part](args) for part in args.parts]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
