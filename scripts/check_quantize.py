"""Checks `qat quantize` in onnxruntime: python check_quantize.py BIN_FOLDER CASE_FOLDER...

Each corpus case loses its quantizers, and the float model is quantized in every configuration below. The result must
pass onnx.checker, give under onnxruntime's default settings what it gives in `qat run`, stay near the float model,
and break no rule of `qat inspect --target`. With --one-each, the cases take the configurations in turn.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from numpy.typing import NDArray
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

# The target, further flags, and the greatest relative distance from the float output. The networks are random and
# deep, so these only catch a model that has been destroyed.
CONFIGURATIONS = [
    ("ort", "", 0.3),
    ("ort", "--activations int8 --per-tensor --calibration percentile", 0.3),
    ("ort", "--weights int4 --activations uint4", 1.0),
    ("ort", "--weights uint4 --block-size 16", 0.7),
    ("ort", "--weights float8e4m3fn", 0.5),
    ("ort", "--weights int16 --activations int16", 0.01),
    ("ort", "--weights none", 0.3),
    ("tensorrt", "--calibration mse", 0.3),
    ("qnn", "--activations uint16", 0.3),
]


def without_quantizers(model: onnx.ModelProto) -> onnx.ModelProto | None:
    """None if integers are reworked between a Q and a DQ, or a scale is computed."""
    graph, stored = model.graph, {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    floats = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "QuantizeLinear"}
    nodes, renamed = [], {}
    for node in graph.node:
        if node.op_type == "DequantizeLinear" and node.input[0] in floats:
            renamed[node.output[0]] = floats[node.input[0]]
        elif node.op_type == "DequantizeLinear":
            if node.domain or not all(name in stored for name in node.input):
                return None
            values: Any = ReferenceEvaluator(node).run(None, {name: stored[name] for name in node.input})
            graph.initializer.append(numpy_helper.from_array(values[0], node.output[0]))
        elif node.op_type != "QuantizeLinear":
            nodes.append(node)
    outputs = {info.name for info in graph.output}
    names = {old: new for old, new in renamed.items() if old not in outputs}
    names |= {new: old for old, new in renamed.items() if old in outputs}
    for node in nodes:
        node.input[:] = [names.get(names.get(name, name), names.get(name, name)) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    read = {name for node in nodes for name in node.input}
    constants = [tensor for tensor in graph.initializer if tensor.name in read]
    inputs = [info for info in graph.input if info.name not in stored]
    model.graph.CopyFrom(onnx.helper.make_graph(nodes, graph.name, inputs, graph.output, constants))
    return model


def call(*command: object) -> str:
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    assert done.returncode == 0, f"{command[1]} exited {done.returncode}: {done.stderr.strip()[-400:]}"
    return done.stdout


def session(path: Path, optimized: bool = True) -> Any:
    """Has onnxruntime's default settings, as users do, unless each node is to be computed as ONNX words it."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    if not optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(str(path), options)


def run(path: Path, batch: Path, optimized: bool = True) -> NDArray[np.float64]:
    engine, arrays = session(path, optimized), np.load(batch)
    return engine.run(None, {info.name: arrays[info.name] for info in engine.get_inputs()})[0].astype(np.float64)


def distance(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def check(qat: Path, source: Path, batch: Path, target: str, flags: str, limit: float) -> str:
    out, results = source.with_name("quantized.onnx"), source.with_name("outputs.npz")
    call(qat, "quantize", source, "--data", batch, "--out", out, "--target", target, *flags.split())
    onnx.checker.check_model(out, full_check=True)
    findings = json.loads(call(qat, "inspect", out, "--target", target, "--json"))["findings"]
    refused = [finding for finding in findings if finding["verdict"] != "unfused"]
    assert not refused, refused[0]

    call(qat, "run", out, "--data", batch, "--out", results)
    ours = next(iter(np.load(results).values()))
    # The integer kernels are no engine for another target's model, whose weights may saturate them.
    theirs = run(out, batch, optimized=target == "ort")
    error, gap = distance(theirs, run(source, batch)), distance(ours, theirs)
    assert error <= limit, f"it is {error:.3f} from the float model"
    # A value on a tie can round either way in two engines, so their gap is judged beside the quantization's error.
    # A float16 model has far more such values, as onnxruntime rounds to float16 at each quantizer and we do not.
    is_half = onnx.load(source).graph.output[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
    allowed = max(error if is_half else 0.5 * error, 5e-3)
    assert gap <= allowed, f"qat run is {gap:.4f} from onnxruntime, and the float model {error:.4f}"
    return f"{error:.4f} from float, {gap:.0e} from onnxruntime"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Path)
    parser.add_argument("cases", type=Path, nargs="+")
    parser.add_argument("--one-each", action="store_true")
    args, passed, failed = parser.parse_args(), 0, 0
    ort.set_default_logger_severity(4)
    for number, case in enumerate(args.cases):
        if (model := without_quantizers(onnx.load(case / "model.onnx"))) is None:
            continue
        turn = [CONFIGURATIONS[number % len(CONFIGURATIONS)]] if args.one_each else CONFIGURATIONS
        with tempfile.TemporaryDirectory() as scratch:
            onnx.save(model, source := Path(scratch) / "float.onnx")
            for target, flags, limit in turn:
                try:
                    outcome = "ok: " + check(args.binaries / "qat", source, case / "batch.npz", target, flags, limit)
                    passed += 1
                except Exception as error:
                    outcome, failed = f"FAILED: {str(error)[:400]}", failed + 1
                print(f"{case.name}, {target} {flags}: {outcome}", flush=True)
    print(f"{passed} passed, {failed} failed")
    sys.exit(1 if failed or not passed else 0)


if __name__ == "__main__":
    main()
