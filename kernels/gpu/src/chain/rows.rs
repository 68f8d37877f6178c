//! A chain that reduces rows, as softmax and normalization do, in one launch.
//!
//! A group of threads takes each row. It goes along the row once for each reduction and once more for
//! the results, and finds it in the cache after the first time.

use cubecl::prelude::*;
use qat_expr::chain::{Folding, Function, Store};
use qat_expr::dense_strides;

use super::tensors::StoreMode;
use super::{BoundChain, ChainCode, Raw, Tensors};
use crate::axes::{Axis, Dimensions, dimension};
use crate::gpu::{Gpu, THREADS, launch};
use crate::group::{across_run, combine};
use crate::guard::Guard;
use crate::instructions::WARP;
use crate::view::row_major;

/// The most turns that one warp takes over a row. A longer row gets a whole cube.
const MAX_WARP_TURNS: usize = 16;

impl Gpu {
    /// Launches a chain that has row axes, if it still reduces or stores rows. Returns whether it does.
    pub(super) fn rows(&self, bound: &BoundChain) -> bool {
        let chain = bound.chain;
        let row_shape = chain.row_shape();
        let strides = dense_strides(&row_shape, &row_major(row_shape.len()));
        let axes = bound.order.iter();
        let rows: Dimensions = axes
            .map(|&axis| dimension(row_shape[axis], strides[axis]))
            .collect();
        let length = bound.count() / rows.size();
        let code = ChainCode::new(bound, length, self.traits.instructions);
        let stores_rows = chain.writes.iter().any(|own| own.store == Store::PerRow);
        if code.expression.reductions().is_empty() && !stores_rows {
            return false;
        }
        let loads = length / code.width;
        let group = if loads > WARP * MAX_WARP_TURNS {
            THREADS
        } else {
            // Few sizes keep the variants few.
            if loads > WARP { WARP } else { WARP / 4 }
        };
        launch!(
            self,
            along_rows,
            rows.size().div_ceil(THREADS / group),
            self.tensors(bound, Raw::None, &code),
            rows.argument(),
            length,
            f32::NEG_INFINITY,
            group,
            code.clone()
        );
        true
    }
}

/// The kernel. `rows` gives the place of each row among the results that have one number for it.
#[cube(launch, create_dummy_kernel)]
fn along_rows(
    tensors: &mut Tensors,
    rows: &Axis,
    length: usize,
    lowest: f32,
    #[comptime] group: usize,
    #[comptime] code: ChainCode,
    guard: &mut Guard,
) {
    let width = comptime!(code.width);
    let row = CUBE_POS * comptime!(THREADS / group) + UNIT_POS as usize / group;
    let first = UNIT_POS as usize % group * width;
    // A thread past the last row gets no elements, but still meets the barriers.
    let end = select(row < rows.size, length, 0usize);
    let step = comptime!(group * width);
    let no_raw = Sequence::<f32>::new();

    let mut results = Sequence::<f32>::new();
    #[unroll]
    for index in 0..comptime!(code.expression.reductions().len()) {
        let reduction = comptime!(code.expression.reductions()[index]);
        let argument = comptime!(reduction.1);
        let is_sum = comptime!(reduction.0 == Function::RowSum);
        let folding = comptime!(if is_sum { Folding::Sum } else { Folding::Max });
        let mut total = lowest;
        if is_sum {
            total = 0f32;
        }
        for at in range_stepped(first, end, step) {
            let earlier = comptime!(code.up_to(argument));
            let values = tensors.run(row * length + at, true, &no_raw, &results, earlier);
            #[unroll]
            for lane in 0..width {
                total = combine(
                    total,
                    values[comptime!(argument * width + lane)].float,
                    folding,
                );
            }
        }
        let instructions = comptime!(code.expression.instructions);
        results.push(across_run(total, group, folding, instructions));
    }

    for start in range_stepped(0usize, length, step) {
        let at = start + first;
        let all = comptime!(code.clone());
        let values = tensors.run(row * length + at, at < end, &no_raw, &results, all);
        #[unroll]
        for write in 0..comptime!(code.writes.len()) {
            if comptime!(code.writes[write].1 == StoreMode::PerRow) {
                let value = values[comptime!(code.writes[write].0 * width)].float;
                if at == 0 && at < end {
                    let output = tensors.outputs.index_mut(write);
                    output.store_float(rows.offset(row), value);
                }
            }
        }
    }
    guard.check_accesses();
}
