//! Changes the scales of a QDQ model without training it. Export writes them, so that weights are
//! rounded anew, and biases and shared scales keep their ties.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use indexmap::IndexMap;
use qat_graph::{DType, Model, QuantSpec, Tensor, UseDef, known_dims};

use super::export;
use crate::analysis::AnalyzedModel;
use crate::loss::LossOptions;
use crate::normalize::Scope;
use crate::pipeline::{Options, Prepared};
use crate::quantizers::{Origin, Quantizer, REDUCED_LIMIT, is_only_quantized};

/// Widens the scales of these int8 weights until their levels lie within ±64.
///
/// Where the float model has a weight, it is rounded from those values, and so only once. A weight
/// whose scale export cannot change stays as it is.
pub fn narrow_weights(
    model: &AnalyzedModel,
    weights: &HashSet<String>,
    scope: &Scope,
    float: Option<&AnalyzedModel>,
) -> Result<Model> {
    let mut prepared = with_free_scales(model, scope, float)?;
    let Prepared {
        graph,
        description,
        checkpoint,
        ..
    } = &mut prepared;
    let use_def = UseDef::new(graph);
    let mut free: HashSet<&String> = description.parameters.iter().collect();
    for quantizer in description
        .quantizers
        .iter()
        .filter(|quantizer| quantizer.origin == Origin::Activation)
    {
        free.remove(&quantizer.scale);
    }

    // For each scale, the factors by which its elements must grow.
    let mut factors = HashMap::<&String, Vec<f32>>::new();
    for quantizer in &description.quantizers {
        let name = &quantizer.tensor;
        if !weights.contains(name)
            || quantizer.spec.dtype != DType::Int8
            || !free.contains(&quantizer.scale)
        {
            continue;
        }
        let Some(mut weight) = ScaledWeight::read(quantizer, &use_def, checkpoint) else {
            continue;
        };
        // Floats beyond the old range were clipped, and must not claim a share of the new one.
        if is_only_quantized(&use_def, name) {
            weight.clip();
        }
        let needed = factors
            .entry(&quantizer.scale)
            .or_insert_with(|| vec![1.0; weight.scales.len()]);
        weight.raise_factors(needed);
        checkpoint[name] = weight.into_stored();
    }
    for (name, factors) in factors {
        let scale = &mut checkpoint[name];
        let widened = scale
            .to_f32()
            .iter()
            .zip(factors)
            .map(|(scale, factor)| scale * factor)
            .collect();
        *scale = Tensor::from_f32(scale.shape(), widened);
    }
    export(model.source(), description, checkpoint)
}

/// Widens each scale whose quantizer spans less than `min_range`, where export can change it.
pub fn widen_ranges(model: &AnalyzedModel, min_range: f32, scope: &Scope) -> Result<Model> {
    let Prepared {
        description,
        mut checkpoint,
        ..
    } = with_free_scales(model, scope, None)?;
    let free: HashSet<&String> = description.parameters.iter().collect();
    for quantizer in description
        .quantizers
        .iter()
        .filter(|quantizer| free.contains(&quantizer.scale))
    {
        let min_scale = 1.001 * min_range / (quantizer.spec.max - quantizer.spec.min);
        let scale = &mut checkpoint[&quantizer.scale];
        *scale = Tensor::from_f32(
            scale.shape(),
            scale
                .to_f32()
                .iter()
                .map(|scale| scale.max(min_scale))
                .collect(),
        );
    }
    export(model.source(), &description, &checkpoint)
}

/// Prepares a model so that its parameters name every scale that export can change.
fn with_free_scales(
    model: &AnalyzedModel,
    scope: &Scope,
    float: Option<&AnalyzedModel>,
) -> Result<Prepared> {
    let loss = LossOptions {
        on: scope.ends.clone(),
        fixed_inputs: scope.fixed_inputs.clone(),
        ..LossOptions::default()
    };
    let options = Options {
        loss,
        learn_scales: true,
        float_model: float.cloned(),
        ..Options::default()
    };
    model.with_float_masters(&options)
}

/// A float weight as its quantizer reads it, with the quantizer's numbers.
struct ScaledWeight {
    values: Tensor,
    /// Whether the model transposes the stored weight before it quantizes it.
    is_transposed: bool,
    spec: QuantSpec,
    scales: Vec<f32>,
    zero_points: Vec<f32>,
}

impl ScaledWeight {
    /// Reads a quantizer's tensors from the checkpoint. Returns `None` if the weight cannot be
    /// narrowed: its scales do not fit it, or a zero point leaves little of the reduced range.
    fn read(
        quantizer: &Quantizer,
        use_def: &UseDef,
        checkpoint: &IndexMap<String, Tensor>,
    ) -> Option<Self> {
        let stored = checkpoint.get(&quantizer.tensor)?;
        let scale = checkpoint.get(&quantizer.scale)?;
        let zero_points = checkpoint.get(&quantizer.zero_point)?.to_f32().into_owned();

        let before_quantizer = use_def
            .producer(&quantizer.output)
            .and_then(|node| use_def.producer(&node.inputs[0]));
        let is_transposed = before_quantizer.is_some_and(|node| node.is("Transpose"));
        let values = if is_transposed {
            stored.transposed()
        } else {
            stored.clone()
        };
        quantizer
            .spec
            .check_shapes(&known_dims(values.shape()), &known_dims(scale.shape()))
            .ok()?;
        if zero_points
            .iter()
            .any(|zero_point| zero_point.abs() > REDUCED_LIMIT / 2.0)
        {
            return None;
        }
        Some(Self {
            values,
            is_transposed,
            spec: quantizer.spec,
            scales: scale.to_f32().into_owned(),
            zero_points,
        })
    }

    /// Brings each value within the quantizer's present range.
    fn clip(&mut self) {
        let clip = |(value, at): (&f32, usize)| {
            let value_of = |level: f32| (level - self.zero_points[at]) * self.scales[at];
            value.clamp(value_of(self.spec.min), value_of(self.spec.max))
        };
        let shape = self.values.shape();
        let clipped = self
            .values
            .to_f32()
            .iter()
            .zip(self.spec.scale_positions(shape))
            .map(clip)
            .collect();
        self.values = Tensor::from_f32(shape, clipped);
    }

    /// Raises the factor of each scale to what brings the values under it within the reduced range.
    fn raise_factors(&self, factors: &mut [f32]) {
        for (value, at) in self
            .values
            .to_f32()
            .iter()
            .zip(self.spec.scale_positions(self.values.shape()))
        {
            let steps = value / self.scales[at];
            let room = REDUCED_LIMIT.copysign(steps) - self.zero_points[at];
            if steps.round_ties_even() / room > 1.0 {
                factors[at] = factors[at].max(steps / room);
            }
        }
    }

    /// Returns the values in the layout that the model stores.
    fn into_stored(self) -> Tensor {
        if self.is_transposed {
            self.values.transposed()
        } else {
            self.values
        }
    }
}
