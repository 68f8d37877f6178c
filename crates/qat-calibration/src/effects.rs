//! Measures what each of many changes would do to a model's results, in one pass over the data.
//!
//! An effect is the squared error that a change causes by itself, to first order, as a share of the
//! results' variance. The effects of independent changes add up.

use anyhow::Result;
use qat_graph::{Builder, DType, Node, QuantSpec, QuantSpecExt, Tensor};

use crate::gradients::{Differentiated, Projection};
use crate::probe::{Progress, Runner};
use crate::range::{Fit, parameter_tensors};

/// The most bytes of changed constants that one pass holds.
const MAX_PASS_BYTES: usize = 1 << 29;

/// A small change to a graph.
pub enum Change<'a> {
    /// A float value is quantized, for all of its readers.
    Rounding {
        /// The value's name.
        value: &'a str,
        /// The quantizer, which has one scale.
        spec: QuantSpec,
        /// Its scale and zero point.
        fit: Fit,
    },
    /// A node reads other values in place of a constant.
    Constant {
        /// The node, whose first output changes.
        node: &'a Node,
        /// The constant's position among its inputs.
        index: usize,
        /// The new values, as float32.
        values: Tensor,
        /// What is then added to the output, as by a corrected bias. It broadcasts.
        offset: Option<Tensor>,
    },
}

impl Change<'_> {
    /// Returns the name of the value that it moves.
    fn value(&self) -> &str {
        match self {
            Self::Rounding { value, .. } => value,
            Self::Constant { node, .. } => &node.outputs[0],
        }
    }

    fn bytes(&self) -> usize {
        match self {
            Self::Rounding { .. } => 0,
            Self::Constant { values, .. } => values.bytes().len(),
        }
    }

    /// Writes what its value becomes.
    fn write(self, b: &Builder) -> String {
        match self {
            Self::Rounding { value, spec, fit } => fake_quant(value, spec, fit, b),
            Self::Constant {
                node,
                index,
                values,
                offset,
            } => {
                let constant = b.fresh("changed");
                b.push(Node::new("Constant", &[], &[&constant]).with("value", values));
                let mut inputs: Vec<&str> = node.inputs.iter().map(String::as_str).collect();
                inputs[index] = &constant;
                let outputs = b.multi(&node.kind(), &inputs, &node.attributes, node.outputs.len());
                let offset = offset.map(|offset| b.constant(offset));
                b.add_bias(&outputs[0], offset.as_deref())
            }
        }
    }
}

/// Writes a FakeQuant with one scale, and returns its output.
pub fn fake_quant(value: &str, spec: QuantSpec, fit: Fit, b: &Builder) -> String {
    fake_quant_by(value, spec, &[fit], &[], b)
}

/// Writes a FakeQuant whose scales have this shape, and returns its output.
pub fn fake_quant_by(
    value: &str,
    spec: QuantSpec,
    fits: &[Fit],
    shape: &[usize],
    b: &Builder,
) -> String {
    let [scale, zero_point] = parameter_tensors(fits, shape, DType::Float32, spec.dtype.widened())
        .map(|tensor| b.constant(tensor));
    let inputs = [value, &scale, &zero_point];
    b.multi("qat.FakeQuant", &inputs, &spec.to_attributes(), 1)
        .swap_remove(0)
}

/// Returns the effect of each change, on all of the runner's data. That is 0 where no gradient
/// reaches. Changes are drawn as they are needed, so that a large model takes several passes.
pub fn effects<'a>(
    runner: Runner,
    projection: &Projection,
    changes: impl IntoIterator<Item = Change<'a>>,
    progress: &Progress,
) -> Result<Vec<f64>> {
    let mut found = Vec::new();
    let mut pending = Vec::new();
    let mut pending_bytes = 0;
    for change in changes {
        pending_bytes += change.bytes();
        pending.push(change);
        if pending_bytes > MAX_PASS_BYTES {
            let batch = std::mem::take(&mut pending);
            found.extend(in_one_pass(runner, projection, batch, progress)?);
            pending_bytes = 0;
        }
    }
    found.extend(in_one_pass(runner, projection, pending, progress)?);
    Ok(found)
}

fn in_one_pass(
    runner: Runner,
    projection: &Projection,
    changes: Vec<Change>,
    progress: &Progress,
) -> Result<Vec<f64>> {
    let values: Vec<String> = changes.iter().map(|change| change.value().into()).collect();
    let graph = Differentiated::new(runner, projection, &values)?;
    let b = &graph.builder;
    let mut positions = Vec::new();
    let mut shifts = Vec::new();
    for (position, change) in changes.into_iter().enumerate() {
        let Some(gradient) = &graph.gradients[position] else {
            continue;
        };
        let value = &values[position];
        let products = b.mul(gradient, &b.sub(&change.write(b), value));
        // The errors within a sample may add up or cancel, so they are summed before the square.
        let inner_axes = Vec::from_iter(1..runner.facts[value].rank() as i64);
        positions.push(position);
        shifts.push(b.reduce("ReduceSum", &products, &inner_axes, false));
    }

    let mut sums = vec![0.0; values.len()];
    let names: Vec<&str> = shifts.iter().map(String::as_str).collect();
    graph.for_each(&names, progress, |shifts| {
        for (&position, shifts) in positions.iter().zip(shifts) {
            let squares = shifts
                .into_host()?
                .to_f64()
                .into_iter()
                .map(|shift| shift * shift);
            sums[position] += squares.filter(|square| square.is_finite()).sum::<f64>();
        }
        Ok(())
    })?;
    let samples = runner.sample_count()? as f64;
    Ok(sums.into_iter().map(|sum| sum / samples).collect())
}

#[cfg(test)]
mod tests {
    use qat_base::{Silent, Stage};
    use qat_data::Dataset;
    use qat_graph::{Extent, Graph, Model, ValueInfo};
    use qat_passes::analysis::AnalyzedModel;
    use qat_runtime::Device;
    use rand::{RngExt, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;
    use crate::reference::Reference;

    fn noise(shape: &[usize], size: f32, seed: u64) -> Tensor {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let values = (0..shape.iter().product()).map(|_| random.random_range(-size..size));
        Tensor::from_f32(shape, values.collect())
    }

    #[test]
    fn an_effect_is_the_error_that_running_the_changed_model_shows() {
        let rows = [Extent::Named("batch".into()), Extent::Fixed(24)];
        let mut graph = Graph {
            inputs: vec![ValueInfo::new("x", DType::Float32, rows.clone())],
            outputs: vec![ValueInfo::new("y", DType::Float32, rows)],
            nodes: vec![
                Node::new("MatMul", &["x", "w"], &["h"]),
                Node::new("Tanh", &["h"], &["t"]),
                Node::new("MatMul", &["t", "v"], &["y"]),
            ],
            ..Graph::default()
        };
        graph.set_constant("w", noise(&[24, 24], 0.4, 1));
        graph.set_constant("v", noise(&[24, 24], 0.4, 2));
        let model = AnalyzedModel::from(Model {
            opsets: vec![(String::new(), 21)],
            graph,
            ..Model::default()
        });
        let working = model.working().unwrap();
        let runner = Runner {
            graph: working.graph,
            facts: working.facts,
            data: &Dataset::from_arrays(vec![("x".into(), noise(&[2000, 24], 1.0, 3))]),
            device: &Device::cpu(Some(1)).unwrap(),
            monitor: &Silent,
        };
        let results = working.results().unwrap();
        let reference = Reference::new(runner, &results, Stage::CheckingOutputs).unwrap();

        let weight = working.graph.constant("w").unwrap().to_f32();
        let coarse = weight.iter().map(|value| (value * 20.0).round() / 20.0);
        let coarse = Tensor::from_f32(&[24, 24], coarse.collect());
        let spec = QuantSpec::per_tensor(DType::Int8).unwrap();
        let fit = Fit {
            scale: 0.02,
            zero_point: 0.0,
        };
        let changes = [
            Change::Constant {
                node: &working.graph.nodes[0],
                index: 1,
                values: coarse.clone(),
                offset: None,
            },
            Change::Rounding {
                value: "t",
                spec,
                fit,
            },
        ];
        let progress = Progress::new(&Silent, Stage::CheckingOutputs, 1);
        let projection = reference.projection(None).unwrap();
        let found = effects(runner, &projection, changes, &progress).unwrap();

        let mut with_weight = working.graph.clone();
        with_weight.set_constant("w", coarse);
        let mut with_rounding = working.graph.clone();
        let b = Builder::beside(&with_rounding);
        with_rounding.nodes[2].inputs[0] = fake_quant("t", spec, fit, &b);
        with_rounding.nodes.splice(2..2, b.take_nodes());
        for (effect, changed) in found.into_iter().zip([with_weight, with_rounding]) {
            let measured = reference.damage(&changed).unwrap().error;
            assert!((effect / measured - 1.0).abs() < 0.2, "{effect} {measured}");
        }
    }
}
