//! A quantized model in the making: its quantizers, their ranges and the rounded weights.
//!
//! It can run with any of its quantizers (`trial`), and each can get another type (`widen`).

mod trial;
mod widen;

use anyhow::Result;
use indexmap::IndexSet;
use qat_calibration::range::Grid;
use qat_graph::Node;

use crate::calibrate::Ranges;
use crate::float_graph::FloatGraph;
use crate::placement::{NodeInput, Placement};
use crate::rules::Rules;
use crate::weights::Weights;

/// All that has been decided about the quantizers of a float graph.
#[derive(Clone)]
pub struct Draft<'a, 'r> {
    pub float: &'r FloatGraph<'a>,
    pub rules: &'r Rules<'r>,
    /// The rounded weights, for each grid that they may get.
    pub weights: &'r Weights<'a, 'r>,
    pub placement: Placement<'a>,
    pub ranges: Ranges<'a>,
    /// The model's opset, which decides what types there are.
    pub opset: i64,
}

/// A quantizer that can be tried alone, and widened or dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Candidate<'a> {
    /// The quantizer of this activation, with all that share its range.
    Activation(&'a str),
    /// The quantizer of this constant wherever it is read, also as a table.
    Weight(&'a str),
}

/// One place where a quantized constant is read.
#[derive(Clone, Copy)]
pub struct WeightRead<'a> {
    pub input: NodeInput<'a>,
    /// The constant's name.
    pub name: &'a str,
    pub grid: Grid,
}

impl<'a> Draft<'a, '_> {
    /// Returns the node that has this first output.
    pub fn node(&self, id: &str) -> &'a Node {
        self.float
            .use_def
            .producer(id)
            .expect("a placement names nodes of its graph")
    }

    /// Lists each read of a quantized constant: those of weights, and then those of tables.
    pub fn weight_reads(&self) -> Result<Vec<WeightRead<'a>>> {
        let mut reads = Vec::new();
        for (&input, &grid) in &self.placement.weights {
            reads.push(WeightRead {
                input,
                name: &self.node(input.node).inputs[input.index],
                grid,
            });
        }
        for id in self.placement.tables.keys() {
            let node = self.node(id);
            reads.push(WeightRead {
                input: NodeInput::of(node, 0),
                name: &node.inputs[0],
                grid: self.placement.table_grid(node, self.float)?,
            });
        }
        Ok(reads)
    }

    /// Lists each quantizer once.
    pub fn candidates(&self) -> Result<Vec<Candidate<'a>>> {
        let owners = self.placement.activations.keys();
        let activations =
            owners.map(|name| Candidate::Activation(self.placement.range_owner(name)));
        let reads = self.weight_reads()?;
        let weights = reads.iter().map(|read| Candidate::Weight(read.name));
        let unique: IndexSet<Candidate> = activations.chain(weights).collect();
        Ok(unique.into_iter().collect())
    }

    /// Whether the user has named the types of a node that reads this quantizer.
    pub fn is_chosen_by_user(&self, candidate: Candidate) -> bool {
        let (Candidate::Activation(name) | Candidate::Weight(name)) = candidate;
        let readers = self.float.use_def.readers(name).iter();
        readers
            .filter_map(|(node, _)| node.output(0))
            .any(|id| self.placement.chosen_by_user.contains(id))
    }
}
