//! A model that stands in for a file with operators that we lack, so that a loss can be put on it.
//!
//! It has the file's inputs and float outputs. Each output comes from a placeholder of the declared
//! shape, which is never computed: the engine gives the file's output in its place.

use qat_graph::{Builder, DType, Graph, Model, Node, OPSET, UseDef, ValueInfo};

/// Keeps the logarithm of a probability finite, as an engine may round one to 0.
const MIN_PROBABILITY: f32 = 1e-30;

/// Returns the name of the value that stands for an output of the file.
pub(super) fn placeholder_name(output: &str) -> String {
    format!("{output}/from the engine")
}

/// Returns the stand-in for a model, unless that declares no float output with its shape.
pub fn stand_in(model: &Model) -> Option<Model> {
    let source = &model.graph;
    let mut graph = Graph {
        inputs: source.inputs.clone(),
        outputs: source.outputs.clone(),
        ..Graph::default()
    };
    graph
        .inputs
        .retain(|info| source.constant(&info.name).is_none());
    graph
        .outputs
        .retain(|info| info.shape.is_some() && info.dtype.is_some_and(DType::is_float));
    graph.outputs.first()?;
    let input = &graph.inputs.first()?.name;

    let use_def = UseDef::new(source);
    let b = Builder::beside(source);
    for output in &graph.outputs {
        let placeholder = placeholder_name(&output.name);
        b.define(&placeholder, &shaped_like(&b, output, input));
        let is_conversion = |node: &Node| {
            node.op_type.ends_with("uantizeLinear") || node.is_any(&["Cast", "Identity"])
        };
        let last = use_def.producer(use_def.trace_back(&output.name, is_conversion).0);
        let value = with_own_logits(&b, &placeholder, last);
        b.define(&output.name, &b.cast(&value, output.dtype?));
    }
    graph.nodes = b.take_nodes();
    Some(Model {
        opsets: vec![(String::new(), OPSET)],
        functions: Vec::new(),
        graph,
        ..model.clone()
    })
}

/// Writes a float32 value that depends on the input, and has the output's declared shape.
fn shaped_like(b: &Builder, output: &ValueInfo, input: &str) -> String {
    let number = b.sum_all(&b.cast(input, DType::Float32));
    let extents = output.shape.iter().flatten().enumerate();
    let sizes: Vec<String> = extents
        .map(|(axis, extent)| match extent.size() {
            Some(size) if axis > 0 => b.indices([size]),
            _ => b.dim(input, 0),
        })
        .collect();
    if sizes.is_empty() {
        return number;
    }
    b.op("Expand", &[&number, &b.concat_all(&sizes, 0)])
}

/// If the file's `last` node gives probabilities, writes their logits and that operator again, so
/// that a loss finds what it would in the file.
fn with_own_logits(b: &Builder, value: &str, last: Option<&Node>) -> String {
    let log = |x: &str| b.op("Log", &[&b.op("Max", &[x, &b.float(MIN_PROBABILITY)])]);
    match last {
        Some(node) if node.op_type.ends_with("Softmax") && !node.is("LogSoftmax") => {
            let axis = node.int("axis").unwrap_or(-1);
            b.op_with("Softmax", &[&log(value)], &[("axis", axis.into())])
        }
        Some(node) if ["Sigmoid", "QLinearSigmoid"].contains(&node.op_type.as_str()) => {
            let complement = b.sub(&b.float(1.0), value);
            b.op("Sigmoid", &[&b.sub(&log(value), &log(&complement))])
        }
        _ => value.into(),
    }
}
