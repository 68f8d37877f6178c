//! Finds the value from which a language model's teacher makes its logits.

use qat_graph::operators::{Role, role};
use qat_graph::{DType, Graph, Node, UseDef, ValueInfo};

use super::head::Head;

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
    is_only_output.then(|| ValueInfo {
        shape: None,
        ..ValueInfo::new(hidden, DType::Float32, [])
    })
}
