"""Runs, optimizes and quantizes models with onnxruntime."""

import contextlib
import io
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime import quantization

from tests.python.support.arrays import Arrays, batches, first

# Only fatal messages are logged. An error also arrives as an exception.
ort.set_default_logger_severity(4)

# Extra options of quantize_static: float weights behind Q and DQ, and float biases, as in ONNX Runtime's QAT example.
FLOAT_WEIGHTS = {"AddQDQPairToWeight": True, "QuantizeBias": False}


def session(model: Path | onnx.ModelProto, *, optimized: bool) -> Any:
    """Loads a model to run on one thread.

    An optimized session has onnxruntime's default settings, as users do. Any other computes each node as ONNX words it.
    """
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    if not optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(str(model) if isinstance(model, Path) else model.SerializeToString(), options)


def run_session(engine: Any, arrays: Arrays) -> Arrays:
    """Feeds a session those of the arrays that it takes, and returns its outputs by name."""
    feeds = {info.name: arrays[info.name] for info in engine.get_inputs()}
    names = [info.name for info in engine.get_outputs()]
    return dict(zip(names, engine.run(None, feeds)))


def outputs_of(model: Path | onnx.ModelProto, arrays: Arrays, *, optimized: bool) -> Arrays:
    """Runs a model once, and returns its outputs by name."""
    return run_session(session(model, optimized=optimized), arrays)


def predictions(model: Path, arrays: Arrays, batch_size: int) -> Any:
    """Returns a model's first output on a whole dataset, under the default settings."""
    engine = session(model, optimized=True)
    return np.concatenate([first(run_session(engine, batch)) for batch in batches(arrays, batch_size)])


def count_operators(graph: onnx.GraphProto) -> Counter[str]:
    """Counts a graph's operators, with those in its branches."""
    counts = Counter(node.op_type for node in graph.node)
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                counts += count_operators(attribute.g)
    return counts


def optimized_operators(model: Path) -> Counter[str]:
    """Counts the operators that onnxruntime's optimizer makes of a model."""
    with tempfile.TemporaryDirectory() as folder:
        options = ort.SessionOptions()
        options.optimized_model_filepath = f"{folder}/optimized.onnx"
        ort.InferenceSession(str(model), options)
        return count_operators(onnx.load(options.optimized_model_filepath).graph)


def quantize_static(model: onnx.ModelProto, feeds: Arrays, **options: Any) -> onnx.ModelProto:
    """Quantizes a model with onnxruntime's quantize_static, calibrated on one batch."""

    class Reader(quantization.CalibrationDataReader):
        remaining = iter([feeds])

        def get_next(self) -> Arrays | None:
            return next(self.remaining, None)

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        onnx.save(model, f"{folder}/float.onnx")
        quantization.quantize_static(f"{folder}/float.onnx", f"{folder}/qdq.onnx", Reader(), **options)
        return onnx.load(f"{folder}/qdq.onnx")
