"""Times a float forward pass beside onnxruntime's: python -m benches.compare_forward BIN_FOLDER FOLDER/NAME ...

The workloads come from make_deployed.py. Ours is the time that one more batch adds to `qat run`, with its reading and
writing. The two sides take turns, and each keeps its best round.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime

from tests.python.support.arrays import repeated
from tests.python.support.commands import Binaries

BATCH_SIZE = 8
BATCHES = 12
ROUNDS = 2


def compare(binaries: Binaries, workload: Path, scratch: Path) -> None:
    """Prints our speed as a multiple of onnxruntime's."""
    batch = {name: array[:BATCH_SIZE] for name, array in np.load(workload / "test.npz").items()}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(workload / "float.onnx", options)
    session.run(None, batch)

    def time_product(count: int) -> float:
        np.savez(scratch / "data.npz", **repeated(batch, count))
        flags = ["--data", scratch / "data.npz", "--out", scratch / "out.npz", "--batch-size", BATCH_SIZE]
        start = time.perf_counter()
        binaries.qat("run", workload / "float.onnx", *flags, "--device", "cpu")
        return time.perf_counter() - start

    def time_peer() -> float:
        start = time.perf_counter()
        for _ in range(BATCHES):
            session.run(None, batch)
        return time.perf_counter() - start

    rounds = [(time_product(1), time_product(1 + BATCHES), time_peer()) for _ in range(ROUNDS)]
    short, long, peer = np.min(rounds, axis=0)
    print(f"{workload.name}: {1000 * (long - short) / BATCHES:.0f} ms, {peer / (long - short):.2f}x onnxruntime")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Binaries.at)
    parser.add_argument("workloads", type=Path, nargs="+")
    args = parser.parse_args()
    for workload in args.workloads:
        with tempfile.TemporaryDirectory() as scratch:
            compare(args.binaries, workload, Path(scratch))


if __name__ == "__main__":
    main()
