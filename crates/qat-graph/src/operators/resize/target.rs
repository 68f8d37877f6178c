//! The size and scale that a Resize asks of each axis. The arithmetic is float32, which decides sizes in onnxruntime.

use anyhow::{Result, bail, ensure};

use super::given;
use crate::operators::reshape::distinct_axes;
use crate::{Dim, Node, Site, show_dims};

pub struct Target {
    pub shape: Vec<Dim>,
    /// Not always the ratio of the sizes, since those are rounded.
    pub scales: Vec<Option<f32>>,
}

/// The axes that the elements of roi, scales and sizes stand for.
pub fn resized_axes(node: &Node, rank: usize) -> Result<Vec<usize>> {
    let given = node.ints("axes").filter(|axes| !axes.is_empty());
    given.map_or_else(|| Ok((0..rank).collect()), |axes| distinct_axes(axes, rank))
}

pub fn crops(node: &Node) -> bool {
    node.text("coordinate_transformation_mode") == Some("tf_crop_and_resize")
}

/// The policy, unless it is to stretch.
pub fn keeps_aspect_ratio(node: &Node) -> Option<&str> {
    node.text("keep_aspect_ratio_policy").filter(|&policy| policy != "stretch")
}

impl Target {
    pub fn of(site: &Site, input: &[Dim]) -> Result<Self> {
        let axes = resized_axes(site.node, input.len())?;
        let has_length = |index, length| given(site, index).is_some_and(|fact| fact.shape == [Some(length)]);
        ensure!(!crops(site.node) || has_length(1, 2 * axes.len()), "its roi must have {} values", 2 * axes.len());
        let old: Vec<Dim> = axes.iter().map(|&axis| input[axis]).collect();
        let new = match (given(site, 2), given(site, 3)) {
            (Some(_), None) if has_length(2, axes.len()) => from_scales(site, &old)?,
            (None, Some(sizes)) if has_length(3, axes.len()) => from_sizes(site.node, &old, &sizes.as_shape()?),
            _ => bail!("it needs either scales or sizes, with {} values", axes.len()),
        };
        let mut target = Self { shape: input.to_vec(), scales: vec![Some(1.0); input.len()] };
        for (&axis, (size, scale)) in axes.iter().zip(new) {
            ensure!(input[axis] != Some(0) || size <= Some(0), "it cannot fill the empty input {}", show_dims(input));
            (target.shape[axis], target.scales[axis]) = (size, scale);
        }
        Ok(target)
    }
}

fn from_scales(site: &Site, old: &[Dim]) -> Result<Vec<(Dim, Option<f32>)>> {
    let Some(scales) = &site.float_input(2)?.value else { return Ok(vec![(None, None); old.len()]) };
    let scales = scales.to_f32();
    ensure!(scales.iter().all(|&scale| scale > 0.0 && scale.is_finite()), "its scales {scales:?} must be positive");
    let scaled = |size: usize, scale: f32| if scale == 1.0 { size } else { (size as f32 * scale) as usize };
    Ok(old
        .iter()
        .zip(scales.iter())
        .map(|(size, &scale)| (size.map(|size| scaled(size, scale)), Some(scale)))
        .collect())
}

fn from_sizes(node: &Node, old: &[Dim], sizes: &[Dim]) -> Vec<(Dim, Option<f32>)> {
    let ratio = |(&old, &new): (&Dim, &Dim)| Some(if old? == new? { 1.0 } else { new? as f32 / old? as f32 });
    let ratios = old.iter().zip(sizes).map(ratio);
    let Some(policy) = keeps_aspect_ratio(node) else { return sizes.iter().copied().zip(ratios).collect() };
    let decide = if policy == "not_larger" { f32::min } else { f32::max };
    let scale = ratios.reduce(|a, b| Some(decide(a?, b?))).flatten();
    old.iter()
        .map(|size| (size.zip(scale).map(|(size, scale)| (size as f32 * scale).round() as usize), scale))
        .collect()
}
