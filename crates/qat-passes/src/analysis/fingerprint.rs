//! A number that tells one graph from another in the log.

use std::hash::{DefaultHasher, Hash, Hasher};

use qat_graph::{AttributeValue, Model};

/// Hashes a model's graph, functions and opsets, with the values of the graph's constants.
///
/// It reads every weight. The number means nothing to another build of the program.
pub fn fingerprint(model: &Model) -> u64 {
    let mut hasher = DefaultHasher::new();
    format!("{:?}{:?}{:?}", model.opsets, model.functions, model.graph).hash(&mut hasher);
    // The text above leaves out the tensors' elements.
    for graph in model.graph.with_nested() {
        for stored in graph.initializers.values() {
            stored.tensor.bytes().hash(&mut hasher);
        }
        for attribute in graph.nodes.iter().flat_map(|node| &node.attributes) {
            if let AttributeValue::Tensor(stored) = &attribute.value {
                stored.tensor.bytes().hash(&mut hasher);
            }
        }
    }
    hasher.finish()
}
