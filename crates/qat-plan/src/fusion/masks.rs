//! Has FakeQuant save one bit an element, so that its gradient needs neither its input nor a second division.

use qat_graph::{DType, Fact};

use super::Uses;
use crate::chain::{Chain, Function, Kind, Read, Store, Term, TermId, Write, packed_words};
use crate::{Plan, Slot};

/// Each step is still a chain of its own.
pub fn save(plan: &mut Plan) {
    let uses = Uses::of(plan);
    for backward in 0..plan.steps.len() {
        if plan.steps[backward].node.is("qat.FakeQuantGrad") {
            save_mask(plan, &uses, backward);
        }
    }
}

fn save_mask(plan: &mut Plan, uses: &Uses, backward: usize) -> Option<()> {
    let gradient = Gate::of(plan, backward)?;
    let (forward, mut chain, mut mask) = find_forward(plan, uses, backward, &gradient)?;

    // The gradient of a Relu or Clip before the quantizer is a second gate, and joins the mask.
    let mut last = backward;
    if let Some((activation, condition)) = next_gate(plan, uses, forward, &gradient) {
        let passes = chain.import(condition, condition.writes[0].term);
        (mask, last) = (chain.apply(Function::And, &[mask, passes]), activation);
    }

    let slot = plan.add_value(Fact::fixed(DType::Bool, &[packed_words(chain.shape.iter().product())]));
    chain.writes.push(Write { slot, term: mask, store: Store::Packed });

    let mut masked = Chain::over(&chain.shape);
    let saved = masked.read(Read { slot, shape: chain.shape.clone(), block: None, is_packed: true }, Kind::Bool);
    let arguments = [saved, masked.import(&gradient.chain, gradient.passed), masked.float(0.0)];
    let term = masked.apply(Function::Select, &arguments);
    masked.writes.push(Write { slot: plan.steps[last].results[0], term, store: Store::Each });
    plan.steps[forward].set_chain(chain);
    plan.steps[last].set_chain(masked);
    Some(())
}

/// A step that does nothing but pass a value where a condition holds, and give 0 elsewhere.
struct Gate {
    chain: Chain,
    condition: TermId,
    passed: TermId,
    output: Slot,
}

impl Gate {
    fn of(plan: &Plan, step: usize) -> Option<Self> {
        let chain = plan.steps[step].chain()?;
        let [Write { slot, term, store: Store::Each }] = chain.writes[..] else { return None };
        let (Term::Apply(Function::Select, arguments), Kind::Float) = &chain.terms[term] else { return None };
        let is_zero = matches!(chain.terms[arguments[2]].0, Term::Number(number) if chain.numbers[number] == 0);
        is_zero.then(|| Self { chain: chain.clone(), condition: arguments[0], passed: arguments[1], output: slot })
    }

    fn slot_of(&self, term: TermId) -> Option<Slot> {
        if let Term::Read(read) = self.chain.terms[term].0 { Some(self.chain.reads[read].slot) } else { None }
    }
}

/// The FakeQuant that reads all that the gate's condition needs, its chain with that condition added, and its term.
fn find_forward(plan: &Plan, uses: &Uses, backward: usize, gate: &Gate) -> Option<(usize, Chain, TermId)> {
    let mut condition = Chain::over(&gate.chain.shape);
    let term = condition.import(&gate.chain, gate.condition);
    let readers = &uses.readers[condition.reads.first()?.slot];
    readers.iter().filter(|&&step| step < backward && plan.steps[step].node.is("qat.FakeQuant")).find_map(|&step| {
        let mut chain = plan.steps[step].chain()?.clone();
        let fits = chain.shape == condition.shape && condition.reads.iter().all(|read| chain.reads.contains(read));
        let mask = fits.then(|| chain.import(&condition, term))?;
        Some((step, chain, mask))
    })
}

/// The gate that alone reads this one's output, and the chain of its condition, if that is known before `forward`.
fn next_gate<'a>(plan: &'a Plan, uses: &Uses, forward: usize, first: &Gate) -> Option<(usize, &'a Chain)> {
    let step = uses.only_reader(first.output)?;
    let gate = Gate::of(plan, step).filter(|gate| gate.slot_of(gate.passed) == Some(first.output))?;
    let condition = plan.steps[(*uses.makers.get(gate.slot_of(gate.condition)?)?)?].chain()?;
    let is_early = |read: &Read| uses.makers.get(read.slot).is_some_and(|maker| maker.is_none_or(|at| at < forward));
    let fits = [&gate.chain, condition].iter().all(|chain| chain.shape == first.chain.shape && chain.writes.len() == 1);
    (fits && !condition.may_fail() && condition.row_axes.is_empty() && condition.reads.iter().all(is_early))
        .then_some((step, condition))
}
