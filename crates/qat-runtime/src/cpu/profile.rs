//! The time that each step of a plan takes.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use qat_plan::chain::Store;
use qat_plan::memory::Memory;
use qat_plan::{Fused, Slot, Step};

/// The time that one step of a plan took, and the work that it did.
#[derive(Clone, Debug)]
pub struct StepTime {
    /// The operator, or what a chain mainly does.
    pub kernel: String,
    /// How a layer was computed: `int8`, `int16`, `rounded`, `bf16`, `f32`, `winograd` or `direct`. It is
    /// empty for other steps.
    pub method: &'static str,
    /// The name of its node's result.
    pub place: String,
    /// The wall-clock time of the step.
    pub time: Duration,
    /// The multiply-adds that the plain algorithm would need.
    pub multiply_adds: usize,
    /// The size of its operands and results, each counted once.
    pub bytes: usize,
}

/// Collects the time of every step that a CPU device runs.
#[derive(Default)]
pub struct Profiler(Mutex<Vec<StepTime>>);

impl Profiler {
    /// Removes and returns the steps since the last call, in their order.
    pub fn take(&self) -> Vec<StepTime> {
        std::mem::take(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Adds a step that has just run.
    pub(super) fn record(
        &self,
        time: Duration,
        step: &Step,
        memory: &Memory,
        method: &'static str,
        multiply_adds: usize,
    ) {
        let bytes = bytes_moved(step, memory);
        let kernel = kernel_name(step);
        let place = step.node.outputs.first().cloned().unwrap_or_default();
        let entry = StepTime {
            kernel,
            method,
            place,
            time,
            multiply_adds,
            bytes,
        };
        self.0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .push(entry);
    }
}

/// The bytes that a step reads and writes. A Gather and its gradient touch only the slices that
/// were picked.
fn bytes_moved(step: &Step, memory: &Memory) -> usize {
    let bytes = |slot: Slot| memory.views[slot].bytes();
    if step.node.is("Gather") {
        2 * bytes(step.results[0])
    } else if step.node.is("qat.GatherGrad") {
        2 * bytes(step.reads().next().unwrap_or_default())
    } else {
        let slots = step.reads().chain(step.results.iter().copied());
        slots.map(|slot| bytes(memory.views[slot].storage)).sum()
    }
}

/// The name under which a profile lists a step.
fn kernel_name(step: &Step) -> String {
    let Some(Fused::Chain(chain)) = &step.fused else {
        return step.node.op_type.clone();
    };
    let name = match &chain.writes[..] {
        _ if !chain.row_axes.is_empty() => "chain over rows",
        _ if chain.quantizes() => "chain with FakeQuant",
        [write] if chain.terms.len() == 1 && !matches!(write.store, Store::Fold(_)) => "copy",
        _ => "chain",
    };
    name.into()
}
