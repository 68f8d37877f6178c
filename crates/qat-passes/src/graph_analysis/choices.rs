//! Finds the discrete choices by which a model sizes and orders its results, such as the proposals
//! that a detector keeps, or the frames that each phoneme lasts.
//!
//! Two models can be compared element by element only if they choose alike. So one
//! [follows](crate::float_model::Teacher::attach) the other's choices, and the floats that these were made
//! from are compared too.

use indexmap::IndexSet;
use qat_graph::Dim::Unknown;
use qat_graph::Node;
use qat_graph::operators::sizing::{is_sized_by_running, sizing_inputs};
use qat_graph::operators::{self, Role};

use super::GraphAnalysis;
use super::flow::{self, Values};
use super::tail::whole_of;
use crate::control::values_in_regions;

/// These read nothing of their input but its shape.
const DRAWS_LIKE: [&str; 2] = ["RandomNormalLike", "RandomUniformLike"];

/// The choices that size or order some results.
#[derive(Default)]
pub struct Choices<'a> {
    /// The values that hold them, in the graph's order. None lies inside a branch or a loop.
    pub values: Vec<&'a str>,
    /// The floats from which the first of them are made.
    pub sources: Vec<&'a str>,
    /// Whether a size also depends on a choice inside a branch or a loop, which no other model can
    /// follow.
    pub has_inner: bool,
}

/// How the values of a graph depend on its layers.
struct Dependence<'a> {
    /// The values whose elements depend on a layer.
    learned: Values<'a>,
    /// Those among them that change gradually with it.
    gradual: Values<'a>,
}

impl Dependence<'_> {
    /// Whether this output of a node is discrete, and the first such value on its way from a layer.
    fn is_choice(&self, node: &Node, output: &str) -> bool {
        let reads_gradual = || (node.reads().iter()).any(|name| self.gradual.contains(name));
        self.learned.contains(output)
            && !self.gradual.contains(output)
            && (reads_gradual() || !node.closed_regions().is_empty())
    }
}

impl<'a> GraphAnalysis<'a> {
    /// Returns the choices that decide the sizes of these results, or the order of their rows.
    ///
    /// A choice that does neither, such as a router's among experts, is a part of the function, and
    /// its errors show in the results.
    pub fn choices(&self, results: &[&'a str]) -> Choices<'a> {
        let graph = self.use_def.graph;
        let dependence = self.dependence();
        if dependence.learned.len() == dependence.gradual.len() {
            return Choices::default();
        }
        let inner: Values = values_in_regions(graph).collect();
        let (mut chosen, has_inner) = self.sizing_choices(results, &dependence, &inner);

        // Later choices count rows in the order of an earlier TopK.
        let before_choices = flow::before(graph, |node| flow::makes_any(node, &chosen));
        let before_results = flow::before(graph, |node| {
            flow::outputs(node).any(|name| results.contains(&name))
        });
        for node in graph.nodes.iter().filter(|node| node.is("TopK")) {
            let Some(order) = node.output(1).filter(|name| !inner.contains(name)) else {
                continue;
            };
            let orders_results = before_results.contains(order) && self.has_rows_of(node, results);
            if dependence.is_choice(node, order)
                && (before_choices.contains(order) || orders_results)
            {
                chosen.insert(order);
            }
        }

        let after_choices = flow::dependents(graph, chosen.clone());
        let choosers = || (graph.nodes.iter()).filter(|node| flow::makes_any(node, &chosen));
        let sources: IndexSet<&str> = choosers()
            .flat_map(Node::reads)
            .filter(|name| dependence.gradual.contains(name))
            .filter(|name| !after_choices.contains(name) && !inner.contains(name))
            .map(|name| whole_of(&self.use_def, name))
            .collect();
        let outputs = choosers().flat_map(flow::outputs);
        Choices {
            values: outputs.filter(|name| chosen.contains(name)).collect(),
            sources: sources.into_iter().collect(),
            has_inner,
        }
    }

    fn dependence(&self) -> Dependence<'a> {
        let mut learned = Values::new();
        let mut gradual = Values::new();
        for node in &self.use_def.graph.nodes {
            if flow::reads_only_shape(node) || node.is_any(&DRAWS_LIKE) {
                continue;
            }
            let is_start = self.is_layer(node) || self.is_lookup(node);
            if is_start || node.reads().iter().any(|name| learned.contains(name)) {
                learned.extend(flow::outputs(node));
            }
            let passes_on = |(index, name): (usize, &String)| {
                gradual.contains(name.as_str())
                    && operators::find(node).is_some_and(|own| own.passes_gradient_to(index))
            };
            if is_start || node.inputs.iter().enumerate().any(passes_on) {
                let floats = flow::outputs(node).filter(|name| self.facts[name].dtype.is_float());
                gradual.extend(floats);
            }
        }
        Dependence { learned, gradual }
    }

    /// Walks back from the results whose sizes do not follow from those of the inputs. Returns the
    /// choices that it meets outside regions, and whether it meets any inside.
    fn sizing_choices(
        &self,
        results: &[&'a str],
        dependence: &Dependence<'a>,
        inner: &Values,
    ) -> (Values<'a>, bool) {
        // The values whose shapes matter, and those whose elements do.
        let mut sized: Values = results.iter().copied().collect();
        let mut exact = Values::new();
        let mut chosen = Values::new();
        let mut has_inner = false;
        for node in self.use_def.graph.nodes.iter().rev() {
            for output in flow::outputs(node) {
                let has_open_size = sized.contains(output) && self.shape(output).contains(&Unknown);
                let is_exact = exact.contains(output);
                if !has_open_size && !is_exact {
                    continue;
                }
                let is_chosen = if dependence.gradual.contains(output) {
                    is_exact
                } else {
                    (is_exact || is_sized_by_running(node)) && dependence.is_choice(node, output)
                };
                if is_chosen {
                    if !inner.contains(output) {
                        chosen.insert(output);
                        continue;
                    }
                    has_inner = true;
                }
                let reads = node.reads();
                sized.extend(&reads);
                exact.extend(sizing_inputs(node));
                // A mask that picks between two floats at each place moves no element.
                let keeps_places = operators::role(node) == Role::Elementwise && !is_exact;
                if !keeps_places && !flow::reads_only_shape(node) {
                    exact.extend((reads.iter()).filter(|name| !dependence.gradual.contains(*name)));
                }
            }
        }
        (chosen, has_inner)
    }

    /// Whether one of the results has a row for each element that a TopK takes, as the queries of a
    /// two-stage DETR have.
    fn has_rows_of(&self, top_k: &Node, results: &[&str]) -> bool {
        let counts = self.fullest_facts()[&top_k.inputs[1]].as_shape();
        let count = counts
            .ok()
            .and_then(|counts| counts.first().copied())
            .unwrap_or(Unknown);
        results.iter().any(|name| match self.shape(name) {
            [_, rows @ .., _] => count != Unknown && rows.contains(&count),
            _ => false,
        })
    }
}

#[cfg(test)]
mod tests {
    use qat_graph::{Facts, Tensor};

    use super::*;
    use crate::testing::{graph, node, weights};

    /// Returns the choices and their sources, in a model whose input has this shape after its batch
    /// axis, and whose first layer gives `h`.
    fn choices_of(shape: &[usize], rest: impl IntoIterator<Item = Node>) -> [Vec<String>; 2] {
        let constants = [
            ("w", weights(&[4, 4])),
            ("v", weights(&[4, 4])),
            ("zero", Tensor::scalar(0.0)),
            ("one", Tensor::scalar(1.0)),
            ("two", Tensor::vector(&[2])),
        ];
        let nodes = [node("h = MatMul x w")].into_iter().chain(rest);
        let graph = graph(shape, &constants, Vec::from_iter(nodes));
        let facts = Facts::of(&graph).unwrap();
        let choices = GraphAnalysis::new(&graph, &facts).choices(&["y"]);
        [choices.values, choices.sources].map(|names| names.into_iter().map(Into::into).collect())
    }

    #[test]
    fn a_rounded_length_is_a_choice_and_a_mask_on_the_results_is_none() {
        let nodes = [
            node("lengths = Exp h"),
            node("frames = Ceil lengths"),
            node("total = ReduceSum frames").with("keepdims", 0),
            node("times = Range zero total one"),
            node("gain = ReduceSum h").with("keepdims", 0),
            node("signal = Mul times gain"),
            node("is_positive = Greater signal zero"),
            node("y = Where is_positive signal zero"),
        ];
        assert_eq!(choices_of(&[4], nodes), [["frames"], ["lengths"]]);
    }

    #[test]
    fn a_selection_that_is_scattered_back_is_no_choice() {
        let nodes = [
            "is_positive = Greater h zero",
            "found = NonZero is_positive",
            "places = Transpose found",
            "picked = GatherND h places",
            "roots = Sqrt picked",
            "y = ScatterND h places roots",
        ];
        assert!(choices_of(&[4], nodes.map(node))[0].is_empty());
    }

    #[test]
    fn a_top_k_is_a_choice_only_if_its_order_shows_in_the_results() {
        let top_k = || Node::new("TopK", &["h", "two"], &["best", "order"]);
        let queries = [
            top_k().with("axis", 1),
            node("picked = GatherElements x order").with("axis", 1),
            node("y = MatMul picked v"),
        ];
        assert_eq!(choices_of(&[6, 4], queries), [["order"], ["h"]]);
        let experts = [
            top_k(),
            node("gates = ScatterElements x order best").with("axis", 2),
            node("y = MatMul gates v"),
        ];
        assert!(choices_of(&[6, 4], experts)[0].is_empty());
    }
}
