"""Times onnx_qat.training beside onnxruntime.training: python -m benches.compare_training_api PYTHON FOLDER/NAME ...

PYTHON is an interpreter with requirements-ort-training.txt, and this one needs onnx_qat. The workloads come from
make_benchmarks.py, and are quantized anew in the one form that onnxruntime-training takes. The sides take turns, and
each keeps its best round. It exits with 1 if a figure misses its floor.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benches.compare_speed import fastest
from tests.python.support.commands import Binaries, run
from tests.python.support.graphs import QUANTIZERS
from tests.python.support.peer import FLOAT_WEIGHTS, quantize_static

ROUNDS = 3
MIN_SPEED_UP = 2
MAX_SHARE_OF_BENCH = 1.3


def as_they_need(workload: Path) -> onnx.ModelProto:
    """Quantizes per tensor with float weights, and gives each Q and DQ a zero point of its own, in `int32_data`."""
    feeds = {name: array for name, array in np.load(workload / "batch.npz").items() if name != "labels"}
    model = quantize_static(onnx.load(workload / "float.onnx"), feeds, extra_options=FLOAT_WEIGHTS)
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    for index, node in enumerate(model.graph.node):
        if node.op_type in QUANTIZERS:
            shared = stored[node.input[2]]
            node.input[2] = f"zero_point_{index}"
            own = helper.make_tensor(node.input[2], shared.data_type, [], [numpy_helper.to_array(shared).item()])
            model.graph.initializer.append(own)
    return model


def compare(peer_python: Path, workload: Path, scratch: Path) -> bool:
    """Prints the ratios for one workload, and returns whether they meet their floors."""
    binaries = Binaries(Path(sys.executable).parent)
    model = scratch / "model.onnx"
    batch = workload / "batch.npz"
    onnx.save(as_they_need(workload), model)
    binaries.qat_gen(model, "--out", scratch / "artifacts")

    def time_api(python: object, package: str) -> dict[str, float]:
        return json.loads(run(python, "-m", "benches.time_training_api", package, model, batch))

    def time_bench() -> dict[str, float]:
        return binaries.qat_json("bench", scratch / "artifacts", "--data", batch, "--device", "cpu")

    rounds = [
        (time_api(sys.executable, "onnx_qat"), time_api(peer_python, "onnxruntime"), time_bench())
        for _ in range(ROUNDS)
    ]
    ours, peer, bench = map(fastest, zip(*rounds, strict=True))
    assert abs(ours["first_loss"] / peer["first_loss"] - 1) < 0.01, f"losses differ: {ours} and {peer}"
    speed_up = peer["step_ms"] / ours["step_ms"]
    share = ours["step_ms"] / bench["step_ms"]
    print(f"{workload.name}: {ours['step_ms']:.2f} ms, {speed_up:.2f}x onnxruntime-training, {share:.2f} of qat bench")
    return speed_up >= MIN_SPEED_UP and share <= MAX_SHARE_OF_BENCH


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer_python", type=Path)
    parser.add_argument("workloads", type=Path, nargs="+")
    args = parser.parse_args()
    are_met = []
    for workload in args.workloads:
        with tempfile.TemporaryDirectory() as scratch:
            are_met.append(compare(args.peer_python, workload, Path(scratch)))
    sys.exit(not all(are_met))


if __name__ == "__main__":
    main()
