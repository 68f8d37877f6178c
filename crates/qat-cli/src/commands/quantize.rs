//! `qat quantize`.

use std::path::PathBuf;

use clap::Args;
use indicatif::DecimalBytes;
use qat_base::options::at_least_one;

use crate::flags::{DataFlags, DeviceFlags, Given, QuantizeFlags};
use crate::output::{self, Outcome};
use crate::{progress, report};

/// Calibrate a float model on some data, and write it as a QDQ model
#[derive(Args)]
#[command(after_help = "Examples:
  qat quantize float.onnx --data samples.npz --out model.onnx
  qat quantize float.onnx --data samples.npz --out model.onnx --weights int4 --layer 'stem*=int8'
  qat quantize float.onnx --data samples.npz --out model.onnx --target qnn --activations uint16")]
pub struct Quantize {
    /// The float ONNX model
    #[arg(value_name = "FLOAT")]
    model: PathBuf,
    /// The model to write
    #[arg(long, value_name = "MODEL")]
    out: PathBuf,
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
    pub fn run(self) -> Outcome {
        let mut options = self.flags.options()?;
        let data = self.data.open(&self.model)?;
        options.loss_on = self.loss_on;
        options.fixed_inputs = self.switches.options().fixed_inputs;
        let device = self.device.open()?;
        let observe = progress::Display::new().into_observer();
        let quantized = qat::quantize_with(&self.model, &data, &device, &options, observe)?;
        let size = DecimalBytes(quantized.save(&self.out)?);
        let calibration = match quantized.samples {
            0 => String::new(),
            count => format!(", calibrated on {}", report::counted(count, "sample")),
        };
        output::result(format_args!(
            "Wrote {} for {}, {size}: {} of {} and {} quantized{calibration}",
            self.out.display(),
            options.target,
            quantized.quantized_layers,
            report::counted(quantized.layers, "layer"),
            report::counted(quantized.activations, "activation"),
        ))
    }
}
