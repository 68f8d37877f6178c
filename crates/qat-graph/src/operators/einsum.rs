//! Einsum, as a chain of matrix products between pairs of operands.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};

use super::Declared::Text;
use super::broadcast::{broadcast, common_type};
use super::{MANY, Operator};
use crate::operators::layer::{LayerKind, LayerSpec};
use crate::{Builder, Dim, Site};

pub const OPERATORS: &[Operator] = &[Operator::composite("Einsum", 1..=MANY, |site, b| {
    let equation = site.node.text("equation").context("it lacks the attribute 'equation'")?;
    Ok(vec![expand(site, b, equation).with_context(|| format!("in the equation '{equation}'"))?])
})
.attributes(&[Text("equation")])
.layer(LayerSpec::new(LayerKind::Einsum))
.parameters(&[0, 1, 2, 3, 4, 5, 6, 7])];

/// What a size that is not known counts as when the order of the products is chosen.
const TYPICAL_SIZE: usize = 64;

/// Names an axis. Sorted labels are in the order of an implicit output.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    /// One of the axes under an ellipsis, counted from the last, which is -1.
    Elided(isize),
    Letter(char),
}

/// A value, with the label and size of each axis.
#[derive(Clone)]
struct Term {
    name: String,
    axes: Vec<(Label, Dim)>,
}

fn expand(site: &Site, b: &Builder, equation: &str) -> Result<String> {
    let dtype = common_type(site.present())?;
    ensure!(dtype.is_float() || dtype.is_integer(), "it cannot compute with {dtype}");
    let (terms, output) = parse(site, &equation.replace(' ', ""))?;
    let mut terms: Vec<Term> = terms.into_iter().map(|term| term.diagonals(b)).collect::<Result<_>>()?;
    let sizes = common_sizes(&terms)?;

    while let Some((first, second)) = cheapest_pair(&terms, &output, &sizes) {
        let (right, left) = (terms.remove(second), terms.remove(first));
        let is_kept = |label| output.contains(&label) || terms.iter().any(|term| term.has(label));
        let left = left.sum(b, |label| is_kept(label) || right.has(label));
        let right = right.sum(b, |label| is_kept(label) || left.has(label));
        // MatMul is for floats only.
        let product = match dtype.is_float() && !left.labels().all(is_kept) {
            true => matrix_product(b, left, right, is_kept)?,
            false => elementwise_product(b, left, right)?.sum(b, is_kept),
        };
        terms.insert(first, product);
    }
    Ok(terms.remove(0).sum(b, |label| output.contains(&label)).arranged(b, &output).name)
}

/// The operands, and the labels of the output.
fn parse(site: &Site, equation: &str) -> Result<(Vec<Term>, Vec<Label>)> {
    let (inputs, output) = equation.split_once("->").map_or((equation, None), |(left, right)| (left, Some(right)));
    let (given, count) = (site.inputs.len(), inputs.split(',').count());
    ensure!(given == count, "there are {count} terms for {given} inputs");
    let (mut terms, mut most_elided) = (Vec::new(), 0);
    for (index, text) in inputs.split(',').enumerate() {
        let shape = &site.input(index).shape;
        let elided = shape.len().saturating_sub(parse_term(text, 0)?.len());
        let labels = parse_term(text, elided)?;
        ensure!(labels.len() == shape.len(), "'{text}' does not fit a tensor of rank {}", shape.len());
        terms.push(Term { name: site.name(index).into(), axes: labels.into_iter().zip(shape.clone()).collect() });
        most_elided = most_elided.max(elided);
    }

    let mut counts = BTreeMap::new();
    terms.iter().flat_map(Term::labels).for_each(|label| *counts.entry(label).or_insert(0) += 1);
    let Some(output) = output else {
        counts.retain(|label, count| *count == 1 || matches!(label, Label::Elided(_)));
        return Ok((terms, counts.into_keys().collect()));
    };
    let output = parse_term(output, most_elided)?;
    let is_valid = output.iter().all(|label| counts.remove(label).is_some());
    ensure!(is_valid, "the output repeats a letter, or has one that no input has");
    Ok((terms, output))
}

/// An ellipsis in `text` stands for `elided` axes.
fn parse_term(text: &str, elided: usize) -> Result<Vec<Label>> {
    let (before, elided, after) = text.split_once("...").map_or((text, 0, ""), |(left, right)| (left, elided, right));
    if let Some(other) = before.chars().chain(after.chars()).find(|letter| !letter.is_ascii_alphabetic()) {
        bail!("'{text}' has a stray '{other}'");
    }
    let middle = (-(elided as isize)..0).map(Label::Elided);
    Ok(before.chars().map(Label::Letter).chain(middle).chain(after.chars().map(Label::Letter)).collect())
}

/// The size that each label has once the operands are broadcast.
fn common_sizes<'a>(terms: impl IntoIterator<Item = &'a Term>) -> Result<BTreeMap<Label, Dim>> {
    let mut sizes = BTreeMap::new();
    for &(label, size) in terms.into_iter().flat_map(|term| &term.axes) {
        let common = sizes.entry(label).or_insert(size);
        *common = broadcast(&[*common], &[size]).context("axes with one label differ in size")?[0];
    }
    Ok(sizes)
}

/// The two terms with the smallest product, in their order.
fn cheapest_pair(terms: &[Term], output: &[Label], sizes: &BTreeMap<Label, Dim>) -> Option<(usize, usize)> {
    let pairs = (0..terms.len()).flat_map(|second| (0..second).map(move |first| (first, second)));
    pairs.min_by_key(|&(first, second)| {
        let in_others = |label| (0..terms.len()).any(|at| at != first && at != second && terms[at].has(label));
        let remains = |label| {
            (terms[first].has(label) || terms[second].has(label)) && (output.contains(&label) || in_others(label))
        };
        let remaining = sizes.iter().filter(|(label, _)| remains(**label));
        remaining.fold(1usize, |count, (_, size)| count.saturating_mul(size.unwrap_or(TYPICAL_SIZE)))
    })
}

fn elementwise_product(b: &Builder, left: Term, right: Term) -> Result<Term> {
    let sizes = common_sizes([&left, &right])?;
    let labels: Vec<Label> = left.labels().chain(right.labels().filter(|&label| !left.has(label))).collect();
    let aligned = |term: Term| {
        let missing: Vec<i64> = (0..).zip(&labels).filter(|(_, label)| !term.has(**label)).map(|(at, _)| at).collect();
        b.unsqueeze(&term.arranged(b, &labels).name, &missing)
    };
    let name = b.mul(&aligned(left), &aligned(right));
    Ok(Term { name, axes: labels.iter().map(|label| (*label, sizes[label])).collect() })
}

/// `[batch.., rows, depth]` times `[batch.., depth, columns]`. Labels that only one side has must be kept.
fn matrix_product(b: &Builder, left: Term, right: Term, is_kept: impl Fn(Label) -> bool) -> Result<Term> {
    let sizes = common_sizes([&left, &right])?;
    let (shared, rows): (Vec<Label>, Vec<Label>) = left.labels().partition(|&label| right.has(label));
    let (batch, depth): (Vec<Label>, Vec<Label>) = shared.into_iter().partition(|&label| is_kept(label));
    let columns: Vec<Label> = right.labels().filter(|&label| !left.has(label)).collect();
    let left = left.arranged(b, &[&batch[..], &rows, &depth].concat());
    let right = right.arranged(b, &[&batch[..], &depth, &columns].concat());

    let matrices = |term: &Term, other: &Term, first: &[Label], second: &[Label]| {
        let term = term.stretched(b, other, &depth);
        let merged = term.merged(b, &term.name, batch.len() + first.len(), second.len());
        term.merged(b, &merged, batch.len(), first.len())
    };
    let mut name =
        b.op("MatMul", &[&matrices(&left, &right, &rows, &depth), &matrices(&right, &left, &depth, &columns)]);
    if rows.len() != 1 || columns.len() != 1 {
        let dims = |x: &str, start: usize, count: usize| b.dims(x, start as i64, Some((start + count) as i64));
        let row_sizes = dims(&left.name, batch.len(), rows.len());
        let column_sizes = dims(&right.name, batch.len() + depth.len(), columns.len());
        name = b.reshape_to(&name, &[&dims(&name, 0, batch.len()), &row_sizes, &column_sizes]);
    }
    Ok(Term { name, axes: [batch, rows, columns].concat().into_iter().map(|label| (label, sizes[&label])).collect() })
}

impl Term {
    fn labels(&self) -> impl Iterator<Item = Label> + '_ {
        self.axes.iter().map(|axis| axis.0)
    }

    fn position(&self, label: Label) -> Option<usize> {
        self.labels().position(|other| other == label)
    }

    fn has(&self, label: Label) -> bool {
        self.position(label).is_some()
    }

    fn permuted(self, b: &Builder, order: &[usize]) -> Self {
        let name = if order.is_sorted() { self.name } else { b.transpose(&self.name, order) };
        Self { name, axes: order.iter().map(|&axis| self.axes[axis]).collect() }
    }

    /// Puts the axes in the order that they have in `labels`.
    fn arranged(self, b: &Builder, labels: &[Label]) -> Self {
        let order: Vec<usize> = labels.iter().filter_map(|&label| self.position(label)).collect();
        self.permuted(b, &order)
    }

    fn sum(mut self, b: &Builder, is_kept: impl Fn(Label) -> bool) -> Self {
        let summed: Vec<i64> = (0..).zip(self.labels()).filter(|axis| !is_kept(axis.1)).map(|axis| axis.0).collect();
        if !summed.is_empty() {
            self.name = b.reduce("ReduceSum", &self.name, &summed, false);
            self.axes.retain(|axis| is_kept(axis.0));
        }
        self
    }

    /// Leaves one axis for each label. In a flattened square of side n, the diagonal is every (n + 1)th element.
    fn diagonals(mut self, b: &Builder) -> Result<Self> {
        loop {
            let repeat = |(second, label)| self.position(label).filter(|&first| first < second).zip(Some(second));
            let Some((first, second)) = self.labels().enumerate().find_map(repeat) else { return Ok(self) };
            if let (Some(one), Some(other)) = (self.axes[first].1, self.axes[second].1) {
                ensure!(one == other, "a diagonal needs axes of one size, not {one} and {other}");
            }
            let others = (0..self.axes.len()).filter(|&axis| axis != first && axis != second);
            let order: Vec<usize> = others.chain([first, second]).collect();
            self = self.permuted(b, &order);
            self.axes.pop();
            let side = b.dim(&self.name, -2);
            let area = b.mul(&side, &side);
            let flat = b.reshape_to(&self.name, &[&b.dims(&self.name, 0, Some(-2)), &area]);
            let diagonal = b.op("Slice", &[&flat, &b.ints(&[0]), &area, &b.ints(&[-1]), &b.add(&side, &b.int(1))]);
            // The reshape only tells later shape rules which sizes are known.
            self.name = b.reshape(&diagonal, &b.dims(&self.name, 0, Some(-1)));
        }
    }

    /// Broadcasts these labels against `other`, as MatMul does not do for the axis that it sums over.
    fn stretched(&self, b: &Builder, other: &Self, labels: &[Label]) -> Self {
        let (mut stretched, mut wanted, one) = (self.clone(), Vec::new(), b.ints(&[1]));
        for (label, size) in &mut stretched.axes {
            let may_stretch = labels.contains(label) && size.is_none_or(|size| size == 1);
            let source = other.position(*label).filter(|_| may_stretch);
            wanted.push(source.map_or_else(|| one.clone(), |axis| b.dim(&other.name, axis as i64)));
            *size = size.filter(|_| !may_stretch);
        }
        if wanted.iter().any(|size| *size != one) {
            let shape = b.concat(&wanted.iter().map(String::as_str).collect::<Vec<_>>(), 0);
            stretched.name = b.op("Expand", &[&self.name, &shape]);
        }
        stretched
    }

    /// Makes one axis out of `count` axes of `x`, whose shape is this term's as far as those.
    fn merged(&self, b: &Builder, x: &str, start: usize, count: usize) -> String {
        let size = || {
            let known = self.axes[start..start + count].iter().try_fold(1, |n: usize, axis| n.checked_mul(axis.1?));
            b.ints(&[known.map_or(-1, |size| size as i64)])
        };
        match count {
            0 => b.unsqueeze(x, &[start as i64]),
            1 => x.into(),
            _ => {
                b.reshape_to(x, &[&b.dims(x, 0, Some(start as i64)), &size(), &b.dims(x, (start + count) as i64, None)])
            }
        }
    }
}
