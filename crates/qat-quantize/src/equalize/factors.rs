//! Chooses the factors and offsets of one group's channels.
//!
//! Dividing a wide channel lets the others use more of the activation's levels, but its weights
//! grow and take levels from the other weights. A model of both rounding errors, each weighed by
//! the gradient, finds the balance.

use qat_calibration::range::Grid;

use super::statistics::{Channel, ChannelStatistics};
use crate::linear::LinearLayer;

/// The powers that are tried for a channel's range.
const RANGE_POWERS: [f32; 6] = [0.0, 0.25, 0.5, 0.65, 0.8, 1.0];
/// The powers that are tried for the size of its weights.
const WEIGHT_POWERS: [f32; 3] = [0.0, 0.25, 0.5];
/// No channel counts as smaller than this share of the median. One that the samples have hardly
/// stirred may be larger on others.
const MIN_SHARE_OF_MEDIAN: f32 = 0.25;
/// The share of a weight's squared error that is expected to remain after compensated rounding.
const COMPENSATED_SHARE: f64 = 0.3;

/// A quantized activation of the group.
pub struct QuantizedValue<'s> {
    pub grid: Grid,
    pub seen: &'s ChannelStatistics,
}

/// A layer with a quantized weight that reads the group.
pub struct QuantizedReader<'s> {
    pub layer: LinearLayer<'s>,
    pub grid: Grid,
    pub input: &'s ChannelStatistics,
    /// Its output, if each channel of that comes from one row of the weight.
    pub output: &'s ChannelStatistics,
}

/// New units for a group's channels: each value becomes `(value - offset) / factor`.
#[derive(Clone)]
pub struct Rescaling {
    pub factors: Vec<f32>,
    pub offsets: Vec<f32>,
    /// The modelled error of the group's quantizers.
    pub error: f64,
}

/// The quantizers whose errors a group's factors decide.
pub struct ErrorModel<'s> {
    pub channels: usize,
    pub values: Vec<QuantizedValue<'s>>,
    pub readers: Vec<QuantizedReader<'s>>,
}

impl ErrorModel<'_> {
    /// Returns the rescaling with no factors but 1, and with offsets if `may_shift`.
    pub fn unscaled(&self, may_shift: bool) -> Rescaling {
        self.judged(may_shift, [0.0, 0.0], &vec![1.0; self.channels])
    }

    /// Returns the rescaling with the least error.
    pub fn best(&self, may_shift: bool) -> Rescaling {
        let weight_sizes = self.weight_sizes();
        let mut best = self.unscaled(may_shift);
        for range_power in RANGE_POWERS {
            for weight_power in WEIGHT_POWERS {
                let other = self.judged(may_shift, [range_power, weight_power], &weight_sizes);
                if other.error < best.error {
                    best = other;
                }
            }
        }
        best
    }

    /// Returns the rescaling with these powers. Its error is that of one fitted on half of the
    /// samples, so it includes what new samples would cost.
    fn judged(&self, may_shift: bool, powers: [f32; 2], weight_sizes: &[f32]) -> Rescaling {
        let fit = |part| self.fitted(part, may_shift, powers, weight_sizes);
        Rescaling {
            error: self.error(&fit(ChannelStatistics::half)),
            ..fit(ChannelStatistics::whole)
        }
    }

    fn fitted(
        &self,
        part: fn(&ChannelStatistics) -> Vec<Channel>,
        may_shift: bool,
        [range_power, weight_power]: [f32; 2],
        weight_sizes: &[f32],
    ) -> Rescaling {
        let mut offsets = vec![0.0; self.channels];
        let mut ranges = vec![0.0_f32; self.channels];
        for value in &self.values {
            let limits: Vec<[f32; 2]> = part(value.seen).iter().map(Channel::limits).collect();
            if may_shift {
                offsets = limits
                    .iter()
                    .map(|[low, high]| (low + high) / 2.0)
                    .collect();
            }
            let extent =
                |([low, high], offset): (&[f32; 2], &f32)| (high - offset).max(offset - low);
            let extents: Vec<f32> = limits.iter().zip(&offsets).map(extent).collect();
            let widest = extents.iter().copied().fold(f32::MIN_POSITIVE, f32::max);
            for (range, extent) in ranges.iter_mut().zip(extents) {
                *range = range.max(extent / widest);
            }
        }
        // With float activations, what counts is how much of a weight's error each channel shows.
        if self.values.is_empty()
            && let Some(reader) = self.readers.first()
        {
            let is_centred = reader.layer.bias.is_some();
            let deviation = |channel: &Channel| channel.spread(is_centred).sqrt() as f32;
            ranges = part(reader.input).iter().map(deviation).collect();
        }
        let factors = relative_to_median(ranges)
            .into_iter()
            .zip(weight_sizes)
            .map(|(range, size)| range.powf(range_power) / size.powf(weight_power));
        Rescaling {
            factors: factors.collect(),
            offsets,
            error: 0.0,
        }
    }

    /// Returns for each channel the largest share that its weights have of their rows' ranges.
    fn weight_sizes(&self) -> Vec<f32> {
        let mut sizes = vec![0.0_f32; self.channels];
        for QuantizedReader { layer, .. } in &self.readers {
            let peaks = row_peaks(layer, &vec![1.0; self.channels], layer.layout.depth);
            let weight = layer.weight.to_f32();
            layer.layout.for_each(|row, column| {
                let share = weight[layer.layout.position(row, column)].abs() / peaks[row];
                let size = &mut sizes[layer.input_channel(row, column)];
                *size = size.max(share);
            });
        }
        relative_to_median(sizes)
    }

    /// Returns the expected effect of all of the group's quantizers, summed over the samples.
    fn error(&self, rescaling: &Rescaling) -> f64 {
        let of_values = self.values.iter().map(|value| value.error(rescaling));
        let of_readers = self
            .readers
            .iter()
            .map(|reader| reader.error(&rescaling.factors));
        of_values.sum::<f64>() + COMPENSATED_SHARE * of_readers.sum::<f64>()
    }
}

impl QuantizedValue<'_> {
    fn error(
        &self,
        Rescaling {
            factors, offsets, ..
        }: &Rescaling,
    ) -> f64 {
        let mut lowest = 0.0_f32;
        let mut highest = 0.0_f32;
        let mut importance = 0.0;
        for ((channel, factor), offset) in self.seen.whole().iter().zip(factors).zip(offsets) {
            let [low, high] = channel.limits();
            lowest = lowest.min((low - offset) / factor);
            highest = highest.max((high - offset) / factor);
            importance += channel.importance * f64::from(*factor).powi(2);
        }
        importance * noise(self.grid.covering(lowest, highest).scale)
    }
}

impl QuantizedReader<'_> {
    fn error(&self, factors: &[f32]) -> f64 {
        let layer = &self.layer;
        let layout = layer.layout;
        let block_size = match self.grid.spec.block_size {
            0 => layout.depth,
            size => size,
        };
        let blocks = layout.depth.div_ceil(block_size);
        let mut peaks = row_peaks(layer, factors, block_size);
        if self.grid.spec.axis.is_none() {
            let peak = peaks.iter().copied().fold(0.0, f32::max);
            peaks.fill(peak);
        }

        let inputs = self.input.whole();
        let mut variances = vec![0.0; layout.groups * blocks];
        for input in 0..layout.groups * layout.depth {
            let channel = input / layer.taps;
            let variance = inputs[channel].spread(layer.bias.is_some());
            let block = input / layout.depth * blocks + input % layout.depth / block_size;
            variances[block] += variance / f64::from(factors[channel]).powi(2);
        }
        let outputs = self.output.whole();
        let of_row = |(row, peaks): (usize, &[f32])| {
            let variances = &variances[layout.first_input(row) / layout.depth * blocks..];
            let of_block = |(&peak, variance): (&f32, &f64)| {
                variance * noise(self.grid.covering(-peak, peak).scale)
            };
            // An Attention node has fewer output channels than rows.
            outputs[row % outputs.len()].importance
                * peaks.iter().zip(variances).map(of_block).sum::<f64>()
        };
        peaks.chunks(blocks).enumerate().map(of_row).sum()
    }
}

/// Returns the greatest magnitude in each block of each row, once the weights have these factors.
fn row_peaks(layer: &LinearLayer, factors: &[f32], block_size: usize) -> Vec<f32> {
    let layout = layer.layout;
    let blocks = layout.depth.div_ceil(block_size);
    let weight = layer.weight.to_f32();
    let mut peaks = vec![0.0; layout.channels * blocks];
    let raise = |peak: &mut f32, value: f32| *peak = if value > *peak { value } else { *peak };
    if layout.is_transposed {
        for (column, values) in weight.chunks(layout.channels).enumerate() {
            let peaks = peaks[column / block_size..].iter_mut().step_by(blocks);
            for (peak, value) in peaks.zip(values) {
                raise(peak, value.abs() * factors[column]);
            }
        }
    } else {
        let of_inputs: Vec<f32> = factors
            .iter()
            .flat_map(|&factor| std::iter::repeat_n(factor, layer.taps))
            .collect();
        for (row, values) in weight.chunks(layout.depth).enumerate() {
            let factors = of_inputs[layout.first_input(row)..].chunks(block_size);
            let runs = values.chunks(block_size).zip(factors);
            for (peak, (values, factors)) in peaks[row * blocks..].iter_mut().zip(runs) {
                for (value, factor) in values.iter().zip(factors) {
                    raise(peak, value.abs() * factor);
                }
            }
        }
    }
    peaks
}

/// Returns the variance of the error of rounding to steps of this size.
fn noise(step: f32) -> f64 {
    f64::from(step).powi(2) / 12.0
}

/// Divides sizes by the median of those that are not 0, and raises the smallest to a floor.
fn relative_to_median(sizes: Vec<f32>) -> Vec<f32> {
    let mut sorted: Vec<f32> = sizes
        .iter()
        .copied()
        .filter(|size| size.is_normal())
        .collect();
    sorted.sort_by(f32::total_cmp);
    let median = sorted.get(sorted.len() / 2).copied().unwrap_or(1.0);
    let relative = |size: f32| (size / median).max(MIN_SHARE_OF_MEDIAN);
    sizes.into_iter().map(relative).collect()
}
