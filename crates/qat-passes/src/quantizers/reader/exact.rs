//! Traces a DequantizeLinear back across the nodes that provably commute with quantizing.

use anyhow::Result;
use qat_graph::operators::quantize::linear_spec;
use qat_graph::operators::{Role, moves_elements, reshape, role};
use qat_graph::{DType, Dim, Facts, InferenceContext, Node, QuantSpec, UseDef};

use super::pair::{ClipBounds, quantize_of};

/// A DequantizeLinear and where its levels come from, in a graph whose shapes are all known.
///
/// Unlike a [`Pair`](super::Pair), it stops at a Clip with computed bounds and at a move that
/// breaks up the axis of the scales, and it passes a Cast that loses no level.
pub struct ExactPair<'a> {
    /// The DequantizeLinear.
    pub dequantize: &'a Node,
    /// The QuantizeLinear that makes the levels. Stored or computed integers have none.
    pub quantize: Option<&'a Node>,
    /// The name of the levels: a QuantizeLinear's output, a constant, or any other integers.
    pub levels: &'a str,
    /// The DQ's quantizer as it applies to `levels`, with the range that any Clip on the way
    /// leaves.
    pub spec: QuantSpec,
    /// The nodes on the way that move elements, in running order, each with the position of the
    /// output that is taken.
    pub moves: Vec<(&'a Node, usize)>,
}

impl<'a> ExactPair<'a> {
    /// Traces a DequantizeLinear back to its levels.
    pub fn find(dequantize: &'a Node, use_def: &UseDef<'a>, facts: &Facts) -> Result<Self> {
        let mut spec = linear_spec(&facts.ctx(dequantize))?;
        let mut levels = dequantize.inputs[0].as_str();
        let mut moves = Vec::new();
        while let Some(node) = use_def.producer(levels) {
            let Some(earlier) = spec_before(node, levels, spec, facts)? else {
                break;
            };
            if moves_elements(node) && !node.is("Identity") {
                let position = node.outputs.iter().position(|name| name == levels);
                moves.extend(position.map(|position| (node, position)));
            }
            spec = earlier;
            levels = &node.inputs[0];
        }
        moves.reverse();
        Ok(Self {
            dequantize,
            quantize: quantize_of(use_def, levels),
            levels,
            spec,
            moves,
        })
    }
}

/// Returns the quantizer of a node's first input that equals `spec` on this output of the node, or
/// `None` if quantizing cannot be moved across the node.
fn spec_before(
    node: &Node,
    output: &str,
    spec: QuantSpec,
    facts: &Facts,
) -> Result<Option<QuantSpec>> {
    let ctx = facts.ctx(node);
    match node.kind().as_str() {
        "Identity" => Ok(Some(spec)),
        "Clip" if ctx.present().skip(1).all(|bound| bound.value.is_some()) => {
            let narrowed = ClipBounds::of(node, facts).narrow(spec);
            Ok((narrowed.min <= narrowed.max).then_some(narrowed))
        }
        "Cast" => Ok(spec_before_cast(ctx.input(0).dtype, spec)),
        _ if moves_elements(node) => match spec.axis {
            None => Ok(Some(spec)),
            Some(_) if spec.block_size > 0 => Ok(None),
            Some(axis) => {
                let before = axis_before(&ctx, &facts[output].shape, axis)?;
                Ok(before.map(|axis| QuantSpec {
                    axis: Some(axis),
                    ..spec
                }))
            }
        },
        _ => Ok(None),
    }
}

/// Returns the quantizer of the integers that a Cast widens, or `None` if the Cast can lose levels.
fn spec_before_cast(input_type: DType, spec: QuantSpec) -> Option<QuantSpec> {
    let from = QuantSpec::per_tensor(input_type).ok()?;
    let to = QuantSpec::per_tensor(spec.dtype).ok()?;
    let widens = from.dtype.is_integer()
        && to.dtype.is_integer()
        && to.min <= from.min
        && from.max <= to.max;
    widens.then(|| QuantSpec {
        dtype: from.dtype,
        min: spec.min.max(from.min),
        max: spec.max.min(from.max),
        ..spec
    })
}

/// Returns the axis of a move's input that becomes `axis` of its result, if the same scales fit
/// there.
fn axis_before(ctx: &InferenceContext, result: &[Dim], axis: usize) -> Result<Option<usize>> {
    if ctx.node.is("Transpose") {
        return Ok(Some(reshape::permutation(ctx)?[axis]));
    }
    if ctx.node.is("Gather") {
        // The axes of the indices take the place of the axis that they pick from.
        let picked = ctx.axis(0)?;
        let index_rank = ctx.input(1).rank();
        if axis < picked {
            return Ok(Some(axis));
        }
        return Ok((axis >= picked + index_rank).then(|| axis + 1 - index_rank));
    }
    if role(ctx.node) == Role::Reshape {
        let input = &ctx.input(0).shape;
        let is_same_axis = |before: &usize| {
            let found = size_and_stride(input, *before);
            found.is_some() && found == size_and_stride(result, axis)
        };
        return Ok((0..input.len()).find(is_same_axis));
    }
    Ok(None)
}

/// Returns the size of an axis, and the number of elements in one step along it.
fn size_and_stride(shape: &[Dim], axis: usize) -> Option<(usize, usize)> {
    let stride: Dim = shape[axis + 1..].iter().copied().product();
    shape[axis].known().zip(stride.known())
}
