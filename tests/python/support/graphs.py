"""Builds, reads and rewrites ONNX graphs."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from tests.python.support.arrays import Arrays

QUANTIZERS = {"QuantizeLinear", "DequantizeLinear"}

# The shapes of tensors by name. A string is a dynamic size.
Shapes = Mapping[str, Sequence[int | str]]


def float_model(
    name: str,
    nodes: Sequence[onnx.NodeProto],
    inputs: Shapes,
    outputs: Shapes,
    constants: Arrays,
    opset: int = 17,
    ir_version: int = 8,
) -> onnx.ModelProto:
    """Builds a model whose inputs and outputs are float32."""

    def declared(shapes: Shapes) -> list[onnx.ValueInfoProto]:
        return [helper.make_tensor_value_info(key, onnx.TensorProto.FLOAT, shape) for key, shape in shapes.items()]

    initializers = [numpy_helper.from_array(value, key) for key, value in constants.items()]
    graph = helper.make_graph(nodes, name, declared(inputs), declared(outputs), initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=ir_version)


def stored_tensors(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    """Returns the initializers and constants by name, also under the names that Identity and Cast give them."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            stored[node.output[0]] = node.attribute[0].t
        elif node.op_type in ("Identity", "Cast") and node.input[0] in stored:
            stored[node.output[0]] = stored[node.input[0]]
    return stored


def without_quantizers(model: onnx.ModelProto) -> onnx.ModelProto | None:
    """Turns a QDQ model into a float model, in place.

    Returns None if integers are reworked between a Q and a DQ, or a scale is computed.
    """
    graph = model.graph
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    source_of = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "QuantizeLinear"}
    nodes = []
    # From the result of each pair of Q and DQ to its source.
    bypassed = {}
    for node in graph.node:
        if node.op_type == "DequantizeLinear" and node.input[0] in source_of:
            bypassed[node.output[0]] = source_of[node.input[0]]
        elif node.op_type == "DequantizeLinear":
            if node.domain or not all(name in stored for name in node.input):
                return None
            values: Any = ReferenceEvaluator(node).run(None, {name: stored[name] for name in node.input})
            graph.initializer.append(numpy_helper.from_array(values[0], node.output[0]))
        elif node.op_type != "QuantizeLinear":
            nodes.append(node)

    # An output keeps its name, so there the source is renamed instead.
    outputs = {info.name for info in graph.output}
    new_names = {result: source for result, source in bypassed.items() if result not in outputs}
    new_names |= {source: result for result, source in bypassed.items() if result in outputs}

    def renamed(name: str) -> str:
        return new_names.get(name, name)

    for node in nodes:
        # Twice, as the source that stands in for a result may itself have taken an output's name.
        node.input[:] = [renamed(renamed(name)) for name in node.input]
        node.output[:] = [renamed(name) for name in node.output]
    read = {name for node in nodes for name in node.input}
    constants = [tensor for tensor in graph.initializer if tensor.name in read]
    inputs = [info for info in graph.input if info.name not in stored]
    model.graph.CopyFrom(helper.make_graph(nodes, graph.name, inputs, graph.output, constants))
    return model
