//! The float graph that quantizers go into, with what the analysis knows of its values.

use std::collections::HashMap;

use qat_graph::{DType, Dim, Facts, Graph, Node, Tensor, UseDef};
use qat_passes::analysis::WorkingGraph;
use qat_passes::constants::writable_constants;
use qat_passes::normalize::FloatTypes;
use qat_targets::layers::{is_layer, shares_quantizer};

use crate::inlined::CROSSING;

/// The fewest elements in a row of a table for which a gain of its own is worth four bytes.
const MIN_ROW_WIDTH: usize = 32;

/// The user's float graph, and the questions that the stages ask about it.
pub struct FloatGraph<'a> {
    /// The user's own nodes, with the subgraphs that run inlined.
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
    /// The constants that the file holds as they are, and does not compute.
    stored: HashMap<String, Tensor>,
    /// Whether some of the nodes belong to subgraphs.
    pub has_branches: bool,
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
            stored: writable_constants(graph),
            has_branches: graph.nodes.iter().any(|node| node.is(CROSSING)),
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

    /// Returns a stored float constant that only one node reads, so that it may be changed for that
    /// node. It comes as float32.
    pub fn own_constant(&self, name: &str) -> Option<&'a Tensor> {
        self.only_reader(name)?;
        self.float_type(name)?;
        self.stored.get(name)?;
        self.constant(name)
    }

    /// Returns the name and the values of the table whose rows the Gather with this output takes,
    /// if each row can be given a gain.
    pub fn own_table(&self, lookup: &str) -> Option<(&'a str, &'a Tensor)> {
        let node = self.use_def.producer(lookup)?;
        let table = node.input(0)?;
        (self.lookups_of(table).len() == self.read_counts[table]).then_some(())?;
        self.table_with_rows(node)
    }

    /// Returns each Gather that takes rows of a table. An encoder and its decoder may share one.
    pub fn lookups_of(&self, table: &str) -> Vec<&'a Node> {
        let takes_rows = |&&(node, index): &&(&Node, usize)| {
            node.is("Gather") && index == 0 && node.int("axis").unwrap_or(0) == 0
        };
        let readers = self.use_def.readers(table).iter().filter(takes_rows);
        readers.map(|&(node, _)| node).collect()
    }

    /// Does what [`Self::own_table`] does, for a Gather whose table other nodes may read too.
    pub fn table_with_rows(&self, node: &'a Node) -> Option<(&'a str, &'a Tensor)> {
        let name = node.input(0)?;
        self.stored.get(name)?;
        let table = self.constant(name)?;
        let has_rows = node.int("axis").unwrap_or(0) == 0
            && matches!(table.shape(), &[_, width] if width >= MIN_ROW_WIDTH);
        let can_rewrite = !self.has_branches && self.float_type(name)? == DType::Float32;
        (has_rows && can_rewrite).then_some((name, table))
    }

    /// Returns the input of an Add or Mul that is its own constant, with one element for each
    /// channel of `value` along this axis.
    pub fn channel_constant(&self, node: &'a Node, value: &str, axis: usize) -> Option<&'a str> {
        let shape = self.shape(value)?;
        let channels = shape[axis].known()?;
        let fits = |constant: &Tensor| {
            let own_axis = (constant.shape().len() + axis).checked_sub(shape.len());
            constant.len() == channels
                && constant.shape().len() <= shape.len()
                && own_axis.is_some_and(|own_axis| constant.shape()[own_axis] == channels)
        };
        let mut names = node.inputs.iter().map(String::as_str);
        names.find(|name| self.own_constant(name).is_some_and(fits))
    }

    /// Returns the sizes of a value, as far as they are known.
    pub fn shape(&self, name: &str) -> Option<&'a [Dim]> {
        Some(&self.facts.get(name)?.shape)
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

    /// Whether a layer reads a value.
    pub fn is_read_by_layer(&self, name: &str) -> bool {
        self.use_def
            .readers(name)
            .iter()
            .any(|(node, _)| is_layer(node))
    }

    /// Whether an element of a value can be clipped freely if it has no gradient. It cannot before
    /// a function that saturates, where clipping would bring it back from far out.
    pub fn trusts_gradients(&self, name: &str) -> bool {
        let is_plain = |node: &Node| {
            let joins_activations = node.is_any(&["Add", "Mul", "Concat"])
                && node.inputs.iter().all(|input| self.is_activation(input));
            joins_activations
                || shares_quantizer(node)
                || node.is_any(&["GlobalAveragePool", "ReduceMean"])
        };
        self.is_read_by_layer(name)
            || self
                .use_def
                .readers(name)
                .iter()
                .all(|(node, _)| is_plain(node))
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
