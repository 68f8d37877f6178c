//! Merges chains that follow one another.
//!
//! A chain is open while no other step has read its results. Until then it can move down to a later
//! chain that reads them, and the two become one.

use qat_expr::chain::{Chain, Read, Slot, Store};

use super::Fusions;
use crate::plan::Plan;
use crate::step::Step;
use crate::uses::Uses;

/// The most terms in a merged chain. Longer chains save little more, and take long to compile.
const MAX_TERMS: usize = 64;

/// Merges the plan's chains within the device's limits.
pub fn merge(plan: &mut Plan, limits: Fusions) {
    let uses = Uses::of(plan);
    let steps = std::mem::take(&mut plan.steps);
    let mut merger = Merger {
        plan,
        limits,
        makers: uses.makers.clone(),
        uses,
        placed: Vec::new(),
    };
    for step in steps {
        merger.place(step);
    }

    let placed = merger.placed.into_iter().flatten();
    plan.steps = placed.map(|placed| placed.step).collect();
    plan.drop_unread_writes();
}

/// A step of the new plan.
struct Placed {
    step: Step,
    /// The positions of the original steps that it holds.
    members: Vec<usize>,
    /// Whether it may still move down, because no other step has read its results.
    is_open: bool,
}

/// The state of merging one plan's chains.
struct Merger<'a> {
    plan: &'a Plan,
    limits: Fusions,
    /// The uses in the original plan.
    uses: Uses,
    /// The steps so far, by their original position, with `None` where one has joined another.
    placed: Vec<Option<Placed>>,
    /// Where each value is made now.
    makers: Vec<Option<usize>>,
}

impl Merger<'_> {
    /// Adds the next step, and moves the open chains that it reads into it where they fit.
    fn place(&mut self, step: Step) {
        let position = self.placed.len();
        let mut placed = Placed {
            step,
            members: vec![position],
            is_open: true,
        };
        if self.divide_fold(&placed.step).is_some() || self.hoist_fold(&placed).is_some() {
            return self.placed.push(None);
        }
        let sources: Vec<usize> = placed
            .step
            .reads()
            .filter_map(|slot| self.makers[slot])
            .collect();
        for &source in &sources {
            if let Some(earlier) = &self.placed[source]
                && earlier.is_open
                && let Some(chain) = self.join(earlier, &placed)
            {
                placed.members.extend(&earlier.members);
                placed.step.set_chain(chain);
                self.placed[source] = None;
            }
        }
        for source in sources {
            if let Some(earlier) = &mut self.placed[source] {
                earlier.is_open = false;
            }
        }
        for &slot in &placed.step.results {
            self.makers[slot] = Some(position);
        }
        self.placed.push(Some(placed));
    }

    /// Returns one chain that does the work of two steps, if both are chains and it fits the
    /// device.
    fn join(&self, first: &Placed, second: &Placed) -> Option<Chain> {
        let mut chain = first.step.chain()?.clone();
        let next = second.step.chain()?;
        let reads_elements =
            |read: &Read| !first.step.results.contains(&read.slot) || chain.written(read).is_some();
        let rows_agree = chain.row_axes == next.row_axes
            || chain.row_axes.is_empty()
            || next.row_axes.is_empty();
        if chain.shape != next.shape || !next.reads.iter().all(reads_elements) || !rows_agree {
            return None;
        }
        // A failure must name its own node.
        if chain.may_fail() || next.may_fail() {
            return None;
        }
        chain.absorb(next);

        let is_member =
            |step: &usize| first.members.contains(step) || second.members.contains(step);
        let chain = chain.keeping(|slot| {
            self.uses.is_output[slot] || !self.uses.readers[slot].iter().all(is_member)
        });
        let count =
            |is: fn(&Store) -> bool| chain.writes.iter().filter(|write| is(&write.store)).count();
        let folds = count(|store| matches!(store, Store::Fold(_)));
        let packed = count(|store| *store == Store::Packed);
        let fits = chain.reads.len() + chain.writes.len() <= self.limits.chain_tensors
            && chain.terms.len() <= MAX_TERMS;
        let may_fold = self.limits.rows_anywhere || chain.row_axes.is_empty();
        (fits && (folds == 0 || may_fold && folds + packed == 1)).then_some(chain)
    }

    /// Moves a fold of a closed chain's result, such as a bias gradient, up into that chain.
    /// Returns `None` and changes nothing if it cannot.
    fn hoist_fold(&mut self, placed: &Placed) -> Option<()> {
        let chain = placed
            .step
            .chain()
            .filter(|chain| chain.fold().is_some() && chain.terms.len() == 1)?;
        let position = self.makers[chain.reads.first()?.slot]?;
        let closed = self.placed[position]
            .as_ref()
            .filter(|earlier| !earlier.is_open)?;
        let joined = self.join(closed, placed)?;
        let host = self.replace(position, joined, placed.step.results[0])?;
        host.members.extend(&placed.members);
        Some(())
    }

    /// Makes a division of a fold's results by a number, as in means and the gradients of scales,
    /// part of that fold. Returns `None` and changes nothing if it cannot.
    fn divide_fold(&mut self, step: &Step) -> Option<()> {
        if !step.node.is("Div") {
            return None;
        }
        let (dividend, divisor) = step.chain()?.division_by_number()?;
        self.uses.only_reader(dividend)?;
        let position = self.makers[dividend]?;
        let mut chain = self.placed[position].as_ref()?.step.chain()?.clone();
        let write = chain
            .writes
            .iter_mut()
            .find(|write| write.slot == dividend)?;
        let Store::Fold(fold) = &mut write.store else {
            return None;
        };
        if fold.divisor != 1.0 || self.plan.values[step.results[0]].count() != Some(fold.results())
        {
            return None;
        }
        fold.divisor = divisor;
        write.slot = step.results[0];
        self.replace(position, chain, step.results[0])?;
        Some(())
    }

    /// Gives the step at `position` a chain that also computes `new_result`, and returns that step.
    fn replace(&mut self, position: usize, chain: Chain, new_result: Slot) -> Option<&mut Placed> {
        self.makers[new_result] = Some(position);
        let placed = self.placed[position].as_mut()?;
        placed.step.set_chain(chain);
        Some(placed)
    }
}
