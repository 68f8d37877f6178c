//! Finds the values of a teacher that are worth keeping for data that comes again.

use qat_graph::operators::{Role, role};
use qat_graph::{DType, Graph, Node, UseDef, ValueInfo};

use super::head::Head;
use crate::float_model::PREFIX;

/// Returns the input of the teacher's last product in a training or eval graph, if the only head
/// predicts the next token.
pub fn teacher_hidden_state(graph: &Graph, heads: &[Head]) -> Option<ValueInfo> {
    let [head] = heads else { return None };
    let logits = head
        .float_output
        .as_ref()
        .filter(|_| head.predicts_next_token)?;
    let use_def = UseDef::new(graph);
    // A bias or a cap may follow the product.
    let is_elementwise = |node: &Node| node.is("Identity") || role(node) == Role::Elementwise;
    let (product, _) = use_def.trace_back(logits, is_elementwise);
    let hidden = use_def
        .producer(product)
        .filter(|node| node.is("MatMul"))?
        .input(0)?;
    // The graph can only be cut at a node's one output.
    let is_only_output = use_def.producer(hidden)?.outputs.len() == 1;
    is_only_output.then(|| any_floats(hidden))
}

/// Returns the teacher's value for the only head of an eval graph, and then the values from which
/// that follows directly, as the loss may read one of those.
pub fn teacher_last_values(graph: &Graph, heads: &[Head]) -> Vec<ValueInfo> {
    let [
        Head {
            float_output: Some(output),
            ..
        },
    ] = heads
    else {
        return Vec::new();
    };
    let is_float = |info: &ValueInfo| info.name == *output && info.dtype == Some(DType::Float32);
    let use_def = UseDef::new(graph);
    let source = |name: &&str| {
        let is_last_step = |node: &&Node| node.is_any(&["Identity", "Sigmoid", "Softmax"]);
        use_def.producer(name).filter(is_last_step)?.input(0)
    };
    let first = graph
        .outputs
        .iter()
        .any(is_float)
        .then_some(output.as_str());
    std::iter::successors(first, source)
        .map(any_floats)
        .collect()
}

/// Whether a value of a training or eval graph is one of the teacher's.
pub fn is_teachers(name: &str) -> bool {
    name.starts_with(PREFIX)
}

fn any_floats(name: &str) -> ValueInfo {
    ValueInfo {
        shape: None,
        ..ValueInfo::new(name, DType::Float32, [])
    }
}
