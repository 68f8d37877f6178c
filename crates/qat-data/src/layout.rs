//! Where an input takes its samples.
//!
//! Every reader gives arrays whose first axis counts the samples, and whose other axes are a *row*.
//! A [`Layout`] says how rows become the tensor that an input takes.

use qat_graph::{BatchAxis, Extent, Tensor, ValueInfo};

use crate::matching::is_for_loss;
use crate::part::move_axis;

/// How the rows of some samples become an input's tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// They are stacked along this axis.
    Along(usize),
    /// A row is the whole tensor. Samples share a run if theirs are equal.
    Setting,
    /// A row is the whole tensor, and each sample has a run of its own.
    Alone,
}

impl Layout {
    /// The usual layout.
    pub const FIRST: Self = Self::Along(0);

    /// Returns the axis along which rows are stacked, if they are.
    pub fn axis(self) -> Option<usize> {
        match self {
            Self::Along(axis) => Some(axis),
            Self::Setting | Self::Alone => None,
        }
    }

    /// Turns rows into the input's tensor. There is just one, unless they are stacked.
    pub fn arrange(self, rows: &Tensor) -> Tensor {
        match self {
            Self::Along(axis) => move_axis(rows, 0, axis),
            Self::Setting | Self::Alone => rows.reshaped(&rows.shape()[1..]),
        }
    }

    /// Declares the array that holds all rows for an input.
    fn stored(self, input: &ValueInfo) -> ValueInfo {
        let mut stored = input.clone();
        if let Some(shape) = stored.shape.as_mut().filter(|_| self != Self::FIRST) {
            let first = match self {
                Self::Along(axis) => shape.remove(axis),
                Self::Setting | Self::Alone => Extent::Named("samples".into()),
            };
            shape.insert(0, first);
        }
        stored
    }

    /// Declares the arrays that hold all rows for inputs with these layouts.
    pub fn all_stored(layouts: &[Self], inputs: &[ValueInfo]) -> Vec<ValueInfo> {
        let stored = |(layout, input): (&Self, _)| layout.stored(input);
        layouts.iter().zip(inputs).map(stored).collect()
    }

    /// Returns the layout of each input, for data that has no shapes of its own to go by. With
    /// `is_unbatched`, one sample fills the model's inputs.
    pub fn declared(inputs: &[ValueInfo], is_unbatched: bool) -> Vec<Self> {
        let batch = batch_axis(inputs);
        let layout = |input: &ValueInfo| {
            let axis = batch.as_ref().and_then(|batch| batch.position_in(input));
            match axis {
                _ if is_for_loss(&input.name) && (is_unbatched || axis.is_none()) => {
                    Self::of_lone_answer(input)
                }
                _ if is_unbatched => Self::Alone,
                Some(axis) => Self::Along(axis),
                None => Self::Setting,
            }
        };
        inputs.iter().map(layout).collect()
    }

    /// Returns the layout of labels or targets that belong to one sample. The output may still
    /// have a batch axis of 1.
    fn of_lone_answer(input: &ValueInfo) -> Self {
        match input.shape.as_deref() {
            Some([] | [Extent::Fixed(2..), ..]) => Self::Setting,
            _ => Self::FIRST,
        }
    }
}

/// Finds the batch axis among a graph's inputs. Labels and targets follow the model's own.
pub fn batch_axis(inputs: &[ValueInfo]) -> Option<BatchAxis> {
    let own = inputs.iter().filter(|input| !is_for_loss(&input.name));
    BatchAxis::of(own).or_else(|| BatchAxis::of(inputs))
}

/// Returns the batch size that these inputs declare, if it is fixed. Only the data shows whether
/// that axis is a batch at all: see [`Samples::fixed_batch_size`](crate::Samples::fixed_batch_size).
pub fn fixed_batch_size(inputs: &[ValueInfo]) -> Option<usize> {
    batch_axis(inputs)?.size()
}

/// Whether an input of three axes is one image with its channels, and not a batch of grey ones.
pub fn is_one_image(input: &ValueInfo) -> bool {
    let sizes: Vec<Option<usize>> = input.shape.iter().flatten().map(Extent::size).collect();
    matches!(sizes[..], [Some(3), _, _] | [_, _, Some(1 | 3 | 4)])
}
