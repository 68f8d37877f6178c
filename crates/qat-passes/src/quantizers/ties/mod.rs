//! The ties between scales that deployment engines need in order to fuse, and which scales can be
//! learned.
//!
//! Scales that must stay equal become one tensor. An int32 bias whose scale is its layer's input
//! scale times its weight scale gets a FakeQuant per layer, which derives that scale if the others
//! are learned.

mod biases;
mod groups;
mod pinned;

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use indexmap::IndexSet;
use qat_graph::{DType, Graph, UseDef};

use super::fuse::Fused;
use super::{Origin, Quantizer};
use crate::rewrite::{Check, Patch, rewrite};
use groups::ScaleGroups;

/// What export needs in order to keep the ties.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ties {
    /// Tensors of the source, each with the scale whose value it takes.
    pub scale_copies: Vec<(String, String)>,
    /// The biases whose scales follow from those of their layers.
    pub biases: Vec<BiasTie>,
    /// The zero points that may change.
    pub zero_points: Vec<FreeZeroPoint>,
}

/// An int32 bias whose scale is the product of its layer's input scale and weight scale.
#[derive(Clone, Debug, PartialEq)]
pub struct BiasTie {
    /// The output of the bias's DequantizeLinear.
    pub dequantized: String,
    /// The first output of the node that reads it.
    pub reader: String,
    /// The name of the scale of the layer's input.
    pub input_scale: String,
    /// The name of the scale of the layer's weight.
    pub weight_scale: String,
    /// A further factor of the product: 1, or Gemm's `beta`.
    pub factor: f32,
}

/// The zero point of the quantizers that share a learned scale.
#[derive(Clone, Debug, PartialEq)]
pub struct FreeZeroPoint {
    /// The name of the scale that the quantizers share.
    pub scale: String,
    /// The constants of the source that hold the zero point.
    pub copies: Vec<String>,
}

/// A fused graph in which scales that must stay equal are one tensor.
pub struct Tied {
    /// The graph, in which each tied bias has a FakeQuant for each layer that reads it.
    pub graph: Graph,
    /// The quantizers, with the names that their scales have in `graph`.
    pub quantizers: Vec<Quantizer>,
    /// What export needs in order to keep the ties.
    pub ties: Ties,
    /// The scales that may change, and that the caller chose to learn.
    pub learned: Vec<String>,
    /// The scales that must not grow, because the top of their range stands for a Clip that was
    /// deleted.
    pub capped: HashSet<String>,
}

/// What export can change.
pub struct Limits<'a> {
    /// The constants that must keep their values.
    pub fixed: HashSet<&'a str>,
    /// The name in the source of each value whose node export can rewire.
    pub source_names: &'a HashMap<String, String>,
}

/// The graph before and after fusion, indexed for the search for ties.
struct Graphs<'a> {
    source: UseDef<'a>,
    fused: UseDef<'a>,
    quantizers: &'a [Quantizer],
    /// The quantizers, by the names of their outputs.
    by_output: HashMap<&'a str, &'a Quantizer>,
}

/// Ties the scales of a fused graph, and chooses those to learn among the ones that `learn`
/// accepts. `source` is the graph before fusion.
pub fn tie_scales(
    fused: &Fused,
    source: &Graph,
    limits: &Limits,
    learn: impl Fn(&str) -> bool,
) -> Result<Tied> {
    let graphs = Graphs {
        source: UseDef::new(source),
        fused: UseDef::new(&fused.graph),
        quantizers: &fused.quantizers,
        by_output: fused
            .quantizers
            .iter()
            .map(|quantizer| (quantizer.output.as_str(), quantizer))
            .collect(),
    };
    let groups = ScaleGroups::find(&graphs);
    let all_biases = biases::find_ties(&graphs, &groups);

    let mut pinned = pinned::pinned_scales(&graphs, &groups, &all_biases, &limits.fixed);
    let (mut biases, rigid): (Vec<_>, Vec<_>) = all_biases
        .into_iter()
        .partition(|tie| can_maintain(tie, &graphs, &pinned, limits));
    // A tie that export could not maintain holds as long as neither scale moves.
    pinned.extend(
        rigid
            .iter()
            .flat_map(|tie| [tie.input_scale.as_str(), &tie.weight_scale]),
    );
    pinned.extend(
        groups
            .followers()
            .filter(|copy| !learn(copy))
            .map(|copy| groups.leader(copy)),
    );

    let with_leader = |quantizer: &Quantizer| Quantizer {
        scale: groups.leader(&quantizer.scale).into(),
        ..quantizer.clone()
    };
    let quantizers: Vec<Quantizer> = fused.quantizers.iter().map(with_leader).collect();
    let learned: IndexSet<&str> = quantizers
        .iter()
        .filter(|quantizer| quantizer.spec.dtype != DType::Int32)
        .map(|quantizer| quantizer.scale.as_str())
        .filter(|scale| !pinned.contains(scale) && learn(scale))
        .collect();
    let graph = write_ties(&graphs, &groups, &biases, &learned)?;

    let learned = learned.into_iter().map(str::to_owned).collect();
    let capped = quantizers
        .iter()
        .filter(|quantizer| pinned::stands_for_clip(&graphs.fused, quantizer))
        .map(|quantizer| quantizer.scale.clone())
        .collect();
    for tie in &mut biases {
        tie.reader = limits.source_names[&tie.reader].clone();
    }
    let scale_copies = groups
        .followers()
        .map(|copy| (copy.to_owned(), groups.leader(copy).to_owned()))
        .collect();
    let ties = Ties {
        scale_copies,
        biases,
        zero_points: Vec::new(),
    };
    Ok(Tied {
        graph,
        quantizers,
        ties,
        learned,
        capped,
    })
}

/// Whether export can give a tied bias new integers and a new scale, and rewire its reader.
fn can_maintain(tie: &BiasTie, graphs: &Graphs, pinned: &HashSet<&str>, limits: &Limits) -> bool {
    let Some(bias) = graphs.by_output.get(tie.dequantized.as_str()) else {
        return false;
    };
    bias.origin == Origin::IntegerWeight
        && !pinned.contains(tie.weight_scale.as_str())
        && !limits.fixed.contains(bias.tensor.as_str())
        && !limits.fixed.contains(bias.scale.as_str())
        && limits.source_names.get(&tie.dequantized) == Some(&tie.dequantized)
        && limits.source_names.contains_key(&tie.reader)
}

/// Points each FakeQuant at the leader of its scale's group, and gives each reader of a tied bias a
/// FakeQuant of its own.
fn write_ties(
    graphs: &Graphs,
    groups: &ScaleGroups,
    ties: &[BiasTie],
    learned: &IndexSet<&str>,
) -> Result<Graph> {
    let mut by_reader = HashMap::<&str, Vec<&BiasTie>>::new();
    for tie in ties {
        by_reader.entry(&tie.reader).or_default().push(tie);
    }
    let mut graph = rewrite(graphs.fused.graph, Check::ByInference, |old, b| {
        let mut node = old.clone();
        if node.is("qat.FakeQuant") {
            node.inputs[1] = groups.leader(&node.inputs[1]).into();
        }
        for tie in by_reader
            .get(node.outputs[0].as_str())
            .into_iter()
            .flatten()
        {
            let bias = graphs.by_output[tie.dequantized.as_str()];
            let is_derived = learned.contains(tie.input_scale.as_str())
                || learned.contains(tie.weight_scale.as_str());
            let scale = match graphs.source.graph.constant(&bias.scale) {
                Some(stored) if is_derived => biases::write_derived_scale(tie, stored, b),
                _ => groups.leader(&bias.scale).to_owned(),
            };
            let own_bias = biases::write_fake_quant(bias, &scale, b);
            for input in node
                .inputs
                .iter_mut()
                .filter(|input| **input == tie.dequantized)
            {
                input.clone_from(&own_bias);
            }
        }
        Ok((node.inputs != old.inputs).then_some(Patch::Replace(node)))
    })?;
    graph.prune();
    Ok(graph)
}

#[cfg(test)]
mod tests {
    use qat_graph::Tensor;

    use super::*;
    use crate::quantizers::{fuse, resolve_zero_points};
    use crate::testing::{graph, node, producer, quantized_layer};

    fn tied(graph: &Graph) -> Tied {
        let resolved = resolve_zero_points(graph).unwrap();
        let source_names = graph
            .defined_names()
            .map(|name| (name.to_owned(), name.to_owned()))
            .collect();
        let limits = Limits {
            fixed: resolved.fixed_scales.iter().map(String::as_str).collect(),
            source_names: &source_names,
        };
        tie_scales(&fuse(&resolved).unwrap(), &resolved.graph, &limits, |_| {
            true
        })
        .unwrap()
    }

    /// Ties a graph that quantizes `x` with the scale `a`, applies `middle`, and quantizes that
    /// with `b`. The two scales are equal.
    fn around(middle: &str) -> Tied {
        let nodes = [
            node("q1 = QuantizeLinear x a"),
            node("d1 = DequantizeLinear q1 a"),
            node(middle),
            node("q2 = QuantizeLinear m b"),
            node("y = DequantizeLinear q2 b"),
        ];
        tied(&graph(
            &[4],
            &[("a", Tensor::scalar(0.1)), ("b", Tensor::scalar(0.1))],
            nodes,
        ))
    }

    #[test]
    fn a_bias_scale_that_is_the_product_is_derived_and_any_other_stays() {
        let Tied {
            graph,
            ties,
            learned,
            ..
        } = tied(&quantized_layer());
        assert_eq!(learned, ["x_scale", "w_scale"]);
        assert_eq!(
            (
                ties.biases[0].input_scale.as_str(),
                ties.biases[0].weight_scale.as_str()
            ),
            ("x_scale", "w_scale")
        );
        assert!(graph.constant("b_scale").is_none());

        let mut unrelated = quantized_layer();
        unrelated.set_constant("b_scale", Tensor::from_f32(&[2], vec![0.3, 0.3]));
        let Tied {
            graph,
            ties,
            learned,
            ..
        } = tied(&unrelated);
        assert_eq!((ties.biases.len(), learned.len()), (0, 2));
        assert_eq!(producer(&graph, "bd").inputs[1], "b_scale");
    }

    #[test]
    fn equal_scales_around_a_move_become_one() {
        let moved = around("m = Flatten d1");
        assert_eq!(
            (moved.learned, moved.ties.scale_copies),
            (vec!["a".into()], vec![("b".into(), "a".into())])
        );
        assert_eq!(around("m = Tanh d1").learned, ["a", "b"]);
    }

    #[test]
    fn a_softmax_range_and_a_scale_with_another_use_are_not_learned() {
        assert_eq!(around("m = Softmax d1").learned, ["a"]);
        assert_eq!(around("m = Mul d1 a").learned, ["b"]);
    }
}
