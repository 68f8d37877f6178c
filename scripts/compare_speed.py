"""Times the product beside PyTorch: python compare_speed.py BIN_FOLDER FOLDER/NAME ... [--compile] [--bf16]

The workloads come from make_benchmarks.py. The two sides take turns and each keeps its best round, because
a shared machine drifts. Memory is the product's whole peak against PyTorch's growth after its imports.
The step that `qat bench` reports must also be the step that `qat train` takes, by the clock.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np


def run(*command: object) -> subprocess.CompletedProcess[str]:
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    assert done.returncode == 0, f"{command[0]} exited {done.returncode}: {done.stderr.strip()[-300:]}"
    return done


def time_product(binaries: Path, workload: Path, bf16: bool) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        run(binaries / "qat-gen", workload / "model.onnx", "--out", f"{scratch}/a")
        done = run(
            "/usr/bin/time",
            "-f",
            "%M",
            binaries / "qat",
            "bench",
            f"{scratch}/a",
            "--data",
            workload / "batch.npz",
            "--json",
            "--device",
            "cpu",
            "--precision",
            "bf16" if bf16 else "f32",
        )
    return json.loads(done.stdout) | {"memory_mib": int(done.stderr.split()[-1]) / 1024}


def time_training(binaries: Path, workload: Path, bf16: bool, steps: int) -> float:
    """The ms that one more step adds to `qat train`. The batch is repeated, up to 64 MiB, so that epochs are few."""
    batch, seconds = dict(np.load(workload / "batch.npz")), []
    copies = max(1, min(2 + steps, 2**26 // sum(array.nbytes for array in batch.values())))
    with tempfile.TemporaryDirectory() as scratch:
        repeated: dict[str, Any] = {name: np.concatenate([array] * copies) for name, array in batch.items()}
        np.savez(f"{scratch}/data.npz", **repeated)
        for count in (2, 2 + steps):
            run(binaries / "qat-gen", workload / "model.onnx", "--out", f"{scratch}/{count}")
            start = time.perf_counter()
            run(
                binaries / "qat",
                "train",
                f"{scratch}/{count}",
                "--data",
                f"{scratch}/data.npz",
                "--steps",
                count,
                "--lr",
                1e-6,
                "--batch-size",
                len(batch["labels"]),
                "--device",
                "cpu",
                "--precision",
                "bf16" if bf16 else "f32",
            )
            seconds.append(time.perf_counter() - start)
    return 1000 * (seconds[1] - seconds[0]) / steps


def assert_whole_steps(binaries: Path, workload: Path, bf16: bool, steps: int, reported: float) -> None:
    limit = (
        1.5 * reported + 0.1 if reported < 20 else 1.25 * reported
    )  # a median of short steps misses the machine's pauses
    for _ in range(3):
        if (taken := time_training(binaries, workload, bf16, steps)) <= limit:
            return
    raise AssertionError(
        f"{workload.name}: qat bench reports {reported:.2f} ms a step, and qat train takes {taken:.2f}"
    )


def time_torch(workload: Path, mode: str, bf16: bool) -> dict[str, float]:
    flags = ["--seconds", 3, *["--bf16"] * bf16]
    return json.loads(run(sys.executable, Path(__file__).with_name("time_torch.py"), workload, mode, *flags).stdout)


def compare(
    binaries: Path, workload: Path, modes: Sequence[str] = ("eager",), bf16: bool = False, rounds: int = 2
) -> tuple[float, float, float]:
    """Returns how many times faster than PyTorch's best QAT step and its float step, and the share of its memory."""
    results: dict[str, list[dict[str, float]]] = {name: [] for name in ("product", "float", *modes)}
    for _ in range(rounds):
        for name, runs in results.items():
            runs.append(
                time_product(binaries, workload, bf16) if name == "product" else time_torch(workload, name, bf16)
            )
    best = {name: min(runs, key=lambda r: r["step_ms"]) for name, runs in results.items()}
    ours, peer = best["product"], min((best[mode] for mode in modes), key=lambda r: r["step_ms"])
    assert abs(ours["first_loss"] / peer["first_loss"] - 1) < 0.01, f"losses differ: {ours} and {peer}"
    assert_whole_steps(binaries, workload, bf16, max(10, round(20000 / peer["step_ms"])), ours["step_ms"])
    ratios = (
        peer["step_ms"] / ours["step_ms"],
        best["float"]["step_ms"] / ours["step_ms"],
        ours["memory_mib"] / peer["memory_mib"],
    )
    print(
        f"{workload.name}: {ours['step_ms']:.1f} ms, {ratios[0]:.2f}x PyTorch QAT, {ratios[1]:.2f}x PyTorch float, "
        f"{ratios[2]:.2f} of its memory",
        flush=True,
    )
    return ratios


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("binaries", type=Path)
    parser.add_argument("workloads", type=Path, nargs="+")
    parser.add_argument("--compile", action="store_true", help="also time torch.compile, which takes minutes to start")
    parser.add_argument("--bf16", action="store_true")
    args = parser.parse_args()
    for folder in args.workloads:
        compare(args.binaries, folder, ("eager", "compile") if args.compile else ("eager",), args.bf16)
