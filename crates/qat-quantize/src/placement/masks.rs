//! Finds attention masks, which must stay float. A mask of -10000 would make an 8-bit step about
//! 39, and one of minus infinity leaves no scale at all.

use std::collections::HashSet;

use qat_graph::Tensor;
use qat_graph::operators::moves_elements;

use super::Placement;
use crate::float_graph::FloatGraph;

/// A score that is this low or lower comes from a mask, since no real score is.
pub const MASK_THRESHOLD: f32 = -1000.0;

/// The operators that put scores and masks together, beside those that only move elements.
const COMBINING: [&str; 10] = [
    "Add", "Sub", "Mul", "Div", "Where", "Cast", "Max", "Min", "Trilu", "Concat",
];

/// Returns the scores: the values from which the input of a Softmax is put together.
pub fn find_scores<'a>(float: &FloatGraph<'a>) -> HashSet<&'a str> {
    let is_float = |name: &&str| float.float_type(name).is_some();
    // The user's graph may spell a Softmax out, but the working graph has recognized it.
    let working = float.working;
    let softmaxes = working.graph.nodes.iter().filter(|node| node.is("Softmax"));
    let mut scores: HashSet<&str> = softmaxes
        .map(|node| working.source_name(&node.inputs[0]))
        .filter(is_float)
        .collect();
    for node in float.graph.nodes.iter().rev() {
        let combines = moves_elements(node) || node.is_any(&COMBINING);
        if combines
            && node
                .outputs
                .iter()
                .any(|name| scores.contains(name.as_str()))
        {
            scores.extend(node.inputs.iter().map(String::as_str).filter(is_float));
        }
    }
    scores
}

/// Returns the scores that are constant masks, or are computed from one.
pub fn find_masked<'a>(float: &FloatGraph<'a>, scores: &HashSet<&'a str>) -> HashSet<&'a str> {
    let is_mask = |tensor: &Tensor| tensor.to_f32().iter().any(|&value| value <= MASK_THRESHOLD);
    let mut masked: HashSet<&str> = scores
        .iter()
        .copied()
        .filter(|name| float.constant(name).is_some_and(is_mask))
        .collect();
    for node in float.graph.nodes.iter().filter(|node| !node.is("Softmax")) {
        if node.tensor("value").is_some_and(is_mask)
            || node
                .inputs
                .iter()
                .any(|name| masked.contains(name.as_str()))
        {
            masked.extend(
                node.outputs
                    .iter()
                    .map(String::as_str)
                    .filter(|name| scores.contains(name)),
            );
        }
    }
    masked
}

impl Placement<'_> {
    /// Takes the quantizer off a value in which only the data has shown a mask.
    pub fn leave_masked(&mut self, name: &str) {
        self.activations.shift_remove(name);
        self.notice_mask(name);
    }

    /// Tells the user that masks stay float, with the first one as an example.
    pub(super) fn notice_mask(&mut self, name: &str) {
        if !self.has_mask_notice {
            self.has_mask_notice = true;
            self.notices.push(format!(
                "masks and masked scores stay float, such as '{name}'"
            ));
        }
    }
}
