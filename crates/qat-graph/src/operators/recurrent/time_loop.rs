//! A graph that runs once for each time step.

use anyhow::{Context, Result, ensure};
use qat_expr::Dim::{Known, Unknown};
use qat_expr::{DType, Dim};

use crate::DOMAIN;
use crate::context::InferenceContext;
use crate::fact::Fact;
use crate::graph::{Attribute, Builder, Graph, Node, ValueInfo};
use crate::operators::broadcast::agree;
use crate::operators::check;
use crate::operators::facts::Facts;

/// A loop that runs a graph once for each time step, as ONNX's Scan does.
///
/// Its inputs are the first states, then sequences of shape `[time, batch, width]`, then values
/// that every step reads whole. Its outputs are the last states, then the step's other outputs
/// stacked by time.
pub struct TimeLoop {
    /// The graph of one step, whose inputs and outputs are in the loop's order.
    pub step: Graph,
    /// How many of the inputs and outputs are states, which each step hands to the next.
    pub states: usize,
    /// How many of the inputs are sequences, of which each step reads one slice.
    pub sequences: usize,
    /// Whether the loop runs from the last time step to the first.
    pub reverse: bool,
}

impl TimeLoop {
    /// Whether the input at this position is a sequence.
    pub fn is_sequence(&self, input: usize) -> bool {
        (self.states..self.states + self.sequences).contains(&input)
    }

    /// Returns what one step sees of each input: a sequence loses its time axis.
    pub fn step_inputs(&self, ctx: &InferenceContext) -> Vec<Fact> {
        let seen = |(index, fact): (usize, &Fact)| {
            let dropped_axes = if self.is_sequence(index) { 1 } else { 0 };
            fact.with_shape(fact.shape.iter().copied().skip(dropped_axes))
        };
        ctx.present().enumerate().map(seen).collect()
    }

    /// Infers the loop's outputs from those of one step.
    pub(super) fn infer(&self, ctx: &InferenceContext) -> Result<Vec<Fact>> {
        let inputs = self.step_inputs(ctx);
        let mut facts = self.bind_inputs(ctx, &inputs)?;
        let length = self.sequence_length(ctx, &inputs)?;
        for node in &self.step.nodes {
            facts.infer(node)?;
        }
        let mut outputs = Vec::new();
        for (index, info) in self.step.outputs.iter().enumerate() {
            let fact = &facts[&info.name];
            let shape = if index < self.states {
                agree(&fact.shape, &inputs[index].shape)?
            } else {
                [&[length], &fact.shape[..]].concat()
            };
            outputs.push(fact.with_shape(shape));
        }
        Ok(outputs)
    }

    /// Checks `inputs` against what the step declares, and returns them under the step's names.
    fn bind_inputs(&self, ctx: &InferenceContext, inputs: &[Fact]) -> Result<Facts> {
        let input_count = self.step.inputs.len();
        let output_count = self.step.outputs.len();
        ensure!(
            inputs.len() == input_count && ctx.node.outputs.len() == output_count,
            "it needs {input_count} inputs and {output_count} outputs"
        );
        let mut facts = Facts::default();
        for (index, (info, fact)) in self.step.inputs.iter().zip(inputs).enumerate() {
            let declared = Fact::declared(info)?;
            let fits = declared.dtype == fact.dtype && declared.rank() == fact.rank();
            ensure!(
                fits,
                "its input '{}' has the wrong type or rank",
                ctx.name(index)
            );
            facts.insert(&info.name, fact.clone());
        }
        Ok(facts)
    }

    /// Returns the number of steps, and checks that the inputs agree on it and on the batch size.
    fn sequence_length(&self, ctx: &InferenceContext, inputs: &[Fact]) -> Result<Dim> {
        let mut length = vec![Unknown];
        let mut batch_size = vec![Unknown];
        for (index, fact) in inputs[..self.states + self.sequences].iter().enumerate() {
            batch_size =
                agree(&batch_size, &fact.shape[..1]).context("its inputs differ in batch size")?;
            if self.is_sequence(index) {
                length = agree(&length, &ctx.input(index).shape[..1])
                    .context("its sequences differ in length")?;
            }
        }
        ensure!(length != [Known(0)], "the sequence is empty");
        Ok(length[0])
    }

    /// Writes the loop over the inputs of `node` as a Scan, in standard operators.
    pub(super) fn as_scan(&self, node: &Node, outer: &Builder) -> Result<Vec<String>> {
        let output_count = self.step.outputs.len();
        let direction = i64::from(self.reverse);
        let attributes = [
            Attribute::new("body", self.scan_body(node)?),
            Attribute::new("num_scan_inputs", self.sequences),
            Attribute::new("scan_input_directions", vec![direction; self.sequences]),
            Attribute::new(
                "scan_output_directions",
                vec![direction; output_count - self.states],
            ),
        ];
        let inputs: Vec<&str> = node
            .inputs
            .iter()
            .take(self.states + self.sequences)
            .map(String::as_str)
            .collect();
        Ok(outer.multi("Scan", &inputs, &attributes, output_count))
    }

    /// Returns the step as the body of a Scan, with our own operators replaced by their bodies.
    fn scan_body(&self, node: &Node) -> Result<Graph> {
        let scanned = self.states + self.sequences;
        let b = Builder::beside(&self.step);
        b.enter("step");
        // The values that every step reads whole come from the graph around the Scan.
        for (info, outside) in self.step.inputs.iter().zip(&node.inputs).skip(scanned) {
            b.define(&info.name, outside);
        }
        for part in &self.step.nodes {
            if part.domain != DOMAIN {
                b.push(part.clone());
                continue;
            }
            let body = check(part)?
                .body
                .with_context(|| format!("{} has no body", part.describe()))?;
            for (name, result) in part.outputs.iter().zip(body(part, &b)?) {
                b.define(name, &result);
            }
        }
        // Scan wants a name of its own for each output.
        let mut outputs = Vec::new();
        for info in &self.step.outputs {
            let name = b.fresh("step/output");
            b.define(&name, &info.name);
            outputs.push(ValueInfo {
                shape: None,
                ..ValueInfo::new(&name, DType::Float32, [])
            });
        }
        let inputs = self.step.inputs[..scanned].to_vec();
        let mut body = Graph {
            name: "step".into(),
            nodes: b.take_nodes(),
            inputs,
            outputs,
            ..Graph::default()
        };
        body.prune();
        Ok(body)
    }
}
