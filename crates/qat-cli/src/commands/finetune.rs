use std::path::PathBuf;

use clap::Args;
use qat::FinetuneOptions;

use crate::flags::{DataFlags, DeviceFlags, GenerateFlags, QuantizeFlags, TrainFlags};
use crate::{Outcome, output, progress, report, signals};

/// Do the whole job: quantize a float model if need be, train it, and write the best result
#[derive(Args)]
#[command(allow_negative_numbers = true, after_help = DEFAULTS)]
pub struct Finetune {
    /// A float or a QDQ ONNX model
    model: PathBuf,
    /// The model to write
    #[arg(long, value_name = "MODEL")]
    out: PathBuf,
    /// Also write an HTML report
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Keep the artifacts in this folder [default: MODEL.qat-run beside --out, until the run has ended]
    #[arg(long, value_name = "DIR")]
    artifacts: Option<PathBuf>,
    /// Store float weights that lie behind Q and DQ as integers, for a smaller file
    #[arg(long)]
    fold_weights: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    quantize: QuantizeFlags,
    #[command(flatten)]
    generate: GenerateFlags,
    #[command(flatten)]
    train: TrainFlags,
    #[command(flatten)]
    data: DataFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

const DEFAULTS: &str =
    "It makes 1000 updates, holds back some data unless there is --eval-data, and chooses the loss, the \
learning rate and the other numbers that are not given. Every switch that takes =BOOL is on, and =false turns it off.
Without labels, the model learns from the float model alone.

Examples:
  qat finetune float.onnx --data train.npz --weights int4 --out trained.onnx --report report.html
  qat finetune model.onnx --float-model float.onnx --data unlabelled.npz --steps 2000 --out trained.onnx";

impl Finetune {
    pub fn run(self) -> Outcome {
        let (mut options, mut display) = (FinetuneOptions::default(), progress::Display::new());
        if self.quantize.needs_float_model()
            && qat::inspect(&self.model).is_ok_and(|model| !model.quantizers.is_empty())
        {
            output::notice(
                "the model is quantized already and keeps its quantizers, so the quantization flags do nothing",
            );
        }
        options.quantize = self.quantize.options()?;
        options.choose_loss = !self.generate.loss.names_kind();
        self.generate.apply(&mut options.generate);
        let (data, device) = (self.data.open(&self.model)?, self.device.open()?);
        self.train.apply(&mut options.train, &data, display.interval())?;
        (options.artifacts, options.report, options.export.fold_weights) =
            (self.artifacts, self.report, self.fold_weights);

        let observe = signals::stopping(&mut options.train, move |event| display.show(event));
        let outcome = qat::finetune(&self.model, &data, &self.out, &device, &options, observe)?;
        if self.json {
            return output::result(serde_json::to_string(&outcome)?);
        }
        output::result(report::comparison(&outcome))?;
        [&self.out]
            .into_iter()
            .chain(&options.report)
            .try_for_each(|path| output::result(format_args!("Wrote {}", path.display())))
    }
}
