//! Keeps attention's scores out of memory, forward and backward.
//!
//! No operator is matched by its name, so scales, masks, biases and quantizers may stand anywhere
//! between the GEMMs. Every value of the scores' shape becomes a term of one chain. Whatever reduces
//! such a value, as a softmax's maximum or a GEMM does, becomes a [`ScorePass`] that computes the
//! term anew.

mod region;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};

use qat_expr::chain::{
    Chain, Fold, Folding, Function, Kind, Read, Slot, Store, Term, TermId, Write,
};
use qat_graph::{DType, Fact};

use crate::attention::{Factor, ScorePass, ScoreSink, ScoreSource};
use crate::plan::Plan;
use crate::step::{Fused, Step};
use crate::uses::Uses;
use region::{Region, Role};

/// The most features in a head for which one pass has several MatMuls as sinks. The sums of wider ones
/// would not fit into a thread's registers.
const MAX_SHARED_HEAD_SIZE: usize = 64;

/// The attention that a device can compute in tiles.
#[derive(Clone, Copy, Debug)]
pub struct AttentionLimits {
    /// The most features in a head of queries, keys or values.
    pub max_head_size: usize,
    /// The fewest scores for which float queries and keys are multiplied again in every pass. That
    /// is slow without tensor cores, and only saves memory.
    pub min_float_scores: usize,
}

impl AttentionLimits {
    /// The most MatMuls on either side of a pass's chain.
    pub const MAX_MATMULS: usize = 2;
}

/// Replaces the steps around each softmax by passes over its scores, where tiles can do their work.
pub fn fuse(plan: &mut Plan, limits: AttentionLimits) {
    let uses = Uses::of(plan);
    let mut rewriters: Vec<Rewriter> = Vec::new();
    let mut region_of = HashMap::new();
    for position in 0..plan.steps.len() {
        if !region_of.contains_key(&position)
            && let Some(region) = Region::around(plan, &uses, position, limits)
            && !region.roles.keys().any(|own| region_of.contains_key(own))
        {
            region_of.extend(region.roles.keys().map(|&own| (own, rewriters.len())));
            rewriters.push(Rewriter {
                scores: Chain::over(&region.shape),
                sources: Vec::new(),
                region,
            });
        }
    }
    for (position, step) in std::mem::take(&mut plan.steps).into_iter().enumerate() {
        match region_of.get(&position) {
            Some(&region) => rewriters[region].replace(plan, position, &step),
            None => plan.steps.push(step),
        }
    }
    plan.mark_liveness();
}

/// Turns the steps of one region into passes, in their order.
struct Rewriter {
    region: Region,
    /// The work of the region's chains so far. A reduction of rows that a pass has stored is a read
    /// here.
    scores: Chain,
    sources: Vec<ScoreSource>,
}

impl Rewriter {
    /// Appends the passes that take the place of a step.
    fn replace(&mut self, plan: &mut Plan, position: usize, step: &Step) {
        match self.region.roles[&position] {
            Role::Source => self.sources.push(ScoreSource {
                raw: step.results[0],
                factors: [0, 1].map(|index| factor(step, index)),
                is_backward: step.is_backward,
            }),
            Role::Chain => self.replace_chain(plan, step),
            Role::Transpose => {}
            Role::Sink(index) => self.replace_matmul(plan, step, index),
        }
    }

    /// Takes over a chain's terms, and appends a pass for each of its reductions.
    fn replace_chain(&mut self, plan: &mut Plan, step: &Step) {
        let chain = step.chain().expect("its role is that of a chain");
        let known = self.scores.writes.len();
        self.scores.absorb(chain);
        self.scores.row_axes = vec![chain.shape.len() - 1];
        let row_shape = self.scores.row_shape();
        let new_rows = |plan: &mut Plan| plan.add_value(Fact::fixed(DType::Float32, &row_shape));
        for term in 0..self.scores.terms.len() {
            let (folding, argument) = match &self.scores.terms[term].0 {
                Term::Apply(Function::RowSum, arguments) => (Folding::Sum, arguments[0]),
                Term::Apply(Function::RowMax, arguments) => (Folding::Max, arguments[0]),
                _ => continue,
            };
            let slot = new_rows(plan);
            self.append(plan, step, argument, slot, ScoreSink::Fold(folding), false);
            self.scores.terms[term].0 = Term::Read(self.scores.reads.len());
            self.scores.reads.push(Read {
                slot,
                shape: row_shape.clone(),
                block: None,
                is_packed: false,
            });
        }
        for &Write { slot, term, store } in &self.scores.writes[known..] {
            // Both read one number for each row. The copy is dropped unless another step needs it.
            let mut rest = Chain::over(&row_shape);
            let (term, store) = match store {
                Store::PerRow => (rest.import(&self.scores, term), Store::Each),
                Store::Fold(fold) => {
                    let sums = new_rows(plan);
                    self.append(plan, step, term, sums, ScoreSink::Fold(Folding::Sum), false);
                    let total = Fold {
                        divisor: fold.divisor,
                        ..Fold::of_all(Folding::Sum, &row_shape)
                    };
                    let kind = self.scores.kind(term);
                    (
                        rest.read_broadcast(sums, &row_shape, kind),
                        Store::Fold(total),
                    )
                }
                _ => continue,
            };
            rest.writes.push(Write { slot, term, store });
            let mut rest_step = step.clone();
            rest_step.set_chain(rest);
            plan.steps.push(rest_step);
        }
    }

    /// Appends the pass for a MatMul whose operand at `index` is not stored.
    fn replace_matmul(&mut self, plan: &mut Plan, step: &Step, index: usize) {
        let scores = factor(step, index);
        let unstored = self.region.unstored[&scores.slot];
        let mut term = match self
            .scores
            .writes
            .iter()
            .find(|w| w.slot == unstored.origin)
        {
            Some(write) => write.term,
            None => self
                .scores
                .read_broadcast(unstored.origin, &self.region.shape, Kind::Float),
        };
        if scores.levels.is_some() {
            // A byte is a level plus the stored zero point, and the level is what counts here.
            let sum = self.scores.arguments_of(term, Function::Add);
            term = sum.expect("this is how levels become bytes")[0];
        }
        let is_left = index == 1;
        let sink = ScoreSink::MatMul {
            factor: factor(step, 1 - index),
            is_left,
            scale: scores.levels.map(|levels| levels.scale),
            is_backward: step.is_backward,
        };
        let keeps_keys = unstored.is_transposed != is_left;
        self.append(plan, step, term, step.results[0], sink, keeps_keys);
    }

    /// Appends a pass that reduces a term into `result`, or adds that work to an earlier pass.
    fn append(
        &self,
        plan: &mut Plan,
        original: &Step,
        term: TermId,
        result: Slot,
        sink: ScoreSink,
        keeps_keys: bool,
    ) {
        let mut chain = Chain::over(&self.region.shape);
        let term = chain.import(&self.scores, term);
        chain.writes.push(Write {
            slot: result,
            term,
            store: Store::Each,
        });
        let mut pass = ScorePass {
            sources: self.sources_of(&chain),
            chain,
            sinks: vec![sink],
            keeps_keys,
        };
        let mut moved = Vec::new();
        if let Some((earlier, dependents)) = self.take_companion(plan, &mut pass, original) {
            pass.chain.absorb(&earlier.chain);
            pass.sinks.extend(earlier.sinks);
            pass.sources = self.sources_of(&pass.chain);
            moved = dependents;
        }
        let mut step = original.clone();
        step.set_score_pass(pass);
        plan.steps.push(step);
        plan.steps.extend(moved);
    }

    /// Returns the sources whose results a chain reads.
    fn sources_of(&self, chain: &Chain) -> Vec<ScoreSource> {
        let is_read = |source: &&ScoreSource| chain.reads.iter().any(|own| own.slot == source.raw);
        self.sources.iter().filter(is_read).cloned().collect()
    }

    /// Takes out the latest pass over these scores that can run as one with `pass`, and the steps
    /// that must then follow the two.
    fn take_companion(
        &self,
        plan: &mut Plan,
        pass: &mut ScorePass,
        original: &Step,
    ) -> Option<(ScorePass, Vec<Step>)> {
        let is_wide = |source: &ScoreSource| {
            plan.shape(source.factors[0].slot).pop() > Some(MAX_SHARED_HEAD_SIZE)
        };
        let max_matmuls = if self.sources.iter().any(is_wide) {
            1
        } else {
            AttentionLimits::MAX_MATMULS
        };
        let is_alike = |step: &Step| {
            step.score_pass().is_some_and(|own| {
                own.sources
                    .iter()
                    .any(|source| self.sources.contains(source))
                    && own.keeps_keys == pass.keeps_keys
                    && step.is_backward == original.is_backward
                    && own.matmul_sinks() + pass.matmul_sinks() <= max_matmuls
            })
        };
        let position = plan.steps.iter().rposition(is_alike)?;
        let mut late: HashSet<Slot> = plan.steps[position].results.iter().copied().collect();
        for step in &plan.steps[position + 1..] {
            if step.reads().any(|slot| late.contains(&slot)) {
                late.extend(&step.results);
            }
        }
        if pass.reads().iter().any(|slot| late.contains(slot)) {
            return None;
        }
        let is_late = |step: &mut Step| step.results.iter().any(|slot| late.contains(slot));
        let mut taken: Vec<Step> = plan.steps.extract_if(position.., is_late).collect();
        match taken.remove(0).fused {
            Some(Fused::Scores(earlier)) => Some((earlier, taken)),
            _ => unreachable!("it was found as a pass"),
        }
    }
}

/// Returns an operand of a MatMul.
fn factor(step: &Step, index: usize) -> Factor {
    Factor {
        slot: step.operand(index).expect("a MatMul has two operands"),
        levels: step.layer().and_then(|layer| layer.levels[index]),
    }
}
