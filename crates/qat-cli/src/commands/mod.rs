//! Each command's flags, and the call that they stand for.

mod files;
mod finetune;
mod generate;
mod machine;
mod quantize;
mod train;
mod use_model;

use clap::Parser;

use crate::Outcome;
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
        match self {
            Self::Finetune(command) => command.run(),
            Self::Quantize(command) => command.run(),
            Self::Report(command) => command.run(),
            Self::Train(command) => command.run(),
            Self::Eval(command) => command.run(),
            Self::Export(command) => command.run(),
            Self::Import(command) => command.run(),
            Self::Run(command) => command.run(),
            Self::Inspect(command) => command.run(),
            Self::Bench(command) => command.run(),
            Self::Devices(command) => command.run(),
            Self::Selftest(command) => command.run(),
        }
    }
}
