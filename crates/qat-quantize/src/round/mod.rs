//! Rounds weights with their errors compensated, and corrects the biases for what is left.
//!
//! `statistics` gathers each weight's covariances, `covariance` factors them, and `compensate`
//! rounds with those factors.

pub mod compensate;
pub mod covariance;
pub mod on_device;
mod statistics;

use anyhow::Result;
use qat_base::Stage;
use qat_calibration::probe::Runner;
use qat_calibration::range::Fit;
use qat_graph::Tensor;
use rayon::prelude::*;

use crate::float_graph::FloatGraph;
use crate::linear::{LinearLayer, MatrixLayout};
use crate::placement::Placement;
use crate::tapped::TappedGraph;
use crate::weights::{BiasCorrection, RoundedWeight};
use compensate::{Rows, compensate};
use covariance::Feedback;
pub use statistics::WeightStatistics;
use statistics::max_related_rows;

/// The most bytes of all covariances together. A larger model gets narrower blocks.
const MAX_COVARIANCE_BYTES: usize = 1 << 30;
/// The widest block of a covariance. Factoring takes time in proportion to its cube.
pub const MAX_BLOCK_WIDTH: usize = 8192;
/// So many rows that pass nothing on to each other are rounded at a time.
const UNRELATED_ROWS: usize = 2048;
/// The least share by which the diagonal of the inputs' covariance is raised.
pub const INPUT_DAMPING: f64 = 0.01;
/// The same for that of the gradients, which is only a rough stand-in for the results' curvature.
const GRADIENT_DAMPING: f64 = 0.1;

/// Returns the widest block with which the covariances of these layers fit in memory together.
pub fn max_block_width(layers: &[LinearLayer]) -> usize {
    let bytes_at = |max_width: usize| -> usize {
        let of_layer = |layout: MatrixLayout| {
            let group_size = layout.channels / layout.groups;
            let of_columns = layout.depth * layout.depth.min(max_width);
            let of_rows = group_size * group_size.min(max_width).min(max_related_rows(layout));
            layout.groups * (of_columns + of_rows) * size_of::<f32>()
        };
        layers.iter().map(|layer| of_layer(layer.layout)).sum()
    };
    let mut max_width = MAX_BLOCK_WIDTH;
    while max_width > 1 && bytes_at(max_width) > MAX_COVARIANCE_BYTES {
        max_width /= 2;
    }
    max_width
}

/// Starts the statistics of each quantized weight that can be compensated, for so many samples.
pub fn start_statistics<'a>(
    float: &FloatGraph<'a>,
    placement: &Placement<'a>,
    tapped: &'a TappedGraph,
    samples: usize,
) -> Vec<WeightStatistics<'a>> {
    let layers: Vec<LinearLayer> = placement
        .weights
        .keys()
        .filter(|input| input.index == 1)
        .filter_map(|input| LinearLayer::of(float, float.use_def.producer(input.node)?))
        .collect();
    let max_width = max_block_width(&layers);

    let mut all = Vec::new();
    for &layer in &layers {
        if let Some(node) = tapped.node(layer.output()) {
            all.push(WeightStatistics::of_layer(layer, node, samples, max_width));
        }
    }
    for lookup in placement.tables.keys() {
        if let Some((name, table)) = float.own_table(lookup)
            && let Some(node) = tapped.node(lookup)
        {
            all.push(WeightStatistics::of_table(
                name, table, node, samples, max_width,
            ));
        }
    }
    all
}

/// Factors the statistics of each weight, and gathers what `use_factors` makes of its name and its
/// compensator. A weight whose statistics have seen nothing usable is passed over.
pub fn compensate_each<T: Send>(
    mut statistics: Vec<WeightStatistics>,
    runner: Runner,
    use_factors: impl Fn(&str, Compensator) -> Vec<T> + Sync,
) -> Result<Vec<T>> {
    let round = |statistics: WeightStatistics| {
        let name = statistics.name;
        Compensator::new(statistics).map_or_else(Vec::new, |factors| use_factors(name, factors))
    };
    // Each thread takes a weight. Those of one wave are alike in size, so that no thread waits
    // long.
    statistics.sort_by_key(|own| own.layout.depth * (own.layout.depth + own.layout.channels));
    let wave_size = 2 * runner.device.install(rayon::current_num_threads);
    let total = statistics.len();
    let mut rounded = Vec::new();
    while !statistics.is_empty() {
        let wave = statistics.split_off(statistics.len().saturating_sub(wave_size));
        runner
            .device
            .install(|| rounded.par_extend(wave.into_par_iter().flat_map_iter(round)));
        runner
            .monitor
            .progress(Stage::Rounding, total - statistics.len(), total)?;
    }
    Ok(rounded)
}

/// A weight's factored covariances, with which it can be rounded to any grid.
pub struct Compensator<'a> {
    layout: MatrixLayout,
    /// The feedback in each block of columns, with the columns of all groups side by side.
    columns: Vec<Feedback>,
    /// The feedback in each block of rows, if rows are related.
    rows: Option<Vec<Feedback>>,
    /// The name of the bias and the mean of the layer's inputs, if there is a bias to correct.
    bias: Option<(&'a str, Vec<f64>)>,
}

impl<'a> Compensator<'a> {
    /// Factors the covariances. Returns `None` if they have seen nothing usable.
    pub fn new(statistics: WeightStatistics<'a>) -> Option<Self> {
        let bias = statistics
            .layer
            .filter(LinearLayer::has_output_channels)
            .and_then(|layer| layer.bias);
        let rows = statistics.rows.as_ref();
        Some(Self {
            layout: statistics.layout,
            columns: statistics.columns.feedback(bias.is_some(), INPUT_DAMPING)?,
            rows: rows.and_then(|rows| rows.feedback(false, GRADIENT_DAMPING)),
            bias: bias.map(|name| (name, statistics.columns.mean())),
        })
    }

    /// Rounds a weight with the scales that it has at its `nearest` levels.
    pub fn round(&self, weight: &Tensor, nearest: &RoundedWeight) -> RoundedWeight {
        let layout = self.layout;
        let spec = nearest.grid.spec;
        let values = weight.to_f32();
        let fits = nearest.fits.clone();
        let fit_positions: Vec<u32> = spec
            .scale_positions(weight.shape())
            .map(|position| position as u32)
            .collect();
        let mut levels = vec![0.0; values.len()];
        let mut offsets = vec![0.0; layout.channels];

        let group_size = layout.channels / layout.groups;
        let all_rows: Vec<usize> = (0..layout.channels).collect();
        let row_blocks: Vec<Rows> = match &self.rows {
            Some(blocks) => blocks.iter().map(Rows::Related).collect(),
            None => all_rows
                .chunks(group_size)
                .flat_map(|group| group.chunks(UNRELATED_ROWS))
                .map(Rows::Unrelated)
                .collect(),
        };
        let row_groups = row_blocks.chunks(row_blocks.len() / layout.groups);
        let column_groups = self.columns.chunks(self.columns.len() / layout.groups);
        for (group, (row_blocks, column_blocks)) in row_groups.zip(column_groups).enumerate() {
            let mut round = |channel: usize, input: usize, raise: f32| {
                let position = layout.position(channel, input - group * layout.depth);
                let Fit { scale, zero_point } = fits[fit_positions[position] as usize];
                let value = values[position];
                // A pruned weight keeps its zeros.
                let wanted = if value == 0.0 { 0.0 } else { value + raise };
                levels[position] = spec.level(wanted, scale, zero_point);
                let error = value - (levels[position] - zero_point) * scale;
                if let Some((_, mean)) = &self.bias {
                    offsets[channel] += f64::from(error) * mean[input];
                }
                error
            };
            for &rows in row_blocks {
                for columns in column_blocks {
                    compensate(rows, columns, &mut round);
                }
            }
        }

        let levels = levels.into_iter().map(f64::from);
        RoundedWeight {
            grid: nearest.grid,
            fits,
            levels: Some(Tensor::from_reals(spec.dtype, weight.shape(), levels)),
            correction: self.bias.as_ref().map(|&(name, _)| BiasCorrection {
                bias: name.into(),
                offsets: offsets.into_iter().map(|offset| offset as f32).collect(),
            }),
        }
    }
}
