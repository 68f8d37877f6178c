//! Operators that select by value, so that the sizes of their results are known only once they
//! have run.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use qat_expr::Dim::{Known, Unknown};
use qat_expr::{DType, show_dims};

use super::Declared::{self, Int};
use super::Operator;
use super::broadcast::agree;
use super::top_k::sort_keys;
use crate::context::InferenceContext;
use crate::fact::Fact;
use crate::graph::Builder;
use crate::tensor::Tensor;

const UNIQUE_ATTRIBUTES: &[Declared] = &[Int("axis"), Int("sorted")];

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("NonZero", 1..=1, |ctx| {
        let rank = ctx.input(0).rank().max(1);
        Ok(vec![Fact::new(DType::Int64, [Known(rank), Unknown])])
    })
    .selects(non_zero),
    Operator::composite("Compress", 2..=2, |ctx, b| {
        let condition = ctx.input(1);
        ensure!(
            condition.dtype == DType::Bool && condition.rank() == 1,
            "its condition must be a vector of bool"
        );
        let kept = b.op(
            "Squeeze",
            &[&b.op("NonZero", &[ctx.name(1)]), &b.ints(&[0])],
        );
        Ok(vec![take_slices(ctx, b, &kept)?])
    })
    .attributes(&[Int("axis")]),
    // The values are gathered from the input, so the first of each takes its gradient.
    Operator::composite("Unique", 1..=1, |ctx, b| {
        let indices = b.multi("qat.UniqueIndices", &[ctx.name(0)], &ctx.node.attributes, 3);
        Ok([vec![take_slices(ctx, b, &indices[0])?], indices].concat())
    })
    .outputs(4)
    .attributes(UNIQUE_ATTRIBUTES),
    // Outputs: those of Unique, without the first.
    Operator::new("qat.UniqueIndices", 1..=1, |ctx| {
        let x = ctx.input(0);
        let slices = match ctx.node.int("axis") {
            Some(axis) => x.shape[x.axis(axis)?],
            None => x.count().into(),
        };
        let vector = |length| Fact::new(DType::Int64, [length]);
        Ok(vec![vector(Unknown), vector(slices), vector(Unknown)])
    })
    .outputs(3)
    .attributes(UNIQUE_ATTRIBUTES)
    .selects(unique_indices)
    .body(|node, b| {
        let results = b.multi("Unique", &[&node.inputs[0]], &node.attributes, 4);
        Ok(results[1..].to_vec())
    }),
    Operator::new("NonMaxSuppression", 2..=5, infer_suppression)
        .attributes(&[Int("center_point_box")])
        .selects(suppress),
];

/// Gathers slices of the first input along the node's axis, or single elements if it has none.
fn take_slices(ctx: &InferenceContext, b: &Builder, indices: &str) -> Result<String> {
    let x = ctx.name(0);
    Ok(match ctx.node.int("axis") {
        Some(axis) => b.gather(x, indices, ctx.input(0).axis(axis)? as i64),
        None => {
            let flat = b.reshape(x, &b.unsqueeze(&b.op("Size", &[x]), &[0]));
            b.gather(&flat, indices, 0)
        }
    })
}

fn non_zero(ctx: &InferenceContext) -> Result<Vec<Tensor>> {
    let x = ctx.value(0)?;
    let values = x.to_f32();
    let found: Vec<usize> = (0..values.len()).filter(|&at| values[at] != 0.0).collect();
    // As in onnxruntime, a scalar counts as a vector.
    let shape = if x.shape().is_empty() {
        &[1]
    } else {
        x.shape()
    };
    let mut indices = Vec::with_capacity(shape.len() * found.len());
    for (axis, &size) in shape.iter().enumerate() {
        let stride: usize = shape[axis + 1..].iter().product();
        indices.extend(found.iter().map(|at| (at / stride % size) as i64));
    }
    Ok(vec![Tensor::from_i64(&[shape.len(), found.len()], indices)])
}

/// Returns where each distinct slice first occurs, which of them each slice is, and their counts.
fn unique_indices(ctx: &InferenceContext) -> Result<Vec<Tensor>> {
    let x = ctx.value(0)?;
    let (slices, inner) = match ctx.node.int("axis") {
        Some(axis) => {
            let axis = ctx.input(0).axis(axis)?;
            (x.shape()[axis], x.shape()[axis + 1..].iter().product())
        }
        None => (x.len(), 1),
    };
    let mut keys = vec![Vec::new(); slices];
    for (at, key) in sort_keys(x).into_iter().enumerate() {
        keys[at / inner % slices].push(key);
    }
    let mut occurrences: BTreeMap<Vec<i64>, Vec<usize>> = BTreeMap::new();
    for (slice, key) in keys.into_iter().enumerate() {
        occurrences.entry(key).or_default().push(slice);
    }
    let mut groups: Vec<Vec<usize>> = occurrences.into_values().collect();
    if ctx.node.int("sorted") == Some(0) {
        groups.sort_by_key(|group| group[0]);
    }
    let mut inverse = vec![0; slices];
    for (index, group) in groups.iter().enumerate() {
        for &slice in group {
            inverse[slice] = index as i64;
        }
    }
    let firsts = groups.iter().map(|group| group[0] as i64).collect();
    let counts = groups.iter().map(|group| group.len() as i64).collect();
    Ok([firsts, inverse, counts]
        .map(|values: Vec<i64>| Tensor::vector(&values))
        .into())
}

fn infer_suppression(ctx: &InferenceContext) -> Result<Vec<Fact>> {
    let boxes = &ctx.float_input(0)?.shape;
    let scores = &ctx.float_input(1)?.shape;
    let fits =
        matches!(scores[..], [batch, _, count] if agree(boxes, &[batch, count, Known(4)]).is_ok());
    ensure!(
        fits,
        "its boxes {} and scores {} must be [batch, boxes, 4] and [batch, classes, boxes]",
        show_dims(boxes),
        show_dims(scores)
    );
    Ok(vec![Fact::new(DType::Int64, [Unknown, Known(3)])])
}

/// A box, as its extent along each of the two axes.
struct Extents([[f32; 2]; 2]);

impl Extents {
    /// Reads a box that is given by two opposite corners, or else by its centre and its sizes.
    fn new(numbers: &[f32], is_centred: bool) -> Self {
        Self([0, 1].map(|axis| {
            let first = numbers[axis];
            let second = numbers[axis + 2];
            if is_centred {
                [first - second / 2.0, first + second / 2.0]
            } else {
                [first.min(second), first.max(second)]
            }
        }))
    }

    fn area(&self) -> f32 {
        self.0.iter().map(|[low, high]| high - low).product()
    }

    /// Returns the area of the intersection over that of the union.
    fn overlap(&self, other: &Self) -> f32 {
        let shared = |axis: usize| {
            let [low, high] = self.0[axis];
            let [other_low, other_high] = other.0[axis];
            (high.min(other_high) - low.max(other_low)).max(0.0)
        };
        let intersection = shared(0) * shared(1);
        if intersection > 0.0 {
            intersection / (self.area() + other.area() - intersection)
        } else {
            0.0
        }
    }
}

/// Keeps, for each sample and class, the best boxes that overlap no better one too much.
fn suppress(ctx: &InferenceContext) -> Result<Vec<Tensor>> {
    let setting = |index| ctx.value(index).ok()?.to_f64().first().copied();
    let max_count = setting(2).unwrap_or(0.0) as usize;
    let max_overlap = setting(3).unwrap_or(0.0) as f32;
    let min_score = setting(4).map(|score| score as f32);
    ensure!(
        (0.0..=1.0).contains(&max_overlap),
        "its IoU threshold {max_overlap} must be from 0 to 1"
    );
    let is_centred = ctx.node.flag("center_point_box");
    let numbers = ctx.value(0)?.to_f32();
    let boxes: Vec<Extents> = numbers
        .chunks(4)
        .map(|numbers| Extents::new(numbers, is_centred))
        .collect();
    let scores = ctx.value(1)?;
    let classes = scores.shape()[1];
    let count = scores.shape()[2];

    let mut selected = Vec::new();
    for (row, scores) in scores.to_f32().chunks(count.max(1)).enumerate() {
        let sample = row / classes;
        let boxes = &boxes[sample * count..][..count];
        let mut candidates: Vec<usize> = (0..count)
            .filter(|&at| min_score.is_none_or(|min| scores[at] > min))
            .collect();
        candidates.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        let mut kept: Vec<usize> = Vec::new();
        for candidate in candidates {
            if kept.len() == max_count {
                break;
            }
            let hides = |&better: &usize| boxes[better].overlap(&boxes[candidate]) > max_overlap;
            if !kept.iter().any(hides) {
                kept.push(candidate);
                selected.extend([sample, row % classes, candidate].map(|index| index as i64));
            }
        }
    }
    Ok(vec![Tensor::from_i64(&[selected.len() / 3, 3], selected)])
}
