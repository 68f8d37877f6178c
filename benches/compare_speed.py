"""Times the product beside PyTorch: python -m benches.compare_speed BIN_FOLDER FOLDER/NAME ... [--compile]

The workloads come from make_benchmarks.py. The two sides take turns and each keeps its best round, because
a shared machine drifts. Memory is the product's whole peak against PyTorch's growth after its imports.
The step that `qat bench` reports must also be the step that `qat train` takes, by the clock.
Each side has its fastest precision: the product its default, and PyTorch the faster of float32 and, where the CPU has
it, bfloat16. `--precision` gives both the same. With QAT_CPU_ISA=avx2, PyTorch is held to AVX2 too.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from tests.python.support.arrays import repeated
from tests.python.support.commands import Binaries, run

# What holds PyTorch and its libraries to AVX2, as QAT_CPU_ISA=avx2 does the product.
TORCH_ON_AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    # It would take kernels that were written for wider vectors from its usual cache, and crash.
    "TORCHINDUCTOR_CACHE_DIR": str(Path.home() / ".cache/qat/inductor-avx2"),
}
# What `qat bench` and time_torch.py report: at least step_ms, memory_mib and first_loss.
Timing = dict[str, float]


def fastest(timings: Iterable[Timing]) -> Timing:
    return min(timings, key=lambda timing: timing["step_ms"])


def time_torch(workload: Path, mode: str, precision: str | None) -> Timing:
    """Runs time_torch.py in a process of its own."""
    if precision is None:
        has_bf16 = "bf16" in Path("/proc/cpuinfo").read_text() and "ATEN_CPU_CAPABILITY" not in os.environ
        choices = ["f32", "bf16"] if has_bf16 else ["f32"]
        return fastest(time_torch(workload, mode, choice) for choice in choices)
    command = [sys.executable, "-m", "benches.time_torch", workload, mode, "--seconds", 3]
    return json.loads(run(*command, *(["--bf16"] if precision == "bf16" else [])))


def cpu_flags(precision: str | None) -> list[str]:
    return ["--device", "cpu", *(["--precision", precision] if precision else [])]


def time_product(binaries: Binaries, workload: Path, precision: str | None) -> Timing:
    """Runs `qat bench` under GNU time, for its peak memory."""
    with tempfile.TemporaryDirectory() as scratch:
        artifacts = Path(scratch, "artifacts")
        peak_kib = Path(scratch, "peak")
        binaries.qat_gen(workload / "model.onnx", "--out", artifacts)
        bench = [binaries.folder / "qat", "bench", artifacts, "--data", workload / "batch.npz", "--json"]
        report = run("/usr/bin/time", "-f", "%M", "-o", peak_kib, *bench, *cpu_flags(precision))
        return json.loads(report) | {"memory_mib": int(peak_kib.read_text()) / 1024}


def time_training(binaries: Binaries, workload: Path, precision: str | None, steps: int) -> float:
    """Returns the ms that one more step adds to `qat train`."""
    batch = dict(np.load(workload / "batch.npz"))
    # The batch is repeated, up to 64 MiB, so that epochs are few.
    copies = max(1, min(2 + steps, 2**26 // sum(array.nbytes for array in batch.values())))
    seconds = []
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "data.npz")
        np.savez(data, **repeated(batch, copies))
        flags = ["--data", data, "--lr", 1e-6, "--batch-size", len(batch["labels"]), *cpu_flags(precision)]
        for count in (2, 2 + steps):
            artifacts = Path(scratch, str(count))
            binaries.qat_gen(workload / "model.onnx", "--out", artifacts)
            start = time.perf_counter()
            binaries.qat("train", artifacts, "--steps", count, *flags)
            seconds.append(time.perf_counter() - start)
    return 1000 * (seconds[1] - seconds[0]) / steps


def assert_whole_steps(
    binaries: Binaries, workload: Path, precision: str | None, steps: int, reported_ms: float
) -> None:
    """Asserts that a step of `qat train` takes about what `qat bench` reports, in one of three tries."""
    # A median of short steps misses the machine's pauses.
    max_ms = 1.5 * reported_ms + 0.1 if reported_ms < 20 else 1.25 * reported_ms
    for _ in range(3):
        taken_ms = time_training(binaries, workload, precision, steps)
        if taken_ms <= max_ms:
            return
    raise AssertionError(f"{workload.name}: qat bench reports {reported_ms:.2f} ms, and qat train takes {taken_ms:.2f}")


def compare(binaries: Binaries, workload: Path, qat_modes: Sequence[str], precision: str | None, rounds: int) -> None:
    """Prints our speed against PyTorch's best QAT step and its float step, and our share of its memory."""
    our_rounds = []
    float_rounds = []
    qat_rounds: list[Timing] = []
    for _ in range(rounds):
        our_rounds.append(time_product(binaries, workload, precision))
        float_rounds.append(time_torch(workload, "float", precision))
        qat_rounds += [time_torch(workload, mode, precision) for mode in qat_modes]
    ours = fastest(our_rounds)
    peer = fastest(qat_rounds)
    assert abs(ours["first_loss"] / peer["first_loss"] - 1) < 0.01, f"losses differ: {ours} and {peer}"

    step_ms = ours["step_ms"]
    assert_whole_steps(binaries, workload, precision, max(10, round(20000 / peer["step_ms"])), step_ms)
    print(
        f"{workload.name}: {step_ms:.1f} ms, {peer['step_ms'] / step_ms:.2f}x PyTorch QAT, "
        f"{fastest(float_rounds)['step_ms'] / step_ms:.2f}x PyTorch float, "
        f"{ours['memory_mib'] / peer['memory_mib']:.2f} of its memory",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Binaries.at)
    parser.add_argument("workloads", type=Path, nargs="+")
    parser.add_argument("--compile", action="store_true", help="also time torch.compile, which takes minutes to start")
    parser.add_argument("--precision", choices=["f32", "bf16"])
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    if os.environ.get("QAT_CPU_ISA") == "avx2":
        os.environ.update(TORCH_ON_AVX2)
    for workload in args.workloads:
        compare(
            args.binaries, workload, ("eager", "compile") if args.compile else ("eager",), args.precision, args.rounds
        )


if __name__ == "__main__":
    main()
