//! The kernels of the steps that work on slices.

use anyhow::Result;
use qat_plan::memory::Memory;
use qat_plan::{Plan, Slot, Step};
use rayon::prelude::*;

use super::chain::BoundChain;
use super::slices::{Outcome, SlicedKernel, SlicedRun};
use super::{Cpu, concat, layers, optional, resize};
use crate::check::{checked_position, ensure_valid_labels};

/// The fewest bytes that are worth a task.
pub const TASK_BYTES: usize = 1 << 17;

/// The kernel for the sliced step with this index.
pub fn kernel(engine: &Cpu, plan: &Plan, memory: &Memory, index: usize) -> Result<SlicedKernel> {
    let step = &plan.steps[index];
    let run: SlicedRun = if let Some(chain) = step.any_chain() {
        let chain = BoundChain::new(chain, memory, index, step.layer().map(|layer| layer.raw));
        if let Some(layer) = step.layer() {
            return layers::kernel(plan, memory, step, layer, chain, engine.backward_precision);
        }
        Box::new(move |call| {
            let is_stored = chain.sink(&call.operands, call.results).run();
            Ok(if is_stored {
                Outcome::Done
            } else {
                Outcome::NeedsFloats
            })
        })
    } else {
        let order = &memory.orders[index];
        match step.node.kind().as_str() {
            "Concat" => concat::kernel(plan, memory, step, order)?,
            "Resize" | "qat.ResizeGrad" => resize::kernel(plan, step, order, engine.pool.clone())?,
            "Gather" => gather(plan, memory, step)?,
            "qat.CrossEntropy" | "qat.CrossEntropyGrad" => cross_entropy(plan, step)?,
            _ => optional::kernel(plan, step)?,
        }
    };
    Ok(SlicedKernel {
        run,
        multiply_adds: 0,
    })
}

/// The kernel for Gather, which copies one slice of bytes for each index.
fn gather(plan: &Plan, memory: &Memory, step: &Step) -> Result<SlicedRun> {
    let axis = plan.ctx(step).axis(0)?;
    let slots = step.reads().collect::<Vec<_>>();
    let view = &memory.views[slots[0]];
    let size = view.shape[axis];
    let slice_bytes = view.element.bytes(view.shape[axis + 1..].iter().product());
    Ok(Box::new(move |mut call| {
        let x = call.operands.bytes(slots[0]);
        let indices = call.operands.get::<i64>(slots[1]);
        for &index in indices {
            checked_position(index, size)?;
        }
        let slices_per_task = TASK_BYTES.div_ceil(slice_bytes);
        call.results[0]
            .par_chunks_mut(slices_per_task * slice_bytes)
            .enumerate()
            .for_each(|(piece, picked)| {
                let mut outer = piece * slices_per_task / indices.len();
                let mut at = piece * slices_per_task % indices.len();
                for picked in picked.chunks_exact_mut(slice_bytes) {
                    let position = if indices[at] < 0 {
                        indices[at] + size as i64
                    } else {
                        indices[at]
                    } as usize;
                    picked.copy_from_slice(
                        &x[(outer * size + position) * slice_bytes..][..slice_bytes],
                    );
                    at += 1;
                    if at == indices.len() {
                        outer += 1;
                        at = 0;
                    }
                }
            });
        Ok(Outcome::Done)
    }))
}

/// The kernel for cross-entropy, or for its gradient if the step has a third operand.
fn cross_entropy(plan: &Plan, step: &Step) -> Result<SlicedRun> {
    let slots: Vec<Slot> = step.reads().collect();
    let classes = plan.shape(slots[0])[plan.ctx(step).axis(1)?];
    Ok(Box::new(move |mut call| {
        let logits = call.operands.get::<f32>(slots[0]);
        let labels = call.operands.get::<i64>(slots[1]);
        ensure_valid_labels(labels, classes)?;
        let results = bytemuck::cast_slice_mut(call.results[0]);
        match slots.get(2) {
            Some(&dy) => qat_kernels_cpu::cross_entropy_gradient(
                logits,
                labels,
                call.operands.get(dy),
                results,
            ),
            None => qat_kernels_cpu::cross_entropy(logits, labels, results),
        }
        Ok(Outcome::Done)
    }))
}
