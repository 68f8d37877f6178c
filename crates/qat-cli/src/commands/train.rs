//! `qat train`.

use std::path::PathBuf;

use clap::Args;
use qat::{TrainOptions, Trainer};
use qat_base::numbers::{counted, loss_name};

use crate::flags::{DataFlags, DeviceFlags, TrainFlags};
use crate::frontend::Shared;
use crate::output::{self, Outcome};
use crate::{progress, report, signals};

/// Train an artifact folder, and save trained.safetensors in it
#[derive(Args)]
#[command(allow_negative_numbers = true, after_help = EXAMPLES)]
pub struct Train {
    /// The folder that qat-gen wrote
    #[arg(value_name = "DIR")]
    artifacts: PathBuf,
    #[command(flatten)]
    flags: TrainFlags,
    /// How much each class counts: inversely to its frequency, or a number for each [default: as
    /// given to qat-gen]
    #[arg(long, value_name = "balanced|LIST")]
    class_weights: Option<qat::ClassWeights>,
    #[command(flatten)]
    data: DataFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

const EXAMPLES: &str = "Examples:
  qat train artifacts/ --data train.npz --eval-data test.npz
  qat train artifacts/ --data train-images-idx3-ubyte.gz --epochs 5 --batch-size 64 --lr 1e-3
  qat train artifacts/ --data photos/ --pixel-range 0..1 --resize 256 --random-crop --flip --resume
  qat train artifacts/ --data reviews.csv --tokenizer tokenizer.json";

impl Train {
    pub fn run(self, frontend: &Shared) -> Outcome {
        let device = self.device.open_for_ranks(frontend)?;
        let trainer = Trainer::new(&self.artifacts, &device)?;
        let data = self.data.open(&self.artifacts, frontend)?;
        let display = progress::Display::new(frontend);
        let mut options =
            self.flags
                .over(TrainOptions::default(), &data, display.interval(), frontend)?;
        options.class_weights = self.class_weights;
        let observe = signals::stopping(frontend, &mut options, display.into_observer());
        let outcome = trainer.fit_with(&data, &options, observe)?;
        let steps = counted(outcome.steps as usize, "step");
        let loss_name = loss_name(outcome.includes_distillation);
        output::result(format_args!(
            "Trained for {steps}, with a mean {loss_name} of {:.4} in the last epoch",
            outcome.loss
        ))?;
        if let Some(evaluation) = &outcome.evaluation {
            output::result(format_args!(
                "Eval data: {}",
                report::scores(evaluation, loss_name)
            ))?;
        }
        output::result(format_args!("Wrote {}", outcome.checkpoint.display()))
    }
}
