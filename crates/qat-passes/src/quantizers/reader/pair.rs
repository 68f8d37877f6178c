//! A DequantizeLinear with its QuantizeLinear, read with whatever is known about the graph.

use qat_graph::operators::moves_elements;
use qat_graph::{DType, Facts, Node, QuantSpec, Tensor, UseDef, normalize_axis};

use crate::quantizers::operators::{is_dequantize, is_quantize};

/// What is known about the values of a graph. Any of them may be unknown.
pub trait KnownValues {
    /// Returns the elements of a value.
    fn known_value(&self, name: &str) -> Option<&Tensor>;

    /// Returns the element type of a value.
    fn known_type(&self, name: &str) -> Option<DType>;
}

impl KnownValues for Facts {
    fn known_value(&self, name: &str) -> Option<&Tensor> {
        self.value(name)
    }

    fn known_type(&self, name: &str) -> Option<DType> {
        self.get(name).map(|fact| fact.dtype)
    }
}

/// A DequantizeLinear, and where its levels come from.
pub struct Pair<'a> {
    /// The DequantizeLinear.
    pub dequantize: &'a Node,
    /// The QuantizeLinear that makes the levels. Stored or computed integers have none.
    pub quantize: Option<&'a Node>,
    /// The name of the levels, before any node has moved or clipped them.
    pub levels: &'a str,
    /// The nodes that move or clip the levels on their way to the DQ, in running order.
    between: Vec<&'a Node>,
}

impl<'a> Pair<'a> {
    /// Traces a DequantizeLinear back to its levels. Returns `None` for any other node.
    pub fn find(dequantize: &'a Node, use_def: &UseDef<'a>) -> Option<Self> {
        if !is_dequantize(dequantize) {
            return None;
        }
        let keeps_levels = |node: &Node| node.is("Clip") || moves_elements(node);
        let (levels, between) = use_def.trace_back(dequantize.input(0)?, keeps_levels);
        Some(Self {
            dequantize,
            quantize: quantize_of(use_def, levels),
            levels,
            between,
        })
    }

    /// The node whose scale and zero point define the levels: the Q, or else the DQ.
    pub fn defining_node(&self) -> &'a Node {
        self.quantize.unwrap_or(self.dequantize)
    }

    /// The tensor that is quantized: the input of the Q, or else the levels themselves.
    pub fn tensor(&self) -> Option<&'a str> {
        match self.quantize {
            Some(quantize) => quantize.input(0),
            None => Some(self.levels),
        }
    }

    /// The type in which the DQ takes the levels: that of its zero point, or else their own.
    pub fn read_type(&self, known: &impl KnownValues) -> Option<DType> {
        zero_point_type(self.dequantize, known).or_else(|| known.known_type(self.levels))
    }

    /// The bounds of each Clip on the levels, in running order.
    pub fn clips(&self, known: &impl KnownValues) -> Vec<ClipBounds> {
        let clips = self.between.iter().filter(|node| node.is("Clip"));
        clips.map(|clip| ClipBounds::of(clip, known)).collect()
    }

    /// The quantizer, with the range that its Clips leave. Returns `None` if the facts do not tell
    /// its type or its granularity.
    pub fn spec(&self, facts: &Facts) -> Option<QuantSpec> {
        let node = self.defining_node();
        if node.input(2).is_some() && zero_point_type(node, facts).is_none() {
            return None;
        }
        let dtype = match self.quantize {
            Some(quantize) => written_type(quantize, facts),
            None => self.read_type(facts)?,
        };
        let mut spec = QuantSpec::per_tensor(dtype).ok()?;
        if facts.get(node.input(1)?)?.count() != Some(1) {
            let axis = match usize::try_from(stated_axis(node)) {
                Ok(axis) => axis,
                Err(_) => {
                    normalize_axis(stated_axis(node), facts.get(node.input(0)?)?.rank()).ok()?
                }
            };
            spec.axis = Some(axis);
            spec.block_size = stated_block_size(node)?;
        }
        Some(
            self.clips(facts)
                .iter()
                .fold(spec, |spec, clip| clip.narrow(spec)),
        )
    }
}

/// The bounds of a Clip. One that is absent or unknown is the least or the greatest float.
#[derive(Clone, Copy, Debug)]
pub struct ClipBounds {
    low: f32,
    high: f32,
}

impl ClipBounds {
    /// Reads the bounds from the inputs of a Clip.
    pub fn of(clip: &Node, known: &impl KnownValues) -> Self {
        let bound = |index| {
            known
                .known_value(clip.input(index)?)?
                .to_f32()
                .first()
                .copied()
        };
        Self {
            low: bound(1).unwrap_or(f32::MIN),
            high: bound(2).unwrap_or(f32::MAX),
        }
    }

    /// Clips one level.
    pub fn apply(&self, level: f32) -> f32 {
        level.max(self.low).min(self.high)
    }

    /// Returns the quantizer with the part of its range that lies within the bounds. If no part
    /// does, its `min` is greater than its `max`.
    pub fn narrow(&self, spec: QuantSpec) -> QuantSpec {
        QuantSpec {
            min: spec.min.max(self.low),
            max: spec.max.min(self.high),
            ..spec
        }
    }
}

/// Returns the QuantizeLinear whose output these levels are, if one is.
pub fn quantize_of<'a>(use_def: &UseDef<'a>, levels: &str) -> Option<&'a Node> {
    use_def.producer(levels).filter(|node| is_quantize(node))
}

/// Returns the initializer of which a quantized tensor is a rearrangement, if it is a weight. The
/// rows that a Gather picks from a table are an activation.
pub fn stored_weight<'a>(use_def: &UseDef<'a>, tensor: &'a str) -> Option<&'a str> {
    let (root, _) = use_def.trace_back(tensor, |node| moves_elements(node) && !node.is("Gather"));
    use_def.graph.constant(root).map(|_| root)
}

/// Returns the type that a QuantizeLinear states in its attribute `output_dtype`.
pub fn stated_type(quantize: &Node) -> Option<DType> {
    quantize
        .int("output_dtype")
        .filter(|&code| code != 0)
        .map(DType::from_onnx)
}

/// Returns the type of the levels that a QuantizeLinear writes.
pub(super) fn written_type(quantize: &Node, known: &impl KnownValues) -> DType {
    zero_point_type(quantize, known)
        .or_else(|| stated_type(quantize))
        .unwrap_or(DType::UInt8)
}

/// Returns the axis of a Q's or DQ's scales, which counts from the end if it is negative.
pub(super) fn stated_axis(node: &Node) -> i64 {
    node.int("axis").unwrap_or(1)
}

/// Returns the block size of a Q or DQ: 0 without blocks, and `None` if it is negative.
pub(super) fn stated_block_size(node: &Node) -> Option<usize> {
    node.int("block_size").unwrap_or(0).try_into().ok()
}

fn zero_point_type(node: &Node, known: &impl KnownValues) -> Option<DType> {
    known.known_type(node.input(2)?)
}
