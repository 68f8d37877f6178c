//! Finds a Softmax that an exporter has spelled out in other operators.

use qat_graph::Dim::{Known, Unknown};
use qat_graph::operators::{self, Role, reduce};
use qat_graph::{Builder, Dim, Graph, Node};

use super::GraphAnalysis;

/// Nodes that together compute a Softmax.
pub struct SpelledSoftmax<'a> {
    /// The value that they start from.
    input: &'a str,
    /// The axis along which the results add up to 1.
    pub axis: i64,
    /// Whether the input is the logit of the second of two classes, the first's being 0.
    is_binary: bool,
}

impl<'a> SpelledSoftmax<'a> {
    /// Whether the graph has the operators for one, which is far cheaper to tell than its facts.
    pub fn may_be_in(graph: &Graph) -> bool {
        let has_all = |kinds: &[&str]| {
            kinds
                .iter()
                .all(|kind| graph.nodes.iter().any(|node| node.is(kind)))
        };
        has_all(&["Exp", "ReduceSum"]) || has_all(&["Sigmoid", "Sub", "Concat"])
    }

    /// Finds the one that ends in this node, if a Softmax could take its place.
    pub fn exact(analysis: &GraphAnalysis<'a>, node: &'a Node) -> Option<Self> {
        SoftmaxMatcher {
            analysis,
            skipped: &["Identity"],
        }
        .find(node)
    }

    /// Finds the one that ends in this node, even with quantizers between its parts.
    pub fn rounded(analysis: &GraphAnalysis<'a>, node: &'a Node) -> Option<Self> {
        SoftmaxMatcher {
            analysis,
            skipped: &["Identity", "qat.FakeQuant"],
        }
        .find(node)
    }

    /// Returns the value whose Softmax this is, and writes any nodes that it needs.
    pub fn logits(&self, b: &Builder) -> String {
        if self.is_binary {
            b.concat(&[&b.zeros(&b.shape(self.input)), self.input], self.axis)
        } else {
            self.input.into()
        }
    }
}

/// Matches the ways to spell a Softmax, from the last node back.
struct SoftmaxMatcher<'r, 'a> {
    analysis: &'r GraphAnalysis<'a>,
    /// The operators that may lie between the parts.
    skipped: &'static [&'static str],
}

impl<'a> SoftmaxMatcher<'_, 'a> {
    fn find(&self, node: &'a Node) -> Option<SpelledSoftmax<'a>> {
        self.quotient(node).or_else(|| self.two_classes(node))
    }

    /// Follows a value back through the skipped operators, and any that `also_skips` accepts.
    fn before(&self, name: &'a str, also_skips: impl Fn(&Node) -> bool) -> &'a str {
        self.analysis
            .use_def
            .trace_back(name, |node| node.is_any(self.skipped) || also_skips(node))
            .0
    }

    fn origin(&self, name: &'a str) -> &'a str {
        self.before(name, |_| false)
    }

    fn unexpanded(&self, name: &'a str) -> &'a str {
        self.before(name, |node| node.is("Expand"))
    }

    /// Returns the node that a value comes from, if it is of this kind.
    fn made_by(&self, name: &'a str, kind: &str) -> Option<&'a Node> {
        self.analysis
            .use_def
            .producer(self.origin(name))
            .filter(|node| node.is(kind))
    }

    /// Returns what the node divides by, with a Div or with a Mul by a reciprocal.
    fn divisor(&self, node: &'a Node) -> Option<&'a str> {
        if node.is("Div") {
            node.input(1)
        } else if node.is("Mul") {
            self.made_by(node.input(1)?, "Reciprocal")?.input(0)
        } else {
            None
        }
    }

    /// Matches `exp(x) / sum(exp(x))`.
    fn quotient(&self, node: &'a Node) -> Option<SpelledSoftmax<'a>> {
        let shape = |name| self.analysis.shape(name);
        let divisor = self.unexpanded(self.divisor(node)?);
        let exp = self.made_by(node.input(0)?, "Exp")?;
        let sums = self.before(divisor, |node| operators::role(node) == Role::Reshape);
        let sum = self
            .made_by(sums, "ReduceSum")
            .filter(|sum| self.origin(&sum.inputs[0]) == exp.outputs[0])?;
        let [axis] = reduce::axes(&self.analysis.facts.ctx(sum)).ok()?[..] else {
            return None;
        };

        let x = exp.input(0)?;
        let whole = shape(node.output(0)?);
        let mut one_per_row = shape(x).to_vec();
        one_per_row[axis] = Known(1);
        if shape(x) != whole || !must_be_equal(shape(divisor), &one_per_row) {
            return None;
        }

        // What was subtracted from all of a row, such as its maximum, makes no difference.
        let shifts_rows = |sub: &&'a Node| {
            shape(&sub.inputs[0]) == whole && shape(self.unexpanded(&sub.inputs[1])) == one_per_row
        };
        let input = self
            .made_by(x, "Sub")
            .filter(shifts_rows)
            .map_or(x, |sub| &sub.inputs[0]);
        Some(SpelledSoftmax {
            input,
            axis: axis as i64,
            is_binary: false,
        })
    }

    /// Matches `[1 - sigmoid(x), sigmoid(x)]` of one score, as scikit-learn's classifiers end.
    fn two_classes(&self, node: &'a Node) -> Option<SpelledSoftmax<'a>> {
        if !node.is("Concat") {
            return None;
        }
        let [complement, chance] = node.inputs.as_slice() else {
            return None;
        };
        let sub = self.made_by(complement, "Sub")?;
        let input = self.made_by(chance, "Sigmoid")?.input(0)?;
        let minuend = self
            .analysis
            .use_def
            .graph
            .constant(self.origin(&sub.inputs[0]))?;
        let axis = self.analysis.facts.ctx(node).axis(0).ok()?;
        let matches = self.origin(&sub.inputs[1]) == self.origin(chance)
            && *minuend.to_f32() == [1.0]
            && self.analysis.shape(input).get(axis) == Some(&Known(1));
        matches.then_some(SpelledSoftmax {
            input,
            axis: axis as i64,
            is_binary: true,
        })
    }
}

/// Whether two shapes of as many elements must be the same. One unknown size follows from the rest.
fn must_be_equal(one: &[Dim], other: &[Dim]) -> bool {
    one == other && one.iter().filter(|size| **size == Unknown).count() <= 1
}
