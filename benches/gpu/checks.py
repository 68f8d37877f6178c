"""The parts of the kit that check results: the self-test, alone and under compute-sanitizer, the corpus, and ranks."""

import itertools
import json
import shutil
import sys
import tempfile
import time

from benches.gpu.part import Part
from tests.python.support.paths import corpus_cases

# The target for FakeQuant, as a share of a copy's bandwidth.
BANDWIDTH_TARGET = 0.8
# The tests of the corpus that compute on the device. The others run our graphs in onnxruntime.
DEVICE_TESTS = [
    "test_run_agrees_with_onnxruntime",
    "test_a_step_moves_only_the_parameters_and_by_pytorchs_gradients",
    "test_training_lowers_the_loss_and_the_export_keeps_it",
]
ROUNDING_TEST = "test_a_rounded_backward_pass_keeps_pytorchs_gradients"
RANKS_TEST = "tests/python/test_mpi.py::test_ranks_on_gpus_end_as_one_process_does"
SANITIZERS = ["memcheck", "racecheck"]


def precisions(part: Part) -> list[str]:
    return ["f32", "tf32", "bf16"] if part.device.startswith("cuda") else ["f32"]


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


def selftest(part: Part) -> bool:
    """Runs `qat selftest` in each precision. On CUDA it also compares FakeQuant's bandwidth with a copy's."""

    def check(precision: str) -> bool:
        outcome = part.run(part.qat, "selftest", "--json", "--precision", precision)
        checks = json.loads(outcome.stdout or "{}").get("checks", [])
        failed = [check for check in checks if not check["passed"]]
        lines = [f"in {precision}, {len(checks) - len(failed)} of {len(checks)} checks passed", *map(str, failed)]
        if outcome.status != 0:
            lines.append(outcome.problem())
        part.record("\n".join(lines), precision=precision, checks=len(checks), failed=failed)
        return outcome.status == 0

    passed = all(part.on_all_cores(check, precisions(part)))
    # Alone on the device, and with its kernels compiled.
    if passed and part.device.startswith("cuda") and (report := part.run_json(part.qat, "selftest", "--json")):
        ours = report["fake_quant_gb_per_s"]
        peak = copy_rate(part.device)
        text = f"FakeQuant: {ours:.0f} GB/s, {ours / peak:.0%} of a copy's {peak:.0f} (target {BANDWIDTH_TARGET:.0%})"
        part.record(text, fake_quant_gb_per_s=ours, copy_gb_per_s=peak)
    return passed


def run_tests(part: Part, name: str, *arguments: str) -> bool:
    """Runs pytest on the kit's binaries, and records the outcome under a name."""
    with tempfile.TemporaryDirectory() as scratch:
        options = [f"--binaries={part.binaries.folder}", f"--basetemp={scratch}", "-p", "no:cacheprovider"]
        outcome = part.run(sys.executable, "-m", "pytest", "--quiet", "--tb=short", *options, *arguments)
    passed = outcome.status == 0
    verdict = "passed" if passed else f"{outcome.problem()}\n{outcome.stdout[-3000:]}"
    part.record(f"{name}: {verdict}", case=name, passed=passed)
    return passed


def corpus(part: Part) -> bool:
    """Runs and trains each case of the corpus on the device."""

    def check(case: str) -> bool:
        tests = [f"{test}[{case}]" for test in DEVICE_TESTS]
        tests += [f"{ROUNDING_TEST}[{case}-{precision}]" for precision in [None, "bf16"]]
        return run_tests(part, case, *(f"tests/python/test_corpus.py::{test}" for test in tests))

    return all(part.on_all_cores(check, corpus_cases()))


def ranks(part: Part) -> bool:
    """Trains on two ranks and on one. On CUDA it fails unless the two have a GPU each, and use NCCL."""
    if not part.device.startswith(("cuda", "wgpu")) or shutil.which("mpirun") is None:
        part.record("this part needs a GPU, Open MPI's mpirun, and a kit with the feature mpi")
        return False
    return run_tests(part, "two ranks", "-m", "mpi", RANKS_TEST)


def sanitize(part: Part) -> bool:
    """Runs the self-test under each of compute-sanitizer's tools, in each precision."""
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
    if not part.device.startswith("cuda") or sanitizer is None:
        part.record("this part needs the device cuda, and compute-sanitizer from the CUDA toolkit")
        return False

    def check(choice: tuple[str, str]) -> bool:
        tool, precision = choice
        options = ["--tool", tool, "--error-exitcode", 1, "--print-limit", 20]
        outcome = part.run(
            "env", "QAT_GPU_CHECKED=1", sanitizer, *options, part.qat, "selftest", "--precision", precision
        )
        passed = outcome.status == 0
        findings = [line for line in outcome.stdout.splitlines() if line.startswith("=========")]
        lines = [f"{tool} in {precision}: {'passed' if passed else outcome.problem()}", *findings[:200]]
        part.record("\n".join(lines), tool=tool, precision=precision, passed=passed)
        return passed

    return all(part.on_all_cores(check, itertools.product(SANITIZERS, precisions(part))))
