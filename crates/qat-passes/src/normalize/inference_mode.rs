//! Switches layers that were exported in training mode to the behaviour that they have when deployed.

use std::collections::HashSet;

use qat_graph::{Model, Node};

/// `None` if there are no such layers. It works on the user's own model, because the export must have the change too.
pub fn to_inference_mode(source: &Model) -> Option<Model> {
    let graph = &source.graph;
    let read: HashSet<&str> = graph.nodes.iter().flat_map(Node::reads).chain(graph.output_names()).collect();
    let is_on = |name: &str| {
        let literal = || graph.nodes.iter().find(|node| node.output(0) == Some(name))?.constant_value();
        graph.constant(name).cloned().or_else(literal).is_some_and(|mode| mode.to_i64().iter().any(|&on| on != 0))
    };
    let switched = |node: &Node| {
        let mut node = node.clone();
        if node.is("BatchNormalization") && (node.flag("training_mode") || node.outputs.len() > 1) {
            node.outputs.iter().skip(1).all(|name| !read.contains(name.as_str())).then_some(())?;
            node.outputs.truncate(1);
            return Some(if node.flag("training_mode") { node.with("training_mode", 0) } else { node });
        }
        (node.is("Dropout") && is_on(node.input(2)?)).then(|| Node { inputs: node.inputs[..2].to_vec(), ..node })
    };
    let mut model: Option<Model> = None;
    for (position, node) in
        graph.nodes.iter().enumerate().filter(|(_, node)| node.is_any(&["BatchNormalization", "Dropout"]))
    {
        if let Some(switched) = switched(node) {
            let graph = &mut model.get_or_insert_with(|| source.clone()).graph;
            graph
                .value_infos
                .retain(|info| switched.outputs.contains(&info.name) || !node.outputs.contains(&info.name));
            graph.nodes[position] = switched;
        }
    }
    model
}

#[cfg(test)]
mod tests {
    use qat_graph::DType;

    use super::*;
    use crate::testing::{graph, integers, model, node};

    #[test]
    fn batch_normalization_and_dropout_leave_training_mode() {
        let statistics = Node::new("BatchNormalization", &["x", "s", "b", "m", "v"], &["n", "new_m", "new_v"]);
        let nodes = [statistics.with("training_mode", 1), node("y = Dropout n ratio on")];
        let switched =
            to_inference_mode(&model(graph(&[2], &[("on", integers(DType::Bool, &[], &[1]))], nodes), 15)).unwrap();
        let expected = [node("n = BatchNormalization x s b m v").with("training_mode", 0), node("y = Dropout n ratio")];
        assert_eq!(switched.graph.nodes, expected);
        assert!(to_inference_mode(&switched).is_none());
    }
}
