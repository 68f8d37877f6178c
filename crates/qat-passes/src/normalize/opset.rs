//! Moves a graph to [`qat_graph::OPSET`]. No later pass knows about versions.
//!
//! Newer opsets only add types, attributes and operators, which the operators' definitions accept or refuse.

use anyhow::Result;
use qat_graph::{AttributeValue, Builder, Graph, Node};

use crate::rewrite::rewrite_nodes;

pub fn raise(graph: &Graph, version: i64) -> Result<Graph> {
    raise_to(graph, version, qat_graph::OPSET)
}

/// The target is at least 13.
pub fn raise_to(graph: &Graph, version: i64, target: i64) -> Result<Graph> {
    rewrite_nodes(graph, |node, b| {
        let mut node = node.clone();
        match node.kind().as_str() {
            "Clip" if version < 11 => attributes_to_inputs(&mut node, b, &["min", "max"]),
            "Pad" if version < 11 => attributes_to_inputs(&mut node, b, &["pads", "value"]),
            "Resize" if version < 11 => node = asymmetric_resize(node, b),
            "Scatter" => node.op_type = "ScatterElements".into(),
            "Dropout" if version < 12 => attributes_to_inputs(&mut node, b, &["ratio"]),
            "Squeeze" | "Unsqueeze" | "ReduceSum" if version < 13 => attributes_to_inputs(&mut node, b, &["axes"]),
            "Split" if version < 13 && target < 18 => attributes_to_inputs(&mut node, b, &["split"]),
            "Split" if version < 18 && target >= 18 => {
                attributes_to_inputs(&mut node, b, &["split"]);
                if node.input(1).is_none() {
                    node = node.clone().with("num_outputs", node.outputs.len());
                }
            }
            kind if kind.starts_with("Reduce") && version < 18 && target >= 18 => {
                attributes_to_inputs(&mut node, b, &["axes"])
            }
            "Softmax" | "LogSoftmax" if version < 13 => {
                node = softmax_over_flattened(node, b);
                node.attributes.retain(|attribute| attribute.name != "allowzero" || target >= 14);
            }
            "Cast" | "CastLike" => _ = node.remove_attribute("round_mode"),
            "Range" => _ = node.remove_attribute("stash_type"),
            _ => {}
        }
        b.push(node);
        Ok(())
    })
}

/// Turns these attributes into the inputs from position 1 on.
fn attributes_to_inputs(node: &mut Node, b: &Builder, names: &[&str]) {
    for (position, name) in names.iter().enumerate() {
        let input = match node.attribute(name) {
            Some(AttributeValue::Ints(values)) => b.ints(values),
            Some(AttributeValue::Float(value)) => b.float(*value),
            _ => continue,
        };
        node.remove_attribute(name);
        node.set_input(position + 1, &input);
    }
}

/// Resize of opset 10. Its nearest neighbour is the one before where an axis grows, and the one after where it
/// shrinks. Returns the last of the new nodes.
fn asymmetric_resize(node: Node, b: &Builder) -> Node {
    let (Some(x), Some(scales)) = (node.input(0), node.input(1)) else { return node };
    let like = node.clone().with("coordinate_transformation_mode", "asymmetric");
    if node.text("mode") == Some("linear") {
        return Node { inputs: vec![x.into(), String::new(), scales.into()], ..like };
    }
    let [shrinking, growing] = ["Min", "Max"].map(|limit| b.op(limit, &[scales, &b.float(1.0)]));
    let shrunk = b.op_like("Resize", &[x, "", &shrinking], &like.clone().with("nearest_mode", "ceil"));
    Node { inputs: vec![shrunk, String::new(), growing], ..like.with("nearest_mode", "floor") }
}

/// Before opset 13, Softmax normalized over all axes from `axis` on. Returns the last of the new nodes.
fn softmax_over_flattened(node: Node, b: &Builder) -> Node {
    let axis = node.int("axis").unwrap_or(1);
    let (Some(x), Some(y), true) = (node.input(0), node.output(0), axis != -1) else { return node };
    let (rows, normalized) = (b.op_with("Flatten", &[x], &[("axis", axis.into())]), b.fresh(y));
    b.push(Node { inputs: vec![rows], outputs: vec![normalized.clone()], ..node.clone() }.with("axis", 1));
    Node::new("Reshape", &[&normalized, &b.shape(x)], &[y]).with("allowzero", 1)
}

#[cfg(test)]
mod tests {
    use qat_graph::Facts;

    use super::*;
    use crate::testing::{graph, node, operators, producer};

    #[test]
    fn attributes_become_inputs() {
        let nodes = [
            node("c = Clip x").with("max", 6.0),
            node("u = Unsqueeze c").with("axes", vec![1]),
            node("y = ReduceMean u").with("axes", vec![3]).with("keepdims", 0),
        ];
        let raised = raise(&graph(&[4, 5], &[], nodes), 10).unwrap();
        let (facts, clip) = (Facts::of(&raised).unwrap(), producer(&raised, "c"));
        assert_eq!(clip.input(1), None);
        assert_eq!(*facts.value(&clip.inputs[2]).unwrap().to_f32(), [6.0]);
        assert_eq!(facts["y"].shape, [None, Some(1), Some(4)]);
    }

    #[test]
    fn an_old_softmax_flattens_and_a_new_one_does_not() {
        let source = graph(&[3, 4], &[], [node("y = Softmax x")]);
        assert_eq!(operators(&raise(&source, 11).unwrap()), ["Flatten", "Softmax", "Shape", "Reshape"]);
        assert_eq!(raise(&source, 13).unwrap(), source);
    }
}
