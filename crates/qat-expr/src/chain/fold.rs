//! A reduction at the end of a chain.

/// The operation that a [`Fold`] combines elements with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Folding {
    /// Adds the elements.
    Sum,
    /// Multiplies the elements.
    Product,
    /// Takes the greatest element.
    Max,
    /// Takes the least element.
    Min,
}

/// A reduction of a chain's elements.
///
/// It sees the elements as a tensor of shape `[outer, kept, length, inner]`, and reduces over
/// `outer` and over each block of `length`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fold {
    /// The operation that combines the elements.
    pub folding: Folding,
    /// The size of the slowest axis, which is reduced.
    pub outer: usize,
    /// The size of the second axis, which is kept.
    pub kept: usize,
    /// The size of the third axis, which is reduced block by block.
    pub length: usize,
    /// How many positions along `length` go into one result. The last block may be short.
    pub block: usize,
    /// The size of the fastest axis, which is kept.
    pub inner: usize,
    /// The number that each result is divided by.
    pub divisor: f32,
    /// The chain's own axes that are reduced whole, as one bit for each.
    pub axes: u64,
    /// The chain's own axis that is reduced in blocks, if there is one.
    pub blocked_axis: Option<usize>,
}

impl Fold {
    /// Returns the sum over `outer` and all of `length`. It leaves [`Fold::axes`] empty.
    pub fn sum([outer, kept, length, inner]: [usize; 4]) -> Self {
        Self {
            folding: Folding::Sum,
            outer,
            kept,
            length,
            block: length,
            inner,
            divisor: 1.0,
            axes: 0,
            blocked_axis: None,
        }
    }

    /// Returns the reduction of a whole tensor to one number.
    pub fn of_all(folding: Folding, shape: &[usize]) -> Self {
        Self {
            folding,
            axes: u64::MAX,
            ..Self::sum([1, 1, shape.iter().product(), 1])
        }
    }

    /// Returns whether one of the chain's own axes is reduced whole.
    pub fn reduces(&self, axis: usize) -> bool {
        self.axes >> axis.min(63) & 1 == 1
    }

    /// Returns the reduction of a tensor over `axes`, or `None` if kept and reduced axes alternate
    /// too often to fit the four sizes.
    pub fn over_axes(folding: Folding, shape: &[usize], axes: &[usize]) -> Option<Self> {
        // From the last axis on, each run of kept or reduced axes fills the next place of its own
        // sort. The even places, `outer` and `length`, are the reduced ones.
        let mut sizes = [1; 4];
        let mut place = 3_usize;
        for (axis, &size) in shape
            .iter()
            .enumerate()
            .rev()
            .filter(|(_, size)| **size != 1)
        {
            if place.is_multiple_of(2) != axes.contains(&axis) {
                place = place.checked_sub(1)?;
            }
            sizes[place] *= size;
        }
        let mut axis_bits = 0;
        for &axis in axes {
            axis_bits |= 1_u64.checked_shl(axis as u32)?;
        }
        Some(Self {
            folding,
            axes: axis_bits,
            ..Self::sum(sizes)
        })
    }

    /// Returns the number of results.
    pub fn results(&self) -> usize {
        self.kept * self.length.div_ceil(self.block) * self.inner
    }

    /// Returns the most elements that go into one result.
    pub fn terms(&self) -> usize {
        self.outer * self.block.min(self.length)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_of_axes_merge() {
        let sizes = |shape: &[usize], axes: &[usize]| {
            Fold::over_axes(Folding::Sum, shape, axes)
                .map(|fold| [fold.outer, fold.kept, fold.length, fold.inner])
        };
        assert_eq!(sizes(&[2, 3, 5, 7], &[0, 2, 3]), Some([2, 3, 35, 1]));
        assert_eq!(sizes(&[2, 3, 5], &[0, 1]), Some([1, 1, 6, 5]));
        assert_eq!(sizes(&[2, 1, 5, 7], &[1, 3]), Some([1, 10, 7, 1]));
        assert_eq!(sizes(&[2, 3, 5, 7], &[1, 3]), None);
    }
}
