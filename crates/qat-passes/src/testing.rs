//! Small graphs for the passes' tests.

use qat_graph::{DType, Extent, Graph, Node, Tensor, ValueInfo};

/// Builds a graph from the input `x`, of shape `[batch, ..sample]`, to the first output of the last
/// node.
pub fn graph(sample: &[usize], constants: &[(&str, Tensor)], nodes: impl Into<Vec<Node>>) -> Graph {
    let nodes = nodes.into();
    let shape = [Extent::Named("batch".into())]
        .into_iter()
        .chain(sample.iter().map(|&size| Extent::Fixed(size)));
    Graph {
        inputs: vec![ValueInfo::new("x", DType::Float32, shape)],
        outputs: vec![ValueInfo::new(
            &nodes[nodes.len() - 1].outputs[0],
            DType::Float32,
            [],
        )],
        initializers: constants
            .iter()
            .map(|(name, tensor)| (name.to_string(), tensor.clone().into()))
            .collect(),
        nodes,
        ..Graph::default()
    }
}

/// Builds a node from its text, such as `y = Gemm x w b`. An input that is left out is `_`.
pub fn node(text: &str) -> Node {
    let words: Vec<&str> = text
        .split_whitespace()
        .map(|word| if word == "_" { "" } else { word })
        .collect();
    Node::new(words[2], &words[3..], &words[..1])
}

/// Makes a tensor of distinct values that are not round.
pub fn weights(shape: &[usize]) -> Tensor {
    Tensor::from_f32(
        shape,
        (0..shape.iter().product())
            .map(|at: usize| (at as f32 * 1.7 + 0.3).sin())
            .collect(),
    )
}

/// Makes a tensor of an integer type.
pub fn integers(dtype: DType, shape: &[usize], values: &[i64]) -> Tensor {
    Tensor::from_integers(dtype, shape, values.to_vec())
}

/// Lists the operators of a graph, without its constants.
pub fn operators(graph: &Graph) -> Vec<&str> {
    graph
        .nodes
        .iter()
        .filter(|node| !node.is("Constant"))
        .map(|node| node.op_type.as_str())
        .collect()
}

/// Returns the node whose first output has this name.
pub fn producer<'a>(graph: &'a Graph, name: &str) -> &'a Node {
    graph
        .nodes
        .iter()
        .find(|node| node.outputs[0] == name)
        .unwrap_or_else(|| panic!("nothing makes {name}"))
}

/// Builds one quantized Gemm as onnxruntime's quantizer writes it: int8 weights per channel, and an
/// int32 bias.
pub fn quantized_layer() -> Graph {
    let constants = [
        ("x_scale", Tensor::scalar(0.5)),
        ("x_zero", integers(DType::UInt8, &[], &[128])),
        ("w", integers(DType::Int8, &[2, 2], &[127, -3, 40, -127])),
        ("w_scale", Tensor::from_f32(&[2], vec![0.25, 0.125])),
        ("b", integers(DType::Int32, &[2], &[8, -16])),
        ("b_scale", Tensor::from_f32(&[2], vec![0.125, 0.0625])),
    ];
    let nodes = [
        node("xq = QuantizeLinear x x_scale x_zero"),
        node("xd = DequantizeLinear xq x_scale x_zero"),
        node("wd = DequantizeLinear w w_scale").with("axis", 0),
        node("bd = DequantizeLinear b b_scale").with("axis", 0),
        node("y = Gemm xd wd bd").with("transB", 1),
    ];
    graph(&[2], &constants, nodes)
}

/// Wraps a graph as a model of this opset.
pub fn model(graph: Graph, opset: i64) -> qat_graph::Model {
    qat_graph::Model {
        ir_version: 10,
        opsets: vec![(String::new(), opset)],
        graph,
        ..Default::default()
    }
}
