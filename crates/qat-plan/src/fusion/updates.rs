//! Makes one step of the updates of all parameters, and one of the sum behind norm clipping.

use std::collections::HashMap;

pub use qat_expr::{Parameter, Update};
use qat_graph::Node;
use qat_graph::operators::optimizer::{Hyperparameters, PARAMETER, hyperparameters};

use super::{Fused, Uses, number};
use crate::{Plan, Slot, Step};

/// The learning rate, the step and the gradients' factor.
const SHARED: usize = PARAMETER - 1;

struct Member {
    parameter: Parameter,
    operands: Vec<Slot>,
    results: Vec<Slot>,
}

pub fn fuse(plan: &mut Plan) -> Option<()> {
    let is_update = |step: &&Step| step.node.is_any(&["qat.AdamW", "qat.SGD"]);
    let (first, uses) = (plan.steps.iter().find(is_update)?, Uses::of(plan));
    let rule = |step: &Step| {
        let settings = Hyperparameters { weight_decay: 0.0, rate_factor: 1.0, ..hyperparameters(&step.node) };
        (step.node.kind(), settings, step.results.len(), step.reads().take(SHARED).collect::<Vec<_>>())
    };
    let (kind, settings, tensors, shared) = rule(first);
    let alike = plan.steps.iter().filter(is_update).filter(|step| rule(step) == rule(first));
    let members: Vec<Member> = alike.filter_map(|step| member(plan, &uses, step)).collect();
    members.first()?;

    let results: Vec<Slot> = members.iter().flat_map(|member| member.results.clone()).collect();
    let mut is_replaced = vec![false; plan.values.len()];
    results.iter().for_each(|&slot| is_replaced[slot] = true);
    let follows_norm = fuse_norm(plan, &uses, &members).is_some();
    plan.steps.retain(|step| !step.results.iter().any(|&slot| is_replaced[slot]));

    let operands = shared.into_iter().chain(members.iter().flat_map(|member| member.operands.clone()));
    let step = Step::new(Node::new(&kind, &[], &[]), operands.map(Some), results);
    let parameters = members.into_iter().map(|member| member.parameter).collect();
    let update = Update { is_adamw: kind == "qat.AdamW", settings, tensors, parameters, follows_norm };
    plan.steps.push(Step { fused: Some(Fused::Update(update)), ..step });
    Some(())
}

/// `None` unless the results go straight to the outputs, so that the update can come last.
fn member(plan: &Plan, uses: &Uses, step: &Step) -> Option<Member> {
    let (mut operands, mut results) = (step.reads().skip(SHARED).collect::<Vec<_>>(), step.results.clone());
    let gradient = &step.node.inputs[SHARED];
    let Hyperparameters { weight_decay, rate_factor, .. } = hyperparameters(&step.node);
    let name = gradient.strip_suffix("_grad").unwrap_or(gradient).into();
    let mut parameter = Parameter { name, weight_decay, rate_factor, scale_range: None };
    if let Some((scale, clip)) = scale_move(plan, uses, step) {
        (operands[1], results[0]) = (scale, clip.results[0]);
        parameter.scale_range = Some((number(plan, clip.operand(1)?)?, number(plan, clip.operand(2)?)?));
    }
    let is_last = |&slot: &Slot| uses.is_output[slot] && uses.readers[slot].is_empty();
    (results.iter().all(is_last) && plan.values[results[0]].count() != Some(0)).then_some(Member {
        parameter,
        operands,
        results,
    })
}

/// The scale and the last step of `Clip(scale * Exp(update))`, where the update starts from zeros.
fn scale_move<'a>(plan: &'a Plan, uses: &Uses, update: &Step) -> Option<(Slot, &'a Step)> {
    let start = plan.values[update.operand(PARAMETER)?].value.as_ref()?;
    let next = |step: &Step, kind| Some(&plan.steps[uses.only_reader(step.results[0])?]).filter(|s| s.node.is(kind));
    let exp = next(update, "Exp")?;
    let product = next(exp, "Mul").filter(|product| product.operand(1) == Some(exp.results[0]))?;
    let (clip, scale) = (next(product, "Clip")?, product.operand(0)?);
    let fits = start.to_f32().iter().all(|&value| value == 0.0) && plan.shape(scale) == start.shape();
    (fits && clip.operand(0) == Some(product.results[0])).then_some((scale, clip))
}

/// Finds a running sum of `ReduceSum(g * g)` over the members' gradients in their order, and replaces its last step.
fn fuse_norm(plan: &mut Plan, uses: &Uses, members: &[Member]) -> Option<()> {
    let reader = |slot: Slot, kind| uses.readers[slot].iter().copied().find(|&step| plan.steps[step].node.is(kind));
    let mut last: Option<usize> = None;
    for gradient in members.iter().map(|member| member.operands[0]) {
        let square = &plan.steps[reader(gradient, "Mul")?];
        let sum = plan.steps[reader(square.results[0], "ReduceSum")?].results[0];
        let add = reader(sum, "Add").filter(|&add| plan.steps[add].operand(1) == Some(sum))?;
        let before = plan.steps[add].operand(0)?;
        let continues = last.map_or(number(plan, before) == Some(0.0), |last| plan.steps[last].results[0] == before);
        (continues && square.reads().all(|slot| slot == gradient) && plan.values[sum].count() == Some(1))
            .then_some(())?;
        last = Some(add);
    }
    let step = &mut plan.steps[last?];
    let gradients = members.iter().map(|member| Some(member.operands[0]));
    let fused = Fused::SumOfSquares(members.iter().map(|member| member.parameter.name.clone()).collect());
    *step = Step { fused: Some(fused), ..Step::new(step.node.clone(), gradients, step.results.clone()) };
    Some(())
}

pub fn replaced_inputs(plan: &Plan) -> Vec<(usize, usize)> {
    let Some(step @ Step { fused: Some(Fused::Update(update)), .. }) = plan.steps.last() else { return Vec::new() };
    let positions = |slots: &[Slot]| -> HashMap<Slot, usize> { slots.iter().copied().zip(0..).collect() };
    let (inputs, outputs, uses) = (positions(&plan.inputs), positions(&plan.outputs), Uses::of(plan));
    let mut read_count = vec![0; plan.values.len()];
    step.reads().for_each(|slot| read_count[slot] += 1);
    let operands: Vec<Slot> = step.reads().skip(SHARED).collect();
    let old = operands.chunks(1 + update.tensors).flat_map(|parameter| &parameter[1..]);
    let pairs = old.zip(&step.results).filter(|(old, _)| uses.only_reader(**old).is_some() && read_count[**old] == 1);
    pairs.filter_map(|(old, new)| Some((*inputs.get(old)?, *outputs.get(new)?))).collect()
}
