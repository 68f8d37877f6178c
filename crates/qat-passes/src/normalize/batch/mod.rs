//! Lets a model that was exported at one batch size take any.
//!
//! The graph is followed at its own batch size and at a multiple of it. The axis that grows is
//! where the samples are. Sizes that should have grown are rewritten. Any node that might mix
//! samples stops the attempt, unless the model takes one sample and the node can run on a stack of
//! them.
//!
//! | File | Its part |
//! |---|---|
//! | `in_place.rs` | Copies a node, and finds the samples in its outputs |
//! | `reshapes.rs` | Makes a reshape carry any number of samples |
//! | `repeats.rs` | Repeats constants that hold one sample's worth |
//! | `mixing.rs` | Tells which operators mix samples without changing shapes |
//! | `stacked.rs` | Runs such a node on a stack of single samples |
//! | `sizes.rs` | Writes sizes that depend on the number of samples |

mod in_place;
mod mixing;
mod repeats;
mod reshapes;
mod sizes;
mod stacked;

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, anyhow, ensure};
use qat_graph::Dim::Known;
use qat_graph::operators::region;
use qat_graph::{BatchAxis, Builder, Extent, Facts, Graph, Node};

use crate::graph_analysis::reads_only_shape;
use crate::probe;
use crate::rewrite::with_nodes;

/// The factor by which the batch is grown. It is a prime, so that the grown size is unlikely to fit
/// by chance.
const GROWTH: usize = 7;

/// Returns the graph with a batch size that may vary. If the size must stay, it returns the graph
/// as it was, and a notice with the reason.
pub fn free(graph: &Graph) -> (Graph, Option<String>) {
    let unchanged = || (graph.clone(), None);
    let Some(extent) = common_first_extent(graph) else {
        return unchanged();
    };
    let is_declared_free = extent.size().is_none();
    let batch_size = extent.size().unwrap_or(1);
    let probe_at = |size| Some((size, probe::facts(graph, Some(batch_size), size)?));
    let Some((probe_size, base)) = probe::SIZES.into_iter().find_map(probe_at) else {
        return unchanged();
    };

    // Declaring the batch axis dynamic after the export leaves the 1 in the graph.
    let as_declared = if is_declared_free {
        probe::facts(graph, Some(GROWTH), probe_size)
    } else {
        None
    };
    // A graph that takes a longer first axis as it is may work along it on purpose.
    let takes_one_sample = batch_size == 1 && as_declared.is_none();
    let grows = |facts: Facts| {
        graph
            .output_names()
            .iter()
            .any(|name| facts[name].shape.first() != Some(&Known(1)))
    };
    if as_declared.is_some_and(grows) {
        return unchanged();
    }

    let fixed = if takes_one_sample {
        &with_batch_size(graph.clone(), &Extent::Fixed(1))
    } else {
        graph
    };
    match BatchRewriter::run(fixed, batch_size, probe_size, &base) {
        Ok(freed) => (freed, None),
        Err(_) if is_declared_free => unchanged(),
        // One image of `[3, height, width]` is no batch of three.
        Err(_) if batch_size > 1 && !has_batch_in_outputs(graph, &base, batch_size) => unchanged(),
        Err(reason) => {
            let effect = if batch_size == 1 {
                "batches run one sample at a time, which is slower"
            } else {
                "every batch must have that size"
            };
            let notice =
                format!("the model is tied to batch size {batch_size} ({reason:#}), so {effect}");
            (graph.clone(), Some(notice))
        }
    }
}

/// Whether the first axis of any output has this size.
fn has_batch_in_outputs(graph: &Graph, facts: &Facts, size: usize) -> bool {
    let mut outputs = graph.output_names().into_iter();
    outputs.any(|name| facts[name].shape.first() == Some(&Known(size)))
}

/// Returns the first axis of the inputs, if it is the batch axis of all, with one size.
fn common_first_extent(graph: &Graph) -> Option<&Extent> {
    let extents: Vec<&Extent> = graph
        .inputs
        .iter()
        .map(|info| info.shape.as_ref()?.first())
        .collect::<Option<_>>()?;
    let (first, others) = extents.split_first()?;
    let batch = BatchAxis::of(&graph.inputs)?;
    let is_first = (graph.inputs.iter()).all(|info| batch.position_in(info) == Some(0));
    (is_first && others.iter().all(|other| other.size() == first.size())).then_some(*first)
}

/// Declares this size for the first axis of every input and output.
fn with_batch_size(mut graph: Graph, size: &Extent) -> Graph {
    for info in graph.inputs.iter_mut().chain(&mut graph.outputs) {
        if let Some(first) = info.shape.as_mut().and_then(|shape| shape.first_mut()) {
            first.clone_from(size);
        }
    }
    graph
}

/// Where the samples are in a tensor: along `axis`, whose size is `outer` times the batch size
/// times what is left.
#[derive(Clone, Copy, PartialEq)]
struct Place {
    axis: usize,
    outer: usize,
}

impl Place {
    /// The place that the samples have in inputs and outputs.
    const FIRST: Self = Self { axis: 0, outer: 1 };
}

/// Copies a graph node by node, so that the copy takes any batch size.
struct BatchRewriter<'a> {
    /// The graph as it was.
    graph: &'a Graph,
    /// The batch size that it was exported at.
    batch_size: usize,
    /// Its facts as it declares them.
    declared: Facts,
    /// Its facts at its own batch size, with made-up sizes for the other axes that vary.
    base: &'a Facts,
    /// The facts of the copy so far at those sizes, with [`GROWTH`] times as many samples.
    grown: Facts,
    /// The place of the samples in each value that has them.
    places: HashMap<String, Place>,
    /// The values that are computed from the samples, and not only from their number.
    from_data: HashSet<String>,
    /// The nodes that are being written for one of the graph's.
    b: Builder,
    /// The nodes of the copy so far.
    nodes: Vec<Node>,
}

impl<'a> BatchRewriter<'a> {
    /// Returns the copy, or the reason why the batch size must stay. `probe_size` is the made-up
    /// size in `base`.
    fn run(
        graph: &'a Graph,
        batch_size: usize,
        probe_size: usize,
        base: &'a Facts,
    ) -> Result<Graph> {
        let inputs = || graph.inputs.iter().map(|info| info.name.clone());
        let declared = Facts::of(graph)?;
        let grown = probe::sources(graph, batch_size.checked_mul(GROWTH), probe_size);
        let mut rewriter = Self {
            graph,
            batch_size,
            declared,
            base,
            grown: grown.context("its inputs have no shapes")?,
            places: inputs().map(|name| (name, Place::FIRST)).collect(),
            from_data: inputs().collect(),
            b: Builder::beside(graph),
            nodes: Vec::new(),
        };
        for node in &graph.nodes {
            rewriter.b.enter(&node.outputs[0]);
            rewriter.add(node).with_context(|| node.describe())?;
        }
        for name in graph.output_names() {
            let is_first = rewriter.places.get(name) == Some(&Place::FIRST);
            ensure!(
                is_first && base[name].shape[0] == Known(batch_size),
                "the output '{name}' has no batch axis"
            );
        }
        let mut freed = with_batch_size(
            with_nodes(graph, rewriter.nodes),
            &Extent::Named("batch".into()),
        );
        freed.prune();
        Facts::of(&freed)?;
        Ok(freed)
    }

    /// Adds one of the graph's nodes to the copy: in place if it can be, and else on a stack.
    fn add(&mut self, source: &Node) -> Result<()> {
        let mut results = source.outputs.iter().filter_map(|name| self.base.get(name));
        ensure!(
            !region::is_marker(source) && results.all(|fact| fact.count().is_some()),
            "what it does depends on the values of its sample"
        );
        let reads_samples = source
            .inputs
            .iter()
            .any(|name| self.places.contains_key(name));
        if self.takes_one_sample() && reads_samples && reads_only_shape(source) {
            self.write_sizes_of_one_sample(source);
            return self.keep_written();
        }
        let node_count = self.nodes.len();
        let Err(reason) = self.add_in_place(source) else {
            return Ok(());
        };
        // Undo what that attempt has written.
        self.nodes.truncate(node_count);
        self.b.take_nodes();
        if self.takes_one_sample() && self.add_stacked(source).is_ok() {
            Ok(())
        } else {
            Err(reason)
        }
    }

    /// Whether the graph takes exactly one sample. Whatever it computes then belongs to that
    /// sample, and can be done for each.
    fn takes_one_sample(&self) -> bool {
        self.declared[&self.graph.inputs[0].name].shape[0] == Known(1)
    }

    /// Moves the nodes that have been written to the copy, if they take the grown batch.
    fn keep_written(&mut self) -> Result<()> {
        for node in self.b.take_nodes() {
            self.grown
                .infer(&node)
                .map_err(|_| anyhow!("its shapes fit one batch size only"))?;
            self.nodes.push(node);
        }
        Ok(())
    }

    /// Whether a value has the same elements at both batch sizes, or is unknown at both.
    fn ignores_batch_size(&self, name: &str) -> bool {
        self.base.value(name) == self.grown.value(name)
    }
}

#[cfg(test)]
mod tests {
    use qat_graph::Tensor;

    use super::*;
    use crate::testing::{graph, node, weights};

    /// Frees a graph whose input is `[1, 4, 6]`. Returns the notice, and the output's shape at
    /// batch 5.
    fn freed(nodes: &[Node]) -> (Option<String>, Option<Vec<usize>>) {
        let shapes: [(_, &[i64]); 6] = [
            ("flat", &[1, -1]),
            ("rows", &[4, 6]),
            ("heads", &[4, 2, 3]),
            ("back", &[4, 1, 6]),
            ("whole", &[1, 4, 6]),
            ("zero", &[0]),
        ];
        let mut constants = shapes
            .map(|(name, values)| (name, Tensor::vector(values)))
            .to_vec();
        constants.extend([("w", weights(&[6, 6])), ("token", weights(&[1, 1, 6]))]);
        let mut source = graph(&[4, 6], &constants, nodes);
        source.inputs[0].shape.as_mut().unwrap()[0] = Extent::Fixed(1);
        let (graph, notice) = free(&source);
        let facts = graph.inputs[0]
            .accepts(&[5, 4, 6])
            .then(|| probe::facts(&graph, Some(5), 0).unwrap());
        (notice, facts.map(|facts| facts["y"].sizes().unwrap()))
    }

    #[test]
    fn baked_sizes_and_tokens_follow_the_batch() {
        assert_eq!(
            freed(&[node("y = Reshape x flat")]),
            (None, Some(vec![5, 24]))
        );
        assert_eq!(
            freed(&[node("y = Concat token x").with("axis", 1)]),
            (None, Some(vec![5, 5, 6]))
        );
        let through_rows = ["r = Squeeze x zero", "p = Gemm r w", "y = Reshape p whole"];
        assert_eq!(freed(&through_rows.map(node)), (None, Some(vec![5, 4, 6])));
    }

    #[test]
    fn a_token_that_was_repeated_for_a_larger_batch_follows_it_too() {
        let constants = [
            ("token", weights(&[1, 6])),
            ("pair", Tensor::vector(&[2, 1, 6])),
        ];
        let nodes = [
            node("tokens = Expand token pair"),
            node("y = Concat tokens x").with("axis", 1),
        ];
        let (graph, notice) = free(&with_batch_size(
            graph(&[4, 6], &constants, nodes),
            &Extent::Fixed(2),
        ));
        assert_eq!(
            (
                notice,
                probe::facts(&graph, Some(3), 0).unwrap()["y"]
                    .sizes()
                    .unwrap()
            ),
            (None, vec![3, 5, 6])
        );
    }

    #[test]
    fn samples_are_followed_where_the_sequence_comes_first() {
        let swap = |text| node(text).with("perm", vec![1, 0, 2]);
        let middle = [
            "r = Reshape t rows",
            "p = Gemm r w",
            "h = Reshape p heads",
            "s = Softmax h",
            "u = Reshape s back",
        ];
        let nodes = [
            &[swap("t = Transpose x")],
            &middle.map(node)[..],
            &[swap("y = Transpose u")],
        ]
        .concat();
        assert_eq!(freed(&nodes), (None, Some(vec![5, 4, 6])));
    }

    #[test]
    fn a_graph_that_would_mix_samples_keeps_its_batch_size() {
        for nodes in [
            vec![
                node("m = ReduceMean x").with("keepdims", 0),
                node("y = Sub x m"),
            ],
            vec![node("y = CumSum x zero")],
        ] {
            let (notice, shape) = freed(&nodes);
            assert!(
                shape.is_none()
                    && notice
                        .unwrap()
                        .starts_with("the model is tied to batch size 1")
            );
        }
    }
}
