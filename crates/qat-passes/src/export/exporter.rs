//! Turns the float numbers of a checkpoint into the constants that the source model stores.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, bail};
use indexmap::IndexMap;
use qat_graph::{Graph, QuantSpec, QuantSpecExt, Tensor, known_dims};

use super::index::ExportIndex;
use super::sources::SourceConstants;
use crate::pipeline::Description;
use crate::quantizers::{Origin, Quantizer, has_reduced_range};

/// The state of one export.
pub struct Exporter<'a> {
    /// The graph that is written into, with its old and new constants.
    pub constants: SourceConstants<'a>,
    /// The quantizers, parameters and ties that training had.
    pub description: &'a Description,
    /// Lookups into the description and the graph.
    pub index: ExportIndex<'a>,
    /// The checkpoint, with each scale as it will be stored.
    pub values: IndexMap<String, Tensor>,
}

impl<'a> Exporter<'a> {
    /// Starts an export of a checkpoint into this graph.
    pub fn new(
        graph: &'a mut Graph,
        description: &'a Description,
        checkpoint: &IndexMap<String, Tensor>,
    ) -> Self {
        let index = ExportIndex::new(graph, description);
        Self {
            constants: SourceConstants::new(graph),
            description,
            index,
            values: checkpoint.clone(),
        }
    }

    /// Returns a tensor of the checkpoint.
    pub fn value(&self, name: &str) -> Result<&Tensor> {
        self.values
            .get(name)
            .with_context(|| format!("the checkpoint lacks the tensor '{name}'"))
    }

    /// Returns a scale. The checkpoint has none that training derives, so that comes from the
    /// source.
    pub fn scale(&self, name: &str) -> Result<Tensor> {
        match self.constants.original(name) {
            Some(original) if !self.values.contains_key(name) => Ok(original.clone()),
            _ => self.value(name).cloned(),
        }
    }

    /// Refuses a parameter that is no longer finite.
    pub fn check_parameters(&self) -> Result<()> {
        let first_non_finite = |tensor: &Tensor| {
            tensor
                .to_f32()
                .iter()
                .copied()
                .find(|value| !value.is_finite())
        };
        for name in &self.description.parameters {
            if let Some(bad) = first_non_finite(self.value(name)?)
                && self
                    .constants
                    .original(name)
                    .and_then(first_non_finite)
                    .is_none()
            {
                bail!("the parameter '{name}' holds {bad}; train again with a lower learning rate");
            }
        }
        Ok(())
    }

    /// Rounds each scale to the type that it is stored in, since the integers must be computed with
    /// that. Refuses a scale that no engine could use.
    pub fn round_scales(&mut self) -> Result<()> {
        for Quantizer { scale: name, .. } in &self.description.quantizers {
            let Some(scale) = self.values.get_mut(name) else {
                continue;
            };
            if let Some(bad) = scale
                .to_f32()
                .iter()
                .find(|value| !(**value > 0.0 && value.is_finite()))
            {
                bail!("the scale '{name}' holds {bad}, but a scale must be positive and finite");
            }
            *scale = self.constants.storable_scale(name, scale);
        }
        Ok(())
    }

    /// Clamps the float weights that trained in a reduced range, which the model's own Q would let
    /// them leave.
    pub fn clamp_reduced_weights(&mut self) -> Result<()> {
        for quantizer in &self.description.quantizers {
            if quantizer.origin == Origin::FloatWeight && has_reduced_range(&quantizer.spec) {
                let clamped = self.clamped(quantizer)?;
                self.values.insert(quantizer.tensor.clone(), clamped);
            }
        }
        Ok(())
    }

    /// Returns a float weight in which each value beyond the quantizer's range lies at its end.
    fn clamped(&self, quantizer: &Quantizer) -> Result<Tensor> {
        let weight = self.value(&quantizer.tensor)?;
        let scale = self.value(&quantizer.scale)?;
        let zero_point = self.value(&quantizer.zero_point)?;
        check_shapes(quantizer, weight, scale, zero_point)?;

        let reduced = quantizer.spec;
        let whole = QuantSpec::per_tensor(reduced.dtype)?;
        let scales = scale.to_f32();
        let zero_points = zero_point.to_f32();
        let clamp = |(value, at): (f32, usize)| {
            let level = reduced.level(value, scales[at], zero_points[at]);
            let is_within = level == whole.level(value, scales[at], zero_points[at]);
            if is_within {
                value
            } else {
                (level - zero_points[at]) * scales[at]
            }
        };
        let stored = self
            .constants
            .as_stored(&quantizer.tensor, weight)
            .unwrap_or_else(|| weight.clone());
        let values = stored
            .into_f32()
            .into_iter()
            .zip(reduced.scale_positions(weight.shape()))
            .map(clamp)
            .collect();
        Ok(Tensor::from_f32(weight.shape(), values))
    }

    /// Writes the tensors that are floats in the source too, and the copies of each scale.
    pub fn write_floats(&mut self) {
        for (name, value) in self
            .values
            .iter()
            .filter(|(_, value)| value.dtype().is_float())
        {
            if self
                .constants
                .original(name)
                .is_some_and(|original| original.dtype().is_float())
            {
                self.constants.write(name, value);
            }
        }
        for (copy, scale) in &self.description.ties.scale_copies {
            if let Some(value) = self.values.get(scale) {
                self.constants.write(copy, value);
            }
        }
    }

    /// Rounds each zero point that was free to change to a level, and writes all of its copies.
    pub fn write_zero_points(&mut self) -> Result<()> {
        let mut first_with_scale = HashMap::new();
        for quantizer in &self.description.quantizers {
            first_with_scale
                .entry(&quantizer.scale)
                .or_insert(quantizer);
        }
        for free in &self.description.ties.zero_points {
            let Some(quantizer) = first_with_scale.get(&free.scale) else {
                continue;
            };
            let learned = self.value(&quantizer.zero_point)?.to_f32().first().copied();
            let to_level = |value: f32| {
                value
                    .round_ties_even()
                    .clamp(quantizer.spec.min, quantizer.spec.max)
            };
            let level = Tensor::scalar(learned.map_or(0.0, to_level));
            for copy in &free.copies {
                self.constants.write(copy, &level);
            }
        }
        Ok(())
    }

    /// Writes the levels of the weights that the source stores as integers, but for tied biases.
    pub fn write_integer_weights(&mut self) -> Result<()> {
        let mut written = HashSet::new();
        for quantizer in &self.description.quantizers {
            let is_wanted =
                quantizer.origin == Origin::IntegerWeight && self.index.has_untied_use(quantizer);
            // A second quantizer on the same integers agrees with the first, or reads its levels.
            if is_wanted && written.insert(&quantizer.tensor) {
                let levels = self.levels(quantizer, &self.scale(&quantizer.scale)?)?;
                self.constants.write(&quantizer.tensor, &levels);
            }
        }
        Ok(())
    }

    /// Returns a weight as integers. An untouched one keeps those that it had, because above 2²⁴ a
    /// float cannot give them back.
    pub fn levels(&self, quantizer: &Quantizer, scale: &Tensor) -> Result<Tensor> {
        let master = self.value(&quantizer.tensor)?;
        let zero_point = self.value(&quantizer.zero_point)?;
        check_shapes(quantizer, master, scale, zero_point)?;

        let whole = QuantSpec::per_tensor(quantizer.spec.dtype)?;
        let mut spec = quantizer.spec;
        // Any Clip on the integers is still in the model, and other readers may clip differently.
        if self
            .index
            .differently_quantized
            .contains(quantizer.tensor.as_str())
        {
            spec.min = whole.min;
            spec.max = whole.max;
        }
        if let Some(original) = self.constants.original(&quantizer.tensor)
            && original.shape() == master.shape()
            && spec.dequantize(original, scale, zero_point) == *master
        {
            return Ok(original.clone());
        }
        Ok(spec.quantize(master, scale, zero_point))
    }
}

/// Checks that a quantizer's scale and zero point fit its weight.
fn check_shapes(
    quantizer: &Quantizer,
    weight: &Tensor,
    scale: &Tensor,
    zero_point: &Tensor,
) -> Result<()> {
    for parameter in [scale, zero_point] {
        let checked = quantizer
            .spec
            .check_shapes(&known_dims(weight.shape()), &known_dims(parameter.shape()));
        checked.with_context(|| quantizer.tensor.clone())?;
    }
    Ok(())
}
