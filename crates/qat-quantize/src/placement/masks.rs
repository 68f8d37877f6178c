//! Finds attention masks. One of -10000 would make an 8-bit step about 39, and one of -inf leaves no scale at all.

use std::collections::HashSet;

use qat_graph::operators::moves_elements;

use super::Plan;
use crate::source::Source;

/// No real score is as low.
pub const HIDING: f32 = -1000.0;

/// The values from which a Softmax's input is put together, and those of them that a constant makes a mask.
pub fn find<'a>(source: &Source<'a>) -> (HashSet<&'a str>, HashSet<&'a str>) {
    let (working, mut masked) = (source.working, HashSet::new());
    // The source may spell a Softmax out.
    let softmaxes = working.graph.nodes.iter().filter(|node| node.is("Softmax"));
    let inputs = softmaxes.map(|node| working.source_name(&node.inputs[0]));
    let mut scores: HashSet<&str> = inputs.filter(|name| source.float_type(name).is_some()).collect();
    for node in source.graph.nodes.iter().rev() {
        let combines = moves_elements(node)
            || node.is_any(&["Add", "Sub", "Mul", "Div", "Where", "Cast", "Max", "Min", "Trilu", "Concat"]);
        if combines && node.outputs.iter().any(|name| scores.contains(name.as_str())) {
            scores.extend(node.inputs.iter().map(String::as_str).filter(|name| source.float_type(name).is_some()));
        }
    }
    let hides = |tensor: &qat_graph::Tensor| tensor.to_f32().iter().any(|&value| value <= HIDING);
    masked.extend(scores.iter().copied().filter(|name| source.constant(name).is_some_and(hides)));
    for node in source.graph.nodes.iter().filter(|node| !node.is("Softmax")) {
        if node.tensor("value").is_some_and(hides) || node.inputs.iter().any(|name| masked.contains(name.as_str())) {
            masked.extend(node.outputs.iter().map(String::as_str).filter(|name| scores.contains(name)));
        }
    }
    (scores, masked)
}

pub fn notice(name: &str) -> String {
    format!("masks and masked scores stay float, such as '{name}'")
}

impl Plan<'_> {
    /// For a mask that only the data shows.
    pub fn leave_masked(&mut self, name: &str) {
        self.activations.shift_remove(name);
        if !self.notices.iter().any(|known| known.starts_with("masks ")) {
            self.notices.push(notice(name));
        }
    }
}
