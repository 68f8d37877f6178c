//! Makes one model of an encoder and its decoders, and takes a changed one apart again.
//!
//! Optimum exports an encoder, and a decoder in up to three forms: one that reads a whole text, one
//! that goes on from a cache, and one that merges both behind an If. `join` puts the encoder and the
//! first form into one graph, which every job can take like any other model. Afterwards that graph
//! is cut at its seam, and `twins` gives each other form the same quantizers and numbers.

mod join;
mod shared;
mod twins;

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use qat_graph::{Graph, Model, Names};

use crate::normalize::flattened;
use join::{Joined, SEAM, join, whole_text_graph};
use twins::Twins;

/// A model file's name, which messages give, and its model.
pub type Part = (String, Model);

/// An encoder and its decoders, with the one model that stands for them.
pub struct EncoderDecoder {
    encoder: Part,
    decoders: Vec<Part>,
    joined: Joined,
}

impl EncoderDecoder {
    /// Joins the encoder and the first decoder, which must be able to read a text from its start.
    pub fn new(mut encoder: Part, mut decoders: Vec<Part>) -> Result<Self> {
        let models = decoders.iter_mut().chain([&mut encoder]);
        shared::share_memory(models.map(|(_, model)| &mut model.graph));
        let (name, decoder) = decoders.first().context("there is no decoder")?;
        let joined = join(&encoder.1, decoder)
            .with_context(|| format!("{name} does not go with {}", encoder.0))?;
        Ok(Self {
            encoder,
            decoders,
            joined,
        })
    }

    /// Returns the joined model. It takes the encoder's inputs, [`qat_graph::DECODER_IDS`] and
    /// [`qat_graph::DECODER_MASK`], and its first output is the decoder's logits.
    pub fn joined(&self) -> &Model {
        &self.joined.model
    }

    /// Takes apart a quantized or trained form of the joined model. The parts have the names, the
    /// inputs and the outputs that they came with, and the encoder comes first.
    pub fn split(&self, changed: &Model) -> Result<Vec<Part>> {
        let seam = changed.graph.nodes.iter().find(|node| node.name == SEAM);
        let seam = seam.context("the place where the encoder meets the decoder has been lost")?;
        let opset = changed.opset().unwrap_or(0);
        let with_graph = |original: &Model, graph: Graph| Model {
            ir_version: original.ir_version.max(changed.ir_version),
            opsets: changed.opsets.clone(),
            functions: changed.functions.clone(),
            graph,
            ..original.clone()
        };

        let (name, encoder) = &self.encoder;
        let mut renamed = self.joined.encoder_outputs.clone();
        renamed[self.joined.states].0.clone_from(&seam.inputs[0]);
        let graph = cut(changed.graph.clone(), &renamed, &encoder.graph);
        let encoder = Model {
            // The metadata says how the data was read.
            rest: changed.rest.clone(),
            ..with_graph(encoder, graph)
        };
        let mut parts = vec![(name.clone(), encoder)];

        let original = flattened(self.joined(), opset)?;
        let mut twins = None;
        for (position, (name, decoder)) in self.decoders.iter().enumerate() {
            let part = if position == 0 && whole_text_graph(&decoder.graph).is_none() {
                let mut graph = changed.graph.clone();
                graph.nodes.retain(|node| node.name != SEAM);
                with_graph(
                    decoder,
                    cut(graph, &self.joined.decoder_interface, &decoder.graph),
                )
            } else {
                let twins = twins.get_or_insert_with(|| {
                    Twins::new(&original.graph, &changed.graph, &self.joined.encoder_values)
                });
                let flat = flattened(decoder, opset)?;
                let graph = twins
                    .applied_to(&flat.graph)
                    .with_context(|| name.clone())?;
                let mut part = with_graph(decoder, graph);
                for (domain, version) in &flat.opsets {
                    part.import_opset(domain, *version);
                }
                part
            };
            parts.push((name.clone(), part));
        }
        Ok(parts)
    }
}

/// Returns the part of a joined graph that has the inputs and outputs of `original`. `renamed` gives
/// the name that such a value has in the graph, and then its own.
fn cut(mut graph: Graph, renamed: &[(String, String)], original: &Graph) -> Graph {
    let is_fed = |name: &str| original.constant(name).is_none();
    let inputs = Vec::from_iter(
        original
            .inputs
            .iter()
            .filter(|info| is_fed(&info.name))
            .cloned(),
    );
    // An inner value may have taken one of those names.
    let mut names = Names::of(&graph);
    let taken: BTreeSet<&String> = renamed.iter().map(|(_, own)| own).collect();
    let displaced = Vec::from_iter(taken.into_iter().map(|own| (own.clone(), names.fresh(own))));
    graph.rename_values(&|name| {
        let mut pairs = renamed.iter().chain(&displaced);
        pairs
            .find(|(old, _)| old == name)
            .map(|(_, new)| new.clone())
    });
    graph.inputs = inputs;
    graph.outputs.clone_from(&original.outputs);
    graph.name.clone_from(&original.name);
    graph.rest.clone_from(&original.rest);
    graph.prune();
    graph
}
