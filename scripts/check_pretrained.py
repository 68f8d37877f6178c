"""Trains full-size pretrained models: python check_pretrained.py BIN_FOLDER WORK_FOLDER [NAME ...]

Each model in MODELS is quantized, trained for a few steps on one batch, exported, and compared with onnxruntime. The
first run downloads from huggingface.co and needs requirements-torch.txt. It leaves the quantized models and batches in
WORK_FOLDER for later runs; delete a model's folder to rebuild it. Prints a Markdown table.

Tolerances come from onnxruntime alone. Engines sum in different orders, so some values round the other way, and each
flip causes more in the layers after it. `Shaken` measures how far that moves onnxruntime from itself.
"""

import json
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from check_corpus import QUANTIZERS, call, constants, run_in_onnxruntime
from onnx import helper

Arrays = dict[str, Any]
# A quantized model, and a batch with its labels.
Built = tuple[onnx.ModelProto, Arrays]

BATCH, TOKENS, STEPS, IGNORED = 4, 64, 5, -100
# About the relative error of a float32 sum over a few hundred products.
JITTER = 1e-6
# A tolerance is the worst of DRAWS jittered runs times a margin. An output's error is a norm over many values and
# varies little between draws; a loss's error is one number, and varies a lot.
DRAWS, OUTPUT_MARGIN, LOSS_MARGIN = 6, 2, 4
LEAST_TOLERANCE = 1e-3
ANSWER_OUTPUTS = ("start_logits", "end_logits")
# Quantizes what a matrix product reads, and not what it returns. Fewer roundings allow a tighter tolerance.
OPERANDS_ONLY: dict[str, Any] = {"OpTypesToExcludeOutputQuantization": ["MatMul", "Gemm"]}
# Passages, each with a question.
PASSAGES = (
    (
        "The ferry leaves the north pier at seven each morning and reaches the island two hours later. In winter it "
        "runs only when the wind is light, so the islanders keep a month of flour and fuel in store.",
        "How long does the crossing take?",
    ),
    (
        "Marta repairs clocks in a narrow shop behind the market. Her oldest customer is the town hall.",
        "Whose clock has been in her care the longest?",
    ),
    (
        "Bread rises because yeast turns sugar into gas. A cold kitchen slows the yeast, and many bakers prefer that, "
        "since a slow rise gives the loaf more flavour.",
        "What do bakers gain by waiting?",
    ),
    (
        "The observatory stands on a dry ridge, far from any city. Its mirror was polished for three years, and "
        "travelled up the mountain on a truck that never went faster than a person walks.",
        "What carried the glass?",
    ),
)


def images() -> Arrays:
    """Smooth patches of colour with some grain, and arbitrary ImageNet classes."""
    import torch

    rng = np.random.default_rng(0)
    coarse = torch.from_numpy(rng.uniform(-1, 1, (BATCH, 3, 7, 7)))
    smooth = torch.nn.functional.interpolate(coarse, size=224, mode="bicubic").numpy()
    pixels = (smooth + rng.normal(0, 0.05, smooth.shape)).astype(np.float32)
    return {"pixel_values": pixels, "labels": rng.integers(1000, size=BATCH)}


def inputs_of(batch: Arrays) -> Arrays:
    return {name: array for name, array in batch.items() if not name.endswith("labels")}


def exported(
    module: Any, forward: Callable[..., Any], batch: Arrays, outputs: tuple[str, ...] = ("logits",), opset: int = 17
) -> onnx.ModelProto:
    """Exports `forward`, which calls `module`, with dynamic batch and sequence axes."""
    import corpus_tools  # noqa: F401  (importing it silences the exporter)
    import torch

    wrapper, feeds = torch.nn.Module(), inputs_of(batch)
    wrapper.model, wrapper.forward = module, forward
    axes = {0: "batch", 1: "sequence"} if "input_ids" in feeds else {0: "batch"}
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(
            wrapper.eval(),
            tuple(map(torch.from_numpy, feeds.values())),
            f"{folder}/model.onnx",
            input_names=list(feeds),
            output_names=list(outputs),
            opset_version=opset,
            dynamo=False,
            dynamic_axes=dict.fromkeys([*feeds, *outputs], axes),
        )
        return onnx.load(f"{folder}/model.onnx")


def quantized(model: onnx.ModelProto, batch: Arrays, **options: Any) -> Built:
    from corpus_tools import quantize

    return quantize(model, inputs_of(batch), per_channel=True, **options), batch


def timm_resnet() -> Any:
    import timm

    return timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True)


def resnet18() -> Built:
    net, batch = timm_resnet(), images()
    return quantized(exported(net, net.forward, batch), batch)


def resnet18_torch_qat() -> Built:
    import torch
    from torch.ao import quantization as tq

    net, batch = torch.nn.Sequential(tq.QuantStub(), timm_resnet()).train(), images()
    net.qconfig = tq.QConfig(activation=tq.default_fake_quant, weight=tq.default_per_channel_weight_fake_quant)
    tq.prepare_qat(net, inplace=True)
    with torch.no_grad():
        net.eval()(torch.from_numpy(batch["pixel_values"]))
    net.apply(tq.disable_observer)
    return exported(net, net.forward, batch, opset=13), batch


def float_distilbert() -> Built:
    from transformers import AutoModelForQuestionAnswering, AutoTokenizer

    name = "distilbert/distilbert-base-cased-distilled-squad"
    passages, questions = map(list, zip(*PASSAGES))
    tokens = AutoTokenizer.from_pretrained(name)(questions, passages, padding="max_length", max_length=TOKENS)
    batch: Arrays = {key: np.array(tokens[key], np.int64) for key in ("input_ids", "attention_mask")}
    # Each passage's last words. The model knows the true answers already, which would leave the loss no room to fall.
    ends = batch["attention_mask"].sum(1) - 3
    batch |= {"start_logits_labels": ends - 2, "end_logits_labels": ends}
    net = AutoModelForQuestionAnswering.from_pretrained(name, attn_implementation="eager")

    def forward(ids: Any, mask: Any) -> tuple[Any, Any]:
        result = net(input_ids=ids, attention_mask=mask)
        return result.start_logits, result.end_logits

    return exported(net, forward, batch, ANSWER_OUTPUTS), batch


def distilbert() -> Built:
    model, batch = float_distilbert()
    # Quantizing the inputs of these layers to 8 bits triples the tolerance.
    kept = [node.name for node in model.graph.node if "/ffn/lin2/" in node.name]
    return quantized(
        model, batch, op_types_to_quantize=["MatMul", "Gather"], nodes_to_exclude=kept, extra_options=OPERANDS_ONLY
    )


def distilbert_fused() -> Built:
    """Has 16-bit activations, so that rounding cannot hide an error in a fused operator."""
    from onnxruntime.quantization import QuantType
    from onnxruntime.tools.symbolic_shape_infer import SymbolicShapeInference
    from onnxruntime.transformers.optimizer import optimize_model

    model, batch = float_distilbert()
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/fused.onnx"
        optimize_model(model, "bert", num_heads=12, hidden_size=768, opt_level=0).save_model_to_file(path)
        # quantize_static skips activations of unknown type, and ONNX cannot infer those of the fused operators.
        model = SymbolicShapeInference.infer_shapes(onnx.load(path), auto_merge=True)
    assert "Attention" in fused_operators(model), "the optimizer fused no attention layer"
    options = OPERANDS_ONLY | {"UseQDQContribOps": True}
    return quantized(
        model, batch, op_types_to_quantize=["MatMul"], activation_type=QuantType.QUInt16, extra_options=options
    )


def distilgpt2() -> Built:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    tokens = tokenizer([" ".join(texts) for texts in PASSAGES], padding="max_length", max_length=TOKENS + 1)
    ids, mask = (np.array(tokens[key], np.int64) for key in ("input_ids", "attention_mask"))
    batch = {
        "input_ids": ids[:, :-1].copy(),
        "attention_mask": mask[:, :-1].copy(),
        "labels": np.where(mask[:, 1:], ids[:, 1:], IGNORED),
    }
    net = AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager")
    model = exported(net, lambda ids, mask: net(input_ids=ids, attention_mask=mask, use_cache=False).logits, batch)
    return quantized(model, batch, op_types_to_quantize=["MatMul", "Gemm"])


def vit() -> Built:
    from transformers import AutoModelForImageClassification

    net = AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224", attn_implementation="eager")
    batch = images()
    model = exported(net, lambda pixels: net(pixel_values=pixels).logits, batch)
    return quantized(model, batch, op_types_to_quantize=["Conv", "MatMul", "Gemm"], extra_options=OPERANDS_ONLY)


@dataclass(frozen=True)
class Model:
    build: Callable[[], Built]
    flags: tuple[str, ...] = ()
    rate: float = 2e-4


ANSWER_FLAGS = ("--loss-on", "start_logits", "--loss-on", "end_logits", "--class-axis", "1")
MODELS = {
    "resnet18": Model(resnet18),
    "resnet18_torch_qat": Model(resnet18_torch_qat),
    "distilbert": Model(distilbert, ANSWER_FLAGS),
    "distilbert_fused": Model(distilbert_fused, ANSWER_FLAGS),
    "distilgpt2": Model(distilgpt2),
    "vit": Model(vit),
}


def fused_operators(model: onnx.ModelProto) -> Counter[str]:
    return Counter(
        node.op_type for node in model.graph.node if node.domain == "com.microsoft" and node.op_type not in QUANTIZERS
    )


def cross_entropy(outputs: Arrays, batch: Arrays) -> float:
    """The mean over the labelled terms of every output. Classes are on the last axis."""
    terms = []
    for name, logits in outputs.items():
        labels = batch["labels" if "labels" in batch else f"{name}_labels"]
        rows, labels = logits[labels != IGNORED].astype(np.float64), labels[labels != IGNORED]
        rows -= rows.max(1, keepdims=True)
        terms.append(np.log(np.exp(rows).sum(1)) - rows[np.arange(len(rows)), labels])
    return float(np.concatenate(terms).mean())


def distance(actual: Arrays, expected: Arrays) -> float:
    """The worst relative L2 error of one output."""
    for name, array in expected.items():
        assert actual[name].shape == array.shape, f"{name}: shape {actual[name].shape}, expected {array.shape}"
    return float(np.max([np.linalg.norm(actual[name] - y) / np.linalg.norm(y) for name, y in expected.items()]))


class Shaken:
    """Runs a model in onnxruntime with a relative error of about JITTER in front of each activation's quantizer."""

    def __init__(self, path: Path) -> None:
        model = onnx.load(path)
        stored, nodes = constants(model.graph), []
        self.factors: list[str] = []
        for node in model.graph.node:
            if node.op_type == "QuantizeLinear" and node.input[0] not in stored:
                factor = f"{node.output[0]}/jitter"
                nodes.append(helper.make_node("Mul", [node.input[0], factor], [f"{factor}ed"]))
                node.input[0] = f"{factor}ed"
                self.factors.append(factor)
            nodes.append(node)
        del model.graph.node[:]
        model.graph.node.extend(nodes)
        model.graph.input.extend(helper.make_tensor_value_info(f, onnx.TensorProto.FLOAT, []) for f in self.factors)
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.session = ort.InferenceSession(model.SerializeToString(), options)

    def tolerances(self, batch: Arrays, expected: Arrays) -> tuple[float, float]:
        """The relative tolerance of the outputs, and the absolute tolerance of the loss."""
        rng, loss = np.random.default_rng(0), cross_entropy(expected, batch)
        output_noise = loss_noise = 0.0
        for _ in range(DRAWS):
            factors = {name: np.array(rng.normal(1, JITTER), np.float32) for name in self.factors}
            outputs = dict(zip(expected, self.session.run(list(expected), inputs_of(batch) | factors)))
            output_noise = max(output_noise, distance(outputs, expected))
            loss_noise = max(loss_noise, abs(cross_entropy(outputs, batch) - loss))
        return max(LEAST_TOLERANCE, OUTPUT_MARGIN * output_noise), max(LEAST_TOLERANCE, LOSS_MARGIN * loss_noise)


def prepare(name: str, folder: Path) -> None:
    """Writes model.onnx, batch.npz, expected.npz and, last, case.json, unless that is there already."""
    if (folder / "case.json").exists():
        return
    print(f"building {name}", file=sys.stderr, flush=True)
    folder.mkdir(parents=True, exist_ok=True)
    model, batch = MODELS[name].build()
    assert any(node.op_type == "QuantizeLinear" for node in model.graph.node), f"{name}: no activation is quantized"
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "batch.npz", **batch)
    expected: Arrays = run_in_onnxruntime(folder / "model.onnx", batch)
    np.savez(folder / "expected.npz", **expected)
    output_tolerance, loss_tolerance = Shaken(folder / "model.onnx").tolerances(batch, expected)
    facts = {
        "loss": cross_entropy(expected, batch),
        "loss_tolerance": loss_tolerance,
        "output_tolerance": output_tolerance,
        "fused_operators": fused_operators(model),
    }
    (folder / "case.json").write_text(json.dumps(facts, indent=1) + "\n")


# A child's peak memory starts at its parent's, and this process holds whole models. So a small one starts the command.
MEASURE = """
import os, sys
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
sys.exit(os.waitstatus_to_exitcode(status))
"""


def bench(qat: Path, artifacts: Path, data: Path) -> tuple[float, int]:
    """A step's milliseconds, and the peak resident bytes."""
    output = call(sys.executable, "-S", "-c", MEASURE, qat, "bench", artifacts, "--data", data, "--json")
    report, _, peak = output.strip().rpartition("\n")
    return json.loads(report)["step_ms"], int(peak)


def check(binaries: Path, name: str, folder: Path, scratch: Path) -> list[str]:
    """Prints the model's row, and returns one line for each check that it fails."""
    qat, source, data = binaries / "qat", folder / "model.onnx", folder / "batch.npz"
    artifacts, trained = scratch / "artifacts", scratch / "trained.onnx"
    facts, batch = json.loads((folder / "case.json").read_text()), dict(np.load(data))

    call(qat, "run", source, "--data", data, "--out", scratch / "outputs.npz")
    output_error = distance(dict(np.load(scratch / "outputs.npz")), dict(np.load(folder / "expected.npz")))

    call(binaries / "qat-gen", source, "--out", artifacts, *MODELS[name].flags)
    step_ms, peak = bench(qat, artifacts, data)
    schedule = "--steps", STEPS, "--batch-size", BATCH, "--lr", MODELS[name].rate, "--schedule", "constant"
    call(qat, "train", artifacts, "--data", data, *schedule)
    reported = json.loads(call(qat, "eval", artifacts, "--data", data, "--json"))["loss"]

    call(qat, "export", artifacts, "--out", trained)
    outputs = run_in_onnxruntime(trained, batch)
    deployed = cross_entropy(outputs, batch)
    loss_error, loss_tolerance = abs(reported - deployed), Shaken(trained).tolerances(batch, outputs)[1]

    shape = " × ".join(map(str, next(iter(batch.values())).shape))
    print(
        f"| {name} | {shape} | {facts['loss']:.3f} | {deployed:.3f} | {loss_error:.4f} ({loss_tolerance:.4f}) "
        f"| {output_error:.4f} ({facts['output_tolerance']:.4f}) | {step_ms:.0f} | {peak / 2**20:.0f} |",
        flush=True,
    )
    passed = {
        "qat run differs from onnxruntime": output_error <= facts["output_tolerance"],
        "the loss did not fall by more than rounding moves it": deployed < facts["loss"] - facts["loss_tolerance"],
        f"qat eval reports {reported:.4f}, and the export scores {deployed:.4f}": loss_error <= loss_tolerance,
        "the export's fused operators differ": fused_operators(onnx.load(trained)) == facts["fused_operators"],
    }
    return [message for message, good in passed.items() if not good]


def main(binaries: Path, work: Path, names: list[str]) -> int:
    if unknown := [name for name in names if name not in MODELS]:
        raise SystemExit(f"no model is named {unknown[0]}; choose from {', '.join(MODELS)}")
    for name in names:
        prepare(name, work / name)
    print(
        "| Model | Batch | Loss before | Loss after | `qat eval` error (tolerance) "
        "| `qat run` relative error (tolerance) | Step, ms | Peak memory, MiB |\n" + "|---" * 8 + "|"
    )
    failures: dict[str, list[str]] = {}
    for name in names:
        with tempfile.TemporaryDirectory(dir=work) as scratch:
            try:
                failures[name] = check(binaries, name, work / name, Path(scratch))
            except (AssertionError, subprocess.TimeoutExpired) as error:
                failures[name] = [str(error)]
    print()
    for name, lines in failures.items():
        for line in lines:
            print(f"{name}: {line}")
    failed = sum(map(bool, failures.values()))
    print(f"{len(names) - failed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        raise SystemExit(__doc__)
    sys.exit(main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:] or list(MODELS)))
