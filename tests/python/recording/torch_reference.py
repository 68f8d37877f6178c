"""Runs a QDQ ONNX model in PyTorch with straight-through gradients.

It shares no code with the product, so it serves as the oracle for gradients
and as the PyTorch side of the benchmarks.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor

from tests.python.support.graphs import QUANTIZERS

Attributes = dict[str, Any]
# Takes a node's attributes, then its inputs.
Operator = Callable[..., Any]
# A tensor, or the list that `specialize` made of it.
Ints: TypeAlias = Tensor | list[int]

# The lowest and the highest level of each quantized type.
RANGES: dict[int, tuple[int, int]] = {
    TensorProto.INT4: (-8, 7),
    TensorProto.UINT4: (0, 15),
    TensorProto.INT8: (-128, 127),
    TensorProto.UINT8: (0, 255),
    TensorProto.INT16: (-32768, 32767),
    TensorProto.UINT16: (0, 65535),
    TensorProto.INT32: (-(2**31), 2**31 - 1),
    TensorProto.FLOAT8E4M3FN: (-448, 448),
}
FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
CASTS = {TensorProto.INT64: torch.int64, TensorProto.INT32: torch.int64, TensorProto.BOOL: torch.bool}
# The positions of the inputs that are never parameters, by operator.
FIXED_INPUTS = {
    "QuantizeLinear": (1, 2),
    "DequantizeLinear": (1, 2),
    "BatchNormalization": (3, 4),
    "Resize": (1, 2),
    "Clip": (1, 2),
}


def to_torch(proto: onnx.TensorProto) -> Tensor:
    """Converts a stored tensor. Indices become int64, and levels and floats become float32."""
    array = numpy_helper.to_array(proto)
    kept: dict[int, type] = {TensorProto.INT64: np.int64, TensorProto.INT32: np.int64, TensorProto.BOOL: np.bool_}
    return torch.from_numpy(array.astype(kept.get(proto.data_type, np.float32)))


def spread(param: Tensor, x: Tensor, attrs: Attributes) -> Tensor:
    """Broadcasts a per-tensor, per-axis or blocked scale or zero point over x."""
    if param.numel() == 1:
        return param.reshape(())
    axis = attrs.get("axis", 1) % x.dim()
    if attrs.get("block_size"):
        return param.repeat_interleave(attrs["block_size"], axis).narrow(axis, 0, x.shape[axis])
    return param.reshape([-1 if i == axis else 1 for i in range(x.dim())])


def within(x: Tensor, low: float, high: float) -> Tensor:
    """Clamps, passing the gradient at the bounds too."""
    inside = (x >= low) & (x <= high)
    return torch.where(inside, x, x.detach().clamp(low, high))


class ClampInward(torch.autograd.Function):
    """Clamps, and also passes the gradient of a value outside where descent would move it back toward the range."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, low: float, high: float) -> Tensor:
        ctx.save_for_backward(x < low, x > high)
        return x.clamp(low, high)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        below, above = ctx.saved_tensors
        return gradient * ~(below & (gradient > 0) | above & (gradient < 0)), None, None


def last_quantizer(graph: onnx.GraphProto) -> onnx.NodeProto | None:
    """Finds the QuantizeLinear whose result the loss reads, if there is one."""
    passed = ("DequantizeLinear", "Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose")
    made_by = {name: node for node in graph.node for name in node.output}
    node = made_by[graph.output[0].name]
    while node.op_type in passed:
        node = made_by[node.input[0]]
    return node if node.op_type == "QuantizeLinear" else None


def quantize(x: Tensor, scale: Tensor, zero: Tensor | None, attrs: Attributes, kind: int) -> Tensor:
    """Computes QuantizeLinear in floats, with a straight-through gradient."""
    low, high = RANGES[kind]
    clamp: Operator = ClampInward.apply if attrs.get("_last") else within
    y = x / spread(scale, x, attrs)
    if kind == TensorProto.FLOAT8E4M3FN:
        y = clamp(y, low, high)
        return y.detach().to(torch.float8_e4m3fn).float() + (y - y.detach())
    y = y.detach().round() + (y - y.detach())
    return clamp(y if zero is None else y + spread(zero, x, attrs), low, high)


def dequantize(q: Tensor, scale: Tensor, zero: Tensor | None, attrs: Attributes) -> Tensor:
    return (q if zero is None else q - spread(zero, q, attrs)) * spread(scale, q, attrs)


def native_fake_quant(x: Tensor, scale: Tensor, zero: Tensor, attrs: Attributes, kind: int) -> Tensor:
    """Computes Q and DQ with the kernels that torch.ao's FakeQuantize modules call."""
    low, high = RANGES[kind]
    if scale.numel() == 1:
        return torch.fake_quantize_per_tensor_affine(x, scale.reshape(()), zero.int().reshape(()), low, high)
    return torch.fake_quantize_per_channel_affine(x, scale, zero.int(), attrs.get("axis", 1) % x.dim(), low, high)


class StraightThrough(torch.autograd.Function):
    """Computes Q and DQ as one function, whose gradient passes where no value was clamped."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, zero: Tensor, low: float, high: float) -> Tensor:
        q = (x / scale).round() + zero
        ctx.save_for_backward((q >= low) & (q <= high))
        return ((q.clamp(low, high) - zero) * scale).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None, None]:
        return gradient * ctx.saved_tensors[0], None, None, None, None


def fusable_fake_quant(x: Tensor, scale: Tensor, zero: Tensor, attrs: Attributes, kind: int) -> Tensor:
    return StraightThrough.apply(x, spread(scale, x, attrs), spread(zero, x, attrs), *RANGES[kind])


def ints(value: Ints | None) -> Any:
    """Turns a tensor into a list, and leaves anything else as it is."""
    return value.tolist() if isinstance(value, torch.Tensor) else value


def axes_of(attrs: Attributes, given: Ints | None) -> Any:
    """Returns a node's axes, from its input or else from its attribute."""
    return attrs.get("axes") if given is None else np.atleast_1d(ints(given)).tolist()


def padded(x: Tensor, attrs: Attributes) -> tuple[Tensor, list[int] | int]:
    """Returns the input and the symmetric padding that is still to be applied."""
    rank = x.dim() - 2
    pads = attrs.get("pads", [0] * 2 * rank)
    if attrs.get("auto_pad") == b"SAME_UPPER":
        assert set(attrs.get("strides", [1])) == set(attrs.get("dilations", [1])) == {1}
        pads = [(k - 1) // 2 for k in attrs["kernel_shape"]] + [k // 2 for k in attrs["kernel_shape"]]
    if pads[:rank] == pads[rank:]:
        return x, pads[:rank]
    return F.pad(x, [p for i in reversed(range(rank)) for p in (pads[i], pads[i + rank])]), 0


def conv(attrs: Attributes, x: Tensor, w: Tensor, b: Tensor | None = None) -> Tensor:
    x, pads = padded(x, attrs)
    run = getattr(F, f"conv{x.dim() - 2}d")
    return run(x, w, b, attrs.get("strides", 1), pads, attrs.get("dilations", 1), attrs.get("group", 1))


def conv_transpose(attrs: Attributes, x: Tensor, w: Tensor, b: Tensor | None = None) -> Tensor:
    run = getattr(F, f"conv_transpose{x.dim() - 2}d")
    return run(
        x, w, b, attrs.get("strides", 1), padded(x, attrs)[1], attrs.get("output_padding", 0), attrs.get("group", 1)
    )


def max_pool(attrs: Attributes, x: Tensor) -> Tensor:
    run = getattr(F, f"max_pool{x.dim() - 2}d")
    return run(
        x, attrs["kernel_shape"], attrs.get("strides", 1), padded(x, attrs)[1], ceil_mode=bool(attrs.get("ceil_mode"))
    )


def average_pool(attrs: Attributes, x: Tensor) -> Tensor:
    run = getattr(F, f"avg_pool{x.dim() - 2}d")
    flags = bool(attrs.get("ceil_mode")), bool(attrs.get("count_include_pad"))
    return run(x, attrs["kernel_shape"], attrs.get("strides", 1), padded(x, attrs)[1], *flags)


def gemm(attrs: Attributes, x: Tensor, w: Tensor, b: Tensor | None = None) -> Tensor:
    assert attrs.get("alpha", 1) == 1 and attrs.get("beta", 1) == 1
    return F.linear(x.T if attrs.get("transA") else x, w if attrs.get("transB") else w.T, b)


def gather(attrs: Attributes, x: Tensor, index: Tensor) -> Tensor:
    axis = attrs.get("axis", 0) % x.dim()
    picked = x.index_select(axis, (index % x.shape[axis]).reshape(-1))
    return picked.reshape(x.shape[:axis] + index.shape + x.shape[axis + 1 :])


def slice_(
    attrs: Attributes, x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    starts = ints(starts)
    ends = ints(ends)
    axes = range(len(starts)) if axes is None else ints(axes)
    steps = [1] * len(starts) if steps is None else ints(steps)
    for start, end, axis, step in zip(starts, ends, axes, steps):
        x = x.index_select(axis, torch.tensor(range(x.shape[axis])[start:end:step], dtype=torch.int64))
    return x


def unsqueeze(attrs: Attributes, x: Tensor, axes: Ints | None = None) -> Tensor:
    axes = axes_of(attrs, axes)
    rank = x.dim() + len(axes)
    for axis in sorted(i % rank for i in axes):
        x = x.unsqueeze(axis)
    return x


def squeeze(attrs: Attributes, x: Tensor, axes: Ints | None = None) -> Tensor:
    axes = axes_of(attrs, axes)
    return x.squeeze() if axes is None else x.squeeze(tuple(axes))


def split(attrs: Attributes, x: Tensor, sizes: Ints | None = None) -> tuple[Tensor, ...]:
    axis = attrs.get("axis", 0)
    sizes = attrs.get("split") if sizes is None else ints(sizes)
    return x.split(sizes, axis) if sizes else x.chunk(attrs["_outputs"], axis)


def pad(attrs: Attributes, x: Tensor, pads: Ints, value: Tensor | None = None) -> Tensor:
    pads = ints(pads)
    rank = x.dim()
    flat = [p for i in reversed(range(rank)) for p in (pads[i], pads[i + rank])]
    if attrs.get("mode", b"constant") == b"reflect":
        return F.pad(x, flat[: 2 * (rank - 2)], mode="reflect")
    return F.pad(x, flat, value=0.0 if value is None else float(value))


def resize(
    attrs: Attributes, x: Tensor, roi: Tensor | None = None, scales: Ints | None = None, sizes: Ints | None = None
) -> Tensor:
    size = ints(sizes)[2:] if sizes is not None else [int(n * s) for n, s in zip(x.shape[2:], ints(scales)[2:])]
    if attrs.get("mode", b"nearest") == b"nearest":
        return F.interpolate(x, size)
    corners = attrs.get("coordinate_transformation_mode") == b"align_corners"
    return F.interpolate(x, size, mode="bilinear", align_corners=corners)


def constant_of_shape(attrs: Attributes, shape: Ints) -> Tensor:
    value = to_torch(attrs["value"]) if "value" in attrs else torch.zeros(())
    return value.reshape(()).expand(ints(shape))


def reducer(function: Callable[..., Tensor]) -> Operator:
    """Makes a Reduce operator of a PyTorch reduction."""
    return lambda attrs, x, axes=None: function(x, axes_of(attrs, axes), keepdim=bool(attrs.get("keepdims", 1)))


def attention(attrs: Attributes, x: Tensor, weight: Tensor, bias: Tensor, mask: Tensor | None = None) -> Tensor:
    """Computes com.microsoft's Attention."""
    batch, length, _ = x.shape
    q, k, v = (
        t.reshape(batch, length, attrs["num_heads"], -1).transpose(1, 2) for t in (x @ weight + bias).chunk(3, -1)
    )
    scores = q @ k.transpose(2, 3) / math.sqrt(q.shape[-1])
    if mask is not None:
        kept = torch.arange(length) < mask[:, None] if mask.dim() == 1 else mask != 0
        scores = scores + ~kept[:, None, None, :] * attrs.get("mask_filter_value", -10000.0)
    return (scores.softmax(-1) @ v).transpose(1, 2).reshape(batch, length, -1)


def skip_layer_norm(
    attrs: Attributes, x: Tensor, skip: Tensor, gamma: Tensor, beta: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    total = x + skip if bias is None else x + skip + bias
    return F.layer_norm(total, gamma.shape, gamma, beta, attrs.get("epsilon", 1e-12))


def lstm_cell(x: Tensor, h: Tensor, c: Tensor, r: Tensor, r_bias: Tensor) -> tuple[Tensor, Tensor]:
    enter, leave, forget, new = (x + F.linear(h, r, r_bias)).chunk(4, -1)
    c = forget.sigmoid() * c + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * c.tanh(), c


def gru_cell(x: Tensor, h: Tensor, r: Tensor, r_bias: Tensor) -> tuple[Tensor]:
    x_keep, x_reset, x_new = x.chunk(3, -1)
    h_keep, h_reset, h_new = F.linear(h, r, r_bias).chunk(3, -1)
    keep = (x_keep + h_keep).sigmoid()
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return ((1 - keep) * new + keep * h,)


def recurrent(cell: Callable[..., tuple[Tensor, ...]]) -> Operator:
    """Makes an LSTM or GRU operator as PyTorch exports it: with biases and initial states, without sequence lengths."""

    def run(attrs: Attributes, x: Tensor, w: Tensor, r: Tensor, b: Tensor, lengths: None, *initial: Tensor) -> Any:
        assert lengths is None and not attrs.get("layout") and attrs.get("direction") != b"reverse"
        assert cell is lstm_cell or attrs.get("linear_before_reset")
        directions = []
        for d in range(len(w)):
            w_bias, r_bias = b[d].chunk(2)
            state = tuple(s[d] for s in initial)
            steps = {}
            for t in range(len(x))[:: -1 if d else 1]:
                state = cell(F.linear(x[t], w[d], w_bias), *state, r[d], r_bias)
                steps[t] = state[0]
            directions.append((torch.stack([steps[t] for t in range(len(x))]), *state))
        sequences, *finals = zip(*directions)
        return torch.stack(sequences, 1), *map(torch.stack, finals)

    return run


def plain(function: Callable[..., Tensor]) -> Operator:
    """Makes an operator of a function that needs no attributes."""
    return lambda a, *inputs: function(*inputs)


# Each ONNX operator as a function of its attributes, `a`, and its inputs.
OPS: dict[str, Any] = {
    name: plain(function)
    for name, function in {
        "Add": torch.add,
        "Sub": torch.sub,
        "Mul": torch.mul,
        "Pow": torch.pow,
        "Neg": torch.neg,
        "Abs": torch.abs,
        "Sqrt": torch.sqrt,
        "Exp": torch.exp,
        "Log": torch.log,
        "Erf": torch.erf,
        "Tanh": torch.tanh,
        "Sin": torch.sin,
        "Cos": torch.cos,
        "Reciprocal": torch.reciprocal,
        "Sigmoid": torch.sigmoid,
        "Relu": F.relu,
        "HardSwish": F.hardswish,
        "Softplus": F.softplus,
        "MatMul": torch.matmul,
        "Where": torch.where,
        "Equal": torch.eq,
        "Less": torch.lt,
        "Greater": torch.gt,
        "LessOrEqual": torch.le,
        "GreaterOrEqual": torch.ge,
        "Not": torch.logical_not,
        "And": torch.logical_and,
        "IsNaN": torch.isnan,
        "Max": torch.maximum,
        "Min": torch.minimum,
        "Mod": torch.remainder,
        "Div": lambda x, y: x / y if x.is_floating_point() else torch.div(x, y, rounding_mode="trunc"),
        "Identity": lambda x: x,
        "Dropout": lambda x, *_: x,
        "BiasGelu": lambda x, b: F.gelu(x + b),
        "PRelu": lambda x, slope: torch.where(x > 0, x, x * slope),
        "Clip": lambda x, low=None, high=None: within(
            x, -math.inf if low is None else float(low), math.inf if high is None else float(high)
        ),
        "Range": lambda start, end, step: torch.arange(start.item(), end.item(), step.item()),
        "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, ints(shape))),
        "Tile": lambda x, repeats: x.repeat(ints(repeats)),
        "GatherND": lambda x, index: x[tuple(index.unbind(-1))],
        "ScatterND": lambda x, index, updates: x.index_put(tuple(index.unbind(-1)), updates),
        "GlobalAveragePool": lambda x: x.mean(tuple(range(2, x.dim())), keepdim=True),
    }.items()
} | {
    "Conv": conv,
    "ConvTranspose": conv_transpose,
    "MaxPool": max_pool,
    "AveragePool": average_pool,
    "Gemm": gemm,
    "Gather": gather,
    "Slice": slice_,
    "Unsqueeze": unsqueeze,
    "Squeeze": squeeze,
    "Split": split,
    "Pad": pad,
    "Resize": resize,
    "Attention": attention,
    "SkipLayerNormalization": skip_layer_norm,
    "LSTM": recurrent(lstm_cell),
    "GRU": recurrent(gru_cell),
    "ReduceL2": reducer(lambda x, axes, keepdim: torch.linalg.vector_norm(x, dim=axes, keepdim=keepdim)),
    "ReduceMean": reducer(torch.mean),
    "ReduceSum": reducer(torch.sum),
    "ReduceMax": reducer(torch.amax),
    "ConstantOfShape": constant_of_shape,
    "Shape": lambda a, x: torch.tensor(x.shape[a.get("start", 0) : a.get("end")], dtype=torch.int64),
    "Cast": lambda a, x: x.to(CASTS.get(a["to"], torch.float32)),
    "Concat": lambda a, *xs: torch.cat(xs, a["axis"]),
    "Flatten": lambda a, x: x.reshape(math.prod(x.shape[: a.get("axis", 1)]), -1),
    "Reshape": lambda a, x, shape: x.reshape([n or x.shape[i] for i, n in enumerate(ints(shape))]),
    "Transpose": lambda a, x: x.permute(a.get("perm") or list(reversed(range(x.dim())))),
    "GatherElements": lambda a, x, index: x.gather(a.get("axis", 0), index),
    "Softmax": lambda a, x: x.softmax(a.get("axis", -1)),
    "LogSoftmax": lambda a, x: x.log_softmax(a.get("axis", -1)),
    "LeakyRelu": lambda a, x: F.leaky_relu(x, a.get("alpha", 0.01)),
    "HardSigmoid": lambda a, x: (x * a.get("alpha", 0.2) + a.get("beta", 0.5)).clamp(0, 1),
    "Gelu": lambda a, x: F.gelu(x, approximate=a.get("approximate", b"none").decode()),
    "Trilu": lambda a, x, k=0: (torch.triu if a.get("upper", 1) else torch.tril)(x, int(k)),
    "DepthToSpace": lambda a, x: F.pixel_shuffle(x, a["blocksize"]),
    "LayerNormalization": lambda a, x, w, b=None: F.layer_norm(x, w.shape, w, b, a.get("epsilon", 1e-5)),
    "InstanceNormalization": lambda a, x, w, b: F.instance_norm(x, weight=w, bias=b, eps=a.get("epsilon", 1e-5)),
    "BatchNormalization": lambda a, x, w, b, mean, var: F.batch_norm(x, mean, var, w, b, eps=a.get("epsilon", 1e-5)),
}


class Reference:
    """A model's forward pass. `parameters` maps initializer names to float leaves.

    `style` picks how a Q/DQ pair runs: "literal" (node by node, the oracle), "native" (torch.ao's
    kernels) or "fusable" (one function for torch.compile to fuse). `jitter` adds relative noise to
    computed values before each quantizer, to show how far results move when a rounding flips.
    """

    def __init__(self, model: onnx.ModelProto, style: str = "literal", jitter: float = 0.0) -> None:
        graph = model.graph
        self.fused = {"literal": None, "native": native_fake_quant, "fusable": fusable_fake_quant}[style]
        self.jitter = jitter
        self.outputs = [o.name for o in graph.output]
        self.constants = {t.name: to_torch(t) for t in graph.initializer}
        self.kinds: dict[str, Any] = {t.name: t.data_type for t in graph.initializer}
        self.steps: list[tuple[Operator, Attributes, list[str], list[str]]] = []
        self.parameters: dict[str, Tensor] = {}
        self.clipped: dict[str, tuple[str, list[float]]] = {}
        self.last_used: dict[int, list[str]] = {}
        self.last = last_quantizer(graph)
        for node in graph.node:
            self._add(node)
        fixed = {n.input[i] for n in graph.node for i in FIXED_INPUTS.get(n.op_type, ()) if i < len(n.input)}
        for node in reversed(graph.node):
            if node.op_type == "Identity" and node.output[0] in fixed:
                fixed.add(node.input[0])
        for tensor in graph.initializer:
            if tensor.data_type in FLOATS and tensor.name not in fixed and tensor.dims:
                self.parameters[tensor.name] = self.constants.pop(tensor.name).requires_grad_()

    def _add(self, node: onnx.NodeProto) -> None:
        """Turns a node into a step, or into a constant."""
        attrs: Attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute} | {
            "_outputs": len(node.output)
        }
        inputs = list(node.input)
        if node.op_type == "Constant":
            self.kinds[node.output[0]] = attrs["value"].data_type
            self.constants[node.output[0]] = to_torch(attrs["value"])
            return
        if node.op_type == "Clip" and inputs[0] in self.constants and self.kinds[inputs[0]] in RANGES:
            self.clipped[node.output[0]] = inputs[0], [float(self.constants[name]) for name in inputs[1:]]
            return
        if node.op_type == "Cast":
            self.kinds[node.output[0]] = attrs["to"]
        elif node.op_type == "Identity":
            self.kinds[node.output[0]] = self.kinds.get(inputs[0])
        if node.op_type not in QUANTIZERS:
            self.steps.append((OPS[node.op_type], attrs, inputs, list(node.output)))
            return
        inputs += [""] * (3 - len(inputs))
        inputs[0], attrs["_clip"] = self.clipped.get(inputs[0], (inputs[0], None))
        if node.op_type == "QuantizeLinear":
            attrs["_kind"] = self.kinds.get(inputs[2]) or attrs.get("output_dtype") or TensorProto.UINT8
            attrs["_last"] = node == self.last
            run: Operator = self._quantize
        elif inputs[0] in self.constants or inputs[0] in self.parameters:
            attrs["_kind"] = self.kinds[inputs[0]]
            self._recover_weight(inputs, attrs)
            run = self._weight
        else:
            run = self._dequantize
        self.steps.append((run, attrs, inputs, list(node.output)))

    def _recover_weight(self, inputs: list[str], attrs: Attributes) -> None:
        """Replaces the integers behind a lone DQ with a float parameter."""
        if inputs[0] in self.constants:
            stored = self.constants.pop(inputs[0]).float()
            weight = dequantize(stored, self.constants[inputs[1]], self.constants.get(inputs[2]), attrs)
            self.parameters[inputs[0]] = weight.requires_grad_()

    def _quantize(self, attrs: Attributes, x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
        if self.fused:
            return self.fused(x, scale, zero, attrs, attrs["_kind"])
        if self.jitter and not x.is_leaf:
            x = x * (1 + self.jitter * torch.randn_like(x))
        return quantize(x, scale, zero, attrs, attrs["_kind"])

    def _dequantize(self, attrs: Attributes, q: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
        return q if self.fused else dequantize(q, scale, zero, attrs)

    def _weight(self, attrs: Attributes, weight: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
        """Quantizes and dequantizes a recovered weight."""
        if self.fused and attrs["_kind"] == TensorProto.INT32:
            return weight  # torch.ao leaves biases in float
        q = self._quantize(attrs, weight, scale, zero)
        return self._dequantize(attrs, within(q, *attrs["_clip"]) if attrs["_clip"] else q, scale, zero)

    def _values(self, feeds: dict[str, Tensor]) -> dict[str, Any]:
        """Runs the steps, and returns the values that are still alive."""
        values = {"": None} | self.constants | self.parameters | feeds
        for index, (run, attrs, inputs, outputs) in enumerate(self.steps):
            result = run(attrs, *[values[name] for name in inputs])
            values.update(zip(outputs, result if isinstance(result, tuple) else (result,)))
            for name in self.last_used.get(index, ()):
                del values[name]
        return values

    def __call__(self, feeds: dict[str, Tensor]) -> Tensor:
        return self._values(feeds)[self.outputs[0]]

    def specialize(self, feeds: dict[str, Tensor]) -> None:
        """Folds shape arithmetic for these input shapes and frees dead values, as an nn.Module would."""
        values = self._values(feeds)
        live = set(feeds) | set(self.parameters)
        steps = []
        for step in self.steps:
            run, _, inputs, outputs = step
            if run is not OPS["Shape"] and live.intersection(inputs):
                live.update(outputs)
                steps.append(step)
        # A setting that stayed a tensor would end torch.compile's graph, and slow the peer down.
        shaping = {OPS[name] for name in "Reshape Unsqueeze Squeeze Expand Slice ReduceMean Clip Resize Split".split()}
        self.constants = {}
        for run, _, inputs, _ in steps:
            for position, name in enumerate(inputs):
                if name and name not in live:
                    if position and run in shaping:
                        inputs[position] = f"{name}:list"
                        self.constants[inputs[position]] = values[name].tolist()
                    else:
                        self.constants[name] = values[name]
        self.steps = steps
        last = {name: index for index, step in enumerate(steps) for name in step[2] if name not in self.outputs}
        for name, index in last.items():
            self.last_used.setdefault(index, []).append(name)

    def to(self, device: str) -> None:
        """Moves the constants and the parameters to a device."""
        self.constants = {k: v.to(device) if isinstance(v, torch.Tensor) else v for k, v in self.constants.items()}
        self.parameters = {k: v.detach().to(device).requires_grad_() for k, v in self.parameters.items()}


def loss_of(kind: str, output: Tensor, target: Tensor) -> Tensor:
    """Computes a loss, named as qat-gen's `--loss` names it."""
    if kind == "cross-entropy":
        return F.cross_entropy(output, target)
    return {"mse": F.mse_loss, "l1": F.l1_loss, "bce-with-logits": F.binary_cross_entropy_with_logits}[kind](
        output, target
    )


def load(path: str | Path, **options: Any) -> Reference:
    """Reads a model. The options are those of `Reference`."""
    return Reference(onnx.load(path), **options)
