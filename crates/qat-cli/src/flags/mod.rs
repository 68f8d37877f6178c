//! Flags that several commands share.

mod data;
mod generate;
mod quantize;
mod train;

use std::fmt::Display;

use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use clap::{Args, ValueEnum};

use crate::output;
pub use data::DataFlags;
pub use generate::GenerateFlags;
pub use quantize::{QuantizeFlags, TARGETS};
pub use train::TrainFlags;

/// Each value is spelled as it displays.
pub fn one_of<T: Copy + Display + Send + Sync>(values: &'static [T]) -> impl TypedValueParser<Value = T> {
    let find =
        move |name: String| values.iter().copied().find(|value| value.to_string() == name).ok_or("no such value");
    PossibleValuesParser::new(values.iter().map(T::to_string)).try_map(find)
}

pub fn at_least_one<T: TryFrom<u64>>() -> RangedU64ValueParser<T> {
    RangedU64ValueParser::new().range(1..)
}

pub fn non_negative(text: &str) -> Result<f32, String> {
    text.parse()
        .ok()
        .filter(|value: &f32| *value >= 0.0 && value.is_finite())
        .ok_or("expected a number of 0 or more".into())
}

#[derive(Args)]
#[command(next_help_heading = "Device")]
pub struct DeviceFlags {
    /// auto, cpu, cuda[:N] or wgpu; `qat devices` lists them
    #[arg(long, env = "QAT_DEVICE", default_value = "auto")]
    device: qat::DeviceKind,
    /// CPU threads [default: one per core]
    #[arg(long, value_name = "N", value_parser = at_least_one::<usize>())]
    threads: Option<usize>,
    /// The precision of the gradients' matrix products [default: tf32 on CUDA, and otherwise f32]
    #[arg(long)]
    precision: Option<Precision>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Precision {
    F32,
    Tf32,
    Bf16,
}

impl DeviceFlags {
    pub fn open(&self) -> qat::Result<qat::Device> {
        let mut options = qat::DeviceOptions::default();
        (options.kind, options.threads) = (self.device, self.threads);
        options.precision = self.precision.map(|precision| match precision {
            Precision::F32 => qat::Precision::F32,
            Precision::Tf32 => qat::Precision::Tf32,
            Precision::Bf16 => qat::Precision::Bf16,
        });
        let device = qat::Device::new(&options)?;
        device.notices().iter().for_each(output::notice);
        output::message(format_args!("device: {device}"));
        Ok(device)
    }
}

#[derive(Args)]
pub struct LossFlags {
    /// The loss: cross-entropy reads the array `labels`, distill only the float model, and the others `target`
    /// [default: cross-entropy]
    #[arg(long)]
    loss: Option<Loss>,
    /// The value that the loss reads, or the model's own loss [default: the first output]. If repeated, each value
    /// has its own array, named TENSOR_labels or TENSOR_target
    #[arg(long, value_name = "TENSOR")]
    loss_on: Vec<String>,
    /// The axis of the output that holds the classes [default: worked out from the graph]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    class_axis: Option<i64>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Loss {
    CrossEntropy,
    Mse,
    L1,
    BceWithLogits,
    Distill,
}

impl LossFlags {
    pub fn names_kind(&self) -> bool {
        self.loss.is_some()
    }

    /// `None` if no flag was given.
    pub fn options(&self) -> Option<qat::LossOptions> {
        let mut options = qat::LossOptions::default();
        options.class_axis = self.class_axis;
        options.on.clone_from(&self.loss_on);
        options.kind = match self.loss {
            None | Some(Loss::CrossEntropy) => qat::Loss::CrossEntropy,
            Some(Loss::Mse) => qat::Loss::Mse,
            Some(Loss::L1) => qat::Loss::L1,
            Some(Loss::BceWithLogits) => qat::Loss::BceWithLogits,
            Some(Loss::Distill) => qat::Loss::Distill,
        };
        (self.loss.is_some() || self.class_axis.is_some() || !self.loss_on.is_empty()).then_some(options)
    }
}
