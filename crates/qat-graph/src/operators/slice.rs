//! Cutting tensors apart and joining them.

use anyhow::{Context, Result, ensure};
use qat_expr::Dim::{Known, Unknown};
use qat_expr::{DType, Dim, Term, show_dims};

use super::Declared::Int;
use super::broadcast::{agree, common_type, strided_positions, strides};
use super::gather::{positions, scatter_flat};
use super::reshape::distinct_axes;
use super::{Backward, MANY, Operator, Role};
use crate::context::InferenceContext;
use crate::fact::Fact;
use crate::graph::Builder;
use crate::tensor::Tensor;

/// A bound from which on exporters mean the end of an axis.
const OPEN_END: i64 = 1 << 29;

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("Slice", 3..=5, |ctx| {
        Ok(vec![
            ctx.input(0).with_shape(sliced(ctx, &ctx.input(0).shape)?),
        ])
    })
    .sized_by(&[1, 2, 3, 4])
    .role(Role::Move)
    .evaluate(evaluate_slice)
    .gradient_of(&[0], slice_gradient),
    // Inputs: dy, the starts, ends, axes and steps, and the shape of x. The shape comes last, so
    // that the bounds keep the positions that they have in Slice.
    Operator::new("qat.SliceGrad", 6..=6, |ctx| {
        let dy = ctx.float_input(0)?;
        let shape = ctx.input(5).as_shape()?;
        agree(&sliced(ctx, &shape)?, &dy.shape)?;
        Ok(vec![dy.with_shape(shape)])
    })
    .sized_by(&[1, 2, 3, 4, 5])
    .body(|node, b| {
        let [dy, starts, ends, axes, steps, shape] = node.first_inputs();
        let destinations = b.op("Slice", &[&positions(b, shape), starts, ends, axes, steps]);
        Ok(vec![scatter_flat(b, dy, &destinations, shape)])
    }),
    Operator::new("Concat", 1..=MANY, infer_concat)
        .attributes(&[Int("axis")])
        .evaluate(evaluate_concat)
        .gradient(concat_gradient),
    Operator::new("Split", 1..=2, infer_split)
        .sized_by(&[1])
        .outputs(MANY)
        .attributes(&[Int("axis"), Int("num_outputs")])
        .role(Role::Move)
        .gradient_of(&[0], |g, _| {
            let parts: Vec<String> = (0..g.output_gradients.len())
                .map(|index| g.output_gradient(index))
                .collect();
            Ok(g.concat_all(&parts, g.ctx.axis(0)? as i64))
        }),
];

/// The positions that a slice takes from one axis.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Span {
    /// The first position.
    pub start: usize,
    /// How many positions are taken.
    pub count: usize,
    /// The distance from each position to the next, which is negative for a reversed slice.
    pub step: isize,
}

impl Span {
    /// Returns the span of a whole axis of this size.
    pub fn whole(size: usize) -> Self {
        Self {
            start: 0,
            count: size,
            step: 1,
        }
    }

    /// Returns the span that these bounds of a Slice take from an axis of this size.
    fn clamped(size: usize, start: i64, end: i64, step: i64) -> Self {
        // Exporters use the limits of int64 as bounds, so the arithmetic needs more bits.
        let size = size as i128;
        let step = i128::from(step);
        let absolute = |bound: i64| i128::from(bound) + if bound < 0 { size } else { 0 };
        let (start, end) = if step > 0 {
            (absolute(start).clamp(0, size), absolute(end).clamp(0, size))
        } else {
            (
                absolute(start).max(0).min(size - 1),
                absolute(end).clamp(-1, size - 1),
            )
        };
        let count = ((end - start + step - step.signum()) / step).max(0);
        Self {
            start: start.max(0) as usize,
            count: count as usize,
            step: if count > 1 { step as isize } else { 1 },
        }
    }
}

/// The bounds of a Slice along one axis, as far as they are known.
#[derive(Clone, Copy)]
struct Bounds {
    start: Option<Term>,
    end: Option<Term>,
    step: Option<i64>,
}

impl Bounds {
    /// Returns their span of an axis of this size, if they are known numbers.
    fn span(self, size: usize) -> Option<Span> {
        let start = self.start?.known()?;
        Some(Span::clamped(size, start, self.end?.known()?, self.step?))
    }

    /// Returns how many positions they take where a bound or the size is symbolic. A symbolic bound
    /// is taken to lie within the axis, as it does where a model crops a table to its input.
    fn symbolic_count(self, size: Dim) -> Option<Term> {
        let length = size.term()?;
        let position = |bound: Term| match (bound.known(), size) {
            (Some(bound), Known(size)) => Term::from(Span::clamped(size, 0, bound, 1).count as i64),
            (Some(OPEN_END..), _) => length,
            (Some(bound), _) if bound <= -OPEN_END => Term::from(0),
            _ if bound.is_negative() => length + bound,
            _ => bound,
        };
        let step = self.step.filter(|&step| step > 0)?;
        let distance = position(self.end?) - position(self.start?);
        let count = (distance + Term::from(step - 1)).divided_by(step.into())?;
        // A short axis would give less than a known count, but any has a first and a last position.
        let takes_an_end = count.known() == Some(1) && matches!(self.start?.known(), Some(0 | -1));
        (count.known().is_none() || size.is_known() || takes_an_end).then_some(count)
    }
}

/// Returns the bounds in inputs 1 to 4 for each axis that they cut.
fn bounds(ctx: &InferenceContext, rank: usize) -> Result<Vec<Option<Bounds>>> {
    let starts = ctx.input(1).terms()?;
    let ends = ctx.input(2).terms()?;
    let given_axes = ctx
        .ints(3)?
        .unwrap_or_else(|| (0..starts.len() as i64).collect());
    let axes = distinct_axes(&given_axes, rank)?;
    let steps = match ctx.optional(4) {
        Some(steps) => steps.elements()?,
        None => vec![Some(1); starts.len()],
    };
    ensure!(
        [ends.len(), axes.len(), steps.len()] == [starts.len(); 3],
        "its bounds differ in length"
    );
    ensure!(!steps.contains(&Some(0)), "a step is 0");
    let mut bounds = vec![None; rank];
    for (at, &axis) in axes.iter().enumerate() {
        bounds[axis] = Some(Bounds {
            start: starts[at],
            end: ends[at],
            step: steps[at],
        });
    }
    Ok(bounds)
}

/// Returns the spans that a Slice or SliceGrad takes from a tensor of this shape.
pub fn spans(ctx: &InferenceContext, shape: &[usize]) -> Result<Vec<Span>> {
    let span = |(bounds, &size): (Option<Bounds>, _)| {
        bounds.map_or(Some(Span::whole(size)), |bounds| bounds.span(size))
    };
    let axes = bounds(ctx, shape.len())?.into_iter().zip(shape);
    let spans: Option<_> = axes.map(span).collect();
    spans.context("its bounds must follow from constants and shapes")
}

/// Returns the shape of what the node takes from a tensor of this shape.
fn sliced(ctx: &InferenceContext, shape: &[Dim]) -> Result<Vec<Dim>> {
    let count = |(bounds, &size): (Option<Bounds>, &Dim)| {
        let Some(bounds) = bounds else { return size };
        match size.known().and_then(|size| bounds.span(size)) {
            Some(span) => Known(span.count),
            None => bounds.symbolic_count(size).into(),
        }
    };
    let axes = bounds(ctx, shape.len())?.into_iter().zip(shape);
    Ok(axes.map(count).collect())
}

fn evaluate_slice(ctx: &InferenceContext, _: DType, shape: &[usize]) -> Result<Tensor> {
    let x = ctx.value(0)?;
    let axes: Vec<_> = spans(ctx, x.shape())?
        .into_iter()
        .zip(strides(x.shape()))
        .collect();
    let steps: Vec<isize> = axes
        .iter()
        .map(|(span, stride)| span.step * stride)
        .collect();
    let offset = axes
        .iter()
        .map(|(span, stride)| span.start * *stride as usize)
        .sum();
    Ok(x.take(shape, strided_positions(shape, &steps, offset)))
}

fn slice_gradient(g: &Backward, _: usize) -> Result<String> {
    let dy = g.dy();
    let shape = g.shape(g.x(0));
    let starts = g.cast(g.x(1), DType::Int64);
    let ends = g.cast(g.x(2), DType::Int64);
    let axes = match g.ctx.node.input(3) {
        Some(axes) => g.cast(axes, DType::Int64),
        None => g.range(&g.shape(g.x(1))),
    };
    let steps = match g.ctx.node.input(4) {
        Some(steps) => g.cast(steps, DType::Int64),
        None => g.filled(&g.shape(g.x(1)), Tensor::vector(&[1])),
    };
    Ok(g.op(
        "qat.SliceGrad",
        &[&dy, &starts, &ends, &axes, &steps, &shape],
    ))
}

/// Takes the positions from `start` up to `end` of one axis. The bounds are vectors of length 1.
pub fn slice_axis(b: &Builder, x: &str, axis: i64, start: &str, end: &str) -> String {
    b.op("Slice", &[x, start, end, &b.ints(&[axis])])
}

/// Cuts the end off an axis, or adds zeros there, to give it a size. That is a vector of length 1.
pub fn resized_axis(b: &Builder, x: &str, axis: i64, size: &str) -> String {
    let amounts = b.concat(&[&b.ints(&[0]), &b.sub(size, &b.dim(x, axis))], 0);
    b.op("Pad", &[x, &amounts, "", &b.ints(&[axis])])
}

fn infer_concat(ctx: &InferenceContext) -> Result<Vec<Fact>> {
    let axis = ctx.input(0).axis(
        ctx.node
            .int("axis")
            .context("it lacks the attribute 'axis'")?,
    )?;
    let mut shape = ctx.input(0).shape.clone();
    for fact in ctx.present() {
        let mismatch = || {
            format!(
                "cannot join {} and {}",
                show_dims(&ctx.input(0).shape),
                show_dims(&fact.shape)
            )
        };
        shape[axis] = Unknown;
        shape = agree(&shape, &fact.shape).ok().with_context(mismatch)?;
    }
    shape[axis] = ctx.present().map(|fact| fact.shape[axis]).sum();
    let joined = Fact::new(common_type(ctx.present())?, shape);

    // A shape keeps its known sizes beside those that are computed.
    if joined.dtype == DType::Int64
        && joined.rank() == 1
        && ctx.present().any(|fact| fact.value.is_none())
    {
        let parts: Result<Vec<_>> = ctx.present().map(Fact::terms).collect();
        if let Ok(elements) = parts.map(|parts| parts.concat()) {
            return Ok(vec![Fact::integers(&[elements.len()], elements)]);
        }
    }
    Ok(vec![joined])
}

/// Returns a vector of the elements of several tensors, one tensor after the other.
pub fn joined(dtype: DType, parts: &[Tensor]) -> Tensor {
    let count = parts.iter().map(Tensor::len).sum();
    if dtype.is_integer() {
        let values = parts
            .iter()
            .flat_map(|part| part.to_i64().into_owned())
            .collect();
        Tensor::from_integers(dtype, &[count], values)
    } else {
        Tensor::from_reals(dtype, &[count], parts.iter().flat_map(Tensor::to_f64))
    }
}

/// Joins tensors of one type along an axis. There must be one at least, and their other sizes must
/// agree.
pub fn concatenated(parts: &[Tensor], axis: usize) -> Tensor {
    let dtype = parts[0].dtype();
    let mut shape = parts[0].shape().to_vec();
    shape[axis] = parts.iter().map(|part| part.shape()[axis]).sum();
    if dtype.is_sub_byte() {
        let wide: Vec<Tensor> = parts
            .iter()
            .map(|part| part.cast(dtype.widened()))
            .collect();
        return concatenated(&wide, axis).cast(dtype);
    }
    let rows: usize = shape[..axis].iter().product();
    let mut bytes = Vec::with_capacity(parts.iter().map(|part| part.bytes().len()).sum());
    for row in 0..rows {
        for part in parts {
            let width = part.bytes().len() / rows;
            bytes.extend_from_slice(&part.bytes()[row * width..][..width]);
        }
    }
    Tensor::from_bytes(dtype, &shape, bytes).expect("the parts fill the shape")
}

fn evaluate_concat(ctx: &InferenceContext, _: DType, _: &[usize]) -> Result<Tensor> {
    let parts: Vec<Tensor> = (0..ctx.inputs.len())
        .map(|index| ctx.value(index).cloned())
        .collect::<Result<_>>()?;
    Ok(concatenated(&parts, ctx.axis(0)?))
}

fn concat_gradient(g: &Backward, input: usize) -> Result<String> {
    let axis = g.ctx.axis(0)? as i64;
    // Gives the position at which the first `count` inputs end.
    let end_of = |count| {
        (0..count).fold(g.ints(&[0]), |offset, index| {
            g.add(&offset, &g.dim(g.x(index), axis))
        })
    };
    Ok(slice_axis(
        g,
        &g.dy(),
        axis,
        &end_of(input),
        &end_of(input + 1),
    ))
}

fn infer_split(ctx: &InferenceContext) -> Result<Vec<Fact>> {
    let x = ctx.input(0);
    let axis = ctx.axis(0)?;
    let part = |size| {
        let mut part = x.like();
        part.shape[axis] = size;
        part
    };
    Ok(split_sizes(ctx)?.into_iter().map(part).collect())
}

/// Returns the size of each part of a Split. Unless the node gives them, they are equal, and the
/// last takes what is left.
fn split_sizes(ctx: &InferenceContext) -> Result<Vec<Dim>> {
    let total = ctx.input(0).shape[ctx.axis(0)?];
    let parts = ctx.node.outputs.len();
    let sizes = match ctx.optional(1) {
        Some(given) => given.as_shape()?,
        None => {
            let end = |part: usize| {
                total
                    .known()
                    .map(|total| total.min(part * total.div_ceil(parts)))
            };
            (0..parts)
                .map(|part| {
                    end(part + 1)
                        .zip(end(part))
                        .map(|(end, start)| end - start)
                        .into()
                })
                .collect()
        }
    };
    let fits = sizes.len() == parts && total.may_equal(sizes.iter().copied().sum());
    ensure!(
        fits,
        "cannot split {} into {parts} parts of sizes {}",
        show_dims(&[total]),
        show_dims(&sizes)
    );
    Ok(sizes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bounds_are_clamped_as_onnx_says() {
        assert_eq!(
            Span::clamped(10, -3, i64::MAX, 2),
            Span {
                start: 7,
                count: 2,
                step: 2
            }
        );
        assert_eq!(
            Span::clamped(4, -1, i64::MIN, -1),
            Span {
                start: 3,
                count: 4,
                step: -1
            }
        );
        assert_eq!(Span::clamped(4, 1000, 1000, 1).count, 0);
        assert_eq!(Span::clamped(0, -1, i64::MIN, -1).count, 0);
    }
}
