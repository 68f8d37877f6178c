use std::path::PathBuf;

use clap::{Parser, ValueEnum};

use crate::flags::{LossFlags, non_negative};
use crate::{Outcome, output, report};

/// Turns a QDQ ONNX model into training, eval and optimizer graphs and a checkpoint, for `qat train`.
#[derive(Parser)]
#[command(name = "qat-gen", version, allow_negative_numbers = true, after_help = EXAMPLES)]
pub struct Generate {
    /// The ONNX model
    model: PathBuf,
    /// The folder for the artifacts. Other files in it are left alone
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    #[command(flatten)]
    loss: LossFlags,
    /// Train the quantizers' scales too
    #[arg(long)]
    learn_scales: bool,
    /// Do not train these parameters or scales. May be repeated
    #[arg(long, value_name = "GLOB")]
    freeze: Vec<String>,
    /// Train only these parameters; or, if --freeze covers them all, these in spite of it. May be repeated
    #[arg(long, value_name = "GLOB")]
    train: Vec<String>,
    /// Also return this value from the training and eval graphs. May be repeated
    #[arg(long, value_name = "TENSOR")]
    extra_output: Vec<String>,
    /// The update rule
    #[arg(long, default_value = "adamw", help_heading = "Optimizer")]
    optimizer: Optimizer,
    /// Weight decay [default: 0.01 for adamw, 0 for sgd]
    #[arg(long, value_name = "X", value_parser = non_negative, help_heading = "Optimizer")]
    weight_decay: Option<f32>,
    /// Momentum, for sgd
    #[arg(long, value_name = "X", default_value_t = 0.0, value_parser = non_negative, help_heading = "Optimizer")]
    momentum: f32,
    /// Scale the gradients down where their joint norm is above this
    #[arg(long, value_name = "X", value_parser = non_negative, help_heading = "Optimizer")]
    max_grad_norm: Option<f32>,
}

const EXAMPLES: &str = "Examples:
  qat-gen model.onnx --out artifacts/
  qat-gen model.onnx --out artifacts/ --learn-scales --freeze 'backbone.*'
  qat-gen denoiser.onnx --out artifacts/ --loss mse --optimizer sgd --momentum 0.9";

#[derive(Clone, Copy, ValueEnum)]
enum Optimizer {
    Adamw,
    Sgd,
}

impl Generate {
    pub fn run(self) -> Outcome {
        let mut options = qat::GenerateOptions::default();
        options.loss = self.loss.options().unwrap_or_default();
        options.optimizer = match self.optimizer {
            Optimizer::Adamw => qat::OptimizerKind::AdamW,
            Optimizer::Sgd => qat::OptimizerKind::Sgd,
        };
        options.weight_decay = self.weight_decay;
        options.momentum = self.momentum;
        options.max_grad_norm = self.max_grad_norm;
        options.learn_scales = self.learn_scales;
        options.train = self.train;
        options.freeze = self.freeze;
        options.extra_outputs = self.extra_output;

        let summary = qat::generate_artifacts(&self.model, &self.out, &options)?;
        summary.notices.iter().for_each(output::notice);
        output::result(format_args!("Wrote {}\n{}", self.out.display(), report::overview(&summary)))
    }
}
