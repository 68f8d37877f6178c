//! The kernels of the steps that work on slices.

use anyhow::{Result, bail};
use qat_graph::operators::gather::checked_index;
use qat_graph::operators::loss::IGNORED_LABEL;
use qat_kernels_cpu::{Expression, Operand, Sink};
use qat_plan::chain::{Chain, Read};
use qat_plan::memory::Memory;
use qat_plan::{Plan, Slot, Step};
use rayon::prelude::*;

use super::layers;
use super::slices::{Call, Readable};
use crate::check::Check;

/// The fewest bytes that are worth a task.
const TASK_BYTES: usize = 1 << 17;

/// Returns the method that it used, or `None` if a value cannot be stored as levels.
pub type Run = Box<dyn Fn(Call) -> Result<Option<&'static str>> + Send + Sync>;

pub struct SlicedKernel {
    pub run: Run,
    pub multiply_adds: usize,
}

pub fn kernel(plan: &Plan, memory: &Memory, index: usize, allows_bf16: bool) -> Result<SlicedKernel> {
    let step = &plan.steps[index];
    let chain =
        step.any_chain().map(|chain| BoundChain::new(chain, memory, index, step.layer().map(|layer| layer.raw)));
    let run: Run = match (chain, step.layer(), step.node.kind().as_str()) {
        (Some(epilogue), Some(layer), _) => return layers::kernel(plan, memory, step, layer, epilogue, allows_bf16),
        (Some(chain), ..) => Box::new(move |call| Ok(chain.sink(&call.operands, call.results).run().then_some(""))),
        (_, _, "Gather") => gather(plan, memory, step)?,
        (_, _, "qat.CrossEntropy" | "qat.CrossEntropyGrad") => cross_entropy(plan, step)?,
        _ => bail!("the CPU has no kernel for this step"),
    };
    Ok(SlicedKernel { run, multiply_adds: 0 })
}

/// A chain that is ready to run, and the slots that it reads.
pub struct BoundChain {
    expression: Expression,
    /// `None` for a layer's raw result.
    reads: Vec<Option<Slot>>,
}

impl BoundChain {
    fn new(chain: &Chain, memory: &Memory, step: usize, raw: Option<Slot>) -> Self {
        let stored = |read: &Read| Some(read.slot).filter(|&slot| Some(slot) != raw);
        let operand = |read: &Read| {
            let view = &memory.views[stored(read)?];
            Some(Operand { element: view.element, strides: view.strides_as(&read.shape) })
        };
        let expression =
            Expression::new(chain, &memory.orders[step], &chain.reads.iter().map(operand).collect::<Vec<_>>());
        Self { expression, reads: chain.reads.iter().map(stored).collect() }
    }

    pub fn sink<'a>(&'a self, operands: &Readable<'a>, results: Vec<&'a mut [u8]>) -> Sink<'a> {
        self.expression
            .bind(self.reads.iter().map(|read| read.map_or(&[][..], |slot| operands.bytes(slot))).collect(), results)
    }
}

fn gather(plan: &Plan, memory: &Memory, step: &Step) -> Result<Run> {
    let (axis, slots) = (plan.site(step).axis(0)?, step.reads().collect::<Vec<_>>());
    let view = &memory.views[slots[0]];
    let (size, slice) = (view.shape[axis], view.element.bytes(view.shape[axis + 1..].iter().product()));
    Ok(Box::new(move |mut call| {
        let (x, indices) = (call.operands.bytes(slots[0]), call.operands.get::<i64>(slots[1]));
        if let Some(&index) = indices.iter().find(|&&index| checked_index(index, size).is_err()) {
            return Err(Check::Index { size }.error([index, 0]));
        }
        let together = TASK_BYTES.div_ceil(slice);
        call.results[0].par_chunks_mut(together * slice).enumerate().for_each(|(piece, picked)| {
            let (mut outer, mut at) = (piece * together / indices.len(), piece * together % indices.len());
            for picked in picked.chunks_exact_mut(slice) {
                let position = if indices[at] < 0 { indices[at] + size as i64 } else { indices[at] } as usize;
                picked.copy_from_slice(&x[(outer * size + position) * slice..][..slice]);
                (outer, at) = if at + 1 == indices.len() { (outer + 1, 0) } else { (outer, at + 1) };
            }
        });
        Ok(Some(""))
    }))
}

fn cross_entropy(plan: &Plan, step: &Step) -> Result<Run> {
    let slots: Vec<Slot> = step.reads().collect();
    let classes = plan.shape(slots[0])[plan.site(step).axis(1)?];
    Ok(Box::new(move |mut call| {
        let (logits, labels) = (call.operands.get::<f32>(slots[0]), call.operands.get::<i64>(slots[1]));
        if let Some(&label) =
            labels.iter().find(|&&label| label != IGNORED_LABEL && !(0..classes as i64).contains(&label))
        {
            return Err(Check::Label { classes }.error([label, 0]));
        }
        let results = bytemuck::cast_slice_mut(call.results[0]);
        match slots.get(2) {
            Some(&dy) => qat_kernels_cpu::cross_entropy_gradient(logits, labels, call.operands.get(dy), results),
            None => qat_kernels_cpu::cross_entropy(logits, labels, results),
        }
        Ok(Some(""))
    }))
}
