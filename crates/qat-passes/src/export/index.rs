//! What export looks up by name, so that its time grows only in proportion to the model.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result};
use qat_graph::Graph;

use crate::pipeline::Description;
use crate::quantizers::{BiasTie, Quantizer};

/// Lookups into the source graph and into the description of its training.
pub struct ExportIndex<'a> {
    /// The tensors whose quantizers disagree on the range or granularity.
    pub differently_quantized: HashSet<&'a str>,
    /// The quantizers, by their outputs.
    quantizers: HashMap<&'a str, &'a Quantizer>,
    /// The positions of the source's nodes, by their first outputs.
    positions: HashMap<String, usize>,
    /// The dequantized biases that only their tied layers read.
    only_tied: HashSet<&'a str>,
}

impl<'a> ExportIndex<'a> {
    /// Indexes the main graph of the source, and the description.
    pub fn new(source: &Graph, description: &'a Description) -> Self {
        let mut quantizers = HashMap::new();
        let mut first_specs = HashMap::new();
        let mut differently_quantized = HashSet::new();
        for quantizer in &description.quantizers {
            quantizers
                .entry(quantizer.output.as_str())
                .or_insert(quantizer);
            if *first_specs
                .entry(&quantizer.tensor)
                .or_insert(quantizer.spec)
                != quantizer.spec
            {
                differently_quantized.insert(quantizer.tensor.as_str());
            }
        }
        let nodes = source.nodes.iter().enumerate();
        let positions = nodes
            .filter_map(|(position, node)| Some((node.output(0)?.into(), position)))
            .collect();
        let only_tied = only_tied(source, &description.ties.biases);
        Self {
            differently_quantized,
            quantizers,
            positions,
            only_tied,
        }
    }

    /// Returns the quantizer of a tied bias.
    pub fn bias_of(&self, tie: &BiasTie) -> Result<&'a Quantizer> {
        let bias = self.quantizers.get(tie.dequantized.as_str()).copied();
        bias.with_context(|| format!("the manifest lists no quantizer for '{}'", tie.dequantized))
    }

    /// Returns the position among the source's nodes of the one whose first output this is.
    pub fn position_of(&self, output: &str) -> Result<usize> {
        let position = self.positions.get(output).copied();
        position.with_context(|| format!("the source model has no node that makes '{output}'"))
    }

    /// Whether anything reads the quantizer's output with the scale that the source gives it.
    pub fn has_untied_use(&self, quantizer: &Quantizer) -> bool {
        !self.only_tied.contains(quantizer.output.as_str())
    }
}

/// Returns the dequantized biases that are no output of the graph, and that have a tie for each of
/// their readers.
fn only_tied<'a>(source: &Graph, ties: &'a [BiasTie]) -> HashSet<&'a str> {
    let tied_reads: HashSet<_> = ties
        .iter()
        .map(|tie| (tie.dequantized.as_str(), tie.reader.as_str()))
        .collect();
    let mut biases: HashSet<_> = ties.iter().map(|tie| tie.dequantized.as_str()).collect();
    for node in &source.nodes {
        for input in &node.inputs {
            let is_tied = node
                .output(0)
                .is_some_and(|reader| tied_reads.contains(&(input, reader)));
            if !is_tied {
                biases.remove(input.as_str());
            }
        }
    }
    for output in source.output_names() {
        biases.remove(output);
    }
    biases
}
