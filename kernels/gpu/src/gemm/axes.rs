//! How a GEMM finds its operands' elements.
//!
//! It has four axes: batch, rows, columns and depth. Each is made of dimensions with a stride in
//! every tensor, so an element's place is the sum of the places of its indices. The second operand
//! may be seen through a window: then its columns and depth also add up to coordinates, and what
//! lies outside the bounds is 0.

use cubecl::prelude::*;

use crate::divisor::{Divisor, by};

/// The axis of independent matrix products.
pub const BATCH: usize = 0;
/// The axis that the first operand shares with the result.
pub const ROWS: usize = 1;
/// The axis that the second operand shares with the result.
pub const COLUMNS: usize = 2;
/// The axis that is summed over.
pub const DEPTH: usize = 3;

/// One of the dimensions that an axis is made of.
#[derive(Clone, Copy, Debug, Default)]
pub struct Dimension {
    /// The number of its positions.
    pub size: usize,
    /// The distance between its positions in the two operands, the bias and the result.
    pub strides: [isize; 4],
    /// What it adds to the window's coordinate.
    pub step: isize,
}

/// A dimension that does not move the window.
pub fn dimension(size: usize, strides: [usize; 4]) -> Dimension {
    Dimension {
        size,
        strides: strides.map(|stride| stride as isize),
        step: 0,
    }
}

/// The number of positions on an axis.
pub fn size(axis: &[Dimension]) -> usize {
    axis.iter().map(|dimension| dimension.size).product()
}

/// The sizes of a GEMM, and where the elements of its tensors lie.
#[derive(Clone, Debug, Default)]
pub struct Geometry {
    /// The dimensions of each axis, outermost first.
    /// The last dimensions of the columns and of the depth are those of the window.
    pub axes: [Vec<Dimension>; 4],
    /// The place of index 0 in each tensor.
    pub starts: [isize; 4],
    /// The window's dimensions, if the second operand is seen through one.
    pub window: Vec<WindowDimension>,
}

/// One coordinate of the window through which the second operand is seen.
#[derive(Clone, Copy, Debug)]
pub struct WindowDimension {
    /// The coordinate of index 0, which is negative within the padding.
    pub origin: isize,
    /// The operand's size: only coordinates below it lie inside.
    pub bound: usize,
}

impl Geometry {
    /// Whether an operand's elements lie closer together along the depth than along its other axis.
    pub fn runs_along_depth(&self, operand: usize) -> bool {
        let gap = |axis: usize| {
            let last = self.axes[axis].iter().rfind(|dimension| dimension.size > 1);
            last.map_or(usize::MAX, |dimension| {
                dimension.strides[operand].unsigned_abs()
            })
        };
        // A window's few taps are adjacent too, but the longer run wins.
        let free = ROWS + operand;
        let length = |axis: usize| self.axes[axis].last().map_or(0, |last| last.size);
        if operand == 1 && !self.window.is_empty() {
            length(DEPTH) > length(free)
        } else {
            gap(DEPTH) < gap(free)
        }
    }

    /// The geometry as a kernel's argument.
    /// Negative numbers wrap around, as do the sums on the device.
    pub fn argument(&self) -> AxesLaunch {
        let wrapped = |number: isize| number as u32 as usize;
        let axis = |index: usize| {
            let dimensions = self.axes[index].iter().map(|dimension| {
                let [a, b, bias, y] = dimension.strides.map(wrapped);
                StridesLaunch::new(
                    by(dimension.size.max(1)),
                    a,
                    b,
                    bias,
                    y,
                    wrapped(dimension.step),
                )
            });
            GemmAxisLaunch::new(size(&self.axes[index]), dimensions.collect())
        };
        let [a, b, _, y] = self.starts.map(wrapped);
        let origins = self
            .window
            .iter()
            .map(|dimension| wrapped(dimension.origin))
            .collect();
        let bounds = self
            .window
            .iter()
            .map(|dimension| dimension.bound)
            .collect();
        AxesLaunch::new(
            axis(BATCH),
            axis(ROWS),
            axis(COLUMNS),
            axis(DEPTH),
            a,
            b,
            y,
            origins,
            bounds,
        )
    }
}

/// A [`Geometry`] as the kernels see it.
#[derive(CubeType, CubeLaunch)]
pub struct Axes {
    /// The axis [`BATCH`].
    pub batch: GemmAxis,
    /// The axis [`ROWS`].
    pub rows: GemmAxis,
    /// The axis [`COLUMNS`].
    pub columns: GemmAxis,
    /// The axis [`DEPTH`].
    pub depth: GemmAxis,
    a_start: usize,
    b_start: usize,
    y_start: usize,
    origins: Sequence<usize>,
    bounds: Sequence<usize>,
}

/// One axis as the kernels see it.
#[derive(CubeType, CubeLaunch)]
pub struct GemmAxis {
    /// The number of its positions.
    pub size: usize,
    dimensions: Sequence<Strides>,
}

/// A [`Dimension`] as the kernels see it.
#[derive(CubeType, CubeLaunch)]
pub struct Strides {
    size: Divisor,
    a: usize,
    b: usize,
    bias: usize,
    y: usize,
    step: usize,
}

/// The buffers and factors of a GEMM, and how the cubes share its depth.
#[derive(CubeType, CubeLaunch)]
pub struct GemmOperands {
    a: Box<[f32]>,
    b: Box<[f32]>,
    bias: Box<[f32]>,
    y: Box<[f32]>,
    alpha: f32,
    beta: f32,
    has_bias: u32,
    /// The number of cubes that share each result.
    pub splits: usize,
    /// The part of the depth that each of those takes.
    pub share: usize,
    /// The distance in `y` between their partial results.
    length: usize,
}

/// What one index adds to an element's place.
#[derive(CubeType)]
pub struct Place {
    /// Whether the index lies within its axis.
    exists: bool,
    a: usize,
    b: usize,
    bias: usize,
    y: usize,
    /// What it adds to the window's coordinates, from the last dimension on.
    coordinates: Sequence<usize>,
}

#[cube]
impl GemmAxis {
    /// Splits an index into its dimensions, and sums what they add to each tensor's place.
    pub fn locate(&self, index: usize) -> Place {
        let mut rest = index;
        let mut a = 0usize;
        let mut b = 0usize;
        let mut bias = 0usize;
        let mut y = 0usize;
        let mut coordinates = Sequence::<usize>::new();
        let count = self.dimensions.len();
        #[unroll]
        for turn in 0..count {
            let dimension = &self.dimensions[comptime!(count - 1 - turn)];
            let mut position = rest;
            if comptime!(turn + 1 < count) {
                let (quotient, remainder) = dimension.size.div_mod(rest);
                position = remainder;
                rest = quotient;
            }
            a += position * dimension.a;
            b += position * dimension.b;
            bias += position * dimension.bias;
            y += position * dimension.y;
            coordinates.push(position * dimension.step);
        }
        Place {
            exists: index < self.size,
            a,
            b,
            bias,
            y,
            coordinates,
        }
    }
}

#[cube]
impl GemmOperands {
    /// An element of the first operand, or 0 beyond its end.
    pub fn load_a(&self, axes: &Axes, batch: &Place, row: &Place, depth: &Place) -> f32 {
        let exists = batch.exists & row.exists & depth.exists;
        select(
            exists,
            self.a[select(exists, axes.a_start + batch.a + row.a + depth.a, 0usize)],
            0f32,
        )
    }

    /// An element of the second operand, or 0 beyond its end or in the padding.
    pub fn load_b(&self, axes: &Axes, batch: &Place, column: &Place, depth: &Place) -> f32 {
        let mut exists = batch.exists & column.exists & depth.exists;
        let count = axes.bounds.len();
        #[unroll]
        for turn in 0..count {
            let axis = comptime!(count - 1 - turn);
            exists &= axes.origins[axis] + column.coordinates[turn] + depth.coordinates[turn]
                < axes.bounds[axis];
        }
        select(
            exists,
            self.b[select(exists, axes.b_start + batch.b + column.b + depth.b, 0usize)],
            0f32,
        )
    }

    /// Scales a sum and stores it, unless it lies beyond the result. Only the first split adds the
    /// bias.
    pub fn store(&mut self, axes: &Axes, batch: &Place, row: &Place, column: &Place, sum: f32) {
        if batch.exists & row.exists & column.exists {
            let split = CUBE_POS % self.splits;
            let mut result = sum * self.alpha;
            if self.has_bias != 0 && split == 0 {
                result += self.bias[batch.bias + row.bias + column.bias] * self.beta;
            }
            self.y[split * self.length + axes.y_start + batch.y + row.y + column.y] = result;
        }
    }
}
