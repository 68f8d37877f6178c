//! Holds the outputs without labels to a teacher's. They would otherwise drift as the weights that they share train.

use anyhow::Result;
use qat_graph::Node;

use super::{Distillation, Head, LossOptions, Writer, read_values};
use crate::anatomy::Anatomy;

/// How much a held output's distance counts beside the label loss. At 1, labels that pull hard still move it by a quarter.
const WEIGHT: f32 = 10.0;

impl<'a> Writer<'a> {
    /// Each output that the main loss says nothing about, with its distance from the teacher's.
    pub(super) fn held_outputs(&self, judged: &[&'a str]) -> Result<Vec<(Head, String)>> {
        let Some(&Distillation { teacher, holds_unread_outputs: true, .. }) = self.distillation else {
            return Ok(Vec::new());
        };
        let outputs = &self.anatomy.links.graph.output_names()[..self.own_outputs];
        let mut held = unread_outputs(self.anatomy, outputs, judged, self.options);
        held.retain(|name| self.counterpart(teacher, name).is_ok());
        // The user's class axis is that of the labelled outputs.
        let distances = held.into_iter().map(|name| self.imitation(teacher, name, None));
        distances.map(|held| held.map(|(head, distance)| (head, self.b.scaled(&distance, WEIGHT)))).collect()
    }
}

/// Whether a loss with these options leaves outputs that a teacher would have to hold in place.
pub fn has_unread_outputs(anatomy: &Anatomy, options: &LossOptions) -> Result<bool> {
    let judged = judged_values(anatomy, &read_values(anatomy, options)?, anatomy.named_loss(&options.on));
    Ok(!unread_outputs(anatomy, &anatomy.links.graph.output_names(), &judged, options).is_empty())
}

/// The values that a loss judges: those that it reads, or that the nodes of the model's own loss do.
pub fn judged_values<'a>(anatomy: &Anatomy<'a>, read: &[String], own_loss: Option<&str>) -> Vec<&'a str> {
    let names = anatomy.links.graph.defined_names();
    let Some(own_loss) = own_loss else {
        return names.filter(|name| read.iter().any(|own| own == name)).collect();
    };
    let nodes = anatomy.own_loss(&[own_loss.into()]).into_iter().filter_map(|name| anatomy.links.producer(name));
    nodes.flat_map(Node::reads).collect()
}

/// The outputs that do not follow from the `judged` values, less those that the user has let go.
fn unread_outputs<'a>(
    anatomy: &Anatomy<'a>,
    outputs: &[&'a str],
    judged: &[&'a str],
    options: &LossOptions,
) -> Vec<&'a str> {
    if !options.kind.reads_labels() {
        return Vec::new();
    }
    let is_let_go = |name: &str| options.distill.iter().any(|(output, way)| output == name && way.is_none());
    let mut unread = anatomy.unread_outputs(outputs, judged);
    unread.retain(|name| !is_let_go(name));
    unread
}
