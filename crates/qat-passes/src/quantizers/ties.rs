//! The ties between scales that deployment engines need in order to fuse, and which scales can be learned.
//!
//! Scales that must stay equal become one tensor. An int32 bias whose scale is its layer's input scale times its
//! weight scale gets a FakeQuant per layer, which derives that scale if the others are learned.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use indexmap::{IndexMap, IndexSet};
use qat_graph::operators::moves_elements;
use qat_graph::{Builder, DType, Graph, Links, Node, QuantSpec, QuantSpecExt, Tensor};
use serde::{Deserialize, Serialize};

use super::{FreeZeroPoint, Fused, LINEAR, Origin, Quantizer, scale_names};
use crate::rewrite::rewrite_nodes;

/// What export needs in order to keep the ties. Part of the artifact format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ties {
    /// Tensors of the source, each with the scale whose value it takes.
    pub scale_copies: Vec<(String, String)>,
    pub biases: Vec<BiasTie>,
    #[serde(default)]
    pub zero_points: Vec<FreeZeroPoint>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BiasTie {
    /// The output of the bias's DequantizeLinear.
    pub dequantized: String,
    /// The first output of the node that reads it.
    pub reader: String,
    pub input_scale: String,
    pub weight_scale: String,
    /// 1, or Gemm's `beta`.
    pub factor: f32,
}

pub struct Tied {
    pub graph: Graph,
    /// With the names that their scales have in `graph`.
    pub quantizers: Vec<Quantizer>,
    pub ties: Ties,
    /// The scales that `learn` chose.
    pub learned: Vec<String>,
    /// Those of them that must not grow, because the top of their range stands for a Clip that was deleted.
    pub capped: HashSet<String>,
}

/// What export can change.
pub struct Limits<'a> {
    /// The constants that must keep their values.
    pub fixed: HashSet<&'a str>,
    /// The name in the source of each value whose node export can rewire.
    pub source_names: &'a HashMap<String, String>,
}

/// `source` is the graph before fusion.
pub fn tie_scales(fused: &Fused, source: &Graph, limits: &Limits, learn: impl Fn(&str) -> bool) -> Result<Tied> {
    let links = Links::new(&fused.graph);
    let by_output = fused.quantizers.iter().map(|quantizer| (quantizer.output.as_str(), quantizer)).collect();
    let mut finder = Finder { links: &links, source: Links::new(source), by_output, leaders: IndexMap::new() };
    finder.join_equal_scales(&fused.quantizers);
    let biases: Vec<_> = source.nodes.iter().flat_map(|node| finder.bias_ties(node)).collect();
    let mut pinned = finder.pinned_scales(&fused.quantizers, &biases, &limits.fixed);
    // A tie that export could not maintain holds as long as neither scale moves.
    let (mut biases, rigid): (Vec<_>, Vec<_>) = biases.into_iter().partition(|tie: &BiasTie| {
        let Some(bias) = finder.by_output.get(tie.dequantized.as_str()) else { return false };
        bias.origin == Origin::IntegerWeight
            && !pinned.contains(tie.weight_scale.as_str())
            && [&bias.tensor, &bias.scale].iter().all(|name| !limits.fixed.contains(name.as_str()))
            && limits.source_names.get(&tie.dequantized) == Some(&tie.dequantized)
            && limits.source_names.contains_key(&tie.reader)
    });
    pinned.extend(rigid.iter().flat_map(|tie| [tie.input_scale.as_str(), &tie.weight_scale]));
    pinned.extend(finder.leaders.keys().filter(|copy| !learn(copy)).map(|copy| finder.leader(copy)));

    let quantizers: Vec<Quantizer> =
        fused.quantizers.iter().map(|q| Quantizer { scale: finder.leader(&q.scale).into(), ..q.clone() }).collect();
    let candidates = quantizers.iter().filter(|q| q.spec.dtype != DType::Int32).map(|q| q.scale.as_str());
    let learned: IndexSet<&str> = candidates.filter(|scale| !pinned.contains(scale) && learn(scale)).collect();

    let mut by_reader = HashMap::<&str, Vec<&BiasTie>>::new();
    biases.iter().for_each(|tie| by_reader.entry(&tie.reader).or_default().push(tie));
    let mut graph = rewrite_nodes(&fused.graph, |node, b| {
        let mut node = node.clone();
        if node.is("qat.FakeQuant") {
            node.inputs[1] = finder.leader(&node.inputs[1]).into();
        }
        for tie in by_reader.get(node.outputs[0].as_str()).into_iter().flatten() {
            let is_derived = learned.contains(tie.input_scale.as_str()) || learned.contains(tie.weight_scale.as_str());
            let own = finder.write_tied_bias(tie, is_derived, b);
            node.inputs.iter_mut().filter(|name| **name == tie.dequantized).for_each(|name| name.clone_from(&own));
        }
        b.push(node);
        Ok(())
    })?;
    graph.prune();
    let copies = finder.leaders.keys().map(|&copy| (copy.to_owned(), finder.leader(copy).to_owned()));
    let learned = learned.into_iter().map(str::to_owned).collect();
    let capped =
        quantizers.iter().filter(|quantizer| finder.stands_for_clip(quantizer)).map(|q| q.scale.clone()).collect();
    biases.iter_mut().for_each(|tie| tie.reader = limits.source_names[&tie.reader].clone());
    Ok(Tied {
        graph,
        ties: Ties { scale_copies: copies.collect(), biases, zero_points: Vec::new() },
        quantizers,
        learned,
        capped,
    })
}

struct Finder<'a> {
    links: &'a Links<'a>,
    source: Links<'a>,
    by_output: HashMap<&'a str, &'a Quantizer>,
    /// A forest in which each scale points toward the one that stands for its group.
    leaders: IndexMap<&'a str, &'a str>,
}

impl<'a> Finder<'a> {
    fn leader<'n>(&self, mut scale: &'n str) -> &'n str
    where
        'a: 'n,
    {
        while let Some(next) = self.leaders.get(scale) {
            scale = next;
        }
        scale
    }

    /// Joins the groups of two scales, if they hold the same numbers.
    fn join(&mut self, first: &'a str, second: &'a str) {
        let (first, second) = (self.leader(first), self.leader(second));
        let values = self.source.graph.constant(first).zip(self.source.graph.constant(second));
        if first != second && values.is_some_and(|(a, b)| a.bytes() == b.bytes() && (a.len() == 1 || a == b)) {
            self.leaders.insert(second, first);
        }
    }

    /// The quantizer that a value last went through, if it has only been moved since.
    fn quantizer_before(&self, name: &'a str) -> Option<&'a Quantizer> {
        self.by_output.get(before_moves(self.links, name)).copied()
    }

    /// The scale that last dequantized a value, if it has only been moved since. Its DQ need not have been fused.
    fn scale_before(&self, name: &'a str) -> Option<&'a str> {
        let maker = self.source.producer(before_moves(&self.source, name));
        maker.filter(|node| node.is("DequantizeLinear"))?.input(1)
    }

    fn join_equal_scales(&mut self, quantizers: &'a [Quantizer]) {
        let mut by_weight = HashMap::new();
        for quantizer in quantizers.iter().filter(|quantizer| quantizer.spec.dtype != DType::Int32) {
            let before = match quantizer.origin {
                Origin::IntegerWeight => Some(*by_weight.entry(&quantizer.tensor).or_insert(quantizer)),
                _ => self.quantizer_before(&quantizer.tensor),
            };
            if let Some(before) = before {
                self.join(&before.scale, &quantizer.scale);
            }
            quantizer.scale_copies.iter().for_each(|copy| self.join(&quantizer.scale, copy));
        }
    }

    /// The layers in which this node of the source gives an int32 bias with the product scale.
    fn bias_ties(&self, bias: &'a Node) -> Vec<BiasTie> {
        let zero_point = bias.input(2).and_then(|name| self.source.graph.constant(name));
        if !bias.is("DequantizeLinear") || zero_point.is_none_or(|value| value.dtype() != DType::Int32) {
            return Vec::new();
        }
        let tie = |&(reader, index): &(&'a Node, usize)| {
            let (mut user, mut index) = (reader, index);
            while moves_elements(user) || user.is("Cast") {
                (user, index) = *self.source.readers(&user.outputs[0]).first()?;
            }
            // The bias is the third input of a layer, or is added to a layer's output.
            let layer = match (user.is("Add"), index) {
                (true, _) => {
                    let quantizes = |node: &Node| node.is_any(&LINEAR) || node.is_any(&["Identity", "Cast", "Clip"]);
                    self.source.producer(self.source.trace_back(&user.inputs[1 - index], quantizes).0)?
                }
                (false, 2) => user,
                _ => return None,
            };
            let (input, weight) = (self.scale_before(layer.input(0)?)?, self.scale_before(layer.input(1)?)?);
            let [x, w, b] = [input, weight, &bias.inputs[1]].map(|scale| self.source.graph.constant(scale));
            let (x, w, b) = (x?, w?, b?);
            let factors = [1.0, layer.float("beta").unwrap_or(1.0)];
            Some(BiasTie {
                dequantized: bias.outputs[0].clone(),
                reader: reader.outputs[0].clone(),
                input_scale: self.leader(input).into(),
                weight_scale: self.leader(weight).into(),
                factor: factors.into_iter().find(|&factor| is_product(x, w, factor, b))?,
            })
        };
        self.source.readers(&bias.outputs[0]).iter().filter_map(tie).collect()
    }

    /// The groups whose value must not change.
    fn pinned_scales(&self, quantizers: &'a [Quantizer], ties: &[BiasTie], fixed: &HashSet<&str>) -> HashSet<&'a str> {
        let tied: HashSet<_> = ties.iter().map(|tie| (tie.dequantized.as_str(), tie.reader.as_str())).collect();
        let is_spelled_out = |scale: &&str| {
            self.links.readers(scale).iter().any(|(reader, index)| !reader.is("qat.FakeQuant") || *index != 1)
        };
        let mut pinned: HashSet<_> =
            scale_names(self.source.graph).filter(is_spelled_out).map(|scale| self.leader(scale)).collect();
        for quantizer in quantizers {
            let is_tied = |(reader, _): &(&Node, usize)| tied.contains(&(&quantizer.output, &reader.outputs[0]));
            let is_free_int32 =
                quantizer.spec.dtype == DType::Int32 && !self.links.readers(&quantizer.output).iter().all(is_tied);
            let integers = (quantizer.origin == Origin::IntegerWeight).then_some(&quantizer.tensor);
            let mut written = [&quantizer.scale].into_iter().chain(&quantizer.scale_copies).chain(integers);
            if is_free_int32 || self.has_fixed_range(quantizer) || written.any(|name| fixed.contains(name.as_str())) {
                pinned.insert(self.leader(&quantizer.scale));
            }
        }
        pinned
    }

    /// Engines give a quantized Softmax the range 0 to 1, and Qualcomm's fix that of a 16-bit Sigmoid or Tanh too.
    fn has_fixed_range(&self, quantizer: &'a Quantizer) -> bool {
        let (origin, _) = self.links.trace_back(&quantizer.tensor, |node| moves_elements(node) || is_barrier(node));
        let Some(maker) = self.links.producer(origin) else { return false };
        let is_prescribed = |scale: &Tensor| [[2f32.powi(-16)], [2f32.powi(-15)]].iter().any(|v| *scale.to_f32() == *v);
        maker.is("Softmax")
            || maker.is_any(&["Sigmoid", "Tanh"])
                && self.links.graph.constant(&quantizer.scale).is_some_and(is_prescribed)
    }

    /// Whether a layer's output is quantized from exactly 0 to a whole number, as after ReLU6.
    fn stands_for_clip(&self, quantizer: &'a Quantizer) -> bool {
        let constant =
            |name| self.links.graph.constant(name).filter(|value| value.len() == 1).map(|value| value.to_f32()[0]);
        let (Some(scale), Some(zero_point)) = (constant(&quantizer.scale), constant(&quantizer.zero_point)) else {
            return false;
        };
        let (top, layers) = (
            scale * (quantizer.spec.max - zero_point),
            ["Conv", "ConvTranspose", "Gemm", "MatMul", "Add", "BatchNormalization"],
        );
        let (origin, _) = self.links.trace_back(&quantizer.tensor, is_barrier);
        let follows_layer = self.links.producer(origin).is_some_and(|node| node.is_any(&layers));
        follows_layer && zero_point == quantizer.spec.min && top <= 32.5 && (top - top.round()).abs() < 1e-5 * top
    }

    /// The FakeQuant never clips: if the bias outgrows int32, export widens the weight's scale instead.
    fn write_tied_bias(&self, tie: &BiasTie, is_derived: bool, b: &Builder) -> String {
        let bias = self.by_output[tie.dequantized.as_str()];
        let mut scale = self.leader(&bias.scale).to_owned();
        if let (true, Some(stored)) = (is_derived, self.source.graph.constant(&bias.scale)) {
            let flat = |scale: &str| b.reshape(&b.op("qat.StopGradient", &[scale]), &b.ints(&[-1]));
            let product = b.scaled(&b.mul(&flat(&tie.input_scale), &flat(&tie.weight_scale)), tie.factor);
            let normal = b.op("Clip", &[&product, &b.float(f32::MIN_POSITIVE)]);
            scale =
                b.reshape(&b.op("Expand", &[&normal, &b.indices([stored.len()])]), &b.indices(stored.shape().to_vec()));
        }
        let attributes = QuantSpec { min: f32::MIN, max: f32::MAX, ..bias.spec }.to_attributes();
        b.multi("qat.FakeQuant", &[&bias.tensor, &scale, &bias.zero_point], &attributes, 1).remove(0)
    }
}

/// Whether the node is a Sum of one input. It changes nothing, but no engine's optimizer looks through it.
pub fn is_barrier(node: &Node) -> bool {
    node.is("Sum") && node.inputs.len() == 1
}

/// Goes back through the operators whose output can share its input's quantizer.
fn before_moves<'a>(links: &Links<'a>, mut name: &'a str) -> &'a str {
    let passes = |node: &&Node| {
        moves_elements(node) || is_barrier(node) || node.is_any(&["AveragePool", "Resize", "Pad", "Relu"])
    };
    while let Some(node) = links.producer(name).filter(passes) {
        name = &node.inputs[0];
    }
    name
}

fn is_product(input: &Tensor, weight: &Tensor, factor: f32, bias: &Tensor) -> bool {
    // A float16 model stores each of the three scales to 11 bits, and a subnormal one to fewer.
    let is_half = [input, weight].iter().all(|scale| scale.cast(DType::Float16).cast(DType::Float32) == **scale);
    let (relative, absolute) = if is_half { (1e-3, 6e-8) } else { (1e-5, 0.0) };
    let (input, weight) = (input.to_f32(), weight.to_f32());
    let is_close =
        |(&bias, &weight): (&f32, &f32)| (input[0] * weight * factor - bias).abs() <= relative * bias + absolute;
    input.len() == 1
        && [1, bias.len()].contains(&weight.len())
        && bias.to_f32().iter().zip(weight.iter().cycle()).all(is_close)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::quantizers::{fuse, resolve_zero_points};
    use crate::testing::{graph, node, producer, quantized_layer};

    fn tied(graph: &Graph) -> Tied {
        let resolved = resolve_zero_points(graph).unwrap();
        let source_names = graph.defined_names().map(|name| (name.to_owned(), name.to_owned())).collect();
        let limits =
            Limits { fixed: resolved.fixed_scales.iter().map(String::as_str).collect(), source_names: &source_names };
        tie_scales(&fuse(&resolved).unwrap(), &resolved.graph, &limits, |_| true).unwrap()
    }

    /// `x`, quantized with the scale `a`, through `middle`, and quantized with `b`. The two scales are equal.
    fn around(middle: &str) -> Tied {
        let nodes = [
            node("q1 = QuantizeLinear x a"),
            node("d1 = DequantizeLinear q1 a"),
            node(middle),
            node("q2 = QuantizeLinear m b"),
            node("y = DequantizeLinear q2 b"),
        ];
        tied(&graph(&[4], &[("a", Tensor::scalar(0.1)), ("b", Tensor::scalar(0.1))], nodes))
    }

    #[test]
    fn a_bias_scale_that_is_the_product_is_derived_and_any_other_stays() {
        let Tied { graph, ties, learned, .. } = tied(&quantized_layer());
        assert_eq!(learned, ["x_scale", "w_scale"]);
        assert_eq!((ties.biases[0].input_scale.as_str(), ties.biases[0].weight_scale.as_str()), ("x_scale", "w_scale"));
        assert!(graph.constant("b_scale").is_none());

        let mut unrelated = quantized_layer();
        unrelated.set_constant("b_scale", Tensor::from_f32(&[2], vec![0.3, 0.3]));
        let Tied { graph, ties, learned, .. } = tied(&unrelated);
        assert_eq!((ties.biases.len(), learned.len()), (0, 2));
        assert_eq!(producer(&graph, "bd").inputs[1], "b_scale");
    }

    #[test]
    fn equal_scales_around_a_move_become_one() {
        let moved = around("m = Flatten d1");
        assert_eq!((moved.learned, moved.ties.scale_copies), (vec!["a".into()], vec![("b".into(), "a".into())]));
        assert_eq!(around("m = Tanh d1").learned, ["a", "b"]);
    }

    #[test]
    fn a_softmax_range_and_a_scale_with_another_use_are_not_learned() {
        assert_eq!(around("m = Softmax d1").learned, ["a"]);
        assert_eq!(around("m = Mul d1 a").learned, ["b"]);
    }
}
