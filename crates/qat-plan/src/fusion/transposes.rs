//! Lets a Gemm write its result transposed, where that is all that is wanted of it.
//!
//! The gradient of a weight that is stored transposed is such a result. It would otherwise be
//! copied once more.

use crate::plan::Plan;
use crate::uses::Uses;

/// Replaces each Transpose of a Gemm without a bias by the Gemm of the swapped operands.
pub fn absorb(plan: &mut Plan) {
    let uses = Uses::of(plan);
    let mut is_absorbed = vec![false; plan.steps.len()];
    for index in 0..plan.steps.len() {
        let step = &plan.steps[index];
        if !step.node.is("Gemm") || step.operand(2).is_some() {
            continue;
        }
        let Some(reader) = uses.only_reader(step.results[0]) else {
            continue;
        };
        let transpose = &plan.steps[reader].node;
        if !transpose.is("Transpose") || transpose.ints("perm").is_some_and(|perm| perm != [1, 0]) {
            continue;
        }
        is_absorbed[reader] = true;
        let results = plan.steps[reader].results.clone();
        let step = &mut plan.steps[index];
        let node = &step.node;
        step.node = node
            .clone()
            .with("transA", !node.flag("transB"))
            .with("transB", !node.flag("transA"));
        step.operands.swap(0, 1);
        step.results = results;
    }
    let mut is_absorbed = is_absorbed.into_iter();
    plan.steps.retain(|_| is_absorbed.next() == Some(false));
}
