"""Counts onnxruntime's integer kernels: python check_integer_kernels.py BIN_FOLDER WORKLOAD_FOLDER...

Each workload is a folder from make_benchmarks.py. Holds when onnxruntime, with its optimizations on, makes at least as
many integer kernels of `qat quantize`'s model as of quantize_static's.
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

import onnx
import onnxruntime as ort
from check_quantize import call


def optimized_operators(path: Path, scratch: Path) -> Counter[str]:
    """Those in branches too."""

    def operators(graph: onnx.GraphProto) -> Counter[str]:
        inner = (attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g"))
        return sum(map(operators, inner), Counter(node.op_type for node in graph.node))

    options = ort.SessionOptions()
    options.optimized_model_filepath = str(scratch / "optimized.onnx")
    ort.InferenceSession(str(path), options)
    return operators(onnx.load(options.optimized_model_filepath).graph)


def kernels(path: Path, scratch: Path) -> Counter[str]:
    operators = optimized_operators(path, scratch).elements()
    return Counter(name for name in operators if name.startswith(("QLinear", "QGemm")) or "Integer" in name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Path)
    parser.add_argument("workloads", type=Path, nargs="+")
    args, holds = parser.parse_args(), True
    ort.set_default_logger_severity(3)
    for workload in args.workloads:
        with tempfile.TemporaryDirectory() as folder:
            scratch, source, data = Path(folder), workload / "float.onnx", workload / "batch.npz"
            call(args.binaries / "qat", "quantize", source, "--data", data, "--out", scratch / "ours.onnx")
            ours, theirs = kernels(scratch / "ours.onnx", scratch), kernels(workload / "model.onnx", scratch)
        print(f"{workload.name}: {ours.total()} {dict(ours)}; quantize_static: {theirs.total()} {dict(theirs)}")
        holds &= ours.total() >= theirs.total()
    sys.exit(0 if holds else 1)


if __name__ == "__main__":
    main()
