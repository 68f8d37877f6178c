//! Reads the quantizers of a QDQ graph from its constants alone, so that unknown operators are no obstacle.

use std::cell::OnceCell;
use std::collections::HashMap;

use qat_graph::operators::moves_elements;
use qat_graph::{DType, Fact, Facts, Graph, Links, Model, Node, QuantSpec, QuantSpecExt, Tensor};

use crate::Target;

/// One graph of a model without functions, as an engine finds it.
pub struct Reader<'a> {
    pub target: Target,
    pub opset: i64,
    pub links: Links<'a>,
    pub read_counts: HashMap<&'a str, usize>,
    constants: HashMap<&'a str, Tensor>,
    facts: OnceCell<Option<Facts>>,
    /// The graph around a subgraph.
    pub outer: Option<&'a Reader<'a>>,
}

/// A DequantizeLinear, with the QuantizeLinear before it if there is one; or a QuantizeLinear by itself.
pub struct Quantizer<'a> {
    pub node: &'a Node,
    pub dtype: DType,
    /// Empty if it is computed.
    pub scales: Vec<f32>,
    pub zero_points: Vec<f32>,
    /// The constant that it quantizes, and its rank.
    pub constant: Option<(&'a str, usize)>,
    pub block_size: usize,
}

impl Quantizer<'_> {
    /// `None` for one scale.
    pub fn axis(&self) -> Option<usize> {
        let axis = self.node.int("axis").unwrap_or(1);
        let rank = self.constant.map_or(0, |(_, rank)| rank as i64);
        (self.scales.len() > 1).then(|| if axis < 0 { axis + rank } else { axis }.max(0) as usize)
    }

    /// The first zero point, which is 0 if it is left out.
    pub fn zero_point(&self) -> f32 {
        self.zero_points.first().copied().unwrap_or(0.0)
    }

    /// Whether the two give every value the same level.
    pub fn equals(&self, other: &Self) -> bool {
        self.dtype == other.dtype && self.scales == other.scales && self.zero_point() == other.zero_point()
    }
}

pub fn is_quantize(node: &Node) -> bool {
    node.op_type == "QuantizeLinear"
}

/// Whether onnxruntime's optimizer may delete the node, or copy a quantizer across it.
pub fn is_transparent(node: &Node) -> bool {
    moves_elements(node) || node.is_any(&["Identity", "Dropout", "Cast"])
}

impl<'a> Reader<'a> {
    /// Reads the main graph, which must be sorted.
    pub fn new(model: &'a Model, target: Target) -> Self {
        Self::of(&model.graph, target, model.opset().unwrap_or(0), None)
    }

    /// Reads a subgraph of one of this graph's nodes.
    pub fn within<'b>(&'b self, graph: &'b Graph) -> Reader<'b> {
        Reader::of(graph, self.target, self.opset, Some(self))
    }

    /// Calls `visit` for this graph and for each one inside it.
    pub fn visit(&self, visit: &mut impl FnMut(&Reader)) {
        visit(self);
        self.links.graph.nodes.iter().flat_map(Node::subgraphs).for_each(|inner| self.within(inner).visit(visit));
    }

    fn of(graph: &'a Graph, target: Target, opset: i64, outer: Option<&'a Reader<'a>>) -> Self {
        let is_numeric = |tensor: &Tensor| tensor.dtype().bits() > 0;
        let stored = graph.initializers.iter().map(|(name, stored)| (name.as_str(), stored.tensor.clone()));
        let constants = stored.filter(|(_, tensor)| is_numeric(tensor)).collect();
        let mut reader = Self {
            target,
            opset,
            links: Links::new(graph),
            read_counts: graph.read_counts(),
            constants,
            facts: OnceCell::new(),
            outer,
        };
        for node in &graph.nodes {
            let input = reader.constant(node, 0);
            let value = match node.kind().as_str() {
                "Identity" => input.cloned(),
                "Cast" => {
                    let to = node.int("to").map(DType::from_onnx).filter(|to| to.bits() > 0);
                    input.zip(to).map(|(from, to)| from.cast(to))
                }
                _ => node.constant_value(),
            };
            reader.constants.extend(node.output(0).zip(value.filter(is_numeric)));
        }
        reader
    }

    /// Returns a constant of this graph, or of one around it.
    pub fn value(&self, name: &str) -> Option<&Tensor> {
        self.constants.get(name).or_else(|| self.outer?.value(name))
    }

    /// Returns what our shape rules know of a value, if they take the whole graph.
    pub fn fact(&self, name: &str) -> Option<&Fact> {
        self.facts.get_or_init(|| Facts::of(self.links.graph).ok()).as_ref()?.get(name)
    }

    pub fn constant(&self, node: &Node, index: usize) -> Option<&Tensor> {
        self.value(node.input(index)?)
    }

    /// Returns the constant that an input comes from, if its elements are at most moved on the way.
    pub fn moved_constant(&self, node: &'a Node, index: usize) -> Option<&Tensor> {
        let name = node.input(index)?;
        self.value(name).or_else(|| self.value(self.links.trace_back(name, moves_elements).0))
    }

    /// Describes a DequantizeLinear. Returns `None` for any other node.
    pub fn quantizer(&self, node: &'a Node) -> Option<Quantizer<'a>> {
        (node.op_type == "DequantizeLinear").then_some(())?;
        let (source, _) = self.links.trace_back(node.input(0)?, |node| node.is("Clip") || moves_elements(node));
        let quantize = self.links.producer(source).filter(|node| is_quantize(node));
        let stored = self.constant(node, 2).or(self.value(source)).map(Tensor::dtype);
        let dtype = stored.or(quantize.map(|node| self.output_type(node))).unwrap_or(DType::UInt8);
        Some(self.describe(node, dtype, quantize.and_then(|node| node.input(0)).unwrap_or(source)))
    }

    /// Describes a QuantizeLinear of an activation. Returns `None` for any other node.
    pub fn activation_quantizer(&self, node: &'a Node) -> Option<Quantizer<'a>> {
        let input = node.input(0).filter(|_| is_quantize(node) && node.output(0).is_some())?;
        Some(self.describe(node, self.output_type(node), input)).filter(|quantizer| quantizer.constant.is_none())
    }

    fn output_type(&self, quantize: &Node) -> DType {
        let stated = quantize.int("output_dtype").filter(|&code| code != 0).map(DType::from_onnx);
        self.constant(quantize, 2).map(Tensor::dtype).or(stated).unwrap_or(DType::UInt8)
    }

    fn describe(&self, node: &'a Node, dtype: DType, source: &'a str) -> Quantizer<'a> {
        let values = |index| self.constant(node, index).map(|tensor| tensor.to_f32().into_owned()).unwrap_or_default();
        let (origin, _) = self.links.trace_back(source, |node| node.is_any(&["Transpose", "Identity", "Cast"]));
        Quantizer {
            node,
            dtype,
            scales: values(1),
            zero_points: values(2),
            constant: self.value(origin).map(|tensor| (origin, tensor.shape().len())),
            block_size: node.int("block_size").unwrap_or(0).max(0) as usize,
        }
    }

    /// Returns the quantizer that an input comes straight from.
    pub fn before(&self, node: &Node, index: usize) -> Option<Quantizer<'a>> {
        self.quantizer(self.links.producer(node.input(index)?)?)
    }

    /// Returns the quantizer that an input may come straight from once onnxruntime has optimized the graph.
    pub fn reaching(&self, node: &'a Node, index: usize) -> Option<Quantizer<'a>> {
        let (name, _) = self.links.trace_back(node.input(index)?, |node| is_transparent(node) || node.is("Pad"));
        self.quantizer(self.links.producer(name)?)
    }

    /// Returns the quantizer that alone reads a node's output, perhaps behind a Relu or Clip.
    pub fn after(&self, node: &Node) -> Option<Quantizer<'a>> {
        let output = node.output(0).filter(|name| !self.links.graph.output_names().contains(name))?;
        let readers = self.links.readers_past(output, |node| node.is_any(&["Relu", "Clip"]));
        let (first, _) = readers.first().filter(|_| readers.iter().all(|(reader, _)| is_quantize(reader)))?;
        self.links
            .readers_past(first.output(0)?, |node| node.is("Clip"))
            .iter()
            .find_map(|(node, _)| self.quantizer(node))
    }

    pub fn ends_in_integers(&self, node: &Node) -> bool {
        let readers =
            self.links.readers_past(node.output(0).unwrap_or_default(), |node| node.is_any(&["Relu", "Clip"]));
        !readers.is_empty() && readers.iter().all(|(reader, _)| is_quantize(reader))
    }

    /// Returns the greatest magnitude among the levels of an int8 weight.
    pub fn peak_level(&self, weight: &Quantizer<'a>) -> Option<f32> {
        let (source, path) =
            self.links.trace_back(weight.node.input(0)?, |node| node.is("Clip") || moves_elements(node));
        let levels = match self.links.producer(source).filter(|node| is_quantize(node)) {
            Some(quantize) => self.quantized(quantize)?,
            None => self.value(source)?.clone(),
        };
        // Reading the bytes spares a large weight a copy in floats.
        let levels = levels.bytes().iter().map(|&level| level as i8);
        let mut ends = [levels.clone().min()?, levels.max()?].map(f32::from);
        for clip in path.into_iter().filter(|node| node.is("Clip")) {
            let bound = |index| self.constant(clip, index).and_then(|bound| bound.to_f32().first().copied());
            ends = ends.map(|end| end.max(bound(1).unwrap_or(f32::MIN)).min(bound(2).unwrap_or(f32::MAX)));
        }
        Some(ends[1].max(-ends[0]))
    }

    /// Computes a QuantizeLinear of a float weight, which may be transposed first.
    fn quantized(&self, quantize: &'a Node) -> Option<Tensor> {
        let (source, transposes) = self.links.trace_back(quantize.input(0)?, |node| node.is("Transpose"));
        let weight = transposes.iter().fold(self.value(source)?.clone(), |weight, _| weight.transposed());
        let (spec, [scale, zero_point]) = self.parameters(quantize, self.output_type(quantize), &weight)?;
        Some(spec.quantize(&weight, &scale, &zero_point))
    }

    /// Computes a DequantizeLinear of stored integers, in the type of its scale.
    pub fn dequantized(&self, dequantize: &Node) -> Option<Tensor> {
        let levels = self.constant(dequantize, 0)?;
        let (spec, [scale, zero_point]) = self.parameters(dequantize, levels.dtype(), levels)?;
        Some(spec.dequantize(levels, &scale, &zero_point).cast(scale.dtype()))
    }

    /// Returns a Q's or DQ's specification, its scale, and a zero point for each scale, if they fit `x`.
    pub fn parameters(&self, node: &Node, dtype: DType, x: &Tensor) -> Option<(QuantSpec, [Tensor; 2])> {
        let scale = self.constant(node, 1).filter(|scale| scale.dtype().is_float())?;
        let spec =
            QuantSpec::of_linear(node, dtype, &Fact::constant(x.clone()), &Fact::constant(scale.clone())).ok()?;
        let zero_point = match node.input(2) {
            Some(name) => self.value(name).filter(|given| [1, scale.len()].contains(&given.len()))?.clone(),
            None => Tensor::zeros(dtype, &[]),
        };
        let spread = zero_point.take(scale.shape(), (0..scale.len()).map(|at| at % zero_point.len()));
        Some((spec, [scale.clone(), spread]))
    }
}
