//! Runs a joined encoder and decoder for one more token at a time.
//!
//! The graph is cut in two. All that the decoder's tokens do not reach runs once for a batch: the
//! encoder, and the keys and values that the decoder makes of its states. The rest reads the whole
//! text again for each token, and scores the vocabulary at the last place only.

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};
use indexmap::IndexSet;
use qat_data::{Generation, conform, derive, rounded_length};
use qat_graph::operators::layer;
use qat_graph::{DECODER_IDS, DECODER_MASK, DType, Facts, Graph, Names, Node, Tensor, ValueInfo};
use qat_passes::expand::expand_composites;
use qat_runtime::{Buffer, Device, Session};

use super::source_inputs;

/// The operators that may follow the output layer, and treat all places alike.
const AFTER_OUTPUT_LAYER: [&str; 6] = ["Add", "Mul", "Div", "Cast", "Identity", "qat.FakeQuant"];

/// The two parts of a joined model, and what the first has made of the present batch.
pub struct Stepper {
    once: Session,
    each_token: Session,
    /// The input of the second part that holds the place to score.
    place: String,
    /// The inputs and outputs of the first part, by name.
    encoded: Vec<(String, Tensor)>,
    /// Whether samples that have ended can be left out, as each of those tensors has a row for each.
    drops_samples: bool,
    /// The positions in the batch of the samples that those tensors still hold.
    rows: Vec<usize>,
}

/// Returns the `starts`, the outputs of each node that `is_start`, and all that depend on those.
/// The graph must be sorted.
fn downstream<'a>(
    graph: &'a Graph,
    is_start: impl Fn(&Node) -> bool,
    starts: impl Iterator<Item = &'a str>,
) -> HashSet<&'a str> {
    let mut reached: HashSet<&str> = starts.collect();
    for node in &graph.nodes {
        if is_start(node) || node.reads().iter().any(|name| reached.contains(name)) {
            reached.extend(node.outputs.iter().map(String::as_str));
        }
    }
    reached
}

impl Stepper {
    /// Cuts a working graph, whose first output is the logits.
    pub fn new(graph: &Graph, facts: &Facts, device: &Device) -> Result<Self> {
        let logits = &graph
            .outputs
            .first()
            .context("the model has no output")?
            .name;
        ensure!(
            facts[logits].rank() == 3,
            "a decoder gives logits of three axes, but '{logits}' has {}",
            facts[logits].rank()
        );
        let sources = source_inputs(graph);
        let names = || graph.inputs.iter().map(|info| info.name.as_str());
        let is_source = |name: &&str| sources.iter().any(|info| info.name == *name);
        let of_tokens = downstream(graph, |_| false, names().filter(|name| !is_source(name)));
        let of_sources = downstream(graph, |_| false, names().filter(is_source));
        let is_encoding = |node: &Node| {
            layer::kind(node).is_some() && of_sources.contains(node.outputs[0].as_str())
        };
        let costly = downstream(graph, is_encoding, [].into_iter());

        // Sizes are computed again from the floats, so that each plan knows them.
        let mut needed = HashSet::from([logits.as_str()]);
        let mut handed_over = IndexSet::new();
        let mut nodes = Vec::new();
        for node in graph.nodes.iter().rev() {
            if !node
                .outputs
                .iter()
                .any(|name| needed.contains(name.as_str()))
            {
                continue;
            }
            for name in node.reads() {
                if costly.contains(name)
                    && !of_tokens.contains(name)
                    && facts[name].dtype.is_float()
                    && facts[name].rank() > 2
                {
                    handed_over.insert(name);
                } else {
                    needed.insert(name);
                }
            }
            nodes.push(node.clone());
        }
        nodes.reverse();
        let handed_over = Vec::from_iter(handed_over.iter().map(|name| facts[*name].to_info(name)));
        let mut once = Graph {
            inputs: sources,
            outputs: handed_over.clone(),
            ..graph.clone()
        };
        once.prune();
        let read = graph
            .inputs
            .iter()
            .filter(|info| needed.contains(info.name.as_str()));
        let mut each_token = Graph {
            inputs: read.cloned().chain(handed_over).collect(),
            nodes,
            ..graph.clone()
        };
        let place = score_one_place(&mut each_token, logits, facts, &of_tokens);
        each_token.prune();
        Ok(Self {
            once: Session::new(expand_composites(&once)?, device)?,
            each_token: Session::new(expand_composites(&each_token)?, device)?,
            place,
            encoded: Vec::new(),
            drops_samples: false,
            rows: Vec::new(),
        })
    }

    /// Runs the encoder on a batch, which has a tensor for each of the [`source_inputs`].
    pub fn encode(&mut self, inputs: Vec<Tensor>) -> Result<()> {
        self.encoded.clear();
        let batch_size = inputs
            .first()
            .and_then(|own| own.shape().first().copied())
            .unwrap_or(1);
        self.rows = (0..batch_size).collect();
        let outputs = self
            .once
            .run(inputs.iter().cloned().map(Buffer::from).collect())?;
        let outputs = outputs
            .into_iter()
            .map(Buffer::into_host)
            .collect::<Result<Vec<_>>>()?;
        let graph = self.once.graph();
        let names = graph
            .inputs
            .iter()
            .chain(&graph.outputs)
            .map(|info| info.name.clone());
        self.encoded = names.zip(inputs.into_iter().chain(outputs)).collect();
        let has_rows = |(_, tensor): &(String, Tensor)| tensor.shape().first() == Some(&batch_size);
        let is_free = |info: &ValueInfo| {
            info.shape
                .iter()
                .flatten()
                .next()
                .is_none_or(|own| own.size().is_none())
        };
        self.drops_samples = self.encoded.iter().all(has_rows) && graph.inputs.iter().all(is_free);
        Ok(())
    }

    /// Drops what was encoded for all other samples than these.
    fn keep_only(&mut self, rows: Vec<usize>) {
        for (_, tensor) in &mut self.encoded {
            let width = tensor.len() / self.rows.len();
            let kept = (0..self.rows.len()).filter(|&at| rows.contains(&self.rows[at]));
            let shape = [&[rows.len()], &tensor.shape()[1..]].concat();
            *tensor = tensor.take(&shape, kept.flat_map(|at| at * width..(at + 1) * width));
        }
        self.rows = rows;
    }

    /// Returns the logits of the token after each of these texts, which have one length. Each comes
    /// with its position in the batch.
    pub fn next_logits(
        &mut self,
        texts: &[(usize, &[u32])],
        rules: &Generation,
    ) -> Result<Vec<f32>> {
        // Each batch size costs a plan, so those that have ended are carried along for a while.
        if self.drops_samples && 2 * texts.len() <= self.rows.len() {
            self.keep_only(texts.iter().map(|(row, _)| *row).collect());
        }
        let rows = &self.rows;
        let position = |row: &usize| rows.partition_point(|own| own < row);
        let known = texts.first().map_or(1, |(_, tokens)| tokens.len());
        let length = rounded_length(known).min(rules.max_length).max(known);
        let mut ids = vec![i64::from(rules.ends[0]); rows.len() * length];
        for (row, tokens) in texts {
            let own = &mut ids[position(row) * length..];
            own.iter_mut()
                .zip(*tokens)
                .for_each(|(to, &token)| *to = token.into());
        }
        let mask = Tensor::from_i64(&[rows.len(), length], vec![1; ids.len()]);
        let ids = Tensor::from_i64(&[rows.len(), length], ids);
        let tensor_for =
            |info: &ValueInfo| match self.encoded.iter().find(|(name, _)| *name == info.name) {
                Some((_, tensor)) => Ok(tensor.clone()),
                None if info.name == self.place => Ok(Tensor::vector(&[known as i64 - 1])),
                None if info.name == DECODER_IDS => conform(&ids, info),
                None if info.name == DECODER_MASK => conform(&mask, info),
                None => derive(info, &[(DECODER_IDS, &ids)]),
            };
        let inputs = self.each_token.graph().inputs.iter();
        let inputs = inputs
            .map(|info| tensor_for(info).map(Buffer::from))
            .collect::<Result<_>>()?;
        let logits = self
            .each_token
            .run(inputs)?
            .remove(0)
            .into_host()?
            .into_f32();
        let classes = logits.len() / rows.len();
        let own = |(row, _): &(usize, _)| &logits[position(row) * classes..][..classes];
        Ok(texts.iter().flat_map(own).copied().collect())
    }
}

/// Makes a graph give only the logits at one place, and returns the name of the new input that
/// holds that. The place is taken before the output layer, where that is a plain product.
fn score_one_place(
    graph: &mut Graph,
    logits: &str,
    facts: &Facts,
    of_tokens: &HashSet<&str>,
) -> String {
    let mut names = Names::of(graph);
    let place = names.fresh("place");
    let picked = names.fresh("at_place");
    graph
        .inputs
        .push(ValueInfo::fixed(&place, DType::Int64, &[1]));
    let pick = |value: &str| Node::new("Gather", &[value, &place], &[&picked]).with("axis", 1);

    let mut value = logits;
    let mut output_layer = None;
    for (position, node) in graph.nodes.iter().enumerate().rev() {
        if node.output(0) != Some(value) {
            continue;
        }
        let varying = Vec::from_iter(
            node.inputs
                .iter()
                .filter(|name| of_tokens.contains(name.as_str())),
        );
        match varying[..] {
            [input]
                if node.is("MatMul") && *input == node.inputs[0] && facts[input].rank() == 3 =>
            {
                output_layer = Some(position);
            }
            [input] if node.is_any(&AFTER_OUTPUT_LAYER) => value = input,
            _ => {}
        }
    }
    let output = match output_layer {
        Some(position) => {
            let states = std::mem::replace(&mut graph.nodes[position].inputs[0], picked.clone());
            graph.nodes.insert(position, pick(&states));
            logits
        }
        None => {
            graph.nodes.push(pick(logits));
            &picked
        }
    };
    graph.outputs = vec![ValueInfo::untyped(output)];
    place
}
