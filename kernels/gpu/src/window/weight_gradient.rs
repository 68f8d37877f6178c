//! The gradient of a depthwise convolution's weight.
//!
//! A thread takes adjacent channels and one row of taps, over its share of the output's positions.
//! A second launch adds up the shares.

use cubecl::prelude::*;
use qat_expr::WindowAxis;

use super::{Operation, Window, WindowInput};
use crate::chain::{BoundChain, WIDE, load_adjacent};
use crate::gpu::{Gpu, MAX_ITERATIONS, THREADS, buffer, launch};
use crate::guard::Guard;
use crate::instructions::Instructions;
use crate::instructions::memory::store_words;
use crate::quantizer::Operand;
use crate::view::{Storage, View};

/// The fewest positions that are worth a share.
const MIN_SHARE: usize = 32;

impl Gpu {
    /// Computes the gradient, which has its channels last, and runs a chain on it.
    pub(super) fn depthwise_weight_gradient(
        &self,
        axes: &[WindowAxis],
        dy: &View,
        x: &Operand,
        bound: &BoundChain,
    ) {
        let window = Window {
            operation: Operation::Convolve,
            axes,
            image: x,
            second: None,
        };
        let channels = dy.shape[1];
        let width = if channels.is_multiple_of(WIDE) {
            WIDE
        } else {
            1
        };
        let threads = bound.count() / window.row_taps() / width;
        let positions = dy.shape.iter().product::<usize>() / channels;
        let busy = (self.traits.threads / 2 / threads).max(1);
        let share = positions.div_ceil(busy).clamp(MIN_SHARE, MAX_ITERATIONS);
        let shares = positions.div_ceil(share);
        let parts = self.temporary(4 * shares * bound.count());
        launch!(
            self,
            weight_gradient,
            (shares * threads).div_ceil(THREADS),
            window.argument(),
            buffer(dy.handle),
            buffer(&parts),
            positions,
            share,
            width,
            self.traits.instructions
        );
        self.chain_after_sum(bound, &parts, shares);
    }
}

/// The kernel, which writes a whole gradient for each share.
#[cube(launch, create_dummy_kernel)]
fn weight_gradient(
    window: &WindowInput,
    dy: &[u32],
    parts: &mut [u32],
    positions: usize,
    share: usize,
    #[comptime] width: usize,
    #[comptime] instructions: Instructions,
    guard: &mut Guard,
) {
    let taps = comptime!(window.row_taps);
    let channels = window.channels.value;
    let (rest, channel) = window
        .channels
        .div_mod((CUBE_POS * THREADS + UNIT_POS as usize) * width);
    let row = rest % window.rows;
    let first = rest / window.rows * share;
    let mut sums = Array::<f32>::new(comptime!(taps * width));
    #[unroll]
    for sum in 0..comptime!(taps * width) {
        sums[sum] = 0f32;
    }
    for index in first..min(first + share, positions) {
        let position = window.position(index);
        let at = index * channels + channel;
        let gradients = load_adjacent(dy, at, width, Storage::Float, instructions);
        #[unroll]
        for tap in 0..taps {
            let (source, exists) = window.source(&position, row, tap);
            let at = select(exists, source * channels + channel, 0usize);
            let values = window.load(at, width, instructions);
            if exists {
                #[unroll]
                for lane in 0..width {
                    sums[tap * width + lane] += values[lane] * gradients[lane].float;
                }
            }
        }
    }
    if first < positions {
        let scale = window.quantizer.scale.get(0usize);
        #[unroll]
        for tap in 0..taps {
            let mut words = Sequence::<u32>::new();
            #[unroll]
            for lane in 0..width {
                words.push(u32::reinterpret(sums[tap * width + lane] * scale));
            }
            store_words(
                parts,
                (rest * taps + tap) * channels + channel,
                &words,
                instructions,
            );
        }
    }
    guard.check_accesses();
}
