//! Which input positions each output position of a Resize reads, and with what weights.

use anyhow::{Context, Result, ensure};

use super::target::{Target, crops, resized_axes};
use super::{ROI, is_nearest};
use crate::context::InferenceContext;
use crate::fact::known_dims;
use crate::graph::Node;

/// How far from a half a coordinate may be and still count as a tie. Dividing by a rounded scale
/// moves it off the half, and onnxruntime allows as much.
const TIE_TOLERANCE: f32 = 1e-6;

/// A sparse matrix that takes one axis from `input` positions to one for each row.
#[derive(Clone)]
pub struct AxisWeights {
    /// The axis of the tensor that is resized.
    pub axis: usize,
    /// The size of that axis before this step.
    pub input: usize,
    /// For each output position, the input positions that it reads and their weights. The row of an
    /// extrapolated position is empty.
    pub rows: Vec<Vec<(usize, f32)>>,
}

impl AxisWeights {
    /// Returns the transposed matrix, which carries a gradient back through this step.
    pub fn transposed(&self) -> Self {
        let mut rows = vec![Vec::new(); self.input];
        for (output, row) in self.rows.iter().enumerate() {
            for &(input, weight) in row {
                rows[input].push((output, weight));
            }
        }
        Self {
            axis: self.axis,
            input: self.rows.len(),
            rows,
        }
    }
}

/// Returns the steps of a Resize or its gradient in running order, for an `x` of this shape. Axes
/// that stay as they are have none.
pub fn axis_weights(ctx: &InferenceContext, shape: &[usize]) -> Result<Vec<AxisWeights>> {
    let target = Target::of(ctx, &known_dims(shape))?;
    let axes = resized_axes(ctx.node, shape.len())?;
    let regions = regions(ctx, axes.len())?;
    let mut steps = Vec::new();
    for (&axis, region) in axes.iter().zip(regions) {
        let (output, scale) = target.shape[axis]
            .known()
            .zip(target.scales[axis])
            .context("its scales or sizes must follow from constants and shapes")?;
        let input = shape[axis];
        if output == input && scale == 1.0 && region == WHOLE_AXIS {
            continue;
        }
        let sampler = Sampler {
            node: ctx.node,
            input,
            output,
            scale,
            region,
        };
        steps.push(AxisWeights {
            axis,
            input,
            rows: (0..output).map(|at| sampler.row(at)).collect(),
        });
    }
    // Inner axes cost the most for each element, so they go while the tensor is smallest: after the
    // other axes that shrink, and before the others that grow.
    steps.sort_by_key(|step| {
        let grows = step.rows.len() > step.input;
        if grows {
            shape.len() * 2 - step.axis
        } else {
            step.axis
        }
    });
    if ctx.node.is("Resize") {
        Ok(steps)
    } else {
        Ok(steps.iter().rev().map(AxisWeights::transposed).collect())
    }
}

/// The part of an axis that is resized, as shares of its length.
#[derive(Clone, Copy, PartialEq)]
struct Region {
    start: f32,
    end: f32,
}

const WHOLE_AXIS: Region = Region {
    start: 0.0,
    end: 1.0,
};

/// Returns the region of each of the `count` resized axes.
fn regions(ctx: &InferenceContext, count: usize) -> Result<Vec<Region>> {
    if !crops(ctx.node) {
        return Ok(vec![WHOLE_AXIS; count]);
    }
    let roi = ctx.value(ROI)?.to_f32();
    ensure!(
        roi.iter().all(|bound| bound.is_finite()),
        "its roi must be finite"
    );
    Ok((0..count)
        .map(|at| Region {
            start: roi[at],
            end: roi[count + at],
        })
        .collect())
}

/// Computes the weights of one axis.
///
/// Coordinates are float32, and computed in onnxruntime's order, since rounding decides which
/// neighbour is nearest.
struct Sampler<'a> {
    node: &'a Node,
    input: usize,
    output: usize,
    scale: f32,
    region: Region,
}

impl Sampler<'_> {
    /// Returns the input positions that an output position reads, and their weights.
    fn row(&self, at: usize) -> Vec<(usize, f32)> {
        let source = self.source(at as f32);
        if crops(self.node) && !(0.0..=self.input as f32 - 1.0).contains(&source) {
            Vec::new()
        } else if is_nearest(self.node) {
            vec![(self.clamped(self.nearest(source) as i64), 1.0)]
        } else {
            self.filtered(source.into())
        }
    }

    /// Returns where an output position lies in the input.
    fn source(&self, at: f32) -> f32 {
        let input = self.input as f32;
        let output = self.output as f32;
        let scale = self.scale;
        let Region { start, end } = self.region;
        match self
            .node
            .text("coordinate_transformation_mode")
            .unwrap_or("half_pixel")
        {
            "pytorch_half_pixel" | "align_corners" if self.output == 1 => 0.0,
            "align_corners" => at * (input - 1.0) / (output - 1.0),
            "asymmetric" => at / scale,
            "tf_half_pixel_for_nn" => (at + 0.5) / scale,
            "tf_crop_and_resize" if self.output == 1 => 0.5 * (start + end) * (input - 1.0),
            "tf_crop_and_resize" => {
                start * (input - 1.0) + at * (end - start) * (input - 1.0) / (output - 1.0)
            }
            "half_pixel_symmetric" => {
                input / 2.0 * (1.0 - output / (scale * input)) + (at + 0.5) / scale - 0.5
            }
            _ => (at + 0.5) / scale - 0.5,
        }
    }

    /// Rounds a coordinate to a position, as `nearest_mode` says.
    fn nearest(&self, source: f32) -> f32 {
        let is_tie = (source.fract() - 0.5).abs() <= TIE_TOLERANCE;
        match self.node.text("nearest_mode") {
            Some("floor") => source.floor(),
            Some("ceil") => source.ceil(),
            Some("round_prefer_ceil") if is_tie => source.ceil(),
            _ if is_tie => source.floor(),
            _ => source.round(),
        }
    }

    /// Returns the nearest position that lies inside the input.
    fn clamped(&self, position: i64) -> usize {
        position.clamp(0, self.input as i64 - 1) as usize
    }

    /// Returns the taps of linear or cubic interpolation around a coordinate. Their weights sum to
    /// 1.
    fn filtered(&self, source: f64) -> Vec<(usize, f32)> {
        let is_cubic = self.node.text("mode") == Some("cubic");
        let excludes_outside = self.node.flag("exclude_outside");
        let a = f64::from(self.node.float("cubic_coeff_a").unwrap_or(-0.75));
        let filter = |distance: f64| match distance {
            ..1.0 if is_cubic => ((a + 2.0) * distance - (a + 3.0)) * distance * distance + 1.0,
            ..2.0 if is_cubic => a * (((distance - 5.0) * distance + 8.0) * distance - 4.0),
            _ => (1.0 - distance).max(0.0),
        };
        // Antialiasing widens the filter by the factor by which the axis shrinks.
        let shrinking = if self.node.flag("antialias") {
            f64::from(self.scale).min(1.0)
        } else {
            1.0
        };
        let support = if is_cubic { 2.0 } else { 1.0 };
        let radius = support / shrinking;

        let mut taps: Vec<(usize, f64)> = Vec::new();
        for position in (source - radius).ceil() as i64..=(source + radius).floor() as i64 {
            let inside = self.clamped(position);
            let is_outside = inside as i64 != position;
            let weight = filter((position as f64 - source).abs() * shrinking);
            if weight == 0.0 || (is_outside && excludes_outside) {
                continue;
            }
            // The taps beyond an edge all read the position at that edge.
            match taps.last_mut() {
                Some((last, total)) if *last == inside => *total += weight,
                _ => taps.push((inside, weight)),
            }
        }
        let total: f64 = taps.iter().map(|(_, weight)| weight).sum();
        taps.into_iter()
            .map(|(position, weight)| (position, (weight / total) as f32))
            .collect()
    }
}
