//! Gives a model that synthesizes sound the spectrum of that as a further output.
//!
//! The least change to such a model shifts the phases of its waveform, which nobody hears, while
//! faint noise in a pause is heard at once. So it is the spectrum that is compared.

use anyhow::Result;
use qat_graph::operators::fourier::LOG_SPECTRUM;
use qat_graph::{DType, Facts, Graph, Names, Node, ValueInfo};

use crate::graph_analysis::GraphAnalysis;

/// Adds those outputs to a sorted graph, and returns a notice for each.
pub fn add(graph: &mut Graph) -> Result<Vec<String>> {
    if !graph.nodes.iter().any(|node| node.is("ConvTranspose")) {
        return Ok(Vec::new());
    }
    let source = graph.clone();
    let facts = Facts::of(&source)?;
    let mut names = Names::of(&source);
    let mut notices = Vec::new();
    for waveform in GraphAnalysis::new(&source, &facts).waveforms() {
        let spectrum = names.fresh(&format!("{waveform}_spectrum"));
        (graph.nodes).push(Node::new(LOG_SPECTRUM, &[waveform], &[&spectrum]));
        let shape = [None.into(), None.into(), None.into()];
        (graph.outputs).push(ValueInfo::new(&spectrum, DType::Float32, shape));
        notices.push(format!(
            "'{waveform}' is sound, so it is compared by its log spectrum, '{spectrum}'; \
             `loss_on={waveform}` compares its samples"
        ));
    }
    Ok(notices)
}
