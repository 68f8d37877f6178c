//! Picking and updating slices by indices that come from the user's data.

use cubecl::prelude::*;
use cubecl::server::Handle;
use qat_expr::chain::{Function, Kind};

use crate::chain::{apply_pair, load_at, store_at};
use crate::divisor::{Divisor, by};
use crate::gpu::{Gpu, MAX_ITERATIONS, THREADS, buffer, launch};
use crate::guard::Guard;
use crate::lines::Lines;
use crate::status::{CheckId, raise};
use crate::view::Storage;

/// The most threads that share the rows of one line in a scatter. Each reads all indices, so more
/// would cost more than they save.
const MAX_OWNERS: usize = 256;

/// How [`Gpu::scatter`] updates a tensor.
#[derive(Clone, Copy, Debug)]
pub struct Scatter {
    /// The tensor, with its lines along the axis that the indices pick from.
    pub lines: Lines,
    /// The number of indices.
    pub indices: usize,
    /// The kind of the tensor's elements.
    pub kind: Kind,
    /// What combines an element with its update. `None` overwrites.
    pub function: Option<Function>,
}

impl Gpu {
    /// Copies the slices of `x` at `count` indices to `y`.
    /// `lines.inner` counts words. An index that is out of range raises `check`, here and in
    /// [`Gpu::scatter`].
    pub fn gather(
        &self,
        lines: Lines,
        [x, indices]: [&Handle; 2],
        count: usize,
        y: &Handle,
        check: CheckId,
    ) {
        let words = lines.outer * count * lines.inner;
        let [x, indices, y, status] = [x, indices, y, &self.status].map(|handle| || buffer(handle));
        let cubes = words.div_ceil(THREADS);
        launch!(
            self,
            gather,
            cubes,
            x(),
            indices(),
            y(),
            status(),
            check,
            words,
            by(count),
            lines.length,
            by(lines.inner)
        );
    }

    /// Applies the updates to `y` in the order of the indices.
    pub fn scatter(
        &self,
        scatter: Scatter,
        [indices, updates]: [&Handle; 2],
        y: &Handle,
        check: CheckId,
    ) {
        let Scatter {
            lines:
                Lines {
                    outer,
                    length,
                    inner,
                },
            indices: count,
            kind,
            function,
        } = scatter;
        let owners = (self.traits.threads / (outer * inner))
            .min(length)
            .min(MAX_OWNERS)
            .next_power_of_two();
        let [indices, updates, y, status] =
            [indices, updates, y, &self.status].map(|handle| || buffer(handle));
        for start in (0..count).step_by(MAX_ITERATIONS) {
            let work = || {
                ScatterWorkLaunch::new(
                    outer,
                    length,
                    inner,
                    owners,
                    count,
                    start,
                    count.min(start + MAX_ITERATIONS),
                )
            };
            let cubes = (outer * owners * inner).div_ceil(THREADS);
            launch!(
                self,
                scatter_in_order,
                cubes,
                indices(),
                updates(),
                y(),
                status(),
                check,
                work(),
                kind,
                function
            );
        }
    }

    /// Raises `check` unless all `count` integers lie in `0..=limit`.
    pub fn check_range(&self, values: &Handle, count: usize, limit: usize, check: CheckId) {
        launch!(
            self,
            check_range,
            count.div_ceil(THREADS),
            buffer(values),
            buffer(&self.status),
            check,
            count,
            limit
        );
    }
}

/// The position that an index picks. A negative index counts from the end, and a bad one raises
/// `check` and gives 0.
#[cube]
fn position(index: i64, length: usize, status: &mut [Atomic<u32>], check: u32) -> usize {
    let size = i64::cast_from(length);
    let mut position = select(index < 0, index + size, index);
    if position < 0 || position >= size {
        raise(status, check, index, 0i64);
        position = 0;
    }
    usize::cast_from(position)
}

/// The kernel for [`Gpu::gather`], with a thread for each word of the result.
#[cube(launch, create_dummy_kernel)]
fn gather(
    x: &[u32],
    indices: &[i64],
    y: &mut [u32],
    status: &mut [Atomic<u32>],
    check: u32,
    words: usize,
    count: &Divisor,
    length: usize,
    inner: &Divisor,
    guard: &mut Guard,
) {
    let own = CUBE_POS * THREADS + UNIT_POS as usize;
    if own < words {
        let (slice, within) = inner.div_mod(own);
        let (outer, index) = count.div_mod(slice);
        y[own] = x[(outer * length + position(indices[index], length, status, check))
            * inner.value
            + within];
    }
    guard.check_accesses();
}

/// The sizes for one launch of a scatter.
#[derive(CubeType, CubeLaunch)]
struct ScatterWork {
    outer: usize,
    length: usize,
    inner: usize,
    /// The number of threads that share the rows of a line: a power of two.
    owners: usize,
    /// The number of all indices.
    count: usize,
    /// The first index that this launch applies.
    start: usize,
    /// The index after its last.
    end: usize,
}

/// The kernel for [`Gpu::scatter`].
/// Each element has one thread that owns it, so there are no atomics, and sums have a fixed order.
#[cube(launch, create_dummy_kernel)]
fn scatter_in_order(
    indices: &[i64],
    updates: &[u32],
    y: &mut [u32],
    status: &mut [Atomic<u32>],
    check: u32,
    work: &ScatterWork,
    #[comptime] kind: Kind,
    #[comptime] function: Option<Function>,
    guard: &mut Guard,
) {
    let own = CUBE_POS * THREADS + UNIT_POS as usize;
    let within = own % work.inner;
    let rest = own / work.inner;
    let owner = rest % work.owners;
    let outer = rest / work.owners;
    if outer < work.outer {
        for index in range(work.start, work.end) {
            let row = position(indices[index], work.length, status, check);
            if row & (work.owners - 1) == owner {
                let at = (outer * work.length + row) * work.inner + within;
                let storage = comptime!(Storage::plain(kind));
                let from = (outer * work.count + index) * work.inner + within;
                let update = load_at(updates, from, storage);
                if comptime!(function.is_some()) {
                    let value = apply_pair(
                        load_at(&*y, at, storage),
                        update,
                        comptime!(function.unwrap()),
                        kind,
                    );
                    store_at(y, at, value, storage);
                } else {
                    store_at(y, at, update, storage);
                }
            }
        }
    }
    guard.check_accesses();
}

/// The kernel for [`Gpu::check_range`], with a thread for each value.
#[cube(launch, create_dummy_kernel)]
fn check_range(
    values: &[i64],
    status: &mut [Atomic<u32>],
    check: u32,
    count: usize,
    limit: usize,
    guard: &mut Guard,
) {
    let own = CUBE_POS * THREADS + UNIT_POS as usize;
    if own < count && (values[own] < 0 || values[own] > i64::cast_from(limit)) {
        raise(status, check, values[own], 0i64);
    }
    guard.check_accesses();
}
