use clap::{Args, ValueEnum};
use qat::{Granularity, LayerTypes, QuantType, QuantizeOptions, Target};

use super::{at_least_one, one_of};

pub const TARGETS: [Target; 3] = [Target::Ort, Target::TensorRt, Target::Qnn];
const TYPES: [QuantType; 8] = {
    use QuantType::*;
    [Int8, UInt8, Int4, UInt4, Int16, UInt16, Float8E4M3FN, Float]
};

#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "Quantization")]
pub struct QuantizeFlags {
    /// The engine whose rules the model must follow [default: ort]
    #[arg(long, value_parser = one_of(&TARGETS))]
    target: Option<Target>,
    /// The type of the weights [default: int8, or int4 with --block-size]
    #[arg(long, value_name = "TYPE", value_parser = one_of(&TYPES))]
    weights: Option<QuantType>,
    /// The type of the activations [default: uint8; int8 for tensorrt; none with --block-size]
    #[arg(long, value_name = "TYPE", value_parser = one_of(&TYPES))]
    activations: Option<QuantType>,
    /// One scale for each weight, instead of one for each of its channels
    #[arg(long)]
    per_tensor: bool,
    /// One scale for every N weights of a channel, in matrix products
    #[arg(long, value_name = "N", conflicts_with = "per_tensor", value_parser = at_least_one::<usize>())]
    block_size: Option<usize>,
    /// Other types for the layers whose name, operator, output or weight matches. May be repeated
    #[arg(long, value_name = "GLOB=WEIGHTS[,ACTIVATIONS]", value_parser = layer)]
    layer: Vec<(String, QuantType, Option<QuantType>)>,
    /// Leave the nodes that match in float. May be repeated
    #[arg(long, value_name = "GLOB")]
    exclude: Vec<String>,
    /// How ranges follow from the data [default: minmax, or mse below 8 bits]
    #[arg(long, value_name = "METHOD")]
    calibration: Option<Method>,
    /// The percentage of values that each end of a range covers. It implies --calibration percentile [default: 99.999]
    #[arg(long, value_name = "X")]
    percentile: Option<f64>,
    /// The most samples to calibrate on [default: 1024]
    #[arg(long, value_name = "N", value_parser = at_least_one::<usize>())]
    calibration_samples: Option<usize>,
    /// Keep int8 weights within ±64, for x86 CPUs without VNNI [default: for ort, beside 8-bit activations]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true", hide_possible_values = true)]
    reduce_range: Option<bool>,
    /// 4 lets onnxruntime round the float inputs of quantized matrix products to int8, and 1 does not [default: 4, unless the outputs show it]
    #[arg(long, value_name = "LEVEL", value_parser = one_of(&[1_u8, 4]))]
    accuracy_level: Option<u8>,
    /// Do not fold BatchNormalization into the layer before it
    #[arg(long)]
    keep_batch_norm: bool,
    /// Keep every type as it was asked for, and only warn of a quantizer that harms the outputs
    #[arg(long)]
    strict: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Method {
    #[value(alias = "min-max")]
    Minmax,
    Mse,
    Percentile,
    Entropy,
}

fn layer(text: &str) -> Result<(String, QuantType, Option<QuantType>), String> {
    let (glob, types) =
        text.rsplit_once('=').ok_or("expected GLOB=WEIGHTS or GLOB=WEIGHTS,ACTIVATIONS, such as 'head*=int8,uint8'")?;
    let parse = |name: &str| {
        let known = TYPES.into_iter().find(|known| known.to_string() == name);
        known.ok_or_else(|| format!("'{name}' is not one of {}", TYPES.map(|known| known.to_string()).join(", ")))
    };
    let (weights, activations) = types.split_once(',').map_or((types, None), |(first, second)| (first, Some(second)));
    Ok((glob.into(), parse(weights)?, activations.map(parse).transpose()?))
}

impl QuantizeFlags {
    /// Whether a flag is given that only applies to a float model. The others describe the engine.
    pub fn needs_float_model(&self) -> bool {
        let Self { target, reduce_range, accuracy_level, .. } = *self;
        *self != Self { target, reduce_range, accuracy_level, ..Self::default() }
    }

    pub fn options(self) -> Result<QuantizeOptions, &'static str> {
        let mut options = QuantizeOptions::default();
        (options.target, options.weights, options.activations) =
            (self.target.unwrap_or_default(), self.weights, self.activations);
        options.granularity = match self.block_size {
            Some(size) => Granularity::PerBlock(size),
            None if self.per_tensor => Granularity::PerTensor,
            None => Granularity::PerChannel,
        };
        options.layers = self
            .layer
            .iter()
            .map(|(glob, weights, activations)| LayerTypes::new(glob, *weights, *activations))
            .collect();
        options.exclude = self.exclude;
        options.calibration = match (self.calibration, self.percentile) {
            (None, None) => None,
            (None | Some(Method::Percentile), percent) => Some(qat::Calibration::Percentile(percent.unwrap_or(99.999))),
            (_, Some(_)) => return Err("--percentile goes only with --calibration percentile"),
            (Some(Method::Minmax), None) => Some(qat::Calibration::MinMax),
            (Some(Method::Mse), None) => Some(qat::Calibration::Mse),
            (Some(Method::Entropy), None) => Some(qat::Calibration::Entropy),
        };
        options.calibration_samples = self.calibration_samples.unwrap_or(options.calibration_samples);
        options.reduce_range = self.reduce_range == Some(true);
        options.full_range = self.reduce_range == Some(false);
        options.accuracy_level = self.accuracy_level;
        options.keep_batch_norm = self.keep_batch_norm;
        options.strict = self.strict;
        Ok(options)
    }
}
