//! What an engine would refuse in a QDQ model, or would not run in integers. It reads only the file's constants, so
//! operators that we cannot run are no obstacle.

mod nodes;
mod quantizers;

use std::collections::HashMap;

use anyhow::Result;
use qat_graph::{DType, Links, Model, Node, Tensor};
use qat_passes::normalize::flattened;
use serde::Serialize;

use crate::Target;

/// One thing that an engine would not take as it is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// What the engine would do.
    pub verdict: Verdict,
    /// The node's operator and name.
    pub node: String,
    /// Why.
    pub reason: String,
}

/// What an engine does with a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Verdict {
    /// It does not load the model, or computes something else.
    Refused,
    /// It computes the node in float, or apart from its neighbours.
    Unfused,
}

pub fn findings(model: &Model, target: Target) -> Result<Vec<Finding>> {
    let model = flattened(model, 0)?;
    let mut reader = Reader {
        target,
        opset: model.opset().unwrap_or(0),
        links: Links::new(&model.graph),
        constants: HashMap::new(),
    };
    reader
        .constants
        .extend(model.graph.initializers.iter().map(|(name, stored)| (name.as_str(), stored.tensor.clone())));
    for node in &model.graph.nodes {
        let input = node.input(0).and_then(|name| reader.constants.get(name));
        let value = match node.kind().as_str() {
            "Identity" => input.cloned(),
            "Cast" => input
                .zip(node.int("to").map(DType::from_onnx))
                .filter(|(from, to)| from.dtype().bits() * to.bits() > 0)
                .map(|(from, to)| from.cast(to)),
            _ => node.constant_value(),
        };
        reader.constants.extend(node.output(0).zip(value).filter(|(_, value)| value.dtype().bits() > 0));
    }
    reader.constants.retain(|_, value| value.dtype().bits() > 0);
    let mut found = Vec::new();
    for node in &model.graph.nodes {
        let reasons = reader
            .quantizer(node)
            .map_or_else(|| reader.check_node(node), |quantizer| reader.check_quantizer(&quantizer));
        found.extend(reasons.into_iter().map(|(verdict, reason)| Finding { verdict, node: node.describe(), reason }));
    }
    Ok(found)
}

/// Why the types of a QDQ model's layers give no integer kernels, if they give none.
pub fn missing_kernels(model: &Model, target: Target) -> Option<String> {
    let mut reasons = findings(model, target).ok()?.into_iter().map(|finding| finding.reason);
    reasons.find(|reason| reason.contains(crate::target::NO_KERNEL))
}

type Reasons = Vec<(Verdict, String)>;

struct Reader<'a> {
    target: Target,
    opset: i64,
    links: Links<'a>,
    constants: HashMap<&'a str, Tensor>,
}

/// A DequantizeLinear, with the QuantizeLinear before it if there is one.
struct Quantizer<'a> {
    node: &'a Node,
    dtype: DType,
    /// Empty if it is computed.
    scales: Vec<f32>,
    zero_points: Vec<f32>,
    /// The rank of the constant that it quantizes.
    constant_rank: Option<usize>,
    block_size: usize,
}

impl Quantizer<'_> {
    /// `None` for one scale.
    fn axis(&self) -> Option<usize> {
        let (axis, rank) = (self.node.int("axis").unwrap_or(1), self.constant_rank.unwrap_or(0) as i64);
        (self.scales.len() > 1).then(|| if axis < 0 { axis + rank } else { axis }.max(0) as usize)
    }
}

fn is_quantize(node: &Node) -> bool {
    node.op_type == "QuantizeLinear"
}

impl<'a> Reader<'a> {
    fn constant(&self, node: &Node, index: usize) -> Option<&Tensor> {
        self.constants.get(node.input(index)?)
    }

    fn quantizer(&self, node: &'a Node) -> Option<Quantizer<'a>> {
        (node.op_type == "DequantizeLinear").then_some(())?;
        let (source, _) =
            self.links.trace_back(node.input(0)?, |node| node.is("Clip") || qat_graph::operators::moves_elements(node));
        let quantize = self.links.producer(source).filter(|node| is_quantize(node));
        let stated = quantize.and_then(|node| {
            self.constant(node, 2).map(Tensor::dtype).or(node.int("output_dtype").map(DType::from_onnx))
        });
        let dtype =
            self.constant(node, 2).or(self.constants.get(source)).map(Tensor::dtype).or(stated).unwrap_or(DType::UInt8);
        let float = quantize
            .and_then(|node| node.input(0))
            .map(|name| self.links.trace_back(name, |node| node.is("Transpose")).0);
        let values = |index| self.constant(node, index).map(|tensor| tensor.to_f32().into_owned()).unwrap_or_default();
        let (constant_rank, block_size) = (
            self.constants.get(float.unwrap_or(source)).map(|tensor| tensor.shape().len()),
            node.int("block_size").unwrap_or(0),
        );
        Some(Quantizer {
            node,
            dtype,
            scales: values(1),
            zero_points: values(2),
            constant_rank,
            block_size: block_size.max(0) as usize,
        })
    }

    /// The quantizer that an input comes straight from.
    fn before(&self, node: &Node, index: usize) -> Option<Quantizer<'a>> {
        self.quantizer(self.links.producer(node.input(index)?)?)
    }

    /// The quantizer that alone reads a node's output, perhaps behind a Relu or Clip.
    fn after(&self, node: &Node) -> Option<Quantizer<'a>> {
        let output = node.output(0).filter(|name| !self.links.graph.output_names().contains(name))?;
        let readers = self.links.readers_past(output, |node| node.is_any(&["Relu", "Clip"]));
        let (first, _) = readers.first().filter(|_| readers.iter().all(|(reader, _)| is_quantize(reader)))?;
        self.links
            .readers_past(first.output(0)?, |node| node.is("Clip"))
            .iter()
            .find_map(|(node, _)| self.quantizer(node))
    }

    fn ends_in_integers(&self, node: &Node) -> bool {
        let readers =
            self.links.readers_past(node.output(0).unwrap_or_default(), |node| node.is_any(&["Relu", "Clip"]));
        !readers.is_empty() && readers.iter().all(|(reader, _)| is_quantize(reader))
    }
}
