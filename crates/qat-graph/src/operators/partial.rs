//! Follows shapes whose elements are symbolic or partly unknown through the nodes that compute with
//! them.

use anyhow::Result;
use qat_expr::{DType, Term};

use super::Role;
use super::broadcast::stretched;
use super::definition::Evaluate;
use crate::context::InferenceContext;
use crate::fact::{Fact, MAX_UNKNOWN_ELEMENTS};
use crate::tensor::Tensor;

/// The elements of a tensor, as far as anything is known about them.
type Terms = Vec<Option<Term>>;

/// Returns the elements of the node's output, which has this type and shape, if it computes with a
/// partly known shape in a way that can be followed.
pub fn follow(
    ctx: &InferenceContext,
    evaluate: Evaluate,
    dtype: DType,
    shape: &[usize],
) -> Result<Option<Terms>> {
    let is_short = shape.iter().product::<usize>() <= MAX_UNKNOWN_ELEMENTS;
    if !is_short || ctx.present().all(|fact| fact.partial.is_none()) {
        return Ok(None);
    }
    if super::moves_elements(ctx.node) {
        return moved(ctx, evaluate, shape);
    }
    let is_elementwise = super::role(ctx.node) == Role::Elementwise || ctx.node.is("Cast");
    Ok(is_elementwise
        .then(|| computed(ctx, evaluate, dtype, shape))
        .flatten())
}

/// Follows an operator that only moves elements, by running it on their positions.
fn moved(ctx: &InferenceContext, evaluate: Evaluate, shape: &[usize]) -> Result<Option<Terms>> {
    let mut terms = Terms::new();
    let mut inputs = Vec::new();
    for (index, fact) in ctx.inputs.iter().enumerate() {
        inputs.push(match fact {
            Some(fact) if index == 0 || ctx.node.is("Concat") => {
                let (Ok(sizes), Some(own)) = (fact.sizes(), terms_of(fact)) else {
                    return Ok(None);
                };
                let positions = (terms.len()..terms.len() + own.len()).map(|at| at as i64);
                terms.extend(own);
                Some(Fact::constant(Tensor::from_i64(
                    &sizes,
                    positions.collect(),
                )))
            }
            Some(fact) if fact.value.is_none() => return Ok(None),
            _ => fact.cloned(),
        });
    }
    let ctx = InferenceContext {
        node: ctx.node,
        inputs: inputs.iter().map(Option::as_ref).collect(),
    };
    let positions = evaluate(&ctx, DType::Int64, shape)?;
    Ok(Some(picked(&terms, &positions)))
}

/// Follows an elementwise operator. Its own rule gives the results of known elements.
fn computed(
    ctx: &InferenceContext,
    evaluate: Evaluate,
    dtype: DType,
    shape: &[usize],
) -> Option<Terms> {
    let operands: Vec<Terms> = ctx
        .present()
        .map(|fact| broadcast_terms(fact, shape))
        .collect::<Option<_>>()?;
    let inputs: Vec<Option<Fact>> = ctx
        .inputs
        .iter()
        .map(|fact| fact.and_then(with_ones))
        .collect();
    let known = InferenceContext {
        node: ctx.node,
        inputs: inputs.iter().map(Option::as_ref).collect(),
    };
    let results = whole_elements(&evaluate(&known, dtype, shape).ok()?);

    let element = |at: usize| {
        let terms = Vec::from_iter(operands.iter().map(|terms| terms[at]));
        let is_known = |(fact, term): (&Fact, &Option<Term>)| {
            fact.value.is_some() || term.is_some_and(|term| term.known().is_some())
        };
        if ctx.present().zip(&terms).all(is_known) {
            results[at]
        } else {
            symbolic_result(&ctx.node.op_type, dtype, &terms)
        }
    };
    Some((0..results.len()).map(element).collect())
}

/// Returns a short tensor as a constant, with 1 for each element that is no known number.
fn with_ones(fact: &Fact) -> Option<Fact> {
    if fact.value.is_some() {
        return Some(fact.clone());
    }
    let known_or_one = |term: Option<Term>| Some(term.and_then(Term::known).unwrap_or(1).into());
    let terms = terms_of(fact)?.into_iter().map(known_or_one).collect();
    Some(Fact::whole_numbers(fact.dtype, &fact.sizes().ok()?, terms))
}

/// Applies one of the operators that exporters use on sizes to its operands' terms.
fn symbolic_result(operator: &str, dtype: DType, terms: &[Option<Term>]) -> Option<Term> {
    let holds_any_size = matches!(dtype, DType::Int32 | DType::Int64 | DType::Float32);
    match operator {
        "Equal" => are_equal(terms[0]?, terms[1]?).map(|is| i64::from(is).into()),
        _ if !holds_any_size => None,
        "Cast" | "Floor" | "Ceil" => terms[0],
        "Neg" => Some(-terms[0]?),
        "Add" => Some(terms[0]? + terms[1]?),
        "Sub" => Some(terms[0]? - terms[1]?),
        "Mul" => Some(terms[0]? * terms[1]?),
        // Div rounds toward zero, and a term rounds down.
        "Div" if dtype.is_integer() && !terms[0]?.is_negative() => terms[0]?.divided_by(terms[1]?),
        "Where" => terms[if terms[0]?.known()? != 0 { 1 } else { 2 }],
        _ => None,
    }
}

/// Whether two elements of shapes are equal, if that can be told. PyTorch's `expand` compares each
/// size with -1.
fn are_equal(a: Term, b: Term) -> Option<bool> {
    let is_size_and_negative =
        |size: Term, other: Term| !size.is_negative() && other.known() == Some(-1);
    if is_size_and_negative(a, b) || is_size_and_negative(b, a) {
        return Some(false);
    }
    (a - b).known().map(|difference| difference == 0)
}

/// Returns the elements of a short tensor, as far as they are known to be whole numbers.
fn terms_of(fact: &Fact) -> Option<Terms> {
    let count = fact
        .count()
        .filter(|&count| count <= MAX_UNKNOWN_ELEMENTS)?;
    let known = fact.value.as_ref().map(whole_elements);
    Some(
        known
            .or_else(|| fact.partial.clone())
            .unwrap_or_else(|| vec![None; count]),
    )
}

fn whole_elements(tensor: &Tensor) -> Terms {
    if !tensor.dtype().is_float() {
        return Vec::from_iter(tensor.to_i64().iter().map(|&whole| Some(whole.into())));
    }
    let whole = |real: f64| (real as i64 as f64 == real).then(|| (real as i64).into());
    tensor.to_f64().into_iter().map(whole).collect()
}

/// Returns the elements of a short tensor, broadcast to a shape.
fn broadcast_terms(fact: &Fact, shape: &[usize]) -> Option<Terms> {
    let terms = terms_of(fact)?;
    let positions = Tensor::from_i64(&fact.sizes().ok()?, (0..terms.len() as i64).collect());
    Some(picked(&terms, &stretched(&positions, shape)))
}

fn picked(terms: &Terms, positions: &Tensor) -> Terms {
    Vec::from_iter(positions.to_i64().iter().map(|&at| terms[at as usize]))
}
