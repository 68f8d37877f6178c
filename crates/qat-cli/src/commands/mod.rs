//! Each command's flags, and the call that they stand for.

mod files;
mod finetune;
mod generate;
mod machine;
mod quantize;
mod train;
mod use_model;

use clap::Parser;

use crate::frontend::terminal;
use crate::output::{self, Outcome};
pub use generate::Generate;

/// Wins back the accuracy that quantization took from an ONNX model. Start with `qat finetune`.
#[derive(Parser)]
#[command(name = "qat", version, after_help = EXAMPLE)]
pub enum Qat {
    Finetune(Box<finetune::Finetune>),
    Quantize(quantize::Quantize),
    Train(train::Train),
    Eval(use_model::Eval),
    Export(files::Export),
    Import(files::Import),
    Run(use_model::Run),
    Inspect(files::Inspect),
    Report(use_model::Report),
    Bench(use_model::Bench),
    Devices(machine::Devices),
    Selftest(machine::Selftest),
}

const EXAMPLE: &str = "Example, in one command:
  qat finetune float.onnx --data train.npz --out trained.onnx

Or step by step:
  qat quantize float.onnx --data train.npz --out model.onnx
  qat-gen model.onnx --out artifacts/
  qat train artifacts/ --data train.npz --epochs 5
  qat eval artifacts/ --data test.npz
  qat export artifacts/ --out trained.onnx";

impl Qat {
    pub fn run(self) -> Outcome {
        let frontend = &terminal();
        match self {
            Self::Finetune(command) => on_all_ranks(|| command.run(frontend)),
            Self::Quantize(command) => command.run(frontend),
            Self::Report(command) => command.run(frontend),
            Self::Train(command) => on_all_ranks(|| command.run(frontend)),
            // Processes that cannot reach each other may each score everything, which does no harm.
            Self::Eval(command) if qat::Ranks::join().is_err() => command.run(frontend, false),
            Self::Eval(command) => on_all_ranks(|| command.run(frontend, true)),
            Self::Export(command) => command.run(),
            Self::Import(command) => command.run(),
            Self::Run(command) => command.run(frontend),
            Self::Inspect(command) => command.run(frontend),
            Self::Bench(command) => on_all_ranks(|| command.run(frontend)),
            Self::Devices(command) => command.run(),
            Self::Selftest(command) => command.run(frontend),
        }
    }
}

/// Runs a command whose work the ranks share. Rank 0 speaks for all, also of the others' errors.
fn on_all_ranks(command: impl FnOnce() -> Outcome) -> Outcome {
    let ranks = qat::Ranks::join()?;
    match (ranks.index(), ranks.count()) {
        (0, 1) => {}
        (0, count) => output::message(format_args!("ranks: {count}")),
        _ => output::mute(),
    }
    Ok(ranks.together(command)?)
}
