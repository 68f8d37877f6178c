//! The methods and rates that `finetune` uses unless it is told otherwise.
//!
//! They follow from the model's bit widths, the size of its weights and the run's length.
//! docs/accuracy.md has what each one adds.

use std::collections::HashSet;

use anyhow::{Context, Result};
use qat_eval::loss::pass_options;
use qat_graph::Tensor;
use qat_passes::analysis::AnalyzedModel;
use qat_passes::pipeline::Prepared;
use qat_passes::quantizers::Origin;
use serde::{Deserialize, Serialize};

use super::FinetuneOptions;
use crate::generate::{GenerateOptions, OptimizerKind};
use crate::training::trainer::TrainOptions;

/// The learning rate of a scale, as a step in its logarithm.
const SCALE_RATE: f32 = 1e-2;
/// AdamW's learning rate, as a share of [`typical_weight_size`].
const RELATIVE_RATE: f32 = 0.05;
/// Multiplies the rates of a model with 8 bits or more. It loses little, and its weights should
/// stay near where they are.
const EIGHT_BIT_FACTOR: f32 = 0.1;
const SGD_RATE: f32 = 1e-3;
/// The share of a label loss that goes to distillation, if there is a float model.
const DISTILL_WEIGHT: f32 = 0.5;
/// The warm-up takes one step for so many of the run's.
const STEPS_PER_WARMUP_STEP: u64 = 20;
/// How often the held-back data is scored during a run.
const EVALUATIONS: u64 = 4;

/// The options of generating and training, with nothing left open.
pub struct Recipe {
    pub generate: GenerateOptions,
    pub tuning: Tuning,
    /// The scales that are not learned, beside those that the user has frozen.
    pub fixed_scales: HashSet<String>,
}

/// The training options that depend on the quantized model. Rank 0 sends them to the others.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Tuning {
    /// The user's learning rate, or else where the search for one starts.
    pub learning_rate: f32,
    pub warmup_steps: u64,
    pub eval_every: u64,
    pub refit: bool,
}

impl Recipe {
    /// Chooses each number that the options leave open, for a run of so many steps.
    pub fn new(
        options: &FinetuneOptions,
        model: &Prepared,
        steps: u64,
        float: Option<&AnalyzedModel>,
    ) -> Result<Self> {
        let quantizers = &model.description.quantizers;
        let narrow = || {
            quantizers
                .iter()
                .filter(|quantizer| quantizer.spec.is_narrow())
        };
        let is_narrow = narrow().next().is_some();
        let factor = if is_narrow { 1.0 } else { EIGHT_BIT_FACTOR };
        let is_adaptive = options.generate.optimizer == OptimizerKind::AdamW;
        let usual_rate = factor
            * if is_adaptive {
                RELATIVE_RATE * typical_weight_size(model)
            } else {
                SGD_RATE
            };
        let train = &options.train;
        let learning_rate = train.learning_rate.unwrap_or(usual_rate);
        let scale_factor = if is_adaptive && learning_rate > 0.0 {
            factor * SCALE_RATE / learning_rate
        } else {
            1.0
        };

        let mut generate = options.generate.clone();
        generate.scale_lr_factor.get_or_insert(scale_factor);
        generate.weight_decay.get_or_insert(0.0);
        generate
            .distill_weight
            .get_or_insert(if float.is_some() { DISTILL_WEIGHT } else { 0.0 });
        generate.learn_zero_points &= generate.learn_scales;
        let tuning = Tuning {
            learning_rate,
            warmup_steps: train.warmup_steps.unwrap_or(steps / STEPS_PER_WARMUP_STEP),
            eval_every: train.eval_every.unwrap_or(steps.div_ceil(EVALUATIONS)),
            refit: train.refit,
        };
        // Under narrow activations the weights must move far, and their first levels are not worth
        // keeping.
        let mut fixed_scales = HashSet::new();
        if narrow().all(|quantizer| quantizer.origin != Origin::Activation) {
            fixed_scales.extend(model.scales_of_floats_on_levels());
            if let Some(float) = float {
                let fitted = model.scales_of_fitted_weights(float, &pass_options(&generate.loss));
                fixed_scales.extend(fitted.context("the float model")?);
            }
        }
        Ok(Self {
            generate,
            tuning,
            fixed_scales,
        })
    }
}

impl Tuning {
    /// Returns the training options with these numbers.
    pub fn applied_to(self, options: &TrainOptions) -> TrainOptions {
        let mut options = options.clone();
        options.learning_rate = Some(self.learning_rate);
        options.warmup_steps = Some(self.warmup_steps);
        options.eval_every = Some(self.eval_every);
        options.refit = self.refit;
        options
    }
}

/// Returns a weight's root mean square over the root of its fan-in, as the geometric mean over the
/// matrices and filters that train.
fn typical_weight_size(model: &Prepared) -> f32 {
    let log_size = |weight: &Tensor| {
        let count = weight.len() as f64;
        // Which axis of a matrix is summed over is not known here, and matters little.
        let fan_in = if weight.shape().len() > 2 {
            count / weight.shape()[0] as f64
        } else {
            count.sqrt()
        };
        let energy: f64 = weight
            .to_f32()
            .iter()
            .map(|&value| f64::from(value).powi(2))
            .sum();
        (energy / count / fan_in).ln() / 2.0
    };
    let parameters = model
        .description
        .parameters
        .iter()
        .filter_map(|name| model.checkpoint.get(name));
    let weights = parameters.filter(|parameter| parameter.shape().len() > 1);
    let logs: Vec<f64> = weights
        .map(log_size)
        .filter(|log| log.is_finite())
        .collect();
    if logs.is_empty() {
        0.01
    } else {
        (logs.iter().sum::<f64>() / logs.len() as f64).exp() as f32
    }
}
