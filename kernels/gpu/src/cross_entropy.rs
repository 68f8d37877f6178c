//! Softmax cross-entropy and its gradient, on rows of logits. A group of threads takes each row, and
//! reads it a few times, from the cache after the first.

use cubecl::prelude::*;
use cubecl::server::Handle;
use qat_expr::IGNORED_LABEL;
use qat_expr::chain::Folding;

use crate::float_bits::maximum;
use crate::gpu::{Gpu, THREADS, buffer, launch};
use crate::group::{across, group_size, sum_across};
use crate::guard::Guard;
use crate::status::{CheckId, raise};

impl Gpu {
    /// Computes the loss of each row of logits, which is 0 for the ignored label.
    /// A label that is out of range raises `check`.
    pub fn cross_entropy(
        &self,
        [rows, classes]: [usize; 2],
        [logits, labels]: [&Handle; 2],
        losses: &Handle,
        check: CheckId,
    ) {
        let group = group_size(classes);
        launch!(
            self,
            cross_entropy,
            rows.div_ceil(THREADS / group),
            RowsLaunch::new(rows, classes, group),
            buffer(logits),
            buffer(labels),
            buffer(losses),
            buffer(&self.status),
            check
        );
    }

    /// Computes the gradient of the logits from `dy`, that of each row's loss.
    pub fn cross_entropy_backward(
        &self,
        [rows, classes]: [usize; 2],
        [logits, labels, dy]: [&Handle; 3],
        dx: &Handle,
    ) {
        let group = group_size(classes);
        launch!(
            self,
            cross_entropy_backward,
            rows.div_ceil(THREADS / group),
            RowsLaunch::new(rows, classes, group),
            buffer(logits),
            buffer(labels),
            buffer(dy),
            buffer(dx)
        );
    }
}

/// The shape of the logits, and the number of threads that share a row.
#[derive(CubeType, CubeLaunch)]
struct Rows {
    count: usize,
    classes: usize,
    group: usize,
}

/// A thread's part of its row: the elements from `first` to `end`, a group apart.
#[derive(CubeType)]
struct Share {
    row: usize,
    /// The row's first element.
    start: usize,
    first: usize,
    end: usize,
    group: usize,
}

/// Finds this thread's part of its row.
#[cube]
fn share(rows: &Rows) -> Share {
    let group = rows.group;
    let index = CUBE_POS * (THREADS / group) + UNIT_POS as usize / group;
    // A thread past the last row gets no elements, but still meets the barriers.
    let exists = index < rows.count;
    let row = select(exists, index, 0usize);
    let start = row * rows.classes;
    Share {
        row,
        start,
        first: start + UNIT_POS as usize % group,
        end: select(exists, start + rows.classes, 0usize),
        group,
    }
}

/// The row's maximum, and the sum of the exponentials once that is taken off.
#[cube]
fn exponential_sum(x: &[f32], share: &Share) -> (f32, f32) {
    let mut peak = x[share.start];
    for at in range_stepped(share.first, share.end, share.group) {
        peak = maximum(peak, x[at]);
    }
    let member = share.first - share.start;
    peak = across(peak, member, share.group, 1usize, Folding::Max);
    let mut sum = 0f32;
    for at in range_stepped(share.first, share.end, share.group) {
        sum += (x[at] - peak).exp();
    }
    (peak, sum_across(sum, share.group))
}

/// The kernel for [`Gpu::cross_entropy`].
#[cube(launch, create_dummy_kernel)]
fn cross_entropy(
    rows: &Rows,
    logits: &[f32],
    labels: &[i64],
    losses: &mut [f32],
    status: &mut [Atomic<u32>],
    check: u32,
    guard: &mut Guard,
) {
    let share = share(rows);
    let (peak, sum) = exponential_sum(logits, &share);
    if share.first == share.start && share.first < share.end {
        let label = labels[share.row];
        let mut loss = 0f32;
        if label >= 0 && label < i64::cast_from(rows.classes) {
            loss = sum.ln() - (logits[share.start + usize::cast_from(label)] - peak);
        } else if label != IGNORED_LABEL {
            raise(status, check, label, 0i64);
        }
        losses[share.row] = loss;
    }
    guard.check_accesses();
}

/// The kernel for [`Gpu::cross_entropy_backward`].
#[cube(launch, create_dummy_kernel)]
fn cross_entropy_backward(
    rows: &Rows,
    logits: &[f32],
    labels: &[i64],
    dy: &[f32],
    dx: &mut [f32],
    guard: &mut Guard,
) {
    let share = share(rows);
    let (peak, sum) = exponential_sum(logits, &share);
    let label = labels[share.row];
    let weight = select(label == IGNORED_LABEL, 0f32, dy[share.row]);
    let chosen = share.start + usize::cast_from(label);
    for at in range_stepped(share.first, share.end, share.group) {
        dx[at] = ((logits[at] - peak).exp() / sum - f32::cast_from(at == chosen)) * weight;
    }
    guard.check_accesses();
}
