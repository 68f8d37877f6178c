//! `qat quantize`.

use std::path::PathBuf;

use clap::Args;
use qat_base::numbers::{bytes, counted};
use qat_base::options::at_least_one;

use crate::flags::{DataFlags, DeviceFlags, Given, QuantizeFlags, metric, open_alike};
use crate::frontend::Shared;
use crate::output::{Answer, Fallible, Outcome};
use crate::{progress, report};

/// Calibrate a float model on some data, score it, and write it as a QDQ model
#[derive(Args)]
#[command(after_help = "Examples:
  qat quantize float.onnx --data samples.npz --out model.onnx
  qat quantize float.onnx --data samples.npz --out model.onnx --weights int4 --layer 'stem*=int8'
  qat quantize float.onnx --data samples.npz --out model.onnx --eval-data test.npz --json
  qat quantize float.onnx --data samples.npz --out model.onnx --target qnn --activations uint16
  qat quantize genai-folder/ --data text.txt --out int4/ --weights int4")]
#[command(mut_arg("data", |data| data.required(false)))]
pub struct Quantize {
    /// The float ONNX model, or a folder with a genai_config.json
    #[arg(value_name = "FLOAT")]
    model: PathBuf,
    /// The model to write: a folder if FLOAT is one
    #[arg(long, value_name = "MODEL")]
    out: PathBuf,
    /// Data to score the result on, read like that of --data [default: 32 to 128 samples of that]
    #[arg(long, value_name = "PATH")]
    eval_data: Option<PathBuf>,
    #[command(flatten)]
    scoring: Given<qat::ScoreOptions>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// It changes nothing: the model sees one sample at a time, so that no range depends on a batch
    /// size
    #[arg(long, hide = true, value_name = "N", value_parser = at_least_one::<usize>())]
    batch_size: Option<usize>,
    /// Quantize only up to this value. What follows it may be unsupported, and stays as it is. May
    /// be repeated
    #[arg(long, value_name = "TENSOR")]
    loss_on: Vec<String>,
    #[command(flatten)]
    switches: Given<qat::ModelOptions>,
    #[command(flatten)]
    flags: QuantizeFlags,
    #[command(flatten)]
    data: DataFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

impl Quantize {
    /// Returns how many samples are calibrated on, with some more that are only scored.
    pub fn samples_needed(&self) -> Option<usize> {
        let calibrated = self.flags.options().ok()?.calibration_samples;
        calibrated.checked_add(calibrated / 8)
    }

    pub fn run(self, frontend: &Shared) -> Outcome {
        let as_json = self.json;
        self.answer(frontend)?.print(as_json)
    }

    pub fn answer(self, frontend: &Shared) -> Fallible<Answer> {
        let mut options = self.flags.options()?;
        options.loss_on = self.loss_on;
        options.fixed_inputs = self.switches.options().fixed_inputs;
        let mut scoring = self.scoring.options();
        scoring.metric = metric(scoring.metric, frontend);
        let data = match &self.eval_data {
            Some(path) if !self.data.names_data() => {
                scoring.eval_data = Some(self.data.open_at(path, &self.model, frontend)?);
                qat::Dataset::none()
            }
            Some(path) => {
                let data = self.data.open(&self.model, frontend)?;
                scoring.eval_data = Some(open_alike(&data, path, frontend)?);
                data
            }
            None => self.data.open(&self.model, frontend)?,
        };
        let device = self.device.open(frontend)?;
        let observe = progress::Display::new(frontend).into_observer();
        let written = qat::quantize_to_file(
            &self.model,
            &data,
            &self.out,
            &device,
            &options,
            &scoring,
            observe,
        )?;
        let size = bytes(written.bytes);
        let quantized = &written.model;
        let calibration = match quantized.samples {
            0 => String::new(),
            count => format!(", calibrated on {}", counted(count, "sample")),
        };
        let account = format!(
            "Wrote {} for {}, {size}: {} of {} and {} quantized{calibration}",
            self.out.display(),
            options.target,
            quantized.quantized_layers,
            counted(quantized.layers, "layer"),
            counted(quantized.activations, "activation"),
        );
        let scores = written.scorecard().map(report::scorecard);
        Answer::new(&written, scores.into_iter().chain([account]))
    }
}
