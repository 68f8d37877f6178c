//! Merges chains that follow one another.
//!
//! A chain is open while no other step has read its results. Until then it can move down to a later chain that reads
//! them, and the two become one.

use super::{Fusions, Uses};
use crate::chain::{Chain, Read, Store};
use crate::{Plan, Slot, Step};

/// Longer chains save little more, and take long to compile.
const MOST_TERMS: usize = 64;

pub fn merge(plan: &mut Plan, limits: Fusions) {
    let (uses, steps) = (Uses::of(plan), std::mem::take(&mut plan.steps));
    let mut merger = Merger { plan, limits, makers: uses.makers.clone(), uses, placed: Vec::new() };
    steps.into_iter().for_each(|step| merger.place(step));

    let mut steps: Vec<Step> = merger.placed.into_iter().flatten().map(|placed| placed.step).collect();
    let mut is_read = vec![false; plan.values.len()];
    plan.outputs.iter().for_each(|&slot| is_read[slot] = true);
    for step in steps.iter_mut().rev() {
        if let Some(chain) = step.chain() {
            step.set_chain(chain.keeping(|slot| is_read[slot]));
        }
        step.reads().for_each(|slot| is_read[slot] = true);
    }
    plan.steps = steps;
}

struct Placed {
    step: Step,
    /// The positions of the steps that it holds.
    members: Vec<usize>,
    is_open: bool,
}

struct Merger<'a> {
    plan: &'a Plan,
    limits: Fusions,
    /// Of the steps as they were.
    uses: Uses,
    /// By the position of the original step; `None` where it has moved.
    placed: Vec<Option<Placed>>,
    /// Where each value is made now.
    makers: Vec<Option<usize>>,
}

impl Merger<'_> {
    fn place(&mut self, step: Step) {
        let position = self.placed.len();
        let mut placed = Placed { step, members: vec![position], is_open: true };
        if self.divide_fold(&placed.step).is_some() || self.hoist_fold(&placed).is_some() {
            return self.placed.push(None);
        }
        let sources: Vec<usize> = placed.step.reads().filter_map(|slot| self.makers[slot]).collect();
        for &source in &sources {
            let open = self.placed[source].as_ref().filter(|earlier| earlier.is_open);
            if let Some(chain) = open.and_then(|earlier| self.join(earlier, &placed)) {
                placed.members.extend(self.placed[source].take().into_iter().flat_map(|earlier| earlier.members));
                placed.step.set_chain(chain);
            }
        }
        for source in sources {
            self.placed[source].iter_mut().for_each(|earlier| earlier.is_open = false);
        }
        placed.step.results.iter().for_each(|&slot| self.makers[slot] = Some(position));
        self.placed.push(Some(placed));
    }

    fn join(&self, first: &Placed, second: &Placed) -> Option<Chain> {
        let (mut chain, next) = (first.step.chain()?.clone(), second.step.chain()?);
        let reads_elements = |read: &Read| !first.step.results.contains(&read.slot) || chain.written(read).is_some();
        let rows_agree = chain.row_axes == next.row_axes || chain.row_axes.is_empty() || next.row_axes.is_empty();
        // A failure must name its own node.
        (chain.shape == next.shape
            && next.reads.iter().all(reads_elements)
            && rows_agree
            && !chain.may_fail()
            && !next.may_fail())
        .then_some(())?;
        chain.absorb(next);

        let is_member = |step: &usize| first.members.contains(step) || second.members.contains(step);
        let chain = chain.keeping(|slot| self.uses.is_output[slot] || !self.uses.readers[slot].iter().all(is_member));
        let count = |is: fn(&Store) -> bool| chain.writes.iter().filter(|write| is(&write.store)).count();
        let (folds, packed) = (count(|store| matches!(store, Store::Fold(_))), count(|store| *store == Store::Packed));
        let fits =
            chain.reads.len() + chain.writes.len() <= self.limits.chain_tensors && chain.terms.len() <= MOST_TERMS;
        (fits && (folds == 0 || folds + packed == 1)).then_some(chain)
    }

    /// A fold of a closed chain's result, such as a bias gradient, moves up into that chain.
    fn hoist_fold(&mut self, placed: &Placed) -> Option<()> {
        let chain = placed.step.chain().filter(|chain| chain.fold().is_some() && chain.terms.len() == 1)?;
        let position = self.makers[chain.reads.first()?.slot]?;
        let joined = self.join(self.placed[position].as_ref().filter(|earlier| !earlier.is_open)?, placed)?;
        self.replace(position, joined, placed.step.results[0])?.members.extend(&placed.members);
        Some(())
    }

    /// Dividing a fold's results by a number, as means and the gradients of scales do, needs no step.
    fn divide_fold(&mut self, step: &Step) -> Option<()> {
        let division = step.chain().filter(|_| step.node.is("Div"))?;
        let (dividend, divisor) = division.division_by_number()?;
        self.uses.only_reader(dividend)?;
        let position = self.makers[dividend]?;
        let mut chain = self.placed[position].as_ref()?.step.chain()?.clone();
        let write = chain.writes.iter_mut().find(|write| write.slot == dividend)?;
        let Store::Fold(fold) = &mut write.store else { return None };
        (fold.divisor == 1.0 && self.plan.values[step.results[0]].count() == Some(fold.results())).then_some(())?;
        (fold.divisor, write.slot) = (divisor, step.results[0]);
        self.replace(position, chain, step.results[0]).map(drop)
    }

    fn replace(&mut self, position: usize, chain: Chain, new_result: Slot) -> Option<&mut Placed> {
        self.makers[new_result] = Some(position);
        let placed = self.placed[position].as_mut()?;
        placed.step.set_chain(chain);
        Some(placed)
    }
}
