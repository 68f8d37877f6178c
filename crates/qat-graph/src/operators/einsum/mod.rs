//! Einsum, as a chain of matrix products between pairs of operands.

mod equation;
mod term;

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use qat_expr::Dim;

use self::equation::parse;
use self::term::{Axis, Label, Term};
use super::Declared::Text;
use super::broadcast::{broadcast, common_type};
use super::layer::{LayerKind, LayerSpec};
use super::{MANY, Operator};
use crate::context::InferenceContext;
use crate::graph::Builder;

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[Operator::composite("Einsum", 1..=MANY, |ctx, b| {
    let equation = ctx
        .node
        .text("equation")
        .context("it lacks the attribute 'equation'")?;
    Ok(vec![expand(ctx, b, equation).with_context(|| {
        format!("in the equation '{equation}'")
    })?])
})
.attributes(&[Text("equation")])
.layer(LayerSpec::new(LayerKind::Einsum))
.parameters(&[0, 1, 2, 3, 4, 5, 6, 7])];

/// The size that is assumed for an unknown one when the order of the products is chosen.
const TYPICAL_SIZE: usize = 64;

/// Multiplies the operands pair by pair, and sums over each label as soon as nothing later needs
/// it.
fn expand(ctx: &InferenceContext, b: &Builder, equation: &str) -> Result<String> {
    let dtype = common_type(ctx.present())?;
    ensure!(
        dtype.is_float() || dtype.is_integer(),
        "it cannot compute with {dtype}"
    );
    let (terms, output) = parse(ctx, &equation.replace(' ', ""))?;
    let mut terms: Vec<Term> = terms
        .into_iter()
        .map(|term| term.diagonals(b))
        .collect::<Result<_>>()?;
    let sizes = common_sizes(&terms)?;

    while let Some((first, second)) = cheapest_pair(&terms, &output, &sizes) {
        let right = terms.remove(second);
        let left = terms.remove(first);
        let is_kept = |label| output.contains(&label) || terms.iter().any(|term| term.has(label));
        let left = left.sum(b, |label| is_kept(label) || right.has(label));
        let right = right.sum(b, |label| is_kept(label) || left.has(label));
        // MatMul is for floats only.
        let product = if dtype.is_float() && !left.labels().all(is_kept) {
            matrix_product(b, left, right, is_kept)?
        } else {
            elementwise_product(b, left, right)?.sum(b, is_kept)
        };
        terms.insert(first, product);
    }
    let result = terms.remove(0).sum(b, |label| output.contains(&label));
    Ok(result.arranged(b, &output).name)
}

/// Returns the size that each label has once the operands are broadcast.
fn common_sizes<'a>(terms: impl IntoIterator<Item = &'a Term>) -> Result<BTreeMap<Label, Dim>> {
    let mut sizes = BTreeMap::new();
    for &Axis { label, size } in terms.into_iter().flat_map(|term| &term.axes) {
        let common = sizes.entry(label).or_insert(size);
        *common = broadcast(&[*common], &[size]).context("axes with one label differ in size")?[0];
    }
    Ok(sizes)
}

/// Returns the positions of the two terms whose product has the fewest elements, the lower first.
fn cheapest_pair(
    terms: &[Term],
    output: &[Label],
    sizes: &BTreeMap<Label, Dim>,
) -> Option<(usize, usize)> {
    let pairs = (0..terms.len()).flat_map(|second| (0..second).map(move |first| (first, second)));
    pairs.min_by_key(|&(first, second)| {
        let in_others =
            |label| (0..terms.len()).any(|at| at != first && at != second && terms[at].has(label));
        let remains = |label| {
            (terms[first].has(label) || terms[second].has(label))
                && (output.contains(&label) || in_others(label))
        };
        let remaining = sizes.iter().filter(|(label, _)| remains(**label));
        remaining.fold(1usize, |count, (_, size)| {
            count.saturating_mul(size.known().unwrap_or(TYPICAL_SIZE))
        })
    })
}

/// Multiplies two terms element by element, each broadcast over the labels that it lacks.
fn elementwise_product(b: &Builder, left: Term, right: Term) -> Result<Term> {
    let sizes = common_sizes([&left, &right])?;
    let labels: Vec<Label> = left
        .labels()
        .chain(right.labels().filter(|&label| !left.has(label)))
        .collect();
    let aligned = |term: Term| {
        let missing: Vec<i64> = (0..)
            .zip(&labels)
            .filter(|(_, label)| !term.has(**label))
            .map(|(at, _)| at)
            .collect();
        b.unsqueeze(&term.arranged(b, &labels).name, &missing)
    };
    let name = b.mul(&aligned(left), &aligned(right));
    Ok(Term {
        name,
        axes: labels
            .iter()
            .map(|&label| Axis {
                label,
                size: sizes[&label],
            })
            .collect(),
    })
}

/// Multiplies two terms as `[batch.., rows, depth]` by `[batch.., depth, columns]`, which sums over
/// the shared labels that are not kept. Labels that only one side has must be kept.
fn matrix_product(
    b: &Builder,
    left: Term,
    right: Term,
    is_kept: impl Fn(Label) -> bool,
) -> Result<Term> {
    let sizes = common_sizes([&left, &right])?;
    let (shared, rows): (Vec<Label>, Vec<Label>) =
        left.labels().partition(|&label| right.has(label));
    let (batch, depth): (Vec<Label>, Vec<Label>) =
        shared.into_iter().partition(|&label| is_kept(label));
    let columns: Vec<Label> = right.labels().filter(|&label| !left.has(label)).collect();
    let left = left.arranged(b, &[&batch[..], &rows, &depth].concat());
    let right = right.arranged(b, &[&batch[..], &depth, &columns].concat());

    // Merges the labels `first` into one axis, and `second` into another.
    let matrices = |term: &Term, other: &Term, first: &[Label], second: &[Label]| {
        let term = term.stretched(b, other, &depth);
        let merged = term.merged(b, &term.name, batch.len() + first.len(), second.len());
        term.merged(b, &merged, batch.len(), first.len())
    };
    let left_matrices = matrices(&left, &right, &rows, &depth);
    let right_matrices = matrices(&right, &left, &depth, &columns);
    let mut name = b.op("MatMul", &[&left_matrices, &right_matrices]);
    if rows.len() != 1 || columns.len() != 1 {
        let dims = |x: &str, start: usize, count: usize| {
            b.dims(x, start as i64, Some((start + count) as i64))
        };
        let row_sizes = dims(&left.name, batch.len(), rows.len());
        let column_sizes = dims(&right.name, batch.len() + depth.len(), columns.len());
        name = b.reshape_to(
            &name,
            &[&dims(&name, 0, batch.len()), &row_sizes, &column_sizes],
        );
    }
    let labels = [batch, rows, columns].concat();
    let axes = labels
        .into_iter()
        .map(|label| Axis {
            label,
            size: sizes[&label],
        })
        .collect();
    Ok(Term { name, axes })
}
