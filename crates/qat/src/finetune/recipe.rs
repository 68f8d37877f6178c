//! The methods and rates that `finetune` uses unless it is told otherwise.
//!
//! They follow from the model's bit widths, the size of its weights and the run's length.
//! docs/accuracy.md has what each one adds.

use std::collections::HashSet;

use anyhow::{Context, Result};
use qat_eval::loss::{Loss, pass_options};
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
/// The learning rate of the scales of 4-bit weights that stay packed, as a step in their logarithm.
/// It doubles with each bit less, as the rounding error does. Millions of scales move at once, and at
/// five times this rate they add more error than they remove.
const FROZEN_SCALE_RATE: f32 = 2e-4;
/// The learning rate of the gains beside those scales, as a multiple of theirs.
const GAIN_FACTOR: f32 = 2.0;
/// The batch size that these rates suit. Recordings come in smaller batches, whose gradients are
/// noisier by the root of the ratio.
const USUAL_BATCH_SIZE: f32 = 32.0;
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
    /// Whether short trials choose the learning rate.
    pub searches_rate: bool,
}

impl Recipe {
    /// Chooses each number that the options leave open, for a run of so many steps.
    pub fn new(
        options: &FinetuneOptions,
        model: &Prepared,
        steps: u64,
        float: Option<&AnalyzedModel>,
        is_audio: bool,
    ) -> Result<Self> {
        let quantizers = &model.description.quantizers;
        let narrow = || {
            quantizers
                .iter()
                .filter(|quantizer| quantizer.spec.is_narrow())
        };
        let is_narrow = narrow().next().is_some();
        let mut factor = if is_narrow { 1.0 } else { EIGHT_BIT_FACTOR };
        if is_audio {
            factor *= (options.train.batch_size as f32 / USUAL_BATCH_SIZE)
                .sqrt()
                .min(1.0);
        }
        let is_adaptive = options.generate.optimizer == OptimizerKind::AdamW;
        let frozen_bits = mean_frozen_bits(model).filter(|_| options.generate.train.is_empty());
        let matrix_rate = || RELATIVE_RATE * typical_weight_size(model);
        let (usual_rate, scale_rate) = match frozen_bits {
            _ if !is_adaptive => (factor * SGD_RATE, 0.0),
            Some(bits) => {
                let scale_rate = FROZEN_SCALE_RATE * (4.0 - bits).exp2();
                (matrix_rate().min(GAIN_FACTOR * scale_rate), scale_rate)
            }
            None => (factor * matrix_rate(), factor * SCALE_RATE),
        };
        // Those rates only mend the rounding, which is alike in all models. Labels may ask for more.
        // Trials on a few recordings would cost as much as the run, and choose by chance.
        let is_rate_known = (frozen_bits.is_some() || is_audio)
            && is_adaptive
            && options.generate.loss.kind == Loss::Distill;
        let train = &options.train;
        let learning_rate = train.learning_rate.unwrap_or(usual_rate);
        let scale_factor = if is_adaptive && learning_rate > 0.0 {
            scale_rate / learning_rate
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
            searches_rate: train.learning_rate.is_none() && !is_rate_known,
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
        // A run reads given texts, so only the result is judged by what it writes.
        options.metric = options.metric.filter(|metric| !metric.is_error_rate());
        options
    }
}

/// Returns the mean width of the levels that stay packed, unless there are none.
fn mean_frozen_bits(model: &Prepared) -> Option<f32> {
    let mut bits = 0;
    let mut levels = 0;
    for weight in &model.packed {
        let count = model.checkpoint.get(&weight.scales)?.len() * weight.packing.block_size;
        bits += count * weight.packing.bits;
        levels += count;
    }
    (levels > 0).then(|| bits as f32 / levels as f32)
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
