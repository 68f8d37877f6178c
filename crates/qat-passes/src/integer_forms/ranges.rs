//! Finds the scales and zero points that a model derives from the range of a value as it runs.
//!
//! Opset 10 lacks DynamicQuantizeLinear, so onnxruntime's quantizer spells that out there.

use std::collections::HashMap;

use qat_graph::{DType, Graph, Node};

use super::constants::Constants;

/// The operators between the extremes of a value and its scale or zero point.
const ARITHMETIC: [&str; 5] = ["Sub", "Div", "Floor", "Round", "Cast"];

/// Returns the type of each single number that follows from the extremes of a value, in a sorted
/// graph and its subgraphs.
pub fn measured_numbers(graph: &Graph, constants: &Constants) -> HashMap<String, DType> {
    let mut found = HashMap::new();
    let graphs = graph.with_nested().into_iter();
    for node in graphs.flat_map(|graph| &graph.nodes) {
        let is_measured = |name: &String| found.contains_key(name);
        let is_single = |name: &String| {
            is_measured(name) || constants.get(name).is_some_and(|own| own.len() == 1)
        };
        let is_derived = node.is_any(&ARITHMETIC)
            && node.inputs.iter().any(is_measured)
            && node.inputs.iter().all(is_single);
        if node.is("DynamicQuantizeLinear") {
            let numbers = node.outputs.iter().skip(1).cloned();
            found.extend(numbers.zip([DType::Float32, DType::UInt8]));
        } else if is_derived || is_extreme(node) {
            let dtype = node.int("to").map_or(DType::Float32, DType::from_onnx);
            found.extend(node.output(0).map(|name| (name.to_owned(), dtype)));
        }
    }
    found
}

/// Whether the node gives the least or the greatest of all elements of a value.
fn is_extreme(node: &Node) -> bool {
    node.is_any(&["ReduceMin", "ReduceMax"])
        && node.input(1).is_none()
        && node.attribute("axes").is_none()
        && node.int("keepdims") == Some(0)
}
