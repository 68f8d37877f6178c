//! The CPU's kernels for the operators that other devices run by their function bodies.

use anyhow::{Result, bail};
use bytemuck::cast_slice_mut;
use qat_graph::InferenceContext;
use qat_graph::operators::causal_attention::{self, CAUSAL_ATTENTION, CAUSAL_ATTENTION_GRAD};
use qat_graph::operators::divergence::{self, KL_DIVERGENCE, KL_DIVERGENCE_GRAD};
use qat_graph::operators::packed::{self, DEQUANTIZE_PACKED, DEQUANTIZE_PACKED_GRAD};
use qat_graph::operators::random::UNIFORM;
use qat_graph::operators::rotate::{self, ROTATE};
use qat_kernels_cpu::{Attention, LogitPair, PackedLevels};
use qat_plan::{Plan, Slot, Step};

use super::slices::{Outcome, SlicedRun};

/// Whether a kernel here takes the node at these sizes. Every input must have elements, but for
/// attention's past, which must have none.
pub fn has_kernel(ctx: &InferenceContext) -> bool {
    let node = ctx.node;
    if node.is(UNIFORM) {
        return false;
    }
    let first_empty = if node.is_any(&[CAUSAL_ATTENTION, CAUSAL_ATTENTION_GRAD]) {
        causal_attention::past_input(node)
    } else {
        usize::MAX
    };
    let mut inputs = ctx.present().enumerate();
    inputs.all(|(index, fact)| (fact.count() == Some(0)) == (index >= first_empty))
}

/// The kernel for a step that [`has_kernel`] has accepted.
pub fn kernel(plan: &Plan, step: &Step) -> Result<SlicedRun> {
    match step.node.kind().as_str() {
        CAUSAL_ATTENTION | CAUSAL_ATTENTION_GRAD => attention(plan, step),
        DEQUANTIZE_PACKED | DEQUANTIZE_PACKED_GRAD => dequantize(step),
        KL_DIVERGENCE | KL_DIVERGENCE_GRAD => Ok(kl_divergence(step)),
        ROTATE => rotation(plan, step),
        _ => bail!("the CPU has no kernel for this step"),
    }
}

/// The kernel for attention, or for its gradient if the step has a fourth operand.
fn attention(plan: &Plan, step: &Step) -> Result<SlicedRun> {
    let spec = causal_attention::spec(&step.node)?;
    let slots: Vec<Slot> = step.reads().collect();
    let shape = plan.shape(slots[0]);
    Ok(Box::new(move |mut call| {
        let attention = Attention {
            spec,
            length: shape[1],
            head_size: shape[2] / spec.all_heads(),
            packed: call.operands.get(slots[0]),
            query_positions: call.operands.get(slots[1]),
            key_positions: call.operands.get(slots[2]),
        };
        let results = cast_slice_mut(call.results[0]);
        match slots.get(3) {
            Some(&dy) => attention.gradient(call.operands.get(dy), results),
            None => attention.run(results),
        }
        Ok(Outcome::Done)
    }))
}

/// The kernel that dequantizes packed levels, or finds the gradient of their scales.
fn dequantize(step: &Step) -> Result<SlicedRun> {
    let packing = packed::packing(&step.node)?;
    let slots: Vec<Slot> = step.reads().collect();
    let is_gradient = step.node.is(DEQUANTIZE_PACKED_GRAD);
    Ok(Box::new(move |mut call| {
        let levels = PackedLevels {
            packing,
            words: call.operands.get(slots[0]),
            zero_points: slots.get(2).map(|&slot| call.operands.get(slot)),
        };
        let floats = call.operands.get(slots[1]);
        let results = cast_slice_mut(call.results[0]);
        if is_gradient {
            levels.scale_gradient(floats, results);
        } else {
            levels.dequantize(floats, results);
        }
        Ok(Outcome::Done)
    }))
}

/// The kernel for the KL divergence, or for its gradient if the step has a third operand.
fn kl_divergence(step: &Step) -> SlicedRun {
    let sharpness = divergence::sharpness(&step.node);
    let slots: Vec<Slot> = step.reads().collect();
    Box::new(move |mut call| {
        let logits = LogitPair {
            student: call.operands.get(slots[0]),
            teacher: call.operands.get(slots[1]),
            sharpness,
        };
        let results = cast_slice_mut(call.results[0]);
        match slots.get(2) {
            Some(&dy) => logits.gradient(call.operands.get(dy), results),
            None => logits.divergence(results),
        }
        Ok(Outcome::Done)
    })
}

fn rotation(plan: &Plan, step: &Step) -> Result<SlicedRun> {
    let spec = rotate::spec(&step.node)?;
    let slots: Vec<Slot> = step.reads().collect();
    let tokens = plan.shape(slots[0])[..2].iter().product();
    Ok(Box::new(move |mut call| {
        let [x, cosines, sines] = [0, 1, 2].map(|index| call.operands.get(slots[index]));
        let y = cast_slice_mut(call.results[0]);
        qat_kernels_cpu::rotate(spec, tokens, x, [cosines, sines], y);
        Ok(Outcome::Done)
    }))
}
