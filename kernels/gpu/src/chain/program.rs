//! The part of a chain that a kernel is compiled for, and the code that it becomes.

use cubecl::prelude::*;
use qat_expr::chain::{Chain, Folding, Kind, Store, Term, TermId};

use super::PER_THREAD;
use super::access::{self, Access, Input, InputLayout};
use super::functions::{self, Value};
use crate::status::raise;

/// What a chain's kernel is compiled for. It holds no size and no number, so the layers of a model
/// share their kernels.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ChainCode {
    /// How each input is read.
    accesses: Vec<Access>,
    /// The values to compute, each from earlier ones.
    terms: Vec<(Term, Kind)>,
    /// The term that each output takes, and how it is stored.
    pub writes: Vec<(TermId, StoreMode)>,
    divides_exactly: bool,
}

/// How an output is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum StoreMode {
    /// As one value for each element.
    Each,
    /// As one bit for each element.
    Packed,
    /// Reduced over some axes.
    Fold(Folding),
}

impl ChainCode {
    /// The code for a chain whose inputs have these layouts.
    pub fn new(chain: &Chain, layouts: &[InputLayout], divides_exactly: bool) -> Self {
        let target = |store| match store {
            Store::Each => StoreMode::Each,
            Store::Packed => StoreMode::Packed,
            Store::Level | Store::PerRow => unreachable!("a GPU asks for neither"),
            Store::Fold(fold) => StoreMode::Fold(fold.folding),
        };
        Self {
            accesses: layouts.iter().map(|layout| layout.access).collect(),
            terms: chain.terms.clone(),
            writes: chain
                .writes
                .iter()
                .map(|write| (write.term, target(write.store)))
                .collect(),
            divides_exactly,
        }
    }

    /// Whether this output is a packed mask.
    pub fn is_packed(&self, write: usize) -> bool {
        self.writes[write].1 == StoreMode::Packed
    }

    /// Where [`run`] returns a write's value for one of the thread's elements.
    pub fn position(&self, turn: usize, write: usize) -> usize {
        self.writes[write].0 * PER_THREAD + turn
    }
}

/// The arguments of a chain's kernel.
#[derive(CubeType, CubeLaunch)]
pub struct Tensors {
    inputs: Sequence<Input>,
    /// The chain's constants: the low and the high word of each.
    numbers: Sequence<u32>,
    /// The buffer of each write.
    pub outputs: Sequence<Box<[u32]>>,
    status: Box<[Atomic<u32>]>,
    /// The check that an undefined integer function raises.
    check: u32,
}

/// Computes every term for a thread's elements, and stores the writes that take each element.
/// Returns the values of all terms.
#[cube]
pub fn run(
    tensors: &mut Tensors,
    elements: &Sequence<usize>,
    exist: &Sequence<bool>,
    #[comptime] program: ChainCode,
) -> Sequence<Value> {
    let mut values = Sequence::<Value>::new();
    #[unroll]
    for index in 0..comptime!(program.terms.len()) {
        #[unroll]
        for turn in 0..PER_THREAD {
            // Element 0 stands in for one past the end, so that no load waits behind a branch.
            let element = select(exist[turn], elements[turn], 0usize);
            let value = term(
                tensors,
                &values,
                element,
                turn,
                index,
                comptime!(program.clone()),
            );
            values.push(value);
        }
    }
    #[unroll]
    for turn in 0..PER_THREAD {
        if exist[turn] {
            #[unroll]
            for write in 0..comptime!(program.writes.len()) {
                if comptime!(program.writes[write].1 == StoreMode::Each) {
                    let value = values[comptime!(program.position(turn, write))];
                    let kind = comptime!(program.terms[program.writes[write].0].1);
                    access::store(
                        tensors.outputs.index_mut(write),
                        elements[turn],
                        value,
                        kind,
                    );
                }
            }
        }
    }
    values
}

/// Computes the term with this index for one element, from the `values` of earlier terms.
#[cube]
fn term(
    tensors: &mut Tensors,
    values: &Sequence<Value>,
    element: usize,
    #[comptime] turn: usize,
    #[comptime] index: usize,
    #[comptime] program: ChainCode,
) -> Value {
    let kind = comptime!(program.terms[index].1);
    let term = comptime!(program.terms[index].0.clone());
    match term {
        Term::Read(read) => access::load(
            &tensors.inputs[read],
            element,
            comptime!(program.accesses[read]),
            kind,
        ),
        Term::Number(number) => functions::from_words(
            tensors.numbers[comptime!(2 * number)],
            tensors.numbers[comptime!(2 * number + 1)],
            kind,
        ),
        Term::Apply(function, arguments) => {
            let mut given = Sequence::<Value>::new();
            #[unroll]
            for argument in 0..comptime!(arguments.len()) {
                given.push(values[comptime!(arguments[argument] * PER_THREAD + turn)]);
            }
            if comptime!(function.may_fail(kind)) {
                let a = given[0usize].int;
                let b = given[1usize].int;
                if functions::is_undefined(a, b, function) {
                    raise(&mut tensors.status, tensors.check, a, b);
                }
            }
            let given_kind = comptime!(program.terms[arguments[arguments.len() - 1]].1);
            functions::apply(
                &given,
                function,
                given_kind,
                comptime!(program.divides_exactly),
            )
        }
    }
}
