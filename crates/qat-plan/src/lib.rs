//! A graph and the shapes of its inputs, turned into a plan: the steps that are left once shape arithmetic and
//! constants are folded, with the moment at which each value dies. A plan knows no device.
//!
//! Internal to `qat`: this crate has no stable API.

pub mod chain;
mod fusion;
pub mod memory;
mod planner;

use std::hint::black_box;

use anyhow::{Context, Result, ensure};
use qat_graph::{Fact, Graph, Node, Site, show_dims};

pub use fusion::{Fused, Fusions, Layer, Levels, Parameter, Update};
use planner::Planner;

/// Results below this size are taken to fit in memory.
const LARGE_BYTES: usize = 1 << 28;
/// The error of a run that does not fit in memory. It says what does not. A smaller batch may fit.
#[derive(Debug)]
pub struct OutOfMemory(pub String);

impl std::fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}; use a smaller batch size or smaller samples, or more memory", self.0)
    }
}

impl std::error::Error for OutOfMemory {}

pub use qat_expr::chain::Slot;

#[derive(Clone)]
pub struct Plan {
    /// Every size is known. A value that the fact holds is a constant, which no step computes.
    pub values: Vec<Fact>,
    pub inputs: Vec<Slot>,
    pub steps: Vec<Step>,
    pub outputs: Vec<Slot>,
}

#[derive(Clone)]
pub struct Step {
    /// Of a fused step, only for messages.
    pub node: Node,
    pub fused: Option<Fused>,
    pub operands: Vec<Option<Operand>>,
    pub results: Vec<Slot>,
    /// Which results something reads.
    pub wanted: Vec<bool>,
    /// Only gradients depend on it, so it may trade precision for speed.
    pub is_backward: bool,
}

impl Step {
    fn new(node: Node, operands: impl IntoIterator<Item = Option<Slot>>, results: Vec<Slot>) -> Self {
        let operands = operands.into_iter().map(|slot| Some(Operand { slot: slot?, is_last_use: false })).collect();
        Self { node, fused: None, operands, wanted: vec![true; results.len()], results, is_backward: false }
    }

    pub fn operand(&self, index: usize) -> Option<Slot> {
        Some(self.operands.get(index).copied()??.slot)
    }

    pub fn reads(&self) -> impl Iterator<Item = Slot> {
        self.operands.iter().flatten().map(|operand| operand.slot)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Operand {
    pub slot: Slot,
    /// Nothing reads the value afterwards, so the step may overwrite it.
    pub is_last_use: bool,
}

impl Plan {
    /// The graph must be sorted, and hold no composite operators.
    pub fn new(graph: &Graph, input_shapes: &[&[usize]]) -> Result<Self> {
        ensure!(input_shapes.len() == graph.inputs.len(), "the graph takes {} inputs", graph.inputs.len());
        let mut planner = Planner::default();
        let mut inputs = Vec::new();
        for (info, shape) in graph.inputs.iter().zip(input_shapes) {
            let (name, declared) = (&info.name, info.show_shape());
            ensure!(info.accepts(shape), "'{name}' has shape {shape:?}, but the model takes {declared}");
            let dtype = info.dtype.with_context(|| format!("the input '{name}' is not a tensor"))?;
            inputs.push(planner.add_source(name, Fact::fixed(dtype, shape)));
        }
        for (name, stored) in &graph.initializers {
            planner.add_source(name, Fact::constant(stored.tensor.clone()));
        }
        for node in &graph.nodes {
            planner.add_node(node)?;
        }
        let slot =
            |name| planner.slots.get(name).copied().with_context(|| format!("nothing makes the output '{name}'"));
        let outputs = graph.output_names().into_iter().map(slot).collect::<Result<_>>()?;
        let mut plan = Self { values: planner.values, inputs, steps: planner.steps, outputs };
        plan.mark_liveness();
        plan.check_memory()?;
        Ok(plan)
    }

    pub fn site<'a>(&'a self, step: &'a Step) -> Site<'a> {
        let inputs = step.operands.iter().map(|operand| operand.map(|operand| &self.values[operand.slot]));
        Site { node: &step.node, inputs: inputs.collect() }
    }

    /// Marks the steps that serve none but the outputs for which `is_gradient` holds, given their position.
    pub fn mark_backward(&mut self, is_gradient: impl Fn(usize) -> bool) {
        let mut is_forward = vec![false; self.values.len()];
        self.outputs.iter().enumerate().for_each(|(index, &slot)| is_forward[slot] |= !is_gradient(index));
        for step in self.steps.iter_mut().rev() {
            step.is_backward = !step.results.iter().any(|&slot| is_forward[slot]);
            step.reads().for_each(|slot| is_forward[slot] |= !step.is_backward);
        }
    }

    fn add_value(&mut self, fact: Fact) -> Slot {
        self.values.push(fact);
        self.values.len() - 1
    }

    pub fn shape(&self, slot: Slot) -> Vec<usize> {
        self.values[slot].shape.iter().map(|size| size.expect("a plan knows every size")).collect()
    }

    /// The slots of the constants that a step or an output needs.
    pub fn constants(&self) -> Vec<Slot> {
        let operands = self.steps.iter().flat_map(Step::reads);
        let mut slots: Vec<Slot> = operands.chain(self.outputs.iter().copied()).collect();
        slots.retain(|&slot| self.values[slot].value.is_some());
        slots.sort_unstable();
        slots.dedup();
        slots
    }

    /// A failed allocation would abort the process, so the largest result is tried first. Reserving touches no page.
    fn check_memory(&self) -> Result<()> {
        let bytes = |fact: &Fact| fact.count().unwrap_or(0).saturating_mul(fact.dtype.bits().div_ceil(8));
        let results =
            self.steps.iter().flat_map(|step| step.results.iter().map(move |&slot| (step, &self.values[slot])));
        let Some((step, largest)) = results.rev().max_by_key(|(_, fact)| bytes(fact)) else { return Ok(()) };
        if bytes(largest) < LARGE_BYTES || can_reserve(bytes(largest)) {
            return Ok(());
        }
        let result = format!("{}: its result of shape {}", step.node.describe(), show_dims(&largest.shape));
        Err(OutOfMemory(format!("{result} takes {} MiB, which does not fit in memory", bytes(largest) >> 20)).into())
    }

    /// Drops the steps that nothing depends on, and finds each value's last use.
    fn mark_liveness(&mut self) {
        let mut read_later = vec![false; self.values.len()];
        self.outputs.iter().for_each(|&slot| read_later[slot] = true);
        self.steps.reverse();
        self.steps.retain_mut(|step| {
            step.wanted = step.results.iter().map(|&slot| read_later[slot]).collect();
            let needed = step.wanted.contains(&true);
            for operand in step.operands.iter_mut().rev().flatten().filter(|_| needed) {
                operand.is_last_use = !std::mem::replace(&mut read_later[operand.slot], true);
            }
            needed
        });
        self.steps.reverse();
    }
}

pub fn can_reserve(bytes: usize) -> bool {
    let mut trial = Vec::<u8>::new();
    let fits = trial.try_reserve_exact(bytes).is_ok();
    // An allocation that nothing reads may be optimized away.
    black_box(trial);
    fits
}

#[cfg(test)]
mod tests {
    use qat_graph::{Builder, DType, Extent, ValueInfo};

    use super::*;

    fn graph(build: impl Fn(&Builder) -> String) -> Graph {
        let builder = Builder::default();
        let output = ValueInfo::new(&build(&builder), DType::Float32, []);
        let input = ValueInfo::new("x", DType::Float32, [Extent::Named("batch".into()), Extent::Fixed(6)]);
        Graph { nodes: builder.take_nodes(), inputs: vec![input], outputs: vec![output], ..Graph::default() }
    }

    fn kinds(plan: &Plan) -> Vec<String> {
        plan.steps.iter().map(|step| step.node.kind()).collect()
    }

    #[test]
    fn shape_arithmetic_identities_and_values_used_only_for_their_shape_leave_no_step() {
        let graph = graph(|b| {
            let rows = b.mul(&b.dim(&b.op("Exp", &["x"]), 0), &b.int(2));
            b.reshape_to(&b.sum_like(&b.op("Relu", &["x"]), "x"), &[&rows, &b.ints(&[-1])])
        });
        let plan = Plan::new(&graph, &[&[5, 6]]).unwrap();
        assert_eq!(kinds(&plan), ["Relu", "Reshape"]);
        assert_eq!(plan.values[plan.outputs[0]].shape, [Some(10), Some(3)]);
    }

    #[test]
    fn a_value_dies_at_its_last_use_only() {
        let plan = Plan::new(&graph(|b| b.add(&b.op("Relu", &["x"]), &b.mul("x", "x"))), &[&[1, 6]]).unwrap();
        let last_uses = |step: &Step| step.operands.iter().flatten().map(|operand| operand.is_last_use).collect();
        assert_eq!(
            plan.steps.iter().map(last_uses).collect::<Vec<Vec<_>>>(),
            [&[false][..], &[false, true], &[true, true]]
        );
    }

    #[test]
    fn a_step_is_backward_if_only_gradients_need_it() {
        let mut graph = graph(|b| {
            let shared = b.op("Relu", &["x"]);
            b.define("gradient", &b.op("Neg", &[&shared]));
            b.op("Exp", &[&shared])
        });
        graph.outputs.push(ValueInfo::new("gradient", DType::Float32, []));
        let mut plan = Plan::new(&graph, &[&[1, 6]]).unwrap();
        plan.mark_backward(|output| output == 1);
        assert_eq!(plan.steps.iter().map(|step| step.is_backward).collect::<Vec<_>>(), [false, true, false]);
    }

    #[test]
    fn inputs_must_have_their_declared_shapes() {
        let error = Plan::new(&graph(|b| b.op("Relu", &["x"])), &[&[2, 7]]).err().unwrap();
        assert_eq!(error.to_string(), "'x' has shape [2, 7], but the model takes [batch, 6]");
    }
}
