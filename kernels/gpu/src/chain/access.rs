//! How a chain loads and stores the elements of its tensors.

use cubecl::prelude::*;
use cubecl::server::Handle;
use qat_expr::chain::{Chain, Kind, PACKED_GROUP, Read};

use super::PER_THREAD;
use super::functions::{Value, flag, float, from_words};
use crate::divisor::{Divisor, by};
use crate::gpu::{THREADS, View, buffer};

/// The number of threads whose bits fill one word of a packed mask.
const THREADS_PER_WORD: usize = 32 / PER_THREAD;

/// Where a kernel finds an input's element, given the chain's position.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Access {
    /// It lies at that same position.
    Dense,
    /// It is one bit of a packed mask.
    Packed,
    /// It lies at a sum of offsets, one for each run of axes.
    Strided {
        /// The run whose positions count in blocks, if any does.
        blocked: Option<usize>,
    },
}

/// How one input of a chain lies in memory.
pub struct InputLayout {
    /// The part of it that the kernel is compiled for.
    pub access: Access,
    /// The runs of axes along which the input varies, from the last axis on.
    runs: Vec<AxisRun>,
    /// The size of a block, or 1 if no run is blocked.
    block: usize,
}

/// Adjacent axes of the chain that the input steps through as if they were one.
#[derive(PartialEq)]
struct AxisRun {
    /// The number of the chain's elements under one position.
    below: usize,
    /// The number of positions.
    size: usize,
    /// The distance between positions in the input.
    stride: usize,
}

impl InputLayout {
    /// The layout of the tensor `view`, which the chain reads as `read` says.
    pub fn of(chain: &Chain, read: &Read, view: &View) -> Self {
        if read.is_packed {
            return Self {
                access: Access::Packed,
                runs: Vec::new(),
                block: 1,
            };
        }
        // The view and the read have the same sizes, but for axes of size 1.
        let mut strides = view
            .shape
            .iter()
            .zip(view.strides)
            .rev()
            .filter(|(size, _)| **size != 1);
        let mut runs: Vec<AxisRun> = Vec::new();
        let mut below = 1;
        let mut blocked = None;
        let mut block_size = 1;
        for (axis, (&size, &own)) in chain.shape.iter().zip(&read.shape).enumerate().rev() {
            let stride = if own == 1 {
                0
            } else {
                strides.next().map_or(0, |(_, stride)| *stride)
            };
            let block = read.block.filter(|&(at, _)| at == axis);
            let count = runs.len();
            match runs.last_mut() {
                // The input is broadcast along this axis.
                _ if stride == 0 => {}
                Some(last)
                    if block.is_none()
                        && blocked != Some(count - 1)
                        && last.below * last.size == below
                        && last.stride * last.size == stride =>
                {
                    last.size *= size;
                }
                _ => {
                    runs.push(AxisRun {
                        below,
                        size,
                        stride,
                    });
                    if let Some((_, block)) = block {
                        blocked = Some(count);
                        block_size = block;
                    }
                }
            }
            below *= size;
        }
        if blocked.is_none()
            && (below == 1
                || runs
                    == [AxisRun {
                        below: 1,
                        size: below,
                        stride: 1,
                    }])
        {
            return Self {
                access: Access::Dense,
                runs: Vec::new(),
                block: 1,
            };
        }
        Self {
            access: Access::Strided { blocked },
            runs,
            block: block_size,
        }
    }

    /// A buffer with this layout, as a kernel's argument.
    pub fn argument(&self, handle: &Handle) -> InputLaunch {
        let parts = self
            .runs
            .iter()
            .map(|run| PartLaunch::new(by(run.below), by(run.size), run.stride));
        InputLaunch::new(buffer(handle), parts.collect(), by(self.block))
    }
}

/// An input's buffer and its [`InputLayout`], as the kernel sees them.
#[derive(CubeType, CubeLaunch)]
pub struct Input {
    words: Box<[u32]>,
    parts: Sequence<Part>,
    block: Divisor,
}

/// An [`AxisRun`] as the kernel sees it.
#[derive(CubeType, CubeLaunch)]
pub struct Part {
    below: Divisor,
    size: Divisor,
    stride: usize,
}

/// Loads an input's value for one element of the chain.
#[cube]
pub fn load(
    input: &Input,
    element: usize,
    #[comptime] access: Access,
    #[comptime] kind: Kind,
) -> Value {
    match access {
        Access::Dense => load_at(&input.words, element, kind),
        Access::Packed => {
            let thread = element % THREADS;
            let turn = element % PACKED_GROUP / THREADS;
            let word = input.words
                [element / PACKED_GROUP * (PACKED_GROUP / 32) + thread / THREADS_PER_WORD];
            flag((word >> (thread % THREADS_PER_WORD * PER_THREAD + turn) as u32) & 1 != 0)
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

/// Loads the element at a position of a buffer.
#[cube]
pub fn load_at(words: &[u32], at: usize, #[comptime] kind: Kind) -> Value {
    match kind {
        Kind::Float => float(f32::reinterpret(words[at])),
        Kind::Int => from_words(words[2 * at], words[2 * at + 1], kind),
        Kind::Bool => flag(words[at] != 0),
    }
}

/// Stores an element at a position of a buffer.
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
            word |= shared[own * THREADS_PER_WORD + thread] << (thread * PER_THREAD) as u32;
        }
        words[CUBE_POS * (PACKED_GROUP / 32) + own] = word;
    }
}
