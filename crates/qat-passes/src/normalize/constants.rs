//! Gives constants one form: initializers that are not inputs.

use std::collections::HashSet;

use qat_graph::Graph;

use crate::rewrite::with_nodes;

/// Turns `Constant` nodes into initializers. Returns the new graph, and the names of those.
pub fn hoist(source: &Graph) -> (Graph, HashSet<String>) {
    let mut graph = with_nodes(source, Vec::new());
    graph
        .inputs
        .retain(|info| source.constant(&info.name).is_none());
    // This drops how and where the source's file held each tensor.
    for stored in graph.initializers.values_mut() {
        *stored = stored.tensor.clone().into();
    }
    let mut hoisted = HashSet::new();
    for node in &source.nodes {
        if let (Some(tensor), Some(name)) = (node.constant_value(), node.output(0)) {
            graph.set_constant(name, tensor);
            hoisted.insert(name.to_owned());
        } else {
            graph.nodes.push(node.clone());
        }
    }
    (graph, hoisted)
}

#[cfg(test)]
mod tests {
    use qat_graph::{DType, Tensor, ValueInfo};

    use super::*;
    use crate::testing::{graph, node, weights};

    #[test]
    fn constant_nodes_and_initializers_listed_as_inputs_become_plain_initializers() {
        let nodes = [
            node("c = Constant").with("value_float", 2.0),
            node("y = Sum x c w"),
        ];
        let mut source = graph(&[2], &[("w", weights(&[2]))], nodes);
        source
            .inputs
            .push(ValueInfo::fixed("w", DType::Float32, &[2]));
        let (graph, hoisted) = hoist(&source);
        assert_eq!((graph.inputs.len(), graph.nodes.len()), (1, 1));
        assert_eq!(graph.constant("c"), Some(&Tensor::scalar(2.0)));
        assert_eq!(hoisted, HashSet::from(["c".to_owned()]));
    }
}
