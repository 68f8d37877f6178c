//! Writes trained numbers into the user's own model. Everything else in it stays as it was.

mod biases;
mod fold;
mod index;
mod rescale;
mod sources;

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, bail};
use indexmap::IndexMap;
use qat_graph::{Model, QuantSpec, QuantSpecExt, Tensor, known_dims};

use crate::normalize::to_inference_mode;
use crate::pipeline::Description;
use crate::quantizers::{Origin, Quantizer, has_reduced_range};
pub use fold::fold_weights;
use index::Index;
pub use rescale::{narrow_weights, widen_ranges};
use sources::Sources;

/// Returns the source model with the numbers of a checkpoint.
pub fn export(source: &Model, description: &Description, checkpoint: &IndexMap<String, Tensor>) -> Result<Model> {
    match crate::packed::unpack(source) {
        Some(unpacked) => Ok(unpacked.repack(export_qdq(&unpacked.model, description, checkpoint)?)),
        None => export_qdq(source, description, checkpoint),
    }
}

fn export_qdq(source: &Model, description: &Description, checkpoint: &IndexMap<String, Tensor>) -> Result<Model> {
    let mut model = to_inference_mode(source).unwrap_or_else(|| source.clone());
    let index = Index::new(&model.graph, description);
    let mut exporter =
        Exporter { sources: Sources::new(&mut model.graph), description, index, values: checkpoint.clone() };
    exporter.check_and_round()?;
    exporter.make_room_for_biases()?;
    if description.reduced_range {
        exporter.clamp_reduced_weights()?;
    }

    for (name, value) in exporter.values.iter().filter(|(_, value)| value.dtype().is_float()) {
        if exporter.sources.original(name).is_some_and(|original| original.dtype().is_float()) {
            exporter.sources.write(name, value);
        }
    }
    for (copy, scale) in &description.ties.scale_copies {
        if let Some(value) = exporter.values.get(scale) {
            exporter.sources.write(copy, value);
        }
    }
    let first_with: HashMap<_, _> = description.quantizers.iter().rev().map(|q| (&q.scale, q)).collect();
    for (free, quantizer) in
        description.ties.zero_points.iter().filter_map(|free| Some((free, first_with.get(&free.scale)?)))
    {
        let (value, QuantSpec { min, max, .. }) = (exporter.value(&quantizer.zero_point)?.to_f32(), quantizer.spec);
        let level = Tensor::scalar(value.first().map_or(0.0, |z| z.round_ties_even().clamp(min, max)));
        free.copies.iter().for_each(|copy| exporter.sources.write(copy, &level));
    }
    let mut written = HashSet::new();
    for quantizer in description.quantizers.iter().filter(|quantizer| quantizer.origin == Origin::IntegerWeight) {
        // A second quantizer on the same integers agrees with the first, or reads its levels.
        if exporter.index.has_untied_use(quantizer) && written.insert(&quantizer.tensor) {
            let levels = exporter.levels(quantizer, &exporter.scale(&quantizer.scale)?)?;
            exporter.sources.write(&quantizer.tensor, &levels);
        }
    }
    exporter.write_tied_biases()?;
    exporter.sources.finish();
    Ok(model)
}

struct Exporter<'a> {
    sources: Sources<'a>,
    description: &'a Description,
    index: Index<'a>,
    /// The checkpoint, with each scale as it will be stored.
    values: IndexMap<String, Tensor>,
}

impl Exporter<'_> {
    fn value(&self, name: &str) -> Result<&Tensor> {
        self.values.get(name).with_context(|| format!("the checkpoint lacks the tensor '{name}'"))
    }

    /// The checkpoint has no scale that training derives, so that comes from the source.
    fn scale(&self, name: &str) -> Result<Tensor> {
        self.sources
            .original(name)
            .filter(|_| !self.values.contains_key(name))
            .map_or_else(|| self.value(name).cloned(), Ok)
    }

    /// Refuses numbers that no engine could use. Integers must be computed with the scales as they are stored.
    fn check_and_round(&mut self) -> Result<()> {
        for name in &self.description.parameters {
            let was_finite =
                || self.sources.original(name).is_none_or(|old| old.to_f32().iter().all(|v| v.is_finite()));
            if let Some(bad) =
                self.value(name)?.to_f32().iter().find(|value| !value.is_finite()).filter(|_| was_finite())
            {
                bail!("the parameter '{name}' holds {bad}; train again with a lower learning rate");
            }
        }
        for Quantizer { scale: name, .. } in &self.description.quantizers {
            let Some(scale) = self.values.get_mut(name) else { continue };
            if let Some(bad) = scale.to_f32().iter().find(|value| !(**value > 0.0 && value.is_finite())) {
                bail!("the scale '{name}' holds {bad}, but a scale must be positive and finite");
            }
            *scale = self.sources.storable_scale(name, scale);
        }
        Ok(())
    }

    /// The model's own Q would let a float weight out of the reduced range that it trained in.
    fn clamp_reduced_weights(&mut self) -> Result<()> {
        let is_reduced = |q: &&Quantizer| q.origin == Origin::FloatWeight && has_reduced_range(&q.spec);
        for quantizer in self.description.quantizers.iter().filter(is_reduced) {
            let Quantizer { tensor: name, spec, .. } = quantizer;
            let (weight, scale, zero_point) =
                (self.value(name)?, self.value(&quantizer.scale)?, self.value(&quantizer.zero_point)?);
            check_shapes(quantizer, weight, [scale, zero_point])?;
            let stored = self.sources.like(name, weight).unwrap_or_else(|| weight.clone());
            let (scale, zero_point, whole) = (scale.to_f32(), zero_point.to_f32(), QuantSpec::per_tensor(spec.dtype)?);
            let clamp = |(value, at): (f32, usize)| {
                let [level, free] = [spec, &whole].map(|spec| spec.level(value, scale[at], zero_point[at]));
                if level == free { value } else { (level - zero_point[at]) * scale[at] }
            };
            let values = stored.into_f32().into_iter().zip(spec.scale_positions(weight.shape())).map(clamp).collect();
            let clamped = Tensor::from_f32(weight.shape(), values);
            self.values.insert(name.clone(), clamped);
        }
        Ok(())
    }

    /// A weight as integers. An untouched one keeps those that it had: above 2²⁴ a float cannot give them back.
    fn levels(&self, quantizer: &Quantizer, scale: &Tensor) -> Result<Tensor> {
        let (master, zero_point) = (self.value(&quantizer.tensor)?, self.value(&quantizer.zero_point)?);
        check_shapes(quantizer, master, [scale, zero_point])?;
        // Any Clip on the integers is still in the model, and other readers may clip differently.
        let whole = QuantSpec::per_tensor(quantizer.spec.dtype)?;
        let is_shared = self.index.differently_quantized.contains(quantizer.tensor.as_str());
        let spec =
            if is_shared { QuantSpec { min: whole.min, max: whole.max, ..quantizer.spec } } else { quantizer.spec };
        let original = self.sources.original(&quantizer.tensor).filter(|original| original.shape() == master.shape());
        let unchanged = original.filter(|original| spec.dequantize(original, scale, zero_point) == *master);
        Ok(unchanged.unwrap_or_else(|| spec.quantize(master, scale, zero_point)))
    }
}

fn check_shapes(quantizer: &Quantizer, weight: &Tensor, parameters: [&Tensor; 2]) -> Result<()> {
    let check =
        |parameter: &Tensor| quantizer.spec.check_shapes(&known_dims(weight.shape()), &known_dims(parameter.shape()));
    parameters.into_iter().try_for_each(check).with_context(|| quantizer.tensor.clone())
}

#[cfg(test)]
mod tests {
    use qat_graph::DType;

    use super::*;
    use crate::pipeline::{Options, prepare};
    use crate::testing::{integers, model, node, producer, quantized_layer};

    /// Exports after giving some tensors of the checkpoint new values.
    fn exported(source: &Model, changes: &[(&str, &[f32])]) -> Result<Model> {
        let mut prepared = prepare(source, &Options { learn_scales: true, ..Options::default() })?;
        for (name, values) in changes {
            let tensor = &mut prepared.checkpoint[*name];
            *tensor = Tensor::from_f32(tensor.shape(), values.to_vec());
        }
        export(source, &prepared.description, &prepared.checkpoint)
    }

    fn values(model: &Model, name: &str) -> Vec<f64> {
        model.graph.constant(name).unwrap().to_f64()
    }

    #[test]
    fn an_untrained_export_is_the_source() {
        let mut source = model(quantized_layer(), 13);
        source.graph.set_constant("b", integers(DType::Int32, &[2], &[2_147_000_001, -16_777_217]));
        assert_eq!(exported(&source, &[]).unwrap(), source);
    }

    #[test]
    fn integers_follow_their_new_scales_and_the_bias_scale_stays_the_product() {
        let changes: [(_, &[f32]); 3] = [("x_scale", &[0.25]), ("w_scale", &[0.5, 0.125]), ("b", &[2.0, -1.0])];
        let model = exported(&model(quantized_layer(), 13), &changes).unwrap();
        assert_eq!(model.graph.constant("w"), Some(&integers(DType::Int8, &[2, 2], &[64, -2, 40, -127])));
        assert_eq!(values(&model, "b_scale"), [0.125, 0.03125]);
        assert_eq!(values(&model, "b"), [16.0, -32.0]);
    }

    #[test]
    fn a_bias_that_outgrows_int32_widens_the_weight_scale_and_is_not_clipped() {
        let model = exported(&model(quantized_layer(), 13), &[("b", &[1e9, -1.0])]).unwrap();
        let (bias, scale, weight_scale) = (values(&model, "b"), values(&model, "b_scale"), values(&model, "w_scale"));
        assert!((bias[0] * scale[0] / 1e9 - 1.0).abs() < 1e-6 && bias[0] < f64::from(i32::MAX));
        assert_eq!((scale[0], weight_scale[1]), (0.5 * weight_scale[0], 0.125));
        assert_eq!(values(&model, "w")[0], (31.75 / weight_scale[0]).round());
    }

    #[test]
    fn a_bias_of_two_layers_gets_a_copy_once_their_scales_differ() {
        let mut graph = quantized_layer();
        graph.set_constant("y_scale", Tensor::scalar(0.5));
        graph.nodes.extend([
            node("yq = QuantizeLinear y y_scale"),
            node("yd = DequantizeLinear yq y_scale"),
            node("z = Gemm yd wd bd").with("transB", 1),
        ]);
        graph.outputs[0].name = "z".into();
        let source = model(graph, 13);
        assert_eq!(exported(&source, &[]).unwrap(), source);

        let model = exported(&source, &[("y_scale", &[0.25])]).unwrap();
        let copy = producer(&model.graph, &producer(&model.graph, "z").inputs[2]);
        assert_eq!(
            [values(&model, &copy.inputs[0]), values(&model, &copy.inputs[1])],
            [[16.0, -32.0], [0.0625, 0.03125]]
        );
        assert_eq!([values(&model, "b"), values(&model, "b_scale")], [[8.0, -16.0], [0.125, 0.0625]]);
        let mut sorted = model.graph.clone();
        sorted.sort().unwrap();
        assert_eq!(sorted, model.graph);
    }

    #[test]
    fn unusable_numbers_are_refused() {
        let error = |change| exported(&model(quantized_layer(), 13), &[change]).unwrap_err().to_string();
        assert!(error(("b", &[f32::NAN, 0.0])).contains("'b' holds NaN"));
        assert!(error(("x_scale", &[0.0])).contains("'x_scale' holds 0"));
    }
}
