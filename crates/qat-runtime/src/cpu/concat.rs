//! Concat, with the axes of its operands in any order that they share.

use anyhow::Result;
use qat_plan::memory::Memory;
use qat_plan::{Plan, Slot, Step};
use rayon::prelude::*;

use super::slices::{Outcome, SlicedRun};
use super::steps::TASK_BYTES;

/// The kernel for a Concat. It copies a line of each operand in turn.
pub fn kernel(plan: &Plan, memory: &Memory, step: &Step, order: &[usize]) -> Result<SlicedRun> {
    let axis = plan.ctx(step).axis(0)?;
    let shape = &memory.views[step.results[0]].shape;
    let slower = order.iter().take_while(|&&own| own != axis);
    let lines: usize = slower.map(|&own| shape[own]).product();
    let with_line = |slot: Slot| (slot, memory.views[slot].bytes() / lines);
    let operands: Vec<(Slot, usize)> = step.reads().map(with_line).collect();
    let line_bytes: usize = operands.iter().map(|(_, bytes)| bytes).sum();
    let task_lines = TASK_BYTES.div_ceil(line_bytes);
    Ok(Box::new(move |mut call| {
        let tasks = call.results[0].par_chunks_mut(task_lines * line_bytes);
        tasks.enumerate().for_each(|(task, joined)| {
            let mut start = 0;
            for &(slot, bytes) in &operands {
                let own =
                    call.operands.bytes(slot)[task * task_lines * bytes..].chunks_exact(bytes);
                for (line, own) in joined.chunks_exact_mut(line_bytes).zip(own) {
                    line[start..][..bytes].copy_from_slice(own);
                }
                start += bytes;
            }
        });
        Ok(Outcome::Done)
    }))
}
