//! Finds a Softmax that an exporter has spelled out, so that a loss can read its logits.

use anyhow::Result;
use qat_graph::{Builder, Graph, Links, Node};

use crate::rewrite::rewrite_nodes;

pub fn recognize(graph: &Graph) -> Result<Graph> {
    let reader = Reader(Links::new(graph));
    let mut graph = rewrite_nodes(graph, |node, b| {
        match reader.quotient(node).map(|(x, axis)| (x.to_owned(), axis)).or_else(|| reader.two_classes(node, b)) {
            Some((x, axis)) => b.push(
                Node { name: node.name.clone(), ..Node::new("Softmax", &[&x], &[&node.outputs[0]]) }.with("axis", axis),
            ),
            None => b.push(node.clone()),
        }
        Ok(())
    })?;
    graph.prune();
    Ok(graph)
}

struct Reader<'a>(Links<'a>);

impl<'a> Reader<'a> {
    fn made_by(&self, name: &str, kind: &str) -> Option<&'a Node> {
        self.0.producer(name).filter(|node| node.is(kind))
    }

    fn only_axis(&self, node: &Node) -> Option<i64> {
        self.0.graph.constant(node.input(1)?).filter(|axes| axes.len() == 1).map(|axes| axes.to_i64()[0])
    }

    /// If a value is this reduction of `x` along one axis that it keeps or gets back, that axis.
    fn reduced_axis(&self, name: &'a str, kind: &str, x: &str) -> Option<i64> {
        let (name, _) = self.0.trace_back(name, |node| node.is("Identity"));
        let restored = self.made_by(name, "Unsqueeze");
        let node =
            self.made_by(restored.map_or(name, |node| &node.inputs[0]), kind).filter(|node| node.inputs[0] == x)?;
        let (axis, keeps_axis) = (self.only_axis(node)?, node.int("keepdims") != Some(0));
        restored.map_or(keeps_axis, |node| !keeps_axis && self.only_axis(node) == Some(axis)).then_some(axis)
    }

    /// `exp(x) / sum(exp(x))`, where the greatest `x` may have been subtracted.
    fn quotient(&self, node: &'a Node) -> Option<(&'a str, i64)> {
        let sum = match node.is("Mul") {
            true => self.made_by(node.input(1)?, "Reciprocal")?.input(0)?,
            false => node.input(1).filter(|_| node.is("Div"))?,
        };
        let axis = self.reduced_axis(sum, "ReduceSum", &node.inputs[0])?;
        let x = self.made_by(&node.inputs[0], "Exp")?.input(0)?;
        let is_shift = |sub: &&'a Node| self.reduced_axis(&sub.inputs[1], "ReduceMax", &sub.inputs[0]) == Some(axis);
        Some((self.made_by(x, "Sub").filter(is_shift).map_or(x, |sub| &sub.inputs[0]), axis))
    }

    /// `[1 - sigmoid(x), sigmoid(x)]` after a layer with one output, as scikit-learn's classifiers end.
    fn two_classes(&self, node: &Node, b: &Builder) -> Option<(String, i64)> {
        let ([rest, chance], true) = (node.inputs.as_slice(), node.is("Concat")) else { return None };
        let (sub, x) = (self.made_by(rest, "Sub")?, self.made_by(chance, "Sigmoid")?.input(0)?);
        let layer = self.0.producer(self.0.trace_back(x, |node| node.is("Add")).0).filter(|node| node.is("MatMul"))?;
        let has_one_output = self.0.graph.constant(&layer.inputs[1])?.shape().get(1..) == Some(&[1]);
        let is_rest = sub.inputs[1] == *chance && *self.0.graph.constant(&sub.inputs[0])?.to_f32() == [1.0];
        let axis = node.int("axis").filter(|axis| is_rest && has_one_output && [1, -1].contains(axis))?;
        Some((b.concat(&[&b.zeros(&b.shape(x)), x], axis), axis))
    }
}
