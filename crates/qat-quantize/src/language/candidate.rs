//! Rounds one matrix to each format that it may get, and tells what each of those costs.

use anyhow::Result;
use qat_graph::Tensor;

use super::matrix::Matrix;
use super::rounded::{Packed, Rounded};
use super::statistics::{HeldBack, Moments, squared_norm};
use crate::options::{FLOAT_LEVEL, INT8_LEVEL};

/// Without data, each weight of a vocabulary's matrix is taken to matter so many times as much as
/// one of another matrix.
const VOCABULARY_WEIGHT: f64 = 2.0;
/// onnxruntime may always round the inputs of a product if that adds at most this KL divergence.
const MAX_INPUT_DIVERGENCE: f64 = 0.005;

/// A matrix in one of its formats.
pub struct Candidate {
    pub packed: Packed,
    /// The mean KL divergence that it causes on the held-back tokens. Without any, it is a guess
    /// in other units.
    pub error: f64,
    /// What onnxruntime adds to that if it rounds the inputs to int8.
    pub input_error: f64,
}

impl Candidate {
    /// Returns a stand-in that has the size of a matrix in its smallest format, if it has any.
    pub fn smallest(matrix: &Matrix) -> Option<Self> {
        Some(Self {
            packed: Packed::zeros(*matrix.formats.first()?, matrix.rows, matrix.columns),
            error: 0.0,
            input_error: 0.0,
        })
    }

    /// Returns the faster accuracy level, unless that would cost both much and more than the weight.
    pub fn accuracy_level(&self) -> u8 {
        if self.input_error > self.error.max(MAX_INPUT_DIVERGENCE) {
            FLOAT_LEVEL
        } else {
            INT8_LEVEL
        }
    }
}

/// A matrix that is ready to be rounded.
pub struct Measured {
    pub values: Tensor,
    pub moments: Option<Moments>,
    pub held_back: HeldBack,
}

/// Does what [`round`] does, for a matrix of which no samples tell anything.
pub fn round_unmeasured(matrix: &Matrix) -> Result<Vec<Candidate>> {
    let unmeasured = Measured {
        values: matrix.load()?,
        moments: None,
        held_back: HeldBack::default(),
    };
    Ok(round(matrix, unmeasured))
}

/// Rounds a matrix to each of its formats. Compensation is kept unless the held-back tokens show
/// that it does harm.
pub fn round(matrix: &Matrix, measured: Measured) -> Vec<Candidate> {
    let Measured {
        values,
        moments,
        held_back,
    } = measured;
    let importance = moments.as_ref().and_then(Moments::importance);
    let importance = importance.unwrap_or_else(|| vec![1.0; matrix.columns]);
    let compensation = moments.and_then(Moments::compensation);
    let elements = values.to_f32();
    let block_sizes = matrix.formats.iter().map(|format| format.block_size);
    let input_error = block_sizes.max().map_or(0.0, |size| {
        held_back.divergence_of_int8_inputs(&values, size)
    });
    let to_format = |&format| {
        let judged = |rounded: Rounded| (held_back.divergence(&values, &rounded), rounded);
        let mut best = judged(Rounded::nearest(&elements, &importance, format));
        if let Some(compensation) = &compensation {
            let compensated = judged(best.1.compensated(&elements, compensation));
            if compensated.0 <= best.0 {
                best = compensated;
            }
        }
        let (divergence, rounded) = best;
        Candidate {
            packed: rounded.pack(),
            input_error,
            error: divergence.unwrap_or_else(|| guessed_error(matrix, &elements, &rounded)),
        }
    };
    matrix.formats.iter().map(to_format).collect()
}

/// Returns the squared error of a rounded matrix, in units of its mean squared value.
fn guessed_error(matrix: &Matrix, values: &[f32], rounded: &Rounded) -> f64 {
    let mut lost = 0.0;
    let mut whole = f64::MIN_POSITIVE;
    for (row, values) in values.chunks(matrix.columns).enumerate() {
        lost += squared_norm(&rounded.errors(row, values));
        whole += squared_norm(values);
    }
    let weight = if matrix.is_tall() {
        VOCABULARY_WEIGHT
    } else {
        1.0
    };
    weight * lost / whole * values.len() as f64
}
