//! `qat-gen`.

use std::path::PathBuf;

use clap::Parser;

use crate::flags::{Given, LOSS_FLAG, imply_distillation};
use crate::output::{self, Outcome};
use crate::report;

/// Turns a QDQ ONNX model into training, eval and optimizer graphs and a checkpoint, for
/// `qat train`.
#[derive(Parser)]
#[command(name = "qat-gen", version, allow_negative_numbers = true, after_help = EXAMPLES)]
pub struct Generate {
    /// The ONNX model, or a folder with a genai_config.json
    model: PathBuf,
    /// The folder for the artifacts. Other files in it are left alone
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Give up a trained checkpoint in DIR that belongs to other artifacts
    #[arg(long)]
    overwrite: bool,
    #[command(flatten)]
    flags: Given<qat::GenerateOptions>,
}

const EXAMPLES: &str = "Examples:
  qat-gen model.onnx --out artifacts/
  qat-gen model.onnx --out artifacts/ --learn-scales --freeze 'backbone.*'
  qat-gen model.onnx --out artifacts/ --float-model float.onnx --loss distill
  qat-gen denoiser.onnx --out artifacts/ --loss mse --optimizer sgd --momentum 0.9";

impl Generate {
    pub fn run(self) -> Outcome {
        let mut options = self.flags.options();
        imply_distillation(&mut options.loss, self.flags.has(LOSS_FLAG));
        options.overwrite = self.overwrite;
        let summary = qat::generate_artifacts(&self.model, &self.out, &options)?;
        summary.notices.iter().for_each(output::notice);
        output::result(format_args!(
            "Wrote {}\n{}",
            self.out.display(),
            report::overview(&summary)
        ))
    }
}
