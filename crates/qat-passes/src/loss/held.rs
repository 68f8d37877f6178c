//! Holds the outputs without labels to a teacher's. They would otherwise drift as the weights that
//! they share train.

use anyhow::Result;
use qat_graph::Node;

use super::head::Head;
use super::options::LossOptions;
use super::reads::read_values;
use super::writer::{Distillation, LossWriter};
use crate::graph_analysis::GraphAnalysis;

/// How much a held output's distance counts beside the label loss. At 1, labels that pull hard
/// still move it by a quarter.
const HOLDING_WEIGHT: f32 = 10.0;

impl<'a> LossWriter<'a> {
    /// Returns each output that the main loss says nothing about, with the name of its weighted
    /// distance from the teacher's.
    pub(super) fn held_outputs(&self, judged: &[&'a str]) -> Result<Vec<(Head, String)>> {
        let Some(&Distillation {
            teacher,
            holds_unread_outputs: true,
            ..
        }) = self.distillation
        else {
            return Ok(Vec::new());
        };
        let outputs = &self.analysis.use_def.graph.output_names()[..self.own_outputs];
        let mut held = Vec::new();
        for name in unread_outputs(self.analysis, outputs, judged, self.options) {
            if self.counterpart(teacher, name).is_ok() {
                // The user's class axis is that of the labelled outputs.
                let (head, distance) = self.imitation(teacher, name, None)?;
                held.push((head, self.b.scaled(&distance, HOLDING_WEIGHT)));
            }
        }
        Ok(held)
    }
}

/// Whether a loss with these options leaves outputs that a teacher would have to hold in place.
pub fn has_unread_outputs(analysis: &GraphAnalysis, options: &LossOptions) -> Result<bool> {
    let judged = judged_values(
        analysis,
        &read_values(analysis, options)?,
        analysis.named_loss(&options.on),
    );
    Ok(!unread_outputs(
        analysis,
        &analysis.use_def.graph.output_names(),
        &judged,
        options,
    )
    .is_empty())
}

/// Returns the values that a loss judges: those that it reads, or those that the nodes of the
/// model's own loss read.
pub fn judged_values<'a>(
    analysis: &GraphAnalysis<'a>,
    read: &[String],
    own_loss: Option<&str>,
) -> Vec<&'a str> {
    let Some(own_loss) = own_loss else {
        return analysis
            .use_def
            .graph
            .defined_names()
            .filter(|name| read.iter().any(|own| own == name))
            .collect();
    };
    let nodes = analysis
        .own_loss(&[own_loss.into()])
        .into_iter()
        .filter_map(|name| analysis.use_def.producer(name));
    nodes.flat_map(Node::reads).collect()
}

/// Returns the outputs that do not follow from the `judged` values, less those that the user has
/// let go.
fn unread_outputs<'a>(
    analysis: &GraphAnalysis<'a>,
    outputs: &[&'a str],
    judged: &[&'a str],
    options: &LossOptions,
) -> Vec<&'a str> {
    if !options.kind.reads_labels() {
        return Vec::new();
    }
    let is_let_go = |name: &str| {
        options
            .distill
            .iter()
            .any(|(output, meaning)| output == name && meaning.is_none())
    };
    let mut unread = analysis.unread_outputs(outputs, judged);
    unread.retain(|name| !is_let_go(name));
    unread
}
