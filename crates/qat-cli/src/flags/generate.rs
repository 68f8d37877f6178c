use std::path::PathBuf;

use clap::{Args, ValueEnum};
use qat::GenerateOptions;

use super::{LossFlags, non_negative};

#[derive(Args)]
pub struct GenerateFlags {
    #[command(flatten, next_help_heading = "Loss")]
    pub loss: LossFlags,
    /// The model that this one was quantized from. Weights start from its values, and distillation imitates it
    #[arg(long, value_name = "FLOAT")]
    float_model: Option<PathBuf>,
    /// The share of a label loss that goes to imitating the float model instead, from 0 to 1
    #[arg(long, value_name = "X", value_parser = non_negative)]
    distill_weight: Option<f32>,
    /// Also return this value from the training and eval graphs. May be repeated
    #[arg(long, value_name = "TENSOR")]
    extra_output: Vec<String>,
    #[command(flatten)]
    parameters: ParameterFlags,
    #[command(flatten)]
    optimizer: OptimizerFlags,
}

#[derive(Args)]
#[command(next_help_heading = "What trains")]
struct ParameterFlags {
    /// Train the quantizers' scales too
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true", hide_possible_values = true)]
    learn_scales: Option<bool>,
    /// With the scales, train the activations' zero points, where the model's engine takes any
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true", hide_possible_values = true)]
    learn_zero_points: Option<bool>,
    /// Do not train these parameters or scales. May be repeated
    #[arg(long, value_name = "GLOB")]
    freeze: Vec<String>,
    /// Train only these parameters; or, if --freeze covers them all, these in spite of it. May be repeated
    #[arg(long, value_name = "GLOB")]
    train: Vec<String>,
    /// Let the zeros of pruned weights train, instead of keeping them zero
    #[arg(long)]
    train_zeros: bool,
}

#[derive(Args)]
#[command(next_help_heading = "Optimizer")]
struct OptimizerFlags {
    /// The update rule
    #[arg(long, default_value = "adamw")]
    optimizer: Optimizer,
    /// Weight decay. In qat-gen it is 0.01 for adamw and 0 for sgd
    #[arg(long, value_name = "X", value_parser = non_negative)]
    weight_decay: Option<f32>,
    /// Momentum, for sgd
    #[arg(long, value_name = "X", default_value_t = 0.0, value_parser = non_negative)]
    momentum: f32,
    /// Scale the gradients down where their joint norm is above this
    #[arg(long, value_name = "X", value_parser = non_negative)]
    max_grad_norm: Option<f32>,
    /// The learning rate of scales and zero points, as a multiple of the weights'
    #[arg(long, value_name = "X", value_parser = non_negative)]
    scale_lr_factor: Option<f32>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Optimizer {
    Adamw,
    Sgd,
}

impl GenerateFlags {
    /// `options` holds the command's defaults.
    pub fn apply(self, options: &mut GenerateOptions) {
        let Self { parameters, optimizer, .. } = self;
        options.loss = self.loss.options();
        options.float_model = self.float_model;
        options.distill_weight = self.distill_weight;
        options.extra_outputs = self.extra_output;
        options.learn_scales = parameters.learn_scales.unwrap_or(options.learn_scales);
        options.learn_zero_points = parameters.learn_zero_points.unwrap_or(options.learn_zero_points);
        options.train = parameters.train;
        options.freeze = parameters.freeze;
        options.train_zeros = parameters.train_zeros;
        options.optimizer = match optimizer.optimizer {
            Optimizer::Adamw => qat::OptimizerKind::AdamW,
            Optimizer::Sgd => qat::OptimizerKind::Sgd,
        };
        options.weight_decay = optimizer.weight_decay;
        options.momentum = optimizer.momentum;
        options.max_grad_norm = optimizer.max_grad_norm;
        options.scale_lr_factor = optimizer.scale_lr_factor;
    }
}
