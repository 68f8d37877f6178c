"""Records the corpus's cases that vary how a model is quantized, with real exporters and quantizers.

python -m tests.python.recording.make_corpus [CASE ...]
"""

from collections.abc import Container

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization import QuantType
from torch import nn

from tests.python.recording.networks import Logits, noise, settled, tokens
from tests.python.recording.record import Case, Recorder, export
from tests.python.support.arrays import Arrays
from tests.python.support.graphs import QUANTIZERS, float_model
from tests.python.support.peer import FLOAT_WEIGHTS, quantize_static

recorder = Recorder()


def mlp(width: int = 32) -> nn.Module:
    return nn.Sequential(nn.Linear(width, 32), nn.ReLU(), nn.Linear(32, 10))


class Residual(nn.Module):
    """Adds its input to what its layers make of it."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.body = nn.Sequential(*layers)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.body(x)


def conv_bn(inputs: int, outputs: int, kernel: int = 3, stride: int = 1, groups: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False), nn.BatchNorm2d(outputs)
    )


def head(width: int) -> nn.Module:
    """Builds a classifier of ten classes, after global pooling."""
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))


def resnet() -> nn.Module:
    net = nn.Sequential(
        conv_bn(3, 8),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        Residual(conv_bn(8, 8), nn.ReLU(), conv_bn(8, 8)),
        nn.ReLU(),
        conv_bn(8, 12, stride=2),
        nn.ReLU(),
        head(12),
    )
    return settled(net, 4, 3, 12, 12)


def bert() -> nn.Module:
    from transformers import BertConfig, BertForSequenceClassification

    config = BertConfig(
        vocab_size=50,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        max_position_embeddings=16,
        num_labels=3,
        initializer_range=0.2,
        attn_implementation="eager",
    )
    return Logits(BertForSequenceClassification(config))


def qat_example_mlp(opset: int = 14) -> tuple[onnx.ModelProto, Arrays]:
    """Builds a model and a batch as ONNX Runtime's QAT example has them."""
    feeds = noise(8, 32, name="input-0")
    model = export(mlp(), feeds, opset, output="output-0")
    return quantize_static(model, feeds, extra_options=FLOAT_WEIGHTS), feeds


def quantizers(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """Returns a model's Q and DQ nodes."""
    return [n for n in model.graph.node if n.op_type in QUANTIZERS]


def drop_initializers(model: onnx.ModelProto, names: Container[str]) -> list[onnx.TensorProto]:
    """Removes these initializers from the model, and returns them."""
    dropped = [t for t in model.graph.initializer if t.name in names]
    for tensor in dropped:
        model.graph.initializer.remove(tensor)
    return dropped


@recorder.case
def ort_float_weights() -> Case:
    return Case(
        *qat_example_mlp(), "quantize_static with AddQDQPairToWeight and no bias quantization, as in ORT's QAT example."
    )


@recorder.case
def ort_defaults() -> Case:
    feeds = noise(8, 32)
    return Case(
        quantize_static(export(mlp(), feeds), feeds),
        feeds,
        "quantize_static defaults: int8 weights and int32 biases behind a lone DQ.",
    )


@recorder.case
def zero_point_omitted() -> Case:
    feeds = {"input": torch.rand(8, 32).numpy()}
    model = quantize_static(export(mlp(), feeds), feeds, activation_type=QuantType.QUInt8, per_channel=True)
    zeros = {
        t.name for t in model.graph.initializer if t.name.endswith("zero_point") and not numpy_helper.to_array(t).any()
    }
    for node in quantizers(model):
        if node.input[2] in zeros:
            del node.input[2]
    drop_initializers(model, zeros)
    return Case(model, feeds, "Every all-zero zero point is left out, per tensor and per channel.")


@recorder.case
def zero_point_constant_node() -> Case:
    model, feeds = qat_example_mlp()
    for tensor in drop_initializers(model, {n.input[2] for n in quantizers(model)}):
        model.graph.node.insert(0, helper.make_node("Constant", [], [f"{tensor.name}_source"], value=tensor))
        model.graph.node.insert(1, helper.make_node("Identity", [f"{tensor.name}_source"], [tensor.name]))
    return Case(model, feeds, "Zero points come from Constant nodes through Identity, not from initializers.")


@recorder.case
def initializers_as_inputs() -> Case:
    model, feeds = qat_example_mlp()
    model.graph.input.extend(
        helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in model.graph.initializer
    )
    return Case(model, feeds, "Weights, scales and zero points are listed as graph inputs too.")


@recorder.case
def one_q_two_dq() -> Case:
    feeds = noise(8, 16)
    net = nn.Sequential(nn.Linear(16, 16), Residual(nn.Linear(16, 16), nn.Tanh()), nn.Linear(16, 4))
    model = quantize_static(export(net, feeds), feeds, extra_options=FLOAT_WEIGHTS)
    add = next(n for n in model.graph.node if n.op_type == "Add")
    shared = next(n for n in model.graph.node if n.output[0] == add.input[0])
    add.input[0] = "second_dq"
    model.graph.node.insert(
        list(model.graph.node).index(add), helper.make_node("DequantizeLinear", shared.input, ["second_dq"])
    )
    return Case(model, feeds, "One QuantizeLinear feeds two DequantizeLinear nodes.")


@recorder.case
def ort_resnet_per_channel() -> Case:
    feeds = noise(4, 3, 12, 12)
    model = quantize_static(export(resnet(), feeds), feeds, per_channel=True, activation_type=QuantType.QUInt8)
    return Case(
        model, feeds, "Residual CNN, per-channel int8 weights, uint8 activations, Relu absorbed by the quantizers."
    )


@recorder.case
def external_data() -> Case:
    feeds = noise(4, 3, 12, 12)
    model = quantize_static(
        export(resnet(), feeds), feeds, weight_type=QuantType.QUInt8, activation_type=QuantType.QUInt8
    )
    return Case(
        model,
        feeds,
        "uint8 weights with non-zero zero points, stored in a file beside the model.",
        has_external_data=True,
    )


@recorder.case
def ort_mobilenet() -> Case:
    from torchvision.ops import SqueezeExcitation

    block = Residual(
        conv_bn(8, 16, 1),
        nn.ReLU6(),
        conv_bn(16, 16, groups=16),
        nn.Hardswish(),
        SqueezeExcitation(16, 4, scale_activation=nn.Hardsigmoid),
        conv_bn(16, 8, 1),
    )
    net = settled(nn.Sequential(conv_bn(3, 8, stride=2), nn.SiLU(), block, head(8)), 4, 3, 10, 10)
    feeds = noise(4, 3, 10, 10)
    return Case(
        quantize_static(export(net, feeds), feeds, per_channel=True),
        feeds,
        "Depthwise Conv, ReLU6, HardSwish, SiLU and squeeze-excite.",
    )


@recorder.case
def torch_qat_per_channel() -> Case:
    from torch.ao import quantization as tq

    net = nn.Sequential(tq.QuantStub(), resnet()).train()
    net.qconfig = tq.QConfig(activation=tq.default_fake_quant, weight=tq.default_per_channel_weight_fake_quant)
    tq.prepare_qat(net, inplace=True)
    feeds = noise(4, 3, 12, 12)
    net.eval()(torch.from_numpy(feeds["input"]))
    net.apply(tq.disable_observer)
    return Case(
        export(net, feeds, 13),
        feeds,
        "PyTorch prepare_qat exported at opset 13: per-channel weights, "
        "7-bit activations, unfolded BatchNormalization.",
    )


@recorder.case
def brevitas_w4a4() -> Case:
    import io

    import brevitas.nn as qnn
    from brevitas.export import export_onnx_qcdq

    net = nn.Sequential(
        qnn.QuantIdentity(bit_width=8),
        qnn.QuantConv2d(3, 8, 3, weight_bit_width=4, weight_scaling_per_output_channel=True),
        nn.BatchNorm2d(8),
        qnn.QuantReLU(bit_width=4),
        nn.MaxPool2d(2),
        nn.Flatten(),
        qnn.QuantLinear(72, 10, weight_bit_width=4),
    )
    feeds = noise(4, 3, 8, 8)
    file = io.BytesIO()
    export_onnx_qcdq(
        settled(net, 4, 3, 8, 8),
        torch.from_numpy(feeds["input"]),
        file,
        opset_version=13,
        dynamo=False,
        input_names=["input"],
        output_names=["logits"],
        dynamic_axes={"input": {0: "batch"}},
    )
    return Case(onnx.load_from_string(file.getvalue()), feeds, "Brevitas 4-bit export: Q, Clip on the integers, DQ.")


@recorder.case
def ort_int4_int16() -> Case:
    feeds = noise(8, 32)
    model = quantize_static(
        export(mlp(), feeds, 20),
        feeds,
        weight_type=QuantType.QInt4,
        activation_type=QuantType.QUInt16,
        per_channel=True,
    )
    return Case(model, feeds, "Opset 21: packed int4 weights and uint16 activations.")


@recorder.case
def ort_contrib_domain() -> Case:
    feeds = noise(8, 32)
    model = quantize_static(
        export(mlp(), feeds), feeds, activation_type=QuantType.QInt16, extra_options={"UseQDQContribOps": True}
    )
    return Case(model, feeds, "Q and DQ from the com.microsoft domain, int16 activations.")


def two_layers(nodes: list[onnx.NodeProto], tensors: Arrays, opset: int) -> onnx.ModelProto:
    """Completes a model whose nodes so far make the first layer's input `x` and its weight `w`."""
    tensors["head"] = (torch.randn(12, 5) / 3).numpy()
    nodes += [
        helper.make_node("MatMul", ["x", "w"], ["h"]),
        helper.make_node("Tanh", ["h"], ["t"]),
        helper.make_node("MatMul", ["t", "head"], ["logits"]),
    ]
    return float_model("two_layers", nodes, {"input": ["batch", 40]}, {"logits": ["batch", 5]}, tensors, opset, 10)


@recorder.case
def blocked_int4() -> Case:
    import ml_dtypes

    tensors = {
        "weight": torch.randint(-8, 8, (40, 12)).numpy().astype(ml_dtypes.int4),
        "scale": (0.02 + torch.rand(3, 12) / 40).numpy(),
    }
    nodes = [
        helper.make_node("Identity", ["input"], ["x"]),
        helper.make_node("DequantizeLinear", ["weight", "scale"], ["w"], axis=0, block_size=16),
    ]
    return Case(
        two_layers(nodes, tensors, 21),
        noise(8, 40),
        "Weight-only blocked int4 with a short last block and no zero point.",
    )


@recorder.case
def float8() -> Case:
    import ml_dtypes

    tensors = {
        "weight": (torch.randn(40, 12) / 6).numpy(),
        "input_scale": np.array(0.005, np.float32),
        "weight_scale": np.array(0.001, np.float32),
        "zero": np.zeros((), ml_dtypes.float8_e4m3fn),
    }
    nodes = []
    for source, result in (("input", "x"), ("weight", "w")):
        nodes += [
            helper.make_node("QuantizeLinear", [source, f"{source}_scale", "zero"], [f"{source}_q"]),
            helper.make_node("DequantizeLinear", [f"{source}_q", f"{source}_scale", "zero"], [result]),
        ]
    return Case(
        two_layers(nodes, tensors, 19),
        noise(8, 40),
        "Saturating float8 e4m3fn weights and activations that share one zero point.",
    )


@recorder.case
def ort_bert() -> Case:
    feeds = tokens()
    model = quantize_static(
        export(bert(), feeds), feeds, per_channel=True, op_types_to_quantize=["MatMul", "Gemm", "Gather"]
    )
    return Case(model, feeds, "Hugging Face BERT with dynamic batch and sequence, quantized embeddings and MatMuls.")


@recorder.case
def ort_bert_fused() -> Case:
    tensors = {
        name: (torch.randn(*shape) * spread + (name.startswith("gain"))).numpy()
        for name, shape, spread in (
            ("embedding", (50, 16), 1),
            ("qkv", (16, 48), 0.3),
            ("qkv_bias", (48,), 0.1),
            ("out", (16, 16), 0.3),
            ("out_bias", (16,), 0.1),
            ("gain1", (16,), 0.1),
            ("shift1", (16,), 0.1),
            ("up", (16, 32), 0.3),
            ("up_bias", (32,), 0.1),
            ("down", (32, 16), 0.2),
            ("gain2", (16,), 0.1),
            ("shift2", (16,), 0.1),
            ("classifier", (16, 3), 0.3),
        )
    } | {"first": np.array(0)}
    node = helper.make_node
    fused = {"domain": "com.microsoft"}
    nodes = [
        node("Gather", ["embedding", "input_ids"], ["x"]),
        node("Cast", ["attention_mask"], ["mask"], to=TensorProto.INT32),
        node("Attention", ["x", "qkv", "qkv_bias", "mask"], ["context"], num_heads=2, **fused),
        node("MatMul", ["context", "out"], ["mixed"]),
        node(
            "SkipLayerNormalization", ["mixed", "x", "gain1", "shift1", "out_bias"], ["normed"], epsilon=1e-5, **fused
        ),
        node("MatMul", ["normed", "up"], ["wide"]),
        node("BiasGelu", ["wide", "up_bias"], ["active"], **fused),
        node("MatMul", ["active", "down"], ["narrow"]),
        node("SkipLayerNormalization", ["narrow", "normed", "gain2", "shift2"], ["hidden"], epsilon=1e-5, **fused),
        node("Gather", ["hidden", "first"], ["pooled"], axis=1),
        node("MatMul", ["pooled", "classifier"], ["logits"]),
    ]
    feeds = tokens()
    inputs = [helper.make_tensor_value_info(name, TensorProto.INT64, ["batch", "sequence"]) for name in feeds]
    graph = helper.make_graph(
        nodes,
        "fused_bert",
        inputs,
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 3])],
        [numpy_helper.from_array(v, k) for k, v in tensors.items()],
    )
    model = helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 13), helper.make_opsetid("com.microsoft", 1)], ir_version=8
    )
    model = quantize_static(
        model, feeds, op_types_to_quantize=["MatMul"], extra_options={"DefaultTensorType": TensorProto.FLOAT}
    )
    return Case(
        model,
        feeds,
        "A BERT layer in ORT's fused operators (Attention, SkipLayerNormalization, BiasGelu), "
        "whose shapes ONNX cannot infer.",
    )


@recorder.case
def dynamo_vit() -> Case:
    from timm.models.vision_transformer import VisionTransformer

    net = settled(VisionTransformer(8, 4, 3, 5, embed_dim=16, depth=1, num_heads=2, mlp_ratio=2))
    feeds = noise(3, 3, 8, 8)
    with torch.no_grad():
        for parameter in (p for p in net.parameters() if p.dim() == 2):
            parameter.normal_(0, 0.25)
    model = quantize_static(export(net, feeds, 20, dynamo=True), feeds, op_types_to_quantize=["Conv", "MatMul", "Gemm"])
    return Case(model, feeds, "timm vision transformer from PyTorch's default exporter.")


@recorder.case
def ort_unet() -> Case:
    class Unet(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.down = nn.Sequential(nn.Conv2d(3, 6, 3, 2, 1), nn.LeakyReLU(0.1))
            self.up = nn.ConvTranspose2d(6, 4, 2, 2)
            self.out = nn.Conv2d(10, 3, 3, padding=2, dilation=2)

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            low = self.down(x)
            return self.out(torch.cat([self.up(low), nn.functional.interpolate(low, scale_factor=2.0)], 1))

    feeds = noise(2, 3, 8, 8)
    return Case(
        quantize_static(export(Unet(), feeds, output="image"), feeds),
        feeds,
        "ConvTranspose, Resize, Concat and a dilated Conv under an MSE loss.",
        loss="mse",
    )


@recorder.case
def opset_11() -> Case:
    tensors = {
        name: (torch.randn(*shape) / 2).numpy()
        for name, shape in (("w", (6, 4)), ("b", (4,)), ("head", (4, 5)), ("head_bias", (5,)))
    }
    node = helper.make_node
    nodes = [
        node("MatMul", ["input", "w"], ["product"]),
        node("Add", ["product", "b"], ["h"]),
        node("Softmax", ["h"], ["p"]),
        node("Unsqueeze", ["p"], ["raised"], axes=[1]),
        node("ReduceSum", ["raised"], ["total"], axes=[2]),
        node("Squeeze", ["total"], ["pooled"], axes=[1, 2]),
        node("Gemm", ["pooled", "head", "head_bias"], ["logits"]),
    ]
    model = float_model("opset_11", nodes, {"input": ["batch", 3, 6]}, {"logits": ["batch", 5]}, tensors, 11, 6)
    feeds = noise(8, 3, 6)
    return Case(
        quantize_static(model, feeds),
        feeds,
        "Opset 11: Softmax flattens from axis 1; Squeeze, Unsqueeze and ReduceSum have axes as attributes.",
    )


if __name__ == "__main__":
    recorder.main()
