//! The ways in which a user's data can fail a run. A CPU finds them at once and a GPU later; both say the same.

use std::fmt;

use anyhow::{Error, anyhow};
use qat_graph::operators::gather::checked_index;
use qat_graph::operators::loss::IGNORED_LABEL;

#[derive(Clone, Debug, PartialEq)]
pub enum Check {
    Index {
        size: usize,
    },
    Label {
        classes: usize,
    },
    SequenceLength {
        steps: usize,
    },
    /// Of two integers.
    Undefined,
    /// The value is the loss's bits.
    Loss,
    /// The values are the position of a parameter among these, and the gradient's bits.
    Gradient(Vec<String>),
}

const NOT_FINITE_REMEDY: &str = "check the data for NaN or infinity, or lower the learning rate";

impl Check {
    pub fn error(&self, [value, other]: [i64; 2]) -> Error {
        match self {
            Self::Index { size } => (checked_index(value, *size).err().unwrap_or_else(|| anyhow!("a bad index")))
                .context("the data does not fit the model; check its token ids and sequence length"),
            Self::Label { classes } => anyhow!(
                "the label {value} is out of range: the model has {classes} classes, so labels run from 0 to {} \
                 ({IGNORED_LABEL} skips a sample)",
                classes - 1
            ),
            Self::SequenceLength { steps } => anyhow!("sequence_lens has {value}, but the input has {steps} steps"),
            Self::Undefined => anyhow!("it is undefined for {value} and {other}"),
            Self::Loss => NotFiniteLoss { loss: f32::from_bits(value as u32), cause: None }.into(),
            Self::Gradient(names) => {
                NotFiniteGradient { parameter: names[value as usize].clone(), value: f32::from_bits(other as u32) }
                    .into()
            }
        }
    }
}

#[derive(Debug)]
pub struct NotFiniteLoss {
    pub loss: f32,
    /// The first tensor that is not finite either, and its value.
    pub cause: Option<(String, f32)>,
}

impl fmt::Display for NotFiniteLoss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cause =
            self.cause.as_ref().map(|(name, bad)| format!(", and the first tensor affected is '{name}', with {bad}"));
        write!(f, "the loss is {}{}; {NOT_FINITE_REMEDY}", self.loss, cause.unwrap_or_default())
    }
}

impl std::error::Error for NotFiniteLoss {}

/// The error of a gradient that holds NaN or infinity.
#[derive(Debug)]
pub struct NotFiniteGradient {
    parameter: String,
    value: f32,
}

impl fmt::Display for NotFiniteGradient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { parameter, value } = self;
        write!(f, "the gradient of '{parameter}' holds {value}, so no weight was updated; {NOT_FINITE_REMEDY}")
    }
}

impl std::error::Error for NotFiniteGradient {}

pub fn ensure_finite_loss(loss: f32) -> anyhow::Result<()> {
    if loss.is_finite() { Ok(()) } else { Err(Check::Loss.error([loss.to_bits().into(), 0])) }
}
