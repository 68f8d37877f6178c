//! The part of a chain that a kernel is compiled for, and the code that it becomes.

use cubecl::prelude::*;
use qat_expr::chain::{Chain, Folding, Kind, Store, Term, TermId};

use super::BATCH;
use super::access::{self, Access, Input, Layout};
use super::functions::{self, Value};
use crate::status::raise;

/// Holds no size and no number, so the layers of a model share their kernels.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Program {
    accesses: Vec<Access>,
    terms: Vec<(Term, Kind)>,
    pub writes: Vec<(TermId, Target)>,
    divides_exactly: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    Each,
    Packed,
    Fold(Folding),
}

impl Program {
    pub fn new(chain: &Chain, layouts: &[Layout], divides_exactly: bool) -> Self {
        let target = |store| match store {
            Store::Each => Target::Each,
            Store::Packed => Target::Packed,
            Store::Level | Store::PerRow => unreachable!("a GPU asks for neither"),
            Store::Fold(fold) => Target::Fold(fold.folding),
        };
        Self {
            accesses: layouts.iter().map(|layout| layout.access).collect(),
            terms: chain.terms.clone(),
            writes: chain.writes.iter().map(|write| (write.term, target(write.store))).collect(),
            divides_exactly,
        }
    }

    pub fn is_packed(&self, write: usize) -> bool {
        self.writes[write].1 == Target::Packed
    }

    /// Where [`run`] returns a write's value for one element of the batch.
    pub fn position(&self, turn: usize, write: usize) -> usize {
        self.writes[write].0 * BATCH + turn
    }
}

#[derive(CubeType, CubeLaunch)]
pub struct Tensors {
    inputs: Sequence<Input>,
    /// The low and the high word of each.
    numbers: Sequence<u32>,
    pub outputs: Sequence<Box<[u32]>>,
    status: Box<[Atomic<u32>]>,
    check: u32,
}

/// Computes every term for a batch of elements, and stores the writes that take each element.
#[cube]
pub fn run(
    tensors: &mut Tensors,
    elements: &Sequence<usize>,
    exist: &Sequence<bool>,
    #[comptime] program: Program,
) -> Sequence<Value> {
    let mut values = Sequence::<Value>::new();
    #[unroll]
    for index in 0..comptime!(program.terms.len()) {
        #[unroll]
        for turn in 0..BATCH {
            // Element 0 stands in for one past the end, so that no load waits behind a branch.
            let element = select(exist[turn], elements[turn], 0usize);
            let value = term(tensors, &values, element, turn, index, comptime!(program.clone()));
            values.push(value);
        }
    }
    #[unroll]
    for turn in 0..BATCH {
        if exist[turn] {
            #[unroll]
            for write in 0..comptime!(program.writes.len()) {
                if comptime!(program.writes[write].1 == Target::Each) {
                    let value = values[comptime!(program.position(turn, write))];
                    let kind = comptime!(program.terms[program.writes[write].0].1);
                    access::store(tensors.outputs.index_mut(write), elements[turn], value, kind);
                }
            }
        }
    }
    values
}

#[cube]
fn term(
    tensors: &mut Tensors,
    values: &Sequence<Value>,
    element: usize,
    #[comptime] turn: usize,
    #[comptime] index: usize,
    #[comptime] program: Program,
) -> Value {
    let kind = comptime!(program.terms[index].1);
    let term = comptime!(program.terms[index].0.clone());
    match term {
        Term::Read(read) => access::load(&tensors.inputs[read], element, comptime!(program.accesses[read]), kind),
        Term::Number(number) => functions::from_words(
            tensors.numbers[comptime!(2 * number)],
            tensors.numbers[comptime!(2 * number + 1)],
            kind,
        ),
        Term::Apply(function, arguments) => {
            let mut given = Sequence::<Value>::new();
            #[unroll]
            for argument in 0..comptime!(arguments.len()) {
                given.push(values[comptime!(arguments[argument] * BATCH + turn)]);
            }
            if comptime!(function.may_fail(kind)) {
                let (a, b) = (given[0usize].int, given[1usize].int);
                if functions::is_undefined(a, b, function) {
                    raise(&mut tensors.status, tensors.check, a, b);
                }
            }
            let given_kind = comptime!(program.terms[arguments[arguments.len() - 1]].1);
            functions::apply(&given, function, given_kind, comptime!(program.divides_exactly))
        }
    }
}
