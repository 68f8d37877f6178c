//! Switches layers that were exported in training mode to what they do when they are deployed.

use std::collections::HashSet;

use qat_graph::{Graph, Model, Node};

/// Returns the model with those layers switched, or `None` if it has none.
///
/// It works on the user's own model, because the export must have the change too.
pub fn to_inference_mode(source: &Model) -> Option<Model> {
    let graph = &source.graph;
    let read: HashSet<&str> = graph
        .nodes
        .iter()
        .flat_map(Node::reads)
        .chain(graph.output_names())
        .collect();
    let mut model: Option<Model> = None;
    for (position, node) in graph.nodes.iter().enumerate() {
        let Some(switched) =
            switched_batch_norm(node, &read).or_else(|| switched_dropout(node, graph))
        else {
            continue;
        };
        let graph = &mut model.get_or_insert_with(|| source.clone()).graph;
        let is_gone =
            |name: &String| node.outputs.contains(name) && !switched.outputs.contains(name);
        graph.value_infos.retain(|info| !is_gone(&info.name));
        graph.nodes[position] = switched;
    }
    model
}

/// Switches a BatchNormalization in training mode, unless the statistics that it returns are
/// `read`.
fn switched_batch_norm(node: &Node, read: &HashSet<&str>) -> Option<Node> {
    let is_training =
        node.is("BatchNormalization") && (node.flag("training_mode") || node.outputs.len() > 1);
    if !is_training
        || node
            .outputs
            .iter()
            .skip(1)
            .any(|name| read.contains(name.as_str()))
    {
        return None;
    }
    let mut switched = node.clone();
    switched.outputs.truncate(1);
    Some(if node.flag("training_mode") {
        switched.with("training_mode", 0)
    } else {
        switched
    })
}

/// Switches a Dropout whose input `training_mode` is a constant that is true.
fn switched_dropout(node: &Node, graph: &Graph) -> Option<Node> {
    if !node.is("Dropout") {
        return None;
    }
    let name = node.input(2)?;
    let mode = match graph.constant(name) {
        Some(stored) => stored.clone(),
        None => graph
            .nodes
            .iter()
            .find(|node| node.output(0) == Some(name))?
            .constant_value()?,
    };
    let is_training = mode.to_i64().iter().any(|&on| on != 0);
    is_training.then(|| Node {
        inputs: node.inputs[..2].to_vec(),
        ..node.clone()
    })
}

#[cfg(test)]
mod tests {
    use qat_graph::DType;

    use super::*;
    use crate::testing::{graph, integers, model, node};

    #[test]
    fn batch_normalization_and_dropout_leave_training_mode() {
        let statistics = Node::new(
            "BatchNormalization",
            &["x", "s", "b", "m", "v"],
            &["n", "new_m", "new_v"],
        );
        let nodes = [
            statistics.with("training_mode", 1),
            node("y = Dropout n ratio on"),
        ];
        let switched = to_inference_mode(&model(
            graph(&[2], &[("on", integers(DType::Bool, &[], &[1]))], nodes),
            15,
        ))
        .unwrap();
        let expected = [
            node("n = BatchNormalization x s b m v").with("training_mode", 0),
            node("y = Dropout n ratio"),
        ];
        assert_eq!(switched.graph.nodes, expected);
        assert!(to_inference_mode(&switched).is_none());
    }
}
