//! Finds the few quantizers that ruin a model's results, and widens or drops them.
//!
//! The model runs on some samples with only some of its quantizers (`trial`). A search by halving
//! finds the culprits (`search`), and each gets a wider type or stays float (`widen`).

mod search;
mod trial;
mod widen;

use std::collections::HashSet;

use anyhow::Result;
use indexmap::IndexSet;
use qat_calibration::probe::Runner;
use qat_calibration::range::Grid;
use qat_calibration::reference::{Damage, FlatChannel, Reference};
use qat_graph::Node;
use qat_passes::graph_analysis::OutputSpec;

use crate::calibrate::Ranges;
use crate::float_graph::FloatGraph;
use crate::placement::{NodeInput, Placement};
use crate::rules::Rules;
use crate::weight_fits::WeightFits;
use search::find_culprits;

/// The most searches for culprits. Mending one culprit may uncover the next.
const MAX_ROUNDS: usize = 3;
/// One in so many of the weights, and of their elements, may be widened for its error. More would
/// give up the size that narrow weights are for.
const WEIGHTS_PER_WIDENED: usize = 10;

/// A quantizer that can be tried alone, and widened or dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Candidate<'a> {
    /// The quantizer of this activation, with all that share its range.
    Activation(&'a str),
    /// The quantizer of this constant wherever it is read, also as a table.
    Weight(&'a str),
}

/// One place where a quantized constant is read.
#[derive(Clone, Copy)]
struct WeightRead<'a> {
    input: NodeInput<'a>,
    /// The constant's name.
    name: &'a str,
    grid: Grid,
}

/// The size of some quantized weights.
#[derive(Clone, Copy, Default)]
struct WeightSize {
    tensors: usize,
    elements: usize,
}

impl WeightSize {
    fn fits_in(self, budget: Self) -> bool {
        self.tensors <= budget.tensors && self.elements <= budget.elements
    }

    /// Returns what is left of this budget after spending so much.
    fn less(self, spent: Self) -> Self {
        Self {
            tensors: self.tensors.saturating_sub(spent.tensors),
            elements: self.elements.saturating_sub(spent.elements),
        }
    }
}

/// The check of a placement against the float model's results.
pub struct SensitivityCheck<'a, 'r> {
    pub float: &'r FloatGraph<'a>,
    pub rules: &'r Rules<'r>,
    pub weight_fits: &'r WeightFits,
    pub runner: Runner<'r>,
    /// The model's opset, which decides whether there are 16-bit types to widen to.
    pub opset: i64,
}

impl<'a> SensitivityCheck<'a, '_> {
    /// Widens or drops the quantizers that ruin the `results`, where that is allowed. Returns a
    /// notice for each culprit.
    pub fn run(
        &self,
        results: &[(String, OutputSpec)],
        placement: &mut Placement<'a>,
        ranges: &mut Ranges<'a>,
    ) -> Result<Vec<String>> {
        let mut notices = Vec::new();
        if results.is_empty() {
            return Ok(notices);
        }
        let reference = Reference::new(self.runner, results)?;
        let total = self.weight_size(placement, |_| true);
        let mut budget = WeightSize {
            tensors: total.tensors / WEIGHTS_PER_WIDENED,
            elements: total.elements / WEIGHTS_PER_WIDENED,
        };
        // The culprits that keep their types. Later rounds run without them.
        let mut kept = HashSet::new();
        for _ in 0..MAX_ROUNDS {
            let mut candidates = self.candidates(placement)?;
            candidates.retain(|candidate| !kept.contains(candidate));
            let damage_of = |chosen: &[Candidate<'a>]| {
                reference.damage(&self.trial_graph(chosen, placement, ranges)?)
            };
            let mut has_changed = false;
            for (culprit, damage) in find_culprits(&candidates, damage_of)? {
                let size = match culprit {
                    Candidate::Activation(_) => WeightSize::default(),
                    Candidate::Weight(name) => self.weight_size(placement, |other| other == name),
                };
                let is_affordable = damage.flat_channel.is_some() || size.fits_in(budget);
                let finding = describe(culprit, &damage);
                if is_affordable && self.may_change(culprit, placement)? {
                    budget = budget.less(size);
                    has_changed = true;
                    let change = match self.widen(culprit, placement, ranges)? {
                        Some(dtype) => format!("is widened to {dtype}"),
                        None => "stays float".into(),
                    };
                    notices.push(format!(
                        "{finding}, so it {change}; `strict` keeps every type"
                    ));
                } else {
                    kept.insert(culprit);
                    notices.push(format!(
                        "{finding}; it keeps its type, and `layer` or `exclude` would change that"
                    ));
                }
            }
            if !has_changed {
                break;
            }
        }
        Ok(notices)
    }

    /// Returns the node that has this first output.
    fn node(&self, id: &str) -> &'a Node {
        self.float
            .use_def
            .producer(id)
            .expect("a placement names nodes of its graph")
    }

    /// Lists each read of a quantized constant: those of weights, and then those of tables.
    fn weight_reads(&self, placement: &Placement<'a>) -> Result<Vec<WeightRead<'a>>> {
        let mut reads = Vec::new();
        for (&input, &grid) in &placement.weights {
            reads.push(WeightRead {
                input,
                name: &self.node(input.node).inputs[input.index],
                grid,
            });
        }
        for node in &self.float.graph.nodes {
            if node
                .output(0)
                .is_some_and(|id| placement.tables.contains(id))
            {
                let name = &node.inputs[0];
                let grid = placement.table_grid(name, self.float)?;
                reads.push(WeightRead {
                    input: NodeInput::of(node, 0),
                    name,
                    grid,
                });
            }
        }
        Ok(reads)
    }

    /// Lists each quantizer of the placement once.
    fn candidates(&self, placement: &Placement<'a>) -> Result<Vec<Candidate<'a>>> {
        let activations = placement
            .activations
            .keys()
            .map(|name| Candidate::Activation(placement.range_owner(name)));
        let weights = self
            .weight_reads(placement)?
            .into_iter()
            .map(|read| Candidate::Weight(read.name));
        let unique: IndexSet<Candidate> = activations.chain(weights).collect();
        Ok(unique.into_iter().collect())
    }

    /// Whether a culprit may get another type. It may not if the user has asked for its type, or if
    /// it is the model's only quantizer.
    fn may_change(&self, culprit: Candidate<'a>, placement: &Placement<'a>) -> Result<bool> {
        let (Candidate::Activation(name) | Candidate::Weight(name)) = culprit;
        let mut readers = self
            .float
            .use_def
            .readers(name)
            .iter()
            .filter_map(|(node, _)| node.output(0));
        let is_chosen_by_user = readers.any(|id| placement.chosen_by_user.contains(id));
        let is_alone = self.candidates(placement)?.len() == 1;
        Ok(!self.rules.options.strict && !is_chosen_by_user && !is_alone)
    }

    /// Returns the size of the quantized weights whose names `is_counted` accepts.
    fn weight_size(
        &self,
        placement: &Placement<'a>,
        is_counted: impl Fn(&str) -> bool,
    ) -> WeightSize {
        let names = placement
            .weights
            .keys()
            .map(|input| self.node(input.node).inputs[input.index].as_str());
        let names: HashSet<&str> = names.filter(|name| is_counted(name)).collect();
        let elements = names
            .iter()
            .filter_map(|name| self.float.constant(name))
            .map(|weight| weight.len())
            .sum();
        WeightSize {
            tensors: names.len(),
            elements,
        }
    }
}

/// Says what a culprit does to the results.
fn describe(culprit: Candidate, damage: &Damage) -> String {
    let quantizer = match culprit {
        Candidate::Activation(name) => format!("the quantizer of the activation '{name}'"),
        Candidate::Weight(name) => format!("the quantizer of the weight '{name}'"),
    };
    match &damage.flat_channel {
        Some(FlatChannel { result, index }) => {
            format!("{quantizer} makes channel {index} of '{result}' constant")
        }
        None => format!(
            "{quantizer} alone causes an error of {:.0}% of the output's variance, far more than \
             the others",
            100.0 * damage.error
        ),
    }
}
