//! A GEMM with few rows or columns, such as a depthwise convolution. A group of threads takes
//! each result.

use cubecl::prelude::*;

use super::axes::{Axes, COLUMNS, GemmOperands, GemmOperandsLaunch, Geometry, ROWS, size};
use crate::divisor::{Divisor, by};
use crate::gpu::{Gpu, THREADS, launch};
use crate::group::sum_across;

impl Gpu {
    /// Launches the GEMM with `group` threads for each result.
    pub(super) fn direct_gemm(
        &self,
        geometry: &Geometry,
        operands: impl Fn() -> GemmOperandsLaunch,
        cubes: usize,
        group: usize,
    ) {
        let [rows, columns] = [ROWS, COLUMNS].map(|axis| move || by(size(&geometry.axes[axis])));
        launch!(
            self,
            direct,
            cubes,
            geometry.argument(),
            operands(),
            rows(),
            columns(),
            by(group),
            group > 1
        );
    }
}

/// The kernel, in which each thread of a group takes every `group`th term of its result.
#[cube(launch, create_dummy_kernel)]
fn direct(
    axes: &Axes,
    operands: &mut GemmOperands,
    rows: &Divisor,
    columns: &Divisor,
    group: &Divisor,
    #[comptime] is_shared: bool,
) {
    let (own, member) = group.div_mod(UNIT_POS as usize);
    let (rest, column) = columns.div_mod(CUBE_POS / operands.splits * group.div(THREADS) + own);
    let (batch, row) = rows.div_mod(rest);
    let batch = axes.batch.locate(batch);
    let row = axes.rows.locate(row);
    let column = axes.columns.locate(column);

    let start = CUBE_POS % operands.splits * operands.share;
    let mut sum = 0f32;
    for index in range_stepped(
        start + member,
        min(start + operands.share, axes.depth.size),
        group.value,
    ) {
        let depth = axes.depth.locate(index);
        sum += operands.load_a(axes, &batch, &row, &depth)
            * operands.load_b(axes, &batch, &column, &depth);
    }
    if is_shared {
        sum = sum_across(sum, group.value);
    }
    if member == 0 {
        operands.store(axes, &batch, &row, &column, sum);
    }
}
