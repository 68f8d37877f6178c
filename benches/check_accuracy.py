"""Scores `qat finetune` in onnxruntime.

    python -m benches.check_accuracy BIN_FOLDER FOLDER [CASE...] [--seeds N] [--flags=".."]

FOLDER comes from make_accuracy.py. Holds when each case's mean test accuracy reaches its floor. --flags adds to the
command, to measure what one method gives; such choices are judged by the validation loss, never by the test set.
"""

import argparse
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

import numpy as np

from tests.python.support.commands import Binaries
from tests.python.support.peer import predictions


@dataclass(frozen=True)
class Case:
    """A fine-tuning job on a workload's files, and the test accuracy that it must reach, in percent."""

    workload: str
    model: str
    data: str
    steps: int
    batch_size: int
    min_accuracy: float


CASES = {
    "w4a8": Case("fashion", "w4a8.onnx", "train.npz", 940, 128, 91.2),
    "w4a4": Case("fashion", "w4a4.onnx", "train.npz", 940, 128, 90.6),
    "unlabelled": Case("fashion", "w4a4.onnx", "unlabelled.npz", 940, 128, 90.4),
    "sst2": Case("sst2", "w4a4.onnx", "train.npz", 400, 16, 87.0),
}


def accuracy(model: Path, data: Path) -> float:
    """Returns the percentage that onnxruntime gets right."""
    arrays = dict(np.load(data))
    return 100 * float(np.mean(predictions(model, arrays, batch_size=100).argmax(1) == arrays["labels"]))


def check(binaries: Binaries, workloads: Path, name: str, seeds: int, flags: str) -> bool:
    """Runs a case from each seed, prints its line, and tells whether it holds."""
    case = CASES[name]
    folder = workloads / case.workload
    command = ["finetune", folder / case.model, "--float-model", folder / "float.onnx", "--data", folder / case.data]
    command += ["--steps", case.steps, "--batch-size", case.batch_size, *flags.split()]
    validations = []
    scores = []
    start = time.monotonic()
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as scratch:
            out = Path(scratch) / "out.onnx"
            validations.append(binaries.qat_json(*command, "--seed", seed, "--out", out)["trained"]["evaluation"])
            scores.append(accuracy(out, folder / "test.npz"))

    loss = mean(result["loss"] for result in validations)
    # Without labels, a run reports how often it agrees with the float model.
    share = 100 * mean(result["accuracy"] or result.get("agreement", 0) for result in validations)
    listed = " ".join(f"{score:.2f}" for score in scores)
    print(
        f"{name} {flags}: validation loss {loss:.4f} and {share:.2f}%; "
        f"test {mean(scores):.2f}% ({listed}), floor {case.min_accuracy}; "
        f"{(time.monotonic() - start) / seeds:.0f} s a run",
        flush=True,
    )
    return mean(scores) >= case.min_accuracy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Binaries.at)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--flags", default="")
    args = parser.parse_args()
    results = [check(args.binaries, args.folder, name, args.seeds, args.flags) for name in args.cases]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
