//! Computes cheap values again in the backward pass, so that they need not be kept until then.
//!
//! A value is cheap if elementwise operators, views or the unpacking of a weight make it from
//! values that are kept anyway. A transformer's block then keeps about half as much, and none of
//! its weights as floats.

use std::collections::HashMap;

use qat_expr::chain::Slot;
use qat_graph::operators::packed::DEQUANTIZE_PACKED;
use qat_graph::operators::{self, Role};

use crate::plan::Plan;
use crate::step::{Operand, Step};
use crate::uses::Uses;

impl Plan {
    /// Gives the backward steps their own copies of the cheap forward steps that they read. The
    /// plan must have its backward steps marked, and must not be fused yet.
    pub fn recompute_cheap_values(&mut self) {
        let recipes = cheap_steps(self);
        let steps = std::mem::take(&mut self.steps);
        let mut copier = Copier {
            plan: self,
            recipes,
            copies: HashMap::new(),
        };
        for mut step in steps {
            if step.is_backward {
                copier.redirect(&mut step);
            }
            copier.plan.steps.push(step);
        }
        self.mark_liveness();
    }
}

/// Returns the step that makes each cheap value of the forward pass.
fn cheap_steps(plan: &Plan) -> HashMap<Slot, Step> {
    let uses = Uses::of(plan);
    let mut is_at_hand: Vec<bool> = (0..plan.values.len())
        .map(|slot| {
            let mut readers = uses.readers[slot].iter();
            uses.makers[slot].is_none() || readers.any(|&reader| plan.steps[reader].is_backward)
        })
        .collect();
    // A loss in chunks takes turns between the passes. What it reads is kept throughout anyway.
    let mut is_kept = vec![false; plan.values.len()];
    let first_backward = plan.steps.iter().position(|step| step.is_backward);
    let later = &plan.steps[first_backward.unwrap_or(plan.steps.len())..];
    for slot in later
        .iter()
        .filter(|step| !step.is_backward)
        .flat_map(Step::reads)
    {
        is_kept[slot] = true;
    }
    let mut recipes = HashMap::new();
    for step in plan.steps.iter().filter(|step| !step.is_backward) {
        if let [result] = step.results[..]
            && is_cheap(step)
            && !is_kept[result]
            && step.reads().all(|slot| is_at_hand[slot])
        {
            is_at_hand[result] = true;
            recipes.insert(result, step.clone());
        }
    }
    recipes
}

fn is_cheap(step: &Step) -> bool {
    let node = &step.node;
    // A quantizer's result is kept as bytes, which is less than its input takes.
    !node.is("qat.FakeQuant")
        && (matches!(operators::role(node), Role::Elementwise | Role::Reshape)
            || node.is_any(&["Transpose", "Slice", "Cast", DEQUANTIZE_PACKED]))
}

/// Appends copies of forward steps to a plan, each just before its first backward reader.
struct Copier<'a> {
    plan: &'a mut Plan,
    recipes: HashMap<Slot, Step>,
    /// The copy of each value that has one so far.
    copies: HashMap<Slot, Slot>,
}

impl Copier<'_> {
    /// Makes a step read copies in the place of cheap values.
    fn redirect(&mut self, step: &mut Step) {
        for operand in step.operands.iter_mut().flatten() {
            *operand = Operand::new(self.copy_of(operand.slot));
        }
    }

    /// Returns the copy of a cheap value, and any other value as it is.
    fn copy_of(&mut self, slot: Slot) -> Slot {
        if let Some(mut step) = self.recipes.remove(&slot) {
            self.redirect(&mut step);
            let copy = self.plan.add_value(self.plan.values[slot].like());
            step.results = vec![copy];
            step.is_backward = true;
            self.plan.steps.push(step);
            self.copies.insert(slot, copy);
        }
        self.copies.get(&slot).copied().unwrap_or(slot)
    }
}

#[cfg(test)]
mod tests {
    use qat_graph::{Builder, DType, Graph, ValueInfo};

    use super::*;

    #[test]
    fn only_values_that_follow_cheaply_from_kept_ones_are_made_again() {
        let b = Builder::default();
        let kept = b.op("MatMul", &["x", "x"]);
        let cheap = b.op("Tanh", &[&b.op("Neg", &[&kept])]);
        let costly = b.op("Exp", &[&b.op("MatMul", &[&cheap, "x"])]);
        let gradient = b.mul(&b.add(&costly, &cheap), &kept);
        let outputs = [&costly, &gradient].map(|name| ValueInfo::new(name, DType::Float32, []));
        let graph = Graph {
            nodes: b.take_nodes(),
            inputs: vec![ValueInfo::fixed("x", DType::Float32, &[2, 2])],
            outputs: outputs.into(),
            ..Graph::default()
        };
        let mut plan = Plan::new(&graph, &[&[2, 2]]).unwrap();
        plan.mark_backward(|output| output == 1);
        plan.recompute_cheap_values();
        let backward = plan.steps.iter().filter(|step| step.is_backward);
        let kinds: Vec<String> = backward.map(|step| step.node.kind()).collect();
        assert_eq!(kinds, ["Neg", "Tanh", "Add", "Mul"]);
    }
}
