"""Small float networks, and what onnxruntime's tools make of them in QOperator form and by dynamic quantization."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

from tests.python.support.arrays import Arrays
from tests.python.support.peer import quantize_static

SAMPLES = 64
CLASSES = 4
WIDTH = 16
TOKENS = 6
WORDS = 40


class Network:
    """A graph under construction, from `x` to the scores `y`, with seeded weights."""

    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def constant(self, value: Any, dtype: Any = np.float32) -> str:
        name = f"constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def weight(self, *shape: int, std: float = 0.25) -> str:
        return self.constant(self.rng.normal(size=shape) * std)

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        domain, _, op_type = kind.rpartition(".")
        name = f"{op_type}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], name=name, domain=domain, **attributes))
        return name

    def conv(self, x: str, inputs: int, outputs: int, group: int = 1) -> str:
        weight = self.weight(outputs, inputs // group, 3, 3, std=(9 * inputs / group) ** -0.5)
        return self.op("Conv", x, weight, self.weight(outputs), kernel_shape=[3, 3], pads=[1] * 4, group=group)

    def dense(self, x: str, inputs: int, outputs: int) -> str:
        return self.op("Add", self.op("MatMul", x, self.weight(inputs, outputs)), self.weight(outputs))

    def reshape(self, x: str, *shape: int) -> str:
        return self.op("Reshape", x, self.constant(shape, np.int64))

    def finish(self, x: Any, opset: int = 17) -> tuple[onnx.ModelProto, Arrays]:
        """Returns the model whose last node gives the scores, and the data."""
        self.nodes[-1].output[0] = "y"
        given = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), ["batch", *x.shape[1:]])
        scores = helper.make_tensor_value_info("y", TensorProto.FLOAT, ["batch", CLASSES])
        graph = helper.make_graph(self.nodes, "network", [given], [scores], self.constants)
        opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=8), {"x": x}

    def samples(self, *shape: int) -> Any:
        """Returns normal values, with a mean for each sample and channel that survives pooling."""
        means = self.rng.normal(size=(SAMPLES, shape[0]) + (1,) * (len(shape) - 1))
        return np.float32(self.rng.normal(size=(SAMPLES, *shape)) + means)


Built = tuple[onnx.ModelProto, Arrays]


def residual_cnn() -> Built:
    """Has a residual sum, a gate, three kinds of pooling, a Concat, a Gemm and a Softmax."""
    net = Network()
    x = net.op("MaxPool", net.op("Relu", net.conv("x", 3, 8)), kernel_shape=[2, 2], strides=[2, 2])
    x = net.op("Add", x, net.op("LeakyRelu", net.conv(x, 8, 8, group=8), alpha=0.1))
    gated = net.op("Mul", x, net.op("Sigmoid", net.conv(x, 8, 8)))
    x = net.op("Concat", x, gated, axis=1)
    x = net.op("AveragePool", x, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1, count_include_pad=1)
    x = net.op("Flatten", net.op("GlobalAveragePool", x))
    x = net.op("Gemm", x, net.weight(CLASSES, 16), net.weight(CLASSES), transB=1, alpha=0.5)
    net.op("Softmax", x, axis=1)
    return net.finish(net.samples(3, 8, 8), opset=12)


def moving_cnn() -> Built:
    """Pads, resizes, transposes and reshapes between its layers. Two of those share their weight and bias."""
    net = Network()
    x = net.op("Pad", net.conv("x", 3, 4), net.constant([0, 0, 1, 1] * 2, np.int64))
    shared = [net.weight(4, 4, 3, 3, std=0.2), net.weight(4)]
    for mode in ("nearest", "linear"):
        x = net.op("Resize", net.op("Conv", x, *shared), "", net.constant([1, 1, 2, 2]), mode=mode)
    x = net.reshape(net.op("Transpose", x, perm=[0, 2, 3, 1]), -1, 576)
    net.op("MatMul", x, net.weight(576, CLASSES, std=0.05))
    return net.finish(net.samples(3, 4, 4))


def old_perceptron() -> Built:
    """Has opset 10, which lacks DynamicQuantizeLinear."""
    net = Network()
    net.dense(net.op("Tanh", net.dense("x", 8, WIDTH)), WIDTH, CLASSES)
    return net.finish(net.samples(8), opset=10)


def classify_first_token(net: Network, x: str) -> Built:
    net.dense(net.op("Gather", x, net.constant(0, np.int64), axis=1), WIDTH, CLASSES)
    return net.finish(net.rng.integers(0, WORDS, (SAMPLES, TOKENS), np.int32))


def transformer() -> Built:
    """Has a table, and one block in which three layers read one value."""
    net = Network()
    x = net.op("Add", net.op("Gather", net.weight(WORDS, WIDTH, std=1), "x"), net.weight(TOKENS, WIDTH))
    query, key, value = (net.dense(x, WIDTH, WIDTH) for _ in range(3))
    scores = net.op("MatMul", query, net.op("Transpose", key, perm=[0, 2, 1]))
    mixed = net.op("MatMul", net.op("Softmax", net.op("Mul", scores, net.constant(0.25))), value)
    x = net.op("LayerNormalization", net.op("Add", x, mixed), net.constant(np.ones(WIDTH)))
    return classify_first_token(net, x)


def fused_transformer() -> Built:
    """Has the layers that onnxruntime's optimizer for transformers writes."""
    net = Network()
    tables = [net.weight(rows, WIDTH, std=1) for rows in (WORDS, TOKENS, 2)]
    segments = net.op("Mod", "x", net.constant(2, np.int32))
    gain = net.constant(1 + 0.1 * net.rng.normal(size=WIDTH))
    x = net.op("com.microsoft.EmbedLayerNormalization", "x", segments, *tables, gain, net.weight(WIDTH))
    net.nodes[-1].output.append("mask_index")
    x = net.op("com.microsoft.Attention", x, net.weight(WIDTH, 3 * WIDTH), net.weight(3 * WIDTH), num_heads=2)
    return classify_first_token(net, x)


def lstm() -> Built:
    """Reads a sequence in both directions."""
    net = Network()
    weights = [net.weight(2, 4 * WIDTH, depth) for depth in (5, WIDTH)]
    steps = net.op("Transpose", "x", perm=[1, 0, 2])
    x = net.op("LSTM", steps, *weights, net.weight(2, 8 * WIDTH), hidden_size=WIDTH, direction="bidirectional")
    net.dense(net.op("ReduceMean", x, axes=[0, 1], keepdims=0), WIDTH, CLASSES)
    return net.finish(net.samples(TOKENS, 5))


Quantizer = Callable[[onnx.ModelProto, Arrays], onnx.ModelProto]


def qoperator(activations: QuantType = QuantType.QUInt8, **options: Any) -> Quantizer:
    """Returns a function that quantizes in QOperator form."""
    options |= {"quant_format": QuantFormat.QOperator, "activation_type": activations, "reduce_range": True}
    return lambda model, feeds: quantize_static(model, feeds, **options)


def dynamic(weights: QuantType = QuantType.QInt8, **extra: Any) -> Quantizer:
    """Returns a function that quantizes dynamically. The keywords are `per_channel`, and extra options."""
    options = {"weight_type": weights, "reduce_range": True, "per_channel": extra.pop("per_channel", False)}

    def quantize(model: onnx.ModelProto, _: Arrays) -> onnx.ModelProto:
        with tempfile.TemporaryDirectory() as folder:
            source, result = Path(folder, "float.onnx"), Path(folder, "dynamic.onnx")
            onnx.save(model, source)
            extra["DefaultTensorType"] = TensorProto.FLOAT
            quantization.quantize_dynamic(source, result, extra_options=extra, **options)
            return onnx.load(result)

    return quantize


def optimized(quantize: Quantizer, level: Any = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED) -> Quantizer:
    """Returns a function that also lets onnxruntime's optimizer fuse the quantized model."""

    def fuse(model: onnx.ModelProto, feeds: Arrays) -> onnx.ModelProto:
        with tempfile.TemporaryDirectory() as folder:
            options = ort.SessionOptions()
            options.graph_optimization_level = level
            options.optimized_model_filepath = f"{folder}/optimized.onnx"
            ort.InferenceSession(quantize(model, feeds).SerializeToString(), options)
            return onnx.load(options.optimized_model_filepath)

    return fuse
