//! The positions of the largest or smallest elements of each line, by a merge sort that keeps
//! equals in their order.

use cubecl::prelude::*;
use cubecl::server::Handle;
use qat_expr::chain::Kind;

use crate::chain::{load_at, widen};
use crate::float_bits::is_nan;
use crate::gpu::{Gpu, THREADS, buffer, launch};
use crate::guard::Guard;
use crate::lines::Lines;
use crate::view::Storage;

impl Gpu {
    /// Writes the positions of the `count` largest or smallest elements of each line, in their
    /// order. `indices` has `count` in the place of `lines.length`. NaN is the largest float.
    pub fn top_k(
        &self,
        lines: Lines,
        x: &Handle,
        kind: Kind,
        is_largest: bool,
        count: usize,
        indices: &Handle,
    ) {
        let Lines {
            outer,
            length,
            inner,
        } = lines;
        let total = outer * length * inner;
        // Each pass doubles the sorted runs, from one of these buffers into the other. The last
        // writes the result.
        let orders = [(); 2].map(|()| self.client.empty(8 * total));
        let passes = length.next_power_of_two().ilog2().max(1) as usize;
        for pass in 0..passes {
            let (kept, to) = if pass + 1 == passes {
                (count, indices)
            } else {
                (length, &orders[(pass + 1) % 2])
            };
            let [x, from, to] = [x, &orders[pass % 2], to].map(|handle| || buffer(handle));
            let round = || RoundLaunch::new(total, length, inner, 1 << pass, kept);
            launch!(
                self,
                merge,
                total.div_ceil(THREADS),
                x(),
                from(),
                to(),
                round(),
                kind,
                is_largest
            );
        }
    }
}

/// The sizes for one pass of the merge sort.
#[derive(CubeType, CubeLaunch)]
struct Round {
    /// The number of elements in all lines.
    total: usize,
    length: usize,
    inner: usize,
    /// The length of the runs that are in order.
    run: usize,
    /// How many places of each line are written.
    kept: usize,
}

/// An integer that is less for an element that comes earlier.
#[cube]
fn key(x: &[u32], at: usize, #[comptime] kind: Kind, #[comptime] is_largest: bool) -> i64 {
    let value = load_at(x, at, comptime!(Storage::plain(kind)));
    let mut key = value.int;
    if comptime!(kind != Kind::Int) {
        let bits = u32::reinterpret(value.float);
        let magnitude = widen(bits << 1);
        key = select(
            is_nan(value.float),
            1i64 << 32,
            select(bits >> 31 != 0, -magnitude, magnitude),
        );
    }
    if is_largest { !key } else { key }
}

/// Merges each pair of runs. Each element finds its place in the merged run by a binary search in
/// the other run.
#[cube(launch, create_dummy_kernel)]
fn merge(
    x: &[u32],
    from: &[i64],
    to: &mut [i64],
    round: &Round,
    #[comptime] kind: Kind,
    #[comptime] is_largest: bool,
    guard: &mut Guard,
) {
    let own = CUBE_POS * THREADS + UNIT_POS as usize;
    if own < round.total {
        let inner = round.inner;
        let run = round.run;
        let outer = own / inner / round.length;
        let place = own / inner % round.length;
        let within = own % inner;
        let start = outer * round.length * inner + within;
        let index = select(run == 1, place, usize::cast_from(from[own]));
        let own_key = key(x, start + index * inner, kind, is_largest);

        let other_start = min(((place / run) ^ 1) * run, round.length);
        let mut low = other_start;
        let mut high = min(other_start + run, round.length);
        while low < high {
            let middle = (low + high) / 2;
            let other = select(
                run == 1,
                middle,
                usize::cast_from(from[start + middle * inner]),
            );
            let other_key = key(x, start + other * inner, kind, is_largest);
            if other_key < own_key || (other_key == own_key && other < index) {
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        let new_place = place / (2 * run) * 2 * run + place % run + low - other_start;
        if new_place < round.kept {
            to[(outer * round.kept + new_place) * inner + within] = i64::cast_from(index);
        }
    }
    guard.check_accesses();
}
