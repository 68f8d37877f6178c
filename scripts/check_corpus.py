"""Checks built binaries against corpus cases: python check_corpus.py BIN_FOLDER CASE_FOLDER ...

Needs numpy, onnx, onnxruntime and safetensors. Each case goes through the checks in CHECKS.
"""

import json
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from numpy.typing import NDArray
from onnx import numpy_helper
from safetensors import safe_open

Arrays = dict[str, NDArray[Any]]

ort.set_default_logger_severity(3)
QUANTIZERS = {"QuantizeLinear", "DequantizeLinear"}


def call(*command: Any, timeout: float = 600) -> str:
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, f"{Path(command[0]).name} exited {done.returncode}: {done.stderr.strip()[-300:]}"
    return done.stdout


def session(path: Path) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(str(path), options)


def run_in_onnxruntime(path: Path, arrays: Arrays) -> Arrays:
    runner = session(path)
    outputs = runner.run(None, {i.name: arrays[i.name] for i in runner.get_inputs()})
    return dict(zip((o.name for o in runner.get_outputs()), outputs))


def first(arrays: Mapping[str, NDArray[Any]]) -> NDArray[Any]:
    return next(iter(arrays.values()))


def tensors(path: Path) -> Arrays:
    with safe_open(path, "np") as file:
        return {name: file.get_tensor(name) for name in file.keys()}


def assert_close(what: str, actual: Any, expected: Any, tolerance: float, floor: float = 0.0) -> None:
    assert np.shape(actual) == np.shape(expected), f"{what}: shape {np.shape(actual)}, expected {np.shape(expected)}"
    norm: Any = np.linalg.norm(expected)
    error = np.linalg.norm(np.float64(actual) - np.float64(expected)) / max(norm, floor, 1e-30)
    assert error <= tolerance, f"{what}: relative error {error:.2g} over {tolerance}"


def constants(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    """The stored tensors by name, also under the names that Identity and Cast give them."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            stored[node.output[0]] = node.attribute[0].t
        elif node.op_type in ("Identity", "Cast") and node.input[0] in stored:
            stored[node.output[0]] = stored[node.input[0]]
    return stored


class Scales:
    """A model's scales, by the output of their Q or DQ. `biases` has (input, weight, bias) by the layer's output."""

    def __init__(self, path: Path) -> None:
        graph = onnx.load(path).graph
        stored, self.nodes = constants(graph), {n.output[0]: n for n in graph.node if n.op_type in QUANTIZERS}
        self.values = {
            name: np.float64(numpy_helper.to_array(stored[n.input[1]])).ravel() for name, n in self.nodes.items()
        }
        self.int32 = {
            name
            for name, n in self.nodes.items()
            if n.input[0] in stored and stored[n.input[0]].data_type == onnx.TensorProto.INT32
        }
        self.biases = {
            n.output[0]: n.input
            for n in graph.node
            if len(n.input) == 3 and n.input[2] in self.int32 and set(n.input) <= set(self.nodes)
        }

    def is_product(self, layer: str) -> bool:
        x, weight, bias = (self.values[name] for name in self.biases[layer])
        return x.size == 1 and weight.size in (1, bias.size) and np.allclose(bias, x * weight, rtol=1e-5, atol=0)


def assert_scales_learned(source: Path, exported: Path) -> None:
    before, after = Scales(source), Scales(exported)
    kept = before.nodes.keys() - before.int32
    assert kept <= after.nodes.keys(), f"the export lacks the quantizer of {min(kept - after.nodes.keys())}"
    assert any(not np.allclose(after.values[name], before.values[name], rtol=1e-5, atol=0) for name in kept), (
        "no scale moved"
    )
    for layer in filter(before.is_product, before.biases):
        assert layer in after.biases and after.is_product(layer), (
            f"the bias scale of {layer} is no longer input scale times weight scale"
        )
    readers: dict[str, str] = {}
    for name in sorted(kept):
        scale = before.nodes[name].input[1]
        assert np.array_equal(after.values[name], after.values[readers.setdefault(scale, name)]), (
            f"the quantizers that shared {scale} now differ"
        )


class Case:
    def __init__(self, binaries: Path, folder: Path, scratch: Path) -> None:
        self.qat, self.qat_gen = binaries / "qat", binaries / "qat-gen"
        self.model, self.data, self.scratch = folder / "model.onnx", folder / "batch.npz", scratch
        self.facts = json.loads((folder / "case.json").read_text())
        self.batch, expected = dict(np.load(self.data)), np.load(folder / "expected.npz")
        self.output = expected["output"]
        self.gradients = {key.removeprefix("grad:"): expected[key] for key in expected if key != "output"}
        self.artifacts = scratch / "artifacts"

    def assert_gradients(self, gradient_of: Callable[[str], NDArray[Any]]) -> None:
        floor = 0.01 * max(np.linalg.norm(g) for g in self.gradients.values())
        for name, expected in self.gradients.items():
            assert_close(f"gradient of {name}", gradient_of(name), expected, self.facts["gradient_tolerance"], floor)

    def run_graph(self, name: str) -> Arrays:
        return run_in_onnxruntime(
            self.artifacts / f"{name}_model.onnx", tensors(self.artifacts / "checkpoint.safetensors") | self.batch
        )

    def train(self, artifacts: Path, *flags: object) -> None:
        call(
            self.qat,
            "train",
            artifacts,
            "--data",
            self.data,
            "--batch-size",
            len(first(self.batch)),
            "--no-shuffle",
            "--schedule",
            "constant",
            "--precision",
            "f32",
            *flags,
        )

    def generate(self) -> None:
        """The artifacts are valid ONNX, and every quantizer is fused."""
        call(self.qat_gen, self.model, "--out", self.artifacts, "--loss", self.facts["loss"], "--optimizer", "sgd")
        for name in ("training", "eval", "optimizer"):
            onnx.checker.check_model(self.artifacts / f"{name}_model.onnx")
        operators = {node.op_type for node in onnx.load(self.artifacts / "training_model.onnx").graph.node}
        assert "FakeQuant" in operators and not operators & QUANTIZERS, "quantizers left unfused"

    def forward(self) -> None:
        """qat run agrees with onnxruntime."""
        call(self.qat, "run", self.model, "--data", self.data, "--out", self.scratch / "output.npz")
        assert_close("output", first(np.load(self.scratch / "output.npz")), self.output, self.facts["output_tolerance"])

    def untrained_export(self) -> None:
        """Exporting before any step gives the same answers from the same operators."""
        call(self.qat, "export", self.artifacts, "--out", self.scratch / "same.onnx")
        assert_close(
            "output",
            first(run_in_onnxruntime(self.scratch / "same.onnx", self.batch)),
            self.output,
            1e-6 + self.facts["output_tolerance"],
        )
        before, after = (
            Counter(n.op_type for n in onnx.load(path).graph.node) for path in (self.model, self.scratch / "same.onnx")
        )
        changed = {op for op in before | after if before[op] != after[op]} - {"Constant", "Identity", "Cast"}
        assert not changed, f"operator counts changed: {sorted(changed)}"

    def portable_gradients(self) -> None:
        """Stock onnxruntime runs the training graph and gets PyTorch's gradients."""
        outputs = self.run_graph("training")
        assert_close("loss", outputs["loss"], self.facts["loss_value"], self.facts["output_tolerance"])
        self.assert_gradients(lambda name: outputs[f"{name}_grad"])

    def portable_eval(self) -> None:
        """Stock onnxruntime runs the eval graph and gets the loss and the model's output."""
        outputs, name = self.run_graph("eval"), onnx.load(self.model).graph.output[0].name
        assert_close("loss", outputs["loss"], self.facts["loss_value"], self.facts["output_tolerance"])
        assert name in outputs, f"the eval graph does not return {name}"
        assert_close(name, outputs[name], self.output, self.facts["output_tolerance"])

    def portable_update(self) -> None:
        """Stock onnxruntime runs the optimizer graph and gets w - lr * g.

        State that the checkpoint lacks starts at zero.
        """
        path, state = self.artifacts / "optimizer_model.onnx", tensors(self.artifacts / "checkpoint.safetensors")
        rng = np.random.default_rng(0)
        feeds = state | {
            f"{name}_grad": np.array(rng.normal(size=value.shape), np.float32) for name, value in state.items()
        }
        feeds |= {"learning_rate": np.array(0.5, np.float32), "step": np.array(1, np.int64)}
        for info in onnx.load(path).graph.input:
            kind = info.type.tensor_type
            feeds.setdefault(
                info.name,
                np.zeros([d.dim_value for d in kind.shape.dim], onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)),
            )
        outputs = run_in_onnxruntime(path, feeds)
        for name in self.gradients:
            assert_close(f"{name}_next", outputs[f"{name}_next"], state[name] - 0.5 * feeds[f"{name}_grad"], 1e-5)

    def sgd_step(self) -> None:
        """One step at rate 1 moves each weight by PyTorch's gradient, and nothing else that the model reads."""
        self.train(self.artifacts, "--steps", 1, "--lr", 1)
        before, after = (tensors(self.artifacts / f"{name}.safetensors") for name in ("checkpoint", "trained"))
        self.assert_gradients(lambda name: before[name] - after[name])
        assert before.keys() <= after.keys(), f"trained.safetensors lacks {min(before.keys() - after.keys())}"
        graph = onnx.load(self.artifacts / "training_model.onnx").graph
        read = {info.name for info in graph.input} - {info.name.removesuffix("_next") for info in graph.output}
        for name in sorted(
            before.keys() & (read | constants(onnx.load(self.model).graph).keys()) - self.gradients.keys()
        ):
            assert np.array_equal(before[name], after[name]), f"{name} changed, and is not a parameter"

    def trained_export(self) -> None:
        """Training with learned scales lowers the loss.

        The export computes what qat eval reports, and keeps its ties.
        """
        artifacts, exported = self.scratch / "learned", self.scratch / "trained.onnx"
        call(self.qat_gen, self.model, "--out", artifacts, "--loss", self.facts["loss"], "--learn-scales")
        self.train(artifacts, "--steps", 30, "--lr", 2e-3)
        reported = json.loads(call(self.qat, "eval", artifacts, "--data", self.data, "--json"))["loss"]
        assert reported < self.facts["loss_value"] * (1 - self.facts["output_tolerance"]), (
            f"loss went from {self.facts['loss_value']:.4f} to {reported:.4f}"
        )
        call(self.qat, "export", artifacts, "--out", exported)
        deployed = loss_of(self.facts["loss"], np.float64(first(run_in_onnxruntime(exported, self.batch))), self.batch)
        assert_close("exported loss", deployed, reported, 0.02, floor=0.25)
        assert_scales_learned(self.model, exported)


def loss_of(kind: str, output: Any, batch: Arrays) -> float:
    if kind == "cross-entropy":
        log_probabilities = output - np.logaddexp.reduce(output, 1, keepdims=True)
        return -np.take_along_axis(log_probabilities, batch["labels"][:, None], 1).mean()
    if kind == "bce-with-logits":
        return (np.logaddexp(0, output) - output * batch["target"]).mean()
    return (np.abs(output - batch["target"]) ** {"l1": 1, "mse": 2}[kind]).mean()


CHECKS = (
    "generate",
    "forward",
    "untrained_export",
    "portable_gradients",
    "portable_eval",
    "portable_update",
    "sgd_step",
    "trained_export",
)


def check(binaries: Path, folder: Path, checks: Sequence[str] = CHECKS) -> list[str]:
    """Returns one line for each check that the case fails."""
    failures = []
    with tempfile.TemporaryDirectory() as scratch:
        case = Case(binaries, folder, Path(scratch))
        for name in checks:
            try:
                getattr(case, name)()
            except Exception as error:
                failures.append(f"{folder.name} {name}: {type(error).__name__}: {str(error)[:400]}")
                if name == "generate":
                    break
    return failures


def main(binaries: str | Path, folders: Sequence[str | Path], checks: Sequence[str] = CHECKS) -> int:
    results = [check(Path(binaries), Path(folder), checks) for folder in folders]
    for line in sum(results, []):
        print(line)
    failed = sum(map(bool, results))
    print(f"{len(results) - failed} passed, {failed} failed")
    return int(failed > 0 or not results)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))
