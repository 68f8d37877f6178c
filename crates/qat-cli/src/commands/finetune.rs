//! `qat finetune`.

use std::path::PathBuf;

use clap::Args;
use qat::{ExportOptions, FinetuneOptions, GenerateOptions};

use crate::flags::{
    DataFlags, DeviceFlags, Given, LOSS_FLAG, QuantizeFlags, TrainFlags, imply_distillation,
};
use crate::frontend::Shared;
use crate::output::{Answer, Fallible, Outcome};
use crate::{progress, report, signals};

/// Do the whole job: quantize a float model if need be, train it, and write the best result
#[derive(Args)]
#[command(allow_negative_numbers = true, after_help = DEFAULTS)]
pub struct Finetune {
    /// A float or a QDQ ONNX model, or a folder with a genai_config.json
    model: PathBuf,
    /// The model to write: a folder if MODEL is one
    #[arg(long, value_name = "MODEL")]
    out: PathBuf,
    /// Also write an HTML report
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Keep the artifacts in this folder [default: MODEL.qat-run beside --out, until the run has
    /// ended]
    #[arg(long, value_name = "DIR")]
    artifacts: Option<PathBuf>,
    #[command(flatten)]
    export: Given<ExportOptions>,
    /// Do not check the result in onnxruntime, even if its library is found
    #[arg(long)]
    no_engine_check: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    quantize: QuantizeFlags,
    #[command(flatten)]
    generate: Given<GenerateOptions>,
    #[command(flatten)]
    train: TrainFlags,
    #[command(flatten)]
    data: DataFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

const DEFAULTS: &str =
    "It makes 1000 updates (on recordings, 40 with batches of 4), holds back some data unless there is --eval-data, and chooses the loss, the \
learning rate and the other numbers that are not given. Every switch that takes =BOOL is on, and =false turns it off.
Without labels, the model learns from the float model alone.

Examples:
  qat finetune float.onnx --data train.npz --weights int4 --out trained.onnx --report report.html
  qat finetune model.onnx --float-model float.onnx --data unlabelled.npz --steps 2000 --out trained.onnx";

impl Finetune {
    /// Returns how many samples a run of a set number of steps can use, with those that it holds back.
    pub fn samples_needed(&self) -> Option<usize> {
        let train = self.train.plain(FinetuneOptions::default().train);
        let trained = usize::try_from(train.steps?)
            .ok()?
            .checked_mul(train.batch_size)?;
        let used = trained.max(self.quantize.options().ok()?.calibration_samples);
        used.checked_add(used / 8)
    }

    pub fn run(self, frontend: &Shared) -> Outcome {
        let as_json = self.json;
        self.answer(frontend)?.print(as_json)
    }

    pub fn answer(self, frontend: &Shared) -> Fallible<Answer> {
        if self.quantize.needs_float_model()
            && qat::inspect(&self.model).is_ok_and(|model| !model.quantizers.is_empty())
        {
            frontend.notice(
                "the model is quantized already and keeps its quantizers, \
                 so the quantization flags do nothing",
            );
        }
        let mut options = FinetuneOptions::default();
        options.quantize = self.quantize.options()?;
        options.generate = self.generate.over(options.generate);
        options.choose_loss = !self.generate.has(LOSS_FLAG);
        imply_distillation(&mut options.generate.loss, self.generate.has(LOSS_FLAG));
        options.export = self.export.over(options.export);
        options.artifacts = self.artifacts;
        options.report = self.report;
        options.no_engine_check = self.no_engine_check;
        let data = self.data.open_for_pair(
            &self.model,
            options.generate.float_model.as_deref(),
            frontend,
        )?;
        let device = self.device.open_for_ranks(frontend)?;
        let display = progress::Display::new(frontend);
        options.train = self.train.over(
            FinetuneOptions::for_data(&data).train,
            &data,
            display.interval(),
            frontend,
        )?;

        let observe = signals::stopping(frontend, &mut options.train, display.into_observer());
        let outcome = qat::finetune(&self.model, &data, &self.out, &device, &options, observe)?;
        let written = [&self.out].into_iter().chain(&options.report);
        let written = written.map(|path| format!("Wrote {}", path.display()));
        let scores = report::scorecard(outcome.scorecard());
        Answer::new(&outcome, [scores].into_iter().chain(written))
    }
}
