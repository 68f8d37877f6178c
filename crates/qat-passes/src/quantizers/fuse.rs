//! Replaces every QuantizeLinear and DequantizeLinear.
//!
//! A pair that agrees becomes one FakeQuant, and so does a lone DQ on constant integers, which turn
//! into a float master weight. Anything else is spelled out around a FakeQuant with a scale of 1,
//! which yields the levels.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use indexmap::{IndexMap, IndexSet};
use qat_graph::operators::moves_elements;
use qat_graph::operators::quantize::{linear_spec, spread};
use qat_graph::{Builder, DType, Facts, Graph, Node, QuantSpec, QuantSpecExt, Tensor, UseDef};

use super::float_levels::FloatLevels;
use super::operators::{is_dequantize, is_linear, is_quantize};
use super::reader::{ExactPair, stored_weight};
use super::zero_points::WithZeroPoints;
use super::{Origin, Quantizer};
use crate::rewrite::{Check, Patch, rewrite};

/// A graph whose quantizers are FakeQuant nodes.
#[derive(Clone)]
pub struct Fused {
    /// The graph, which has no QuantizeLinear or DequantizeLinear left.
    pub graph: Graph,
    /// One entry for each FakeQuant, in the order of the nodes.
    pub quantizers: Vec<Quantizer>,
    /// One line for each place where the model computes with quantized integers, which no gradient
    /// can cross.
    pub integer_paths: Vec<String>,
    /// The integer constants that are dequantized but got no float master, and so cannot train.
    pub without_master: Vec<String>,
}

/// Each DequantizeLinear with the origin of its levels, by the name of its output.
type Pairs<'a> = IndexMap<&'a str, ExactPair<'a>>;

/// Turns the quantizers of a graph into FakeQuant nodes.
pub fn fuse(resolved: &WithZeroPoints) -> Result<Fused> {
    let source = &resolved.graph;
    let facts = Facts::of(source)?;
    let use_def = UseDef::new(source);
    let mut pairs = Pairs::new();
    for node in source.nodes.iter().filter(|node| is_dequantize(node)) {
        pairs.insert(
            node.outputs[0].as_str(),
            ExactPair::find(node, &use_def, &facts)?,
        );
    }
    let mut fuser = Fuser {
        facts: &facts,
        use_def: &use_def,
        created: &resolved.created,
        masters: masters(&pairs, &use_def),
        quantizers: Vec::new(),
        by_levels: HashMap::new(),
        floats: FloatLevels::default(),
        integer_paths: IndexSet::new(),
    };
    let mut graph = rewrite(source, Check::Against(&facts), |node, b| {
        if let Some(pair) = pairs.get(node.outputs[0].as_str()) {
            fuser.write_dequantize(pair, b)?;
        } else if is_quantize(node) {
            fuser.write_quantize(node, b)?;
        } else {
            fuser.floats.follow(node, &facts, b);
            return Ok(None);
        }
        Ok(Some(Patch::Written))
    })?;
    store_masters(&mut graph, source, &fuser.masters);
    widen_zero_points(&mut graph, source);
    graph.prune();

    // Pruning has removed the FakeQuant nodes that nothing reads.
    let mut unlisted: HashSet<&str> = graph.defined_names().collect();
    let mut quantizers = fuser.quantizers;
    quantizers.retain(|quantizer| unlisted.remove(quantizer.output.as_str()));
    let without_master = integer_tables(&pairs, &use_def, &graph);
    Ok(Fused {
        graph,
        quantizers,
        integer_paths: fuser.integer_paths.into_iter().collect(),
        without_master,
    })
}

/// How a float tensor becomes levels, as one Q or DQ states it.
#[derive(Clone, Copy)]
struct Quantization<'a> {
    tensor: &'a str,
    scale: &'a str,
    zero_point: &'a str,
    spec: QuantSpec,
}

impl<'a> Quantization<'a> {
    /// Takes the scale and the zero point from a Q or DQ.
    fn new(tensor: &'a str, node: &'a Node, spec: QuantSpec) -> Self {
        Self {
            tensor,
            scale: &node.inputs[1],
            zero_point: &node.inputs[2],
            spec,
        }
    }
}

/// The integer constants that become float master weights, each with the first quantizer that reads
/// it.
type Masters<'a> = IndexMap<&'a str, Quantization<'a>>;

/// Finds the integer constants that only DequantizeLinear reads.
fn masters<'a>(pairs: &Pairs<'a>, use_def: &UseDef<'a>) -> Masters<'a> {
    let mut masters = Masters::new();
    for pair in pairs.values() {
        let operands = [
            pair.levels,
            &pair.dequantize.inputs[1],
            &pair.dequantize.inputs[2],
        ];
        let is_stored = operands
            .iter()
            .all(|name| use_def.graph.constant(name).is_some());
        if is_stored
            && is_only_dequantized(pair.levels, pairs, use_def)
            && let Ok(whole) = QuantSpec::per_tensor(pair.spec.dtype)
        {
            let unclipped = QuantSpec {
                min: whole.min,
                max: whole.max,
                ..pair.spec
            };
            masters.entry(pair.levels).or_insert(Quantization::new(
                pair.levels,
                pair.dequantize,
                unclipped,
            ));
        }
    }
    masters
}

/// Whether every reader of these levels is a DQ that traces back to them, or takes only their
/// shape.
fn is_only_dequantized(levels: &str, pairs: &Pairs, use_def: &UseDef) -> bool {
    let readers = use_def.readers_past(levels, |node| {
        moves_elements(node) || node.is_any(&["Clip", "Cast"])
    });
    readers.iter().all(
        |(reader, index)| match pairs.get(reader.outputs[0].as_str()) {
            Some(pair) => *index == 0 && pair.levels == levels,
            None => reader.is_any(&["Shape", "Size"]),
        },
    )
}

/// Replaces each integer constant that has a master by its dequantized values.
fn store_masters(graph: &mut Graph, source: &Graph, masters: &Masters) {
    let stored = |name: &str| &source.initializers[name].tensor;
    for (name, master) in masters {
        let values = master.spec.dequantize(
            stored(name),
            stored(master.scale),
            stored(master.zero_point),
        );
        graph.set_constant(name, values);
    }
}

/// Stores each zero point in a type that ordinary operators take, such as int8 for int4.
fn widen_zero_points(graph: &mut Graph, source: &Graph) {
    for node in source.nodes.iter().filter(|node| is_linear(node)) {
        if let Some(stored) = graph.initializers.get_mut(&node.inputs[2]) {
            stored.tensor = stored.tensor.cast(stored.tensor.dtype().widened());
        }
    }
}

/// Lists the constants that lead to a DQ and still hold integers in the fused graph.
fn integer_tables<'a>(pairs: &Pairs<'a>, use_def: &UseDef<'a>, fused: &Graph) -> Vec<String> {
    let roots = pairs
        .values()
        .map(|pair| use_def.trace_back(pair.levels, |node| !is_linear(node)).0);
    let is_integer_table = |name: &&str| {
        fused
            .constant(name)
            .is_some_and(|tensor| tensor.len() > 1 && !tensor.dtype().is_float())
    };
    roots.filter(is_integer_table).map(str::to_owned).collect()
}

/// Does to floats the moves that the model does to the levels of a pair.
fn redo_moves(pair: &ExactPair, start: String, b: &Builder) -> String {
    let mut moved = start;
    for &(node, output) in &pair.moves {
        let inputs: Vec<&str> = [&moved]
            .into_iter()
            .chain(&node.inputs[1..])
            .map(String::as_str)
            .collect();
        moved = b
            .multi(&node.kind(), &inputs, &node.attributes, node.outputs.len())
            .remove(output);
    }
    moved
}

/// Writes what takes the place of each Q and DQ, and lists the quantizers that result.
struct Fuser<'a> {
    facts: &'a Facts,
    use_def: &'a UseDef<'a>,
    /// The zero points that the model had left out.
    created: &'a HashSet<String>,
    masters: Masters<'a>,
    quantizers: Vec<Quantizer>,
    /// For the output of each QuantizeLinear, the positions of its quantizers in `quantizers`.
    by_levels: HashMap<&'a str, Vec<usize>>,
    floats: FloatLevels,
    integer_paths: IndexSet<String>,
}

impl<'a> Fuser<'a> {
    fn quantization_of<'n>(&self, quantize: &'n Node) -> Result<Quantization<'n>> {
        Ok(Quantization::new(
            &quantize.inputs[0],
            quantize,
            linear_spec(&self.facts.ctx(quantize))?,
        ))
    }

    /// Spells a QuantizeLinear out. Pruning removes that again if only fused DQs read it.
    fn write_quantize(&mut self, quantize: &Node, b: &Builder) -> Result<()> {
        let quantization = self.quantization_of(quantize)?;
        let levels = self.float_levels(&quantization, b);
        b.define(
            &quantize.outputs[0],
            &b.cast(&levels, quantization.spec.dtype),
        );
        self.floats.start(&quantize.outputs[0], levels);
        Ok(())
    }

    /// Writes a FakeQuant for a DequantizeLinear that undoes what made its levels, and spells any
    /// other out.
    fn write_dequantize(&mut self, pair: &ExactPair<'a>, b: &Builder) -> Result<()> {
        let dequantize = pair.dequantize;
        if self.floats.is_lost(pair.levels)
            && let Some(producer) = self.use_def.producer(pair.levels)
        {
            self.integer_paths.insert(format!(
                "{} computes with quantized integers",
                producer.describe()
            ));
        }
        let read = Quantization::new(pair.levels, dequantize, pair.spec);
        let written = match pair.quantize {
            Some(quantize) => Some(self.quantization_of(quantize)?),
            None => self.masters.get(pair.levels).copied(),
        };
        let levels = if let Some(mut written) = written {
            written.spec.min = read.spec.min;
            written.spec.max = read.spec.max;
            if self.agree(&written, &read) {
                self.write_fused(pair, &written, &read, b);
                return Ok(());
            }
            redo_moves(pair, self.float_levels(&written, b), b)
        } else {
            let integers = &dequantize.inputs[0];
            self.floats
                .get(integers)
                .cloned()
                .unwrap_or_else(|| b.cast(integers, DType::Float32))
        };
        b.define(
            &dequantize.outputs[0],
            &self.rescale(dequantize, &levels, b)?,
        );
        Ok(())
    }

    /// Whether the two have the same specification, scale and zero point.
    fn agree(&self, first: &Quantization, second: &Quantization) -> bool {
        first.spec == second.spec
            && self.hold_same_numbers(first.scale, second.scale)
            && self.hold_same_numbers(first.zero_point, second.zero_point)
    }

    fn hold_same_numbers(&self, first: &str, second: &str) -> bool {
        let values = self.facts.value(first).zip(self.facts.value(second));
        first == second || values.is_some_and(|(first, second)| first.to_f32() == second.to_f32())
    }

    /// Defines a DQ's output by a FakeQuant, given that it reads its levels as they were written.
    fn write_fused(
        &mut self,
        pair: &ExactPair<'a>,
        written: &Quantization,
        read: &Quantization,
        b: &Builder,
    ) {
        // The DQs of one Q share a FakeQuant. Those of one constant do not: a bias may need two
        // scales.
        let position = if pair.quantize.is_none() {
            self.write_fake_quant(pair, read, b)
        } else if let Some(position) = self.earlier_quantizer(pair.levels, written.spec) {
            position
        } else {
            let position = self.write_fake_quant(pair, written, b);
            self.by_levels
                .entry(pair.levels)
                .or_default()
                .push(position);
            position
        };
        let quantizer = &mut self.quantizers[position];
        quantizer.zero_point_created |= self.created.contains(read.zero_point);
        if quantizer.scale != read.scale {
            quantizer.scale_copies.push(read.scale.into());
        }
        let output = &pair.dequantize.outputs[0];
        if quantizer.output != *output {
            b.define(output, &redo_moves(pair, quantizer.output.clone(), b));
        }
    }

    /// Returns the position of the quantizer that another DQ of these levels got, if it has `spec`.
    fn earlier_quantizer(&self, levels: &str, spec: QuantSpec) -> Option<usize> {
        self.by_levels
            .get(levels)?
            .iter()
            .copied()
            .find(|&position| self.quantizers[position].spec == spec)
    }

    /// Writes the FakeQuant of a pair, and returns its position in `quantizers`.
    fn write_fake_quant(
        &mut self,
        pair: &ExactPair,
        quantization: &Quantization,
        b: &Builder,
    ) -> usize {
        let dequantized = &pair.dequantize.outputs[0];
        let output = if pair.moves.is_empty() {
            dequantized.clone()
        } else {
            b.fresh(dequantized)
        };
        let input = self.as_float(quantization.tensor, b);
        let inputs = [&input, quantization.scale, quantization.zero_point];
        b.push(Node {
            name: pair.dequantize.name.clone(),
            attributes: quantization.spec.to_attributes(),
            ..Node::new("qat.FakeQuant", &inputs, &[&output])
        });
        self.record(quantization, output);
        self.quantizers.len() - 1
    }

    /// Casts a tensor to float if it is not one, since QuantizeLinear also takes int32.
    fn as_float(&self, tensor: &str, b: &Builder) -> String {
        if self.facts[tensor].dtype.is_float() || self.masters.contains_key(tensor) {
            tensor.into()
        } else {
            b.cast(tensor, DType::Float32)
        }
    }

    /// Computes the levels of a tensor, as floats.
    fn float_levels(&mut self, quantization: &Quantization, b: &Builder) -> String {
        let Quantization {
            tensor,
            scale,
            zero_point,
            spec,
        } = *quantization;
        let input = self.as_float(tensor, b);
        let steps = b.div(&input, &spread(b, &spec, scale, &input));
        let scale_shape = b.shape(scale);
        let zero_point = match self.facts.value(zero_point) {
            Some(_) => zero_point.into(),
            None => b.op("Expand", &[zero_point, &scale_shape]),
        };
        let ones = b.filled(&scale_shape, Tensor::scalar(1.0));
        let centred = b
            .multi(
                "qat.FakeQuant",
                &[&steps, &ones, &zero_point],
                &spec.to_attributes(),
                1,
            )
            .remove(0);
        self.record(quantization, centred.clone());
        let offset = spread(b, &spec, &b.cast(&zero_point, DType::Float32), &input);
        b.add(&centred, &offset)
    }

    /// Computes a DequantizeLinear on levels that are floats already.
    fn rescale(&self, dequantize: &Node, levels: &str, b: &Builder) -> Result<String> {
        let spec = linear_spec(&self.facts.ctx(dequantize))?;
        let zero_point = spread(
            b,
            &spec,
            &b.cast(&dequantize.inputs[2], DType::Float32),
            levels,
        );
        let centred = b.sub(levels, &zero_point);
        Ok(b.mul(&centred, &spread(b, &spec, &dequantize.inputs[1], levels)))
    }

    /// Lists the quantizer of the FakeQuant that makes `output`.
    fn record(&mut self, quantization: &Quantization, output: String) {
        let (tensor, origin) = match stored_weight(self.use_def, quantization.tensor) {
            Some(weight) if self.masters.contains_key(weight) => (weight, Origin::IntegerWeight),
            Some(weight) => (weight, Origin::FloatWeight),
            None => (quantization.tensor, Origin::Activation),
        };
        self.quantizers.push(Quantizer {
            tensor: tensor.into(),
            origin,
            output,
            spec: quantization.spec,
            scale: quantization.scale.into(),
            scale_copies: Vec::new(),
            zero_point: quantization.zero_point.into(),
            zero_point_created: self.created.contains(quantization.zero_point),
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
        let scales = [
            ("s", Tensor::scalar(0.1)),
            ("same", Tensor::scalar(0.1)),
            ("other", Tensor::scalar(0.2)),
        ];
        fused(&graph(
            &[2, 2],
            &[&scales[..], &[("top", integers(DType::UInt8, &[], &[15]))]].concat(),
            nodes,
        ))
    }

    #[test]
    fn integer_weights_become_float_masters_under_their_own_names() {
        let Fused {
            graph, quantizers, ..
        } = fused(&quantized_layer());
        assert_eq!(
            operators(&graph),
            ["FakeQuant", "FakeQuant", "FakeQuant", "Gemm"]
        );
        assert_eq!(
            *graph.constant("w").unwrap().to_f32(),
            [31.75, -0.75, 5.0, -15.875]
        );
        assert_eq!(*graph.constant("b").unwrap().to_f32(), [1.0, -1.0]);
        let described: Vec<_> = quantizers
            .iter()
            .map(|q| (q.origin, q.spec.axis, q.zero_point_created))
            .collect();
        let weight = (Origin::IntegerWeight, Some(0), true);
        assert_eq!(
            described,
            [(Origin::Activation, None, false), weight, weight]
        );
    }

    #[test]
    fn one_q_with_two_dq_is_one_fake_quant() {
        let Fused {
            graph, quantizers, ..
        } = activations([
            node("q = QuantizeLinear x s"),
            node("a = DequantizeLinear q s"),
            node("b = DequantizeLinear q same"),
            node("y = Add a b"),
        ]);
        assert_eq!(operators(&graph), ["FakeQuant", "Identity", "Add"]);
        assert_eq!(
            (quantizers.len(), &quantizers[0].scale_copies[..]),
            (1, &["same".to_owned()][..])
        );
    }

    #[test]
    fn a_clip_on_the_integers_narrows_the_range_and_moves_are_redone_on_floats() {
        let Fused {
            graph, quantizers, ..
        } = activations([
            node("q = QuantizeLinear x s"),
            node("c = Clip q _ top"),
            node("t = Transpose c"),
            node("y = DequantizeLinear t s"),
        ]);
        assert_eq!(operators(&graph), ["FakeQuant", "Transpose", "Identity"]);
        assert_eq!(
            (quantizers[0].spec.min, quantizers[0].spec.max),
            (0.0, 15.0)
        );
    }

    #[test]
    fn scales_that_disagree_are_both_used() {
        let Fused { graph, .. } = activations([
            node("q = QuantizeLinear x s"),
            node("y = DequantizeLinear q other"),
        ]);
        let scale_of = |kind| {
            &producer(
                &graph,
                &graph.nodes.iter().find(|n| n.is(kind)).unwrap().inputs[1],
            )
            .inputs[0]
        };
        assert_eq!([scale_of("Div"), scale_of("Mul")], ["s", "other"]);
    }

    #[test]
    fn arithmetic_on_quantized_integers_is_reported() {
        let fused = activations([
            node("q = QuantizeLinear x s"),
            node("m = Add q q"),
            node("y = DequantizeLinear m s"),
        ]);
        assert_eq!(
            fused.integer_paths,
            ["the Add node that makes 'm' computes with quantized integers"]
        );
    }
}
