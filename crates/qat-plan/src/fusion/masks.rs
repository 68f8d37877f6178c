//! Has FakeQuant save one bit an element, so that its gradient needs neither its input nor a second
//! division.

use qat_expr::chain::{
    Chain, Function, Kind, Read, Slot, Store, Term, TermId, Write, packed_words,
};
use qat_graph::{DType, Fact};

use crate::plan::Plan;
use crate::uses::Uses;

/// Saves a mask for each FakeQuant that has a gradient. Each step must still be a chain of its own.
pub fn save(plan: &mut Plan) {
    let uses = Uses::of(plan);
    for backward in 0..plan.steps.len() {
        if plan.steps[backward].node.is("qat.FakeQuantGrad") {
            save_mask(plan, &uses, backward);
        }
    }
}

/// Saves the mask for the FakeQuantGrad at position `backward`. Returns `None` and changes nothing
/// if it cannot.
fn save_mask(plan: &mut Plan, uses: &Uses, backward: usize) -> Option<()> {
    let gradient = Gate::of(plan, backward)?;
    let Forward {
        position: forward,
        mut chain,
        mut mask,
    } = find_forward(plan, uses, backward, &gradient)?;

    // The gradient of a Relu or Clip before the quantizer is a second gate, and joins the mask.
    let mut last = backward;
    if let Some((activation, condition)) = next_gate(plan, uses, forward, &gradient) {
        let passes = chain.import(condition, condition.writes[0].term);
        mask = chain.apply(Function::And, &[mask, passes]);
        last = activation;
    }

    let slot = plan.add_value(Fact::fixed(
        DType::Bool,
        &[packed_words(chain.shape.iter().product())],
    ));
    chain.writes.push(Write {
        slot,
        term: mask,
        store: Store::Packed,
    });

    let mut masked = Chain::over(&chain.shape);
    let saved = masked.read(
        Read {
            slot,
            shape: chain.shape.clone(),
            block: None,
            is_packed: true,
        },
        Kind::Bool,
    );
    let arguments = [
        saved,
        masked.import(&gradient.chain, gradient.passed),
        masked.float(0.0),
    ];
    let term = masked.apply(Function::Select, &arguments);
    masked.writes.push(Write {
        slot: plan.steps[last].results[0],
        term,
        store: Store::Each,
    });
    plan.steps[forward].set_chain(chain);
    plan.steps[last].set_chain(masked);
    Some(())
}

/// A step that does nothing but pass a value where a condition holds, and give 0 elsewhere.
struct Gate {
    chain: Chain,
    /// The term that decides.
    condition: TermId,
    /// The term that is passed.
    passed: TermId,
    output: Slot,
}

impl Gate {
    /// Recognizes the step at this position as a gate.
    fn of(plan: &Plan, step: usize) -> Option<Self> {
        let chain = plan.steps[step].chain()?;
        let [
            Write {
                slot,
                term,
                store: Store::Each,
            },
        ] = chain.writes[..]
        else {
            return None;
        };
        let (Term::Apply(Function::Select, arguments), Kind::Float) = &chain.terms[term] else {
            return None;
        };
        let is_zero = matches!(chain.terms[arguments[2]].0, Term::Number(number) if chain.numbers[number] == 0);
        is_zero.then(|| Self {
            chain: chain.clone(),
            condition: arguments[0],
            passed: arguments[1],
            output: slot,
        })
    }

    /// Returns the value that a term reads, if it is a read.
    fn slot_of(&self, term: TermId) -> Option<Slot> {
        match self.chain.terms[term].0 {
            Term::Read(read) => Some(self.chain.reads[read].slot),
            _ => None,
        }
    }
}

/// A FakeQuant step that also computes its gradient's condition.
struct Forward {
    position: usize,
    /// Its chain, with the condition added.
    chain: Chain,
    /// The condition's term.
    mask: TermId,
}

/// Finds the FakeQuant before `backward` that reads all that the gate's condition needs.
fn find_forward(plan: &Plan, uses: &Uses, backward: usize, gate: &Gate) -> Option<Forward> {
    let mut condition = Chain::over(&gate.chain.shape);
    let term = condition.import(&gate.chain, gate.condition);
    for &position in &uses.readers[condition.reads.first()?.slot] {
        if position < backward
            && plan.steps[position].node.is("qat.FakeQuant")
            && let Some(chain) = plan.steps[position].chain()
            && chain.shape == condition.shape
            && condition
                .reads
                .iter()
                .all(|read| chain.reads.contains(read))
        {
            let mut chain = chain.clone();
            let mask = chain.import(&condition, term);
            return Some(Forward {
                position,
                chain,
                mask,
            });
        }
    }
    None
}

/// Returns the position of the gate that alone reads the first one's output, and the chain of its
/// condition, if that can be computed at step `forward`.
fn next_gate<'a>(
    plan: &'a Plan,
    uses: &Uses,
    forward: usize,
    first: &Gate,
) -> Option<(usize, &'a Chain)> {
    let step = uses.only_reader(first.output)?;
    let gate =
        Gate::of(plan, step).filter(|gate| gate.slot_of(gate.passed) == Some(first.output))?;
    // The masks that have been added since `uses` was made lie past its end.
    let maker = uses
        .makers
        .get(gate.slot_of(gate.condition)?)
        .copied()
        .flatten()?;
    let condition = plan.steps[maker].chain()?;
    let is_early = |read: &Read| {
        uses.makers
            .get(read.slot)
            .is_some_and(|maker| maker.is_none_or(|at| at < forward))
    };
    let fits = [&gate.chain, condition]
        .iter()
        .all(|chain| chain.shape == first.chain.shape && chain.writes.len() == 1);
    (fits
        && !condition.may_fail()
        && condition.row_axes.is_empty()
        && condition.reads.iter().all(is_early))
    .then_some((step, condition))
}
