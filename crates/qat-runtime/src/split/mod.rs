//! Runs a graph whose sizes depend on its values, part by part. Each part is planned when the
//! values that decide its sizes are there.

mod control;
mod values;

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result};
use qat_graph::{Fact, Facts, Graph, Node};
use qat_plan::{Split, Work};

use crate::buffer::Buffer;
use crate::device::Device;
use crate::plans::Plans;
use control::Control;
pub use values::Value;
use values::Values;

/// A [`Split`] graph on a device.
pub struct SplitGraph {
    inputs: Vec<String>,
    outputs: Vec<String>,
    /// The constants that are outputs, or that a single node reads.
    constants: Values,
    parts: Vec<Part>,
}

/// A part that is ready to run.
struct Part {
    runner: Runner,
    /// The values that are of no use after it.
    last_reads: HashSet<String>,
}

enum Runner {
    /// Plans that know the elements of the values with these names.
    Planned(Plans, Vec<String>),
    /// A selection, which runs on the host.
    Selection(Node),
    /// A branch, a loop, or the use of a tape.
    Control(Control),
}

impl SplitGraph {
    /// Splits a sorted graph. Nothing is planned yet.
    pub fn new(graph: &Graph, device: &Device) -> Result<Self> {
        let Split { constants, parts } = Split::of(graph);
        let mut wanted: HashSet<String> =
            graph.outputs.iter().map(|info| info.name.clone()).collect();
        let mut ready = Vec::new();
        for part in parts {
            let runner = match part.work {
                Work::Planned { graph, known } => Runner::Planned(Plans::new(graph, device), known),
                Work::Single(node) => {
                    wanted.extend(node.inputs.iter().cloned());
                    match Control::new(&node, &constants, device)? {
                        Some(control) => Runner::Control(control),
                        None => Runner::Selection(node),
                    }
                }
            };
            ready.push(Part {
                runner,
                last_reads: part.last_reads,
            });
        }
        let constants = constants
            .into_iter()
            .filter(|(name, _)| wanted.contains(name))
            .map(|(name, stored)| (name, Value::Tensor(stored.tensor.into())));
        Ok(Self {
            inputs: graph.inputs.iter().map(|info| info.name.clone()).collect(),
            outputs: graph.outputs.iter().map(|info| info.name.clone()).collect(),
            constants: Values(constants.collect::<HashMap<_, _>>()),
            parts: ready,
        })
    }

    /// Says, by position, which outputs are gradients. What only they need is then computed in the
    /// device's precision.
    pub fn mark_gradients(&mut self, gradients: &[bool]) {
        let outputs = self.outputs.iter().zip(gradients);
        let mut forward: HashSet<String> = outputs
            .filter(|(_, is_gradient)| !**is_gradient)
            .map(|(name, _)| name.clone())
            .collect();
        for part in self.parts.iter_mut().rev() {
            let nodes = match &part.runner {
                Runner::Planned(plans, _) => &plans.graph.nodes[..],
                Runner::Selection(node) => std::slice::from_ref(node),
                Runner::Control(control) => std::slice::from_ref(&control.node),
            };
            for node in nodes.iter().rev() {
                if node.outputs.iter().any(|name| forward.contains(name)) {
                    forward.extend(node.reads().into_iter().map(str::to_owned));
                }
            }
            if let Runner::Planned(plans, _) = &mut part.runner {
                let outputs = plans.graph.outputs.iter();
                plans.gradients = outputs.map(|info| !forward.contains(&info.name)).collect();
            }
        }
    }

    /// Takes the graph's inputs, and returns its outputs, both in the graph's order.
    pub fn run(&mut self, inputs: Vec<Value>) -> Result<Vec<Value>> {
        let mut values = self.constants.clone();
        values.define(&self.inputs, inputs);
        for Part { runner, last_reads } in &mut self.parts {
            match runner {
                Runner::Planned(plans, known) => {
                    run_planned(plans, known, last_reads, &mut values)?
                }
                Runner::Selection(node) => select(node, &mut values)?,
                Runner::Control(control) => control
                    .run(last_reads, &mut values)
                    .with_context(|| control.node.describe())?,
            }
            values.release(last_reads);
        }
        self.outputs
            .iter()
            .map(|name| values.get(name).cloned())
            .collect()
    }
}

/// Runs a planned part, and adds its outputs to the values.
fn run_planned(
    plans: &mut Plans,
    known: &[String],
    last_reads: &HashSet<String>,
    values: &mut Values,
) -> Result<()> {
    let with_elements = |name: &String| Ok((name.clone(), values.tensor(name)?.to_host()?));
    let known = known.iter().map(with_elements).collect::<Result<_>>()?;
    let names = plans.graph.inputs.iter().map(|info| &info.name);
    let inputs: Vec<Buffer> = names
        .map(|name| values.tensor(name).cloned())
        .collect::<Result<_>>()?;
    // The run may overwrite an input on which it has the last handle.
    values.release(last_reads);
    let program = plans.program(&inputs.iter().collect::<Vec<_>>(), known)?;
    let outputs = program.run(inputs)?;
    let names = plans.graph.outputs.iter().map(|info| &info.name);
    values.define(names, outputs.into_iter().map(Value::Tensor));
    Ok(())
}

/// Runs a selection. Shape inference does, once it knows the elements of all inputs.
fn select(node: &Node, values: &mut Values) -> Result<()> {
    let mut facts = Facts::default();
    for name in node.reads() {
        facts.insert(name, Fact::constant(values.tensor(name)?.to_host()?));
    }
    let results = facts.infer(node)?.into_iter().filter_map(|fact| fact.value);
    values.define(
        &node.outputs,
        results.map(|tensor| Value::Tensor(tensor.into())),
    );
    Ok(())
}
