//! Concat, Resize and cross-entropy, whose tensors are dense in an order that the plan has chosen.

use anyhow::Result;
use qat_kernels_gpu::{Lines, Storage};
use qat_plan::{Plan, Slot, Step};

use super::{GpuEngine, ViewKernel};
use crate::check::Check;
use crate::operators::resized_axes;

/// The kernel for one of these operators, or `None` for another.
pub fn kernel(
    engine: &GpuEngine,
    plan: &Plan,
    step: &Step,
    order: &[usize],
) -> Result<Option<ViewKernel>> {
    Ok(Some(match step.node.kind().as_str() {
        "Concat" => concat(plan, step, order)?,
        "Resize" | "qat.ResizeGrad" => resize(engine, plan, step, order)?,
        "qat.CrossEntropy" | "qat.CrossEntropyGrad" => cross_entropy(engine, plan, step)?,
        _ => return Ok(None),
    }))
}

fn concat(plan: &Plan, step: &Step, order: &[usize]) -> Result<ViewKernel> {
    let axis = plan.ctx(step).axis(0)?;
    let lines = Lines::in_order(&plan.shape(step.results[0]), order, axis).outer;
    Ok(Box::new(move |gpu, step, values| {
        let part = |slot: Slot| {
            let view = values.view(slot);
            (
                view.handle,
                view.storage.bytes(view.shape.iter().product()) / 4 / lines,
            )
        };
        let parts: Vec<_> = step.reads().map(part).collect();
        gpu.concat(&parts, lines, values.buffer(step.results[0]));
    }))
}

/// The kernel for a float Resize or its gradient, with one launch for each axis.
fn resize(engine: &GpuEngine, plan: &Plan, step: &Step, order: &[usize]) -> Result<ViewKernel> {
    let x = step.reads().next().unwrap_or_default();
    let mut shape = plan.shape(x);
    let (axes, outside) = resized_axes(plan, step)?;
    let mut passes = Vec::new();
    for weights in axes {
        let lines = Lines::in_order(&shape, order, weights.axis);
        shape[weights.axis] = weights.rows.len();
        passes.push((lines, engine.gpu.taps(&weights.rows)));
    }
    let words = shape.iter().product();
    Ok(Box::new(move |gpu, step, values| {
        let y = values.buffer(step.results[0]);
        let mut source = values.buffer(x).clone();
        if passes.is_empty() {
            gpu.concat(&[(&source, words)], 1, y);
        }
        for (position, (lines, taps)) in passes.iter().enumerate() {
            let target = match passes.get(position + 1) {
                Some((next, _)) => gpu.temporary(Storage::Float.bytes(next.count())),
                None => y.clone(),
            };
            gpu.resize(*lines, taps, outside, &source, &target);
            source = target;
        }
    }))
}

/// The kernel for cross-entropy, or for its gradient if the step has a third operand. The logits have
/// their classes last.
fn cross_entropy(engine: &GpuEngine, plan: &Plan, step: &Step) -> Result<ViewKernel> {
    let slots: Vec<Slot> = step.reads().collect();
    let logits = plan.shape(slots[0]);
    let classes = logits[plan.ctx(step).axis(1)?];
    let shape = [logits.iter().product::<usize>() / classes, classes];
    let check = engine.check_id(Some(&step.node), Check::Label { classes });
    Ok(Box::new(move |gpu, step, values| {
        let [logits, labels] = [0, 1].map(|position| values.buffer(slots[position]));
        let result = values.buffer(step.results[0]);
        match slots.get(2) {
            Some(&dy) => {
                gpu.cross_entropy_backward(shape, [logits, labels, values.buffer(dy)], result)
            }
            None => gpu.cross_entropy(shape, [logits, labels], result, check),
        }
    }))
}
