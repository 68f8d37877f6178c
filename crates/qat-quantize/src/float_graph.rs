//! The float graph that quantizers go into, with what the analysis knows of its values.

use std::collections::HashMap;

use qat_graph::{DType, Facts, Graph, Node, Tensor, UseDef};
use qat_passes::analysis::WorkingGraph;
use qat_passes::normalize::FloatTypes;

/// The user's float graph, and the questions that the stages ask about it.
pub struct FloatGraph<'a> {
    /// The user's own nodes, with the taken branches inlined.
    pub graph: &'a Graph,
    /// The same model in the form that runs, where every float is a float32.
    pub working: WorkingGraph<'a>,
    /// The producer and the readers of each value of `graph`.
    pub use_def: UseDef<'a>,
    /// How often each value is read, also as an output or by a subgraph.
    pub read_counts: HashMap<&'a str, usize>,
    /// The facts of the working graph, with all constants.
    facts: &'a Facts,
    /// The type that each float has in the user's model.
    float_types: FloatTypes,
}

impl<'a> FloatGraph<'a> {
    /// Joins a graph with its working graph, and with the facts of that.
    pub fn new(graph: &'a Graph, working: WorkingGraph<'a>, facts: &'a Facts) -> Self {
        Self {
            graph,
            working,
            use_def: UseDef::new(graph),
            read_counts: graph.read_counts(),
            facts,
            float_types: FloatTypes::of(graph),
        }
    }

    /// Returns the type of a value, if QuantizeLinear takes that type and an output depends on the
    /// value.
    pub fn float_type(&self, name: &str) -> Option<DType> {
        if !self.facts.get(name)?.dtype.is_float() {
            return None;
        }
        let dtype = self.float_types.get(name);
        matches!(dtype, DType::Float32 | DType::Float16).then_some(dtype)
    }

    /// Returns the elements of a value that does not depend on the data. Floats come as float32.
    pub fn constant(&self, name: &str) -> Option<&'a Tensor> {
        self.facts.value(name)
    }

    /// Whether a value is a float that depends on the data, and can be quantized.
    pub fn is_activation(&self, name: &str) -> bool {
        self.float_type(name).is_some() && self.constant(name).is_none()
    }

    /// Returns the input of a node at this position, if it is a float constant with any elements.
    pub fn weight(&self, node: &Node, index: usize) -> Option<&'a Tensor> {
        let name = node
            .input(index)
            .filter(|name| self.float_type(name).is_some())?;
        self.constant(name).filter(|weight| !weight.is_empty())
    }

    /// Returns the node that reads a value, if nothing else does.
    pub fn only_reader(&self, name: &str) -> Option<&'a Node> {
        if self.read_counts.get(name) != Some(&1) {
            return None;
        }
        self.use_def.readers(name).first().map(|(node, _)| *node)
    }

    /// Returns the upper bound of a Relu, or of a Clip whose lower bound is 0.
    pub fn rectifier_bound(&self, node: &Node) -> Option<f32> {
        // Older opsets give a Clip its bounds as attributes.
        let bound = |index: usize, attribute: &str, default: f32| match node.input(index) {
            Some(name) => self.constant(name)?.to_f32().first().copied(),
            None => Some(node.float(attribute).unwrap_or(default)),
        };
        let is_rectifier =
            node.is("Relu") || (node.is("Clip") && bound(1, "min", f32::MIN)? == 0.0);
        if !is_rectifier {
            return None;
        }
        bound(2, "max", f32::INFINITY).filter(|&upper| upper > 0.0)
    }
}
