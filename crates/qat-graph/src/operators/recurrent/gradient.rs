//! Backpropagation through time, derived from a cell's graph with the operators' own rules.
//!
//! RecurrenceGrad takes the gradient of each output of a Recurrence, the states before each step, and the Recurrence's
//! other inputs. Each step recomputes its gates from those, so the forward loop keeps nothing but its states.

use std::collections::HashMap;

use anyhow::{Result, bail};

use super::TimeLoop;
use super::cell::forward_loop;
use crate::operators::slice::slice_axis;
use crate::operators::{Backward, Derivative, check};
use crate::{Builder, DType, Facts, Graph, Node, ValueInfo};

/// The gradient of a step's input, as values of the backward step.
pub enum Part {
    Whole(String),
    /// A weight matrix's gradient is `dy` transposed times `x`. One product after the loop covers all steps.
    Factors {
        dy: String,
        x: String,
    },
}

pub fn rule(g: &Backward, input: usize) -> Result<String> {
    let (node, forward) = (g.site.node, forward_loop(g.site.node)?);
    let (backward, parts) = backward_loop(&forward)?;
    let mut inputs: Vec<String> = (0..node.outputs.len()).map(|index| g.output_gradient(index)).collect();
    inputs.extend((0..forward.states).map(|state| states_before_each_step(g, &forward, state)));
    inputs.extend_from_slice(&node.inputs[forward.states..]);
    let inputs: Vec<&str> = inputs.iter().map(String::as_str).collect();
    let outputs = g.multi("qat.RecurrenceGrad", &inputs, &node.attributes, backward.step.outputs.len());
    if input < forward.states {
        return Ok(outputs[input].clone());
    }

    let given = backward.step.inputs.iter().zip(inputs).skip(backward.states);
    let stacked = backward.step.outputs.iter().zip(outputs.iter().map(String::as_str)).skip(backward.states);
    let over_time: HashMap<&String, &str> = given.chain(stacked).map(|(info, name)| (&info.name, name)).collect();
    let rows = |name| g.op_with("Flatten", &[over_time[name]], &[("axis", 2.into())]);
    Ok(match &parts[&forward.step.inputs[input].name] {
        Part::Whole(name) if forward.is_sequence(input) => over_time[name].into(),
        Part::Whole(name) => g.reduce("ReduceSum", over_time[name], &[0], false),
        Part::Factors { dy, x } => g.op_with("Gemm", &[&rows(dy), &rows(x)], &[("transA", 1.into())]),
    })
}

fn states_before_each_step(g: &Backward, forward: &TimeLoop, state: usize) -> String {
    let (first, after) = (g.unsqueeze(g.x(state), &[0]), &g.site.node.outputs[forward.states + state]);
    let between = |joined: String, start, end| slice_axis(g, &joined, 0, &g.ints(&[start]), &g.ints(&[end]));
    match forward.reverse {
        true => between(g.concat(&[after, &first], 0), 1, i64::MAX),
        false => between(g.concat(&[&first, after], 0), 0, -1),
    }
}

/// The loop, and the gradient of each float input of the forward step.
pub fn backward_loop(forward: &TimeLoop) -> Result<(TimeLoop, HashMap<String, Part>)> {
    let (step, states, b) = (&forward.step, forward.states, Builder::beside(&forward.step));
    b.enter("step/gradient");
    let gradient_of = |info: &ValueInfo| ValueInfo { name: b.fresh(&format!("{}_grad", info.name)), ..info.clone() };
    let seeds: Vec<ValueInfo> = step.outputs.iter().map(gradient_of).collect();
    let (nodes, parts) = differentiate(step, &seeds, &b)?;

    let inputs = [&seeds[..], &step.inputs].concat();
    let mut outputs: Vec<&String> = Vec::new();
    for (index, part) in step.inputs.iter().filter_map(|info| parts.get(&info.name)).enumerate() {
        let names = match part {
            Part::Whole(name) => vec![name],
            Part::Factors { dy, x } => vec![dy, x],
        };
        for name in names {
            let is_at_hand = outputs.iter().skip(states).any(|output| *output == name)
                || inputs.iter().any(|info| info.name == *name);
            if index < states || !is_at_hand {
                outputs.push(name);
            }
        }
    }
    let outputs = outputs.iter().map(|name| ValueInfo { shape: None, ..ValueInfo::new(name, DType::Float32, []) });
    let mut step = Graph { name: step.name.clone(), nodes, inputs, outputs: outputs.collect(), ..Graph::default() };
    step.prune();
    Ok((TimeLoop { step, states, sequences: 2 * states + forward.sequences, reverse: !forward.reverse }, parts))
}

/// The step's nodes followed by those of its gradient, given the gradient of each output.
fn differentiate(step: &Graph, seeds: &[ValueInfo], b: &Builder) -> Result<(Vec<Node>, HashMap<String, Part>)> {
    let (facts, mut nodes) = (Facts::of(step)?, step.nodes.clone());
    let (mut gradients, mut parts) = (HashMap::new(), HashMap::new());
    let accumulate = |gradients: &mut HashMap<String, String>, name: &str, part: String| {
        let total = gradients.get(name).map_or(part.clone(), |earlier| b.add(earlier, &part));
        gradients.insert(name.into(), total);
    };
    for (output, seed) in step.outputs.iter().zip(seeds) {
        accumulate(&mut gradients, &output.name, seed.name.clone());
    }
    for node in step.nodes.iter().rev() {
        let operator = check(node)?;
        let output_gradients: Vec<_> = node.outputs.iter().map(|name| gradients.remove(name)).collect();
        if output_gradients.iter().all(Option::is_none) {
            continue;
        }
        let Derivative::Rule(_, rule) = operator.derivative else { bail!("{} has no gradient", node.describe()) };
        let varies = |name: &str| facts[name].dtype.is_float() && facts[name].value.is_none();
        let needed = node.inputs.iter().enumerate().map(|(at, name)| varies(name) && operator.passes_gradient_to(at));
        let g = Backward {
            site: facts.site(node),
            builder: b,
            output_gradients,
            needed: needed.collect(),
            rounded: vec![false; node.inputs.len()],
            samples: None,
        };
        for (index, name) in node.inputs.iter().enumerate().filter(|(index, _)| g.needed[*index]) {
            if node.is("Gemm") && index == 1 {
                parts.insert(name.clone(), Part::Factors { dy: g.dy(), x: g.x(0).into() });
                continue;
            }
            let part = rule(&g, index)?;
            nodes.extend(b.take_nodes());
            // A cell broadcasts no float matrix. Without the idle sums, equal gradients share a name and one output.
            let is_idle = |sum: &&Node| facts[name].rank() == 2 && sum.is("qat.SumToShape") && sum.outputs[0] == part;
            accumulate(&mut gradients, name, nodes.iter().find(is_idle).map_or(&part, |sum| &sum.inputs[0]).clone());
        }
    }
    nodes.extend(b.take_nodes());
    parts.extend(gradients.into_iter().map(|(name, gradient)| (name, Part::Whole(gradient))));
    Ok((nodes, parts))
}
