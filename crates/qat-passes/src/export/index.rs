//! What export looks up by name, so that its time grows only in proportion to the model.

use std::collections::{HashMap, HashSet};

use qat_graph::Graph;

use crate::pipeline::Description;
use crate::quantizers::Quantizer;

pub struct Index<'a> {
    /// By their outputs.
    pub quantizers: HashMap<&'a str, &'a Quantizer>,
    /// Of the source's nodes, by their first outputs.
    pub positions: HashMap<String, usize>,
    /// The tensors whose quantizers disagree on the range or granularity.
    pub differently_quantized: HashSet<&'a str>,
    /// The dequantized biases that only their tied layers read.
    only_tied: HashSet<&'a str>,
}

impl<'a> Index<'a> {
    pub fn new(source: &Graph, description: &'a Description) -> Self {
        let ties = description.ties.biases.iter().map(|tie| (tie.dequantized.as_str(), tie.reader.as_str()));
        let (ties, mut only_tied): (HashSet<_>, HashSet<_>) = ties.map(|tie| (tie, tie.0)).unzip();
        let reads = source.nodes.iter().flat_map(|node| node.inputs.iter().map(|name| (name.as_str(), node.output(0))));
        for (name, reader) in reads.chain(source.output_names().into_iter().map(|name| (name, None))) {
            if reader.is_none_or(|reader| !ties.contains(&(name, reader))) {
                only_tied.remove(name);
            }
        }
        let (mut specs, all) = (HashMap::new(), description.quantizers.iter());
        let differing = all.clone().filter(|q| *specs.entry(&q.tensor).or_insert(q.spec) != q.spec);
        Self {
            differently_quantized: differing.map(|quantizer| quantizer.tensor.as_str()).collect(),
            quantizers: all.rev().map(|quantizer| (quantizer.output.as_str(), quantizer)).collect(),
            positions: source
                .nodes
                .iter()
                .zip(0..)
                .filter_map(|(node, at)| Some((node.output(0)?.into(), at)))
                .collect(),
            only_tied,
        }
    }

    /// Whether anything reads the quantizer's output with the scale that the source gives it.
    pub fn has_untied_use(&self, quantizer: &Quantizer) -> bool {
        !self.only_tied.contains(quantizer.output.as_str())
    }
}
