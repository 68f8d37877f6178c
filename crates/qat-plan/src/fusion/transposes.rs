//! Spares a plan the copies that the Transpose of a large matrix would bring.
//!
//! A weight that is stored transposed has its gradient from such a Transpose, and a table that is
//! tied to the last layer is looked up through one.

use qat_graph::Node;

use crate::plan::Plan;
use crate::step::Step;
use crate::uses::Uses;

/// Lets the neighbours of each Transpose of a matrix do without it, where they can.
pub fn absorb(plan: &mut Plan) {
    into_gemms(plan);
    into_lookups(plan);
}

fn transposes_matrix(plan: &Plan, step: &Step) -> bool {
    step.node.is("Transpose")
        && plan.values[step.results[0]].rank() == 2
        && step.node.ints("perm").is_none_or(|perm| perm == [1, 0])
}

/// Replaces each Transpose of a Gemm without a bias by the Gemm of the swapped operands.
fn into_gemms(plan: &mut Plan) {
    let uses = Uses::of(plan);
    let mut is_absorbed = vec![false; plan.steps.len()];
    for index in 0..plan.steps.len() {
        let step = &plan.steps[index];
        if !step.node.is("Gemm") || step.operand(2).is_some() {
            continue;
        }
        let reader = uses.only_reader(step.results[0]);
        let Some(reader) = reader.filter(|&at| transposes_matrix(plan, &plan.steps[at])) else {
            continue;
        };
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

/// Makes each Gather of rows of a transposed table pick columns, and transposes only those.
fn into_lookups(plan: &mut Plan) {
    let uses = Uses::of(plan);
    let steps = std::mem::take(&mut plan.steps);
    for step in &steps {
        let is_lookup = step.node.is("Gather") && step.node.int("axis").unwrap_or(0) == 0;
        let maker = step.operand(0).and_then(|table| uses.makers[table]);
        let maker = maker.map(|index| &steps[index]);
        let Some(transpose) = maker.filter(|maker| is_lookup && transposes_matrix(plan, maker))
        else {
            plan.steps.push(step.clone());
            continue;
        };
        let rows = &plan.values[step.results[0]];
        let mut shape = rows.shape.clone();
        shape.rotate_right(1);
        let order: Vec<usize> = (1..shape.len()).chain([0]).collect();
        let columns = plan.add_value(rows.with_shape(shape));
        let gather = step.node.clone().with("axis", 1);
        let back = Node::new("Transpose", &[], &[]).with("perm", order.as_slice());
        let new_steps = [
            Step::new(
                gather,
                [transpose.operand(0), step.operand(1)],
                vec![columns],
            ),
            Step::new(back, [Some(columns)], step.results.clone()),
        ];
        plan.steps.extend(new_steps.map(|new| Step {
            is_backward: step.is_backward,
            ..new
        }));
    }
}
