//! Moves a graph to a newer opset, so that no later pass needs to know about versions.
//!
//! Opsets beyond [`qat_graph::OPSET`] only add types, attributes and operators, which the
//! operators' definitions accept or refuse.

use std::collections::HashMap;

use anyhow::{Result, bail};
use qat_graph::{AttributeValue, Builder, Graph, Node, Tensor};

use super::float_types::FloatTypes;
use super::retired;
use crate::rewrite::{Check, Patch, rewrite};

/// Rewrites each node whose signature or meaning changed between the opsets `version` and `target`.
/// The target is at least 13.
pub fn raise(graph: &Graph, version: i64, target: i64, types: &FloatTypes) -> Result<Graph> {
    let graph = &retired::replaced(graph, version, types)?;
    let read_counts = graph.read_counts();
    rewrite(graph, Check::Impossible, |node, b| {
        let upgrade = Upgrade {
            graph,
            read_counts: &read_counts,
            version,
            target,
            types,
            b,
        };
        Ok(Some(Patch::Replace(upgrade.raised(node.clone()))))
    })
}

/// Refuses a node that only our own runtime can carry across these opsets, so that no file could
/// hold the result.
pub fn ensure_writable(node: &Node, version: i64, target: i64) -> Result<()> {
    let changed_at = match node.op_type.as_str() {
        "GroupNormalization" => 21,
        "Resize" if node.text("coordinate_transformation_mode") == Some("tf_half_pixel_for_nn") => {
            13
        }
        _ => return Ok(()),
    };
    if version < changed_at && changed_at <= target {
        bail!(
            "{} means something else at opset {target}; export the model at that opset",
            node.describe()
        );
    }
    Ok(())
}

/// The move from one opset to another.
struct Upgrade<'a> {
    graph: &'a Graph,
    read_counts: &'a HashMap<&'a str, usize>,
    version: i64,
    target: i64,
    types: &'a FloatTypes,
    b: &'a Builder,
}

impl Upgrade<'_> {
    /// Whether the changes that came with this opset lie on the way.
    fn crosses(&self, opset: i64) -> bool {
        self.version < opset && opset <= self.target
    }

    /// Returns the node as the target spells it, and writes any nodes that it needs before it.
    fn raised(&self, mut node: Node) -> Node {
        if node.domain == "ai.onnx" {
            node.domain.clear();
        }
        match node.kind().as_str() {
            "BatchNormalization" if self.crosses(9) => node = self.spatial_batch_norm(node),
            "Slice" if self.crosses(10) => {
                self.move_to_inputs(&mut node, &["starts", "ends", "axes"])
            }
            "DynamicSlice" => node.op_type = "Slice".into(),
            "TopK" if self.crosses(10) => self.move_to_inputs(&mut node, &["k"]),
            "Upsample" => node = self.upsample_as_resize(node),
            "Clip" if self.crosses(11) => self.move_to_inputs(&mut node, &["min", "max"]),
            "Pad" if self.crosses(11) => self.move_to_inputs(&mut node, &["pads", "value"]),
            "Resize" if self.crosses(11) => node = asymmetric_resize(node, self.b),
            "Scatter" => node.op_type = "ScatterElements".into(),
            "Dropout" if self.crosses(12) => {
                self.move_to_inputs(&mut node, &["ratio"]);
                if self.crosses(10) {
                    node = self.with_float_mask(node);
                }
            }
            "Squeeze" | "Unsqueeze" | "ReduceSum" if self.crosses(13) => {
                self.move_to_inputs(&mut node, &["axes"])
            }
            "Split" => {
                self.move_to_inputs(&mut node, &["split"]);
                if self.crosses(18) && node.input(1).is_none() {
                    let count = node.outputs.len();
                    node = node.with("num_outputs", count);
                }
            }
            kind if kind.starts_with("Reduce") && self.crosses(18) => {
                self.move_to_inputs(&mut node, &["axes"])
            }
            "Softmax" | "LogSoftmax" | "Hardmax" if self.crosses(13) => {
                node = softmax_over_flattened(node, self.b);
                if self.target < 14 {
                    node.attributes
                        .retain(|attribute| attribute.name != "allowzero");
                }
            }
            "RoiAlign" if self.crosses(16) => {
                node = node.with("coordinate_transformation_mode", "output_half_pixel")
            }
            "GridSample" if self.crosses(20) => match node.text("mode") {
                Some("bilinear") => node = node.with("mode", "linear"),
                Some("bicubic") => node = node.with("mode", "cubic"),
                _ => {}
            },
            "DFT" if self.crosses(20) => {
                let axis = self.b.int(node.int("axis").unwrap_or(1));
                node.remove_attribute("axis");
                node.set_input(2, &axis);
            }
            "Cast" | "CastLike" => {
                node.remove_attribute("round_mode");
            }
            // The working opset has the older coefficients as its defaults.
            "HammingWindow" if self.version >= 29 => {
                for (name, default) in [("alpha", 0.54), ("beta", 0.46)] {
                    let value = node.float(name).unwrap_or(default);
                    node = node.with(name, value);
                }
            }
            "Range" => {
                node.remove_attribute("stash_type");
            }
            _ => {}
        }
        node
    }

    /// Rewrites a BatchNormalization from before opset 9, which with `spatial = 0` has parameters
    /// for each element of a sample. Returns the last of the new nodes.
    fn spatial_batch_norm(&self, mut node: Node) -> Node {
        let is_spatial = node.remove_attribute("spatial") != Some(AttributeValue::Int(0));
        // MXNet wrote `spatial = 0` beside one parameter for each channel.
        let gain = node.input(1).and_then(|name| self.graph.constant(name));
        if is_spatial || gain.is_some_and(|gain| gain.shape().len() == 1) {
            return node;
        }
        let (Some(x), Some(y)) = (node.input(0), node.output(0)) else {
            return node;
        };
        let b = self.b;
        let flat = |name: &String| b.op("Reshape", &[name, &b.ints(&[-1])]);
        let mut inputs = vec![b.op("Flatten", &[x])];
        inputs.extend(node.inputs[1..].iter().map(flat));
        let normalized = b.fresh(y);
        b.push(Node {
            inputs,
            outputs: vec![normalized.clone()],
            ..node.clone()
        });
        Node::new("Reshape", &[&normalized, &b.shape(x)], &[y])
    }

    fn upsample_as_resize(&self, mut node: Node) -> Node {
        self.move_to_inputs(&mut node, &["scales"]);
        node.inputs.insert(node.inputs.len().min(1), String::new());
        node.op_type = "Resize".into();
        let is_linear = node
            .text("mode")
            .is_some_and(|mode| mode.ends_with("linear"));
        let node = node.with("coordinate_transformation_mode", "asymmetric");
        if is_linear {
            node.with("mode", "linear")
        } else {
            node.with("nearest_mode", "floor")
        }
    }

    /// Rewrites a Dropout from before opset 10, whose mask was no boolean. Returns the last of the
    /// new nodes.
    fn with_float_mask(&self, mut node: Node) -> Node {
        let is_read = |name: &&str| self.read_counts.get(name).is_some_and(|&count| count > 0);
        let Some(mask) = node.output(1).filter(is_read).map(str::to_owned) else {
            node.outputs.truncate(1);
            return node;
        };
        node.outputs[1] = self.b.fresh(&mask);
        let dtype = self.types.get(node.input(0).unwrap_or_default());
        let cast = Node::new("Cast", &[&node.outputs[1]], &[&mask]).with("to", dtype.to_onnx());
        self.b.push(node);
        cast
    }

    /// Turns these attributes into the inputs from position 1 on. A single float takes the type of
    /// the node's data.
    fn move_to_inputs(&self, node: &mut Node, attributes: &[&str]) {
        let float_type = self.types.get(node.input(0).unwrap_or_default());
        for (position, name) in attributes.iter().enumerate() {
            let input = match node.attribute(name) {
                Some(AttributeValue::Ints(values)) => self.b.ints(values),
                Some(AttributeValue::Int(value)) => self.b.ints(&[*value]),
                Some(AttributeValue::Floats(values)) => {
                    (self.b).constant(Tensor::from_f32(&[values.len()], values.clone()))
                }
                Some(AttributeValue::Float(value)) => {
                    self.b.constant(Tensor::scalar(*value).cast(float_type))
                }
                _ => continue,
            };
            node.remove_attribute(name);
            node.set_input(position + 1, &input);
        }
    }
}

/// Rewrites a Resize of opset 10, and returns the last of the new nodes.
///
/// Its nearest neighbour is the one before where an axis grows, and the one after where it shrinks.
fn asymmetric_resize(node: Node, b: &Builder) -> Node {
    let (Some(x), Some(scales)) = (node.input(0), node.input(1)) else {
        return node;
    };
    let like = node
        .clone()
        .with("coordinate_transformation_mode", "asymmetric");
    if node.text("mode") == Some("linear") {
        return Node {
            inputs: vec![x.into(), String::new(), scales.into()],
            ..like
        };
    }
    let shrinking = b.op("Min", &[scales, &b.float(1.0)]);
    let growing = b.op("Max", &[scales, &b.float(1.0)]);
    let shrunk = b.op_like(
        "Resize",
        &[x, "", &shrinking],
        &like.clone().with("nearest_mode", "ceil"),
    );
    Node {
        inputs: vec![shrunk, String::new(), growing],
        ..like.with("nearest_mode", "floor")
    }
}

/// Rewrites a Softmax from before opset 13, which normalized over all axes from `axis` on. Returns
/// the last of the new nodes.
fn softmax_over_flattened(node: Node, b: &Builder) -> Node {
    let axis = node.int("axis").unwrap_or(1);
    if axis == -1 {
        return node;
    }
    let (Some(x), Some(y)) = (node.input(0), node.output(0)) else {
        return node;
    };
    let rows = b.op_with("Flatten", &[x], &[("axis", axis.into())]);
    let normalized = b.fresh(y);
    b.push(
        Node {
            inputs: vec![rows],
            outputs: vec![normalized.clone()],
            ..node.clone()
        }
        .with("axis", 1),
    );
    Node::new("Reshape", &[&normalized, &b.shape(x)], &[y]).with("allowzero", 1)
}

#[cfg(test)]
mod tests {
    use qat_graph::Dim::{Known, Unknown};
    use qat_graph::Facts;

    use super::*;
    use crate::testing::{graph, node, operators, producer};

    fn raise(graph: &Graph, version: i64) -> Result<Graph> {
        super::raise(graph, version, qat_graph::OPSET, &FloatTypes::of(graph))
    }

    #[test]
    fn operators_whose_defaults_changed_state_the_old_ones() {
        let nodes = [
            node("a = RoiAlign x"),
            node("b = GridSample a").with("mode", "bilinear"),
            node("y = ai.onnx.DFT b"),
        ];
        let raised = raise(&graph(&[4], &[], nodes), 15).unwrap();
        assert_eq!(
            producer(&raised, "a").text("coordinate_transformation_mode"),
            Some("output_half_pixel")
        );
        assert_eq!(producer(&raised, "b").text("mode"), Some("linear"));
        let axis = producer(&raised, &producer(&raised, "y").inputs[2])
            .constant_value()
            .unwrap();
        assert_eq!(*axis.to_i64(), [1]);
    }

    #[test]
    fn attributes_become_inputs() {
        let nodes = [
            node("c = Clip x").with("max", 6.0),
            node("u = Unsqueeze c").with("axes", vec![1]),
            node("y = ReduceMean u")
                .with("axes", vec![3])
                .with("keepdims", 0),
        ];
        let raised = raise(&graph(&[4, 5], &[], nodes), 10).unwrap();
        let facts = Facts::of(&raised).unwrap();
        let clip = producer(&raised, "c");
        assert_eq!(clip.input(1), None);
        assert_eq!(*facts.value(&clip.inputs[2]).unwrap().to_f32(), [6.0]);
        assert_eq!(facts["y"].shape, [Unknown, Known(1), Known(4)]);
    }

    #[test]
    fn an_old_softmax_flattens_and_a_new_one_does_not() {
        let source = graph(&[3, 4], &[], [node("y = Softmax x")]);
        assert_eq!(
            operators(&raise(&source, 11).unwrap()),
            ["Flatten", "Softmax", "Shape", "Reshape"]
        );
        assert_eq!(raise(&source, 13).unwrap(), source);
    }
}
