//! Softmax, cross-entropy and the core of the normalization layers, forward and backward. A group
//! of threads takes each line, and reads it a few times, from the cache after the first.

use cubecl::prelude::*;
use cubecl::server::Handle;
use qat_expr::IGNORED_LABEL;
use qat_expr::chain::Folding;

use crate::float_bits::maximum;
use crate::gpu::{Gpu, THREADS, buffer, launch};
use crate::group::{across, group_size, sum_across};
use crate::status::{CheckId, raise};

/// Up to this length, a line whose elements are not adjacent gets one thread, so that neighbours
/// load together.
const MAX_SHORT_LENGTH: usize = 256;

/// A dense tensor as `[outer, length, inner]`, with lines along its middle axis.
#[derive(Clone, Copy, Debug)]
pub struct Lines {
    /// The product of the sizes before the axis.
    pub outer: usize,
    /// The number of elements in a line.
    pub length: usize,
    /// The product of the sizes after the axis, which is the distance between a line's elements.
    pub inner: usize,
}

impl Lines {
    /// The lines along one axis of a shape.
    pub fn along(shape: &[usize], axis: usize) -> Self {
        Self {
            outer: shape[..axis].iter().product(),
            length: shape[axis],
            inner: shape[axis + 1..].iter().product(),
        }
    }

    /// The number of threads that share a line.
    fn group(self) -> usize {
        if self.inner > 1 && self.length <= MAX_SHORT_LENGTH {
            1
        } else {
            group_size(self.length)
        }
    }

    /// The number of cubes that all lines need.
    fn cubes(self) -> usize {
        (self.outer * self.inner).div_ceil(THREADS / self.group())
    }

    fn argument(self) -> LineShapeLaunch {
        LineShapeLaunch::new(
            self.outer * self.inner,
            self.length,
            self.inner,
            self.group(),
        )
    }
}

impl Gpu {
    /// Computes the softmax of each line, or its logarithm.
    pub fn softmax(&self, lines: Lines, x: &Handle, y: &Handle, is_log: bool) {
        launch!(
            self,
            softmax,
            lines.cubes(),
            lines.argument(),
            buffer(x),
            buffer(y),
            is_log
        );
    }

    /// Computes the loss of each line of logits, which is 0 for the ignored label.
    /// A label that is out of range raises `check`.
    pub fn cross_entropy(
        &self,
        lines: Lines,
        [logits, labels]: [&Handle; 2],
        losses: &Handle,
        check: CheckId,
    ) {
        let [logits, labels, losses, status] =
            [logits, labels, losses, &self.status].map(|handle| || buffer(handle));
        launch!(
            self,
            cross_entropy,
            lines.cubes(),
            lines.argument(),
            logits(),
            labels(),
            losses(),
            status(),
            check
        );
    }

    /// Computes the gradient of the logits from `dy`, that of each line's loss.
    pub fn cross_entropy_backward(
        &self,
        lines: Lines,
        [logits, labels, dy]: [&Handle; 3],
        dx: &Handle,
    ) {
        let [logits, labels, dy, dx] = [logits, labels, dy, dx].map(|handle| || buffer(handle));
        launch!(
            self,
            cross_entropy_backward,
            lines.cubes(),
            lines.argument(),
            logits(),
            labels(),
            dy(),
            dx()
        );
    }

    /// Divides each line by its standard deviation, and writes the reciprocal of that to `inverse`.
    /// With `center`, the line's mean is taken off first.
    pub fn standardize(
        &self,
        lines: Lines,
        x: &Handle,
        [y, inverse]: [&Handle; 2],
        center: bool,
        epsilon: f32,
    ) {
        let [x, y, inverse] = [x, y, inverse].map(|handle| || buffer(handle));
        launch!(
            self,
            standardize,
            lines.cubes(),
            lines.argument(),
            x(),
            y(),
            inverse(),
            epsilon,
            center
        );
    }

    /// Computes the gradient of [`Gpu::standardize`]'s input from `dy` and both its outputs.
    pub fn standardize_backward(
        &self,
        lines: Lines,
        [dy, y, inverse]: [&Handle; 3],
        dx: &Handle,
        center: bool,
    ) {
        let [dy, y, inverse, dx] = [dy, y, inverse, dx].map(|handle| || buffer(handle));
        launch!(
            self,
            standardize_backward,
            lines.cubes(),
            lines.argument(),
            dy(),
            y(),
            inverse(),
            dx(),
            center
        );
    }
}

/// The [`Lines`] as a kernel sees them.
#[derive(CubeType, CubeLaunch)]
struct LineShape {
    /// The number of lines.
    count: usize,
    length: usize,
    inner: usize,
    /// The number of threads that share a line.
    group: usize,
}

/// A thread's part of its line: the elements from `first` to `end` in steps of `step`.
#[derive(CubeType)]
struct Share {
    /// The index of the line.
    line: usize,
    /// The line's first element.
    start: usize,
    first: usize,
    end: usize,
    step: usize,
    group: usize,
    /// Whether this is the one thread that writes what the line has once.
    leads: bool,
}

/// Finds this thread's part of its line.
#[cube]
fn share(shape: &LineShape) -> Share {
    let group = shape.group;
    let inner = shape.inner;
    let index = CUBE_POS * (THREADS / group) + UNIT_POS as usize / group;
    let member = UNIT_POS as usize % group;
    // A thread past the last line gets no elements, but still meets the barriers.
    let exists = index < shape.count;
    let line = select(exists, index, 0usize);
    let start = line / inner * shape.length * inner + line % inner;
    let end = select(exists, start + shape.length * inner, 0usize);
    Share {
        line,
        start,
        first: start + member * inner,
        end,
        step: group * inner,
        group,
        leads: exists & (member == 0),
    }
}

/// The line's maximum, and the sum of the exponentials once that is taken off.
#[cube]
fn exponential_sum(x: &[f32], share: &Share) -> (f32, f32) {
    let mut peak = x[share.start];
    for at in range_stepped(share.first, share.end, share.step) {
        peak = maximum(peak, x[at]);
    }
    peak = across(
        peak,
        UNIT_POS as usize % share.group,
        share.group,
        1usize,
        Folding::Max,
    );
    let mut sum = 0f32;
    for at in range_stepped(share.first, share.end, share.step) {
        sum += (x[at] - peak).exp();
    }
    (peak, sum_across(sum, share.group))
}

/// The kernel for [`Gpu::softmax`].
#[cube(launch, create_dummy_kernel)]
fn softmax(shape: &LineShape, x: &[f32], y: &mut [f32], #[comptime] is_log: bool) {
    let share = share(shape);
    let (peak, sum) = exponential_sum(x, &share);
    for at in range_stepped(share.first, share.end, share.step) {
        y[at] = if is_log {
            x[at] - peak - sum.ln()
        } else {
            (x[at] - peak).exp() / sum
        };
    }
}

/// The kernel for [`Gpu::cross_entropy`].
#[cube(launch, create_dummy_kernel)]
fn cross_entropy(
    shape: &LineShape,
    logits: &[f32],
    labels: &[i64],
    losses: &mut [f32],
    status: &mut [Atomic<u32>],
    check: u32,
) {
    let share = share(shape);
    let (peak, sum) = exponential_sum(logits, &share);
    if share.leads {
        let label = labels[share.line];
        let mut loss = 0f32;
        if label >= 0 && label < i64::cast_from(shape.length) {
            loss = sum.ln() - (logits[share.start + usize::cast_from(label) * shape.inner] - peak);
        } else if label != IGNORED_LABEL {
            raise(status, check, label, 0i64);
        }
        losses[share.line] = loss;
    }
}

/// The kernel for [`Gpu::cross_entropy_backward`].
#[cube(launch, create_dummy_kernel)]
fn cross_entropy_backward(
    shape: &LineShape,
    logits: &[f32],
    labels: &[i64],
    dy: &[f32],
    dx: &mut [f32],
) {
    let share = share(shape);
    let (peak, sum) = exponential_sum(logits, &share);
    let label = labels[share.line];
    let weight = select(label == IGNORED_LABEL, 0f32, dy[share.line]);
    let chosen = share.start + usize::cast_from(label) * shape.inner;
    for at in range_stepped(share.first, share.end, share.step) {
        dx[at] = ((logits[at] - peak).exp() / sum - f32::cast_from(at == chosen)) * weight;
    }
}

/// The line's mean if `center` is set, and otherwise 0.
#[cube]
fn mean_or_zero(x: &[f32], share: &Share, length: f32, #[comptime] center: bool) -> f32 {
    let mut sum = 0f32;
    if center {
        for at in range_stepped(share.first, share.end, share.step) {
            sum += x[at];
        }
        sum = sum_across(sum, share.group);
    }
    sum / length
}

/// The kernel for [`Gpu::standardize`].
#[cube(launch, create_dummy_kernel)]
fn standardize(
    shape: &LineShape,
    x: &[f32],
    y: &mut [f32],
    inverse: &mut [f32],
    epsilon: f32,
    #[comptime] center: bool,
) {
    let share = share(shape);
    let length = f32::cast_from(shape.length);
    let mean = mean_or_zero(x, &share, length, center);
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

/// The kernel for [`Gpu::standardize_backward`].
#[cube(launch, create_dummy_kernel)]
fn standardize_backward(
    shape: &LineShape,
    dy: &[f32],
    y: &[f32],
    inverse: &[f32],
    dx: &mut [f32],
    #[comptime] center: bool,
) {
    let share = share(shape);
    let length = f32::cast_from(shape.length);
    let mean = mean_or_zero(dy, &share, length, center);
    let mut products = 0f32;
    for at in range_stepped(share.first, share.end, share.step) {
        products += dy[at] * y[at];
    }
    let along_y = sum_across(products, share.group) / length;
    for at in range_stepped(share.first, share.end, share.step) {
        dx[at] = (dy[at] - mean - y[at] * along_y) * inverse[share.line];
    }
}
