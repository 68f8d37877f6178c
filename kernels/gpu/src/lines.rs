//! Softmax, cross-entropy and the core of the normalization layers, forward and backward. A group of threads takes
//! each line, and reads it a few times, from the cache after the first.

use cubecl::prelude::*;
use cubecl::server::Handle;
use qat_expr::IGNORED_LABEL;
use qat_expr::chain::Folding;

use crate::chain::maximum;
use crate::gpu::{THREADS, buffer, launch};
use crate::group::{across, group_size, sum_across};
use crate::status::raise;
use crate::{CheckId, Gpu};

/// Up to this length, a line whose elements are not adjacent gets one thread, so that neighbours load together.
const SHORT: usize = 256;

/// A dense tensor as `[outer, length, inner]`, with lines along its middle axis.
#[derive(Clone, Copy, Debug)]
pub struct Lines {
    pub outer: usize,
    pub length: usize,
    pub inner: usize,
}

impl Lines {
    pub fn along(shape: &[usize], axis: usize) -> Self {
        Self { outer: shape[..axis].iter().product(), length: shape[axis], inner: shape[axis + 1..].iter().product() }
    }

    fn group(self) -> usize {
        if self.inner > 1 && self.length <= SHORT { 1 } else { group_size(self.length) }
    }

    fn cubes(self) -> usize {
        (self.outer * self.inner).div_ceil(THREADS / self.group())
    }

    fn argument(self) -> GeometryLaunch {
        GeometryLaunch::new(self.outer * self.inner, self.length, self.inner, self.group())
    }
}

impl Gpu {
    pub fn softmax(&self, lines: Lines, x: &Handle, y: &Handle, is_log: bool) {
        launch!(self, softmax, lines.cubes(), lines.argument(), buffer(x), buffer(y), is_log);
    }

    /// A label that is out of range raises `check`.
    pub fn cross_entropy(&self, lines: Lines, [logits, labels]: [&Handle; 2], losses: &Handle, check: CheckId) {
        let [logits, labels, losses, status] = [logits, labels, losses, &self.status].map(|handle| || buffer(handle));
        launch!(self, cross_entropy, lines.cubes(), lines.argument(), logits(), labels(), losses(), status(), check);
    }

    pub fn cross_entropy_backward(&self, lines: Lines, [logits, labels, dy]: [&Handle; 3], dx: &Handle) {
        let [logits, labels, dy, dx] = [logits, labels, dy, dx].map(|handle| || buffer(handle));
        launch!(self, cross_entropy_backward, lines.cubes(), lines.argument(), logits(), labels(), dy(), dx());
    }

    /// The outputs are the result, and the reciprocal of each line's deviation.
    pub fn standardize(&self, lines: Lines, x: &Handle, [y, inverse]: [&Handle; 2], center: bool, epsilon: f32) {
        let [x, y, inverse] = [x, y, inverse].map(|handle| || buffer(handle));
        launch!(self, standardize, lines.cubes(), lines.argument(), x(), y(), inverse(), epsilon, center);
    }

    pub fn standardize_backward(&self, lines: Lines, [dy, y, inverse]: [&Handle; 3], dx: &Handle, center: bool) {
        let [dy, y, inverse, dx] = [dy, y, inverse, dx].map(|handle| || buffer(handle));
        launch!(self, standardize_backward, lines.cubes(), lines.argument(), dy(), y(), inverse(), dx(), center);
    }
}

#[derive(CubeType, CubeLaunch)]
struct Geometry {
    count: usize,
    length: usize,
    inner: usize,
    group: usize,
}

/// A thread's part of its line: the elements from `first` to `end` in steps of `step`.
#[derive(CubeType)]
struct Share {
    line: usize,
    /// The line's first element.
    start: usize,
    first: usize,
    end: usize,
    step: usize,
    group: usize,
    /// The one thread that writes what the line has once.
    leads: bool,
}

#[cube]
fn share(geometry: &Geometry) -> Share {
    let (group, inner) = (geometry.group, geometry.inner);
    let (index, member) = (CUBE_POS * (THREADS / group) + UNIT_POS as usize / group, UNIT_POS as usize % group);
    // A thread past the last line gets no elements, but still meets the barriers.
    let exists = index < geometry.count;
    let line = select(exists, index, 0usize);
    let start = line / inner * geometry.length * inner + line % inner;
    let end = select(exists, start + geometry.length * inner, 0usize);
    Share { line, start, first: start + member * inner, end, step: group * inner, group, leads: exists & (member == 0) }
}

/// The line's maximum, and the sum of the exponentials once that is taken off.
#[cube]
fn exponential_sum(x: &[f32], share: &Share) -> (f32, f32) {
    let mut peak = x[share.start];
    for at in range_stepped(share.first, share.end, share.step) {
        peak = maximum(peak, x[at]);
    }
    peak = across(peak, UNIT_POS as usize % share.group, share.group, 1usize, Folding::Max);
    let mut sum = 0f32;
    for at in range_stepped(share.first, share.end, share.step) {
        sum += (x[at] - peak).exp();
    }
    (peak, sum_across(sum, share.group))
}

#[cube(launch, create_dummy_kernel)]
fn softmax(geometry: &Geometry, x: &[f32], y: &mut [f32], #[comptime] is_log: bool) {
    let share = share(geometry);
    let (peak, sum) = exponential_sum(x, &share);
    for at in range_stepped(share.first, share.end, share.step) {
        y[at] = if is_log { x[at] - peak - sum.ln() } else { (x[at] - peak).exp() / sum };
    }
}

#[cube(launch, create_dummy_kernel)]
fn cross_entropy(
    geometry: &Geometry,
    logits: &[f32],
    labels: &[i64],
    losses: &mut [f32],
    status: &mut [Atomic<u32>],
    check: u32,
) {
    let share = share(geometry);
    let (peak, sum) = exponential_sum(logits, &share);
    if share.leads {
        let label = labels[share.line];
        let mut loss = 0f32;
        if label >= 0 && label < i64::cast_from(geometry.length) {
            loss = sum.ln() - (logits[share.start + usize::cast_from(label) * geometry.inner] - peak);
        } else if label != IGNORED_LABEL {
            raise(status, check, label, 0i64);
        }
        losses[share.line] = loss;
    }
}

#[cube(launch, create_dummy_kernel)]
fn cross_entropy_backward(geometry: &Geometry, logits: &[f32], labels: &[i64], dy: &[f32], dx: &mut [f32]) {
    let share = share(geometry);
    let (peak, sum) = exponential_sum(logits, &share);
    let label = labels[share.line];
    let weight = select(label == IGNORED_LABEL, 0f32, dy[share.line]);
    let chosen = share.start + usize::cast_from(label) * geometry.inner;
    for at in range_stepped(share.first, share.end, share.step) {
        dx[at] = ((logits[at] - peak).exp() / sum - f32::cast_from(at == chosen)) * weight;
    }
}

/// The line's mean, or 0.
#[cube]
fn centre(x: &[f32], share: &Share, length: f32, #[comptime] center: bool) -> f32 {
    let mut sum = 0f32;
    if center {
        for at in range_stepped(share.first, share.end, share.step) {
            sum += x[at];
        }
        sum = sum_across(sum, share.group);
    }
    sum / length
}

#[cube(launch, create_dummy_kernel)]
fn standardize(
    geometry: &Geometry,
    x: &[f32],
    y: &mut [f32],
    inverse: &mut [f32],
    epsilon: f32,
    #[comptime] center: bool,
) {
    let (share, length) = (share(geometry), f32::cast_from(geometry.length));
    let mean = centre(x, &share, length, center);
    let mut squares = 0f32;
    for at in range_stepped(share.first, share.end, share.step) {
        squares += (x[at] - mean) * (x[at] - mean);
    }
    let deviation = (sum_across(squares, share.group) / length + epsilon).sqrt();
    for at in range_stepped(share.first, share.end, share.step) {
        y[at] = (x[at] - mean) / deviation;
    }
    if share.leads {
        inverse[share.line] = 1.0 / deviation;
    }
}

#[cube(launch, create_dummy_kernel)]
fn standardize_backward(
    geometry: &Geometry,
    dy: &[f32],
    y: &[f32],
    inverse: &[f32],
    dx: &mut [f32],
    #[comptime] center: bool,
) {
    let (share, length) = (share(geometry), f32::cast_from(geometry.length));
    let mean = centre(dy, &share, length, center);
    let mut products = 0f32;
    for at in range_stepped(share.first, share.end, share.step) {
        products += dy[at] * y[at];
    }
    let along_y = sum_across(products, share.group) / length;
    for at in range_stepped(share.first, share.end, share.step) {
        dx[at] = (dy[at] - mean - y[at] * along_y) * inverse[share.line];
    }
}
