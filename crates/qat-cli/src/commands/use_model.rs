//! The commands that compute without training: `eval`, `run`, `report` and `bench`.

use std::path::PathBuf;

use clap::Args;
use qat::{EvalOptions, LossOptions, ModelOptions};
use qat_base::options::at_least_one;

use crate::flags::{DataFlags, DeviceFlags, Given, LOSS_FLAG, imply_distillation, metric};
use crate::frontend::Shared;
use crate::output::{self, Answer, Fallible, Outcome};
use crate::{profile_table, progress, report};

/// Print the loss and other metrics of an artifact folder or a model
#[derive(Args)]
#[command(after_help = "Examples:
  qat eval artifacts/ --data t10k-images-idx3-ubyte.gz
  qat eval trained.onnx --data test.npz --metric f1 --json
  qat eval trained.onnx --data unlabelled.npz --float-model float.onnx
  qat eval trained.onnx --data test.npz --engine onnxruntime")]
pub struct Eval {
    /// Artifacts, scored with their trained.safetensors if they have one; an ONNX model; or a folder
    /// with a genai_config.json
    #[arg(value_name = "DIR|MODEL")]
    path: PathBuf,
    #[command(flatten)]
    options: Given<EvalOptions>,
    /// Print JSON, with loss, accuracy (0 to 1), samples, metric and value, and with --engine
    /// latency_ms
    #[arg(long)]
    json: bool,
    #[command(flatten, next_help_heading = "For a model")]
    loss: Given<LossOptions>,
    #[command(flatten)]
    data: DataFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

impl Eval {
    /// `is_shared` says whether the ranks divide the data among them.
    pub fn run(self, frontend: &Shared, is_shared: bool) -> Outcome {
        let as_json = self.json;
        self.answer(frontend, is_shared)?.print(as_json)
    }

    pub fn answer(self, frontend: &Shared, is_shared: bool) -> Fallible<Answer> {
        let mut loss = self.loss.options();
        imply_distillation(&mut loss, self.loss.has(LOSS_FLAG));
        let mut options = self.options.options();
        options.metric = metric(options.metric, frontend);
        options.shared = is_shared;
        options.choose_loss = !self.loss.has(LOSS_FLAG);
        options.loss = Some(loss);
        let data = self
            .data
            .open_for_pair(&self.path, options.float_model.as_deref(), frontend)?;
        let device = if is_shared {
            self.device.open_for_ranks(frontend)?
        } else {
            self.device.open(frontend)?
        };
        let observe = progress::Display::new(frontend).into_observer();
        let scores = qat::evaluate_with(&self.path, &data, &device, &options, observe)?;
        let lines = [report::scores(&scores, "loss")]
            .into_iter()
            .chain(report::outputs(&scores));
        Answer::new(&scores, lines)
    }
}

/// Run a model, and write every output to an .npz file
#[derive(Args)]
#[command(
    after_help = "Example:\n  qat run trained.onnx --data inputs.npz --out outputs.npz --batch-size 64"
)]
pub struct Run {
    /// The ONNX model, or a folder with a genai_config.json
    model: PathBuf,
    /// The .npz file to write
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Samples per step [default: the arrays go in whole]
    #[arg(long, value_name = "N", value_parser = at_least_one::<usize>())]
    batch_size: Option<usize>,
    #[command(flatten)]
    options: Given<ModelOptions>,
    #[command(flatten)]
    data: DataFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

impl Run {
    pub fn run(self, frontend: &Shared) -> Outcome {
        let mut model = qat::Model::load_with(
            &self.model,
            &self.device.open(frontend)?,
            &self.options.options(),
        )?;
        let outputs = model.run_to_npz(
            &self.data.open(&self.model, frontend)?,
            self.batch_size,
            &self.out,
        )?;
        let shapes: Vec<String> = outputs
            .iter()
            .map(|(name, tensor)| format!("{name} {:?}", tensor.shape()))
            .collect();
        output::result(format_args!(
            "Wrote {}: {}",
            self.out.display(),
            shapes.join(", ")
        ))
    }
}

/// Write an HTML report: the scores, the error at other sizes, and the layers that cost most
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
    pub fn run(self, frontend: &Shared) -> Outcome {
        let out = self
            .out
            .unwrap_or_else(|| self.artifacts.join("report.html"));
        let data = self.data.open(&self.artifacts, frontend)?;
        let device = self.device.open(frontend)?;
        qat::report_with(
            &self.artifacts,
            &data,
            &out,
            &device,
            progress::Display::new(frontend).into_observer(),
        )?;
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
    /// Also list the time of each kernel and layer beside the machine's peaks, and the peak memory.
    /// For the CPU
    #[arg(long)]
    profile: bool,
    #[command(flatten)]
    data: DataFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

impl Bench {
    pub fn run(self, frontend: &Shared) -> Outcome {
        let device = self.device.open_for_ranks(frontend)?;
        let batch = self.data.open(&self.artifacts, frontend)?;
        // First, so that its peak memory is that of one run.
        let profile = self
            .profile
            .then(|| qat::profile(&self.artifacts, &batch, &device))
            .transpose()?;
        let timing = qat::benchmark(&self.artifacts, &batch, &device)?;
        if let Some(notice) = &timing.notice {
            frontend.notice(notice);
        }
        if self.json {
            let mut json = serde_json::to_value(&timing)?;
            if let Some(profile) = &profile {
                json["profile"] = serde_json::to_value(profile)?;
            }
            return output::result(json);
        }
        if let Some(profile) = &profile {
            output::result(profile_table::show(profile))?;
        }
        let qat::Benchmark {
            step_ms,
            first_loss,
            steps,
            batch_size,
            ..
        } = timing;
        output::result(format_args!(
            "{step_ms:.3} ms a step at batch size {batch_size}, the median of {steps} on {device}; \
             first loss {first_loss:.4}"
        ))
    }
}
