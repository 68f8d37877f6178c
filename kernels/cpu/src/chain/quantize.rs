//! FakeQuant to bytes as one loop, with the bias and the activation before it and the mask after it.
//!
//! It follows nearly every layer, and term by term it would take a dozen passes over each tile.

use qat_expr::chain::{Chain, Function, Store, Term, TermId};

use super::functions::{Argument, BLOCK, clamp, flag};
use super::transfer::{TO_LOW_BITS, block_bits};
use crate::simd::Vector;

/// The numbers of one such loop.
#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    activation: [f32; 2],
    /// Between which the activation passes its gradient, if that is part of the mask.
    gate: [f32; 2],
    levels: [f32; 2],
    /// Added to a level to make it a byte.
    shift: f32,
}

/// Where a chain has such a loop.
pub struct Quantizer {
    /// The term for the clamped level less its zero point.
    pub level: TermId,
    /// The two addends, the scale and the zero point. There may be no second addend.
    pub arguments: [Option<TermId>; 4],
    pub bounds: Bounds,
    /// The positions of the writes that it makes.
    pub bytes: usize,
    pub mask: Option<usize>,
}

const UNBOUNDED: [f32; 2] = [f32::NEG_INFINITY, f32::INFINITY];

impl Quantizer {
    /// The one that ends in this write.
    pub fn find(chain: &Chain, bytes: usize) -> Option<Self> {
        let of = |term: TermId, wanted| match &chain.terms[term].0 {
            Term::Apply(function, arguments) if *function == wanted => Some(&arguments[..]),
            _ => None,
        };
        (chain.writes[bytes].store == Store::Level).then_some(())?;
        let &[level, stored_zero] = of(chain.writes[bytes].term, Function::Add)? else { return None };
        let clamping @ &[ratio, zero, min, max] = of(level, Function::Level(None))? else { return None };
        let &[activated, scale] = of(ratio, Function::Ratio(None))? else { return None };
        let shift = chain.number_of(of(stored_zero, Function::Add).filter(|sum| sum[0] == zero)?[1])?;

        let bounded = |term, function, unbounded| {
            let bound = of(term, function).and_then(|pair| Some((pair[0], chain.number_of(pair[1])?)));
            bound.filter(|(_, bound)| !bound.is_nan()).unwrap_or((term, unbounded))
        };
        let (raised, high) = bounded(activated, Function::Min, UNBOUNDED[1]);
        let (x, low) = bounded(raised, Function::Max, UNBOUNDED[0]);
        let gate = |mask: TermId| {
            if of(mask, Function::Inside(None)) == Some(clamping) {
                return Some(UNBOUNDED);
            }
            let passes =
                of(mask, Function::And).filter(|both| of(both[0], Function::Inside(None)) == Some(clamping))?[1];
            if of(passes, Function::Equal) == Some(&[x, activated]) && low <= high {
                return Some([low, high]);
            }
            let &[greater, less] = of(passes, Function::Greater)? else { return None };
            (greater == x || greater == raised && low <= 0.0).then_some(())?;
            (chain.number_of(less)? == 0.0).then_some([0.0_f32.next_up(), UNBOUNDED[1]])
        };
        let mut masks = chain.writes.iter().enumerate().filter(|(_, write)| write.store == Store::Packed);
        let (mask, gate) = masks.find_map(|(index, write)| Some((index, gate(write.term)?))).unzip();

        let levels = [chain.number_of(min)?, chain.number_of(max)?];
        let bounds = Bounds { activation: [low, high], gate: gate.unwrap_or(UNBOUNDED), levels, shift };
        let (x, bias) = of(x, Function::Add).map_or((x, None), |sum| (sum[0], Some(sum[1])));
        Some(Self { level, arguments: [Some(x), bias, Some(scale), Some(zero)], bounds, bytes, mask })
    }
}

/// Fills three registers: with the levels less their zero point, their bytes, and the mask's bits. Returns false if
/// it may have met NaN.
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
    let Bounds { activation: [low, high], gate, levels: [min, max], shift } = bounds;
    let mut totals = [0.0_f32; BLOCK];
    for block in 0..blocks {
        let [x, bias, scale, zero] = arguments;
        let [x, bias, scale, zero]: [[f32; BLOCK]; 4] =
            unsafe { [x.block(block), bias.block(block), scale.block(block), zero.block(block)] };
        let (mut centred, mut stored, mut flags) = ([0.0; BLOCK], [0; BLOCK], [0.0; BLOCK]);
        for lane in 0..BLOCK {
            let x = x[lane] + bias[lane];
            let unclamped = (clamp(x, low, high) / scale[lane]).round_ties_even() + zero[lane];
            let level = clamp(unclamped, min, max);
            flags[lane] = flag((level == unclamped) & (x >= gate[0]) & (x <= gate[1]));
            stored[lane] = (level + (shift + TO_LOW_BITS)).to_bits() as u8;
            centred[lane] = level - zero[lane];
            totals[lane] += level;
        }
        unsafe {
            levels.cast::<[f32; BLOCK]>().add(block).write(centred);
            bytes.cast::<[u8; BLOCK]>().add(block).write(stored);
            bits.cast::<[u8; 2]>().add(block).write(block_bits::<V>(&flags));
        }
    }
    !super::transfer::has_nan(&totals)
}
