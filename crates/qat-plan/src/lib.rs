//! A graph and the shapes of its inputs, turned into a plan: the steps that are left once shape arithmetic and
//! constants are folded, with the moment at which each value dies. A plan knows no device.
//!
//! Internal to `qat`: this crate has no stable API.

use std::collections::HashMap;
use std::hint::black_box;

use anyhow::{Context, Result, ensure};
use qat_graph::operators::{self, Role};
use qat_graph::{Fact, Facts, Graph, Node, Site, show_dims};

/// Results below this size are taken to fit in memory.
const LARGE_BYTES: usize = 1 << 28;

/// A position in [`Plan::values`].
pub type Slot = usize;

pub struct Plan {
    /// Every size is known. A value that the fact holds is a constant, which no step computes.
    pub values: Vec<Fact>,
    pub inputs: Vec<Slot>,
    pub steps: Vec<Step>,
    pub outputs: Vec<Slot>,
}

pub struct Step {
    pub node: Node,
    pub operands: Vec<Option<Operand>>,
    pub results: Vec<Slot>,
    /// Which results something reads.
    pub wanted: Vec<bool>,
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

    /// The slots of the constants that a step or an output needs.
    pub fn constants(&self) -> Vec<Slot> {
        let operands = self.steps.iter().flat_map(|step| step.operands.iter().flatten().map(|operand| operand.slot));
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
        ensure!(
            bytes(largest) < LARGE_BYTES || can_reserve(bytes(largest)),
            "{}: its result of shape {} takes {} MiB, which does not fit in memory; use a smaller batch size",
            step.node.describe(),
            show_dims(&largest.shape),
            bytes(largest) >> 20
        );
        Ok(())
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

#[derive(Default)]
struct Planner<'a> {
    facts: Facts,
    slots: HashMap<&'a str, Slot>,
    values: Vec<Fact>,
    steps: Vec<Step>,
}

impl<'a> Planner<'a> {
    fn add_source(&mut self, name: &'a str, fact: Fact) -> Slot {
        self.facts.insert(name, fact.clone());
        self.add_value(name, fact)
    }

    fn add_value(&mut self, name: &'a str, fact: Fact) -> Slot {
        self.slots.insert(name, self.values.len());
        self.values.push(fact);
        self.values.len() - 1
    }

    fn add_node(&mut self, node: &'a Node) -> Result<()> {
        let results = self.facts.infer(node)?;
        for fact in &results {
            fact.sizes().with_context(|| node.describe())?;
        }
        let operand = |index| Some(Operand { slot: self.slots[node.input(index)?], is_last_use: false });
        let operands: Vec<_> = (0..node.inputs.len()).map(operand).collect();
        if let ([Some(first), ..], [result]) = (operands.as_slice(), results.as_slice())
            && is_identity(node, &self.values[first.slot], result)
        {
            self.slots.insert(&node.outputs[0], first.slot);
            return Ok(());
        }
        let is_folded = results.iter().all(|fact| fact.value.is_some());
        let results = node.outputs.iter().zip(results).map(|(name, fact)| self.add_value(name, fact)).collect();
        if !is_folded {
            self.steps.push(Step { node: node.clone(), operands, results, wanted: Vec::new() });
        }
        Ok(())
    }
}

fn can_reserve(bytes: usize) -> bool {
    let mut trial = Vec::<u8>::new();
    let fits = trial.try_reserve_exact(bytes).is_ok();
    // An allocation that nothing reads may be optimized away.
    black_box(trial);
    fits
}

/// Whether, at these shapes, the node's output is its first input.
fn is_identity(node: &Node, input: &Fact, output: &Fact) -> bool {
    let may_be = operators::role(node) == Role::Reshape
        || node.is_any(&["Cast", "Expand", "qat.SumToShape", "qat.StopGradient"]);
    may_be && input.dtype == output.dtype && input.shape == output.shape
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
    fn inputs_must_have_their_declared_shapes() {
        let error = Plan::new(&graph(|b| b.op("Relu", &["x"])), &[&[2, 7]]).err().unwrap();
        assert_eq!(error.to_string(), "'x' has shape [2, 7], but the model takes [batch, 6]");
    }
}
