"""Scores qat's files beside other tools', by their error, speed and size in onnxruntime.

    python -m benches.compare_deployed BIN_FOLDER FOLDER/NAME ... [--cases CASE ...] [--reuse]

The workloads come from make_deployed.py, and the peers' files in them from quantize_with_peers.py. The case `int8`
always runs. Each case leaves qat-CASE.onnx in the workload's folder, and its CPU time in qat-CASE.seconds.

onnxruntime keeps its default settings, on one thread. The error is the distance from the float model's output, as a
share of how much that output varies among the samples. The speed is that of one sample in CPU time, as a multiple of
the float model's. The models take turns and each keeps its best round, because a shared machine drifts. The cost is the
CPU time of `qat quantize`, in passes of the float model over the samples that it calibrates on.

Holds when every case meets the aims in `aims_of`.
"""

import argparse
import resource
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benches.quantize_with_peers import PEER_FILES
from tests.python.support.arrays import batches, first
from tests.python.support.commands import Binaries
from tests.python.support.peer import session

SAMPLES_PER_ROUND = 10
# The default of --calibration-samples.
MAX_CALIBRATION_SAMPLES = 1024

# Percentages of the float model's size, in rising order.
BUDGETS = {f"size{percent}": percent for percent in (14, 18, 22)}
CASES = {
    "int8": "quantize",
    "int4": "quantize --weights int4",
    "finetune": "finetune --steps 200 --batch-size 16",
    **{case: f"quantize --max-size {percent}%" for case, percent in BUDGETS.items()},
}

# Beyond `int8`, a case has aims only on the workloads named here. On others it is only reported.
MAX_INT4_ERROR = {"resnet18": 40, "minilm": 25}
MAX_FINETUNED_SHARE_OF_PEER_ERROR = {"resnet18": 0.4, "minilm": 0.6}
BUDGETED_WORKLOADS = {"resnet18"}
MAX_COST = 15


@dataclass
class Score:
    """A file's figures. The error and the size are percentages."""

    error: float
    speed: float
    size: float
    cost: float | None = None


@dataclass(frozen=True)
class Aim:
    """A bound on one figure of a Score."""

    figure: str
    relation: str
    bound: float

    def miss(self, score: Score) -> str | None:
        """Says how a score misses the aim, if it does."""
        value = getattr(score, self.figure)
        met = {"at most": value <= self.bound, "at least": value >= self.bound, "below": value < self.bound}
        return None if met[self.relation] else f"{self.figure} {value:.2f} is not {self.relation} {self.bound:.2f}"


def aims_of(workload: str, case: str, ours: Mapping[str, Score], peers: Sequence[Score]) -> Iterator[Aim]:
    """Yields a case's aims. Each is set by the peer that is best at that figure."""
    least_error = min(peer.error for peer in peers)
    top_speed = max(peer.speed for peer in peers)
    least_size = min(peer.size for peer in peers)
    if case == "int8":
        yield Aim("error", "at most", least_error)
        yield Aim("speed", "at least", 0.9 * top_speed)
        yield Aim("size", "at most", 1.1 * least_size)
        yield Aim("cost", "at most", MAX_COST)
    elif case == "int4" and workload in MAX_INT4_ERROR:
        yield Aim("error", "at most", MAX_INT4_ERROR[workload])
        yield Aim("speed", "at least", 0.8 * top_speed)
        yield Aim("size", "at most", 0.8 * least_size)
    elif case == "finetune" and workload in MAX_FINETUNED_SHARE_OF_PEER_ERROR:
        yield Aim("error", "at most", MAX_FINETUNED_SHARE_OF_PEER_ERROR[workload] * least_error)
        yield Aim("speed", "at least", 0.9 * top_speed)
    elif case in BUDGETS and workload in BUDGETED_WORKLOADS:
        yield Aim("size", "at least", 0.9 * BUDGETS[case])
        yield Aim("size", "at most", BUDGETS[case])
        if tighter := [ours[other].error for other in BUDGETS if other in ours and BUDGETS[other] < BUDGETS[case]]:
            yield Aim("error", "below", min(tighter))
        if "int8" in ours:
            yield Aim("speed", "at least", 0.8 * ours["int8"].speed)


def score(folder: Path, models: Sequence[Path]) -> tuple[dict[Path, Score], float]:
    """Returns each model's score on the test samples, and the float model's seconds for one sample."""
    source = folder / "float.onnx"
    test = dict(np.load(folder / "test.npz"))
    engines = {model: session(model, optimized=True) for model in (source, *models)}
    outputs: dict[Path, list[object]] = {model: [] for model in engines}
    seconds = dict.fromkeys(engines, np.inf)
    for turn in batches(test, SAMPLES_PER_ROUND):
        samples = list(batches(turn, 1))
        for model, engine in engines.items():
            start = time.thread_time()
            outputs[model] += [engine.run(None, sample)[0].ravel() for sample in samples]
            seconds[model] = min(seconds[model], (time.thread_time() - start) / len(samples))

    exact = np.array(outputs[source], np.float64)
    variation = np.linalg.norm(exact - exact.mean(0))
    scores = {
        model: Score(
            error=float(100 * np.linalg.norm(np.array(outputs[model], np.float64) - exact) / variation),
            speed=seconds[source] / seconds[model],
            size=100 * model.stat().st_size / source.stat().st_size,
        )
        for model in models
    }
    return scores, seconds[source]


def cpu_seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run_case(binaries: Binaries, folder: Path, case: str, reuse: bool) -> tuple[Path, float]:
    """Returns a case's file, and the CPU seconds that qat took to write it."""
    model = folder / f"qat-{case}.onnx"
    seconds = model.with_suffix(".seconds")
    if not (reuse and model.exists() and seconds.exists()):
        # If the command fails, an older file must not pass for its result next time.
        seconds.unlink(missing_ok=True)
        start = cpu_seconds_of_children()
        binaries.qat(*CASES[case].split(), folder / "float.onnx", "--data", folder / "train.npz", "--out", model)
        seconds.write_text(f"{cpu_seconds_of_children() - start:.3f}\n")
    return model, float(seconds.read_text())


def peer_files(folder: Path) -> dict[str, Path]:
    """Returns the peers' files in a workload's folder, by their titles."""
    return {title: folder / file for file, title in PEER_FILES.items() if (folder / file).exists()}


def print_row(workload: str, title: str, score: Score) -> None:
    cost = "" if score.cost is None else f"{score.cost:.1f}"
    print(f"| {workload} | {title} | {score.error:.1f}% | {score.speed:.2f}× | {score.size:.1f}% | {cost} |")


def compare(binaries: Binaries, folder: Path, cases: Sequence[str], reuse: bool) -> list[str]:
    """Runs the cases on a workload, prints its rows, and returns the aims that were missed."""
    workload = folder.name
    misses = []
    written = {}
    for case in cases:
        try:
            written[case] = run_case(binaries, folder, case, reuse)
        except AssertionError as failure:
            misses.append(f"{workload} {case}: {failure}")

    peers = peer_files(folder)
    scores, float_seconds = score(folder, [*peers.values(), *(model for model, _ in written.values())])
    pass_seconds = float_seconds * min(len(first(np.load(folder / "train.npz"))), MAX_CALIBRATION_SAMPLES)
    for title, model in peers.items():
        print_row(workload, title, scores[model])
    ours = {}
    for case, (model, seconds) in written.items():
        ours[case] = scores[model]
        if CASES[case].startswith("quantize"):
            ours[case].cost = seconds / pass_seconds
        print_row(workload, f"`qat {CASES[case]}`", ours[case])
    sys.stdout.flush()

    for case, reached in ours.items():
        aims = aims_of(workload, case, ours, [scores[model] for model in peers.values()])
        misses += [f"{workload} {case}: {miss}" for aim in aims if (miss := aim.miss(reached))]
    return misses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Binaries.at)
    parser.add_argument("workloads", type=lambda text: Path(text).absolute(), nargs="+")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=[], help="the cases to run beside int8")
    parser.add_argument("--reuse", action="store_true", help="keep the files that any earlier build of qat left")
    args = parser.parse_args()
    for folder in args.workloads:
        if not peer_files(folder):
            parser.error(f"{folder} has no peer's file; run benches.quantize_with_peers on it first")

    cases = [case for case in CASES if case == "int8" or case in args.cases]
    print("| Model | Quantized by | Error | Speed | Size | Cost in float passes |\n|---|---|--:|--:|--:|--:|")
    misses = [miss for folder in args.workloads for miss in compare(args.binaries, folder, cases, args.reuse)]
    if misses:
        sys.exit("\n".join(["\nMissed:", *misses]))


if __name__ == "__main__":
    main()
