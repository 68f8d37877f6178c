//! The commands that compute without training: `eval`, `run`, `report` and `bench`.

use std::path::PathBuf;

use clap::Args;
use qat::EvalOptions;

use crate::flags::{DataFlags, DeviceFlags, LossFlags, METRICS, SwitchFlags, at_least_one, one_of};
use crate::{Outcome, output, profile_table, report};

/// Print the loss and other metrics of an artifact folder or a model
#[derive(Args)]
#[command(after_help = "Examples:
  qat eval artifacts/ --data t10k-images-idx3-ubyte.gz
  qat eval trained.onnx --data test.npz --metric f1 --json
  qat eval trained.onnx --data unlabelled.npz --float-model float.onnx")]
pub struct Eval {
    /// A folder, scored with its trained.safetensors if it has one; or an ONNX model
    #[arg(value_name = "DIR|MODEL")]
    path: PathBuf,
    /// Samples per step; it affects only speed and memory
    #[arg(long, value_name = "N", default_value_t = EvalOptions::default().batch_size, value_parser = at_least_one::<usize>())]
    batch_size: usize,
    /// What to judge by [default: what suits the model and the data]
    #[arg(long, value_parser = one_of(&METRICS))]
    metric: Option<qat::Metric>,
    /// Print JSON, with loss, accuracy (0 to 1), samples, metric and value
    #[arg(long)]
    json: bool,
    #[command(flatten, next_help_heading = "For a model")]
    loss: LossFlags,
    /// The float model, to compare each output with
    #[arg(long, value_name = "FLOAT")]
    float_model: Option<PathBuf>,
    #[command(flatten)]
    data: DataFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

impl Eval {
    pub fn run(self, is_shared: bool) -> Outcome {
        let mut options = EvalOptions::default();
        options.shared = is_shared;
        options.batch_size = self.batch_size;
        options.metric = self.metric;
        options.float_model = self.float_model;
        options.choose_loss = !self.loss.names_kind();
        options.loss = Some(self.loss.options());
        let scores = qat::evaluate(&self.path, &self.data.open(&self.path)?, &self.device.open()?, &options)?;
        let lines = [report::scores(&scores)].into_iter().chain(report::outputs(&scores));
        output::result(if self.json { serde_json::to_string(&scores)? } else { lines.collect::<Vec<_>>().join("\n") })
    }
}

/// Run a model, and write every output to an .npz file
#[derive(Args)]
#[command(after_help = "Example:\n  qat run trained.onnx --data inputs.npz --out outputs.npz --batch-size 64")]
pub struct Run {
    /// The ONNX model
    model: PathBuf,
    /// The .npz file to write
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Samples per step [default: the arrays go in whole]
    #[arg(long, value_name = "N", value_parser = at_least_one::<usize>())]
    batch_size: Option<usize>,
    #[command(flatten)]
    switches: SwitchFlags,
    #[command(flatten)]
    data: DataFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

impl Run {
    pub fn run(self) -> Outcome {
        let mut options = qat::ModelOptions::default();
        options.fixed_inputs = self.switches.fix_input;
        let mut model = qat::Model::load_with(&self.model, &self.device.open()?, &options)?;
        let outputs = model.run_to_npz(&self.data.open(&self.model)?, self.batch_size, &self.out)?;
        let shapes: Vec<String> = outputs.iter().map(|(name, tensor)| format!("{name} {:?}", tensor.shape())).collect();
        output::result(format_args!("Wrote {}: {}", self.out.display(), shapes.join(", ")))
    }
}

/// Write an HTML report: the curves of a run, each layer's error, and the layers that cost most
#[derive(Args)]
#[command(after_help = "Example:\n  qat report artifacts/ --data test.npz --out report.html")]
pub struct Report {
    /// The folder that qat-gen wrote, or that `qat finetune --artifacts` kept
    #[arg(value_name = "DIR")]
    artifacts: PathBuf,
    /// The file to write [default: DIR/report.html]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    data: DataFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

impl Report {
    pub fn run(self) -> Outcome {
        let out = self.out.unwrap_or_else(|| self.artifacts.join("report.html"));
        qat::report(&self.artifacts, &self.data.open(&self.artifacts)?, &out, &self.device.open()?)?;
        output::result(format_args!("Wrote {}", out.display()))
    }
}

/// Time a whole training step. Nothing is saved
#[derive(Args)]
#[command(after_help = "Example:\n  qat bench artifacts/ --data batch.npz --json")]
pub struct Bench {
    /// The folder that qat-gen wrote
    #[arg(value_name = "DIR")]
    artifacts: PathBuf,
    /// Print JSON, with step_ms (the median) and first_loss
    #[arg(long)]
    json: bool,
    /// Also list the time of each kernel and layer beside the machine's peaks, and the peak memory. For the CPU
    #[arg(long)]
    profile: bool,
    #[command(flatten)]
    data: DataFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

impl Bench {
    pub fn run(self) -> Outcome {
        let device = self.device.open()?;
        let batch = self.data.open(&self.artifacts)?;
        // First, so that its peak memory is that of one run.
        let profile = self.profile.then(|| qat::profile(&self.artifacts, &batch, &device)).transpose()?;
        let timing = qat::benchmark(&self.artifacts, &batch, &device)?;
        if self.json {
            let mut json = serde_json::to_value(&timing)?;
            if let Some(profile) = &profile {
                json["profile"] = serde_json::to_value(profile)?;
            }
            return output::result(json);
        }
        profile.as_ref().map(|profile| output::result(profile_table::show(profile))).transpose()?;
        let qat::Benchmark { step_ms, first_loss, steps, batch_size, .. } = timing;
        output::result(format_args!(
            "{step_ms:.3} ms a step at batch size {batch_size}, the median of {steps} on {device}; first loss {first_loss:.4}"
        ))
    }
}
