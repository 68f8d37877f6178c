//! Replaces every QuantizeLinear and DequantizeLinear.
//!
//! A pair that agrees becomes one FakeQuant, and so does a lone DQ on constant integers, which turn into a float
//! master weight. Anything else is spelled out around a FakeQuant with a scale of 1, which yields the levels.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use indexmap::{IndexMap, IndexSet};
use qat_graph::operators::moves_elements;
use qat_graph::operators::quantize::{linear_spec, spread};
use qat_graph::{Builder, DType, Facts, Graph, Links, Node, QuantSpec, QuantSpecExt, Tensor};

use super::float_levels::FloatLevels;
use super::trace::Trace;
use super::{LINEAR, Origin, Quantizer, WithZeroPoints};
use crate::rewrite::rewrite_nodes;

#[derive(Clone)]
pub struct Fused {
    pub graph: Graph,
    pub quantizers: Vec<Quantizer>,
    /// One line for each place where the model computes with quantized integers, which no gradient can cross.
    pub integer_paths: Vec<String>,
    /// The integer constants that are dequantized but got no float master, and so cannot train.
    pub without_master: Vec<String>,
}

pub fn fuse(resolved: &WithZeroPoints) -> Result<Fused> {
    let source = &resolved.graph;
    let (facts, links) = (Facts::of(source)?, Links::new(source));
    let mut traces = IndexMap::new();
    for node in source.nodes.iter().filter(|node| node.is("DequantizeLinear")) {
        traces.insert(node.outputs[0].as_str(), (node, Trace::of(node, &links, &facts)?));
    }
    let mut fuser = Fuser {
        masters: masters(&traces, &links),
        created: &resolved.created,
        facts: &facts,
        links: &links,
        quantizers: Vec::new(),
        by_source: HashMap::new(),
        floats: FloatLevels::default(),
    };

    let mut integer_paths = IndexSet::new();
    let mut graph = rewrite_nodes(source, |node, b| {
        if let Some((_, trace)) = traces.get(node.outputs[0].as_str()) {
            if let Some(maker) = links.producer(trace.source).filter(|_| fuser.floats.is_lost(trace.source)) {
                integer_paths.insert(format!("{} computes with quantized integers", maker.describe()));
            }
            fuser.dequantize(node, trace, b)?;
        } else if node.is("QuantizeLinear") {
            let side = fuser.side(node)?;
            let levels = fuser.levels(&side, b);
            b.define(&node.outputs[0], &b.cast(&levels, side.spec.dtype));
            fuser.floats.start(&node.outputs[0], levels);
        } else {
            fuser.floats.follow(node, &facts, b);
            b.push(node.clone());
        }
        Ok(())
    })?;

    for (name, side) in &fuser.masters {
        let [levels, scale, zero_point] =
            [name, side.scale, side.zero_point].map(|name| &source.initializers[name].tensor);
        graph.set_constant(name, side.spec.dequantize(levels, scale, zero_point));
    }
    for name in source.nodes.iter().filter(|node| node.is_any(&LINEAR)).map(|node| &node.inputs[2]) {
        if let Some(stored) = graph.initializers.get_mut(name) {
            stored.tensor = stored.tensor.cast(stored.tensor.dtype().widened());
        }
    }
    graph.prune();
    let roots = traces.values().map(|(_, trace)| links.trace_back(trace.source, |node| !node.is_any(&LINEAR)).0);
    let is_integer_table = |name: &&str| graph.constant(name).is_some_and(|t| t.len() > 1 && !t.dtype().is_float());
    let without_master = roots.filter(is_integer_table).map(str::to_owned).collect();
    let (mut unlisted, mut quantizers) = (graph.defined_names().collect::<HashSet<_>>(), fuser.quantizers);
    quantizers.retain(|quantizer| unlisted.remove(quantizer.output.as_str()));
    Ok(Fused { graph, quantizers, integer_paths: integer_paths.into_iter().collect(), without_master })
}

/// How a float tensor becomes levels.
#[derive(Clone, Copy)]
struct Side<'a> {
    x: &'a str,
    scale: &'a str,
    zero_point: &'a str,
    spec: QuantSpec,
}

impl<'a> Side<'a> {
    fn new(x: &'a str, node: &'a Node, spec: QuantSpec) -> Self {
        Self { x, scale: &node.inputs[1], zero_point: &node.inputs[2], spec }
    }
}

/// The integer constants that only DequantizeLinear reads, each with the first quantizer that does.
fn masters<'a>(traces: &IndexMap<&str, (&'a Node, Trace<'a>)>, links: &Links<'a>) -> IndexMap<&'a str, Side<'a>> {
    let mut masters = IndexMap::new();
    for (node, Trace { source, spec, .. }) in traces.values() {
        let is_stored =
            [*source, &node.inputs[1], &node.inputs[2]].iter().all(|name| links.graph.constant(name).is_some());
        let only_dequantized = || {
            let readers = links.readers_past(source, |node| moves_elements(node) || node.is_any(&["Clip", "Cast"]));
            readers.iter().all(|(reader, index)| match traces.get(reader.outputs[0].as_str()) {
                Some((_, trace)) => *index == 0 && trace.source == *source,
                None => reader.is_any(&["Shape", "Size"]),
            })
        };
        if let (true, Ok(whole)) = (is_stored && only_dequantized(), QuantSpec::per_tensor(spec.dtype)) {
            let unclipped = QuantSpec { min: whole.min, max: whole.max, ..*spec };
            masters.entry(*source).or_insert(Side::new(source, node, unclipped));
        }
    }
    masters
}

struct Fuser<'a> {
    facts: &'a Facts,
    links: &'a Links<'a>,
    created: &'a HashSet<String>,
    masters: IndexMap<&'a str, Side<'a>>,
    quantizers: Vec<Quantizer>,
    /// The quantizers made so far for the output of each QuantizeLinear.
    by_source: HashMap<&'a str, Vec<usize>>,
    floats: FloatLevels,
}

impl<'a> Fuser<'a> {
    fn side<'n>(&self, quantize: &'n Node) -> Result<Side<'n>> {
        Ok(Side::new(&quantize.inputs[0], quantize, linear_spec(&self.facts.site(quantize))?))
    }

    fn dequantize(&mut self, node: &Node, trace: &Trace<'a>, b: &Builder) -> Result<()> {
        let (own, y) = (Side::new(trace.source, node, trace.spec), &node.outputs[0]);
        let quantize = self.links.producer(trace.source).filter(|node| node.is("QuantizeLinear"));
        let Some(mut side) =
            quantize.map(|node| self.side(node)).transpose()?.or(self.masters.get(trace.source).copied())
        else {
            let levels = self.floats.get(&node.inputs[0]).cloned();
            b.define(y, &self.rescale(node, &levels.unwrap_or_else(|| b.cast(&node.inputs[0], DType::Float32)), b)?);
            return Ok(());
        };
        (side.spec.min, side.spec.max) = (own.spec.min, own.spec.max);
        let moved = |start: String| trace.redo_moves(start, b);
        let same = |a: &str, b: &str| {
            let values = self.facts.value(a).zip(self.facts.value(b));
            a == b || values.is_some_and(|(a, b)| a.to_f32() == b.to_f32())
        };
        if side.spec != own.spec || !same(side.scale, own.scale) || !same(side.zero_point, own.zero_point) {
            let levels = moved(self.levels(&side, b));
            b.define(y, &self.rescale(node, &levels, b)?);
            return Ok(());
        }

        // The DQs of one Q share a FakeQuant. Those of one constant do not: a bias may need two scales.
        let mut earlier = self.by_source.get(trace.source).into_iter().flatten().copied();
        let index = earlier.find(|&index| self.quantizers[index].spec == side.spec).unwrap_or_else(|| {
            let (output, side) =
                (if trace.moves.is_empty() { y.clone() } else { b.fresh(y) }, quantize.map_or(own, |_| side));
            let x = if quantize.is_some() { self.as_float(side.x, b) } else { side.x.into() };
            let fake_quant = Node::new("qat.FakeQuant", &[&x, side.scale, side.zero_point], &[&output]);
            b.push(Node { name: node.name.clone(), attributes: side.spec.to_attributes(), ..fake_quant });
            self.record(&side, output);
            if quantize.is_some() {
                self.by_source.entry(trace.source).or_default().push(self.quantizers.len() - 1);
            }
            self.quantizers.len() - 1
        });
        let quantizer = &mut self.quantizers[index];
        quantizer.zero_point_created |= self.created.contains(own.zero_point);
        if quantizer.scale != own.scale {
            quantizer.scale_copies.push(own.scale.into());
        }
        if quantizer.output != *y {
            b.define(y, &moved(quantizer.output.clone()));
        }
        Ok(())
    }

    /// QuantizeLinear also takes int32.
    fn as_float(&self, x: &str, b: &Builder) -> String {
        if self.facts[x].dtype.is_float() || self.masters.contains_key(x) {
            x.into()
        } else {
            b.cast(x, DType::Float32)
        }
    }

    /// The quantized values, as floats.
    fn levels(&mut self, side: &Side, b: &Builder) -> String {
        let x = self.as_float(side.x, b);
        let (ratio, shape) = (b.div(&x, &spread(b, &side.spec, side.scale, &x)), b.shape(side.scale));
        let zero_point = match self.facts.value(side.zero_point) {
            Some(_) => side.zero_point.into(),
            None => b.op("Expand", &[side.zero_point, &shape]),
        };
        let ones = b.filled(&shape, Tensor::scalar(1.0));
        let centred = b.multi("qat.FakeQuant", &[&ratio, &ones, &zero_point], &side.spec.to_attributes(), 1).remove(0);
        self.record(side, centred.clone());
        b.add(&centred, &spread(b, &side.spec, &b.cast(&zero_point, DType::Float32), &x))
    }

    /// DequantizeLinear on levels that are floats already.
    fn rescale(&self, node: &Node, levels: &str, b: &Builder) -> Result<String> {
        let spec = linear_spec(&self.facts.site(node))?;
        let zero_point = spread(b, &spec, &b.cast(&node.inputs[2], DType::Float32), levels);
        Ok(b.mul(&b.sub(levels, &zero_point), &spread(b, &spec, &node.inputs[1], levels)))
    }

    fn record(&mut self, side: &Side, output: String) {
        let (root, _) = self.links.trace_back(side.x, |node| moves_elements(node) && !node.is("Gather"));
        let (tensor, origin) = match self.links.graph.constant(root) {
            Some(_) if self.masters.contains_key(root) => (root, Origin::IntegerWeight),
            Some(_) => (root, Origin::FloatWeight),
            None => (side.x, Origin::Activation),
        };
        self.quantizers.push(Quantizer {
            tensor: tensor.into(),
            origin,
            output,
            spec: side.spec,
            scale: side.scale.into(),
            scale_copies: Vec::new(),
            zero_point: side.zero_point.into(),
            zero_point_created: self.created.contains(side.zero_point),
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::quantizers::resolve_zero_points;
    use crate::testing::{graph, integers, node, operators, producer, quantized_layer};

    fn fused(graph: &Graph) -> Fused {
        fuse(&resolve_zero_points(graph).unwrap()).unwrap()
    }

    fn activations(nodes: impl Into<Vec<Node>>) -> Fused {
        let scales = [("s", Tensor::scalar(0.1)), ("same", Tensor::scalar(0.1)), ("other", Tensor::scalar(0.2))];
        fused(&graph(&[2, 2], &[&scales[..], &[("top", integers(DType::UInt8, &[], &[15]))]].concat(), nodes))
    }

    #[test]
    fn integer_weights_become_float_masters_under_their_own_names() {
        let Fused { graph, quantizers, .. } = fused(&quantized_layer());
        assert_eq!(operators(&graph), ["FakeQuant", "FakeQuant", "FakeQuant", "Gemm"]);
        assert_eq!(*graph.constant("w").unwrap().to_f32(), [31.75, -0.75, 5.0, -15.875]);
        assert_eq!(*graph.constant("b").unwrap().to_f32(), [1.0, -1.0]);
        let described: Vec<_> = quantizers.iter().map(|q| (q.origin, q.spec.axis, q.zero_point_created)).collect();
        let weight = (Origin::IntegerWeight, Some(0), true);
        assert_eq!(described, [(Origin::Activation, None, false), weight, weight]);
    }

    #[test]
    fn one_q_with_two_dq_is_one_fake_quant() {
        let Fused { graph, quantizers, .. } = activations([
            node("q = QuantizeLinear x s"),
            node("a = DequantizeLinear q s"),
            node("b = DequantizeLinear q same"),
            node("y = Add a b"),
        ]);
        assert_eq!(operators(&graph), ["FakeQuant", "Identity", "Add"]);
        assert_eq!((quantizers.len(), &quantizers[0].scale_copies[..]), (1, &["same".to_owned()][..]));
    }

    #[test]
    fn a_clip_on_the_integers_narrows_the_range_and_moves_are_redone_on_floats() {
        let Fused { graph, quantizers, .. } = activations([
            node("q = QuantizeLinear x s"),
            node("c = Clip q _ top"),
            node("t = Transpose c"),
            node("y = DequantizeLinear t s"),
        ]);
        assert_eq!(operators(&graph), ["FakeQuant", "Transpose", "Identity"]);
        assert_eq!((quantizers[0].spec.min, quantizers[0].spec.max), (0.0, 15.0));
    }

    #[test]
    fn scales_that_disagree_are_both_used() {
        let Fused { graph, .. } = activations([node("q = QuantizeLinear x s"), node("y = DequantizeLinear q other")]);
        let scale_of = |kind| &producer(&graph, &graph.nodes.iter().find(|n| n.is(kind)).unwrap().inputs[1]).inputs[0];
        assert_eq!([scale_of("Div"), scale_of("Mul")], ["s", "other"]);
    }

    #[test]
    fn arithmetic_on_quantized_integers_is_reported() {
        let fused =
            activations([node("q = QuantizeLinear x s"), node("m = Add q q"), node("y = DequantizeLinear m s")]);
        assert_eq!(fused.integer_paths, ["the Add node that makes 'm' computes with quantized integers"]);
    }
}
