//! Each function of a chain, as a loop over blocks that the compiler vectorizes.

use qat_expr::chain::{FloatFormat, Function, Kind};

use super::math::{self, clamp};
use crate::simd::Vector;

/// The elements that one turn of a loop takes.
pub const BLOCK: usize = 16;

/// The blocks of a function's argument.
#[derive(Clone, Copy)]
pub struct Argument {
    /// The first block, which may also be of integers.
    pub floats: *const f32,
    /// The mask for a block's index. It is 0 if one block stands for all, and otherwise all ones.
    pub mask: usize,
}

impl Argument {
    /// Reads one block.
    ///
    /// # Safety
    /// The argument holds elements of type `T`, and is uniform or has more than `index` blocks.
    #[inline(always)]
    pub unsafe fn block<T: Copy>(self, index: usize) -> [T; BLOCK] {
        // SAFETY: the mask turns the index into 0 for a uniform argument, and the caller vouches
        // for others.
        unsafe {
            self.floats
                .cast::<[T; BLOCK]>()
                .add(index & self.mask)
                .read_unaligned()
        }
    }
}

/// Returns the greater value, or NaN if either is NaN.
#[inline(always)]
pub fn maximum(a: f32, b: f32) -> f32 {
    if (b > a) | b.is_nan() { b } else { a }
}

/// Returns the lesser value, or NaN if either is NaN.
#[inline(always)]
pub fn minimum(a: f32, b: f32) -> f32 {
    if (b < a) | b.is_nan() { b } else { a }
}

/// Returns a boolean as a register holds it.
#[inline(always)]
pub fn flag(is_set: bool) -> f32 {
    if is_set { 1.0 } else { 0.0 }
}

/// Returns the level of a float8 quantizer.
#[inline(always)]
fn float_level(unclamped: f32, min: f32, max: f32, format: FloatFormat) -> f32 {
    math::narrow(clamp(unclamped, min, max), format)
}

/// Writes one block of a constant.
///
/// # Safety
/// `to` is aligned, and has room for a block.
#[inline(always)]
pub unsafe fn fill(bits: i64, is_int: bool, to: *mut f32) {
    if is_int {
        // SAFETY: the caller vouches for a block of integers.
        unsafe { to.cast::<[i64; BLOCK]>().write([bits; BLOCK]) }
    } else {
        // SAFETY: the caller vouches for a block of floats.
        unsafe { to.cast::<[u32; BLOCK]>().write([bits as u32; BLOCK]) }
    }
}

/// Repeats one block.
///
/// # Safety
/// `from` holds a block, and `to` is elsewhere and has room for so many.
#[inline(always)]
pub unsafe fn spread(from: *const f32, is_int: bool, to: *mut f32, blocks: usize) {
    let floats = BLOCK * (1 + usize::from(is_int));
    for block in 0..blocks {
        // SAFETY: this is one of the blocks that the caller vouches for.
        unsafe {
            to.add(block * floats)
                .copy_from_nonoverlapping(from, floats)
        };
    }
}

/// Applies a function to so many blocks. `is_int` says whether its last argument is an integer.
///
/// # Safety
/// The function's arguments hold so many blocks of their kinds, and `to` has room for as many.
#[inline(always)]
pub unsafe fn apply<V: Vector>(
    function: Function,
    is_int: bool,
    arguments: &[Argument; 4],
    to: *mut f32,
    blocks: usize,
) {
    // Runs what looks like a closure on each element. Its types are float unless it names them.
    macro_rules! each {
        (|$($name:ident: $type:ty),*| -> $result:ty { $body:expr }) => {{
            let [$($name,)* ..] = *arguments;
            for block in 0..blocks {
                $(
                    // SAFETY: the caller vouches for so many blocks of the argument's kind.
                    let $name = unsafe { $name.block::<$type>(block) };
                )*
                let mut results = [<$result>::default(); BLOCK];
                for lane in 0..BLOCK {
                    $(let $name = $name[lane];)*
                    results[lane] = $body;
                }
                // SAFETY: the caller vouches that `to` has room for so many blocks.
                unsafe { to.cast::<[$result; BLOCK]>().add(block).write(results) };
            }
        }};
        (|$($name:ident),*| $body:expr) => { each!(|$($name: f32),*| -> f32 { $body }) };
    }
    macro_rules! integers {
        (|$($name:ident),*| $body:expr) => { each!(|$($name: i64),*| -> i64 { $body }) };
    }
    use Function::*;
    match (function, is_int) {
        (Add, false) => each!(|a, b| a + b),
        (Sub, false) => each!(|a, b| a - b),
        (Mul | Dequantize | And, false) => each!(|a, b| a * b),
        (Div | Ratio(_), _) => each!(|a, b| a / b),
        (Remainder, _) => each!(|a, b| a % b),
        (Modulo, _) => each!(|a, b| if a % b != 0.0 && (a % b < 0.0) != (b < 0.0) {
            a % b + b
        } else {
            a % b
        }),
        (Pow, _) => each!(|a, b| a.powf(b)),
        (Max | Or, false) => each!(|a, b| maximum(a, b)),
        (Min, false) => each!(|a, b| minimum(a, b)),
        (Neg, false) => each!(|x| -x),
        (Abs, false) => each!(|x| x.abs()),
        (Sign, false) => each!(|x| if x.is_nan() {
            x
        } else {
            flag(x > 0.0) - flag(x < 0.0)
        }),
        (Floor, _) => each!(|x| x.floor()),
        (Ceil, _) => each!(|x| x.ceil()),
        (Round, _) => each!(|x| x.round_ties_even()),
        (Sqrt, _) => each!(|x| x.sqrt()),
        (Exp, _) => each!(|x| math::exp::<V>(x)),
        (Log, _) => {
            // LogSoftmax takes the logarithm of one sum for a whole row.
            let mut last_x = 1.0;
            let mut last_logarithm = 0.0;
            each!(|x| {
                if x != last_x {
                    last_x = x;
                    last_logarithm = x.ln();
                }
                last_logarithm
            })
        }
        (Sin, _) => each!(|x| x.sin()),
        (Cos, _) => each!(|x| x.cos()),
        (Erf, _) => each!(|x| math::erf::<V>(x)),
        (Sigmoid, _) => each!(|x| math::sigmoid::<V>(x)),
        (Tanh, _) => each!(|x| math::tanh::<V>(x)),
        (Softplus, _) => each!(|x| maximum(x, 0.0) + math::exp::<V>(-x.abs()).ln_1p()),
        (IsNaN, _) => each!(|x| flag(x.is_nan())),
        (Narrow(format), _) => each!(|x| math::narrow(x, format)),
        (Level(None), _) => {
            each!(|ratio, zero, min, max| clamp(ratio.round_ties_even() + zero, min, max) - zero)
        }
        (Level(Some(format)), _) => {
            each!(|ratio, zero, min, max| float_level(ratio + zero, min, max, format) - zero)
        }
        (Inside(None), _) => each!(|ratio, zero, min, max| {
            let level = ratio.round_ties_even() + zero;
            flag((level >= min) & (level <= max))
        }),
        (Inside(Some(_)), _) => {
            each!(|ratio, zero, min, max| flag((ratio + zero >= min) & (ratio + zero <= max)))
        }
        (Equal, false) => each!(|a, b| flag(a == b)),
        (Greater, false) => each!(|a, b| flag(a > b)),
        (AtLeast, false) => each!(|a, b| flag(a >= b)),
        (Select, false) => each!(|condition, a, b| if condition != 0.0 { a } else { b }),
        (Not, _) => each!(|x| 1.0 - x),
        (To(Kind::Float), false) => each!(|x| x),
        (To(Kind::Bool), false) => each!(|x| flag(x != 0.0)),
        (To(Kind::Int), false) => each!(|x: f32| -> i64 { x as i64 }),

        (Add, true) => integers!(|a, b| a.wrapping_add(b)),
        (Sub, true) => integers!(|a, b| a.wrapping_sub(b)),
        (Mul, true) => integers!(|a, b| a.wrapping_mul(b)),
        (Max, true) => integers!(|a, b| a.max(b)),
        (Min, true) => integers!(|a, b| a.min(b)),
        (Neg, true) => integers!(|x| x.wrapping_neg()),
        (Abs, true) => integers!(|x| x.wrapping_abs()),
        (Sign, true) => integers!(|x| x.signum()),
        (Wrap, _) => integers!(|x, least, span| (x.wrapping_sub(least) & span).wrapping_add(least)),
        (To(Kind::Int), true) => integers!(|x| x),
        (Equal, true) => each!(|a: i64, b: i64| -> f32 { flag(a == b) }),
        (Greater, true) => each!(|a: i64, b: i64| -> f32 { flag(a > b) }),
        (AtLeast, true) => each!(|a: i64, b: i64| -> f32 { flag(a >= b) }),
        (Select, true) => {
            each!(|condition: f32, a: i64, b: i64| -> i64 { if condition != 0.0 { a } else { b } })
        }
        (To(Kind::Float), true) => each!(|x: i64| -> f32 { x as f32 }),
        (To(Kind::Bool), true) => each!(|x: i64| -> f32 { flag(x != 0) }),
        (RowSum | RowMax, _) | (Dequantize | And | Or, true) => {
            unreachable!("{function:?} is no function of these")
        }
    }
}
