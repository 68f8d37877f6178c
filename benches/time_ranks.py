"""Times a step on one rank and on two, each with one thread: python -m benches.time_ranks BIN_FOLDER FOLDER/NAME

The workload comes from make_benchmarks.py. The binaries need the feature `mpi`, and Open MPI's mpirun must be on the
path. Holds when two ranks are at least 1.7 times as fast.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.python.support.commands import Binaries, run
from tests.python.support.mpi import launcher

MIN_SPEEDUP = 1.7
ROUNDS = 7


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Binaries.at)
    parser.add_argument("workload", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        artifacts = Path(scratch, "artifacts")
        args.binaries.qat_gen(args.workload / "model.onnx", "--out", artifacts)
        bench = [args.binaries.folder / "qat", "bench", artifacts, "--data", args.workload / "batch.npz"]

        def step_ms(ranks: int) -> float:
            return json.loads(run(*launcher(ranks), *bench, "--threads", 1, "--device", "cpu", "--json"))["step_ms"]

        one, two = np.median([[step_ms(1), step_ms(2)] for _ in range(ROUNDS)], axis=0)
    print(f"{args.workload.name}: {one:.0f} ms on one rank and {two:.0f} ms on two, {one / two:.2f} times as fast")
    sys.exit(0 if one / two >= MIN_SPEEDUP else 1)


if __name__ == "__main__":
    main()
