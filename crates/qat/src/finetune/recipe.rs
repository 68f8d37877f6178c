//! The methods and rates that `finetune` uses unless it is told otherwise. They follow from the model's bit widths,
//! the size of its weights and the run's length. docs/accuracy.md has what each one adds.

use qat_graph::{DType, Tensor};
use qat_passes::pipeline::Prepared;

use crate::{GenerateOptions, OptimizerKind, TrainOptions};

/// As a step in the logarithm of a scale.
const SCALE_RATE: f32 = 1e-2;
/// Of a typical weight, over the root of the number of weights that one output sums.
const RELATIVE_RATE: f32 = 0.05;
/// 8 bits lose little, and the weights should stay near where they are.
const EIGHT_BIT_FACTOR: f32 = 0.1;
const SGD_RATE: f32 = 1e-3;
const EVALUATIONS: u64 = 4;

/// Fills in what is `None`. The learning rate is where a search should start.
pub fn complete(
    generate: &mut GenerateOptions,
    train: &mut TrainOptions,
    model: &Prepared,
    steps: u64,
    has_teacher: bool,
) {
    let quantizers = model.description.quantizers.iter().filter(|quantizer| quantizer.spec.dtype != DType::Int32);
    let is_narrow = quantizers.clone().any(|quantizer| quantizer.spec.max - quantizer.spec.min < 32.0);
    let factor = if is_narrow { 1.0 } else { EIGHT_BIT_FACTOR };
    let is_adaptive = generate.optimizer == OptimizerKind::AdamW;
    let usual_rate = factor * if is_adaptive { RELATIVE_RATE * typical_size(model) } else { SGD_RATE };
    let rate = *train.learning_rate.get_or_insert(usual_rate);

    generate.scale_lr_factor.get_or_insert(if is_adaptive && rate > 0.0 { factor * SCALE_RATE / rate } else { 1.0 });
    generate.weight_decay.get_or_insert(0.0);
    generate.distill_weight.get_or_insert(if has_teacher { 0.5 } else { 0.0 });
    generate.learn_zero_points &= generate.learn_scales;
    train.warmup_steps.get_or_insert(steps / 20);
    train.eval_every.get_or_insert(steps.div_ceil(EVALUATIONS));
}

/// The geometric mean, over the weight matrices that train, of the root mean square over the root of the fan-in.
fn typical_size(model: &Prepared) -> f32 {
    let logarithm = |weight: &Tensor| {
        let count = weight.len() as f64;
        // Which axis of a matrix is summed over is not known here, and matters little.
        let fan_in = if weight.shape().len() > 2 { count / weight.shape()[0] as f64 } else { count.sqrt() };
        (weight.to_f32().iter().map(|&value| f64::from(value).powi(2)).sum::<f64>() / count / fan_in).ln() / 2.0
    };
    let weights = model.description.parameters.iter().filter_map(|name| model.checkpoint.get(name));
    let logarithms: Vec<f64> =
        weights.filter(|weight| weight.shape().len() > 1).map(logarithm).filter(|value| value.is_finite()).collect();
    if logarithms.is_empty() { 0.01 } else { (logarithms.iter().sum::<f64>() / logarithms.len() as f64).exp() as f32 }
}
