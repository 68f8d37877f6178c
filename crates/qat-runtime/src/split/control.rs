//! Runs If and Loop, whose subgraphs have plans of their own, and the operators on tapes.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use indexmap::{IndexMap, IndexSet};
use qat_graph::operators::control::{self, LoopLayout};
use qat_graph::operators::tape;
use qat_graph::{DType, Graph, Node, Stored, Tensor, ValueInfo};

use super::SplitGraph;
use super::values::{Value, Values};
use crate::buffer::Buffer;
use crate::device::Device;

/// The most iterations of a loop. One that goes on for longer is taken to have no end.
const MAX_ITERATIONS: i64 = 1 << 22;

/// A node of control flow that is ready to run.
pub struct Control {
    /// The node.
    pub node: Node,
    /// The values from outside that its subgraphs read, other than constants. Each subgraph takes
    /// them after its own inputs.
    captured: Vec<String>,
    /// The two branches, the body, or none.
    subgraphs: Vec<SplitGraph>,
}

impl Control {
    /// Prepares a node, or returns `None` if it is no control flow. `constants` are those of the
    /// graph around it.
    pub fn new(
        node: &Node,
        constants: &IndexMap<String, Stored>,
        device: &Device,
    ) -> Result<Option<Self>> {
        if !control::is_nested(node) && !node.is_any(&tape::KINDS) {
            return Ok(None);
        }
        let graphs = control::subgraphs(node)?;
        let read: IndexSet<&str> = graphs
            .iter()
            .flat_map(|graph| graph.captured_names())
            .collect();
        let (constant, captured): (Vec<&str>, Vec<&str>) = read
            .into_iter()
            .partition(|name| constants.contains_key(*name));
        let closed = |graph: &Graph| {
            let mut graph = graph.clone();
            for &name in &constant {
                graph
                    .initializers
                    .insert(name.into(), constants[name].clone());
            }
            let as_input = |name: &&str| ValueInfo::untyped(name);
            graph.inputs.extend(captured.iter().map(as_input));
            graph.sort()?;
            SplitGraph::new(&graph, device)
        };
        Ok(Some(Self {
            subgraphs: graphs.into_iter().map(closed).collect::<Result<_>>()?,
            captured: captured.into_iter().map(str::to_owned).collect(),
            node: node.clone(),
        }))
    }

    /// Runs the node, and adds its outputs to the values.
    pub fn run(&mut self, last_reads: &HashSet<String>, values: &mut Values) -> Result<()> {
        let value = |name: &str| values.get(name).cloned();
        let inputs: Vec<Option<Value>> = (0..self.node.inputs.len())
            .map(|index| self.node.input(index).map(value).transpose())
            .collect::<Result<_>>()?;
        let captured = self
            .captured
            .iter()
            .map(|name| value(name))
            .collect::<Result<_>>()?;
        // A tape grows in place only through its last handle.
        values.release(last_reads);
        let outputs = if self.node.is("Loop") {
            self.run_loop(inputs, captured)?
        } else if self.node.is("If") {
            let condition = inputs
                .into_iter()
                .flatten()
                .next()
                .context("it lacks a condition")?;
            let branch = usize::from(number(condition)? == 0);
            self.subgraphs[branch].run(captured)?
        } else {
            vec![use_tape(&self.node, inputs.into_iter().flatten())?]
        };
        values.define(&self.node.outputs, outputs);
        Ok(())
    }

    fn run_loop(&mut self, inputs: Vec<Option<Value>>, captured: Vec<Value>) -> Result<Vec<Value>> {
        let layout = LoopLayout::of(&self.node)?;
        let mut inputs = inputs.into_iter();
        let mut setting = || inputs.next().flatten().map(number).transpose();
        let trip_count = setting()?.unwrap_or(i64::MAX);
        let mut goes_on = setting()? != Some(0);
        let mut states: Vec<Value> = inputs.flatten().collect();
        let mut scanned: Vec<Vec<Tensor>> = vec![Vec::new(); layout.scan_outputs().len()];
        let scalar =
            |dtype, value| Value::Tensor(Tensor::from_integers(dtype, &[], vec![value]).into());

        let mut iteration = 0;
        while goes_on && iteration < trip_count {
            ensure!(
                iteration < MAX_ITERATIONS,
                "it has not ended after {MAX_ITERATIONS} iterations, which is the limit"
            );
            let mut inputs = vec![scalar(DType::Int64, iteration), scalar(DType::Bool, 1)];
            inputs.append(&mut states);
            inputs.extend(captured.iter().cloned());
            let outputs = self.subgraphs[0].run(inputs);
            let mut outputs = outputs
                .with_context(|| format!("in iteration {iteration}"))?
                .into_iter();
            goes_on = outputs.next().map(number).transpose()? != Some(0);
            states.extend(outputs.by_ref().take(layout.state_count));
            for (rows, row) in scanned.iter_mut().zip(outputs) {
                rows.push(row.into_tensor()?.into_host()?);
            }
            iteration += 1;
        }
        for (rows, info) in scanned.into_iter().zip(layout.scan_outputs()) {
            states.push(Value::Tensor(stacked(&rows, info)?.into()));
        }
        Ok(states)
    }
}

/// Reads a condition, a count or a position.
fn number(value: Value) -> Result<i64> {
    let tensor = value.into_tensor()?.into_host()?;
    ensure!(
        tensor.len() == 1,
        "it needs a single number, but got the shape {:?}",
        tensor.shape()
    );
    Ok(tensor.to_i64()[0])
}

/// Stacks what each iteration gave for the scan output that the body declares as `info`.
fn stacked(rows: &[Tensor], info: &ValueInfo) -> Result<Tensor> {
    if rows.is_empty() {
        let sizes = info
            .shape
            .iter()
            .flatten()
            .map(|extent| extent.size().unwrap_or(0));
        let shape = Vec::from_iter([0].into_iter().chain(sizes));
        return Ok(Tensor::zeros(info.dtype.unwrap_or(DType::Float32), &shape));
    }
    tape::stacked(rows).with_context(|| format!("its iterations' values of '{}'", info.name))
}

/// Runs one of the operators on tapes.
fn use_tape(node: &Node, mut inputs: impl Iterator<Item = Value>) -> Result<Value> {
    if node.is(tape::NEW) {
        return Ok(Value::Tape(Arc::default()));
    }
    let mut next = || inputs.next().context("it lacks an input");
    let mut entries = next()?.into_tape()?;
    if node.is(tape::RECORD) {
        Arc::make_mut(&mut entries).push(next()?.into_tensor()?);
        return Ok(Value::Tape(entries));
    }
    if node.is(tape::READ) {
        let position = number(next()?)?;
        let entry = usize::try_from(position)
            .ok()
            .and_then(|at| entries.get(at));
        let entry = entry.with_context(|| format!("the tape has no entry {position}"))?;
        return Ok(Value::Tensor(entry.clone()));
    }
    let entries = entries.iter().map(Buffer::to_host).collect::<Result<_>>()?;
    Ok(Value::Tensor(tape::joined(node, entries)?.into()))
}
