"""Records the corpus's cases that cover model families.

    python -m tests.python.recording.make_families [CASE ...]

make_corpus.py varies how a model is quantized. These cases vary the model: each is a tiny member of a well-known
family, built from its library's own classes where there are any, so that the graph is what an exporter really writes.
"""

from collections.abc import Callable
from typing import Any

import onnx
import torch
import transformers as hf
from onnxruntime.quantization import QuantType
from torch import Tensor, nn

from tests.python.recording.networks import noise, settled, tokens
from tests.python.recording.record import Case, Recorder, export
from tests.python.support.arrays import Arrays
from tests.python.support.peer import FLOAT_WEIGHTS, quantize_static

LAYERS = ["Conv", "MatMul", "Gemm"]

recorder = Recorder()


def dynamo(module: nn.Module, feeds: Arrays, opset: int = 20, **options: Any) -> onnx.ModelProto:
    """Exports a module with PyTorch's default exporter."""
    return export(module, feeds, opset, dynamo=True, **options)


def rescaled(module: nn.Module, *shape: int) -> nn.Module:
    """Scales weights to keep the signal's size. The libraries' initial values suit far wider layers."""
    with torch.no_grad():
        for parameter in (p for p in module.parameters() if p.dim() > 1):
            parameter.normal_(0, parameter[0].numel() ** -0.5)
    return settled(module, *shape)


class Text(nn.Module):
    """Calls a Hugging Face model, and picks one tensor from its result."""

    def __init__(self, model: nn.Module, pick: Callable[[Any], Tensor]) -> None:
        super().__init__()
        self.model = rescaled(model)
        self.pick = pick

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.pick(self.model(input_ids=input_ids, attention_mask=attention_mask))


class Recurrent(nn.Module):
    """Classifies tokens from the final states of a bidirectional LSTM and of a GRU that reads it."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(50, 8)
        self.classifier = nn.Linear(18, 4)
        self.lstm = nn.LSTM(8, 6, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(12, 6, batch_first=True)

    def forward(self, input_ids: Tensor) -> Tensor:
        sequence, (state, _) = self.lstm(self.embedding(input_ids))
        return self.classifier(torch.cat([state[0], state[1], self.gru(sequence)[1][0]], 1))


@recorder.case
def dynamo_llama() -> Case:
    config = hf.LlamaConfig(
        vocab_size=50,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=16,
        use_cache=False,
    )
    net = Text(hf.LlamaForCausalLM(config), lambda result: result.logits[:, -1])
    feeds = tokens()
    return Case(
        quantize_static(dynamo(net, feeds), feeds, per_channel=True, op_types_to_quantize=LAYERS),
        feeds,
        "Hugging Face Llama from the dynamo exporter: rotary positions, RMSNorm, grouped-query attention and SwiGLU.",
    )


@recorder.case
def script_gpt2() -> Case:
    config = hf.GPT2Config(
        vocab_size=50, n_positions=16, n_embd=16, n_layer=1, n_head=2, use_cache=False, attn_implementation="eager"
    )
    net = Text(hf.GPT2LMHeadModel(config), lambda result: result.logits.transpose(1, 2))
    feeds = tokens()
    return Case(
        quantize_static(
            export(net, feeds, 14), feeds, activation_type=QuantType.QUInt8, op_types_to_quantize=[*LAYERS, "Gather"]
        ),
        feeds,
        "Hugging Face GPT-2 at opset 14: a causal mask, spelled-out LayerNorm and tanh GELU, and a label per token.",
    )


@recorder.case
def script_t5_encoder() -> Case:
    config = hf.T5Config(
        vocab_size=50,
        d_model=16,
        d_kv=4,
        d_ff=16,
        num_layers=2,
        num_heads=2,
        relative_attention_num_buckets=8,
        relative_attention_max_distance=16,
    )
    net = Text(hf.T5EncoderModel(config), lambda result: result.last_hidden_state)
    feeds = tokens()
    model = export(net, feeds, output="hidden")
    return Case(
        quantize_static(model, feeds, op_types_to_quantize=LAYERS, extra_options=FLOAT_WEIGHTS),
        feeds,
        "Hugging Face T5 encoder: two layers share a position bias whose buckets the graph computes.",
        loss="mse",
    )


@recorder.case
def dynamo_swin() -> Case:
    from torchvision.models import SwinTransformer

    net = SwinTransformer([2, 2], 8, [2, 1], [2, 2], [2, 2], mlp_ratio=1, stochastic_depth_prob=0, num_classes=5)
    feeds = noise(2, 3, 8, 8)
    return Case(
        quantize_static(dynamo(rescaled(net), feeds), feeds, op_types_to_quantize=LAYERS),
        feeds,
        "torchvision Swin from the dynamo exporter: shifted windows, their mask, position bias and patch merging.",
    )


@recorder.case
def dynamo_convnext() -> Case:
    from timm.models.convnext import ConvNeXt

    net = ConvNeXt(num_classes=5, depths=(1, 1, 1, 1), dims=(8, 8, 8, 8), use_grn=True, ls_init_value=0.5)
    feeds = noise(2, 3, 32, 32)
    return Case(
        quantize_static(dynamo(rescaled(net), feeds), feeds, per_channel=True, op_types_to_quantize=LAYERS),
        feeds,
        "timm ConvNeXt V2 from the dynamo exporter: 7x7 depthwise Conv, layer scale and global response norm.",
    )


@recorder.case
def script_shufflenet() -> Case:
    from torchvision.models import ShuffleNetV2

    net = settled(ShuffleNetV2([2, 1, 1], [4, 8, 12, 16, 16], 5), 8, 3, 40, 40)
    feeds = noise(2, 3, 40, 40)
    return Case(
        quantize_static(
            export(net, feeds, 13), feeds, per_channel=True, reduce_range=True, activation_type=QuantType.QUInt8
        ),
        feeds,
        "torchvision ShuffleNetV2 at opset 13 with 7-bit weights: channel split and shuffle from computed shapes.",
    )


@recorder.case
def script_efficientnet_float16() -> Case:
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from torchvision.models.efficientnet import EfficientNet, MBConvConfig

    blocks = [MBConvConfig(1, 3, 1, 8, 8, 1), MBConvConfig(2, 5, 2, 8, 16, 1)]
    net = settled(EfficientNet(blocks, 0.0, 0.0, num_classes=5, last_channel=16), 8, 3, 12, 12)
    feeds = noise(3, 3, 12, 12)
    model = convert_float_to_float16(export(net, feeds, 19))
    feeds = {"input": feeds["input"].astype("float16")}
    return Case(
        quantize_static(model, feeds, op_types_to_quantize=LAYERS),
        feeds,
        "torchvision EfficientNet in float16: its input, its scales and its output.",
        min_tolerance=0.01,
    )


@recorder.case
def dynamo_deeplab() -> Case:
    from torchvision.models.segmentation.deeplabv3 import ASPP
    from torchvision.ops import Conv2dNormActivation

    net = nn.Sequential(
        Conv2dNormActivation(3, 6, stride=2),
        nn.MaxPool2d(3, 2, 1),
        ASPP(6, (2, 3), 4),
        nn.Conv2d(4, 3, 1),
        nn.Upsample((18, 22), mode="bilinear"),
    )
    feeds = noise(2, 3, 18, 22)
    return Case(
        quantize_static(
            dynamo(settled(net, 8, 3, 18, 22), feeds, 18), feeds, per_channel=True, activation_type=QuantType.QUInt8
        ),
        feeds,
        "torchvision's DeepLabV3 pyramid from the dynamo exporter: dilated Conv, bilinear Resize by uneven factors, "
        "and a label per pixel.",
    )


@recorder.case
def script_wav2vec2() -> Case:
    config = hf.Wav2Vec2Config(
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        conv_dim=(8, 8),
        conv_stride=(5, 2),
        conv_kernel=(10, 3),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        classifier_proj_size=8,
        num_labels=4,
        mask_time_prob=0.0,
    )
    net = rescaled(hf.Wav2Vec2ForSequenceClassification(config))
    feeds = noise(3, 90, name="input_values")
    return Case(
        quantize_static(
            export(net, feeds), feeds, op_types_to_quantize=LAYERS, extra_options={"ActivationSymmetric": True}
        ),
        feeds,
        "Hugging Face wav2vec 2.0 on raw audio: strided and grouped 1-D Conv, GroupNorm and weight normalization.",
    )


@recorder.case
def dynamo_video() -> Case:
    from torchvision.models.video.resnet import BasicBlock, Conv2Plus1D

    net = nn.Sequential(
        nn.Conv3d(3, 4, (3, 5, 5), (1, 2, 2), (1, 2, 2)),
        nn.GroupNorm(2, 4),
        nn.ReLU(),
        nn.MaxPool3d((1, 3, 3), (1, 2, 2), (0, 1, 1)),
        BasicBlock(4, 4, Conv2Plus1D),
        nn.AdaptiveAvgPool3d(1),
        nn.Flatten(),
        nn.Linear(4, 5),
    )
    feeds = noise(2, 3, 4, 10, 10)
    return Case(
        quantize_static(dynamo(settled(net, 4, 3, 4, 10, 10), feeds), feeds, op_types_to_quantize=[*LAYERS, "MaxPool"]),
        feeds,
        "A torchvision R(2+1)D block from the dynamo exporter, after 3-D Conv, GroupNorm and 3-D MaxPool.",
    )


@recorder.case
def dynamo_super_resolution() -> Case:
    net = nn.Sequential(
        nn.Conv2d(3, 8, 5, padding=2, padding_mode="reflect"),
        nn.InstanceNorm2d(8, affine=True),
        nn.PReLU(8),
        nn.Conv2d(8, 12, 3, padding=1, padding_mode="reflect"),
        nn.PixelShuffle(2),
        nn.Tanh(),
    )
    feeds = noise(2, 3, 6, 7)
    return Case(
        quantize_static(
            dynamo(settled(net), feeds, 21, output="image"), feeds, activation_type=QuantType.QUInt16, per_channel=True
        ),
        feeds,
        "Super-resolution from the dynamo exporter with 16-bit activations: reflection padding, InstanceNorm, PRelu "
        "and pixel shuffle, under an L1 loss.",
        loss="l1",
    )


@recorder.case
def script_lstm_gru() -> Case:
    feeds = {"input_ids": tokens()["input_ids"]}
    return Case(
        quantize_static(export(Recurrent(), feeds), feeds),
        feeds,
        "A text classifier: a bidirectional LSTM and a GRU in float, between a quantized embedding and head.",
    )


if __name__ == "__main__":
    recorder.main()
