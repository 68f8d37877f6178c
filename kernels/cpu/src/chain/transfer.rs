//! Loads a tile from a tensor into a register, and stores it back.

use std::slice::{from_raw_parts, from_raw_parts_mut};
use std::sync::atomic::{AtomicU8, Ordering};

use qat_expr::Element;

use super::access::{Access, Run};
use super::functions::BLOCK;
use crate::shared_slice::SharedSlice;
use crate::simd::Vector;

/// Adding it leaves a whole number below 2²³ in the low bits.
pub const TO_LOW_BITS: f32 = 8_388_608.0;

/// Loads the `length` elements from `start` on, in the chain's order, into a register.
///
/// # Safety
/// The register has room for `length` elements and a vector more.
#[inline(always)]
pub unsafe fn load<V: Vector>(
    tensor: &[u8],
    element: Element,
    access: &Access,
    start: usize,
    length: usize,
    register: *mut f32,
) {
    // SAFETY: each run lies within the register.
    unsafe {
        if *access == Access::Dense {
            return load_run::<V>(
                tensor,
                element,
                Run {
                    to: 0,
                    from: start,
                    length,
                    stride: 1,
                },
                register,
            );
        }
        match (access.interleaving(), element) {
            (Some(axis), Element::Float) => {
                let floats: &[f32] = bytemuck::cast_slice(tensor);
                return interleave(
                    floats,
                    access,
                    axis,
                    start,
                    from_raw_parts_mut(register, length),
                );
            }
            (Some(axis), Element::Byte) => {
                return interleave(
                    tensor,
                    access,
                    axis,
                    start,
                    from_raw_parts_mut(register, length),
                );
            }
            _ => {}
        }
        for run in access.runs(start, length) {
            load_run::<V>(tensor, element, run, register);
        }
    }
}

/// Loads the elements from `start` on for an [`Access::interleaving`], one plane after the other.
fn interleave<T: Copy + Into<f32>>(
    tensor: &[T],
    access: &Access,
    (planes, stride): (usize, usize),
    start: usize,
    tile: &mut [f32],
) {
    for first in 0..planes.min(tile.len()) {
        let plane = &tensor[(start + first) % planes * stride..];
        let count = (tile.len() - first).div_ceil(planes);
        for run in access.slower_runs((start + first) / planes, count) {
            let places = tile[first + run.to * planes..].chunks_mut(planes);
            for (at, place) in places.take(run.length).enumerate() {
                place[0] = plane[run.from + at * run.stride].into();
            }
        }
    }
}

/// Loads one run into a register.
///
/// # Safety
/// The register has room for the run's end and a vector more.
#[inline(always)]
unsafe fn load_run<V: Vector>(
    tensor: &[u8],
    element: Element,
    Run {
        to,
        from,
        length,
        stride,
    }: Run,
    register: *mut f32,
) {
    // SAFETY: each arm writes at most a vector past the run's end. The unchecked slices start
    // within `source`, and all other reads of the tensor are checked.
    unsafe {
        let floats = register.add(to);
        match (element, stride) {
            (Element::Float, 0) => {
                fill::<V>(bytemuck::cast_slice::<_, f32>(tensor)[from], floats, length)
            }
            (Element::Float, 1) => {
                let source = &bytemuck::cast_slice::<_, f32>(tensor)[from..][..length];
                for at in (0..length).step_by(V::LANES) {
                    V::load(source.get_unchecked(at..)).write(floats.add(at), V::LANES);
                }
            }
            (Element::Float, _) => gather(
                bytemuck::cast_slice(tensor),
                from,
                stride,
                floats,
                length,
                |x: f32| x,
            ),
            (Element::Bf16, _) => unreachable!("the CPU asks for no bfloat16"),
            (Element::Byte, 0) => fill::<V>(tensor[from].into(), floats, length),
            (Element::Byte, 1) => {
                let source = &tensor[from..][..length];
                for at in (0..length).step_by(V::LANES) {
                    V::load_bytes(source.get_unchecked(at..)).write(floats.add(at), V::LANES);
                }
            }
            (Element::Byte, _) => gather(tensor, from, stride, floats, length, f32::from),
            (Element::Int, 0) => {
                from_raw_parts_mut(register.cast::<i64>().add(to), length)
                    .fill(bytemuck::cast_slice(tensor)[from]);
            }
            (Element::Int, _) => {
                gather(
                    bytemuck::cast_slice(tensor),
                    from,
                    stride,
                    register.cast::<i64>().add(to),
                    length,
                    |x: i64| x,
                );
            }
            (Element::Bit, 1) if from.is_multiple_of(8) && length.is_multiple_of(BLOCK) => {
                for (block, &bits) in tensor[from / 8..][..length / 8]
                    .as_chunks()
                    .0
                    .iter()
                    .enumerate()
                {
                    for lane in (0..BLOCK).step_by(V::LANES) {
                        let flags = V::from_bits(u32::from(u16::from_le_bytes(bits)) >> lane);
                        flags.write(floats.add(block * BLOCK + lane), V::LANES);
                    }
                }
            }
            (Element::Bit, 1) => {
                for at in (0..length).step_by(V::LANES) {
                    V::from_bits(bits_at(tensor, from + at)).write(floats.add(at), V::LANES);
                }
            }
            (Element::Bit, _) => {
                for (at, value) in from_raw_parts_mut(floats, length).iter_mut().enumerate() {
                    *value = f32::from(
                        tensor[(from + at * stride) / 8] >> ((from + at * stride) % 8) & 1,
                    );
                }
            }
        }
    }
}

/// Writes a value `length` times.
///
/// # Safety
/// There is room for `length` floats and a vector more.
#[inline(always)]
pub unsafe fn fill<V: Vector>(value: f32, to: *mut f32, length: usize) {
    for at in (0..length).step_by(V::LANES) {
        // SAFETY: the vector starts within `length`, and there is room for one more.
        unsafe { V::splat(value).write(to.add(at), V::LANES) };
    }
}

/// Converts `length` elements that lie `stride` apart.
///
/// # Safety
/// `to` has room for `length` elements.
#[inline(always)]
unsafe fn gather<T: Copy, U>(
    tensor: &[T],
    from: usize,
    stride: usize,
    to: *mut U,
    length: usize,
    convert: impl Fn(T) -> U,
) {
    let source = tensor[from..=from + (length - 1) * stride].as_ptr();
    for at in 0..length {
        // SAFETY: the slice above covers the source, and the caller vouches for the destination.
        // Volatile reads keep the compiler from using gather instructions, which are slower.
        unsafe {
            to.add(at)
                .write(convert(source.add(at * stride).read_volatile()))
        };
    }
}

/// Returns at least 16 bits, from bit `first` on. Those past the end are 0.
#[inline(always)]
fn bits_at(bytes: &[u8], first: usize) -> u32 {
    let word = match bytes[first / 8..] {
        [a, b, c, d, ..] => u32::from_le_bytes([a, b, c, d]),
        ref few => few
            .iter()
            .rev()
            .fold(0, |word, &byte| word << 8 | u32::from(byte)),
    };
    word >> (first % 8)
}

/// Converts whole numbers from 0 to 255 to bytes.
#[inline(always)]
pub fn to_bytes(numbers: &[f32], bytes: &mut [u8]) {
    for (byte, number) in bytes.iter_mut().zip(numbers) {
        *byte = (number + TO_LOW_BITS).to_bits() as u8;
    }
}

/// Returns whether any value is NaN. It never stops early, so that it vectorizes.
#[inline(always)]
pub fn has_nan(values: &[f32]) -> bool {
    values
        .iter()
        .fold(false, |found, value| found | value.is_nan())
}

/// Stores a register as the `length` elements of a tensor from `start` on.
///
/// # Safety
/// The register holds `length` elements in whole blocks, and nothing else writes these elements of
/// the tensor.
#[inline(always)]
pub unsafe fn store<V: Vector>(
    register: *const f32,
    element: Element,
    tensor: SharedSlice<u8>,
    start: usize,
    length: usize,
) {
    const PIECE: usize = 64 * BLOCK;
    // SAFETY: the caller vouches for the register and owns these elements, whose range `pointer`
    // and `get` check.
    unsafe {
        match element {
            Element::Float | Element::Int => {
                let size = element.bytes(1);
                tensor
                    .pointer(start * size, length * size)
                    .copy_from_nonoverlapping(register.cast(), length * size);
            }
            Element::Bf16 => unreachable!("the CPU asks for no bfloat16"),
            Element::Byte => to_bytes(from_raw_parts(register, length), tensor.get(start, length)),
            Element::Bit => {
                for first in (0..length).step_by(PIECE) {
                    let mut bits = [[0; 2]; PIECE / BLOCK];
                    let length = PIECE.min(length - first);
                    let blocks = from_raw_parts(register.add(first).cast(), length.div_ceil(BLOCK));
                    for (bits, flags) in bits.iter_mut().zip(blocks) {
                        *bits = block_bits::<V>(flags);
                    }
                    store_bits(bits.as_flattened(), tensor, start + first, length);
                }
            }
        }
    }
}

/// Packs a block of booleans into bits.
#[inline(always)]
pub fn block_bits<V: Vector>(flags: &[f32; BLOCK]) -> [u8; 2] {
    let mut bits = 0;
    for lane in (0..BLOCK).step_by(V::LANES) {
        bits |= V::load(&flags[lane..]).to_bits() << lane;
    }
    (bits as u16).to_le_bytes()
}

/// Stores `length` bits in a tensor from bit `start` on. A byte at either end may also hold the
/// bits of another task.
///
/// # Safety
/// Nothing else writes these bits of the tensor.
#[inline(always)]
pub unsafe fn store_bits(bits: &[u8], tensor: SharedSlice<u8>, start: usize, length: usize) {
    let head = (start.wrapping_neg() % 8).min(length);
    let whole = (length - head) / 8;
    let tail = (length - head) % 8;
    // SAFETY: whole bytes belong to this task, and the others are only ever changed atomically.
    unsafe {
        let body = tensor.get(start.div_ceil(8).min(tensor.len()), whole);
        match head {
            0 => body.copy_from_slice(&bits[..whole]),
            _ => body
                .iter_mut()
                .enumerate()
                .for_each(|(at, byte)| *byte = bits_at(bits, head + 8 * at) as u8),
        }
        for (first, count) in [(0, head), (length - tail, tail)]
            .into_iter()
            .filter(|&(_, count)| count > 0)
        {
            let byte = AtomicU8::from_ptr(tensor.pointer((start + first) / 8, 1));
            let shift = (start + first) % 8;
            let own = ((1 << count) - 1) << shift;
            byte.fetch_and(!own, Ordering::Relaxed);
            byte.fetch_or(
                (bits_at(bits, first) as u8) << shift & own,
                Ordering::Relaxed,
            );
        }
    }
}
