//! AdamW, SGD and the gradients' norm, over all the parameters that lie in the same buffers in one
//! launch.

use cubecl::prelude::*;
use cubecl::server::Handle;
use qat_expr::{Parameter, Update};

use crate::float_bits::{is_finite, maximum, minimum};
use crate::gpu::{Gpu, THREADS, buffer, launch};
use crate::group::sum_across;
use crate::guard::Guard;
use crate::status::{CheckId, is_raised, raise};

/// The most elements in a piece, which is the part of a parameter that one cube takes.
const MAX_PIECE_LENGTH: usize = 8 * THREADS;

/// The length of the series in [`one_minus_exp`], which is enough for float32 where it is used.
const SERIES_TERMS: usize = 6;

// The positions of the words in a piece's row of the table. The first four words say where its
// gradient, value and two moments start.
const LENGTH: usize = 4;
const PARAMETER: usize = 5;
const DECAY: usize = 6;
const IS_SCALE: usize = 7;
const MIN_SCALE: usize = 8;
const MAX_SCALE: usize = 9;
const RATE_FACTOR: usize = 10;
/// The number of words in a row.
const ROW: usize = 11;

/// Where one parameter's tensors lie, each in the buffer of its sort.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Span {
    /// The parameter's number, which a fault reports.
    pub parameter: usize,
    /// The first element of the gradient, of the value, and of each tensor of the optimizer's
    /// state.
    pub starts: [usize; 4],
    /// The number of elements in each of those.
    pub length: usize,
}

/// A table on the device that tells each cube its piece of a parameter.
#[derive(Clone)]
pub struct Pieces {
    table: Handle,
    /// The number of pieces.
    pub count: usize,
}

impl Gpu {
    /// Uploads the table. Without `parameters`, it serves only [`Gpu::sum_of_squares`].
    pub fn pieces(&self, spans: &[Span], parameters: &[Parameter]) -> Pieces {
        let mut table: Vec<u32> = Vec::new();
        for span in spans {
            let parameter = parameters.get(span.parameter);
            let decay = parameter.map_or(0.0, |parameter| parameter.weight_decay);
            let factor = parameter.map_or(1.0, |parameter| parameter.rate_factor);
            let range = parameter.and_then(|parameter| parameter.scale_range);
            let (min_scale, max_scale) = range.unwrap_or_default();
            for first in (0..span.length).step_by(MAX_PIECE_LENGTH) {
                table.extend(span.starts.map(|start| (start + first) as u32));
                table.extend([
                    MAX_PIECE_LENGTH.min(span.length - first) as u32,
                    span.parameter as u32,
                    decay.to_bits(),
                ]);
                table.extend([
                    range.is_some().into(),
                    min_scale.to_bits(),
                    max_scale.to_bits(),
                    factor.to_bits(),
                ]);
            }
        }
        Pieces {
            table: self.client.create_from_slice(bytemuck::cast_slice(&table)),
            count: table.len() / ROW,
        }
    }

    /// Writes a sum for each piece into `sums`, from `first` on. A gradient that is not finite
    /// raises `check`, with its parameter and its bits.
    pub fn sum_of_squares(
        &self,
        pieces: &Pieces,
        gradients: &Handle,
        sums: &Handle,
        first: usize,
        check: CheckId,
    ) {
        let [table, gradients, sums, status] =
            [&pieces.table, gradients, sums, &self.status].map(|h| || buffer(h));
        launch!(
            self,
            sum_of_squares,
            pieces.count,
            table(),
            gradients(),
            sums(),
            status(),
            check,
            pieces.count,
            first
        );
    }

    /// Updates in place, unless there has been a fault. `scalars` are the learning rate, the step
    /// and the gradients' factor; `tensors` the gradients, the values and the state.
    pub fn update(
        &self,
        update: &Update,
        pieces: &Pieces,
        scalars: [&Handle; 3],
        tensors: &[&Handle],
    ) {
        let settings = update.settings;
        // Without bias correction, `beta^step` must be 0, which a hugely negative logarithm gives.
        let logarithm = |beta: f32| {
            if settings.corrects_bias {
                f64::from(beta).ln().max(-1e30) as f32
            } else {
                -1e30
            }
        };
        let rule = || {
            let [rate, step, factor] = scalars.map(buffer);
            let [log1, log2] = [settings.beta1, settings.beta2].map(logarithm);
            let first = if update.is_adamw {
                settings.beta1
            } else {
                settings.momentum
            };
            RuleLaunch::new(
                rate,
                step,
                factor,
                first,
                settings.beta2,
                log1,
                log2,
                settings.epsilon,
                settings.decays_last.into(),
            )
        };
        let state = || tensors[1..].iter().map(|handle| buffer(handle)).collect();
        let [table, gradients, status] =
            [&pieces.table, tensors[0], &self.status].map(|handle| || buffer(handle));
        launch!(
            self,
            apply,
            pieces.count,
            table(),
            gradients(),
            state(),
            status(),
            rule(),
            pieces.count,
            update.is_adamw
        );
    }
}

/// The kernel for [`Gpu::sum_of_squares`], with a cube for each piece.
#[cube(launch, create_dummy_kernel)]
fn sum_of_squares(
    table: &[u32],
    gradients: &[f32],
    sums: &mut [f32],
    status: &mut [Atomic<u32>],
    check: u32,
    count: usize,
    first: usize,
    guard: &mut Guard,
) {
    let row = min(CUBE_POS, count - 1) * ROW;
    let mut sum = 0f32;
    let mut worst = 0f32;
    for at in range_stepped(UNIT_POS, table[row + LENGTH], THREADS as u32) {
        let gradient = gradients[(table[row] + at) as usize];
        sum += gradient * gradient;
        worst = select(is_finite(gradient), worst, gradient);
    }
    if !is_finite(worst) {
        raise(
            status,
            check,
            i64::cast_from(table[row + PARAMETER]),
            i64::cast_from(u32::reinterpret(worst)),
        );
    }
    sum = sum_across(sum, THREADS);
    if UNIT_POS == 0 && CUBE_POS < count {
        sums[first + CUBE_POS] = sum;
    }
    guard.check_accesses();
}

/// The optimizer's settings, and the buffers with the numbers that change from step to step.
#[derive(CubeType, CubeLaunch)]
struct Rule {
    learning_rate: Box<[f32]>,
    step: Box<[i64]>,
    /// The factor for all gradients, as from norm clipping.
    factor: Box<[f32]>,
    /// AdamW's first beta, or SGD's momentum.
    beta1: f32,
    beta2: f32,
    log_beta1: f32,
    log_beta2: f32,
    epsilon: f32,
    /// Not 0 if the weight decays after the step, as in ONNX Runtime's AdamW.
    decays_last: u32,
}

/// Computes `1 - exp(x)` for `x <= 0`. Near 0, where AdamW's first steps are, the plain form would
/// lose most of its digits.
#[cube]
fn one_minus_exp(x: f32) -> f32 {
    let mut series = 1f32;
    #[unroll]
    for term in 0..SERIES_TERMS {
        series = 1f32 + series * x * comptime!(1.0 / (SERIES_TERMS + 1 - term) as f32);
    }
    select(x > -0.25f32, -x * series, 1f32 - x.exp())
}

/// The kernel for [`Gpu::update`], with a cube for each piece. `tensors` are the values and the
/// state.
#[cube(launch, create_dummy_kernel)]
fn apply(
    table: &[u32],
    gradients: &[f32],
    tensors: &mut Sequence<Box<[f32]>>,
    status: &mut [Atomic<u32>],
    rule: &Rule,
    count: usize,
    #[comptime] is_adamw: bool,
    guard: &mut Guard,
) {
    // One thread asks, as atomics on one address take turns.
    let mut has_failed = Shared::<[u32]>::new_slice(1usize);
    if UNIT_POS == 0 {
        has_failed[0] = u32::cast_from(is_raised(status));
    }
    sync_cube();
    if CUBE_POS >= count || has_failed[0] != 0 {
        terminate!();
    }
    let row = CUBE_POS * ROW;
    let rate = rule.learning_rate[0] * f32::reinterpret(table[row + RATE_FACTOR]);
    let factor = rule.factor[0];
    let step = f32::cast_from(rule.step[0]);
    let decay = f32::reinterpret(table[row + DECAY]);
    let is_scale = table[row + IS_SCALE] != 0;
    let correction1 = one_minus_exp(step * rule.log_beta1);
    let correction2 = one_minus_exp(step * rule.log_beta2);
    let epsilon = select(
        rule.decays_last != 0,
        rule.epsilon / correction2.sqrt(),
        rule.epsilon,
    );
    let step_size = rate / correction1 * select(rule.decays_last != 0, 1.0 - rate * decay, 1f32);

    for at in range_stepped(UNIT_POS, table[row + LENGTH], THREADS as u32) {
        let gradient = gradients[(table[row] + at) as usize] * factor;
        let value_at = (table[row + 1] + at) as usize;
        let first_at = (table[row + 2] + at) as usize;
        let value = tensors[0usize][value_at];
        // A scale moves by a factor, so the rule finds the change of its logarithm.
        let mut weight = select(is_scale, 0f32, value);
        if is_adamw {
            let second_at = (table[row + 3] + at) as usize;
            let mean = tensors[1usize][first_at] * rule.beta1 + gradient * (1.0 - rule.beta1);
            let square =
                tensors[2usize][second_at] * rule.beta2 + gradient * gradient * (1.0 - rule.beta2);
            tensors.index_mut(1usize)[first_at] = mean;
            tensors.index_mut(2usize)[second_at] = square;
            let change = mean / ((square / correction2).sqrt() + epsilon) * step_size;
            weight = weight * (1.0 - rate * decay) - change;
        } else {
            let mut direction = select(decay == 0.0, gradient, gradient + weight * decay);
            if comptime!(tensors.len() == 2) {
                direction += tensors[1usize][first_at] * rule.beta1;
                tensors.index_mut(1usize)[first_at] = direction;
            }
            weight -= direction * rate;
        }
        if is_scale {
            let min_scale = f32::reinterpret(table[row + MIN_SCALE]);
            let max_scale = f32::reinterpret(table[row + MAX_SCALE]);
            weight = minimum(maximum(value * weight.exp(), min_scale), max_scale);
        }
        tensors.index_mut(0usize)[value_at] = weight;
    }
    guard.check_accesses();
}
