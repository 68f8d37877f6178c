//! A product with few rows or columns, such as a depthwise convolution. A group of threads takes each result.

use cubecl::prelude::*;

use super::axes::{Axes, COLUMNS, Geometry, Operands, OperandsLaunch, ROWS, size};
use crate::Gpu;
use crate::divisor::{Divisor, by};
use crate::gpu::{THREADS, launch};
use crate::group::sum_across;

impl Gpu {
    pub(super) fn direct_product(
        &self,
        geometry: &Geometry,
        operands: impl Fn() -> OperandsLaunch,
        cubes: usize,
        group: usize,
    ) {
        let [rows, columns] = [ROWS, COLUMNS].map(|axis| move || by(size(&geometry.axes[axis])));
        launch!(self, direct, cubes, geometry.argument(), operands(), rows(), columns(), by(group), group > 1);
    }
}

#[cube(launch, create_dummy_kernel)]
fn direct(
    axes: &Axes,
    operands: &mut Operands,
    rows: &Divisor,
    columns: &Divisor,
    group: &Divisor,
    #[comptime] is_shared: bool,
) {
    let (own, member) = group.div_mod(UNIT_POS as usize);
    let (rest, column) = columns.div_mod(CUBE_POS / operands.splits * group.div(THREADS) + own);
    let (batch, row) = rows.div_mod(rest);
    let (batch, row, column) = (axes.batch.locate(batch), axes.rows.locate(row), axes.columns.locate(column));

    let start = CUBE_POS % operands.splits * operands.share;
    let mut sum = 0f32;
    for index in range_stepped(start + member, min(start + operands.share, axes.depth.size), group.value) {
        let depth = axes.depth.locate(index);
        sum += operands.load_a(axes, &batch, &row, &depth) * operands.load_b(axes, &batch, &column, &depth);
    }
    if is_shared {
        sum = sum_across(sum, group.value);
    }
    if member == 0 {
        operands.store(axes, &batch, &row, &column, sum);
    }
}
