//! The commands that only read and write files: `export`, `import` and `inspect`.

use std::path::PathBuf;

use clap::Args;
use qat_base::numbers::counted;
use qat_base::options::one_of;

use crate::flags::{Given, TARGETS};
use crate::frontend::Shared;
use crate::output::{self, Answer, Fallible, Outcome};
use crate::report;
use crate::spelling::spelled;

/// Write the source model with its trained numbers
#[derive(Args)]
#[command(after_help = "Examples:
  qat export artifacts/ --out trained.onnx
  qat export artifacts/ --out small.onnx --fold-weights
  qat export artifacts/ --ort-checkpoint checkpoint")]
pub struct Export {
    /// The folder that qat-gen wrote
    #[arg(value_name = "DIR")]
    artifacts: PathBuf,
    /// The model to write [default: DIR/trained.onnx]
    #[arg(long, value_name = "MODEL")]
    out: Option<PathBuf>,
    #[command(flatten)]
    options: Given<qat::ExportOptions>,
    /// Write a checkpoint for ONNX Runtime's training API; and the model too only with --out
    #[arg(long, value_name = "FILE")]
    ort_checkpoint: Option<PathBuf>,
}

impl Export {
    pub fn run(self) -> Outcome {
        let wrote = |path: &PathBuf, steps: u64| {
            if steps == 0 {
                output::notice(
                    "these artifacts have not been trained, so the export has the source's numbers",
                );
            }
            output::result(format_args!(
                "Wrote {}, trained for {}",
                path.display(),
                counted(steps as usize, "step")
            ))
        };
        if let Some(path) = &self.ort_checkpoint {
            if self.out.as_ref() == Some(path) {
                return Err(
                    format!("--out and --ort-checkpoint both name {}", path.display()).into(),
                );
            }
            wrote(path, qat::export_ort_checkpoint(&self.artifacts, path)?)?;
        }
        let default = self
            .ort_checkpoint
            .is_none()
            .then(|| self.artifacts.join("trained.onnx"));
        let Some(out) = self.out.or(default) else {
            return Ok(());
        };
        wrote(
            &out,
            qat::export(&self.artifacts, &out, &self.options.options())?,
        )
    }
}

/// Take over the artifacts and a checkpoint of ONNX Runtime's training API
#[derive(Args)]
#[command(after_help = "Examples:
  qat import ort_artifacts/ --out artifacts/
  qat import ort_artifacts/ --out artifacts/ --prefix mnist_ --checkpoint saved/epoch3")]
pub struct Import {
    /// The folder with its training, eval and optimizer graphs
    #[arg(value_name = "ORT_DIR")]
    folder: PathBuf,
    /// The folder for our artifacts
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    #[command(flatten)]
    options: Given<qat::ImportOptions>,
}

impl Import {
    pub fn run(self) -> Outcome {
        let summary = qat::import_ort(&self.folder, &self.out, &self.options.options())?;
        summary.notices.iter().for_each(output::notice);
        output::result(format_args!(
            "Wrote {}\n{}",
            self.out.display(),
            report::overview(&summary)
        ))
    }
}

/// Show the quantizers and parameters of a model or an artifact folder
#[derive(Args)]
#[command(
    after_help = "Examples:\n  qat inspect model.onnx --target tensorrt\n  qat inspect artifacts/ \
             --json"
)]
pub struct Inspect {
    /// An ONNX model, a folder with a genai_config.json, or one that qat-gen wrote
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
    pub fn run(self, frontend: &Shared) -> Outcome {
        let as_json = self.json;
        self.answer(frontend)?.print(as_json)
    }

    pub fn answer(self, frontend: &Shared) -> Fallible<Answer> {
        let tell = |text: &String| frontend.notice(text);
        let mut summary = qat::inspect(&self.path);
        if let Ok(summary) = &mut summary {
            for text in summary.notices.iter_mut().chain(&mut summary.unsupported) {
                *text = spelled(text);
            }
        }
        let Some(target) = self.target else {
            let summary = summary?;
            summary.notices.iter().for_each(tell);
            return Answer::new(&summary, [report::details(&summary)]);
        };
        // What stops a model from training is often the very thing that the engine refuses.
        let mut findings = qat::check_target(&self.path, target)?;
        for finding in &mut findings {
            finding.reason = spelled(&finding.reason);
        }
        let summary = summary
            .inspect_err(|error| tell(&format!("it cannot train: {error}")))
            .ok();
        summary
            .iter()
            .flat_map(|summary| &summary.notices)
            .for_each(tell);
        let details = summary.iter().map(report::details);
        let sections = Vec::from_iter(details.chain([report::findings(target, &findings)]));
        let mut json = serde_json::to_value(summary.unwrap_or_default())?;
        json["target"] = target.to_string().into();
        json["findings"] = serde_json::to_value(findings)?;
        Answer::new(&json, [sections.join("\n\n")])
    }
}
