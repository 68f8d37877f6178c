//! Backpropagation through time, derived from a cell's graph with the operators' own rules.
//!
//! RecurrenceGrad takes the gradient of each output of a Recurrence, the states before each step,
//! and the Recurrence's other inputs. Each step recomputes its gates from those, so the forward
//! loop keeps nothing but its states.

use std::collections::HashMap;

use anyhow::{Result, bail};
use qat_expr::DType;

use super::TimeLoop;
use super::cell::forward_loop;
use crate::graph::{Builder, Graph, Node, ValueInfo};
use crate::operators::facts::Facts;
use crate::operators::slice::slice_axis;
use crate::operators::{Backward, Derivative, check};

/// The gradient of a forward step's input, as values of the backward step.
enum InputGradient {
    /// One value holds the gradient.
    Whole(String),
    /// The gradient of a weight matrix is `dy` transposed times `x`. It is left in factors, so that
    /// one product after the loop covers all steps.
    Factors { dy: String, x: String },
}

/// The loop that a RecurrenceGrad runs.
pub struct BackwardLoop {
    /// The loop itself, which runs against the forward one.
    pub time_loop: TimeLoop,
    /// The gradient of each float input of the forward step, by that input's name.
    gradients: HashMap<String, InputGradient>,
}

/// The gradient rule of Recurrence.
pub fn rule(g: &Backward, input: usize) -> Result<String> {
    let node = g.ctx.node;
    let forward = forward_loop(node)?;
    let BackwardLoop {
        time_loop: backward,
        gradients,
    } = backward_loop(&forward)?;
    let mut inputs: Vec<String> = (0..node.outputs.len())
        .map(|index| g.output_gradient(index))
        .collect();
    inputs.extend((0..forward.states).map(|state| states_before_each_step(g, &forward, state)));
    inputs.extend_from_slice(&node.inputs[forward.states..]);
    let inputs: Vec<&str> = inputs.iter().map(String::as_str).collect();
    let outputs = g.multi(
        "qat.RecurrenceGrad",
        &inputs,
        &node.attributes,
        backward.step.outputs.len(),
    );
    if input < forward.states {
        return Ok(outputs[input].clone());
    }

    // Maps each value of the backward step to the tensor outside that holds it for all steps.
    let given = backward
        .step
        .inputs
        .iter()
        .zip(inputs)
        .skip(backward.states);
    let stacked = backward
        .step
        .outputs
        .iter()
        .zip(outputs.iter().map(String::as_str))
        .skip(backward.states);
    let over_time: HashMap<&String, &str> = given
        .chain(stacked)
        .map(|(info, name)| (&info.name, name))
        .collect();
    let rows = |name| g.op_with("Flatten", &[over_time[name]], &[("axis", 2.into())]);
    Ok(match &gradients[&forward.step.inputs[input].name] {
        InputGradient::Whole(name) if forward.is_sequence(input) => over_time[name].into(),
        InputGradient::Whole(name) => g.reduce("ReduceSum", over_time[name], &[0], false),
        InputGradient::Factors { dy, x } => {
            g.op_with("Gemm", &[&rows(dy), &rows(x)], &[("transA", 1.into())])
        }
    })
}

/// Writes the value that a state had before each step: the forward loop's stacked states, shifted
/// by one step, with the initial state in the gap.
fn states_before_each_step(g: &Backward, forward: &TimeLoop, state: usize) -> String {
    let initial = g.unsqueeze(g.x(state), &[0]);
    let after_each_step = &g.ctx.node.outputs[forward.states + state];
    let between =
        |joined: String, start, end| slice_axis(g, &joined, 0, &g.ints(&[start]), &g.ints(&[end]));
    if forward.reverse {
        between(g.concat(&[after_each_step, &initial], 0), 1, i64::MAX)
    } else {
        between(g.concat(&[&initial, after_each_step], 0), 0, -1)
    }
}

/// Derives the loop that carries gradients back through `forward`.
pub fn backward_loop(forward: &TimeLoop) -> Result<BackwardLoop> {
    let step = &forward.step;
    let states = forward.states;
    let b = Builder::beside(step);
    b.enter("step/gradient");
    let gradient_of = |info: &ValueInfo| ValueInfo {
        name: b.fresh(&format!("{}_grad", info.name)),
        ..info.clone()
    };
    let seeds: Vec<ValueInfo> = step.outputs.iter().map(gradient_of).collect();
    let (nodes, gradients) = differentiate(step, &seeds, &b)?;

    let inputs = [&seeds[..], &step.inputs].concat();
    let mut outputs: Vec<ValueInfo> = Vec::new();
    for (index, gradient) in step
        .inputs
        .iter()
        .filter_map(|info| gradients.get(&info.name))
        .enumerate()
    {
        let names = match gradient {
            InputGradient::Whole(name) => vec![name],
            InputGradient::Factors { dy, x } => vec![dy, x],
        };
        for name in names {
            // A value that is already stacked by time, or is an input, needs no output of its own.
            let is_at_hand = outputs
                .iter()
                .skip(states)
                .chain(&inputs)
                .any(|info| info.name == *name);
            if index < states || !is_at_hand {
                outputs.push(ValueInfo {
                    shape: None,
                    ..ValueInfo::new(name, DType::Float32, [])
                });
            }
        }
    }
    let mut step = Graph {
        name: step.name.clone(),
        nodes,
        inputs,
        outputs,
        ..Graph::default()
    };
    step.prune();
    // Each state adds two sequences: the gradient of its stacked output, and its earlier values.
    let sequences = 2 * states + forward.sequences;
    let time_loop = TimeLoop {
        step,
        states,
        sequences,
        reverse: !forward.reverse,
    };
    Ok(BackwardLoop {
        time_loop,
        gradients,
    })
}

/// Differentiates one step, given the gradient of each of its outputs in `seeds`. Returns the
/// step's nodes followed by those of its gradient, and the gradient of each float input.
fn differentiate(
    step: &Graph,
    seeds: &[ValueInfo],
    b: &Builder,
) -> Result<(Vec<Node>, HashMap<String, InputGradient>)> {
    let facts = Facts::of(step)?;
    let mut nodes = step.nodes.clone();
    let mut sums = HashMap::new();
    let mut gradients = HashMap::new();
    for (output, seed) in step.outputs.iter().zip(seeds) {
        accumulate(b, &mut sums, &output.name, &seed.name);
    }
    for node in step.nodes.iter().rev() {
        let operator = check(node)?;
        let output_gradients: Vec<_> = node.outputs.iter().map(|name| sums.remove(name)).collect();
        let is_flat = matches!(operator.derivative, Derivative::Zero);
        if is_flat || output_gradients.iter().all(Option::is_none) {
            continue;
        }
        let Derivative::Rule(_, rule) = operator.derivative else {
            bail!("{} has no gradient", node.describe())
        };
        let varies = |name: &str| facts[name].dtype.is_float() && facts[name].value.is_none();
        let needed = node
            .inputs
            .iter()
            .enumerate()
            .map(|(at, name)| varies(name) && operator.passes_gradient_to(at));
        let g = Backward {
            ctx: facts.ctx(node),
            builder: b,
            output_gradients,
            needed: needed.collect(),
            rounded: vec![false; node.inputs.len()],
            samples: None,
        };
        for (index, name) in node
            .inputs
            .iter()
            .enumerate()
            .filter(|(index, _)| g.needed[*index])
        {
            if node.is("Gemm") && index == 1 {
                gradients.insert(
                    name.clone(),
                    InputGradient::Factors {
                        dy: g.dy(),
                        x: g.x(0).into(),
                    },
                );
                continue;
            }
            let term = rule(&g, index)?;
            nodes.extend(b.take_nodes());
            // A cell broadcasts no float matrix, so a sum down to a matrix's shape does nothing.
            // Without those sums, equal gradients share a name and one output.
            let term = if facts[name].rank() == 2 {
                before_sum_to_shape(&nodes, &term)
            } else {
                &term
            };
            accumulate(b, &mut sums, name, term);
        }
    }
    nodes.extend(b.take_nodes());
    gradients.extend(
        sums.into_iter()
            .map(|(name, sum)| (name, InputGradient::Whole(sum))),
    );
    Ok((nodes, gradients))
}

/// Adds a term to the gradient of the value `name`.
fn accumulate(b: &Builder, sums: &mut HashMap<String, String>, name: &str, term: &str) {
    let sum = match sums.get(name) {
        Some(earlier) => b.add(earlier, term),
        None => term.into(),
    };
    sums.insert(name.into(), sum);
}

/// Returns the input of the SumToShape that makes `value`, or `value` itself if none does.
fn before_sum_to_shape<'a>(nodes: &'a [Node], value: &'a str) -> &'a str {
    match nodes
        .iter()
        .find(|node| node.is("qat.SumToShape") && node.outputs[0] == value)
    {
        Some(sum) => &sum.inputs[0],
        None => value,
    }
}
