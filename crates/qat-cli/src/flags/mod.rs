//! Flags that several commands share.

mod data;
mod generate;
#[allow(dead_code)]
mod given;
mod loss;
mod quantize;
mod train;

use std::fmt::Display;
use std::sync::atomic::{AtomicBool, Ordering};

use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use clap::{Args, ValueEnum};

use crate::output;
pub use data::DataFlags;
pub use generate::GenerateFlags;
#[allow(unused_imports)]
pub use given::Given;
pub use loss::{LossFlags, METRICS, SwitchFlags, class_weights};
pub use quantize::{QuantizeFlags, TARGETS};
pub use train::TrainFlags;

/// Whether the command shares its work among ranks. Any other opens its device without starting MPI.
pub static HAS_RANKS: AtomicBool = AtomicBool::new(false);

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
    /// CPU threads [default: one per core, divided among the ranks that share them]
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
        options.kind = self.device;
        options.threads = self.threads;
        options.alone = !HAS_RANKS.load(Ordering::Relaxed);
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
