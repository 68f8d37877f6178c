//! Stores a quantizer's result as one byte an element, for the steps that can read that.

use std::collections::HashMap;

use qat_graph::operators::{self, Role, reshape};
use qat_graph::{DType, Fact, Tensor};

use super::Uses;
use crate::chain::{Chain, Function, Kind, Read, Store, Term, TermId, Write};
use crate::{Operand, Plan, Slot, Step};

/// A stored byte `b` stands for `(b - offset - zero_point) * scale`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Levels {
    pub scale: Slot,
    pub zero_point: Slot,
    /// 128 where levels can be negative, and otherwise 0.
    pub offset: u8,
    /// `None` for one scale.
    pub axis: Option<usize>,
}

/// The slot of the bytes, by that of the floats.
type Stored = HashMap<Slot, (Slot, Levels)>;

/// Every eligible result gets bytes beside its floats, and whichever nobody reads in the end is dropped.
pub fn store(plan: &mut Plan) {
    let mut stored = Stored::new();
    for mut step in std::mem::take(&mut plan.steps) {
        if let Some(chain) = step.chain() {
            let mut chain = reading_levels(plan, chain, &stored);
            for write in chain.writes.clone() {
                stored.extend(add_levels(plan, &mut chain, &write).map(|bytes| (write.slot, bytes)));
            }
            step.set_chain(chain);
        } else if let Some(mut layer) = step.layer().cloned() {
            for index in 0..2 {
                let bytes = step.operand(index).and_then(|slot| stored.get(&slot));
                if let Some(&(slot, levels)) = bytes.filter(|(_, levels)| takes(plan, &step, index, levels)) {
                    (step.operands[index], layer.levels[index]) =
                        (Some(Operand { slot, is_last_use: false }), Some(levels));
                }
            }
            step.set_layer(layer);
        } else if let Some((twin, levels)) = moved(plan, &step, &stored) {
            stored.insert(step.results[0], (twin.results[0], levels));
            plan.steps.push(twin);
        }
        plan.steps.push(step);
    }
    plan.mark_liveness();
    let uses = Uses::of(plan);
    for step in &mut plan.steps {
        if let Some(chain) = step.chain() {
            step.set_chain(chain.keeping(|slot| uses.is_output[slot] || !uses.readers[slot].is_empty()));
        }
    }
}

/// Whether a layer's kernel can read this operand as levels.
fn takes(plan: &Plan, step: &Step, index: usize, levels: &Levels) -> bool {
    let is_weight = index == 1 && !step.node.is_any(&["qat.ConvWeightGrad", "qat.MaxPoolGrad"]);
    match levels.axis {
        _ if step.is_depthwise(plan) => {
            levels.axis.is_none() && index == usize::from(step.node.is("qat.ConvWeightGrad"))
        }
        _ if step.node.is("qat.MaxPoolGrad") && index == 0 => false,
        None => true,
        Some(_) if step.node.is_any(&["MatMul", "Gemm"]) => {
            is_weight && step.operand(1).is_some_and(|weight| plan.values[weight].rank() == 2)
        }
        Some(axis) => is_weight && axis == 0,
    }
}

/// The same reshape or transpose, of the bytes.
fn moved(plan: &mut Plan, step: &Step, stored: &Stored) -> Option<(Step, Levels)> {
    let &(bytes, mut levels) = stored.get(&step.operand(0)?)?;
    if step.node.is("Transpose") {
        let order = reshape::permutation(&plan.site(step)).ok()?;
        levels.axis = levels.axis.and_then(|axis| order.iter().position(|&from| from == axis));
    } else if operators::role(&step.node) != Role::Reshape || levels.axis.is_some() {
        return None;
    }
    let mut twin = step.clone();
    twin.operands[0] = Some(Operand { slot: bytes, is_last_use: false });
    twin.results = vec![plan.add_value(plan.values[step.results[0]].with_dtype(DType::UInt8))];
    Some((twin, levels))
}

fn add_levels(plan: &mut Plan, chain: &mut Chain, write: &Write) -> Option<(Slot, Levels)> {
    let arguments = |term: TermId, wanted| match &chain.terms[term].0 {
        Term::Apply(function, arguments) if *function == wanted => Some(arguments.clone()),
        _ => None,
    };
    let [level, scale] = arguments(write.term, Function::Dequantize).filter(|_| write.store == Store::Each)?[..] else {
        return None;
    };
    let [_, zero_point, min, max] = arguments(level, Function::Level(None))?[..] else { return None };
    let given_zero_point = arguments(zero_point, Function::To(Kind::Float)).map_or(zero_point, |given| given[0]);
    let offset = match (chain.number_of(min)?, chain.number_of(max)?) {
        (min, max) if min.fract() != 0.0 || max.fract() != 0.0 => return None,
        (0.0.., ..=255.0) => 0_u8,
        (-128.0.., ..=127.0) => 128,
        _ => return None,
    };
    let ((scale, axis), (zero_slot, zero_axis)) =
        (parameter(plan, chain, scale)?, parameter(plan, chain, given_zero_point)?);
    (axis == zero_axis).then_some(())?;

    let shift = chain.float(offset.into());
    let stored_zero = chain.apply(Function::Add, &[zero_point, shift]);
    let term = chain.apply(Function::Add, &[level, stored_zero]);
    let slot = plan.add_value(Fact::fixed(DType::UInt8, &chain.shape));
    chain.writes.push(Write { slot, term, store: Store::Level });
    Some((slot, Levels { scale, zero_point: zero_slot, offset, axis }))
}

/// The slot of a scale or zero point, and the axis that it runs along.
fn parameter(plan: &mut Plan, chain: &Chain, term: TermId) -> Option<(Slot, Option<usize>)> {
    if let Some(number) = chain.number_of(term) {
        return Some((plan.add_value(Fact::constant(Tensor::scalar(number))), None));
    }
    let Term::Read(read) = chain.terms[term].0 else { return None };
    let Read { slot, shape, block: None, .. } = &chain.reads[read] else { return None };
    let mut axes = (0..shape.len()).filter(|&axis| shape[axis] != 1);
    let axis = axes.next();
    axes.next().is_none().then_some((*slot, axis))
}

/// The chain, with each quantized operand that has one scale rebuilt from its bytes.
fn reading_levels(plan: &Plan, chain: &Chain, stored: &Stored) -> Chain {
    let mut front = Chain::over(&chain.shape);
    for read in chain.reads.iter().filter(|read| read.shape == chain.shape && read.block.is_none()) {
        let Some(&(slot, levels @ Levels { axis: None, .. })) = stored.get(&read.slot) else { continue };
        let [scale, zero_point] = [levels.scale, levels.zero_point].map(|slot| {
            let kind = Kind::of(plan.values[slot].dtype);
            let given = front.read_broadcast(slot, &[], kind);
            if kind == Kind::Float { given } else { front.apply(Function::To(Kind::Float), &[given]) }
        });
        let (bytes, shift) =
            (front.read(Read { slot, ..read.clone() }, Kind::Float), front.float(levels.offset.into()));
        let stored_zero = front.apply(Function::Add, &[zero_point, shift]);
        let level = front.apply(Function::Sub, &[bytes, stored_zero]);
        let term = front.apply(Function::Dequantize, &[level, scale]);
        front.writes.push(Write { slot: read.slot, term, store: Store::Each });
    }
    front.absorb(chain);
    front.keeping(|slot| chain.writes.iter().any(|write| write.slot == slot))
}
