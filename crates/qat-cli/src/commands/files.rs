//! The commands that only read and write files: `export` and `inspect`.

use std::path::PathBuf;

use clap::Args;

use crate::{Outcome, output, report};

/// Write the source model with its trained numbers
#[derive(Args)]
#[command(after_help = "Examples:
  qat export artifacts/ --out trained.onnx
  qat export artifacts/ --out small.onnx --fold-weights")]
pub struct Export {
    /// The folder that qat-gen wrote
    #[arg(value_name = "DIR")]
    artifacts: PathBuf,
    /// The model to write [default: DIR/trained.onnx]
    #[arg(long, value_name = "MODEL")]
    out: Option<PathBuf>,
    /// Store float weights that lie behind Q and DQ as integers, for a smaller file
    #[arg(long)]
    fold_weights: bool,
}

impl Export {
    pub fn run(self) -> Outcome {
        let out = self.out.unwrap_or_else(|| self.artifacts.join("trained.onnx"));
        let mut options = qat::ExportOptions::default();
        options.fold_weights = self.fold_weights;
        let steps = qat::export(&self.artifacts, &out, &options)?;
        if steps == 0 {
            output::notice("these artifacts have not been trained, so the export has the source's numbers");
        }
        output::result(format_args!("Wrote {}, trained for {}", out.display(), report::counted(steps as usize, "step")))
    }
}

/// Show the quantizers and parameters of a model or an artifact folder
#[derive(Args)]
#[command(after_help = "Examples:\n  qat inspect model.onnx\n  qat inspect artifacts/ --json")]
pub struct Inspect {
    /// An ONNX model, or a folder that qat-gen wrote
    #[arg(value_name = "MODEL|DIR")]
    path: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Inspect {
    pub fn run(self) -> Outcome {
        let summary = qat::inspect(&self.path)?;
        summary.notices.iter().for_each(output::notice);
        output::result(if self.json { serde_json::to_string(&summary)? } else { report::details(&summary) })
    }
}
