//! The samples that go through a model in one run.

use std::ops::Range;

use qat_graph::{BatchAxis, Tensor, ValueInfo};

use crate::layout::batch_axis;

/// A batch, or as much of one as fits into one set of tensors. Samples of different lengths do not,
/// nor do those with different settings.
#[derive(Clone, Debug, PartialEq)]
pub struct Part {
    /// A tensor for each input.
    pub tensors: Vec<Tensor>,
    /// For each tensor, the axis that counts the samples. One without serves all of them.
    pub axes: Vec<Option<usize>>,
    /// The number of samples.
    pub count: usize,
    /// The number of samples that the model takes at once, if it takes no other.
    pub fixed_size: Option<usize>,
    /// Whether it is one sample that fills the inputs, which then have no batch axis.
    pub is_unbatched: bool,
}

impl Part {
    /// Wraps tensors that have their samples where these inputs declare them.
    pub fn new(inputs: &[ValueInfo], tensors: Vec<Tensor>) -> Self {
        let batch = batch_axis(inputs);
        let axis = |input| batch.as_ref()?.position_in(input);
        let axes: Vec<Option<usize>> = inputs.iter().map(axis).collect();
        let mut counts = (tensors.iter().zip(&axes))
            .filter_map(|(tensor, axis)| tensor.shape().get((*axis)?).copied());
        Self {
            count: counts.next().unwrap_or(1),
            fixed_size: batch.as_ref().and_then(BatchAxis::size),
            is_unbatched: false,
            tensors,
            axes,
        }
    }

    /// Adds a tensor whose first axis counts the samples.
    pub fn push(&mut self, tensor: Tensor) {
        self.tensors.push(tensor);
        self.axes.push(Some(0));
    }

    /// Whether it has several samples, and all its tensors agree on how many.
    pub fn is_divisible(&self) -> bool {
        let agrees = |(tensor, axis): (&Tensor, &Option<usize>)| {
            axis.is_none_or(|axis| tensor.shape().get(axis) == Some(&self.count))
        };
        self.count > 1 && self.tensors.iter().zip(&self.axes).all(agrees)
    }

    /// Returns some of the samples of a part that [is divisible](Self::is_divisible).
    pub fn slice(&self, samples: Range<usize>) -> Self {
        let cut = |(tensor, axis): (&Tensor, &Option<usize>)| match *axis {
            Some(axis) => slice_along(tensor, axis, samples.clone()),
            None => tensor.clone(),
        };
        Self {
            tensors: self.tensors.iter().zip(&self.axes).map(cut).collect(),
            axes: self.axes.clone(),
            count: samples.len(),
            ..*self
        }
    }
}

/// Returns a range of a tensor along one axis.
pub fn slice_along(tensor: &Tensor, axis: usize, range: Range<usize>) -> Tensor {
    let mut shape = tensor.shape().to_vec();
    let size = std::mem::replace(&mut shape[axis], range.len());
    let outer: usize = shape[..axis].iter().product();
    let inner: usize = shape[axis + 1..].iter().product();
    let block = |at: usize| (at * size + range.start) * inner..(at * size + range.end) * inner;
    tensor.take(&shape, (0..outer).flat_map(block))
}

/// Returns a tensor with one axis at another place, and the others in their order.
pub fn move_axis(tensor: &Tensor, from: usize, to: usize) -> Tensor {
    if from == to {
        return tensor.clone();
    }
    let old = tensor.shape();
    let mut shape = old.to_vec();
    let moved = shape.remove(from);
    shape.insert(to, moved);
    // Two neighbouring groups of axes change places.
    let [first, last] = [from.min(to), from.max(to)];
    let boundary = if from < to { from + 1 } else { from };
    let [outer, left, right, inner]: [usize; 4] = [
        0..first,
        first..boundary,
        boundary..last + 1,
        last + 1..old.len(),
    ]
    .map(|axes| old[axes].iter().product());
    let block = |at: usize| {
        let start = at / (left * right) * left * right + at % left * right + at / left % right;
        start * inner..(start + 1) * inner
    };
    tensor.take(&shape, (0..outer * left * right).flat_map(block))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn axes_move_and_are_cut_as_in_numpy() {
        let tensor = Tensor::from_i64(&[2, 3, 2], (0..12).collect());
        let moved = move_axis(&tensor, 0, 1);
        assert_eq!(moved.shape(), [3, 2, 2]);
        assert_eq!(*moved.to_i64(), [0, 1, 6, 7, 2, 3, 8, 9, 4, 5, 10, 11]);
        let last = move_axis(&tensor, 0, 2);
        assert_eq!(*last.to_i64(), [0, 6, 1, 7, 2, 8, 3, 9, 4, 10, 5, 11]);
        assert_eq!(move_axis(&last, 2, 0), tensor);
        let cut = slice_along(&tensor, 1, 1..3);
        assert_eq!(*cut.to_i64(), [2, 3, 4, 5, 8, 9, 10, 11]);
    }
}
