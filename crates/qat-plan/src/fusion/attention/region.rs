//! Finds the steps around a softmax that make, change or use up its scores and their gradients.

use std::collections::{BTreeMap, HashMap};

use qat_expr::chain::{Chain, Folding, Function, Slot, Store, Term};
use qat_graph::operators::reshape;

use super::AttentionLimits;
use crate::plan::Plan;
use crate::step::Step;
use crate::uses::Uses;

/// The most chains that are followed back from a value in search of a GEMM.
const MAX_CHAINS_BETWEEN: usize = 4;

/// What a step does to the scores.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// It is a MatMul that makes them.
    Source,
    /// It is a chain over them.
    Chain,
    /// It swaps their last two axes.
    Transpose,
    /// It is a MatMul that takes them as the operand at this position.
    Sink(usize),
}

/// A value that will not be stored.
#[derive(Clone, Copy)]
pub struct Unstored {
    /// The value of the scores' shape that it is, or whose transpose it is.
    pub origin: Slot,
    /// Whether it is that transpose.
    pub is_transposed: bool,
}

/// Steps that no value of the scores' shape leaves.
pub struct Region {
    /// The shape of the scores.
    pub shape: Vec<usize>,
    /// The role of each step, by its position.
    pub roles: BTreeMap<usize, Role>,
    /// The values that only these steps touch.
    pub unstored: HashMap<Slot, Unstored>,
}

impl Region {
    /// Returns the region of the step at this position, if that holds a softmax and tiles can do all
    /// that is done to its scores.
    pub fn around(plan: &Plan, uses: &Uses, start: usize, limits: AttentionLimits) -> Option<Self> {
        let chain = plan.steps[start].chain()?;
        let is_peak = |(term, _): &(Term, _)| matches!(term, Term::Apply(Function::RowMax, _));
        if chain.shape.len() < 3 || !chain.terms.iter().any(is_peak) {
            return None;
        }
        let mut search = Search {
            plan,
            uses,
            limits,
            region: Self {
                shape: chain.shape.clone(),
                roles: BTreeMap::new(),
                unstored: HashMap::new(),
            },
        };
        search.add_chain(start)?;
        search.pays().then_some(search.region)
    }
}

/// A region that is still growing. The methods that return `None` have found that there is none.
struct Search<'a> {
    plan: &'a Plan,
    uses: &'a Uses,
    limits: AttentionLimits,
    region: Region,
}

impl Search<'_> {
    /// Adds a chain, with all that it leads to.
    fn add_chain(&mut self, position: usize) -> Option<()> {
        if self.region.roles.insert(position, Role::Chain).is_some() {
            return Some(());
        }
        let chain = self.chain_over_scores(position)?;
        for read in &chain.reads {
            if read.shape == chain.shape && self.comes_from_source(read.slot, MAX_CHAINS_BETWEEN) {
                self.add_maker(self.uses.makers[read.slot]?)?;
            }
        }
        for write in &chain.writes {
            let is_possible = match write.store {
                Store::Fold(fold) => fold.folding == Folding::Sum && fold.results() == 1,
                Store::PerRow => chain.arguments_of(write.term, Function::RowSum).is_some(),
                _ => self.add_value(write.slot, write.slot, false).is_some(),
            };
            is_possible.then_some(())?;
        }
        Some(())
    }

    /// Adds a chain or a source, with all that it leads to.
    fn add_maker(&mut self, position: usize) -> Option<()> {
        let step = &self.plan.steps[position];
        if step.chain().is_some() {
            return self.add_chain(position);
        }
        if self.region.roles.insert(position, Role::Source).is_some() {
            return Some(());
        }
        self.add_value(step.results[0], step.results[0], false)
    }

    /// Adds a value that will not be stored, and all its readers.
    fn add_value(&mut self, slot: Slot, origin: Slot, is_transposed: bool) -> Option<()> {
        (!self.uses.is_output[slot]).then_some(())?;
        let value = Unstored {
            origin,
            is_transposed,
        };
        self.region.unstored.insert(slot, value);
        for &position in &self.uses.readers[slot] {
            let step = &self.plan.steps[position];
            if step.chain().is_some() && !is_transposed {
                self.add_chain(position)?;
            } else if self.swaps_last_axes(step) {
                self.region.roles.insert(position, Role::Transpose);
                self.add_value(step.results[0], origin, !is_transposed)?;
            } else {
                let role = Role::Sink(self.sink_operand(step, slot)?);
                // A MatMul of two such values has come here before.
                (self.region.roles.insert(position, role).is_none()).then_some(())?;
            }
        }
        Some(())
    }

    /// Returns the chain at this position, if tiles of the scores can run it.
    fn chain_over_scores<'a>(&self, position: usize) -> Option<&'a Chain>
    where
        Self: 'a,
    {
        let plan: &'a Plan = self.plan;
        let last = self.region.shape.len() - 1;
        plan.steps[position].chain().filter(|chain| {
            chain.shape == self.region.shape
                && chain.row_axes.iter().all(|&axis| axis == last)
                && chain.reads.iter().all(|read| read.block.is_none())
                && !chain.may_fail()
        })
    }

    /// Returns whether a value is a source's result, or follows from one through so many chains.
    fn comes_from_source(&self, slot: Slot, chains: usize) -> bool {
        let Some(maker) = self.uses.makers[slot] else {
            return false;
        };
        let step = &self.plan.steps[maker];
        let Some(chain) = self.chain_over_scores(maker) else {
            return self.is_batched_matmul(step)
                && self.plan.shape(slot) == self.region.shape
                && self.last_size(step.operand(0)) <= self.limits.max_head_size;
        };
        self.region.roles.contains_key(&maker)
            || chains > 0
                && chain.reads.iter().any(|read| {
                    read.shape == chain.shape && self.comes_from_source(read.slot, chains - 1)
                })
    }

    /// Returns which operand of a step is `slot`, if the step is a MatMul that can be a sink.
    fn sink_operand(&self, step: &Step, slot: Slot) -> Option<usize> {
        let index = (0..2).find(|&index| step.operand(index) == Some(slot))?;
        if !self.is_batched_matmul(step) || step.operand(0) == step.operand(1) {
            return None;
        }
        let shape = self.plan.shape(step.results[0]);
        let batch_axes = shape.len() - 2;
        let fits = shape[..batch_axes] == self.region.shape[..batch_axes]
            && shape[shape.len() - 1 - index] <= self.limits.max_head_size;
        fits.then_some(index)
    }

    /// Returns whether a step is a MatMul whose operands both have as many axes as the scores.
    fn is_batched_matmul(&self, step: &Step) -> bool {
        let has_rank = |slot: Slot| self.plan.values[slot].rank() == self.region.shape.len();
        step.node.is("MatMul") && step.layer().is_some() && step.reads().take(2).all(has_rank)
    }

    fn swaps_last_axes(&self, step: &Step) -> bool {
        let rank = self.region.shape.len();
        let swapped: Vec<usize> = (0..rank - 2).chain([rank - 1, rank - 2]).collect();
        step.fused.is_none()
            && step.node.is("Transpose")
            && reshape::permutation(&self.plan.ctx(step)).is_ok_and(|order| order == swapped)
    }

    fn last_size(&self, slot: Option<Slot>) -> usize {
        slot.and_then(|slot| self.plan.shape(slot).pop())
            .unwrap_or(0)
    }

    /// Returns whether the kernel takes the region's sources, and it is worth computing them again in
    /// every pass.
    fn pays(&self) -> bool {
        let roles = self.region.roles.iter();
        let sources: Vec<&Step> = roles
            .filter(|(_, role)| **role == Role::Source)
            .map(|(&position, _)| &self.plan.steps[position])
            .collect();
        let is_cheap = |step: &&Step| {
            let levels = step.layer().map(|layer| layer.levels);
            step.is_backward || matches!(levels, Some([Some(_), Some(_)]))
        };
        let scores: usize = self.region.shape.iter().product();
        (1..=AttentionLimits::MAX_MATMULS).contains(&sources.len())
            && (sources.iter().all(is_cheap) || scores >= self.limits.min_float_scores)
    }
}
