//! Traces a decoder's residual stream, to tell whether it can be rotated.
//!
//! A rotation commutes with sums, with a factor for each token, and so with RMS normalization. It
//! does not commute with a gain for each channel, which must therefore lead straight into layers,
//! whose weights can take it over.

use std::collections::{HashMap, HashSet};

use qat_graph::{Node, Tensor};
use qat_passes::graph_analysis::reads_only_shape;

use super::decoder::Decoder;

const SKIP_NORMALIZATION: &str = "com.microsoft.SkipSimplifiedLayerNormalization";
const NORMALIZATIONS: [&str; 2] = ["SimplifiedLayerNormalization", "RMSNormalization"];
/// The operators that keep each token's vector as it is, if they keep the last axis.
const MOVES: [&str; 8] = [
    "Identity",
    "Cast",
    "Dropout",
    "Reshape",
    "Flatten",
    "Squeeze",
    "Unsqueeze",
    "Slice",
];

/// One input of one node.
pub type Operand<'a> = (&'a Node, usize);

/// All that touches the residual stream.
#[derive(Default)]
pub struct Stream<'a> {
    /// The layers that read it, each with any gain that lies between.
    pub readers: Vec<(&'a Node, Option<Operand<'a>>)>,
    /// The layers and lookups that add to it.
    pub writers: Vec<&'a Node>,
    /// The constants that are added to it.
    pub offsets: Vec<Operand<'a>>,
}

/// A walk over the values that hold the stream. Its steps return `None` at a node that a rotation
/// would not pass.
struct Tracer<'a, 'r> {
    decoder: &'r Decoder<'a>,
    stream: Stream<'a>,
    /// Each value that has been met, with the gain by which it has been multiplied.
    gains: HashMap<&'a str, Option<Operand<'a>>>,
    pending: Vec<&'a str>,
    /// The nodes between sites that have been passed, by their first outputs.
    passed: HashSet<&'a str>,
}

/// Traces the stream from the lookups. Fails with a node that keeps it from being rotated.
pub fn trace<'a>(decoder: &Decoder<'a>) -> Result<Stream<'a>, &'a Node> {
    let mut tracer = Tracer {
        decoder,
        stream: Stream::default(),
        gains: HashMap::new(),
        pending: Vec::new(),
        passed: HashSet::new(),
    };
    for site in decoder.sites.values().filter(|site| site.is_lookup()) {
        tracer.meet(&site.node.outputs[0], None).ok_or(site.node)?;
    }
    let outputs = decoder.working.graph.output_names();
    let mut last = decoder.sites[0].node;
    while let Some(value) = tracer.pending.pop() {
        let gain = tracer.gains[value];
        let producer = decoder.use_def().producer(value).ok_or(last)?;
        if outputs.contains(&value) {
            return Err(producer);
        }
        if decoder.site(producer).is_some() {
            tracer.write(producer).ok_or(producer)?;
        } else {
            tracer.pass(producer, gain).ok_or(producer)?;
        }
        for &(reader, index) in decoder.use_def().readers(value) {
            if decoder.site(reader).is_some() && index == 0 {
                tracer.stream.readers.push((reader, gain));
            } else if !reads_only_shape(reader) && !tracer.takes_mean_square(reader, gain) {
                tracer.pass(reader, gain).ok_or(reader)?;
            }
            // A node may take the stream only where its rule has looked.
            if !tracer.expects(reader, index) {
                return Err(reader);
            }
        }
        last = producer;
    }
    Ok(tracer.stream)
}

impl<'a> Tracer<'a, '_> {
    /// Notes that a value holds the stream times this gain.
    fn meet(&mut self, value: &'a str, gain: Option<Operand<'a>>) -> Option<()> {
        let known = *self.gains.entry(value).or_insert_with(|| {
            self.pending.push(value);
            gain
        });
        (known == gain && self.last_size(value)? == self.decoder.width).then_some(())
    }

    fn last_size(&self, value: &str) -> Option<usize> {
        let shape = &self.decoder.analysis.fullest_facts().get(value)?.shape;
        shape.last().map_or(Some(1), |size| size.known())
    }

    /// Whether the stream may be the input of a node at this position.
    fn expects(&self, node: &Node, index: usize) -> bool {
        let has_two = node.is_any(&["Add", "Sub", "Mul", SKIP_NORMALIZATION]);
        index <= usize::from(has_two)
    }

    /// Returns the constant that a node reads here, if it has one element for each channel.
    fn vector(&self, node: &'a Node, index: usize) -> Option<&Tensor> {
        let width = self.decoder.width;
        let constant = self.decoder.constant(node, index)?;
        (constant.len() == width && constant.shape().last() == Some(&width)).then_some(constant)
    }

    fn write(&mut self, site: &'a Node) -> Option<()> {
        self.stream.writers.push(site);
        match site.input(2) {
            Some(_) => self.add_term(site, 2),
            None => Some(()),
        }
    }

    /// Follows an input that is added to the stream.
    fn add_term(&mut self, node: &'a Node, index: usize) -> Option<()> {
        if self.vector(node, index).is_some() {
            self.stream.offsets.push((node, index));
            Some(())
        } else if self.decoder.constant(node, index).is_some() {
            None
        } else {
            self.meet(node.input(index)?, None)
        }
    }

    /// Whether a node squares the stream, only for a sum or a mean over each token's channels.
    fn takes_mean_square(&self, node: &'a Node, gain: Option<Operand>) -> bool {
        let is_two = |exponent: &Tensor| *exponent.to_f32() == [2.0];
        let squares = node.is("Mul") && node.inputs[0] == node.inputs[1]
            || node.is("Pow") && self.decoder.constant(node, 1).is_some_and(is_two);
        let rank = |value: &str| self.decoder.working.facts[value].rank();
        let reduces_channels = |reader: &Node| {
            reader.is_any(&["ReduceMean", "ReduceSum"])
                && rank(&reader.outputs[0]) == rank(&reader.inputs[0])
                && self.last_size(&reader.outputs[0]) == Some(1)
        };
        let reader = self.decoder.only_reader(&node.outputs[0]);
        squares && gain.is_none() && reader.is_some_and(reduces_channels)
    }

    /// Follows the stream through a node, one of whose values holds it times this gain.
    fn pass(&mut self, node: &'a Node, gain: Option<Operand<'a>>) -> Option<()> {
        let output = node.output(0)?;
        if !self.passed.insert(output) {
            return Some(());
        }
        if node.is_any(&["Add", "Sub"]) {
            self.add_term(node, 0)?;
            self.add_term(node, 1)?;
            self.meet(output, None)
        } else if node.is(SKIP_NORMALIZATION) {
            self.add_term(node, 0)?;
            self.add_term(node, 1)?;
            if node.input(3).is_some() {
                self.add_term(node, 3)?;
            }
            if let Some(sum) = node.output(3) {
                self.meet(sum, None)?;
            }
            self.apply_gain(node, 2)
        } else if node.is_any(&NORMALIZATIONS) {
            let last_axis = self.decoder.working.facts[output].rank() as i64 - 1;
            let axis = node.int("axis").unwrap_or(-1);
            (axis == -1 || axis == last_axis).then_some(())?;
            self.meet(node.input(0)?, None)?;
            self.apply_gain(node, 1)
        } else {
            self.pass_product_or_move(node, gain)
        }
    }

    fn pass_product_or_move(&mut self, node: &'a Node, gain: Option<Operand<'a>>) -> Option<()> {
        let factors: &[usize] = match node.op_type.as_str() {
            "Mul" => &[1, 0],
            "Div" => &[1],
            _ => &[],
        };
        let is_gain = |&index: &usize| node.is("Mul") && self.vector(node, index).is_some();
        if let Some(index) = factors.iter().copied().find(is_gain) {
            self.meet(node.input(1 - index)?, None)?;
            return self.apply_gain(node, index);
        }
        let is_per_token = |&index: &usize| self.last_size(&node.inputs[index]) == Some(1);
        let input = match factors.iter().copied().find(is_per_token) {
            Some(index) => 1 - index,
            None => node.is_any(&MOVES).then_some(0)?,
        };
        self.meet(node.input(input)?, gain)?;
        self.meet(node.output(0)?, gain)
    }

    /// Notes that a node's output holds the stream times its input at this position.
    fn apply_gain(&mut self, node: &'a Node, index: usize) -> Option<()> {
        self.vector(node, index)?;
        self.meet(node.output(0)?, Some((node, index)))
    }
}
