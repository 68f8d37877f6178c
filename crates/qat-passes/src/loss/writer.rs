//! The writer of a loss's nodes, and the steps that the kinds of loss share.

use anyhow::{Context, Result, ensure};
use qat_graph::{Builder, DType, Node, show_dims};

use super::options::{LossKind, LossOptions};
use crate::float_model::Teacher;
use crate::graph_analysis::{GraphAnalysis, SpelledSoftmax};
use crate::rewrite::could_be_equal;

/// What is added to a probability before its logarithm is taken, as it may have been rounded to 0.
const MIN_CHANCE: f32 = 1e-7;

/// How the float model takes part in a loss.
pub struct Distillation<'a> {
    /// The float model, within the graph that gets the loss.
    pub teacher: &'a Teacher,
    /// Its share of each term of a label loss.
    pub weight: f32,
    /// Whether a label loss also holds the outputs that it does not read to the teacher's.
    pub holds_unread_outputs: bool,
}

/// Writes the nodes of one loss. Its methods take and return the names of values.
pub struct LossWriter<'a> {
    /// The graph that gets the loss.
    pub analysis: &'a GraphAnalysis<'a>,
    /// The loss to write.
    pub options: &'a LossOptions,
    /// Where the nodes go.
    pub b: &'a Builder,
    /// The float model's part, if there is one.
    pub distillation: Option<&'a Distillation<'a>>,
    /// How many of the graph's outputs are the model's own.
    pub own_outputs: usize,
}

/// The input of the Softmax or Sigmoid that an output comes from.
pub struct Logits<'a> {
    /// The name of the logits, in the output's layout.
    pub value: String,
    /// `Softmax` or `Sigmoid`.
    pub operator: &'a str,
}

impl<'a> LossWriter<'a> {
    /// Adds up some values, of which there is at least one.
    pub fn sum(&self, parts: impl IntoIterator<Item = String>) -> String {
        parts
            .into_iter()
            .reduce(|sum, part| self.b.add(&sum, &part))
            .unwrap_or_default()
    }

    /// Returns what a loss of this kind reads for an output: its logits, or itself in float32.
    pub fn loss_input(&self, output: &'a str, kind: LossKind) -> String {
        // The logits are written whether or not they are used. Leaving that out would change the
        // names of later nodes, and with them the artifacts.
        if let Some(logits) = self.logits(output)
            && kind.reads_logits()
        {
            return logits.value;
        }
        // A float16 output is cast from float32, and the loss takes it from before that.
        let is_rounding = |node: &Node| {
            node.is("Cast") && self.analysis.facts[&node.outputs[0]].dtype != DType::Float32
        };
        self.analysis
            .use_def
            .trace_back(output, is_rounding)
            .0
            .into()
    }

    /// Writes the logits of an output, if it comes from a Softmax or a Sigmoid.
    pub fn logits(&self, output: &'a str) -> Option<Logits<'a>> {
        self.own_logits(output)
            .or_else(|| self.recovered_logits(output))
    }

    /// Computes logits back from probabilities that have been pooled, or that leave a region.
    pub(super) fn recovered_logits(&self, output: &'a str) -> Option<Logits<'a>> {
        let b = self.b;
        let operator = self.analysis.probabilities(output)?;
        let chances = b.cast(output, DType::Float32);
        let log = |x: &str| b.op("Log", &[&b.add(x, &b.float(MIN_CHANCE))]);
        let mut value = log(&chances);
        if operator == "Sigmoid" {
            value = b.sub(
                &value,
                &log(&b.op("Abs", &[&b.sub(&b.float(1.0), &chances)])),
            );
        }
        Some(Logits { value, operator })
    }

    /// Takes the input of the Softmax or the Sigmoid whose result an output rearranges.
    fn own_logits(&self, output: &'a str) -> Option<Logits<'a>> {
        let (last, rearrangements) = self.analysis.computation(output)?;
        let mut logits = if last.is_any(&["Softmax", "Sigmoid"]) {
            Logits {
                value: last.inputs[0].clone(),
                operator: &last.op_type,
            }
        } else {
            Logits {
                value: SpelledSoftmax::rounded(self.analysis, last)?.logits(self.b),
                operator: "Softmax",
            }
        };
        for node in rearrangements {
            logits.value = self.b.redo(node, &logits.value);
        }
        Some(logits)
    }

    /// Returns the float model's value for an output: its output of the same name, else that at the
    /// same position, else an inner value of the same name.
    pub fn counterpart(&self, teacher: &'a Teacher, output: &'a str) -> Result<&'a str> {
        let use_def = &self.analysis.use_def;
        // Quantizers often leave a value's name with their input.
        let (unquantized, _) = use_def.trace_back(output, |node| node.is("qat.FakeQuant"));
        let position = use_def
            .graph
            .outputs
            .iter()
            .take(self.own_outputs)
            .position(|info| info.name == output);
        let found = teacher
            .output(output)
            .or_else(|| teacher.output(unquantized))
            .or_else(|| teacher.output_at(position?))
            .or_else(|| teacher.value(output))
            .or_else(|| teacher.value(unquantized))
            .with_context(|| format!("the float model has no value that matches '{output}'"))?;

        let ours = &self.analysis.facts[output];
        let theirs = &self.analysis.facts[found];
        ensure!(
            could_be_equal(&ours.shape, &theirs.shape) && theirs.dtype.is_float(),
            "'{output}' has the shape {}, but the float model gives {} {}; \
             name the model that this one was made from",
            show_dims(&ours.shape),
            theirs.dtype,
            show_dims(&theirs.shape)
        );
        Ok(found)
    }
}
