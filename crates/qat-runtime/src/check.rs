//! The ways in which a user's data can fail a run. A CPU finds them at once and a GPU later; both
//! say the same.

use std::fmt;

use anyhow::{Error, anyhow};
use qat_graph::operators::gather::checked_index;
use qat_graph::operators::loss::IGNORED_LABEL;

/// A condition that a run checks on its data. A failure comes with up to two integers, which
/// [`Check::error`] puts into words.
#[derive(Clone, Debug, PartialEq)]
pub enum Check {
    /// An index must lie within its axis. A failure gives the index.
    Index {
        /// The size of the axis.
        size: usize,
    },
    /// A label must name a class, or be the ignored one. A failure gives the label.
    Label {
        /// The number of classes.
        classes: usize,
    },
    /// A recurrent layer's sequence must not be longer than its input. A failure gives the length.
    SequenceLength {
        /// The number of time steps in the input.
        steps: usize,
    },
    /// A function of two integers, such as a division, must be defined. A failure gives both.
    Undefined,
    /// The loss must be finite. A failure gives its bits.
    Loss,
    /// The gradients of the parameters with these names must be finite. A failure gives the
    /// parameter's position among them, and the bits of the bad value.
    Gradient(Vec<String>),
}

const NOT_FINITE_REMEDY: &str = "check the data for NaN or infinity, or lower the learning rate";

impl Check {
    /// The error for a failure of this check with these two values.
    pub fn error(&self, [value, other]: [i64; 2]) -> Error {
        match self {
            Self::Index { size } => {
                let cause = checked_index(value, *size)
                    .err()
                    .unwrap_or_else(|| anyhow!("a bad index"));
                cause.context(
                    "the data does not fit the model; check its token ids and sequence length",
                )
            }
            Self::Label { classes } => anyhow!(
                "the label {value} is out of range: the model has {classes} classes, so \
                 labels run from 0 to {} ({IGNORED_LABEL} skips a sample)",
                classes - 1
            ),
            Self::SequenceLength { steps } => {
                anyhow!("sequence_lens has {value}, but the input has {steps} steps")
            }
            Self::Undefined => anyhow!("it is undefined for {value} and {other}"),
            Self::Loss => NotFiniteLoss {
                loss: f32::from_bits(value as u32),
                cause: None,
            }
            .into(),
            Self::Gradient(names) => {
                let parameter = names[value as usize].clone();
                NotFiniteGradient {
                    parameter,
                    value: f32::from_bits(other as u32),
                }
                .into()
            }
        }
    }
}

/// The error of a loss that is NaN or infinite.
#[derive(Debug)]
pub struct NotFiniteLoss {
    /// The value of the loss.
    pub loss: f32,
    /// The name of the first tensor that is not finite either, and its bad value.
    pub cause: Option<(String, f32)>,
}

impl fmt::Display for NotFiniteLoss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the loss is {}", self.loss)?;
        if let Some((name, bad)) = &self.cause {
            write!(f, ", and the first tensor affected is '{name}', with {bad}")?;
        }
        write!(f, "; {NOT_FINITE_REMEDY}")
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
        write!(
            f,
            "the gradient of '{parameter}' holds {value}, so no weight was updated; \
             {NOT_FINITE_REMEDY}"
        )
    }
}

impl std::error::Error for NotFiniteGradient {}

/// Fails with [`NotFiniteLoss`] if the loss is NaN or infinite.
pub fn ensure_finite_loss(loss: f32) -> anyhow::Result<()> {
    if loss.is_finite() {
        Ok(())
    } else {
        Err(Check::Loss.error([loss.to_bits().into(), 0]))
    }
}

/// The position that an index from the user's data picks on an axis of this size. A negative index
/// counts from the end.
pub fn checked_position(index: i64, size: usize) -> anyhow::Result<usize> {
    checked_index(index, size).map_err(|_| Check::Index { size }.error([index, 0]))
}

/// Fails unless every label names one of so many classes, or is the ignored label.
pub fn ensure_valid_labels(labels: &[i64], classes: usize) -> anyhow::Result<()> {
    let is_valid = |label: i64| label == IGNORED_LABEL || (0..classes as i64).contains(&label);
    match labels.iter().find(|&&label| !is_valid(label)) {
        Some(&label) => Err(Check::Label { classes }.error([label, 0])),
        None => Ok(()),
    }
}
