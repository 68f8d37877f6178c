//! The types of the options' values, and how each is written as text.

use std::fmt;

use bytesize::ByteSize;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use clap::{ArgMatches, Args, Command, FromArgMatches};
use qat_base::options::at_least_one;
use qat_calibration::range::Calibration;
use qat_graph::DType;
use serde::{Serialize, Serializer};

/// The percentage of `calibration=percentile`, unless `percentile` gives another.
const DEFAULT_PERCENTILE: f64 = 99.999;

/// The type of quantized values. It displays as ONNX spells it, in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum QuantType {
    /// Integers from -128 to 127.
    Int8,
    /// Integers from 0 to 255.
    UInt8,
    /// Integers from -8 to 7.
    Int4,
    /// Integers from 0 to 15.
    UInt4,
    /// Integers from -2 to 1, for weights only.
    Int2,
    /// Integers from 0 to 3, for weights only.
    UInt2,
    /// Integers from -32768 to 32767.
    Int16,
    /// Integers from 0 to 65535.
    UInt16,
    /// 8-bit floats, from -448 to 448.
    Float8E4M3FN,
    /// The values are not quantized. It displays as `none`.
    Float,
}

impl QuantType {
    pub(super) const ALL: [Self; 10] = [
        Self::Int8,
        Self::UInt8,
        Self::Int4,
        Self::UInt4,
        Self::Int2,
        Self::UInt2,
        Self::Int16,
        Self::UInt16,
        Self::Float8E4M3FN,
        Self::Float,
    ];

    /// Returns the element type of the levels, or `None` for values that stay float.
    pub(crate) fn dtype(self) -> Option<DType> {
        match self {
            Self::Int8 => Some(DType::Int8),
            Self::UInt8 => Some(DType::UInt8),
            Self::Int4 => Some(DType::Int4),
            Self::UInt4 => Some(DType::UInt4),
            Self::Int2 => Some(DType::Int2),
            Self::UInt2 => Some(DType::UInt2),
            Self::Int16 => Some(DType::Int16),
            Self::UInt16 => Some(DType::UInt16),
            Self::Float8E4M3FN => Some(DType::Float8E4M3FN),
            Self::Float => None,
        }
    }

    fn parse(name: &str) -> Result<Self, String> {
        let found = Self::ALL
            .into_iter()
            .find(|known| known.to_string() == name);
        found.ok_or_else(|| {
            format!(
                "'{name}' is not one of {}",
                Self::ALL.map(|known| known.to_string()).join(", ")
            )
        })
    }
}

impl fmt::Display for QuantType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.dtype() {
            Some(dtype) => f.write_str(&dtype.to_string()),
            None => f.write_str("none"),
        }
    }
}

impl Serialize for QuantType {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// Which elements of a weight share a scale.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(into = "GranularityOptions")]
#[non_exhaustive]
pub enum Granularity {
    /// Each output channel has one scale.
    #[default]
    PerChannel,
    /// The whole weight has one scale.
    PerTensor,
    /// In matrix products, each block of so many elements of an output channel has one scale.
    /// Convolutions stay per channel.
    PerBlock(usize),
}

/// The two options that together spell a [`Granularity`].
#[derive(Args, Serialize)]
struct GranularityOptions {
    /// Give each weight one scale, instead of one for each of its channels.
    #[arg(long)]
    per_tensor: bool,
    /// Give every N weights of a channel one scale, in matrix products.
    #[arg(long, value_name = "N", conflicts_with = "per_tensor", value_parser = at_least_one::<usize>())]
    block_size: Option<usize>,
}

impl From<Granularity> for GranularityOptions {
    fn from(granularity: Granularity) -> Self {
        let block_size = if let Granularity::PerBlock(size) = granularity {
            Some(size)
        } else {
            None
        };
        Self {
            per_tensor: granularity == Granularity::PerTensor,
            block_size,
        }
    }
}

impl FromArgMatches for Granularity {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut granularity = Self::default();
        granularity.update_from_arg_matches(matches)?;
        Ok(granularity)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        let given = GranularityOptions::from_arg_matches(matches)?;
        if let Some(size) = given.block_size {
            *self = Self::PerBlock(size);
        } else if given.per_tensor {
            *self = Self::PerTensor;
        }
        Ok(())
    }
}

impl Args for Granularity {
    fn augment_args(command: Command) -> Command {
        GranularityOptions::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        GranularityOptions::augment_args_for_update(command)
    }
}

/// Other types for some layers than those of the rest of the model.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LayerTypes {
    /// Selects the layers. It matches a node's name, its operator, its output or its weight.
    pub glob: String,
    /// The type of their weights.
    pub weights: QuantType,
    /// The type of their inputs. `None` keeps that of the other layers.
    pub activations: Option<QuantType>,
}

impl LayerTypes {
    /// Gives these types to the layers that `glob` matches.
    pub fn new(glob: &str, weights: QuantType, activations: Option<QuantType>) -> Self {
        Self {
            glob: glob.into(),
            weights,
            activations,
        }
    }

    /// Parses `GLOB=WEIGHTS` or `GLOB=WEIGHTS,ACTIVATIONS`.
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let (glob, types) = text.rsplit_once('=').ok_or(
            "expected GLOB=WEIGHTS or GLOB=WEIGHTS,ACTIVATIONS, such as 'head*=int8,uint8'",
        )?;
        Ok(match types.split_once(',') {
            Some((weights, activations)) => Self::new(
                glob,
                QuantType::parse(weights)?,
                Some(QuantType::parse(activations)?),
            ),
            None => Self::new(glob, QuantType::parse(types)?, None),
        })
    }
}

impl Serialize for LayerTypes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self {
            glob,
            weights,
            activations,
        } = self;
        match activations {
            Some(activations) => {
                serializer.collect_str(&format_args!("{glob}={weights},{activations}"))
            }
            None => serializer.collect_str(&format_args!("{glob}={weights}")),
        }
    }
}

/// A limit on the size of a model's files.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub enum SizeLimit {
    /// A share of the float model's size, such as 0.18.
    Share(f64),
    /// A number of bytes.
    Bytes(u64),
}

impl SizeLimit {
    /// Parses a percentage, or bytes with any unit.
    pub(super) fn parse(text: &str) -> Result<Self, &'static str> {
        let limit = match text.strip_suffix('%') {
            Some(percent) => percent
                .trim()
                .parse()
                .ok()
                .map(|percent: f64| Self::Share(percent / 100.0)),
            None => text.parse().ok().map(|ByteSize(bytes)| Self::Bytes(bytes)),
        };
        limit
            .filter(|limit| limit.is_positive())
            .ok_or("expected a share of the input's size, as 18%, or bytes, as 25MB")
    }

    pub(crate) fn is_positive(self) -> bool {
        match self {
            Self::Share(share) => share > 0.0 && share.is_finite(),
            Self::Bytes(bytes) => bytes > 0,
        }
    }

    /// Returns the limit in bytes, for a float model of this size.
    pub fn bytes(self, input_bytes: u64) -> u64 {
        match self {
            Self::Share(share) => (share * input_bytes as f64) as u64,
            Self::Bytes(bytes) => bytes,
        }
    }
}

/// Parses the name of a calibration method.
pub(super) fn calibration_parser() -> impl TypedValueParser<Value = Calibration> {
    let names = [
        PossibleValue::new("minmax").alias("min-max"),
        "mse".into(),
        "percentile".into(),
        "entropy".into(),
    ];
    PossibleValuesParser::new(names).map(|name| match name.as_str() {
        "mse" => Calibration::Mse,
        "percentile" => Calibration::Percentile(DEFAULT_PERCENTILE),
        "entropy" => Calibration::Entropy,
        _ => Calibration::MinMax,
    })
}

/// Serializes a calibration method by its name. Any percentile but the default follows the name.
pub(super) fn serialize_calibration<S: Serializer>(
    method: &Option<Calibration>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    match *method {
        None => serializer.serialize_none(),
        Some(Calibration::Percentile(percent)) if percent != DEFAULT_PERCENTILE => {
            serializer.collect_str(&format_args!("percentile {percent}"))
        }
        Some(method) => serializer.collect_str(&method),
    }
}
