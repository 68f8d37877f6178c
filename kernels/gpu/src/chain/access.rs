//! Where a chain finds an operand's element.

use cubecl::prelude::*;
use cubecl::server::Handle;
use qat_expr::chain::{Chain, Kind, PACKED_GROUP, Read};

use super::BATCH;
use super::functions::{Value, flag, float, from_words};
use crate::View;
use crate::divisor::{Divisor, by};
use crate::gpu::{THREADS, buffer};

const THREADS_PER_WORD: usize = 32 / BATCH;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Access {
    /// At the chain's own position.
    Dense,
    Packed,
    /// At a sum of parts. One of them may count in blocks.
    Strided {
        blocked: Option<usize>,
    },
}

pub struct Layout {
    pub access: Access,
    /// For each run of axes: how many elements lie under one position, how many positions it has, and its stride.
    parts: Vec<[usize; 3]>,
    block: usize,
}

impl Layout {
    pub fn of(chain: &Chain, read: &Read, view: &View) -> Self {
        let mut layout = Self { access: Access::Packed, parts: Vec::new(), block: 1 };
        if read.is_packed {
            return layout;
        }
        let mut strides = view.shape.iter().zip(view.strides).rev().filter(|(size, _)| **size != 1);
        let (mut below, mut blocked) = (1, None);
        for (axis, (&size, &own)) in chain.shape.iter().zip(&read.shape).enumerate().rev() {
            let stride = if own == 1 { 0 } else { strides.next().map_or(0, |(_, stride)| *stride) };
            let (block, count) = (read.block.filter(|&(at, _)| at == axis), layout.parts.len());
            match layout.parts.last_mut() {
                _ if stride == 0 => {}
                Some([under, length, step])
                    if block.is_none()
                        && blocked != Some(count - 1)
                        && (*under * *length, *step * *length) == (below, stride) =>
                {
                    *length *= size;
                }
                _ => {
                    layout.parts.push([below, size, stride]);
                    if let Some((_, block)) = block {
                        (blocked, layout.block) = (Some(count), block);
                    }
                }
            }
            below *= size;
        }
        layout.access = Access::Strided { blocked };
        if blocked.is_none() && (below == 1 || layout.parts == [[1, below, 1]]) {
            (layout.access, layout.parts) = (Access::Dense, Vec::new());
        }
        layout
    }

    pub fn argument(&self, handle: &Handle) -> InputLaunch {
        let parts = self.parts.iter().map(|&[below, size, stride]| PartLaunch::new(by(below), by(size), stride));
        InputLaunch::new(buffer(handle), parts.collect(), by(self.block))
    }
}

#[derive(CubeType, CubeLaunch)]
pub struct Input {
    words: Box<[u32]>,
    parts: Sequence<Part>,
    block: Divisor,
}

#[derive(CubeType, CubeLaunch)]
pub struct Part {
    below: Divisor,
    size: Divisor,
    stride: usize,
}

#[cube]
pub fn load(input: &Input, element: usize, #[comptime] access: Access, #[comptime] kind: Kind) -> Value {
    match access {
        Access::Dense => load_at(&input.words, element, kind),
        Access::Packed => {
            let (thread, turn) = (element % THREADS, element % PACKED_GROUP / THREADS);
            let word = input.words[element / PACKED_GROUP * (PACKED_GROUP / 32) + thread / THREADS_PER_WORD];
            flag((word >> (thread % THREADS_PER_WORD * BATCH + turn) as u32) & 1 != 0)
        }
        Access::Strided { blocked } => {
            let mut offset = 0usize;
            #[unroll]
            for index in 0..input.parts.len() {
                let part = &input.parts[index];
                let mut position = part.size.div_mod(part.below.div(element)).1;
                if comptime!(blocked == Some(index)) {
                    position = input.block.div(position);
                }
                offset += position * part.stride;
            }
            load_at(&input.words, offset, kind)
        }
    }
}

#[cube]
pub fn load_at(words: &[u32], at: usize, #[comptime] kind: Kind) -> Value {
    match kind {
        Kind::Float => float(f32::reinterpret(words[at])),
        Kind::Int => from_words(words[2 * at], words[2 * at + 1], kind),
        Kind::Bool => flag(words[at] != 0),
    }
}

#[cube]
pub fn store(words: &mut [u32], at: usize, value: Value, #[comptime] kind: Kind) {
    match kind {
        Kind::Float => words[at] = u32::reinterpret(value.float),
        Kind::Int => {
            words[2 * at] = u32::cast_from(value.int);
            words[2 * at + 1] = u32::cast_from(value.int >> 32);
        }
        Kind::Bool => words[at] = u32::cast_from(value.float != 0.0),
    }
}

/// Joins the bits of neighbouring threads into words. All threads of the cube must call it.
#[cube]
pub fn store_packed(words: &mut [u32], bits: u32, cube_exists: bool) {
    let mut shared = Shared::<[u32]>::new_slice(THREADS);
    let own = UNIT_POS as usize;
    shared[own] = bits;
    sync_cube();
    if cube_exists && own < PACKED_GROUP / 32 {
        let mut word = 0u32;
        #[unroll]
        for thread in 0..THREADS_PER_WORD {
            word |= shared[own * THREADS_PER_WORD + thread] << (thread * BATCH) as u32;
        }
        words[CUBE_POS * (PACKED_GROUP / 32) + own] = word;
    }
}
