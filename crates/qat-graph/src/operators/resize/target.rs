//! The size and scale that a Resize asks of each axis.
//!
//! The arithmetic is float32, since that decides the sizes in onnxruntime.

use anyhow::{Result, bail, ensure};
use qat_expr::Dim::{Known, Unknown};
use qat_expr::{Dim, show_dims};

use super::{ROI, SCALES, SIZES, given};
use crate::context::InferenceContext;
use crate::graph::Node;
use crate::operators::reshape::distinct_axes;

/// What a Resize makes of each axis of its input, as far as that is known.
pub struct Target {
    /// The shape of the output.
    pub shape: Vec<Dim>,
    /// The scale of each axis. It is not always the ratio of the sizes, since those are rounded.
    pub scales: Vec<Option<f32>>,
}

/// The new size and the scale of one resized axis, as far as they are known.
#[derive(Clone, Copy)]
struct AxisTarget {
    size: Dim,
    scale: Option<f32>,
}

/// Returns the axes that the elements of roi, scales and sizes stand for.
pub fn resized_axes(node: &Node, rank: usize) -> Result<Vec<usize>> {
    match node.ints("axes") {
        Some(axes) if !axes.is_empty() => distinct_axes(axes, rank),
        _ => Ok((0..rank).collect()),
    }
}

/// Whether the node resizes only the region of its input that `roi` gives.
pub fn crops(node: &Node) -> bool {
    node.text("coordinate_transformation_mode") == Some("tf_crop_and_resize")
}

/// Returns the policy by which the node keeps the aspect ratio, or `None` if it stretches.
pub fn aspect_ratio_policy(node: &Node) -> Option<&str> {
    node.text("keep_aspect_ratio_policy")
        .filter(|&policy| policy != "stretch")
}

impl Target {
    /// Works out the target of a Resize or its gradient, for an input of this shape.
    pub fn of(ctx: &InferenceContext, input: &[Dim]) -> Result<Self> {
        let axes = resized_axes(ctx.node, input.len())?;
        let has_length =
            |index, length| given(ctx, index).is_some_and(|fact| fact.shape == [Known(length)]);
        ensure!(
            !crops(ctx.node) || has_length(ROI, 2 * axes.len()),
            "its roi must have {} values",
            2 * axes.len()
        );
        let old_sizes: Vec<Dim> = axes.iter().map(|&axis| input[axis]).collect();
        let resized = match (given(ctx, SCALES), given(ctx, SIZES)) {
            (Some(_), None) if has_length(SCALES, axes.len()) => from_scales(ctx, &old_sizes)?,
            (None, Some(sizes)) if has_length(SIZES, axes.len()) => {
                from_sizes(ctx.node, &old_sizes, &sizes.as_shape()?)
            }
            _ => bail!(
                "it needs either scales or sizes, with {} values",
                axes.len()
            ),
        };
        let mut target = Self {
            shape: input.to_vec(),
            scales: vec![Some(1.0); input.len()],
        };
        for (&axis, AxisTarget { size, scale }) in axes.iter().zip(resized) {
            let fills_empty_axis =
                input[axis] == Known(0) && size.known().is_some_and(|size| size > 0);
            ensure!(
                !fills_empty_axis,
                "it cannot fill the empty input {}",
                show_dims(input)
            );
            target.shape[axis] = size;
            target.scales[axis] = scale;
        }
        Ok(target)
    }
}

/// Works out each axis from the input `scales`. The new sizes round down.
fn from_scales(ctx: &InferenceContext, old_sizes: &[Dim]) -> Result<Vec<AxisTarget>> {
    let Some(scales) = &ctx.float_input(SCALES)?.value else {
        return Ok(vec![
            AxisTarget {
                size: Unknown,
                scale: None
            };
            old_sizes.len()
        ]);
    };
    let scales = scales.to_f32();
    ensure!(
        scales.iter().all(|&scale| scale > 0.0 && scale.is_finite()),
        "its scales {scales:?} must be positive"
    );
    let resize = |(old_size, &scale): (&Dim, &f32)| {
        let size = match *old_size {
            Known(size) if scale != 1.0 => Known((size as f32 * scale) as usize),
            size if scale.fract() == 0.0 => size * Known(scale as usize),
            _ => Unknown,
        };
        AxisTarget {
            size,
            scale: Some(scale),
        }
    };
    Ok(old_sizes.iter().zip(scales.iter()).map(resize).collect())
}

/// Works out each axis from the input `sizes`. If the aspect ratio is kept, the smallest or the
/// largest of the ratios scales them all.
fn from_sizes(node: &Node, old_sizes: &[Dim], sizes: &[Dim]) -> Vec<AxisTarget> {
    let ratio = |(&old, &new): (&Dim, &Dim)| {
        let (old, new) = old.known().zip(new.known())?;
        Some(if old == new {
            1.0
        } else {
            new as f32 / old as f32
        })
    };
    let ratios = old_sizes.iter().zip(sizes).map(ratio);
    let Some(policy) = aspect_ratio_policy(node) else {
        return sizes
            .iter()
            .zip(ratios)
            .map(|(&size, scale)| AxisTarget { size, scale })
            .collect();
    };
    let decide = if policy == "not_larger" {
        f32::min
    } else {
        f32::max
    };
    let known_ratios: Option<Vec<f32>> = ratios.collect();
    let scale = known_ratios.and_then(|ratios| ratios.into_iter().reduce(decide));
    let resize = |old_size: &Dim| {
        let scaled = |(size, scale): (usize, f32)| (size as f32 * scale).round() as usize;
        let size = old_size.known().zip(scale).map(scaled).into();
        AxisTarget { size, scale }
    };
    old_sizes.iter().map(resize).collect()
}
