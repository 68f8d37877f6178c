//! A QDQ graph as one engine finds it.

use std::ops::Deref;

use qat_graph::{Graph, Model, Node};
use qat_passes::quantizers::reader::{LinearQuantizer, QdqReader};

use crate::hazard::Hazard;
use crate::ort;
use crate::target::Target;

/// One graph of a model without functions, and the engine that is to run it. It dereferences to the
/// reader of the graph's quantizers.
pub struct Reader<'a> {
    /// The engine that is to run the graph.
    pub target: Target,
    quantizers: QdqReader<'a>,
}

impl<'a> Deref for Reader<'a> {
    type Target = QdqReader<'a>;

    fn deref(&self) -> &QdqReader<'a> {
        &self.quantizers
    }
}

impl<'a> Reader<'a> {
    /// Reads the main graph, which must be sorted.
    pub fn new(model: &'a Model, target: Target) -> Self {
        Self {
            target,
            quantizers: QdqReader::new(model),
        }
    }

    /// Reads a subgraph of one of this graph's nodes.
    pub fn within<'b>(&'b self, graph: &'b Graph) -> Reader<'b> {
        Reader {
            target: self.target,
            quantizers: self.quantizers.within(graph),
        }
    }

    /// Calls `visit` for this graph and for each one inside it.
    pub fn visit(&self, visit: &mut impl FnMut(&Reader)) {
        visit(self);
        for inner in self.use_def.graph.nodes.iter().flat_map(Node::subgraphs) {
            self.within(inner).visit(visit);
        }
    }

    /// Lists the places in this graph that the engine's optimizer would mishandle.
    pub fn hazards(&self) -> Vec<Hazard<'a>> {
        self.target.engine().hazards(&self.quantizers)
    }

    /// Returns the quantizer that an input may come straight from once onnxruntime has optimized
    /// the graph.
    pub fn reaching(&self, node: &'a Node, index: usize) -> Option<LinearQuantizer<'a>> {
        ort::reaching(&self.quantizers, node, index)
    }
}
