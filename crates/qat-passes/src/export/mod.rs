//! Writes trained numbers into the user's own model. Everything else in it stays as it was.

mod biases;
mod exporter;
mod fold;
mod index;
mod rescale;
mod sources;

use anyhow::Result;
use indexmap::IndexMap;
use qat_graph::{Graph, Model, Tensor};

use crate::integer_forms::lower;
use crate::normalize::to_inference_mode;
use crate::pipeline::Description;
use exporter::Exporter;
pub use fold::fold_weights;
pub use rescale::{narrow_weights, widen_ranges};

/// Returns the source model with the numbers of a checkpoint.
pub fn export(
    source: &Model,
    description: &Description,
    checkpoint: &IndexMap<String, Tensor>,
) -> Result<Model> {
    // Of a weight that stayed packed, only the scales are new, and they are floats.
    match description.unpacked(source) {
        Some(unpacked) => {
            Ok(unpacked.repack(export_unpacked(&unpacked.model, description, checkpoint)?))
        }
        None => export_unpacked(source, description, checkpoint),
    }
}

/// Exports into a model whose trained levels are not packed.
fn export_unpacked(
    source: &Model,
    description: &Description,
    checkpoint: &IndexMap<String, Tensor>,
) -> Result<Model> {
    let mut model = to_inference_mode(source).unwrap_or_else(|| source.clone());
    match lower(&model)? {
        Some(lowered) => {
            let mut exported = lowered.model.clone();
            write_numbers(&mut exported.graph, description, checkpoint)?;
            lowered.numbers_into(&mut model, &exported);
        }
        None => write_numbers(&mut model.graph, description, checkpoint)?,
    }
    Ok(model)
}

/// Writes the numbers of a checkpoint into a graph in QDQ form.
fn write_numbers(
    graph: &mut Graph,
    description: &Description,
    checkpoint: &IndexMap<String, Tensor>,
) -> Result<()> {
    let mut exporter = Exporter::new(graph, description, checkpoint);

    // The numbers are settled first, because the integers depend on the final scales.
    exporter.check_parameters()?;
    exporter.round_scales()?;
    biases::make_room(&mut exporter)?;
    if description.reduced_range {
        exporter.clamp_reduced_weights()?;
    }

    exporter.write_floats();
    exporter.write_zero_points()?;
    exporter.write_integer_weights()?;
    biases::write_tied(&mut exporter)?;
    exporter.constants.finish();
    Ok(())
}

#[cfg(test)]
mod tests {
    use qat_graph::DType;

    use super::*;
    use crate::analysis::AnalyzedModel;
    use crate::pipeline::Options;
    use crate::testing::{integers, model, node, producer, quantized_layer};

    /// Exports after giving some tensors of the checkpoint new values.
    fn exported(source: &Model, changes: &[(&str, &[f32])]) -> Result<Model> {
        let mut prepared = AnalyzedModel::from(source.clone()).prepare(&Options {
            learn_scales: true,
            ..Options::default()
        })?;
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
        source.graph.set_constant(
            "b",
            integers(DType::Int32, &[2], &[2_147_000_001, -16_777_217]),
        );
        assert_eq!(exported(&source, &[]).unwrap(), source);
    }

    #[test]
    fn integers_follow_their_new_scales_and_the_bias_scale_stays_the_product() {
        let changes: [(_, &[f32]); 3] = [
            ("x_scale", &[0.25]),
            ("w_scale", &[0.5, 0.125]),
            ("b", &[2.0, -1.0]),
        ];
        let model = exported(&model(quantized_layer(), 13), &changes).unwrap();
        assert_eq!(
            model.graph.constant("w"),
            Some(&integers(DType::Int8, &[2, 2], &[64, -2, 40, -127]))
        );
        assert_eq!(values(&model, "b_scale"), [0.125, 0.03125]);
        assert_eq!(values(&model, "b"), [16.0, -32.0]);
    }

    #[test]
    fn a_bias_that_outgrows_int32_widens_the_weight_scale_and_is_not_clipped() {
        let model = exported(&model(quantized_layer(), 13), &[("b", &[1e9, -1.0])]).unwrap();
        let bias = values(&model, "b");
        let scale = values(&model, "b_scale");
        let weight_scale = values(&model, "w_scale");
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
            [
                values(&model, &copy.inputs[0]),
                values(&model, &copy.inputs[1])
            ],
            [[16.0, -32.0], [0.0625, 0.03125]]
        );
        assert_eq!(
            [values(&model, "b"), values(&model, "b_scale")],
            [[8.0, -16.0], [0.125, 0.0625]]
        );
        let mut sorted = model.graph.clone();
        sorted.sort().unwrap();
        assert_eq!(sorted, model.graph);
    }

    #[test]
    fn unusable_numbers_are_refused() {
        let error = |change| {
            exported(&model(quantized_layer(), 13), &[change])
                .unwrap_err()
                .to_string()
        };
        assert!(error(("b", &[f32::NAN, 0.0])).contains("'b' holds NaN"));
        assert!(error(("x_scale", &[0.0])).contains("'x_scale' holds 0"));
    }
}
