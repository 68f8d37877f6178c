//! The float graph that quantizers go into, with what our own shape rules know of its values.

use std::collections::HashMap;

use anyhow::Result;
use qat_graph::{DType, Facts, Graph, Links, Node, Tensor};
use qat_passes::batch_norm::fold_batch_norm;
use qat_passes::normalize::FloatTypes;

use crate::working::Working;

pub struct Source<'a> {
    pub graph: &'a Graph,
    pub working: &'a Working,
    pub links: Links<'a>,
    pub read_counts: HashMap<&'a str, usize>,
    /// Of the working graph, where every float is a float32.
    facts: Facts,
    /// The type that each float has in the model.
    floats: FloatTypes,
}

impl<'a> Source<'a> {
    pub fn new(graph: &'a Graph, working: &'a Working) -> Result<Self> {
        let facts = Facts::with_all_constants(&working.graph)?;
        let floats = FloatTypes::of(graph);
        Ok(Self { graph, working, links: Links::new(graph), read_counts: graph.read_counts(), facts, floats })
    }

    /// The type of a value that QuantizeLinear takes, and that an output depends on.
    pub fn float_type(&self, name: &str) -> Option<DType> {
        self.facts.get(name).filter(|fact| fact.dtype.is_float())?;
        Some(self.floats.get(name)).filter(|dtype| matches!(dtype, DType::Float32 | DType::Float16))
    }

    /// Floats come as float32.
    pub fn constant(&self, name: &str) -> Option<&Tensor> {
        self.facts.value(name)
    }

    pub fn is_activation(&self, name: &str) -> bool {
        self.float_type(name).is_some() && self.constant(name).is_none()
    }

    /// The float constant that a node takes at this input.
    pub fn weight(&self, node: &Node, index: usize) -> Option<&Tensor> {
        let name = node.input(index).filter(|name| self.float_type(name).is_some())?;
        self.constant(name).filter(|weight| !weight.is_empty())
    }

    /// The node that reads a value, if nothing else does.
    pub fn only_reader(&self, name: &str) -> Option<&'a Node> {
        self.links.readers(name).first().filter(|_| self.read_counts.get(name) == Some(&1)).map(|(node, _)| *node)
    }

    /// The upper bound of a Relu, or of a Clip whose lower bound is 0.
    pub fn rectifier_bound(&self, node: &Node) -> Option<f32> {
        let bound = |index: usize, attribute: &str, absent: f32| match node.input(index) {
            Some(name) => self.constant(name)?.to_f32().first().copied(),
            None => Some(node.float(attribute).unwrap_or(absent)),
        };
        let is_rectifier = node.is("Relu") || node.is("Clip") && bound(1, "min", f32::MIN)? == 0.0;
        bound(2, "max", f32::INFINITY).filter(|&top| is_rectifier && top > 0.0)
    }

    pub fn with_batch_norm_folded(&self) -> Option<Graph> {
        fold_batch_norm(self.graph, |name| Some(self.constant(name)?.cast(self.floats.get(name))))
    }
}
