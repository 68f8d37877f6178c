//! Reductions within a chain: of each row, and of all elements into a tensor.

use std::slice::from_raw_parts;

use qat_expr::chain::{Fold, Folding};

use super::access::{Access, Run};
use super::functions::{BLOCK, maximum, minimum};
use super::transfer::fill;
use crate::scratch::Scratch;
use crate::simd::Vector;

/// A chain's fold, as it runs. Each task keeps results of its own, which are combined at the end.
pub struct FoldState {
    /// The fold's position among the chain's writes.
    pub write: usize,
    /// Maps each element to its result.
    pub access: Access,
    /// The number of results.
    pub results: usize,
    pub fold: Fold,
    /// Whether the elements are integers, which are only ever summed.
    pub is_int: bool,
}

/// Evaluates the body with `$combine` as the folding's function, so that it is compiled for each.
macro_rules! with_function {
    ($folding:expr, |$combine:ident| $body:expr) => {
        match $folding {
            Folding::Sum => {
                let $combine = |a: f32, b: f32| a + b;
                $body
            }
            Folding::Product => {
                let $combine = |a: f32, b: f32| a * b;
                $body
            }
            Folding::Max => {
                let $combine = maximum;
                $body
            }
            Folding::Min => {
                let $combine = minimum;
                $body
            }
        }
    };
}

/// Returns the result of folding no elements.
fn neutral(folding: Folding) -> f32 {
    match folding {
        Folding::Sum => 0.0,
        Folding::Product => 1.0,
        Folding::Max => f32::NEG_INFINITY,
        Folding::Min => f32::INFINITY,
    }
}

impl FoldState {
    /// Returns the size of one task's results. It is whole cache lines, which keeps the tasks
    /// apart.
    pub fn floats(&self) -> usize {
        (self.results * (1 + usize::from(self.is_int))).next_multiple_of(BLOCK)
    }

    /// Returns the results of so many tasks before any element.
    pub fn start(&self, tasks: usize) -> Scratch {
        let mut partials = Scratch::new(tasks * self.floats());
        partials.fill(neutral(self.fold.folding));
        partials
    }

    /// Folds the `length` elements from `start` on into a task's results.
    ///
    /// # Safety
    /// The register holds `length` elements of the fold's kind.
    #[inline(always)]
    pub unsafe fn add(
        &self,
        register: *const f32,
        start: usize,
        length: usize,
        partials: &mut [f32],
    ) {
        let runs = self.access.runs(start, length);
        let neutral = neutral(self.fold.folding);
        if self.is_int {
            // SAFETY: the caller vouches for `length` integers.
            let values = unsafe { from_raw_parts(register.cast::<i64>(), length) };
            return accumulate(
                runs,
                values,
                bytemuck::cast_slice_mut(partials),
                0,
                i64::wrapping_add,
            );
        }
        // SAFETY: the caller vouches for `length` floats.
        let values = unsafe { from_raw_parts(register, length) };
        with_function!(self.fold.folding, |combine| accumulate(
            runs, values, partials, neutral, combine
        ));
    }

    /// Combines the tasks' results in their order.
    pub fn finish(&self, partials: &[f32], output: &mut [u8]) {
        if self.is_int {
            let output = &mut bytemuck::cast_slice_mut(output)[..self.results];
            return merge(
                bytemuck::cast_slice(partials),
                self.floats() / 2,
                output,
                i64::wrapping_add,
            );
        }
        let output: &mut [f32] = &mut bytemuck::cast_slice_mut(output)[..self.results];
        with_function!(self.fold.folding, |combine| merge(
            partials,
            self.floats(),
            output,
            combine
        ));
        for result in output {
            *result /= self.fold.divisor;
        }
    }
}

/// Combines the tasks' results, which are `task_length` apart, into the output.
fn merge<T: Copy>(
    partials: &[T],
    task_length: usize,
    output: &mut [T],
    combine: impl Fn(T, T) -> T,
) {
    output.copy_from_slice(&partials[..output.len()]);
    for task in partials.chunks(task_length).skip(1) {
        output
            .iter_mut()
            .zip(task)
            .for_each(|(result, &partial)| *result = combine(*result, partial));
    }
}

/// Combines each value into the result that its run leads to.
#[inline(always)]
fn accumulate<T: Copy>(
    runs: impl Iterator<Item = Run>,
    values: &[T],
    partials: &mut [T],
    neutral: T,
    combine: impl Fn(T, T) -> T,
) {
    for Run {
        to,
        from,
        length,
        stride,
    } in runs
    {
        let values = &values[to..][..length];
        match stride {
            0 => partials[from] = combine(partials[from], reduce(values, neutral, &combine)),
            1 => {
                for (partial, &value) in partials[from..][..length].iter_mut().zip(values) {
                    *partial = combine(*partial, value);
                }
            }
            _ => {
                for (partial, &value) in partials[from..].iter_mut().step_by(stride).zip(values) {
                    *partial = combine(*partial, value);
                }
            }
        }
    }
}

/// Combines all values, in an order that does not depend on the instruction set.
#[inline(always)]
pub fn reduce<T: Copy>(values: &[T], neutral: T, combine: impl Fn(T, T) -> T) -> T {
    let (blocks, rest) = values.as_chunks::<BLOCK>();
    let mut lanes = [neutral; BLOCK];
    for block in blocks {
        for lane in 0..BLOCK {
            lanes[lane] = combine(lanes[lane], block[lane]);
        }
    }
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] = combine(lanes[lane], lanes[lane + half]);
        }
    }
    rest.iter()
        .fold(lanes[0], |total, &value| combine(total, value))
}

/// Gives each element its row's sum or maximum.
///
/// # Safety
/// `to` has room for the values and a vector more.
#[inline(always)]
pub unsafe fn spread_rows<V: Vector>(folding: Folding, values: &[f32], row: usize, to: *mut f32) {
    for (index, values) in values.chunks(row).enumerate() {
        let result = if folding == Folding::Max {
            row_maximum(values)
        } else {
            row_sum::<V>(values)
        };
        // SAFETY: the row is among the values, for which `to` has room with a vector more.
        unsafe { fill::<V>(result, to.add(index * row), row) };
    }
}

/// Returns the sum of the values.
#[inline(always)]
pub fn row_sum<V: Vector>(values: &[f32]) -> f32 {
    let mut sum = V::zero();
    for lanes in values.chunks(V::LANES) {
        sum = sum.add(V::load(lanes));
    }
    sum.sum()
}

/// Returns the greatest value. It may miss a NaN, which then spoils the row's sum instead.
#[inline(always)]
pub fn row_maximum(values: &[f32]) -> f32 {
    reduce(values, f32::NEG_INFINITY, |a, b| if b > a { b } else { a })
}
