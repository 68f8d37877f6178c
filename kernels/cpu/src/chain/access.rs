//! Where a tensor has the elements that a chain meets one after the other.

/// The most axes of an access. Axes of size 1 drop out and neighbours merge, so this is more than a
/// tensor that fits in memory can have.
const MAX_AXES: usize = 40;

/// The longest fastest axis whose elements are loaded plane by plane.
const MAX_INTERLEAVED: usize = 8;

/// Maps the number of an element, in the chain's order, to its offset in a tensor.
#[derive(Clone, Debug, PartialEq)]
pub enum Access {
    /// The offset is the number itself.
    Dense,
    /// The offset is a sum over these axes, from the fastest. There is at least one.
    Strided(Vec<MergedAxis>),
}

/// One or more neighbouring axes of the chain, which the tensor steps through with one stride.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MergedAxis {
    size: usize,
    stride: usize,
    /// How many consecutive positions share an element.
    block: usize,
}

/// Evenly spaced elements of a tensor, which go to consecutive positions of a tile.
pub struct Run {
    /// The first position in the tile.
    pub to: usize,
    /// The first offset in the tensor.
    pub from: usize,
    /// The number of elements.
    pub length: usize,
    /// The distance between them in the tensor.
    pub stride: usize,
}

impl Access {
    /// Returns the access of a chain of this shape, whose axes run in this order, to a tensor with
    /// these strides. `block` is an axis and the positions along it that share an element.
    pub fn new(
        shape: &[usize],
        order: &[usize],
        strides: &[usize],
        block: Option<(usize, usize)>,
    ) -> Self {
        let mut axes: Vec<MergedAxis> = Vec::new();
        for &axis in order.iter().rev().filter(|&&axis| shape[axis] != 1) {
            let block = match block {
                Some((blocked_axis, size)) if blocked_axis == axis => size,
                _ => 1,
            };
            let merged = MergedAxis {
                size: shape[axis],
                stride: strides[axis],
                block,
            };
            match axes.last_mut() {
                Some(last)
                    if last.block == 1
                        && block == 1
                        && last.stride * last.size == merged.stride =>
                {
                    last.size *= merged.size
                }
                _ => axes.push(merged),
            }
        }
        assert!(axes.len() <= MAX_AXES);
        match axes[..] {
            []
            | [
                MergedAxis {
                    stride: 1,
                    block: 1,
                    ..
                },
            ] => Self::Dense,
            _ => Self::Strided(axes),
        }
    }

    /// Returns after how many elements the offsets repeat, if they do.
    pub fn period(&self) -> Option<usize> {
        let Self::Strided(axes) = self else {
            return None;
        };
        let (last, faster) = axes.split_last()?;
        (last.stride == 0).then(|| faster.iter().map(|merged| merged.size).product())
    }

    /// Returns one more than the greatest offset, for a chain of `count` elements.
    pub fn reach(&self, count: usize) -> usize {
        self.offset(count - 1) + 1
    }

    /// Returns the offset of one element.
    pub fn offset(&self, mut element: usize) -> usize {
        let Self::Strided(axes) = self else {
            return element;
        };
        let mut offset = 0;
        for merged in axes {
            offset += element % merged.size / merged.block * merged.stride;
            element /= merged.size;
        }
        offset
    }

    /// Splits `length` elements from `start` on into runs. Past the chain's last element, they
    /// start again from its first.
    #[inline(always)]
    pub fn runs(&self, start: usize, length: usize) -> Runs<'_> {
        let axes = if let Self::Strided(axes) = self {
            &axes[..]
        } else {
            &[]
        };
        Runs::new(axes, start, length)
    }

    /// If the fastest axis is short and has gaps, as when an image's planes become pixels, returns
    /// its size and stride. Runs along it would be short too.
    pub fn interleaving(&self) -> Option<(usize, usize)> {
        match self {
            Self::Strided(axes) if axes.len() > 1 && axes[0].block == 1 => {
                let MergedAxis { size, stride, .. } = axes[0];
                (size <= MAX_INTERLEAVED && stride > 1).then_some((size, stride))
            }
            _ => None,
        }
    }

    /// Does what [`Access::runs`] does, without the fastest axis of an [`Access::interleaving`].
    #[inline(always)]
    pub fn slower_runs(&self, start: usize, length: usize) -> Runs<'_> {
        let Self::Strided(axes) = self else {
            unreachable!("a dense access has one axis")
        };
        Runs::new(&axes[1..], start, length)
    }
}

impl<'a> Runs<'a> {
    #[inline(always)]
    fn new(axes: &'a [MergedAxis], start: usize, length: usize) -> Self {
        let mut runs = Runs {
            axes,
            positions: [0; MAX_AXES],
            base: 0,
            done: 0,
            length,
        };
        let mut rest = start;
        for (index, merged) in axes.iter().enumerate() {
            runs.positions[index] = rest % merged.size;
            rest /= merged.size;
            runs.base += if index == 0 {
                0
            } else {
                merged.offset(runs.positions[index])
            };
        }
        runs.base += if axes.is_empty() { start } else { 0 };
        runs
    }
}

impl MergedAxis {
    #[inline(always)]
    fn offset(&self, position: usize) -> usize {
        (if self.block == 1 {
            position
        } else {
            position / self.block
        }) * self.stride
    }
}

/// The iterator of [`Access::runs`].
pub struct Runs<'a> {
    axes: &'a [MergedAxis],
    /// The current position along each axis.
    positions: [usize; MAX_AXES],
    /// The offset along all axes but the fastest.
    base: usize,
    done: usize,
    length: usize,
}

impl Iterator for Runs<'_> {
    type Item = Run;

    #[inline(always)]
    fn next(&mut self) -> Option<Run> {
        let to = self.done;
        let left = self.length - self.done;
        if left == 0 {
            return None;
        }
        let Some((first, slower)) = self.axes.split_first() else {
            self.done = self.length;
            return Some(Run {
                to,
                from: self.base,
                length: left,
                stride: 1,
            });
        };
        let position = self.positions[0];
        let mut run = Run {
            to,
            from: self.base + first.offset(position),
            length: left.min(first.size - position),
            stride: first.stride,
        };
        if first.block != 1 {
            run.length = run.length.min(first.block - position % first.block);
            run.stride = 0;
        }
        self.done += run.length;
        self.positions[0] += run.length;
        if self.positions[0] == first.size {
            self.positions[0] = 0;
            for (merged, position) in slower.iter().zip(&mut self.positions[1..]) {
                self.base -= merged.offset(*position);
                *position = if *position + 1 == merged.size {
                    0
                } else {
                    *position + 1
                };
                self.base += merged.offset(*position);
                if *position != 0 {
                    break;
                }
            }
        }
        Some(run)
    }
}
