//! Each command's flags, and the call that they stand for.

mod files;
mod generate;
mod machine;
mod train;
mod use_model;

use clap::Parser;

use crate::Outcome;
pub use generate::Generate;

/// Wins back the accuracy that quantization took from an ONNX model. Start with `qat-gen`.
#[derive(Parser)]
#[command(name = "qat", version, after_help = EXAMPLE)]
pub enum Qat {
    Train(train::Train),
    Eval(use_model::Eval),
    Export(files::Export),
    Run(use_model::Run),
    Inspect(files::Inspect),
    Bench(use_model::Bench),
    Devices(machine::Devices),
    Selftest(machine::Selftest),
}

const EXAMPLE: &str = "Example:
  qat-gen model.onnx --out artifacts/
  qat train artifacts/ --data train.npz --epochs 5
  qat eval artifacts/ --data test.npz
  qat export artifacts/ --out trained.onnx";

impl Qat {
    pub fn run(self) -> Outcome {
        match self {
            Self::Train(command) => command.run(),
            Self::Eval(command) => command.run(),
            Self::Export(command) => command.run(),
            Self::Run(command) => command.run(),
            Self::Inspect(command) => command.run(),
            Self::Bench(command) => command.run(),
            Self::Devices(command) => command.run(),
            Self::Selftest(command) => command.run(),
        }
    }
}
