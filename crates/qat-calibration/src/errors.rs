//! Measures what each quantizer loses of its own values, and what each layer's rounding does to the
//! model's output.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use indexmap::IndexMap;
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

/// What happens to the model's output when only one layer rounds.
pub struct LayerCost {
    /// The layer's name.
    pub layer: String,
    /// How far the output is from that of the model without any rounding.
    pub output: QuantizerError,
    /// The share of class predictions that change, if the model predicts classes.
    pub changed_answers: Option<f64>,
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
        Ok(quantizers
            .iter()
            .map(|stored| stored.quantizer)
            .zip(errors)
            .collect())
    }

    /// Runs the model once for each layer, with only that layer rounding. The costliest layer comes
    /// first. `layers` is the result of [`layers_of`](crate::layers::layers_of).
    pub fn layer_costs(&self, layers: &IndexMap<String, Vec<String>>) -> Result<Vec<LayerCost>> {
        let quantizers = self.stored_quantizers();
        let measurable: HashSet<&String> = quantizers
            .iter()
            .map(|stored| &stored.quantizer.output)
            .collect();
        let layers: Vec<_> = layers
            .iter()
            .filter(|(_, rounding)| rounding.iter().any(|name| measurable.contains(name)))
            .collect();
        let progress = Progress::new(self.monitor, Stage::MeasuringErrors, 1 + layers.len());

        let exact = self.outputs_with_only(&[], &quantizers, &progress)?;
        let mut costs = Vec::new();
        for (layer, rounding) in layers {
            let rounded = self.outputs_with_only(rounding, &quantizers, &progress)?;
            costs.push(self.layer_cost(layer, &exact, &rounded)?);
        }
        costs.sort_by(|a, b| b.output.noise.total_cmp(&a.output.noise));
        Ok(costs)
    }

    /// Returns the model's first output for each batch. Only the quantizers whose outputs are named
    /// in `rounding` round.
    fn outputs_with_only(
        &self,
        rounding: &[String],
        quantizers: &[StoredQuantizer<'a>],
        progress: &Progress,
    ) -> Result<Vec<Tensor>> {
        let output = match self.description.heads.first() {
            Some(head) => Some(head.output.as_str()),
            None => self.graph.output_names().first().copied(),
        };
        let others = quantizers
            .iter()
            .filter(|stored| !rounding.contains(&stored.quantizer.output));
        let mut probe = Probe::new(
            &self.without_rounding(others),
            output.as_slice(),
            self.data,
            self.device,
        )?;
        let mut batches = Vec::new();
        probe.for_each(self.batch_size, progress, |_, values| {
            batches.extend(values);
            Ok(())
        })?;
        Ok(batches)
    }

    /// Compares the model's output with and without a layer's rounding, batch by batch.
    fn layer_cost(&self, layer: &str, exact: &[Tensor], rounded: &[Tensor]) -> Result<LayerCost> {
        let head = self.description.heads.first();
        let classes = |output: &Tensor| {
            head.and_then(|head| head.classes(output))
                .unwrap_or_default()
        };
        let mut output = QuantizerError::default();
        let mut answers = 0_usize;
        let mut changed = 0_usize;
        for (exact, rounded) in exact.iter().zip(rounded) {
            for (&exact, &rounded) in exact.to_f32().iter().zip(rounded.to_f32().iter()) {
                output.record(exact, rounded);
            }
            for (before, after) in classes(exact).into_iter().zip(classes(rounded)) {
                answers += 1;
                changed += usize::from(before != after);
            }
        }
        ensure!(
            output.noise.is_finite(),
            ErrorKind::InvalidData
                .error("the model's output is not finite; check the data for NaN or infinity")
        );
        let changed_answers = (answers > 0).then(|| changed as f64 / answers as f64);
        Ok(LayerCost {
            layer: layer.into(),
            output,
            changed_answers,
        })
    }
}
