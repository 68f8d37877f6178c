//! How a chain loads the elements of its tensors.

use cubecl::prelude::*;
use qat_expr::chain::{Kind, Read};

use super::BoundChain;
use super::functions::{Value, flag, float, from_words};
use crate::divisor::{Divisor, by};
use crate::gpu::buffer;
use crate::instructions::memory::load_words;
use crate::instructions::{Instructions, byte_less, unpack_bf16};
use crate::view::{Storage, View};

/// Where a thread's adjacent elements of the chain lie in an input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Spread {
    /// Where they lie in the chain.
    Dense,
    /// Side by side, so that one load takes them.
    Adjacent,
    /// All in one place, as for a scale.
    Same,
    /// Anywhere.
    Apart,
}

/// Adjacent axes of the chain that an input steps through as if they were one.
#[derive(PartialEq)]
struct AxisRun {
    /// The number of the chain's elements under one position.
    below: usize,
    /// The number of positions.
    size: usize,
    /// The distance between positions in the input.
    stride: usize,
    /// How many positions share an element, if they count in blocks.
    block: Option<usize>,
}

/// The runs of axes along which an input varies, from the chain's fastest axis on.
fn axis_runs(bound: &BoundChain, read: &Read, view: &View) -> Vec<AxisRun> {
    let strides = view.reshaped(&read.shape).strides;
    let mut runs: Vec<AxisRun> = Vec::new();
    let mut below = 1;
    for &axis in bound.order.iter().rev() {
        let size = bound.chain.shape[axis];
        let stride = strides[axis];
        let block = read.block.filter(|&(at, _)| at == axis);
        let block = block.map(|(_, block)| block);
        match runs.last_mut() {
            // The input is broadcast along this axis.
            _ if stride == 0 => {}
            Some(last)
                if last.block.or(block).is_none()
                    && last.below * last.size == below
                    && last.stride * last.size == stride =>
            {
                last.size *= size;
            }
            _ => runs.push(AxisRun {
                below,
                size,
                stride,
                block,
            }),
        }
        below *= size;
    }
    runs
}

/// A stored read as a kernel's argument, for threads that take `width` elements.
pub fn input(bound: &BoundChain, read: &Read, view: &View, width: usize) -> InputLaunch {
    let mut runs = axis_runs(bound, read, view);
    let fits = |number: usize| number.is_multiple_of(width);
    let spread = match &runs[..] {
        [] => Spread::Same,
        [first, outer @ ..] if (first.below, first.stride, first.block) == (1, 1, None) => {
            if !(fits(first.size) && fits(view.start) && outer.iter().all(|own| fits(own.stride))) {
                Spread::Apart
            } else if first.size == bound.count() {
                Spread::Dense
            } else {
                Spread::Adjacent
            }
        }
        [first, ..] if fits(first.below) => Spread::Same,
        [first, ..] if first.block.is_some_and(fits) && fits(first.size) && first.below == 1 => {
            Spread::Same
        }
        _ => Spread::Apart,
    };
    if spread == Spread::Dense {
        runs.clear();
    }
    let parts = runs.iter().map(|run| {
        let block = run.block.map(by).into_iter().collect();
        PartLaunch::new(by(run.below), by(run.size), run.stride, block)
    });
    let words = buffer(view.handle);
    InputLaunch::new(words, view.start, parts.collect(), view.storage, spread)
}

/// A stored read as the kernel sees it.
#[derive(CubeType, CubeLaunch)]
pub struct Input {
    words: Box<[u32]>,
    start: usize,
    parts: Sequence<Part>,
    #[cube(comptime)]
    storage: Storage,
    #[cube(comptime)]
    spread: Spread,
}

/// An [`AxisRun`] as the kernel sees it.
#[derive(CubeType, CubeLaunch)]
pub struct Part {
    below: Divisor,
    size: Divisor,
    stride: usize,
    /// The size of a block, if there are blocks.
    block: Sequence<Divisor>,
}

#[cube]
impl Input {
    /// The position in the buffer that one of the chain's elements reads.
    fn position(&self, element: usize) -> usize {
        let mut at = self.start;
        if comptime!(self.spread == Spread::Dense) {
            at += element;
        }
        #[unroll]
        for index in 0..self.parts.len() {
            let part = &self.parts[index];
            let mut position = part.size.div_mod(part.below.div(element)).1;
            #[unroll]
            for block in 0..part.block.len() {
                position = part.block[block].div(position);
            }
            at += position * part.stride;
        }
        at
    }

    /// Loads the values for `width` of the chain's elements, from `element` on.
    pub fn load(
        &self,
        element: usize,
        #[comptime] width: usize,
        #[comptime] instructions: Instructions,
    ) -> Sequence<Value> {
        let first = self.position(element);
        if comptime!(matches!(self.spread, Spread::Dense | Spread::Adjacent)) {
            load_adjacent(&self.words, first, width, self.storage, instructions)
        } else {
            let mut values = Sequence::<Value>::new();
            values.push(load_at(&self.words, first, self.storage));
            #[unroll]
            for lane in 1..width {
                let value = if comptime!(self.spread == Spread::Same) {
                    values[0usize]
                } else {
                    load_at(&self.words, self.position(element + lane), self.storage)
                };
                values.push(value);
            }
            values
        }
    }
}

/// Loads the element at a position of a buffer.
#[cube]
pub fn load_at(words: &[u32], at: usize, #[comptime] storage: Storage) -> Value {
    match storage {
        Storage::Float => float(f32::reinterpret(words[at])),
        Storage::Int => from_words(words[2 * at], words[2 * at + 1], Kind::Int),
        Storage::Flag => flag(words[at] != 0),
        Storage::Bf16 => float(unpack_bf16(words[at / 2] >> (at % 2 * 16) as u32, 0usize)),
        Storage::Level => float(f32::cast_from(words[at / 4] >> (at % 4 * 8) as u32 & 0xff)),
        Storage::Bit => flag(words[at / 32] >> (at % 32) as u32 & 1 != 0),
    }
}

/// Loads one element, or four from a multiple of four on.
#[cube]
pub fn load_adjacent(
    words: &[u32],
    at: usize,
    #[comptime] width: usize,
    #[comptime] storage: Storage,
    #[comptime] instructions: Instructions,
) -> Sequence<Value> {
    let mut values = Sequence::<Value>::new();
    if comptime!(width == 1 || storage == Storage::Int) {
        #[unroll]
        for lane in 0..width {
            values.push(load_at(words, at + lane, storage));
        }
    } else {
        let per_word = comptime!(32 / storage.bits());
        let count = comptime!(width.div_ceil(per_word));
        let loaded = load_words(words, at / per_word, count, instructions);
        #[unroll]
        for lane in 0..width {
            let word = loaded[comptime!(lane / per_word)];
            values.push(match storage {
                Storage::Flag => flag(word != 0),
                Storage::Bf16 => float(unpack_bf16(word, comptime!(lane % 2))),
                Storage::Level => float(byte_less(word, lane, 0f32, instructions)),
                Storage::Bit => flag(word >> (at % 32) as u32 & comptime!(1u32 << lane) != 0),
                _ => float(f32::reinterpret(word)),
            });
        }
    }
    values
}
