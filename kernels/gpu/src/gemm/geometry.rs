//! How a GEMM finds its operands' elements.
//!
//! An operand has three axes: the batch, its *free* axis, which it shares with the result, and the
//! depth, which is summed over. It may be seen through a window, outside of which it is 0.

use cubecl::prelude::*;

use crate::axes::{Axis, Dimension, Dimensions, wrapped};
use crate::gpu::buffer;
use crate::quantizer::{Operand, Quantizer};
use crate::view::View;

/// Where the elements of one operand lie.
#[derive(Clone, Debug, Default)]
pub struct Layout {
    /// The place of index 0, which lies before the buffer if the window starts in the padding.
    pub start: isize,
    /// The axis of independent matrix products.
    pub batch: Dimensions,
    /// The rows of the first operand, or the columns of the second.
    pub free: Dimensions,
    /// The axis that is summed over.
    pub depth: Dimensions,
    /// The coordinates that can leave their bounds.
    pub window: Vec<Bounds>,
}

/// One coordinate of a window.
#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    /// The coordinate of index 0, which is negative within the padding.
    pub origin: isize,
    /// The operand's size: only coordinates below it lie inside.
    pub size: usize,
}

/// The operands and the result of a GEMM.
pub struct Geometry {
    /// The first operand, whose free axis gives the result's rows.
    pub a: Layout,
    /// The second operand, whose free axis gives its columns.
    pub b: Layout,
    /// Where the results lie.
    pub result: ResultLayout,
}

/// Where a GEMM's results lie in a dense tensor. A row's columns are adjacent.
pub struct ResultLayout {
    /// The place of the first.
    pub start: usize,
    /// The axis of independent matrix products.
    pub batch: Dimensions,
    /// The axis of rows.
    pub rows: Dimensions,
    /// Whether the batch is a convolution's groups, whose columns lie side by side as channels.
    pub is_grouped: bool,
}

impl Layout {
    /// The layout of matrices whose last axis is the depth.
    pub fn of_matrices(view: &View) -> Self {
        let free = view.shape.len() - 2;
        let axes = |axes: std::ops::Range<usize>| {
            Dimensions::of(&view.shape[axes.clone()], &view.strides[axes])
        };
        Self {
            start: view.start as isize,
            batch: axes(0..free),
            free: axes(free..free + 1),
            depth: axes(free + 1..free + 2),
            window: Vec::new(),
        }
    }

    /// Whether its elements lie closer together along the depth than along its free axis.
    pub fn is_depth_major(&self) -> bool {
        let gap = |axis: &Dimensions| {
            let stride = axis
                .last()
                .map(|last: &Dimension| last.stride.unsigned_abs());
            stride.filter(|&stride| stride > 0).unwrap_or(usize::MAX)
        };
        gap(&self.depth) <= gap(&self.free)
    }

    /// The most elements, up to `limit`, that one aligned load can take.
    pub fn run(&self, limit: usize) -> usize {
        let (fast, slow) = if self.is_depth_major() {
            (&self.depth, &self.free)
        } else {
            (&self.free, &self.depth)
        };
        let mut runs = (0..=limit.ilog2()).rev().map(|power| 1_usize << power);
        let fits = |&run: &usize| {
            fast.has_runs_of(run)
                && slow.is_aligned(run)
                && self.batch.is_aligned(run)
                && self.start % run as isize == 0
        };
        runs.find(fits).unwrap_or(1)
    }

    /// An operand with this layout as a kernel's argument.
    pub fn argument(&self, operand: &Operand) -> MatricesLaunch {
        let bounds = |own: &Bounds| CoordinateLaunch::new(wrapped(own.origin), own.size);
        MatricesLaunch::new(
            buffer(operand.view.handle),
            operand.quantizer(),
            wrapped(self.start),
            self.batch.argument(),
            self.free.argument(),
            self.depth.argument(),
            self.window.iter().map(bounds).collect(),
        )
    }
}

/// An operand and its [`Layout`] as the kernels see them.
#[derive(CubeType, CubeLaunch)]
pub struct Matrices {
    /// The elements.
    pub words: Box<[u32]>,
    /// What turns them into floats.
    pub quantizer: Quantizer,
    /// The place of index 0.
    pub start: usize,
    /// The axis of independent matrix products.
    pub batch: Axis,
    /// The axis that it shares with the result.
    pub free: Axis,
    /// The axis that is summed over.
    pub depth: Axis,
    /// The coordinates that can leave their bounds.
    pub window: Sequence<Coordinate>,
}

/// [`Bounds`] as the kernels see them.
#[derive(CubeType, CubeLaunch)]
pub struct Coordinate {
    /// The coordinate of index 0.
    pub origin: usize,
    /// The first coordinate that lies outside.
    pub size: usize,
}
