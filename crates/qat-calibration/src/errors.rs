//! Measures what each quantizer loses of its own values.

use anyhow::{Result, ensure};
use qat_base::{ErrorKind, Stage};
use qat_graph::Tensor;
use qat_passes::quantizers::Quantizer;
use rayon::prelude::*;

use crate::context::{CalibrationContext, StoredQuantizer};
use crate::probe::{Probe, Progress};

/// How far rounded values are from the exact ones, summed over all values that were seen.
#[derive(Clone, Copy, Debug, Default)]
pub struct QuantizerError {
    /// The sum of the squares of the exact values.
    signal: f64,
    /// The sum of the squares of the differences.
    noise: f64,
    /// How many values lay outside the quantizer's range.
    clipped: u64,
    /// How many values were seen.
    count: u64,
}

impl QuantizerError {
    /// Returns the signal-to-noise ratio in decibels, or `None` if nothing is lost.
    pub fn decibels(&self) -> Option<f64> {
        // A weight that lies on its levels differs from them by float32's own rounding.
        (self.noise > 1e-13 * self.signal).then(|| 10.0 * (self.signal / self.noise).log10())
    }

    /// Returns the share of the values that lay outside the quantizer's range.
    pub fn clipped_share(&self) -> f64 {
        self.clipped as f64 / self.count.max(1) as f64
    }

    /// Counts one value, with what rounding has made of it.
    fn record(&mut self, exact: f32, rounded: f32) {
        self.signal += f64::from(exact).powi(2);
        self.noise += f64::from(exact - rounded).powi(2);
        self.count += 1;
    }

    /// Rounds all values of a tensor with this quantizer, and counts them.
    fn record_tensor(&mut self, stored: &StoredQuantizer, tensor: &Tensor) {
        let spec = &stored.quantizer.spec;
        let unclipped_levels = spec.min - 0.5..=spec.max + 0.5;
        for (&value, position) in tensor
            .to_f32()
            .iter()
            .zip(spec.scale_positions(tensor.shape()))
        {
            let scale = stored.scales[position];
            let zero_point = stored.zero_points[position];
            // Such a quantizer is also a Relu, and what that drops is no loss.
            let value = if zero_point == spec.min {
                value.max(0.0)
            } else {
                value
            };
            self.record(
                value,
                (spec.level(value, scale, zero_point) - zero_point) * scale,
            );
            self.clipped += u64::from(!unclipped_levels.contains(&(value / scale + zero_point)));
        }
    }
}

impl<'a> CalibrationContext<'a> {
    /// Measures what each quantizer loses. An activation is measured as it reaches its quantizer,
    /// with all earlier quantizers on.
    pub fn quantizer_errors(&self) -> Result<Vec<(&'a Quantizer, QuantizerError)>> {
        let tensors = self.tensors;
        let quantizers = self.stored_quantizers();
        let mut errors = vec![QuantizerError::default(); quantizers.len()];
        let (mut of_constants, mut of_activations): (Vec<_>, Vec<_>) = quantizers
            .iter()
            .zip(&mut errors)
            .partition(|(stored, _)| tensors.contains_key(stored.input));
        self.device.install(|| {
            of_constants
                .par_iter_mut()
                .for_each(|(stored, error)| error.record_tensor(stored, &tensors[stored.input]));
        });

        // The model's own inputs make it run on the data, even if only constants are quantized.
        let first_input = self.description.data_inputs.first().map(String::as_str);
        let names: Vec<&str> = of_activations
            .iter()
            .map(|(stored, _)| stored.input)
            .chain(first_input)
            .collect();
        let mut probe = Probe::new(&self.without_rounding([]), &names, self.data, self.device)?;
        let progress = Progress::new(self.monitor, Stage::MeasuringErrors, 1);
        probe.for_each(self.batch_size, &progress, |_, values| {
            of_activations
                .par_iter_mut()
                .zip(&values)
                .for_each(|((stored, error), value)| error.record_tensor(stored, value));
            Ok(())
        })?;
        ensure!(
            !errors.iter().any(|error| error.noise.is_nan()),
            ErrorKind::InvalidData
                .error("the model's values hold NaN; check the data for NaN or infinity")
        );
        Ok(quantizers
            .iter()
            .map(|stored| stored.quantizer)
            .zip(errors)
            .collect())
    }
}
