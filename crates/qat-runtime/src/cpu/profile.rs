//! The time that each step of a plan takes.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use qat_plan::chain::{Function, Store, Term};
use qat_plan::memory::Memory;
use qat_plan::{Fused, Step};

#[derive(Clone, Debug)]
pub struct StepTime {
    /// The operator, or what a chain mainly does.
    pub kernel: String,
    /// `int8`, `int16`, `bf16`, `f32`, `winograd` or `direct` for a layer, and otherwise empty.
    pub method: &'static str,
    /// The name of its node's result.
    pub place: String,
    pub time: Duration,
    /// Of the plain algorithm.
    pub multiply_adds: usize,
    /// Of its operands and results, each once.
    pub bytes: usize,
}

#[derive(Default)]
pub struct Profiler(Mutex<Vec<StepTime>>);

impl Profiler {
    /// The steps since the last call, in their order.
    pub fn take(&self) -> Vec<StepTime> {
        std::mem::take(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub(super) fn record(
        &self,
        time: Duration,
        step: &Step,
        memory: &Memory,
        method: &'static str,
        multiply_adds: usize,
    ) {
        let storages = step.reads().chain(step.results.iter().copied()).map(|slot| memory.views[slot].storage);
        let mut bytes = storages.map(|slot| memory.views[slot].bytes()).sum();
        if step.node.is_any(&["Gather", "qat.GatherGrad"]) {
            let picked = if step.node.is("Gather") { step.results[0] } else { step.reads().next().unwrap_or_default() };
            bytes = 2 * memory.views[picked].bytes();
        }
        let (kernel, place) = (kernel_name(step), step.node.outputs.first().cloned().unwrap_or_default());
        let entry = StepTime { kernel, method, place, time, multiply_adds, bytes };
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push(entry);
    }
}

fn kernel_name(step: &Step) -> String {
    let Some(Fused::Chain(chain)) = &step.fused else { return step.node.op_type.clone() };
    let quantizes = chain.terms.iter().any(|(term, _)| matches!(term, Term::Apply(Function::Ratio(_), _)));
    let name = match &chain.writes[..] {
        _ if !chain.row_axes.is_empty() => "chain over rows",
        _ if quantizes => "chain with FakeQuant",
        [write] if chain.terms.len() == 1 && !matches!(write.store, Store::Fold(_)) => "copy",
        _ => "chain",
    };
    name.into()
}
