//! A graph that runs once for each time step.

use anyhow::{Context, Result, ensure};

use crate::operators::broadcast::agree;
use crate::operators::check;
use crate::{Attribute, Builder, DOMAIN, DType, Fact, Facts, Graph, Node, Site, ValueInfo};

/// Works as ONNX's Scan does. Its inputs are the first states, then sequences of shape `[time, batch, width]`, then
/// values that every step reads whole. Its outputs are the last states, then the step's other outputs stacked by time.
pub struct TimeLoop {
    pub step: Graph,
    pub states: usize,
    pub sequences: usize,
    pub reverse: bool,
}

impl TimeLoop {
    pub fn is_sequence(&self, input: usize) -> bool {
        (self.states..self.states + self.sequences).contains(&input)
    }

    /// What one step sees of each input.
    pub fn step_inputs(&self, site: &Site) -> Vec<Fact> {
        let seen = |(index, fact): (usize, &Fact)| {
            fact.with_shape(fact.shape.iter().copied().skip(usize::from(self.is_sequence(index))))
        };
        site.present().enumerate().map(seen).collect()
    }

    pub(super) fn infer(&self, site: &Site) -> Result<Vec<Fact>> {
        let (inputs, mut facts) = (self.step_inputs(site), Facts::default());
        let counts = (self.step.inputs.len(), self.step.outputs.len());
        let fits = counts == (inputs.len(), site.node.outputs.len());
        ensure!(fits, "it needs {} inputs and {} outputs", counts.0, counts.1);
        for (index, (info, fact)) in self.step.inputs.iter().zip(&inputs).enumerate() {
            let declared = Fact::declared(info)?;
            let fits = declared.dtype == fact.dtype && declared.rank() == fact.rank();
            ensure!(fits, "its input '{}' has the wrong type or rank", site.name(index));
            facts.insert(&info.name, fact.clone());
        }
        let (mut time, mut batch) = (vec![None], vec![None]);
        for (index, fact) in inputs[..self.states + self.sequences].iter().enumerate() {
            batch = agree(&batch, &fact.shape[..1]).context("its inputs differ in batch size")?;
            if self.is_sequence(index) {
                time = agree(&time, &site.input(index).shape[..1]).context("its sequences differ in length")?;
            }
        }
        ensure!(time != [Some(0)], "the sequence is empty");

        for node in &self.step.nodes {
            facts.infer(node)?;
        }
        let output = |(index, info): (usize, &ValueInfo)| {
            let fact = &facts[&info.name];
            Ok(fact.with_shape(match index < self.states {
                true => agree(&fact.shape, &inputs[index].shape)?,
                false => [&time[..], &fact.shape].concat(),
            }))
        };
        self.step.outputs.iter().enumerate().map(output).collect()
    }

    /// The loop over the inputs of `node`, in standard operators.
    pub(super) fn as_scan(&self, node: &Node, outer: &Builder) -> Result<Vec<String>> {
        let (scanned, b) = (self.states + self.sequences, Builder::beside(&self.step));
        b.enter("step");
        for (info, outside) in self.step.inputs.iter().zip(&node.inputs).skip(scanned) {
            b.define(&info.name, outside);
        }
        for part in &self.step.nodes {
            if part.domain != DOMAIN {
                b.push(part.clone());
                continue;
            }
            let body = check(part)?.body.with_context(|| format!("{} has no body", part.describe()))?;
            part.outputs.iter().zip(body(part, &b)?).for_each(|(name, result)| b.define(name, &result));
        }
        // Scan wants a name of its own for each output.
        let output = |info: &ValueInfo| {
            let name = b.fresh("step/output");
            b.define(&name, &info.name);
            ValueInfo { shape: None, ..ValueInfo::new(&name, DType::Float32, []) }
        };
        let outputs: Vec<ValueInfo> = self.step.outputs.iter().map(output).collect();
        let (count, inputs) = (outputs.len(), self.step.inputs[..scanned].to_vec());
        let mut body = Graph { name: "step".into(), nodes: b.take_nodes(), inputs, outputs, ..Graph::default() };
        body.prune();
        let attributes = [
            Attribute::new("body", body),
            Attribute::new("num_scan_inputs", self.sequences),
            Attribute::new("scan_input_directions", vec![i64::from(self.reverse); self.sequences]),
            Attribute::new("scan_output_directions", vec![i64::from(self.reverse); count - self.states]),
        ];
        let inputs: Vec<&str> = node.inputs.iter().take(scanned).map(String::as_str).collect();
        Ok(outer.multi("Scan", &inputs, &attributes, count))
    }
}
