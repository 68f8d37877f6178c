//! One task of a product: a block of rows, one register tile wide.

use std::hint::black_box;

use super::pack::{pack, prefetch_lines, unpack};
use super::{Block, Product, SharedOutput, TILE_ROWS};
use crate::scratch::Scratch;
use crate::simd::{MAX_LANES, Vector, multiversion, prefetch};

/// The depth of one packed panel, which should stay in L1: 32 KB with AVX-512.
const PANEL_DEPTH: usize = 128;

/// A left operand up to this size stays in L2, where prefetching it only costs time.
const CACHED_FLOATS: usize = 1 << 18;

/// Just under the nine taps of a 3x3 kernel, so that every channel is touched.
const LEFT_PREFETCH_STEP: usize = 8;

multiversion! {
    /// The product has passed `check_bounds` against this output.
    pub(super) fn compute<V>(product: &Product, block: &Block, output: &SharedOutput) {
        match block.columns.len().div_ceil(V::LANES).min(V::TILE_VECTORS) {
            1 => compute_tiles::<V, 1>(product, block, output),
            2 => compute_tiles::<V, 2>(product, block, output),
            3 => compute_tiles::<V, 3>(product, block, output),
            _ => compute_tiles::<V, 4>(product, block, output),
        }
    }
}

#[inline(always)]
fn compute_tiles<V: Vector, const WIDTH: usize>(product: &Product, block: &Block, output: &SharedOutput) {
    let Product { left, right_layout, output_layout, .. } = product;
    let columns = block.columns.len();
    let rows = &left.rows[block.rows.clone()];
    let output_rows = &output_layout.lines[block.rows.clone()];
    let left_data = left.data.as_ptr().wrapping_add(block.group * left.group_stride);
    let right = product.right.get(right_layout.start(block)..).unwrap_or_default();
    let output = output.0.wrapping_add(output_layout.start(block));

    // Even an empty product takes one pass, which writes the bias.
    let depth = left.depth.len();
    let step = depth.div_ceil(depth.div_ceil(PANEL_DEPTH).max(1)).max(1).next_multiple_of(MAX_LANES);
    let passes = depth.div_ceil(step).max(1);

    let mut scratch = Scratch::new((step + rows.len().next_multiple_of(TILE_ROWS)) * WIDTH * V::LANES);
    let (panel, sums) = V::view(&mut scratch).as_chunks_mut::<WIDTH>().0.split_at_mut(step);
    let mut bias = [V::zero(); WIDTH];
    if let Some(values) = product.bias {
        let values = &values[block.group * product.columns..][block.columns.clone()];
        for (index, vector) in bias.iter_mut().enumerate() {
            *vector = V::load(&values[index * V::LANES..]);
        }
    }

    for pass in 0..passes {
        let range = pass * step..depth.min((pass + 1) * step);
        pack(right, &right_layout.lines[range.clone()], columns, right_layout.column_stride, panel);
        let writes_output = pass + 1 == passes && output_layout.column_stride == 1;
        // Hiding the length stops the compiler from working it out again on each turn of the innermost loop.
        let offsets = black_box(&left.depth[range.clone()]);
        let panel = &panel[..offsets.len()];

        // The tiles share out the prefetching of what comes next: another panel, or the output.
        let (next, next_lines, next_stride) = if pass + 1 < passes {
            (right.as_ptr(), &right_layout.lines[range.end..depth.min(range.end + step)], right_layout.column_stride)
        } else {
            (output.cast_const(), output_rows, output_layout.column_stride)
        };
        let tiles = sums.as_chunks_mut::<TILE_ROWS>().0;
        let mut shares = next_lines.chunks(next_lines.len().div_ceil(tiles.len()));
        let mut fetched = usize::MAX;
        for (index, saved) in tiles.iter_mut().enumerate() {
            prefetch_lines(next, shares.next().unwrap_or_default(), columns, next_stride, &mut fetched);
            // A short last tile repeats its last row.
            let row = |within: usize| (index * TILE_ROWS + within).min(rows.len() - 1);
            let starts = std::array::from_fn(|within| left_data.wrapping_add(rows[row(within)]));
            // Hardware prefetchers do not follow the left operand's jumps from channel to channel.
            if left.data.len() > CACHED_FLOATS {
                let ahead = left_data.wrapping_add(rows[row(3 * TILE_ROWS)]);
                offsets.iter().step_by(LEFT_PREFETCH_STEP).for_each(|&offset| prefetch(ahead.wrapping_add(offset)));
            }
            let initial = if pass == 0 { [bias; TILE_ROWS] } else { *saved };
            // SAFETY: `check_bounds` covered every row's offset plus every depth's offset.
            let tile = unsafe { accumulate(initial, starts, offsets, panel) };
            if !writes_output {
                *saved = tile;
                continue;
            }
            for (within, vectors) in tile.into_iter().enumerate() {
                let line = output_rows[row(within)];
                for (vector, sum) in vectors.into_iter().enumerate() {
                    let count = if vector + 1 < WIDTH { V::LANES } else { columns - vector * V::LANES };
                    // SAFETY: these elements are in bounds, and belong to this block.
                    unsafe { sum.write(output.add(line + vector * V::LANES), count) };
                }
            }
        }
    }
    if output_layout.column_stride != 1 {
        // SAFETY: these elements are in bounds, and belong to this block.
        unsafe { unpack(sums, output_rows, columns, output_layout.column_stride, output) };
    }
}

/// The micro-kernel: adds `rows[row][depth[k]] * panel[k]` to each row of the tile, for every `k`.
///
/// # Safety
/// Every row can be read at every offset in `depth`.
#[inline(always)]
unsafe fn accumulate<V: Vector, const WIDTH: usize>(
    mut tile: [[V; WIDTH]; TILE_ROWS],
    rows: [*const f32; TILE_ROWS],
    depth: &[usize],
    panel: &[[V; WIDTH]],
) -> [[V; WIDTH]; TILE_ROWS] {
    for (&offset, &right) in depth.iter().zip(panel) {
        for row in 0..TILE_ROWS {
            // SAFETY: the caller vouches for it.
            let left = V::splat(unsafe { *rows[row].add(offset) });
            for vector in 0..WIDTH {
                tile[row][vector] = left.multiply_add(right[vector], tile[row][vector]);
            }
        }
    }
    tile
}
