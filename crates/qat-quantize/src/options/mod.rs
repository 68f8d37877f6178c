//! The options of quantizing. Each is defined here once, and the front ends derive theirs from it.

mod types;

use std::fmt::Display;

use clap::Args;
use qat_base::ErrorKind;
use qat_base::options::{Switch, at_least_one, one_of};
use qat_calibration::range::Calibration;
use qat_passes::normalize::Scope;
use qat_targets::Target;
use serde::{Serialize, Serializer};

pub use types::{Granularity, LayerTypes, QuantType, SizeLimit};
use types::{calibration_parser, serialize_calibration};

/// The accuracy level at which MatMulNBits keeps its input float.
pub const FLOAT_LEVEL: u8 = 1;
/// The accuracy level at which it rounds its input to int8.
pub const INT8_LEVEL: u8 = 4;

/// The settings of quantization. Each is also a flag of `qat quantize`.
#[derive(Args, Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct QuantizeOptions {
    /// The engine whose rules the model must follow; ort by default.
    #[arg(long, required = false, value_parser = one_of(&Target::ALL))]
    #[serde(serialize_with = "as_text")]
    pub target: Target,

    /// The type of the weights; int8 by default, or int4 with `block_size`.
    ///
    /// With float8 activations, the default is float8 too. A folder for
    /// onnxruntime-genai gets blocks of 32 and float activations, unless other options say otherwise.
    #[arg(long, value_name = "TYPE", value_parser = one_of(&QuantType::ALL))]
    pub weights: Option<QuantType>,

    /// The type of the activations; uint8 by default, int8 for tensorrt, or none with `block_size`.
    ///
    /// `None` is what suits the target and the weights.
    #[arg(long, value_name = "TYPE", value_parser = one_of(&QuantType::ALL))]
    pub activations: Option<QuantType>,

    /// Which elements of a weight share a scale.
    #[command(flatten)]
    #[serde(flatten)]
    pub granularity: Granularity,

    /// Other types for the layers whose name, operator, output or weight matches. May be repeated.
    ///
    /// Of several that match a layer, the last wins.
    #[arg(id = "layer", long = "layer", value_name = "GLOB=WEIGHTS[,ACTIVATIONS]", value_parser = LayerTypes::parse)]
    #[serde(rename = "layer")]
    pub layers: Vec<LayerTypes>,

    /// Leave the nodes that match in float. May be repeated.
    ///
    /// Each glob matches as [`LayerTypes::glob`] does.
    #[arg(long, value_name = "GLOB")]
    pub exclude: Vec<String>,

    /// The most that the file may take: a share of the input's size, as 18%, or bytes, as 25MB.
    ///
    /// Each weight then gets 4 or 8 bits, whichever leaves the least error in all, and a language
    /// model's may get 2. A type that `weights` or `layer` names stays.
    #[arg(long, value_name = "SIZE", value_parser = SizeLimit::parse)]
    pub max_size: Option<SizeLimit>,

    /// The most points of `metric` that may be lost against the float model.
    ///
    /// The result is the smallest model that is found to do so well. Layers stay float if 8 bits
    /// are not enough.
    #[arg(long, value_name = "POINTS", allow_negative_numbers = true)]
    pub max_drop: Option<f64>,

    /// How ranges follow from the data; by default they are fitted to the model's outputs.
    ///
    /// Where fitting shows no gain, the method is min-max, or MSE below 8 bits. Weights take MSE
    /// where activations of their type would, and otherwise min-max.
    #[arg(long, value_name = "METHOD", value_parser = calibration_parser())]
    #[serde(serialize_with = "serialize_calibration")]
    pub calibration: Option<Calibration>,

    /// The percentage of values that each end of a range covers; 99.999 by default. It implies
    /// `calibration=percentile`.
    ///
    /// It is another way to give [`Calibration::Percentile`] its number, and wins over that one.
    #[arg(long, value_name = "X")]
    pub percentile: Option<f64>,

    /// The most samples to calibrate on, drawn from all of the data; 1024 by default.
    ///
    /// At that default, a language model with packed weights takes only about 9,000 tokens.
    #[arg(long, required = false, value_name = "N", value_parser = at_least_one::<usize>())]
    pub calibration_samples: usize,

    /// Keep int8 weights within ±64, for x86 CPUs without VNNI. By default that is done only for
    /// ort, beside 8-bit activations.
    ///
    /// `true` does it for any target and any activations. `false` leaves the default, which
    /// [`full_range`](Self::full_range) turns off.
    #[arg(long, switch())]
    pub reduce_range: bool,

    /// Let all int8 weights use all 8 bits, for a CPU that is known not to saturate.
    ///
    /// The front ends set this when they are given `reduce_range=false`.
    /// [`reduce_range`](Self::reduce_range) wins over it.
    #[arg(long, hide = true, default_value_if("reduce_range", "false", "true"))]
    pub full_range: bool,

    /// 4 lets onnxruntime round the float inputs of quantized matrix products to int8, and 1 does
    /// not; 4 by default, unless that visibly changes the outputs.
    #[arg(long, value_name = "LEVEL", value_parser = one_of(&[FLOAT_LEVEL, INT8_LEVEL]))]
    pub accuracy_level: Option<u8>,

    /// Do not fold BatchNormalization into the layer before it.
    #[arg(long)]
    pub keep_batch_norm: bool,

    /// Keep every type as it was asked for, and only warn of a quantizer that harms the outputs.
    ///
    /// Otherwise a quantizer that harms them far more than the others is widened or left out.
    #[arg(long)]
    pub strict: bool,

    /// The values that end the part to quantize. What follows them may be unsupported, and stays as
    /// it is.
    #[arg(skip)]
    pub loss_on: Vec<String>,

    /// Inputs such as switches, each with its value as text. The model keeps them as inputs.
    #[arg(skip)]
    #[serde(rename = "fix_input")]
    pub fixed_inputs: Vec<(String, String)>,
}

impl Default for QuantizeOptions {
    fn default() -> Self {
        Self {
            target: Target::default(),
            weights: None,
            activations: None,
            granularity: Granularity::default(),
            layers: Vec::new(),
            exclude: Vec::new(),
            max_size: None,
            max_drop: None,
            calibration: None,
            percentile: None,
            calibration_samples: 1024,
            reduce_range: false,
            full_range: false,
            accuracy_level: None,
            keep_batch_norm: false,
            strict: false,
            loss_on: Vec::new(),
            fixed_inputs: Vec::new(),
        }
    }
}

impl QuantizeOptions {
    /// Returns the method that `calibration` and `percentile` name together, or the message that
    /// they contradict each other. It is public for the front ends, which check this early.
    #[doc(hidden)]
    pub fn calibration_method(&self) -> Result<Option<Calibration>, &'static str> {
        match (self.calibration, self.percentile) {
            (method, None) => Ok(method),
            (None | Some(Calibration::Percentile(_)), Some(percent)) => {
                Ok(Some(Calibration::Percentile(percent)))
            }
            (Some(_), Some(_)) => Err("`percentile` goes only with `calibration=percentile`"),
        }
    }

    /// Returns the accuracy level, and fails if it is one that is not supported.
    pub(crate) fn checked_accuracy_level(&self) -> anyhow::Result<Option<u8>> {
        match self.accuracy_level {
            Some(level) if ![FLOAT_LEVEL, INT8_LEVEL].contains(&level) => {
                Err(ErrorKind::InvalidOption
                    .error(format!("the accuracy level is {level}, but must be 1 or 4")))
            }
            level => Ok(level),
        }
    }

    /// Whether a limit on the size or on the score decides the weights' types.
    pub(crate) fn has_budget(&self) -> bool {
        self.max_size.is_some() || self.max_drop.is_some()
    }

    /// Whether weights that could saturate on x86 CPUs without VNNI get a reduced range.
    pub(crate) fn avoids_saturation(&self) -> bool {
        self.reduce_range || (self.target == Target::Ort && !self.full_range)
    }

    /// Returns the part of the model that is quantized.
    pub(crate) fn scope(&self) -> Scope {
        Scope {
            fixed_inputs: self.fixed_inputs.clone(),
            ends: self.loss_on.clone(),
            is_whole: false,
        }
    }
}

/// Serializes a value as it displays.
fn as_text<S: Serializer>(value: &impl Display, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(value)
}

#[cfg(test)]
mod tests {
    use clap::{Command, FromArgMatches};
    use qat_base::options::settings;

    use super::*;

    fn command() -> Command {
        QuantizeOptions::augment_args(Command::new("quantize").no_binary_name(true))
    }

    fn parse(flags: &str) -> QuantizeOptions {
        let mut options = QuantizeOptions::default();
        let matches = command()
            .try_get_matches_from(flags.split_whitespace())
            .unwrap();
        options.update_from_arg_matches(&matches).unwrap();
        options
    }

    #[test]
    fn no_flags_leave_the_defaults() {
        assert_eq!(
            settings(&parse("")).unwrap(),
            settings(&QuantizeOptions::default()).unwrap()
        );
    }

    #[test]
    fn every_flag_is_a_setting_of_the_same_name() {
        let listed = settings(&parse(
            "--block-size 32 --layer a=b=int4,none --calibration min-max",
        ))
        .unwrap();
        for flag in command().get_arguments() {
            let name = format!("`{}`", flag.get_long().unwrap().replace('-', "_"));
            assert!(listed.contains_key(&name), "{name}");
        }
        assert_eq!(listed["`target`"], "ort");
        assert_eq!(listed["`block_size`"], "32");
        assert_eq!(listed["`layer`"], r#"["a=b=int4,none"]"#);
        assert_eq!(listed["`calibration`"], "minmax");
    }

    #[test]
    fn reduce_range_has_three_states() {
        for (flags, reduce_range, full_range) in [
            ("", false, false),
            ("--reduce-range", true, false),
            ("--reduce-range=false", false, true),
        ] {
            let options = parse(flags);
            assert_eq!(
                (options.reduce_range, options.full_range),
                (reduce_range, full_range),
                "{flags}"
            );
        }
    }

    #[test]
    fn a_percentile_implies_its_method_and_contradicts_the_others() {
        let method = |flags: &str| parse(flags).calibration_method();
        assert_eq!(method(""), Ok(None));
        assert_eq!(
            method("--calibration percentile"),
            Ok(Some(Calibration::Percentile(99.999)))
        );
        assert_eq!(
            method("--percentile 99"),
            Ok(Some(Calibration::Percentile(99.0)))
        );
        assert_eq!(
            method("--calibration percentile --percentile 99"),
            Ok(Some(Calibration::Percentile(99.0)))
        );
        assert!(method("--calibration mse --percentile 99").is_err());
    }
}
