"""Scores the workloads without labels: python check_tasks.py BIN_FOLDER FOLDER [CASE...] [--flags=".."]

FOLDER comes from make_tasks.py. Holds when each case's score in onnxruntime reaches its floor, and at least 90% of the
weights of its convolutions and matrix products have the type that was asked for.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from check_quantize import call, session
from numpy.typing import NDArray
from onnx import TensorProto

NARROW = "finetune --strict --weights int4 --activations"
# The workload, the command, the weights' type, and the floor.
CASES = {
    "detector-int8": ("detector", "quantize", TensorProto.INT8, 98),
    "embedding-int8": ("embedding", "quantize", TensorProto.INT8, 98.5),
    "detector-int4": ("detector", f"{NARROW} uint4 --steps 600 --batch-size 32", TensorProto.INT4, 93),
    "embedding-int4": ("embedding", f"{NARROW} uint8 --steps 300 --batch-size 16", TensorProto.INT4, 98),
}
Floats = NDArray[np.float32]


def outputs(model: Path, data: dict[str, Floats]) -> Floats:
    engine = session(model)
    names = [info.name for info in engine.get_inputs()]
    batches = ({name: data[name][at : at + 50] for name in names} for at in range(0, len(data[names[0]]), 50))
    return np.concatenate([engine.run(None, feeds)[0] for feeds in batches])


def overlap(box: Floats, others: Floats) -> Floats:
    low = np.maximum(box[:2] - box[2:4] / 2, others[:, :2] - others[:, 2:4] / 2)
    high = np.minimum(box[:2] + box[2:4] / 2, others[:, :2] + others[:, 2:4] / 2)
    shared = np.clip(high - low, 0, None).prod(1)
    return shared / (box[2:4].prod() + others[:, 2:4].prod(1) - shared + 1e-9)


def detection_f1(predictions: Floats, truths: Floats) -> float:
    """A hit has the right class and overlaps by 0.7, after suppressing neighbours."""
    hits = found = 0
    for cells, truth in zip(predictions.transpose(0, 2, 1), truths):
        cells = cells[np.argsort(-cells[:, 4:].max(1), kind="stable")]
        cells = cells[cells[:, 4:].max(1) > 0.4]
        while len(cells):
            found += 1
            hits += bool(np.any((overlap(cells[0], truth) > 0.7) & (truth[:, 4] == cells[0, 4:].argmax())))
            cells = cells[1:][overlap(cells[0], cells[1:]) < 0.3]
    return 200 * hits / (found + 4 * len(truths))


def score(folder: Path, model: Path) -> float:
    """A detector's F1, or the mean cosine between the sentence vectors and the float model's, in percent."""
    test = dict(np.load(folder / "test.npz"))
    if "boxes" in test:
        return detection_f1(outputs(model, test), test["boxes"])
    mask = test["attention_mask"][..., None]
    ours, exact = ((outputs(path, test) * mask).sum(1) for path in (model, folder / "float.onnx"))
    return 100 * float(np.mean((ours * exact).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(exact, axis=1)))


def weight_types(model: Path) -> list[int]:
    graph = onnx.load(model).graph
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type in ("DequantizeLinear", "Sum") and node.input[0] in types:
            types[node.output[0]] = types[node.input[0]]
    layers = (node for node in graph.node if node.op_type in ("Conv", "Gemm", "MatMul"))
    return [types[node.input[1]] for node in layers if node.input[1] in types]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--flags", default="")
    args, holds = parser.parse_args(), True
    for case in args.cases:
        workload, command, asked, floor = CASES[case]
        folder, start = args.folder / workload, time.monotonic()
        with tempfile.TemporaryDirectory() as scratch:
            out, words = Path(scratch) / "out.onnx", f"{command} {args.flags}".split()
            call(args.binaries / "qat", *words, folder / "float.onnx", "--data", folder / "train.npz", "--out", out)
            seconds, reached, types = time.monotonic() - start, score(folder, out), weight_types(out)
        share = f"{types.count(asked)} of {len(types)} weights as asked"
        print(f"{case} {args.flags}: {reached:.2f}, floor {floor}; {share}; {seconds:.0f} s", flush=True)
        holds &= reached >= floor and types.count(asked) >= 0.9 * len(types)
    sys.exit(0 if holds else 1)


if __name__ == "__main__":
    main()
