//! The gradients of If and Loop.
//!
//! Each is a node of the same kind, whose subgraph computes the forward values again and then their
//! gradients. A loop runs its iterations in reverse, from the states that the forward loop has
//! recorded. So the memory for a loop grows with its states, and not with all of its body.

use std::collections::HashMap;

use anyhow::Result;
use indexmap::IndexSet;
use qat_graph::operators::{control, tape};
use qat_graph::{Builder, DType, Fact, Facts, Graph, Node, Tensor, UseDef, ValueInfo};

use super::{BackwardPass, gradient_name, with_recordings};
use crate::control::{LoopParts, Scanned, State, if_node, record_in_branch, returned};

/// A subgraph with its backward pass.
struct Differentiated {
    /// The nodes that give the seeds, the subgraph's own, and those of its gradients.
    nodes: Vec<Node>,
    /// The gradient of each value that has one.
    gradients: HashMap<String, String>,
}

/// A value of a subgraph whose gradient is asked for.
struct Watched<'a> {
    /// Its name in the subgraph.
    inner: String,
    /// The node that joins its values outside.
    join: &'a Node,
}

impl<'a> BackwardPass<'a> {
    /// Does for an If or a Loop what [`BackwardPass::propagate`] does for other nodes.
    pub(super) fn propagate_nested(&mut self, node: &'a Node) -> Result<()> {
        let has_gradient = |name: &String| self.gradients.contains_key(name.as_str());
        let changes = |name: &String| self.from_parameters.contains(name.as_str());
        if !node.outputs.iter().any(has_gradient) || !node.outputs.iter().any(changes) {
            return Ok(());
        }
        let subgraphs = control::subgraphs(node)?;
        let mut captured: IndexSet<&str> = subgraphs
            .iter()
            .flat_map(|graph| graph.captured_names())
            .collect();
        captured.retain(|name| {
            self.from_parameters.contains(name) && self.facts[name].dtype.is_float()
        });
        let captured = Vec::from_iter(captured);
        let within = self.facts.within(node)?;
        self.b.enter(&gradient_name(&node.outputs[0]));
        if node.is("If") {
            self.propagate_if(node, &captured, &within)
        } else {
            self.propagate_loop(node, &captured, &within[0])
        }
    }

    fn propagate_if(
        &mut self,
        node: &'a Node,
        captured: &[&'a str],
        within: &[Facts],
    ) -> Result<()> {
        let b = self.b;
        let mut sides = Vec::new();
        for (branch, facts) in control::subgraphs(node)?.into_iter().zip(within) {
            let watched = self.watched_in(branch, node, 0);
            let seeds = || {
                let results = branch.outputs.iter().zip(&node.outputs);
                let seed = |(inner, outer): (&ValueInfo, &String)| {
                    Some((
                        inner.name.clone(),
                        self.gradients.get(outer.as_str())?.clone(),
                    ))
                };
                results.filter_map(seed).collect()
            };
            let sources = captured.iter().map(|&name| name.to_owned()).collect();
            sides.push((
                self.through(branch, facts, sources, &watched, seeds)?,
                watched,
            ));
        }

        let mut reached = captured.to_vec();
        reached.retain(|&name| {
            sides
                .iter()
                .any(|(side, _)| side.gradients.contains_key(name))
        });
        let mut branches: [Graph; 2] = Default::default();
        for (branch, (side, _)) in branches.iter_mut().zip(&mut sides) {
            let result =
                |name: &&str| returned(b, &side.gradient_or_zeros(name, b), &self.facts[name]);
            let (outputs, nodes) = b.apart(|| reached.iter().map(result).collect());
            branch.outputs = outputs;
            branch.nodes = std::mem::take(&mut side.nodes);
            branch.nodes.extend(nodes);
        }
        let mut outputs: Vec<String> = reached
            .iter()
            .map(|name| b.fresh(&gradient_name(name)))
            .collect();
        let mut tapes = Vec::new();
        for (index, (side, watched)) in sides.iter().enumerate() {
            for Watched { inner, join } in watched {
                if let Some(gradient) = side.gradients.get(inner) {
                    let tape =
                        record_in_branch(&mut branches, index, gradient, &within[index][inner], b);
                    outputs.push(tape.clone());
                    tapes.push((*join, tape));
                }
            }
        }
        if outputs.is_empty() {
            return Ok(());
        }
        b.push(if_node(&node.inputs[0], branches, outputs.clone()));
        for (name, gradient) in reached.into_iter().zip(outputs) {
            self.accumulate(name, gradient);
        }
        self.join_gradients(tapes);
        Ok(())
    }

    fn propagate_loop(
        &mut self,
        node: &'a Node,
        captured: &[&'a str],
        facts: &Facts,
    ) -> Result<()> {
        let b = self.b;
        let body = control::subgraphs(node)?[0];
        let watched = self.watched_in(body, node, 1);
        let forward = LoopParts::of(node)?;
        // The tapes of a measurement are states too, but nothing in the body depends on them.
        let states = Vec::from_iter(
            forward
                .states
                .iter()
                .filter(|state| state.current.dtype.is_some()),
        );
        let (recording, nodes) = b.apart(|| Recording::write(node, &states, facts, b));
        let recording = recording?;
        self.recordings.insert(node.outputs[0].clone(), nodes);

        let count = b.op("Size", &[&recording.iterations]);
        let mut reversed = LoopParts::new(b, &count, &b.fresh("steps_back"));
        let floats = states
            .iter()
            .filter(|state| facts[&state.current.name].dtype.is_float());
        let floats: Vec<(&State, String)> = floats
            .map(|&state| (state, b.fresh(&gradient_name(&state.next.name))))
            .collect();
        let seeds = || {
            let iteration = forward.iteration();
            let last = b.sub(&count, &b.int(1));
            b.define(iteration, &b.sub(&last, reversed.iteration()));
            let runs = Tensor::from_integers(DType::Bool, &[], vec![1]);
            b.define(&forward.body.inputs[1].name, &b.constant(runs));
            for (state, tape) in states.iter().zip(&recording.tapes) {
                b.define(&state.current.name, &b.op(tape::READ, &[tape, iteration]));
            }
            let of_states = floats
                .iter()
                .map(|(state, given)| (state.next.name.clone(), given.clone()));
            let of_rows = forward.scanned.iter().filter_map(|scanned| {
                let gradient = self.gradients.get(scanned.stack.as_str())?;
                Some((scanned.row.name.clone(), b.gather(gradient, iteration, 0)))
            });
            of_states.chain(of_rows).collect()
        };
        let sources = floats.iter().map(|(state, _)| state.current.name.as_str());
        let sources = sources
            .chain(captured.iter().copied())
            .map(str::to_owned)
            .collect();
        let mut inner = self.through(body, facts, sources, &watched, seeds)?;
        reversed.body.nodes.append(&mut inner.nodes);

        // Each gradient is known under a name outside the loop, or is finished from its outputs.
        let mut gradients: Vec<(&'a str, String)> = Vec::new();
        for (state, given) in &floats {
            let fact = &facts[&state.current.name];
            let initial = match self.gradients.get(state.last.as_str()) {
                Some(gradient) => gradient.clone(),
                None => b.zeros(&b.shape(&state.last)),
            };
            let next = || inner.gradient_or_zeros(&state.current.name, b);
            let last = add_state(&mut reversed, initial, given, fact, next, b);
            let read = node.inputs.iter().find(|name| **name == state.initial);
            gradients.extend(read.map(|name| (name.as_str(), last)));
        }
        let mut rows = Vec::new();
        for &name in captured {
            let Some(gradient) = inner.gradients.get(name) else {
                continue;
            };
            if let Some(taken) = TakenRows::scan(&mut reversed, name, gradient, facts, b)? {
                rows.push((name, taken));
                continue;
            }
            let total = b.fresh(&gradient_name(name));
            let zeros = b.zeros(&b.shape(name));
            let next = || b.add(&total, gradient);
            gradients.push((
                name,
                add_state(&mut reversed, zeros, &total, &facts[name], next, b),
            ));
        }
        let mut tapes = Vec::new();
        for Watched { inner: name, join } in watched {
            if let Some(gradient) = inner.gradients.get(&name) {
                tapes.push((join, reversed.record(b, gradient, &facts[&name])));
            }
        }
        if reversed.states.is_empty() && reversed.scanned.is_empty() {
            return Ok(());
        }
        b.push(reversed.into_node());
        for (name, taken) in rows {
            gradients.push((name, taken.gradient(name, facts[name].rank(), b)));
        }
        for (name, gradient) in gradients {
            self.accumulate(name, gradient);
        }
        self.join_gradients(tapes);
        Ok(())
    }

    /// Differentiates a subgraph with respect to `sources` and the watched values. `seeds` writes
    /// what must come before its nodes, and returns the gradients of its outputs.
    fn through(
        &self,
        subgraph: &Graph,
        facts: &Facts,
        mut sources: Vec<String>,
        watched: &[Watched],
        seeds: impl FnOnce() -> Vec<(String, String)>,
    ) -> Result<Differentiated> {
        let (seeds, mut nodes) = self.b.apart(seeds);
        sources.extend(watched.iter().map(|watched| watched.inner.clone()));
        // The scale of an activation's quantizer takes its gradient for each sample.
        let inputs = subgraph.inputs.iter().map(|info| info.name.as_str());
        let captured = subgraph.captured_names().into_iter();
        let batch = inputs.chain(captured.filter(|name| self.from_batch.contains(name)));
        let batch: Vec<String> = batch.map(str::to_owned).collect();
        let mut pass = BackwardPass::new(subgraph, facts, self.b, self.overrides, &sources, &batch);
        pass.batch_size.clone_from(&self.batch_size);
        pass.gradients.extend(
            seeds
                .iter()
                .map(|(name, seed)| (name.as_str(), seed.clone())),
        );

        let (outcome, backward) = self.b.apart(|| {
            subgraph
                .nodes
                .iter()
                .rev()
                .try_for_each(|node| pass.propagate(node))
        });
        outcome?;
        nodes.extend(with_recordings(subgraph.nodes.clone(), pass.recordings));
        nodes.extend(backward);
        let gradients = pass.gradients.into_iter();
        Ok(Differentiated {
            nodes,
            gradients: gradients
                .map(|(name, gradient)| (name.into(), gradient))
                .collect(),
        })
    }

    /// Returns the watched values of a subgraph, whose outputs from `first` on are those of `node`.
    fn watched_in(&self, subgraph: &Graph, node: &Node, first: usize) -> Vec<Watched<'a>> {
        let use_def = UseDef::new(subgraph);
        let watched = |(inner, outer): (&ValueInfo, &String)| {
            let join = self.joins.get(outer.as_str())?;
            let record = use_def
                .producer(&inner.name)
                .filter(|node| node.is(tape::RECORD))?;
            Some(Watched {
                inner: record.inputs[1].clone(),
                join,
            })
        };
        subgraph.outputs[first..]
            .iter()
            .zip(&node.outputs)
            .filter_map(watched)
            .collect()
    }

    /// Gives each watched value the gradients on a tape, joined as its own values are. They were
    /// recorded from the last iteration to the first.
    fn join_gradients(&mut self, tapes: Vec<(&'a Node, String)>) {
        for (join, tape) in tapes {
            let gradient = self.b.redo(&join.clone().with("reverse", true), &tape);
            self.gradients.insert(&join.outputs[0], gradient);
        }
    }
}

impl Differentiated {
    fn gradient_or_zeros(&self, name: &str, b: &Builder) -> String {
        match self.gradients.get(name) {
            Some(gradient) => gradient.clone(),
            None => b.zeros(&b.shape(name)),
        }
    }
}

/// What a forward loop keeps for the backward one.
struct Recording {
    /// The number of each iteration that ran.
    iterations: String,
    /// The values that each state had at the start of those.
    tapes: Vec<String>,
}

impl Recording {
    /// Writes a loop that computes what `node` does, under the same names, and records its `states`.
    fn write(node: &Node, states: &[&State], facts: &Facts, b: &Builder) -> Result<Self> {
        let mut parts = LoopParts::of(node)?;
        let names = states.iter().map(|state| &state.current.name);
        let tapes = names
            .map(|name| parts.record(b, name, &facts[name]))
            .collect();
        let iteration = parts.iteration().to_owned();
        let iterations = add_scanned(&mut parts, &iteration, &facts[&iteration], b);
        b.push(Node {
            name: node.name.clone(),
            ..parts.into_node()
        });
        Ok(Self { iterations, tapes })
    }
}

/// Adds a state that the body knows as `current`, and whose next value `next` writes. Returns the
/// name of its last value.
fn add_state(
    parts: &mut LoopParts,
    initial: String,
    current: &str,
    fact: &Fact,
    next: impl FnOnce() -> String,
    b: &Builder,
) -> String {
    let (next, nodes) = b.apart(|| returned(b, &next(), fact));
    parts.body.nodes.extend(nodes);
    let last = b.fresh(current);
    parts.states.push(State {
        initial,
        current: fact.to_info(current),
        next,
        last: last.clone(),
    });
    last
}

/// Makes a value of the body a scan output, and returns the name of its stack.
fn add_scanned(parts: &mut LoopParts, value: &str, fact: &Fact, b: &Builder) -> String {
    let (row, nodes) = b.apart(|| returned(b, value, fact));
    parts.body.nodes.extend(nodes);
    let stack = b.fresh(value);
    parts.scanned.push(Scanned {
        row,
        stack: stack.clone(),
    });
    stack
}

/// The gradients of the rows that a loop takes from a tensor, one in each iteration. To add a
/// gradient of the whole tensor each time would take the square of their number.
struct TakenRows {
    axis: usize,
    /// The stack of the gradients.
    gradients: String,
    /// The stack of the rows' positions.
    positions: String,
}

impl TakenRows {
    /// Makes the backward loop stack those gradients, if the tensor's `gradient` has no other part.
    fn scan(
        reversed: &mut LoopParts,
        tensor: &str,
        gradient: &str,
        facts: &Facts,
        b: &Builder,
    ) -> Result<Option<Self>> {
        let mut nodes = reversed.body.nodes.iter();
        let scatter = nodes.find(|node| node.is("qat.GatherGrad") && node.outputs[0] == gradient);
        let Some(scatter) = scatter
            .filter(|node| facts[&node.inputs[1]].rank() == 0)
            .cloned()
        else {
            return Ok(None);
        };
        let [of_row, position] = scatter.first_inputs();
        let mut row = facts[tensor].like();
        let axis = row.axis(scatter.int("axis").unwrap_or(0))?;
        row.shape.remove(axis);
        Ok(Some(Self {
            axis,
            gradients: add_scanned(reversed, of_row, &row, b),
            positions: add_scanned(reversed, position, &facts[position], b),
        }))
    }

    /// Writes the gradient of the whole tensor.
    fn gradient(&self, tensor: &str, rank: usize, b: &Builder) -> String {
        let axis = self.axis as i64;
        // A loop that never ran has not shown the sizes of its rows.
        let sizes = [
            b.shape(&self.positions),
            b.dims(tensor, 0, Some(axis)),
            b.dims(tensor, axis + 1, None),
        ];
        let rows = b.reshape(&self.gradients, &b.concat_all(&sizes, 0));
        let rows = b.move_axis(&rows, rank, 0, self.axis);
        let inputs = [&rows, &self.positions, &b.shape(tensor)];
        b.op_with(
            "qat.GatherGrad",
            &inputs.map(String::as_str),
            &[("axis", axis.into())],
        )
    }
}
