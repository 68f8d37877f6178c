"""Small models for test_engine.py. Each holds a pattern that onnxruntime rewrites once the model is quantized."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from tests.python.support.peer import session

SAMPLES = 48


@dataclass
class Example:
    """A float model from `x` to `y`, and samples of its input."""

    name: str
    model: onnx.ModelProto
    x: NDArray[Any]
    # Whether it is about layers, and not about what lies between them.
    tries_every_weight: bool = False


class Net:
    """A graph under construction, from `x` to `y`, with seeded weights."""

    def __init__(self, dtype: Any = np.float32, opset: int = 17) -> None:
        self.dtype = dtype
        self.opset = opset
        self.random = np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def constant(self, value: Any, dtype: Any = None) -> str:
        """Adds an initializer, and returns its name."""
        name = f"c{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype or self.dtype), name))
        return name

    def weight(self, *shape: int, fan_in: int) -> str:
        """Adds a random weight. It is uniform, because many neighbours near the peak are what saturates."""
        return self.constant(self.random.uniform(-1, 1, shape) * (3 / fan_in) ** 0.5)

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        """Adds a node, and returns the name of its output."""
        output = f"{kind.lower()}{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [output], **attributes))
        return output

    def conv(self, x: str, inputs: int, outputs: int, size: int = 1, bias: bool = True, **attributes: Any) -> str:
        weight = self.weight(outputs, inputs, size, size, fan_in=inputs * size * size)
        # The bias is drawn even if it is left out, so that later weights do not depend on that.
        operands = [x, weight, self.weight(outputs, fan_in=9)]
        return self.op("Conv", *(operands if bias else operands[:2]), **attributes)

    def matmul(self, x: str, inputs: int, outputs: int) -> str:
        return self.op("MatMul", x, self.weight(inputs, outputs, fan_in=inputs))

    def dense(self, x: str, inputs: int, outputs: int) -> str:
        """Adds a MatMul, and an Add for its bias."""
        return self.op("Add", self.matmul(x, inputs, outputs), self.weight(outputs, fan_in=9))

    def gemm(self, x: str, inputs: int, outputs: int, **attributes: Any) -> str:
        weight = self.weight(outputs, inputs, fan_in=inputs)
        return self.op("Gemm", x, weight, self.weight(outputs, fan_in=9), transB=1, **attributes)

    def example(self, name: str, sample: Sequence[int], rank: int, batch: int | str = "n") -> Example:
        """Finishes the model. The last node makes the output, which has this rank."""
        self.nodes[-1].output[0] = "y"
        element = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        inputs = [helper.make_tensor_value_info("x", element, [batch, *sample])]
        outputs = [helper.make_tensor_value_info("y", element, [None] * rank)]
        graph = helper.make_graph(self.nodes, name, inputs, outputs, self.constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)
        return Example(name, model, self.random.uniform(-1, 2, (SAMPLES, *sample)).astype(self.dtype))


def between_convolutions(name: str, middle: Callable[[Net, str], str], **settings: Any) -> Example:
    """Builds a model with the nodes of `middle` between two convolutions."""
    net = Net(**settings)
    net.conv(middle(net, net.conv("x", 8, 8)), 8, 4)
    return net.example(name, [8, 7, 7], 4)


def convolutions(**settings: Any) -> Example:
    """Builds a chain of plain, unbiased, depthwise and transposed convolutions."""
    net = Net(**settings)
    first = net.conv(net.conv("x", 8, 8, 3, pads=[1] * 4), 8, 8, bias=False)
    depthwise = net.conv(net.op("Relu", first), 1, 8, 3, group=8, pads=[1] * 4)
    weight = net.weight(8, 8, 2, 2, fan_in=8)
    upsampled = net.op("ConvTranspose", depthwise, weight, net.weight(8, fan_in=9), strides=[2, 2])
    net.conv(upsampled, 8, 4)
    return net.example("convolutions", [8, 5, 5], 4)


def gemms(**settings: Any) -> Example:
    """Builds a chain of Gemms with several forms of weight, bias and factors."""
    net = Net(**settings)
    hidden = net.gemm(net.op("Relu", net.gemm("x", 64, 32)), 32, 32)
    hidden = net.op("Gemm", hidden, net.weight(32, 32, fan_in=32), net.weight(1, 32, fan_in=9))
    net.gemm(net.gemm(hidden, 32, 32, alpha=0.5, beta=2.0), 32, 8)
    return net.example("gemms", [64], 2)


def dense_layers(**settings: Any) -> Example:
    """Builds a chain of MatMuls, with and without a bias."""
    net = Net(**settings)
    hidden = net.dense(net.op("Relu", net.dense("x", 64, 32)), 32, 32)
    net.dense(net.matmul(hidden, 32, 32), 32, 8)
    return net.example("dense_layers", [64], 2)


def static_sequence(**settings: Any) -> Example:
    """Builds dense layers of rank 3 with every size known, of which onnxruntime also makes Gemms."""
    net = Net(**settings)
    hidden = net.op("Transpose", net.dense("x", 32, 32), perm=[0, 2, 1])
    net.dense(net.op("Relu", net.dense(hidden, 4, 32)), 32, 8)
    return net.example("static_sequence", [4, 32], 3, batch=SAMPLES)


def attention(**settings: Any) -> Example:
    """Builds an attention layer whose values have two readers, so that onnxruntime leaves them signed."""
    net = Net(**settings)
    values = net.dense("x", 32, 32)
    keys = net.op("Transpose", net.dense("x", 32, 32), perm=[0, 2, 1])
    scores = net.op("Mul", net.op("MatMul", net.dense("x", 32, 32), keys), net.constant(0.1))
    mixed = net.op("MatMul", net.op("Softmax", scores, axis=-1), values)
    gated = net.op("MatMul", net.op("Sigmoid", scores), values)
    net.dense(net.op("Add", mixed, gated), 32, 8)
    return net.example("attention", [8, 32], 3)


def outliers(**settings: Any) -> Example:
    """Builds dense layers whose input has a few channels far larger than the rest."""
    net = Net(**settings)
    spikes = net.constant(np.where(np.arange(64) % 16 == 0, 30.0, 0.0))
    net.dense(net.op("Relu", net.gemm(net.op("Add", "x", spikes), 64, 64)), 64, 8)
    return net.example("outliers", [64], 2)


LAYERS = (convolutions, gemms, dense_layers, static_sequence, attention, outliers)


def pools() -> Iterator[Example]:
    """Yields each kind of pooling with each form of window."""
    square = {"kernel_shape": [2, 2], "strides": [2, 2]}
    wide = {"kernel_shape": [3, 3], "strides": [2, 2]}
    variants: dict[str, dict[str, Any]] = {
        "plain": square,
        "ceil": square | {"ceil_mode": 1},
        "padded": wide | {"pads": [1, 0, 1, 2]},
        "padded_ceil": wide | {"pads": [1, 1, 0, 0], "ceil_mode": 1},
        "dropped_window": square | {"pads": [1, 1, 1, 1], "ceil_mode": 1},
        "same_upper": square | {"auto_pad": "SAME_UPPER"},
        "same_lower": square | {"auto_pad": "SAME_LOWER"},
        "valid": wide | {"auto_pad": "VALID"},
        "whole": {"kernel_shape": [7, 7]},
        "dilated": square | {"dilations": [2, 2]},
        "unit_dilations": square | {"dilations": [1, 1]},
    }
    kinds: dict[str, tuple[str, dict[str, Any]]] = {
        "max": ("MaxPool", {}),
        "average": ("AveragePool", {}),
        "average_with_pads": ("AveragePool", {"count_include_pad": 1}),
    }
    for variant, attributes in variants.items():
        for name, (kind, own) in kinds.items():
            yield between_convolutions(f"{name}_{variant}", unary(kind, **attributes, **own), opset=19)


def unary(kind: str, **attributes: Any) -> Callable[[Net, str], str]:
    """Returns a function that adds this operator to a net."""
    return lambda net, x: net.op(kind, x, **attributes)


def batch_norm(net: Net, x: str) -> str:
    return net.op("BatchNormalization", x, *(net.constant(net.random.uniform(0.5, 2, 8)) for _ in range(4)))


# What may lie between two layers, by name.
CONNECTIONS: dict[str, Callable[[Net, str], str]] = {
    **{kind: unary(kind) for kind in ("Relu", "LeakyRelu", "Sigmoid", "Tanh", "HardSwish", "Identity", "Dropout")},
    **{kind: unary(kind) for kind in ("GlobalAveragePool", "GlobalMaxPool", "Softmax")},
    "Softmax_of_channels": unary("Softmax", axis=1),
    "Transpose": unary("Transpose", perm=[0, 1, 3, 2]),
    "Relu6": lambda net, x: net.op("Clip", x, net.constant(0), net.constant(6)),
    "Clip": lambda net, x: net.op("Clip", x, net.constant(0.5), net.constant(1.5)),
    "Add": lambda net, x: net.op("Add", x, net.conv(x, 8, 8)),
    "Add_of_constant": lambda net, x: net.op("Add", x, net.weight(8, 1, 1, fan_in=3)),
    "Mul": lambda net, x: net.op("Mul", x, net.op("Sigmoid", net.conv(x, 8, 8))),
    "Concat": lambda net, x: net.op("Concat", x, net.conv(x, 8, 8), axis=2),
    "Where": lambda net, x: net.op("Where", net.op("Less", "x", net.constant(0)), x, net.conv(x, 8, 8)),
    "Pad": lambda net, x: net.op("Pad", x, net.constant([0, 0, 1, 1] * 2, np.int64)),
    "Resize": lambda net, x: net.op("Resize", x, "", net.constant([1, 1, 2, 2], np.float32)),
    "Resize_linear": lambda net, x: net.op("Resize", x, "", net.constant([1, 1, 2, 2], np.float32), mode="linear"),
    "Slice": lambda net, x: net.op("Slice", x, *(net.constant([value], np.int64) for value in (1, 5, 2))),
    "Reshape": lambda net, x: net.op("Reshape", x, net.constant([0, 8, 49, 1], np.int64)),
    "Gather": lambda net, x: net.op("Gather", x, net.constant([4, 0, 2], np.int64), axis=2),
    "BatchNormalization": batch_norm,
}


def old_operators(dtype: Any, opset: int) -> Example:
    """Builds a model of the operators whose attributes became inputs, or whose meaning changed, in a later opset."""
    net = Net(dtype, opset)
    x = net.conv("x", 8, 8)
    if opset == 10:
        x = net.op("Pad", net.op("Clip", x, min=-1.0, max=2.0), pads=[0, 0, 1, 0, 0, 0, 0, 1], value=0.5)
        x = net.op("Dropout", net.op("Resize", x, net.constant([1, 1, 2, 1], np.float32)), ratio=0.25)
    x = net.op("Sub", x, net.op("ReduceMean", x, axes=[1]))
    x = net.op("Add", x, net.op("Unsqueeze", net.op("ReduceSum", net.op("Softmax", x), axes=[1], keepdims=0), axes=[1]))
    net.conv(x, 8, 4)
    return net.example(f"opset_{opset}", [8, 5, 5], 4)


def moved_output(dtype: Any) -> Example:
    """Builds a model that ends in a Transpose, after which onnxruntime repeats the last quantizer."""
    net = Net(dtype, opset=21)
    net.op("Transpose", net.conv("x", 8, 4), perm=[0, 2, 3, 1])
    return net.example("moved_output", [8, 5, 5], 4)


def examples(dtype: Any) -> Iterator[Example]:
    """Yields every model, in this float type."""
    yield from (replace(build(dtype=dtype), tries_every_weight=True) for build in LAYERS)
    yield from (between_convolutions(name, middle, dtype=dtype) for name, middle in CONNECTIONS.items())
    yield from (old_operators(dtype, opset) for opset in (10, 12))
    yield replace(dense_layers(dtype=dtype, opset=10), name="dense_layers_of_opset_10", tries_every_weight=True)
    yield moved_output(dtype)
    if dtype == np.float32:
        yield from pools()


def activations_of(example: Example) -> dict[str, NDArray[Any]]:
    """Returns the input and each node's result on the samples, booleans aside."""
    model = onnx.ModelProto()
    model.CopyFrom(example.model)
    names = [node.output[0] for node in model.graph.node]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names[:-1])
    values = session(model, optimized=True).run(names, {"x": example.x})
    return {name: value for name, value in zip(["x", *names], [example.x, *values]) if value.dtype != np.bool_}


def quantized_elsewhere(example: Example, activations: str, weights: str) -> onnx.ModelProto:
    """Quantizes as a framework's exporter might: every activation, weights over their whole range, and float biases."""
    net = Net(example.x.dtype, opset=21)
    source = example.model.graph
    net.constants = list(source.initializer)
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in source.initializer}
    ranges = activations_of(example)

    def quantized(name: str, kind: str, low: float, high: float) -> str:
        bits = int(kind.split("int")[1])
        lowest = 0 if kind.startswith("u") else -(2 ** (bits - 1))
        is_activation = name in ranges
        if is_activation:
            step = (high - low) / (2**bits - 1)
            level = lowest + round(-low / step)
        else:
            step = high / (2 ** (bits - 1) - 1)
            level = 0
        zero_point = net.constant(level, helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(kind.upper())))
        scale = net.constant(step)
        return net.op("DequantizeLinear", net.op("QuantizeLinear", name, scale, zero_point), scale, zero_point)

    def activation(name: str, kind: str = "") -> str:
        low = min(float(ranges[name].min()), 0)
        high = max(float(ranges[name].max()), 0)
        return quantized(name, activations, *((0, 1) if kind == "Softmax" else (low, high)))

    renamed = {"x": activation("x")}
    for node in source.node:
        inputs = [renamed.get(name, name) for name in node.input]
        if node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul") and inputs[1] in stored:
            inputs[1] = quantized(inputs[1], weights, 0, float(np.abs(stored[inputs[1]]).max()))
        net.nodes.append(helper.make_node(node.op_type, inputs, node.output))
        net.nodes[-1].attribute.extend(node.attribute)
        is_biased = node.op_type == "MatMul" and node.input[1] in stored
        if node.output[0] in ranges and node.output[0] != "y" and not is_biased:
            renamed[node.output[0]] = activation(node.output[0], node.op_type)
    graph = helper.make_graph(net.nodes, source.name, source.input, source.output, net.constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", net.opset)], ir_version=10)
