//! How a product finds its operands' elements.
//!
//! It has four axes: batch, rows, columns and depth. Each is made of dimensions with a stride in every tensor, so an
//! element's place is the sum of the places of its indices. The second operand may be seen through a window: then its
//! columns and depth also add up to coordinates, and what lies outside the bounds is 0.

use cubecl::prelude::*;

use crate::divisor::{Divisor, by};

pub const BATCH: usize = 0;
pub const ROWS: usize = 1;
pub const COLUMNS: usize = 2;
pub const DEPTH: usize = 3;

#[derive(Clone, Copy, Debug, Default)]
pub struct Dimension {
    pub size: usize,
    /// In the two operands, the bias and the result.
    pub strides: [isize; 4],
    /// What it adds to the window's coordinate.
    pub step: isize,
}

pub fn dimension(size: usize, strides: [usize; 4]) -> Dimension {
    Dimension { size, strides: strides.map(|stride| stride as isize), step: 0 }
}

pub fn size(axis: &[Dimension]) -> usize {
    axis.iter().map(|dimension| dimension.size).product()
}

#[derive(Clone, Debug, Default)]
pub struct Geometry {
    /// The last dimensions of the columns and of the depth are those of the window.
    pub axes: [Vec<Dimension>; 4],
    /// The place of index 0 in each tensor.
    pub starts: [isize; 4],
    /// For each dimension of the window, the coordinate of index 0 and the bound.
    pub window: Vec<(isize, usize)>,
}

impl Geometry {
    /// Whether an operand's elements lie closer together along the depth than along its other axis.
    pub fn runs_along_depth(&self, operand: usize) -> bool {
        let gap = |axis: usize| {
            let last = self.axes[axis].iter().rfind(|dimension| dimension.size > 1);
            last.map_or(usize::MAX, |dimension| dimension.strides[operand].unsigned_abs())
        };
        // A window's few taps are adjacent too, but the longer run wins.
        let (free, length) = (ROWS + operand, |axis: usize| self.axes[axis].last().map_or(0, |last| last.size));
        if operand == 1 && !self.window.is_empty() { length(DEPTH) > length(free) } else { gap(DEPTH) < gap(free) }
    }

    /// Negative numbers wrap around, as do the sums on the device.
    pub fn argument(&self) -> AxesLaunch {
        let wrapped = |number: isize| number as u32 as usize;
        let axis = |index: usize| {
            let dimensions = self.axes[index].iter().map(|dimension| {
                let [a, b, bias, y] = dimension.strides.map(wrapped);
                StridesLaunch::new(by(dimension.size.max(1)), a, b, bias, y, wrapped(dimension.step))
            });
            AxisLaunch::new(size(&self.axes[index]), dimensions.collect())
        };
        let [a, b, _, y] = self.starts.map(wrapped);
        let origins = self.window.iter().map(|&(origin, _)| wrapped(origin)).collect();
        let bounds = self.window.iter().map(|&(_, bound)| bound).collect();
        AxesLaunch::new(axis(BATCH), axis(ROWS), axis(COLUMNS), axis(DEPTH), a, b, y, origins, bounds)
    }
}

#[derive(CubeType, CubeLaunch)]
pub struct Axes {
    pub batch: Axis,
    pub rows: Axis,
    pub columns: Axis,
    pub depth: Axis,
    a_start: usize,
    b_start: usize,
    y_start: usize,
    origins: Sequence<usize>,
    bounds: Sequence<usize>,
}

#[derive(CubeType, CubeLaunch)]
pub struct Axis {
    pub size: usize,
    dimensions: Sequence<Strides>,
}

#[derive(CubeType, CubeLaunch)]
pub struct Strides {
    size: Divisor,
    a: usize,
    b: usize,
    bias: usize,
    y: usize,
    step: usize,
}

/// `splits` cubes each take a `share` of the depth, and write their results `length` apart.
#[derive(CubeType, CubeLaunch)]
pub struct Operands {
    a: Box<[f32]>,
    b: Box<[f32]>,
    bias: Box<[f32]>,
    y: Box<[f32]>,
    alpha: f32,
    beta: f32,
    has_bias: u32,
    pub splits: usize,
    pub share: usize,
    length: usize,
}

/// What one index adds to an element's place.
#[derive(CubeType)]
pub struct Place {
    exists: bool,
    a: usize,
    b: usize,
    bias: usize,
    y: usize,
    /// From the last dimension on.
    coordinates: Sequence<usize>,
}

#[cube]
impl Axis {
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
        Place { exists: index < self.size, a, b, bias, y, coordinates }
    }
}

#[cube]
impl Operands {
    pub fn load_a(&self, axes: &Axes, batch: &Place, row: &Place, depth: &Place) -> f32 {
        let exists = batch.exists & row.exists & depth.exists;
        select(exists, self.a[select(exists, axes.a_start + batch.a + row.a + depth.a, 0usize)], 0f32)
    }

    pub fn load_b(&self, axes: &Axes, batch: &Place, column: &Place, depth: &Place) -> f32 {
        let mut exists = batch.exists & column.exists & depth.exists;
        let count = axes.bounds.len();
        #[unroll]
        for turn in 0..count {
            let axis = comptime!(count - 1 - turn);
            exists &= axes.origins[axis] + column.coordinates[turn] + depth.coordinates[turn] < axes.bounds[axis];
        }
        select(exists, self.b[select(exists, axes.b_start + batch.b + column.b + depth.b, 0usize)], 0f32)
    }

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
