use std::path::PathBuf;

use clap::{Args, ValueEnum};
use qat::{Dataset, TrainOptions, Trainer};

use crate::flags::{DeviceFlags, at_least_one, non_negative};
use crate::{Outcome, output, progress, report};

/// Train an artifact folder, and save trained.safetensors in it
#[derive(Args)]
#[command(allow_negative_numbers = true, after_help = EXAMPLES)]
pub struct Train {
    /// The folder that qat-gen wrote
    #[arg(value_name = "DIR")]
    artifacts: PathBuf,
    /// An .npz file with arrays named after the inputs, or an IDX image file with its labels beside it
    #[arg(long, value_name = "FILE")]
    data: PathBuf,
    /// Data to score before training and after each epoch
    #[arg(long, value_name = "FILE")]
    eval_data: Option<PathBuf>,
    /// Passes over the data
    #[arg(long, value_name = "N", default_value_t = TrainOptions::default().epochs, value_parser = at_least_one::<u64>())]
    epochs: u64,
    /// A number of updates, instead of --epochs
    #[arg(long, value_name = "N", conflicts_with = "epochs", value_parser = at_least_one::<u64>())]
    steps: Option<u64>,
    /// Samples per update
    #[arg(long, value_name = "N", default_value_t = TrainOptions::default().batch_size, value_parser = at_least_one::<usize>())]
    batch_size: usize,
    /// The peak learning rate
    #[arg(long, value_name = "X", default_value_t = TrainOptions::default().learning_rate, value_parser = non_negative)]
    lr: f32,
    /// How the rate goes on after any warm-up
    #[arg(long, default_value = "cosine")]
    schedule: Schedule,
    /// Updates over which the rate rises from 0
    #[arg(long, value_name = "N", default_value_t = 0)]
    warmup_steps: u64,
    /// Take the samples in the file's order
    #[arg(long)]
    no_shuffle: bool,
    /// Decides the order of the samples
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Write a JSON line per step, with step, epoch, loss and lr
    #[arg(long, value_name = "FILE")]
    metrics: Option<PathBuf>,
    /// Replace an existing trained.safetensors. Training starts from checkpoint.safetensors either way
    #[arg(long)]
    overwrite: bool,
    #[command(flatten)]
    device: DeviceFlags,
}

const EXAMPLES: &str = "Examples:
  qat train artifacts/ --data train.npz --eval-data test.npz
  qat train artifacts/ --data train-images-idx3-ubyte.gz --epochs 5 --batch-size 64 --lr 1e-3";

#[derive(Clone, Copy, ValueEnum)]
enum Schedule {
    Constant,
    Linear,
    Cosine,
}

impl Train {
    pub fn run(self) -> Outcome {
        let device = self.device.open()?;
        let (trainer, data) = (Trainer::new(&self.artifacts, &device)?, Dataset::open(&self.data)?);
        let mut options = TrainOptions::default();
        options.epochs = self.epochs;
        options.steps = self.steps;
        options.batch_size = self.batch_size;
        options.learning_rate = self.lr;
        options.schedule = match self.schedule {
            Schedule::Constant => qat::Schedule::Constant,
            Schedule::Linear => qat::Schedule::Linear,
            Schedule::Cosine => qat::Schedule::Cosine,
        };
        options.warmup_steps = self.warmup_steps;
        options.shuffle = !self.no_shuffle;
        options.seed = self.seed;
        options.eval_data = self.eval_data.map(Dataset::open).transpose()?;
        options.metrics_file = self.metrics;
        options.overwrite = self.overwrite;

        let mut display = progress::Display::new();
        // A metrics file is followed while it grows.
        options.report_interval = match options.metrics_file {
            Some(_) => display.interval().min(options.report_interval),
            None => display.interval(),
        };
        let outcome = trainer.fit_with(&data, &options, move |event| display.show(event))?;
        if self.warmup_steps >= outcome.steps {
            output::notice("the run ended within its warm-up, below the rate of --lr; lower --warmup-steps");
        }
        let steps = report::counted(outcome.steps as usize, "step");
        output::result(format_args!("Trained for {steps}, with a mean loss of {:.4} in the last epoch", outcome.loss))?;
        if let Some(evaluation) = &outcome.evaluation {
            output::result(format_args!("Eval data: {}", report::scores(evaluation)))?;
        }
        output::result(format_args!("Wrote {}", outcome.checkpoint.display()))
    }
}
