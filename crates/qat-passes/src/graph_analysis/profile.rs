//! The description of what an output holds, which decides how it is compared with the float
//! model's.

use std::fmt;

use qat_graph::Tensor;

/// What the numbers in an output stand for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OutputKind {
    /// Each vector holds the logits or probabilities of classes that exclude each other.
    Classes,
    /// Each element is the probability of something, or its logit.
    Chances,
    /// Each vector is an embedding, whose direction is what counts.
    Embedding,
    /// The elements are plain numbers, as in a regression or an image.
    Numbers,
    /// It is a dense layer's output, which nothing shows to be class scores, though it well may be.
    ClassesOrNumbers,
    /// Some channels hold probabilities, and the others numbers such as boxes.
    Detections,
}

/// Names the loss by which such an output is imitated.
impl fmt::Display for OutputKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Classes => "KL divergence of its classes",
            Self::Chances => "binary KL divergence of its scores",
            Self::Embedding => "cosine distance, as an embedding",
            Self::Numbers => "squared error (MSE), normalized per channel",
            Self::ClassesOrNumbers => {
                "KL divergence plus normalized squared error, as it may or may not hold classes"
            }
            Self::Detections => {
                "binary KL divergence of its scores, and normalized squared error of its other \
                 channels"
            }
        })
    }
}

/// What an output holds, and how that is laid out.
#[derive(Clone, Debug, PartialEq)]
pub struct OutputSpec {
    /// What its numbers stand for.
    pub meaning: OutputKind,
    /// The axis of its classes, features or channels. `None` if it has one number at each place.
    pub axis: Option<usize>,
    /// In detections, the channels that hold probabilities.
    pub score_channels: Vec<usize>,
    /// The input that tells tokens from padding along the output's second axis. Its last columns
    /// mark the tokens with each row's greatest value.
    pub mask: Option<String>,
}

impl OutputSpec {
    /// Returns the number of channels in a value of this shape, and how far apart they lie.
    pub fn channels(&self, shape: &[usize]) -> (usize, usize) {
        match self.axis {
            Some(axis) if axis < shape.len() => (shape[axis], shape[axis + 1..].iter().product()),
            _ => (1, 1),
        }
    }

    /// Returns where each vector of channels starts, leaving out those that `mask` shows to be
    /// padding.
    pub fn places(&self, shape: &[usize], mask: Option<&Tensor>) -> Vec<usize> {
        let (channels, stride) = self.channels(shape);
        let count: usize = shape.iter().product();
        let starts = (0..count / channels.max(1))
            .map(|place| place / stride * channels * stride + place % stride);
        let (Some(mask), &[samples, tokens, ..]) = (mask, shape) else {
            return starts.collect();
        };
        let mask_width = mask.len() / samples.max(1);
        if mask_width < tokens || count == 0 {
            return starts.collect();
        }

        let mut is_token = Vec::new();
        for row in mask.to_f32().chunks(mask_width) {
            let greatest = row.iter().copied().fold(f32::MIN, f32::max);
            // A decoder's mask also covers its cache, which comes first.
            is_token.extend(
                row[mask_width - tokens..]
                    .iter()
                    .map(|&mark| mark == greatest),
            );
        }
        let elements_per_token = count / (samples * tokens);
        starts
            .filter(|start| is_token[start / elements_per_token])
            .collect()
    }
}
