//! Tells which master weights have float values of their own, and which lie on their levels.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use qat_graph::{DType, UseDef, known_dims};

use super::options::Options;
use super::prepare::Prepared;
use super::teacher::use_float_model;
use crate::analysis::AnalyzedModel;
use crate::loss::LossOptions;
use crate::quantizers::{Origin, Quantizer};

/// A value that is nearer to its level than this share of a step lies on it. A float16 holds a
/// level of 8 bits no better.
const ON_LEVEL: f32 = 0.125;

impl AnalyzedModel {
    /// Decides what would train, and starts the master weights from any float model's. Of the loss,
    /// only its scope counts.
    pub fn with_float_masters(&self, options: &Options) -> Result<Prepared> {
        let options = Options {
            loss: LossOptions {
                on: options.loss.on.clone(),
                fixed_inputs: options.loss.fixed_inputs.clone(),
                ..LossOptions::default()
            },
            distill_weight: 0.0,
            ..options.clone()
        };
        let mut prepared = self.prepare(&options)?;
        use_float_model(&mut prepared, &options)?;
        Ok(prepared)
    }
}

impl Prepared {
    /// Returns the weights that train and have float values between their levels, each by its name
    /// and with its only quantizer.
    pub fn weights_between_levels(&self) -> HashMap<&str, &Quantizer> {
        let parameters: HashSet<&String> = self.description.parameters.iter().collect();
        let use_def = UseDef::new(&self.graph);
        let is_wanted = |quantizer: &&Quantizer| {
            let is_only_reader = matches!(use_def.readers(&quantizer.tensor),
                [(node, 0)] if node.outputs[0] == quantizer.output);
            parameters.contains(&quantizer.tensor)
                && is_only_reader
                && self.lies_on_levels(quantizer) == Some(false)
        };
        let wanted = self.description.quantizers.iter().filter(is_wanted);
        wanted.map(|own| (own.tensor.as_str(), own)).collect()
    }

    /// Returns the scales of the weights that the model stores as floats, and yet on their levels,
    /// as after compensated rounding.
    pub fn scales_of_floats_on_levels(&self) -> impl Iterator<Item = String> {
        let quantizers = self.description.quantizers.iter();
        quantizers
            .filter(|own| own.origin == Origin::FloatWeight)
            .filter(|own| self.lies_on_levels(own) == Some(true))
            .map(|own| own.scale.clone())
    }

    /// Whether each element of a weight lies on a level. `None` for all but a matrix or filter with
    /// integer levels, whose numbers the checkpoint has.
    fn lies_on_levels(&self, quantizer: &Quantizer) -> Option<bool> {
        let spec = quantizer.spec;
        let weight = self.checkpoint.get(&quantizer.tensor)?;
        let scale = self.checkpoint.get(&quantizer.scale)?;
        let zero_point = self.checkpoint.get(&quantizer.zero_point)?;
        spec.check_shapes(&known_dims(weight.shape()), &known_dims(scale.shape()))
            .ok()?;
        let has_levels = spec.dtype.is_integer() && spec.dtype != DType::Int32;
        if !has_levels || weight.shape().len() < 2 || scale.len() != zero_point.len() {
            return None;
        }
        let scales = scale.to_f32();
        let zero_points = zero_point.to_f32();
        let is_on_level = |(&value, at): (&f32, usize)| {
            let steps = spec.level(value, scales[at], zero_points[at]) - zero_points[at];
            (value / scales[at] - steps).abs() < ON_LEVEL
        };
        let positions = spec.scale_positions(weight.shape());
        Some(weight.to_f32().iter().zip(positions).all(is_on_level))
    }
}
