//! One form for constants: initializers that are not inputs.

use std::collections::HashSet;

use qat_graph::Graph;

use crate::rewrite::with_nodes;

/// Also returns the names of the `Constant` nodes' outputs.
pub fn hoist(source: &Graph) -> (Graph, HashSet<String>) {
    let (mut graph, mut hoisted) = (with_nodes(source, Vec::new()), HashSet::new());
    graph.inputs.retain(|info| source.constant(&info.name).is_none());
    for stored in graph.initializers.values_mut() {
        *stored = stored.tensor.clone().into();
    }
    for node in &source.nodes {
        match node.constant_value().zip(node.output(0)) {
            Some((tensor, name)) => {
                graph.set_constant(name, tensor);
                hoisted.insert(name.to_owned());
            }
            None => graph.nodes.push(node.clone()),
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
        let nodes = [node("c = Constant").with("value_float", 2.0), node("y = Sum x c w")];
        let mut source = graph(&[2], &[("w", weights(&[2]))], nodes);
        source.inputs.push(ValueInfo::fixed("w", DType::Float32, &[2]));
        let (graph, hoisted) = hoist(&source);
        assert_eq!((graph.inputs.len(), graph.nodes.len()), (1, 1));
        assert_eq!(graph.constant("c"), Some(&Tensor::scalar(2.0)));
        assert_eq!(hoisted, HashSet::from(["c".to_owned()]));
    }
}
