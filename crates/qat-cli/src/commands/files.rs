//! The commands that only read and write files: `export` and `inspect`.

use std::path::PathBuf;

use clap::Args;

use crate::flags::{TARGETS, one_of};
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
#[command(after_help = "Examples:\n  qat inspect model.onnx --target tensorrt\n  qat inspect artifacts/ --json")]
pub struct Inspect {
    /// An ONNX model, or a folder that qat-gen wrote
    #[arg(value_name = "MODEL|DIR")]
    path: PathBuf,
    /// Also list what this engine would refuse or leave unfused
    #[arg(long, value_parser = one_of(&TARGETS))]
    target: Option<qat::Target>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Inspect {
    pub fn run(self) -> Outcome {
        let summary = qat::inspect(&self.path);
        let Some(target) = self.target else {
            let summary = summary?;
            summary.notices.iter().for_each(output::notice);
            return output::result(if self.json {
                serde_json::to_string(&summary)?
            } else {
                report::details(&summary)
            });
        };
        // What stops a model from training is often the very thing that the engine refuses.
        let findings = qat::check_target(&self.path, target)?;
        let summary = summary.inspect_err(|error| output::notice(format_args!("it cannot train: {error}"))).ok();
        summary.iter().flat_map(|summary| &summary.notices).for_each(output::notice);
        if self.json {
            let mut json = serde_json::to_value(summary.unwrap_or_default())?;
            (json["target"], json["findings"]) = (target.to_string().into(), serde_json::to_value(findings)?);
            return output::result(json);
        }
        let sections = summary.iter().map(report::details).chain([report::findings(target, &findings)]);
        output::result(sections.collect::<Vec<_>>().join("\n\n"))
    }
}
