//! Concat and Resize, on dense tensors whose axes lie in any order.

use cubecl::prelude::*;
use cubecl::server::Handle;

use crate::chain::WIDE;
use crate::divisor::{Divisor, by};
use crate::gpu::{Gpu, THREADS, buffer, launch};
use crate::guard::Guard;
use crate::instructions::Instructions;
use crate::instructions::memory::{load_words, store_words};
use crate::lines::Lines;

/// For each position of a resized axis, the positions that it reads and their weights, on the device.
pub struct Taps {
    /// The number of positions.
    length: usize,
    /// Where each position's taps start in this table, and where the last one's end. Then two words
    /// for each tap.
    table: Handle,
}

impl Gpu {
    /// Joins tensors that all have `lines` lines. Each comes with the number of words in a line.
    pub fn concat(&self, parts: &[(&Handle, usize)], lines: usize, joined: &Handle) {
        let pitch: usize = parts.iter().map(|(_, length)| length).sum();
        let width = width_for(parts.iter().map(|&(_, length)| length));
        let mut start = 0;
        for &(part, length) in parts {
            launch!(
                self,
                copy_lines,
                (lines * length).div_ceil(THREADS * width),
                buffer(part),
                buffer(joined),
                lines * length,
                by(length),
                start,
                pitch,
                width,
                self.traits.instructions
            );
            start += length;
        }
    }

    /// Uploads the taps of a resized axis. A position without any lies outside the input.
    pub fn taps(&self, rows: &[Vec<(usize, f32)>]) -> Taps {
        let mut table = vec![rows.len() as u32 + 1];
        for row in rows {
            table.push(table[table.len() - 1] + 2 * row.len() as u32);
        }
        let taps = rows.iter().flatten();
        table.extend(taps.flat_map(|&(position, weight)| [position as u32, weight.to_bits()]));
        Taps {
            length: rows.len(),
            table: self.client.create_from_slice(bytemuck::cast_slice(&table)),
        }
    }

    /// Resizes the lines of a float tensor. A position without taps gets `outside`.
    pub fn resize(&self, lines: Lines, taps: &Taps, outside: f32, x: &Handle, y: &Handle) {
        let count = lines.outer * taps.length * lines.inner;
        let width = width_for([lines.inner]);
        launch!(
            self,
            resize,
            count.div_ceil(THREADS * width),
            buffer(x),
            buffer(y),
            buffer(&taps.table),
            ResizedLinesLaunch::new(count, lines.length, by(taps.length), by(lines.inner)),
            outside,
            width,
            self.traits.instructions
        );
    }
}

/// The number of words that a thread can take at once from runs of these lengths.
fn width_for(lengths: impl IntoIterator<Item = usize>) -> usize {
    let mut lengths = lengths.into_iter();
    if lengths.all(|length| length.is_multiple_of(WIDE)) {
        WIDE
    } else {
        1
    }
}

/// The kernel that copies each line of `part` to its place in a line of `joined`.
#[cube(launch, create_dummy_kernel)]
fn copy_lines(
    part: &[u32],
    joined: &mut [u32],
    count: usize,
    length: &Divisor,
    start: usize,
    pitch: usize,
    #[comptime] width: usize,
    #[comptime] instructions: Instructions,
    guard: &mut Guard,
) {
    let at = (CUBE_POS * THREADS + UNIT_POS as usize) * width;
    if at < count {
        let (line, within) = length.div_mod(at);
        let words = load_words(part, at, width, instructions);
        store_words(joined, line * pitch + start + within, &words, instructions);
    }
    guard.check_accesses();
}

/// The sizes of a tensor along a resized axis.
#[derive(CubeType, CubeLaunch)]
struct ResizedLines {
    /// The number of results.
    count: usize,
    inputs: usize,
    outputs: Divisor,
    inner: Divisor,
}

/// The kernel for [`Gpu::resize`].
#[cube(launch, create_dummy_kernel)]
fn resize(
    x: &[u32],
    y: &mut [u32],
    table: &[u32],
    lines: &ResizedLines,
    outside: f32,
    #[comptime] width: usize,
    #[comptime] instructions: Instructions,
    guard: &mut Guard,
) {
    let at = (CUBE_POS * THREADS + UNIT_POS as usize) * width;
    if at < lines.count {
        let (rest, within) = lines.inner.div_mod(at);
        let (outer, position) = lines.outputs.div_mod(rest);
        let first = table[position] as usize;
        let end = table[position + 1] as usize;
        let mut sums = Array::<f32>::new(width);
        #[unroll]
        for lane in 0..width {
            sums[lane] = select(first == end, outside, 0f32);
        }
        for tap in range_stepped(first, end, 2usize) {
            let line = outer * lines.inputs + table[tap] as usize;
            let words = load_words(x, line * lines.inner.value + within, width, instructions);
            #[unroll]
            for lane in 0..width {
                sums[lane] += f32::reinterpret(table[tap + 1]) * f32::reinterpret(words[lane]);
            }
        }
        let mut words = Sequence::<u32>::new();
        #[unroll]
        for lane in 0..width {
            words.push(u32::reinterpret(sums[lane]));
        }
        store_words(y, at, &words, instructions);
    }
    guard.check_accesses();
}
