//! Finds a Softmax that an exporter has spelled out in other operators.

use qat_graph::operators::{self, Role, reduce};
use qat_graph::{Builder, Dim, Graph, Node};

use super::Anatomy;

pub struct SpelledSoftmax<'a> {
    input: &'a str,
    pub axis: i64,
    /// Whether the input is the logit of the second of two classes, the first's being 0.
    is_binary: bool,
}

impl<'a> SpelledSoftmax<'a> {
    /// Whether the graph has the operators for one, which is far cheaper to tell than its facts.
    pub fn may_be_in(graph: &Graph) -> bool {
        let has_all = |kinds: &[&str]| kinds.iter().all(|kind| graph.nodes.iter().any(|node| node.is(kind)));
        has_all(&["Exp", "ReduceSum"]) || has_all(&["Sigmoid", "Sub", "Concat"])
    }

    /// The one that ends in this node, if a Softmax could take its place.
    pub fn exact(anatomy: &Anatomy<'a>, node: &'a Node) -> Option<Self> {
        Reader { anatomy, passes: &["Identity"] }.read(node)
    }

    /// The one that ends in this node, even with quantizers between its parts.
    pub fn rounded(anatomy: &Anatomy<'a>, node: &'a Node) -> Option<Self> {
        Reader { anatomy, passes: &["Identity", "qat.FakeQuant"] }.read(node)
    }

    pub fn logits(&self, b: &Builder) -> String {
        match self.is_binary {
            true => b.concat(&[&b.zeros(&b.shape(self.input)), self.input], self.axis),
            false => self.input.into(),
        }
    }
}

struct Reader<'r, 'a> {
    anatomy: &'r Anatomy<'a>,
    /// The operators that may lie between the parts.
    passes: &'static [&'static str],
}

impl<'a> Reader<'_, 'a> {
    fn read(&self, node: &'a Node) -> Option<SpelledSoftmax<'a>> {
        self.quotient(node).or_else(|| self.two_classes(node))
    }

    fn before(&self, name: &'a str, also_passes: impl Fn(&Node) -> bool) -> &'a str {
        self.anatomy.links.trace_back(name, |node| node.is_any(self.passes) || also_passes(node)).0
    }

    fn origin(&self, name: &'a str) -> &'a str {
        self.before(name, |_| false)
    }

    fn made_by(&self, name: &'a str, kind: &str) -> Option<&'a Node> {
        self.anatomy.links.producer(self.origin(name)).filter(|node| node.is(kind))
    }

    /// Whether two shapes of as many elements must be the same.
    fn are_same(one: &[Dim], other: &[Dim]) -> bool {
        one == other && one.iter().filter(|size| size.is_none()).count() <= 1
    }

    /// `exp(x) / sum(exp(x))`. What was subtracted from all of a row, such as its maximum, makes no difference.
    fn quotient(&self, node: &'a Node) -> Option<SpelledSoftmax<'a>> {
        let divisor = match node.is("Mul") {
            true => self.made_by(node.input(1)?, "Reciprocal")?.input(0)?,
            false => node.input(1).filter(|_| node.is("Div"))?,
        };
        let (exp, shape) = (self.made_by(node.input(0)?, "Exp")?, |name| self.anatomy.shape(name));
        let unexpanded = |name| self.before(name, |node| node.is("Expand"));
        let sums = self.before(unexpanded(divisor), |node| operators::role(node) == Role::Reshape);
        let sum = self.made_by(sums, "ReduceSum").filter(|sum| self.origin(&sum.inputs[0]) == exp.outputs[0])?;
        let [axis] = reduce::axes(&self.anatomy.facts.site(sum)).ok()?[..] else { return None };

        let (x, whole) = (exp.input(0)?, shape(node.output(0)?));
        let mut per_row = shape(x).to_vec();
        per_row[axis] = Some(1);
        let is_shift = |sub: &&'a Node| shape(&sub.inputs[0]) == whole && shape(unexpanded(&sub.inputs[1])) == per_row;
        let input = self.made_by(x, "Sub").filter(is_shift).map_or(x, |sub| &sub.inputs[0]);
        (shape(x) == whole && Self::are_same(shape(unexpanded(divisor)), &per_row)).then_some(SpelledSoftmax {
            input,
            axis: axis as i64,
            is_binary: false,
        })
    }

    /// `[1 - sigmoid(x), sigmoid(x)]` of one score, as scikit-learn's classifiers end.
    fn two_classes(&self, node: &'a Node) -> Option<SpelledSoftmax<'a>> {
        let ([rest, chance], true) = (node.inputs.as_slice(), node.is("Concat")) else { return None };
        let (sub, input) = (self.made_by(rest, "Sub")?, self.made_by(chance, "Sigmoid")?.input(0)?);
        let is_rest = self.origin(&sub.inputs[1]) == self.origin(chance)
            && *self.anatomy.links.graph.constant(self.origin(&sub.inputs[0]))?.to_f32() == [1.0];
        let axis = self.anatomy.facts.site(node).axis(0).ok()?;
        (is_rest && self.anatomy.shape(input).get(axis) == Some(&Some(1))).then_some(SpelledSoftmax {
            input,
            axis: axis as i64,
            is_binary: true,
        })
    }
}
