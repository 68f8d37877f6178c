"""Scores the workloads without labels.

    python -m benches.check_tasks BIN_FOLDER FOLDER [CASE...] [--flags=".."]

FOLDER comes from make_tasks.py. Holds when each case's score in onnxruntime reaches its floor, and at least 90% of the
weights of its convolutions and matrix products have the type that was asked for.
"""

import argparse
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto

from tests.python.support.commands import Binaries
from tests.python.support.peer import predictions

Floats = NDArray[np.float32]

BATCH_SIZE = 50


@dataclass(frozen=True)
class Case:
    """A command of qat's on a workload, and what must come of it."""

    workload: str
    command: str
    weight_type: int
    min_score: float


NARROW = "finetune --strict --weights int4 --activations"
CASES = {
    "detector-int8": Case("detector", "quantize", TensorProto.INT8, 98),
    "embedding-int8": Case("embedding", "quantize", TensorProto.INT8, 98.5),
    "detector-int4": Case("detector", f"{NARROW} uint4 --steps 600 --batch-size 32", TensorProto.INT4, 93),
    "embedding-int4": Case("embedding", f"{NARROW} uint8 --steps 300 --batch-size 16", TensorProto.INT4, 98),
}


def overlap(box: Floats, others: Floats) -> Floats:
    """Returns the intersection over union of a box with others. Each starts with its centre, width and height."""
    low = np.maximum(box[:2] - box[2:4] / 2, others[:, :2] - others[:, 2:4] / 2)
    high = np.minimum(box[:2] + box[2:4] / 2, others[:, :2] + others[:, 2:4] / 2)
    shared = np.clip(high - low, 0, None).prod(1)
    return shared / (box[2:4].prod() + others[:, 2:4].prod(1) - shared + 1e-9)


def detection_f1(outputs: Floats, truths: Floats) -> float:
    """Returns the F1 in percent. A hit has the right class and overlaps by 0.7, after suppressing neighbours."""
    hits = 0
    found = 0
    for cells, truth in zip(outputs.transpose(0, 2, 1), truths):
        cells = cells[np.argsort(-cells[:, 4:].max(1), kind="stable")]
        cells = cells[cells[:, 4:].max(1) > 0.4]
        while len(cells):
            found += 1
            hits += bool(np.any((overlap(cells[0], truth) > 0.7) & (truth[:, 4] == cells[0, 4:].argmax())))
            cells = cells[1:][overlap(cells[0], cells[1:]) < 0.3]
    return 200 * hits / (found + 4 * len(truths))


def score(folder: Path, model: Path) -> float:
    """Returns a detector's F1, or the mean cosine between the sentence vectors and the float model's, in percent."""
    test = dict(np.load(folder / "test.npz"))
    if "boxes" in test:
        return detection_f1(predictions(model, test, BATCH_SIZE), test["boxes"])
    mask = test["attention_mask"][..., None]
    ours, exact = ((predictions(path, test, BATCH_SIZE) * mask).sum(1) for path in (model, folder / "float.onnx"))
    return 100 * float(np.mean((ours * exact).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(exact, axis=1)))


def weight_types(model: Path) -> list[int]:
    """Returns the stored type of each layer's weight."""
    graph = onnx.load(model).graph
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type in ("Cast", "DequantizeLinear", "Sum") and node.input[0] in types:
            types[node.output[0]] = types[node.input[0]]
    layers = (node for node in graph.node if node.op_type in ("Conv", "Gemm", "MatMul"))
    return [types[node.input[1]] for node in layers if node.input[1] in types]


def check(binaries: Binaries, workloads: Path, name: str, flags: str) -> bool:
    """Runs a case, prints its line, and tells whether it holds."""
    case = CASES[name]
    folder = workloads / case.workload
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch) / "out.onnx"
        words = f"{case.command} {flags}".split()
        start = time.monotonic()
        binaries.qat(*words, folder / "float.onnx", "--data", folder / "train.npz", "--out", out)
        seconds = time.monotonic() - start
        reached = score(folder, out)
        types = weight_types(out)
    as_asked = types.count(case.weight_type)
    share = f"{as_asked} of {len(types)} weights as asked"
    print(f"{name} {flags}: {reached:.2f}, floor {case.min_score}; {share}; {seconds:.0f} s", flush=True)
    return reached >= case.min_score and as_asked > 0 and as_asked >= 0.9 * len(types)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Binaries.at)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--flags", default="")
    args = parser.parse_args()
    results = [check(args.binaries, args.folder, name, args.flags) for name in args.cases]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
