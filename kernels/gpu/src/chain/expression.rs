//! The terms of a chain, and the code that they become.

use cubecl::prelude::*;
use qat_expr::chain::{Chain, Function, Kind, Term, TermId};

use super::functions::{self, Value, float};
use crate::gpu::{Gpu, buffer};
use crate::instructions::Instructions;
use crate::status::{CheckId, raise};

/// The terms that a kernel is compiled for. They hold no size and no number, so the layers of a model
/// share their kernels.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Expression {
    /// The values to compute, each from earlier ones.
    pub terms: Vec<(Term, Kind)>,
    /// The instructions to compute them with.
    pub instructions: Instructions,
}

impl Expression {
    /// Each term that reduces a row: its function, and its argument.
    pub fn reductions(&self) -> Vec<(Function, TermId)> {
        let reduction = |(term, _): &(Term, Kind)| match term {
            Term::Apply(function @ (Function::RowSum | Function::RowMax), arguments) => {
                Some((*function, arguments[0]))
            }
            _ => None,
        };
        self.terms.iter().filter_map(reduction).collect()
    }

    /// Whether a term is only ever rounded to an integer level.
    fn is_only_rounded(&self, term: TermId) -> bool {
        self.terms.iter().all(|(reader, _)| match reader {
            Term::Apply(Function::Level(None) | Function::Inside(None), _) => true,
            Term::Apply(_, arguments) => !arguments.contains(&term),
            Term::Read(_) | Term::Number(_) => true,
        })
    }

    /// The terms before this one.
    pub fn before(&self, term: TermId) -> Self {
        Self {
            terms: self.terms[..term].to_vec(),
            ..*self
        }
    }
}

/// What an expression needs beside its reads.
#[derive(CubeType, CubeLaunch)]
pub struct Context {
    /// The chain's constants: the low and the high word of each.
    numbers: Sequence<u32>,
    /// The status buffer.
    pub status: Box<[Atomic<u32>]>,
    /// The check that an undefined integer function raises.
    check: u32,
}

impl Gpu {
    /// The context of a chain as a kernel's argument.
    pub(crate) fn context(&self, chain: &Chain, check: CheckId) -> ContextLaunch {
        let words = |&bits: &i64| [bits as u32, (bits >> 32) as u32];
        let numbers = chain.numbers.iter().flat_map(words).collect();
        ContextLaunch::new(numbers, buffer(&self.status), check)
    }
}

/// Computes every term for so many elements. Both `reads` and the result have all values of one
/// before those of the next. `rows` has the result of each reduction of a row.
#[cube]
pub fn evaluate(
    context: &mut Context,
    reads: &Sequence<Value>,
    rows: &Sequence<f32>,
    #[comptime] lanes: usize,
    #[comptime] expression: Expression,
) -> Sequence<Value> {
    let mut values = Sequence::<Value>::new();
    #[unroll]
    for index in 0..comptime!(expression.terms.len()) {
        let kind = comptime!(expression.terms[index].1);
        let reductions = comptime!(expression.before(index).reductions().len());
        #[unroll]
        for lane in 0..lanes {
            let term = comptime!(expression.terms[index].0.clone());
            let value = match term {
                Term::Read(read) => reads[comptime!(read * lanes + lane)],
                Term::Number(number) => functions::from_words(
                    context.numbers[comptime!(2 * number)],
                    context.numbers[comptime!(2 * number + 1)],
                    kind,
                ),
                Term::Apply(function, arguments) => {
                    if comptime!(matches!(function, Function::RowSum | Function::RowMax)) {
                        float(rows[reductions])
                    } else {
                        let mut given = Sequence::<Value>::new();
                        #[unroll]
                        for argument in 0..comptime!(arguments.len()) {
                            given.push(values[comptime!(arguments[argument] * lanes + lane)]);
                        }
                        if comptime!(function.may_fail(kind)) {
                            check_defined(context, &given, function);
                        }
                        functions::apply(
                            &given,
                            function,
                            comptime!(expression.terms[arguments[arguments.len() - 1]].1),
                            comptime!(expression.is_only_rounded(index)),
                            comptime!(expression.instructions),
                        )
                    }
                }
            };
            values.push(value);
        }
    }
    values
}

#[cube]
fn check_defined(context: &mut Context, given: &Sequence<Value>, #[comptime] function: Function) {
    let a = given[0usize].int;
    let b = given[1usize].int;
    if functions::is_undefined(a, b, function) {
        raise(&mut context.status, context.check, a, b);
    }
}
