//! FakeQuant to bytes as one loop, with the bias and the activation before it and the mask after
//! it.
//!
//! It follows nearly every layer, and term by term it would take a dozen passes over each tile.

use qat_expr::chain::{Chain, Function, Store, TermId};

use super::functions::{Argument, BLOCK, flag};
use super::math::clamp;
use super::transfer::{TO_LOW_BITS, block_bits, has_nan};
use crate::simd::Vector;

/// The constants of one such loop. Each range is its least and its greatest value.
#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    /// The range that the activation clamps to.
    activation: [f32; 2],
    /// The range in which the activation passes its gradient, if that is part of the mask.
    gate: [f32; 2],
    /// The range of the levels.
    levels: [f32; 2],
    /// What is added to a level to make it a byte.
    shift: f32,
}

/// The terms and writes of a chain that one such loop stands for.
pub struct QuantizeLoop {
    /// The term for the clamped level less its zero point.
    pub level: TermId,
    /// The two addends, the scale and the zero point. There may be no second addend.
    pub arguments: [Option<TermId>; 4],
    pub bounds: Bounds,
    /// The position of the write that takes the bytes.
    pub bytes: usize,
    /// The position of the write that takes the mask, if there is one.
    pub mask: Option<usize>,
}

const UNBOUNDED: [f32; 2] = [f32::NEG_INFINITY, f32::INFINITY];

impl QuantizeLoop {
    /// Recognizes the loop that ends in the write at position `bytes`.
    pub fn find(chain: &Chain, bytes: usize) -> Option<Self> {
        if chain.writes[bytes].store != Store::Level {
            return None;
        }
        let &[level, stored_zero] = chain.arguments_of(chain.writes[bytes].term, Function::Add)?
        else {
            return None;
        };
        let clamping @ &[ratio, zero, min, max] =
            chain.arguments_of(level, Function::Level(None))?
        else {
            return None;
        };
        let &[activated, scale] = chain.arguments_of(ratio, Function::Ratio(None))? else {
            return None;
        };
        let &[shifted, shift] = chain.arguments_of(stored_zero, Function::Add)? else {
            return None;
        };
        if shifted != zero {
            return None;
        }

        let activation = Activation::ending_in(chain, activated);
        let mut masks = chain
            .writes
            .iter()
            .enumerate()
            .filter(|(_, write)| write.store == Store::Packed);
        let (mask, gate) = masks
            .find_map(|(index, write)| Some((index, activation.gate(chain, write.term, clamping)?)))
            .unzip();
        let bounds = Bounds {
            activation: [activation.low, activation.high],
            gate: gate.unwrap_or(UNBOUNDED),
            levels: [chain.number_of(min)?, chain.number_of(max)?],
            shift: chain.number_of(shift)?,
        };
        let (x, bias) = match chain.arguments_of(activation.x, Function::Add) {
            Some(&[x, bias]) => (x, Some(bias)),
            _ => (activation.x, None),
        };
        Some(Self {
            level,
            arguments: [Some(x), bias, Some(scale), Some(zero)],
            bounds,
            bytes,
            mask,
        })
    }
}

/// The terms of `min(max(x, low), high)`, which covers Relu and Clip. A bound that the chain lacks
/// is infinite, and its term is the one before.
struct Activation {
    x: TermId,
    /// The term `max(x, low)`.
    raised: TermId,
    result: TermId,
    low: f32,
    high: f32,
}

impl Activation {
    fn ending_in(chain: &Chain, result: TermId) -> Self {
        // Takes a `Min` or `Max` with a constant apart.
        let bounded = |term, function| {
            let arguments = chain.arguments_of(term, function)?;
            let bound = chain.number_of(arguments[1])?;
            (!bound.is_nan()).then_some((arguments[0], bound))
        };
        let (raised, high) = bounded(result, Function::Min).unwrap_or((result, f32::INFINITY));
        let (x, low) = bounded(raised, Function::Max).unwrap_or((raised, f32::NEG_INFINITY));
        Self {
            x,
            raised,
            result,
            low,
            high,
        }
    }

    /// Returns the range of `x` that a mask passes, if the loop can compute that mask. `clamping`
    /// are the arguments of the quantizer's level.
    fn gate(&self, chain: &Chain, mask: TermId, clamping: &[TermId]) -> Option<[f32; 2]> {
        let is_inside = |term| chain.arguments_of(term, Function::Inside(None)) == Some(clamping);
        if is_inside(mask) {
            return Some(UNBOUNDED);
        }
        let &[inside, passes] = chain.arguments_of(mask, Function::And)? else {
            return None;
        };
        if !is_inside(inside) {
            return None;
        }
        // Clip passes its gradient where it changed nothing.
        if chain.arguments_of(passes, Function::Equal) == Some(&[self.x, self.result])
            && self.low <= self.high
        {
            return Some([self.low, self.high]);
        }
        // Relu passes it where its input, or its result, is positive.
        let &[greater, less] = chain.arguments_of(passes, Function::Greater)? else {
            return None;
        };
        let has_sign_of_x = greater == self.x || greater == self.raised && self.low <= 0.0;
        (has_sign_of_x && chain.number_of(less)? == 0.0)
            .then_some([0.0_f32.next_up(), f32::INFINITY])
    }
}

/// Fills three registers: with the levels less their zero point, their bytes, and the mask's bits.
/// Returns false if it may have met NaN.
///
/// # Safety
/// The arguments hold so many blocks, and each result has room for as many.
#[inline(always)]
pub unsafe fn quantize<V: Vector>(
    bounds: Bounds,
    arguments: [Argument; 4],
    [levels, bytes, bits]: [*mut f32; 3],
    blocks: usize,
) -> bool {
    let Bounds {
        activation: [low, high],
        gate,
        levels: [min, max],
        shift,
    } = bounds;
    // A NaN among the levels survives in their totals.
    let mut totals = [0.0_f32; BLOCK];
    for block in 0..blocks {
        let [x, bias, scale, zero] = arguments;
        // SAFETY: the caller vouches for so many blocks of each argument.
        let [x, bias, scale, zero]: [[f32; BLOCK]; 4] = unsafe {
            [
                x.block(block),
                bias.block(block),
                scale.block(block),
                zero.block(block),
            ]
        };
        let mut centred = [0.0; BLOCK];
        let mut stored = [0; BLOCK];
        let mut flags = [0.0; BLOCK];
        for lane in 0..BLOCK {
            let x = x[lane] + bias[lane];
            let unclamped = (clamp(x, low, high) / scale[lane]).round_ties_even() + zero[lane];
            let level = clamp(unclamped, min, max);
            flags[lane] = flag((level == unclamped) & (x >= gate[0]) & (x <= gate[1]));
            stored[lane] = (level + (shift + TO_LOW_BITS)).to_bits() as u8;
            centred[lane] = level - zero[lane];
            totals[lane] += level;
        }
        // SAFETY: the caller vouches that each result has room for so many blocks.
        unsafe {
            levels.cast::<[f32; BLOCK]>().add(block).write(centred);
            bytes.cast::<[u8; BLOCK]>().add(block).write(stored);
            bits.cast::<[u8; 2]>()
                .add(block)
                .write(block_bits::<V>(&flags));
        }
    }
    !has_nan(&totals)
}
