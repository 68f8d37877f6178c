//! A reduction at the end of a chain.

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Folding {
    Sum,
    Product,
    Max,
    Min,
}

/// Sees the elements as `[outer, kept, length, inner]`, and folds `outer` and each block of `length`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fold {
    pub folding: Folding,
    pub outer: usize,
    pub kept: usize,
    pub length: usize,
    /// The last block may be short.
    pub block: usize,
    pub inner: usize,
    /// Each result is divided by this.
    pub divisor: f32,
    /// The same in terms of the chain's axes: a bit for each that is folded whole, and the one that has blocks.
    pub axes: u64,
    pub blocked_axis: Option<usize>,
}

impl Fold {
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

    /// `None` if kept and folded axes alternate too often.
    pub fn over_axes(folding: Folding, shape: &[usize], axes: &[usize]) -> Option<Self> {
        // From the last axis on, each run of kept or folded axes fills the next place of its own sort.
        let (mut sizes, mut place) = ([1; 4], 3_usize);
        for (axis, &size) in shape.iter().enumerate().rev().filter(|(_, size)| **size != 1) {
            if place.is_multiple_of(2) != axes.contains(&axis) {
                place = place.checked_sub(1)?;
            }
            sizes[place] *= size;
        }
        let axes = axes.iter().try_fold(0, |bits, &axis| Some(bits | 1_u64.checked_shl(axis as u32)?))?;
        Some(Self { folding, axes, ..Self::sum(sizes) })
    }

    pub fn results(&self) -> usize {
        self.kept * self.length.div_ceil(self.block) * self.inner
    }

    /// The most elements that go into one result.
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
            Fold::over_axes(Folding::Sum, shape, axes).map(|fold| [fold.outer, fold.kept, fold.length, fold.inner])
        };
        assert_eq!(sizes(&[2, 3, 5, 7], &[0, 2, 3]), Some([2, 3, 35, 1]));
        assert_eq!(sizes(&[2, 3, 5], &[0, 1]), Some([1, 1, 6, 5]));
        assert_eq!(sizes(&[2, 1, 5, 7], &[1, 3]), Some([1, 10, 7, 1]));
        assert_eq!(sizes(&[2, 3, 5, 7], &[1, 3]), None);
    }
}
