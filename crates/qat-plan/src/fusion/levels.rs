//! Stores a quantizer's result as one byte an element, for the steps that can read that.

use std::collections::HashMap;

use qat_expr::chain::{Chain, Function, Kind, Read, Slot, Store, Term, TermId, Write};
use qat_graph::operators::{self, Role, reshape};
use qat_graph::{DType, Fact, Tensor};

use super::Fusions;
use crate::levels::Levels;
use crate::plan::Plan;
use crate::step::{Layer, Operand, Step};

/// A value as bytes.
#[derive(Clone, Copy)]
struct ByteForm {
    slot: Slot,
    levels: Levels,
}

/// The byte forms so far, by the slot of their floats.
type ByteForms = HashMap<Slot, ByteForm>;

/// Gives every eligible result bytes beside its floats, and has steps read the bytes where they
/// can. Whichever form nobody reads in the end is dropped.
pub fn store(plan: &mut Plan, limits: Fusions) {
    let mut forms = ByteForms::new();
    for mut step in std::mem::take(&mut plan.steps) {
        if let Some(chain) = step.chain() {
            let tensors = |chain: &Chain| chain.reads.len() + chain.writes.len();
            let mut chain = Some(reading_levels(plan, chain, &forms))
                .filter(|chain| tensors(chain) <= limits.max_tensors())
                .unwrap_or_else(|| chain.clone());
            for write in chain.writes.clone() {
                if tensors(&chain) < limits.max_tensors()
                    && let Some(form) = add_levels(plan, &mut chain, &write)
                {
                    forms.insert(write.slot, form);
                }
            }
            step.set_chain(chain);
        } else if let Some(layer) = step.layer().cloned() {
            feed_levels(plan, &mut step, layer, &forms, limits);
        } else if let Some((twin, levels)) = moved(plan, &step, &forms) {
            forms.insert(
                step.results[0],
                ByteForm {
                    slot: twin.results[0],
                    levels,
                },
            );
            plan.steps.push(twin);
        }
        plan.steps.push(step);
    }
    plan.drop_unread_writes();
}

/// Has a layer read its two operands as bytes, where they have that form and its kernel takes it.
fn feed_levels(plan: &Plan, step: &mut Step, mut layer: Layer, forms: &ByteForms, limits: Fusions) {
    for index in 0..2 {
        if let Some(form) = step.operand(index).and_then(|slot| forms.get(&slot))
            && takes_levels(plan, step, index, &form.levels)
            && takes_scales(plan, step, &layer, &form.levels, limits)
        {
            step.operands[index] = Some(Operand::new(form.slot));
            layer.levels[index] = Some(form.levels);
        }
    }
    step.set_layer(layer);
}

/// Returns whether a layer's kernel can read its operand at `index` as these levels.
fn takes_levels(plan: &Plan, step: &Step, index: usize, levels: &Levels) -> bool {
    if plan.is_depthwise(step) {
        let image_index = if step.node.is("qat.ConvWeightGrad") {
            1
        } else {
            0
        };
        return levels.axis.is_none() && index == image_index;
    }
    if step.node.is("qat.MaxPoolGrad") && index == 0 {
        return false;
    }
    // Only a weight may have a scale for each channel.
    let is_weight = index == 1 && !step.node.is_any(&["qat.ConvWeightGrad", "qat.MaxPoolGrad"]);
    match levels.axis {
        None => true,
        Some(_) if step.node.is_any(&["MatMul", "Gemm"]) => {
            is_weight
                && step
                    .operand(1)
                    .is_some_and(|weight| plan.values[weight].rank() == 2)
        }
        Some(axis) => is_weight && axis == 0,
    }
}

/// Returns whether a device's GEMM can apply the scales of its second operand's levels.
fn takes_scales(plan: &Plan, step: &Step, layer: &Layer, levels: &Levels, limits: Fusions) -> bool {
    let (Some(axis), Some(max_depth)) = (levels.axis, limits.channel_scales_to_depth) else {
        return true;
    };
    if layer.levels[0].is_none() {
        return limits.bf16_backward && step.is_backward;
    }
    let shape = plan.shape(step.operand(1).unwrap_or_default());
    summed_axis(plan, step, levels).is_none()
        && shape.iter().product::<usize>() / shape[axis] <= max_depth
}

/// If a GEMM sums over the channels of its weight's levels, returns the axis of its first operand
/// that meets them.
pub fn summed_axis(plan: &Plan, step: &Step, levels: &Levels) -> Option<usize> {
    let node = &step.node;
    let axis = levels.axis?;
    match node.kind().as_str() {
        "qat.ConvInputGrad" => Some(1),
        "MatMul" if axis == 0 => Some(plan.values[step.operand(0)?].rank() - 1),
        "Gemm" if (axis == 0) != node.flag("transB") => Some(usize::from(!node.flag("transA"))),
        _ => None,
    }
}

/// If a step reshapes or transposes a value that has bytes, returns the same step for the bytes,
/// with their quantizer after it.
fn moved(plan: &mut Plan, step: &Step, forms: &ByteForms) -> Option<(Step, Levels)> {
    let &ByteForm {
        slot: bytes,
        mut levels,
    } = forms.get(&step.operand(0)?)?;
    if step.node.is("Transpose") {
        let order = reshape::permutation(&plan.ctx(step)).ok()?;
        levels.axis = levels
            .axis
            .and_then(|axis| order.iter().position(|&from| from == axis));
    } else if operators::role(&step.node) != Role::Reshape || levels.axis.is_some() {
        return None;
    }
    let mut twin = step.clone();
    twin.operands[0] = Some(Operand::new(bytes));
    twin.results = vec![plan.add_value(plan.values[step.results[0]].with_dtype(DType::UInt8))];
    Some((twin, levels))
}

/// If a write is the result of FakeQuant with at most 256 integer levels, adds a write of its
/// bytes.
fn add_levels(plan: &mut Plan, chain: &mut Chain, write: &Write) -> Option<ByteForm> {
    if write.store != Store::Each {
        return None;
    }
    let &[level, scale] = chain.arguments_of(write.term, Function::Dequantize)? else {
        return None;
    };
    let &[_, zero_point, min, max] = chain.arguments_of(level, Function::Level(None))? else {
        return None;
    };
    let given_zero_point = chain
        .arguments_of(zero_point, Function::To(Kind::Float))
        .map_or(zero_point, |given| given[0]);
    let offset = match (chain.number_of(min)?, chain.number_of(max)?) {
        (min, max) if min.fract() != 0.0 || max.fract() != 0.0 => return None,
        (0.0.., ..=255.0) => 0_u8,
        (-128.0.., ..=127.0) => 128,
        _ => return None,
    };
    let (scale, axis) = parameter(plan, chain, scale)?;
    let (zero_slot, zero_axis) = parameter(plan, chain, given_zero_point)?;
    if axis != zero_axis {
        return None;
    }

    let shift = chain.float(offset.into());
    let stored_zero = chain.apply(Function::Add, &[zero_point, shift]);
    let term = chain.apply(Function::Add, &[level, stored_zero]);
    let slot = plan.add_value(Fact::fixed(DType::UInt8, &chain.shape));
    chain.writes.push(Write {
        slot,
        term,
        store: Store::Level,
    });
    Some(ByteForm {
        slot,
        levels: Levels {
            scale,
            zero_point: zero_slot,
            offset,
            axis,
        },
    })
}

/// Returns the slot of a scale or zero point and the axis that it runs along, unless it runs along
/// several or has blocks.
fn parameter(plan: &mut Plan, chain: &Chain, term: TermId) -> Option<(Slot, Option<usize>)> {
    if let Some(number) = chain.number_of(term) {
        return Some((plan.add_value(Fact::constant(Tensor::scalar(number))), None));
    }
    let Term::Read(read) = chain.terms[term].0 else {
        return None;
    };
    let Read {
        slot,
        shape,
        block: None,
        ..
    } = &chain.reads[read]
    else {
        return None;
    };
    let mut axes = (0..shape.len()).filter(|&axis| shape[axis] != 1);
    let axis = axes.next();
    axes.next().is_none().then_some((*slot, axis))
}

/// Returns the chain, with each quantized operand that has one scale rebuilt from its bytes.
fn reading_levels(plan: &Plan, chain: &Chain, forms: &ByteForms) -> Chain {
    let mut front = Chain::over(&chain.shape);
    for read in chain
        .reads
        .iter()
        .filter(|read| read.shape == chain.shape && read.block.is_none())
    {
        let Some(&ByteForm {
            slot,
            levels: levels @ Levels { axis: None, .. },
        }) = forms.get(&read.slot)
        else {
            continue;
        };
        let scale = front.read_along(levels.scale, None, Kind::Float);
        let level = read_level(plan, &mut front, slot, &levels);
        let term = front.apply(Function::Dequantize, &[level, scale]);
        front.writes.push(Write {
            slot: read.slot,
            term,
            store: Store::Each,
        });
    }
    front.absorb(chain);
    front.keeping(|slot| chain.writes.iter().any(|write| write.slot == slot))
}

/// Adds the terms that read bytes and take their zero point off, and returns the last.
pub fn read_level(plan: &Plan, chain: &mut Chain, bytes: Slot, levels: &Levels) -> TermId {
    let kind = Kind::of(plan.values[levels.zero_point].dtype);
    let mut zero_point = chain.read_along(levels.zero_point, levels.axis, kind);
    if kind != Kind::Float {
        zero_point = chain.apply(Function::To(Kind::Float), &[zero_point]);
    }
    let byte = chain.read_broadcast(bytes, &chain.shape.clone(), Kind::Float);
    let shift = chain.float(levels.offset.into());
    let stored_zero = chain.apply(Function::Add, &[zero_point, shift]);
    chain.apply(Function::Sub, &[byte, stored_zero])
}
