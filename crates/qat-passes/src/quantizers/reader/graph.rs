//! Reads the quantizers of a graph from its constants alone, so that unknown operators are no
//! obstacle.

use std::cell::OnceCell;
use std::collections::HashMap;

use qat_graph::operators::moves_elements;
use qat_graph::{DType, Fact, Facts, Graph, Model, Node, QuantSpec, QuantSpecExt, Tensor, UseDef};

use super::pair::{KnownValues, Pair, stated_axis, stated_block_size, written_type};
use crate::quantizers::operators::is_quantize;

/// The quantizers and constants of one graph of a model without functions.
pub struct QdqReader<'a> {
    /// The model's opset, or 0 if it names none.
    pub opset: i64,
    /// The graph, with the producer and the readers of each value.
    pub use_def: UseDef<'a>,
    /// How often each value is read, counting subgraphs and the graph's outputs.
    pub read_counts: HashMap<&'a str, usize>,
    /// The reader of the graph around this one, if this is a subgraph.
    pub outer: Option<&'a QdqReader<'a>>,
    /// The numeric initializers and Constant nodes, and their copies and casts.
    constants: HashMap<&'a str, Tensor>,
    /// The shapes, which are inferred on the first use. `None` if the shape rules refuse the graph.
    facts: OnceCell<Option<Facts>>,
}

/// The numbers of a DequantizeLinear, or of a QuantizeLinear.
pub struct LinearQuantizer<'a> {
    /// The DequantizeLinear or QuantizeLinear.
    pub node: &'a Node,
    /// The type of the levels.
    pub dtype: DType,
    /// The scales. There are none if the model computes them.
    pub scales: Vec<f32>,
    /// The zero points. There are none if the model computes them or leaves them out.
    pub zero_points: Vec<f32>,
    /// The constant that is quantized, or `None` for an activation.
    pub weight: Option<StoredWeight<'a>>,
    /// How many elements share a scale, or 0 without blocks.
    pub block_size: usize,
    /// Whether the matrix that it gives is transposed before it is used.
    is_transposed: bool,
}

/// A constant that is quantized, perhaps after being transposed or cast.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StoredWeight<'a> {
    /// The constant's name.
    pub name: &'a str,
    /// The number of its axes.
    pub rank: usize,
}

impl LinearQuantizer<'_> {
    /// The axis along which the scales lie, or `None` if there is one scale.
    pub fn axis(&self) -> Option<usize> {
        if self.scales.len() <= 1 {
            return None;
        }
        let mut axis = stated_axis(self.node);
        if axis < 0 {
            axis += self.weight.map_or(0, |weight| weight.rank as i64);
        }
        let axis = axis.max(0) as usize;
        Some(if self.is_transposed {
            usize::from(axis == 0)
        } else {
            axis
        })
    }

    /// The first zero point, which is 0 if it is left out.
    pub fn zero_point(&self) -> f32 {
        self.zero_points.first().copied().unwrap_or(0.0)
    }

    /// Whether it quantizes a constant of two axes.
    pub fn is_of_matrix(&self) -> bool {
        self.weight.is_some_and(|weight| weight.rank == 2)
    }

    /// Whether the two give every value the same level.
    pub fn equals(&self, other: &Self) -> bool {
        self.dtype == other.dtype
            && self.scales == other.scales
            && self.zero_point() == other.zero_point()
    }
}

impl KnownValues for QdqReader<'_> {
    fn known_value(&self, name: &str) -> Option<&Tensor> {
        self.value(name)
    }

    fn known_type(&self, name: &str) -> Option<DType> {
        self.value(name).map(Tensor::dtype)
    }
}

impl<'a> QdqReader<'a> {
    /// Reads the main graph, which must be sorted.
    pub fn new(model: &'a Model) -> Self {
        Self::of(&model.graph, model.opset().unwrap_or(0), None)
    }

    /// Reads a subgraph of one of this graph's nodes.
    pub fn within<'b>(&'b self, graph: &'b Graph) -> QdqReader<'b> {
        QdqReader::of(graph, self.opset, Some(self))
    }

    fn of(graph: &'a Graph, opset: i64, outer: Option<&'a QdqReader<'a>>) -> Self {
        let mut reader = Self {
            opset,
            use_def: UseDef::new(graph),
            read_counts: graph.read_counts(),
            outer,
            constants: HashMap::new(),
            facts: OnceCell::new(),
        };
        for (name, stored) in &graph.initializers {
            reader.add_constant(name, stored.tensor.clone());
        }
        for node in &graph.nodes {
            if let (Some(name), Some(value)) = (node.output(0), reader.constant_output(node)) {
                reader.add_constant(name, value);
            }
        }
        reader
    }

    fn add_constant(&mut self, name: &'a str, value: Tensor) {
        if is_numeric(value.dtype()) {
            self.constants.insert(name, value);
        }
    }

    /// Computes a Constant node, or an Identity or Cast of a constant.
    fn constant_output(&self, node: &Node) -> Option<Tensor> {
        match node.kind().as_str() {
            "Identity" => self.constant(node, 0).cloned(),
            "Cast" => {
                let to = node
                    .int("to")
                    .map(DType::from_onnx)
                    .filter(|&to| is_numeric(to))?;
                Some(self.constant(node, 0)?.cast(to))
            }
            _ => node.constant_value(),
        }
    }

    /// Returns a constant of this graph, or of one around it.
    pub fn value(&self, name: &str) -> Option<&Tensor> {
        self.constants.get(name).or_else(|| self.outer?.value(name))
    }

    /// Returns what the shape rules know of a value, if they take the whole graph.
    pub fn fact(&self, name: &str) -> Option<&Fact> {
        self.facts
            .get_or_init(|| Facts::of(self.use_def.graph).ok())
            .as_ref()?
            .get(name)
    }

    /// Returns an input of a node, if it is a constant.
    pub fn constant(&self, node: &Node, index: usize) -> Option<&Tensor> {
        self.value(node.input(index)?)
    }

    /// Returns the constant that an input comes from, if its elements are at most moved on the way.
    pub fn moved_constant(&self, node: &'a Node, index: usize) -> Option<&Tensor> {
        let name = node.input(index)?;
        self.value(name)
            .or_else(|| self.value(self.use_def.trace_back(name, moves_elements).0))
    }

    /// Describes a DequantizeLinear. Returns `None` for any other node.
    pub fn quantizer(&self, node: &'a Node) -> Option<LinearQuantizer<'a>> {
        let pair = Pair::find(node, &self.use_def)?;
        let written = || pair.quantize.map(|quantize| written_type(quantize, self));
        let dtype = pair
            .read_type(self)
            .or_else(written)
            .unwrap_or(DType::UInt8);
        Some(self.describe(node, dtype, pair.tensor().unwrap_or(pair.levels)))
    }

    /// Describes a QuantizeLinear of an activation. Returns `None` for any other node.
    pub fn activation_quantizer(&self, node: &'a Node) -> Option<LinearQuantizer<'a>> {
        if !is_quantize(node) || node.output(0).is_none() {
            return None;
        }
        let quantizer = self.describe(node, written_type(node, self), node.input(0)?);
        quantizer.weight.is_none().then_some(quantizer)
    }

    fn describe(&self, node: &'a Node, dtype: DType, tensor: &'a str) -> LinearQuantizer<'a> {
        let numbers = |index| {
            self.constant(node, index)
                .map(|tensor| tensor.to_f32().into_owned())
        };
        // These are the nodes that an engine folds into a weight before it looks for layers to
        // fuse.
        let is_folded = |node: &Node| node.is_any(&["Transpose", "Identity", "Cast"]);
        let (name, _) = self.use_def.trace_back(tensor, is_folded);
        LinearQuantizer {
            is_transposed: false,
            node,
            dtype,
            scales: numbers(1).unwrap_or_default(),
            zero_points: numbers(2).unwrap_or_default(),
            weight: self.value(name).map(|stored| StoredWeight {
                name,
                rank: stored.shape().len(),
            }),
            block_size: stated_block_size(node).unwrap_or(0),
        }
    }

    /// Returns the quantizer whose DequantizeLinear makes this value.
    pub fn quantizer_of(&self, name: &str) -> Option<LinearQuantizer<'a>> {
        self.quantizer(self.use_def.producer(name)?)
    }

    /// Returns the quantizer that an input comes straight from.
    pub fn before(&self, node: &Node, index: usize) -> Option<LinearQuantizer<'a>> {
        self.quantizer_of(node.input(index)?)
    }

    /// Returns the quantizer of a weight matrix that a node reads through a Transpose.
    pub fn before_transpose(&self, node: &Node, index: usize) -> Option<LinearQuantizer<'a>> {
        let transpose = self.use_def.producer(node.input(index)?)?;
        let swaps_axes = transpose.is("Transpose") && transpose.ints("perm") != Some(&[0, 1]);
        let quantizer = self.before(transpose, 0)?;
        (swaps_axes && quantizer.is_of_matrix()).then_some(LinearQuantizer {
            is_transposed: true,
            ..quantizer
        })
    }

    /// Returns the quantizer that alone reads a node's output, perhaps behind a Relu or Clip.
    pub fn after(&self, node: &Node) -> Option<LinearQuantizer<'a>> {
        if self.use_def.graph.output_names().contains(&node.output(0)?) {
            return None;
        }
        let levels = self.sole_quantize_after(node)?.output(0)?;
        let readers = self.use_def.readers_past(levels, |node| node.is("Clip"));
        readers
            .iter()
            .find_map(|(reader, _)| self.quantizer(reader))
    }

    /// Whether only QuantizeLinear nodes read a node's output, perhaps behind a Relu or Clip.
    pub fn ends_in_integers(&self, node: &Node) -> bool {
        self.sole_quantize_after(node).is_some()
    }

    /// Returns the first QuantizeLinear after a node, if no other operator reads its output.
    fn sole_quantize_after(&self, node: &Node) -> Option<&'a Node> {
        let readers = self
            .use_def
            .readers_past(node.output(0)?, |node| node.is_any(&["Relu", "Clip"]));
        let &(first, _) = readers.first()?;
        readers
            .iter()
            .all(|(reader, _)| is_quantize(reader))
            .then_some(first)
    }

    /// Returns the greatest magnitude among the levels of an int8 weight.
    pub fn peak_level(&self, weight: &LinearQuantizer<'a>) -> Option<f32> {
        let pair = Pair::find(weight.node, &self.use_def)?;
        let levels = match pair.quantize {
            Some(quantize) => self.quantized(quantize)?,
            None => self.value(pair.levels)?.clone(),
        };
        // Reading the bytes spares a large weight a copy in floats.
        let levels = levels.bytes().iter().map(|&level| level as i8);
        let mut lowest = f32::from(levels.clone().min()?);
        let mut highest = f32::from(levels.max()?);
        for clip in pair.clips(self) {
            lowest = clip.apply(lowest);
            highest = clip.apply(highest);
        }
        Some(highest.max(-lowest))
    }

    /// Computes a QuantizeLinear of a float weight, which may be transposed first.
    fn quantized(&self, quantize: &'a Node) -> Option<Tensor> {
        let (name, transposes) = self
            .use_def
            .trace_back(quantize.input(0)?, |node| node.is("Transpose"));
        let mut weight = self.value(name)?.clone();
        for _ in transposes {
            weight = weight.transposed();
        }
        let (spec, [scale, zero_point]) =
            self.parameters(quantize, written_type(quantize, self), &weight)?;
        Some(spec.quantize(&weight, &scale, &zero_point))
    }

    /// Computes a DequantizeLinear of stored integers, in the type of its scale.
    pub fn dequantized(&self, dequantize: &Node) -> Option<Tensor> {
        let levels = self.constant(dequantize, 0)?;
        let (spec, [scale, zero_point]) = self.parameters(dequantize, levels.dtype(), levels)?;
        Some(
            spec.dequantize(levels, &scale, &zero_point)
                .cast(scale.dtype()),
        )
    }

    /// Returns a Q's or DQ's specification, its scale, and a zero point for each scale, if they fit
    /// `x`.
    pub fn parameters(
        &self,
        node: &Node,
        dtype: DType,
        x: &Tensor,
    ) -> Option<(QuantSpec, [Tensor; 2])> {
        let scale = self
            .constant(node, 1)
            .filter(|scale| scale.dtype().is_float())?;
        let spec = QuantSpec::of_linear(
            node,
            dtype,
            &Fact::constant(x.clone()),
            &Fact::constant(scale.clone()),
        )
        .ok()?;
        let zero_point = match node.input(2) {
            Some(name) => self
                .value(name)
                .filter(|given| [1, scale.len()].contains(&given.len()))?
                .clone(),
            None => Tensor::zeros(dtype, &[]),
        };
        let zero_points = zero_point.take(
            scale.shape(),
            (0..scale.len()).map(|at| at % zero_point.len()),
        );
        Some((spec, [scale.clone(), zero_points]))
    }
}

/// Whether the type holds numbers, and not strings or something unknown.
fn is_numeric(dtype: DType) -> bool {
    dtype.bits() > 0
}
