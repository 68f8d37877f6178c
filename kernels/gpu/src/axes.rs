//! Index arithmetic. An *axis* is a list of dimensions that one index counts through, so an element's
//! place is the sum of the places of its indices.
//!
//! A dimension may also move a *coordinate* of a window. Where a coordinate leaves its bounds, as in
//! the padding of a convolution, there is no element.

use cubecl::prelude::*;

use crate::divisor::{Divisor, by};

/// One of the dimensions that an axis is made of.
#[derive(Clone, Copy, Debug)]
pub struct Dimension {
    /// The number of its positions.
    pub size: usize,
    /// The distance between its positions.
    pub stride: isize,
    /// The coordinate that it moves, if any, and by how much for each position.
    pub moves: Option<(usize, isize)>,
}

/// A dimension that moves no coordinate.
pub fn dimension(size: usize, stride: usize) -> Dimension {
    Dimension {
        size,
        stride: stride as isize,
        moves: None,
    }
}

/// The dimensions of an axis, outermost first. None has one position, and no two could be one.
#[derive(Clone, Debug, Default)]
pub struct Dimensions(Vec<Dimension>);

impl FromIterator<Dimension> for Dimensions {
    fn from_iter<I: IntoIterator<Item = Dimension>>(given: I) -> Self {
        let mut merged: Vec<Dimension> = Vec::new();
        for next in given.into_iter().filter(|own| own.size != 1) {
            match merged.last_mut() {
                Some(last)
                    if last.moves.or(next.moves).is_none()
                        && last.stride == next.stride * next.size as isize =>
                {
                    last.size *= next.size;
                    last.stride = next.stride;
                }
                _ => merged.push(next),
            }
        }
        Self(merged)
    }
}

impl std::ops::Deref for Dimensions {
    type Target = [Dimension];

    fn deref(&self) -> &[Dimension] {
        &self.0
    }
}

impl Dimensions {
    /// The axis of these sizes and strides.
    pub fn of(shape: &[usize], strides: &[usize]) -> Self {
        let pairs = shape.iter().zip(strides);
        pairs
            .map(|(&size, &stride)| dimension(size, stride))
            .collect()
    }

    /// The number of positions on the axis.
    pub fn size(&self) -> usize {
        self.iter().map(|dimension| dimension.size).product()
    }

    /// Whether every position's place is a multiple of `run`.
    pub fn is_aligned(&self, run: usize) -> bool {
        self.iter().all(|own| own.stride % run as isize == 0)
    }

    /// Whether the positions come in runs of this length, whose elements are adjacent, start at a
    /// multiple of it, and all exist or all do not.
    pub fn has_runs_of(&self, run: usize) -> bool {
        run == 1
            || self.split_last().is_some_and(|(last, outer)| {
                last.stride == 1
                    && last.size.is_multiple_of(run)
                    && last.moves.is_none()
                    && Self(outer.to_vec()).is_aligned(run)
            })
    }

    /// The axis as a kernel's argument.
    pub fn argument(&self) -> AxisLaunch {
        let dimensions = self.iter().map(|own| {
            let step = own.moves.map_or(0, |(_, step)| step);
            let coordinate = own.moves.map(|(coordinate, _)| coordinate);
            let size = by(own.size.max(1));
            AxisDimensionLaunch::new(size, wrapped(own.stride), wrapped(step), coordinate)
        });
        AxisLaunch::new(self.size(), dimensions.collect())
    }
}

/// A number as kernels take it. A negative one wraps around, as do their sums.
pub fn wrapped(number: isize) -> usize {
    number as u32 as usize
}

/// [`Dimensions`] as the kernels see them.
#[derive(CubeType, CubeLaunch)]
pub struct Axis {
    /// The number of its positions.
    pub size: usize,
    dimensions: Sequence<AxisDimension>,
}

/// A [`Dimension`] as the kernels see it.
#[derive(CubeType, CubeLaunch)]
pub struct AxisDimension {
    size: Divisor,
    stride: usize,
    step: usize,
    #[cube(comptime)]
    coordinate: Option<usize>,
}

/// What one index adds to an element's place.
#[derive(CubeType)]
pub struct Place {
    /// Whether the index lies within its axis.
    pub exists: bool,
    /// The distance from the element of index 0.
    pub offset: usize,
    /// What it adds to each coordinate.
    pub coordinates: Sequence<usize>,
}

#[cube]
impl Axis {
    /// The place of an index, in a window with so many coordinates.
    pub fn locate(&self, index: usize, #[comptime] coordinates: usize) -> Place {
        let count = comptime!(self.dimensions.len());
        let mut positions = Sequence::<usize>::new();
        let mut rest = index;
        let mut offset = 0usize;
        #[unroll]
        for turn in 0..count {
            let dimension = &self.dimensions[comptime!(count - 1 - turn)];
            let mut position = rest;
            if comptime!(turn + 1 < count) {
                let (quotient, remainder) = dimension.size.div_mod(rest);
                position = remainder;
                rest = quotient;
            }
            offset += position * dimension.stride;
            positions.push(position);
        }
        let mut moved = Sequence::<usize>::new();
        #[unroll]
        for coordinate in 0..coordinates {
            let mut sum = 0usize;
            #[unroll]
            for turn in 0..count {
                let dimension = &self.dimensions[comptime!(count - 1 - turn)];
                if comptime!(dimension.coordinate == Some(coordinate)) {
                    sum += positions[turn] * dimension.step;
                }
            }
            moved.push(sum);
        }
        Place {
            exists: index < self.size,
            offset,
            coordinates: moved,
        }
    }

    /// The distance of an index's element from that of index 0.
    pub fn offset(&self, index: usize) -> usize {
        self.locate(index, 0usize).offset
    }
}
