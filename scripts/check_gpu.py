"""Checks and times built binaries on a machine with a GPU: python check_gpu.py BIN_FOLDER [--workloads FOLDER]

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
from pathlib import Path
from typing import Any

import numpy as np

SCRIPTS = Path(__file__).parent
# The copies of each batch that fill a large GPU, and the target against PyTorch's best QAT step.
WORKLOADS = {"mlp": (1, 5.0), "resnet18": (8, 2.0), "mobilenet_v2": (8, 2.0), "bert": (8, 2.0)}
BANDWIDTH_TARGET = 0.8
PARTS = ("selftest", "corpus", "speed")


def run(*command: object) -> str:
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if done.returncode != 0:
        raise RuntimeError(f"{' '.join(map(str, command))} exited {done.returncode}: {done.stderr.strip()[-500:]}")
    return done.stdout


def copy_rate(device: str) -> float:
    """The GB/s of PyTorch's copy, read and written together."""
    import torch

    source = torch.zeros(2**26, device=device)
    target, seconds = torch.empty_like(source), []
    for _ in range(3):
        start = time.perf_counter()
        for _ in range(20):
            target.copy_(source)
        target[0].item()
        seconds.append((time.perf_counter() - start) / 20)
    return 2 * source.nbytes / min(seconds) / 1e9


def selftest(args: argparse.Namespace) -> bool:
    passed, rates = True, []
    for precision in ("f32", "tf32", "bf16"):
        command = [args.binaries / "qat", "selftest", "--json", "--device", args.device, "--precision", precision]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        report = json.loads(done.stdout or '{"checks": []}')
        failed = [check for check in report["checks"] if not check["passed"]]
        print(*failed, f"selftest in {precision}: {len(report['checks']) - len(failed)} passed", sep="\n", flush=True)
        passed &= done.returncode == 0
        rates.append(report.get("fake_quant_gb_per_s") or 0.0)
    ours, peak = max(rates), copy_rate(args.torch_device)
    print(f"FakeQuant: {ours:.0f} GB/s, {ours / peak:.0%} of a copy's {peak:.0f} (target {BANDWIDTH_TARGET:.0%})")
    return passed


def corpus(args: argparse.Namespace) -> bool:
    command = [sys.executable, SCRIPTS / "check_corpus.py", args.binaries, *sorted((SCRIPTS / "corpus").iterdir())]
    return subprocess.run(list(map(str, command)), env=os.environ | {"QAT_DEVICE": args.device}).returncode == 0


def compare(args: argparse.Namespace, workload: Path, repeat: int, target: float) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        batch: dict[str, Any] = {k: np.concatenate([v] * repeat) for k, v in np.load(workload / "batch.npz").items()}
        np.savez(f"{scratch}/batch.npz", **batch)
        run(args.binaries / "qat-gen", workload / "model.onnx", "--out", f"{scratch}/a")
        flags = ["--data", f"{scratch}/batch.npz", "--device", args.device, *["--precision", "bf16"] * args.bf16]
        ours = json.loads(run(args.binaries / "qat", "bench", f"{scratch}/a", "--json", *flags))
    flags = ["--device", args.torch_device, "--repeat", str(repeat), "--seconds", "3", *["--bf16"] * args.bf16]
    modes = ("float", "eager") if args.no_compile else ("float", "eager", "compile")
    peers = {mode: json.loads(run(sys.executable, SCRIPTS / "time_torch.py", workload, mode, *flags)) for mode in modes}
    ratio = min(peers[mode]["step_ms"] for mode in modes[1:]) / ours["step_ms"]
    times = ", ".join(f"{mode} {peer['step_ms']:.3f}" for mode, peer in peers.items())
    print(
        f"{workload.name}, batch {ours['batch_size']}: {ours['step_ms']:.3f} ms, {ratio:.2f}x PyTorch's best QAT step "
        f"(target {target:g}x); PyTorch: {times}",
        flush=True,
    )
    agrees = abs(ours["first_loss"] / peers["eager"]["first_loss"] - 1) < 0.01
    if not agrees:
        print(f"{workload.name}: the first loss is {ours['first_loss']}, and {peers['eager']['first_loss']} in PyTorch")
    return agrees


def speed(args: argparse.Namespace) -> bool:
    passed = True
    for name in args.only:
        repeat, target = WORKLOADS[name]
        try:
            if not (args.workloads / name / "batch.npz").exists():
                run(sys.executable, SCRIPTS / "make_benchmarks.py", args.workloads, name)
            passed &= compare(args, args.workloads / name, args.repeat or repeat, target)
        except RuntimeError as error:
            print(f"{name}: {error}", flush=True)
            passed = False
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("binaries", type=Path)
    parser.add_argument("--workloads", type=Path, default=Path(tempfile.gettempdir()) / "qat-workloads")
    parser.add_argument("--device", default="cuda", help="as qat takes it")
    parser.add_argument("--torch-device", default="cuda", help="the same GPU, as PyTorch takes it")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--only", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS), help="workloads to time")
    parser.add_argument("--repeat", type=int, help="copies of the batch to stack, in place of each workload's own")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--no-compile", action="store_true", help="skip torch.compile, which takes minutes to start")
    arguments = parser.parse_args()
    print(run(arguments.binaries / "qat", "devices"), end="", flush=True)
    outcomes = [{"selftest": selftest, "corpus": corpus, "speed": speed}[part](arguments) for part in arguments.parts]
    sys.exit(0 if all(outcomes) else 1)
