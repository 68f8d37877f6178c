"""Downloads full-size pretrained models from huggingface.co, and quantizes them for test_pretrained.py."""

import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import timm
import torch
import transformers as hf
from onnxruntime.quantization import QuantType
from onnxruntime.tools.symbolic_shape_infer import SymbolicShapeInference
from onnxruntime.transformers.optimizer import optimize_model
from torch.ao import quantization as tq

from tests.python.support.arrays import Arrays
from tests.python.support.peer import quantize_static

# A quantized model, and a batch with its labels.
Built = tuple[onnx.ModelProto, Arrays]

BATCH_SIZE = 4
TOKENS = 64
IGNORED_LABEL = -100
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
    """Returns smooth patches of colour with some grain, and arbitrary ImageNet classes."""

    rng = np.random.default_rng(0)
    coarse = torch.from_numpy(rng.uniform(-1, 1, (BATCH_SIZE, 3, 7, 7)))
    smooth = torch.nn.functional.interpolate(coarse, size=224, mode="bicubic").numpy()
    pixels = (smooth + rng.normal(0, 0.05, smooth.shape)).astype(np.float32)
    return {"pixel_values": pixels, "labels": rng.integers(1000, size=BATCH_SIZE)}


def inputs_of(batch: Arrays) -> Arrays:
    """Returns a batch without its labels."""
    return {name: array for name, array in batch.items() if not name.endswith("labels")}


def exported(
    module: Any, forward: Callable[..., Any], batch: Arrays, outputs: tuple[str, ...] = ("logits",), opset: int = 17
) -> onnx.ModelProto:
    """Exports `forward`, which calls `module`, with dynamic batch and sequence axes."""

    wrapper = torch.nn.Module()
    feeds = inputs_of(batch)
    wrapper.model = module
    wrapper.forward = forward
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
    """Quantizes a model per channel, calibrated on the batch."""
    return quantize_static(model, inputs_of(batch), per_channel=True, **options), batch


def timm_resnet() -> Any:

    return timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True)


def resnet18() -> Built:
    net = timm_resnet()
    batch = images()
    return quantized(exported(net, net.forward, batch), batch)


def resnet18_torch_qat() -> Built:

    net = torch.nn.Sequential(tq.QuantStub(), timm_resnet()).train()
    batch = images()
    net.qconfig = tq.QConfig(activation=tq.default_fake_quant, weight=tq.default_per_channel_weight_fake_quant)
    tq.prepare_qat(net, inplace=True)
    with torch.no_grad():
        net.eval()(torch.from_numpy(batch["pixel_values"]))
    net.apply(tq.disable_observer)
    return exported(net, net.forward, batch, opset=13), batch


def float_distilbert() -> Built:

    name = "distilbert/distilbert-base-cased-distilled-squad"
    passages, questions = map(list, zip(*PASSAGES))
    tokens = hf.AutoTokenizer.from_pretrained(name)(questions, passages, padding="max_length", max_length=TOKENS)
    batch: Arrays = {key: np.array(tokens[key], np.int64) for key in ("input_ids", "attention_mask")}
    # Each passage's last words. The model knows the true answers already, which would leave the loss no room to fall.
    ends = batch["attention_mask"].sum(1) - 3
    batch |= {"start_logits_labels": ends - 2, "end_logits_labels": ends}
    net = hf.AutoModelForQuestionAnswering.from_pretrained(name, attn_implementation="eager")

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
    """Builds DistilBERT in ORT's fused operators. Its activations have 16 bits, so rounding cannot hide an error."""

    model, batch = float_distilbert()
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/fused.onnx"
        optimize_model(model, "bert", num_heads=12, hidden_size=768, opt_level=0).save_model_to_file(path)
        # quantize_static skips activations of unknown type, and ONNX cannot infer those of the fused operators.
        model = SymbolicShapeInference.infer_shapes(onnx.load(path), auto_merge=True)
    assert any(node.op_type == "Attention" for node in model.graph.node), "the optimizer fused no attention layer"
    options = OPERANDS_ONLY | {"UseQDQContribOps": True}
    return quantized(
        model, batch, op_types_to_quantize=["MatMul"], activation_type=QuantType.QUInt16, extra_options=options
    )


def distilgpt2() -> Built:

    name = "distilbert/distilgpt2"
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    tokens = tokenizer([" ".join(texts) for texts in PASSAGES], padding="max_length", max_length=TOKENS + 1)
    ids, mask = (np.array(tokens[key], np.int64) for key in ("input_ids", "attention_mask"))
    batch = {
        "input_ids": ids[:, :-1].copy(),
        "attention_mask": mask[:, :-1].copy(),
        "labels": np.where(mask[:, 1:], ids[:, 1:], IGNORED_LABEL),
    }
    net = hf.AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager")
    model = exported(net, lambda ids, mask: net(input_ids=ids, attention_mask=mask, use_cache=False).logits, batch)
    return quantized(model, batch, op_types_to_quantize=["MatMul", "Gemm"])


def vit() -> Built:

    net = hf.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224", attn_implementation="eager")
    batch = images()
    model = exported(net, lambda pixels: net(pixel_values=pixels).logits, batch)
    return quantized(model, batch, op_types_to_quantize=["Conv", "MatMul", "Gemm"], extra_options=OPERANDS_ONLY)
