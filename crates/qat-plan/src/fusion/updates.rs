//! Makes one step of the updates of all parameters, and one of the sum behind norm clipping.

use std::collections::HashMap;

use qat_expr::chain::Slot;
use qat_expr::{Hyperparameters, Parameter, Update};
use qat_graph::Node;
use qat_graph::operators::optimizer::{PARAMETER, hyperparameters};

use crate::plan::Plan;
use crate::step::{Fused, Step};
use crate::uses::Uses;

/// The number of operands that all updates share: the learning rate, the step number and the
/// gradients' factor.
const SHARED: usize = PARAMETER - 1;

/// What updates must have in common to become one step.
#[derive(PartialEq)]
struct Rule {
    kind: String,
    settings: Hyperparameters,
    /// The number of results.
    tensors: usize,
    shared: Vec<Slot>,
}

impl Rule {
    fn of(step: &Step) -> Self {
        Self {
            kind: step.node.kind(),
            settings: Hyperparameters {
                weight_decay: 0.0,
                rate_factor: 1.0,
                ..hyperparameters(&step.node)
            },
            tensors: step.results.len(),
            shared: step.reads().take(SHARED).collect(),
        }
    }
}

/// One parameter's part of the fused step.
struct Member {
    parameter: Parameter,
    /// Its gradient, value and state.
    operands: Vec<Slot>,
    /// Its new value and state.
    results: Vec<Slot>,
}

/// Replaces the updates that follow the first one's rule by one step at the end of the plan.
pub fn fuse(plan: &mut Plan) {
    let updates = || {
        plan.steps
            .iter()
            .filter(|step| step.node.is_any(&["qat.AdamW", "qat.SGD"]))
    };
    let Some(rule) = updates().next().map(Rule::of) else {
        return;
    };
    let uses = Uses::of(plan);
    let alike = updates().filter(|step| Rule::of(step) == rule);
    let members: Vec<Member> = alike.filter_map(|step| member(plan, &uses, step)).collect();
    if members.is_empty() {
        return;
    }

    let results: Vec<Slot> = members
        .iter()
        .flat_map(|member| member.results.clone())
        .collect();
    let mut is_replaced = vec![false; plan.values.len()];
    for &slot in &results {
        is_replaced[slot] = true;
    }
    let norm = find_norm(plan, &uses, &members);
    if let Some(position) = norm {
        fuse_norm(&mut plan.steps[position], &members);
    }
    plan.steps
        .retain(|step| !step.results.iter().any(|&slot| is_replaced[slot]));

    let Rule {
        kind,
        settings,
        tensors,
        shared,
    } = rule;
    let operands = shared
        .into_iter()
        .chain(members.iter().flat_map(|member| member.operands.clone()));
    let step = Step::new(Node::new(&kind, &[], &[]), operands.map(Some), results);
    let parameters = members.into_iter().map(|member| member.parameter).collect();
    let update = Update {
        is_adamw: kind == "qat.AdamW",
        settings,
        tensors,
        parameters,
        follows_norm: norm.is_some(),
    };
    plan.steps.push(Step {
        fused: Some(Fused::Update(update)),
        ..step
    });
}

/// Returns an update's part of the fused step, if its results go straight to the outputs, so that
/// it can come last.
fn member(plan: &Plan, uses: &Uses, step: &Step) -> Option<Member> {
    let mut operands: Vec<Slot> = step.reads().skip(SHARED).collect();
    let mut results = step.results.clone();
    let gradient = &step.node.inputs[SHARED];
    let Hyperparameters {
        weight_decay,
        rate_factor,
        ..
    } = hyperparameters(&step.node);
    let name = gradient.strip_suffix("_grad").unwrap_or(gradient).into();
    let mut parameter = Parameter {
        name,
        weight_decay,
        rate_factor,
        scale_range: None,
    };
    if let Some((scale, clip)) = scale_move(plan, uses, step) {
        operands[1] = scale;
        results[0] = clip.results[0];
        parameter.scale_range = Some((
            plan.number(clip.operand(1)?)?,
            plan.number(clip.operand(2)?)?,
        ));
    }
    let is_last = |&slot: &Slot| uses.is_output[slot] && uses.readers[slot].is_empty();
    if !results.iter().all(is_last) || plan.is_empty(results[0]) {
        return None;
    }
    Some(Member {
        parameter,
        operands,
        results,
    })
}

/// Recognizes the update of a learned scale, `Clip(scale * Exp(update))` where the update starts
/// from zeros. Returns the scale and the Clip.
fn scale_move<'a>(plan: &'a Plan, uses: &Uses, update: &Step) -> Option<(Slot, &'a Step)> {
    let start = plan.values[update.operand(PARAMETER)?].value.as_ref()?;
    let next = |step: &Step, kind| {
        let reader = &plan.steps[uses.only_reader(step.results[0])?];
        reader.node.is(kind).then_some(reader)
    };
    let exp = next(update, "Exp")?;
    let product = next(exp, "Mul").filter(|product| product.operand(1) == Some(exp.results[0]))?;
    let clip = next(product, "Clip")?;
    let scale = product.operand(0)?;
    let fits =
        start.to_f32().iter().all(|&value| value == 0.0) && plan.shape(scale) == start.shape();
    (fits && clip.operand(0) == Some(product.results[0])).then_some((scale, clip))
}

/// Finds a running sum of `ReduceSum(g * g)` over the members' gradients in their order, and
/// returns the position of its last step.
fn find_norm(plan: &Plan, uses: &Uses, members: &[Member]) -> Option<usize> {
    let reader = |slot: Slot, kind| {
        uses.readers[slot]
            .iter()
            .copied()
            .find(|&step| plan.steps[step].node.is(kind))
    };
    let mut last: Option<usize> = None;
    for gradient in members.iter().map(|member| member.operands[0]) {
        let square = &plan.steps[reader(gradient, "Mul")?];
        let sum = plan.steps[reader(square.results[0], "ReduceSum")?].results[0];
        let add = reader(sum, "Add").filter(|&add| plan.steps[add].operand(1) == Some(sum))?;
        let before = plan.steps[add].operand(0)?;
        let continues = match last {
            None => plan.number(before) == Some(0.0),
            Some(last) => plan.steps[last].results[0] == before,
        };
        let is_sum_of_squares =
            square.reads().all(|slot| slot == gradient) && plan.values[sum].count() == Some(1);
        if !continues || !is_sum_of_squares {
            return None;
        }
        last = Some(add);
    }
    last
}

/// Makes the last step of that running sum compute all of it.
fn fuse_norm(step: &mut Step, members: &[Member]) {
    let gradients = members.iter().map(|member| Some(member.operands[0]));
    let fused = Fused::SumOfSquares(
        members
            .iter()
            .map(|member| member.parameter.name.clone())
            .collect(),
    );
    *step = Step {
        fused: Some(fused),
        ..Step::new(step.node.clone(), gradients, step.results.clone())
    };
}

/// Does [`Plan::updated_inputs`].
pub fn replaced_inputs(plan: &Plan) -> Vec<(usize, usize)> {
    let Some(
        step @ Step {
            fused: Some(Fused::Update(update)),
            ..
        },
    ) = plan.steps.last()
    else {
        return Vec::new();
    };
    let positions =
        |slots: &[Slot]| -> HashMap<Slot, usize> { slots.iter().copied().zip(0..).collect() };
    let inputs = positions(&plan.inputs);
    let outputs = positions(&plan.outputs);
    let uses = Uses::of(plan);
    let mut read_count = vec![0; plan.values.len()];
    for slot in step.reads() {
        read_count[slot] += 1;
    }
    let operands: Vec<Slot> = step.reads().skip(SHARED).collect();
    let old = operands
        .chunks(1 + update.tensors)
        .flat_map(|parameter| &parameter[1..]);
    let pairs = old
        .zip(&step.results)
        .filter(|(old, _)| uses.only_reader(**old).is_some() && read_count[**old] == 1);
    pairs
        .filter_map(|(old, new)| Some((*inputs.get(old)?, *outputs.get(new)?)))
        .collect()
}
