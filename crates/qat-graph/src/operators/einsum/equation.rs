//! Parsing an Einsum's equation, such as `bij,bjk->bik`.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};

use super::term::{Axis, Label, Term};
use crate::context::InferenceContext;

/// Returns the node's operands with their labels, and the labels of its output.
pub fn parse(ctx: &InferenceContext, equation: &str) -> Result<(Vec<Term>, Vec<Label>)> {
    let (inputs, output) = match equation.split_once("->") {
        Some((inputs, output)) => (inputs, Some(output)),
        None => (equation, None),
    };
    let given = ctx.inputs.len();
    let count = inputs.split(',').count();
    ensure!(given == count, "there are {count} terms for {given} inputs");

    let mut terms = Vec::new();
    let mut max_elided = 0;
    for (index, text) in inputs.split(',').enumerate() {
        let shape = &ctx.input(index).shape;
        let letters = parse_labels(text, 0)?.len();
        let elided = shape.len().saturating_sub(letters);
        let labels = parse_labels(text, elided)?;
        ensure!(
            labels.len() == shape.len(),
            "'{text}' does not fit a tensor of rank {}",
            shape.len()
        );
        let axes = labels
            .into_iter()
            .zip(shape)
            .map(|(label, &size)| Axis { label, size })
            .collect();
        terms.push(Term {
            name: ctx.name(index).into(),
            axes,
        });
        max_elided = max_elided.max(elided);
    }

    let mut counts = BTreeMap::new();
    for label in terms.iter().flat_map(Term::labels) {
        *counts.entry(label).or_insert(0) += 1;
    }
    let Some(output) = output else {
        // An implicit output has the ellipsis, and the letters that appear once.
        counts.retain(|label, count| *count == 1 || matches!(label, Label::Elided(_)));
        return Ok((terms, counts.into_keys().collect()));
    };
    let output = parse_labels(output, max_elided)?;
    for label in &output {
        ensure!(
            counts.remove(label).is_some(),
            "the output repeats a letter, or has one that no input has"
        );
    }
    Ok((terms, output))
}

/// Parses the labels of one term. An ellipsis in `text` stands for `elided` axes.
fn parse_labels(text: &str, elided: usize) -> Result<Vec<Label>> {
    let (before, elided, after) = match text.split_once("...") {
        Some((before, after)) => (before, elided, after),
        None => (text, 0, ""),
    };
    if let Some(other) = before
        .chars()
        .chain(after.chars())
        .find(|letter| !letter.is_ascii_alphabetic())
    {
        bail!("'{text}' has a stray '{other}'");
    }
    let middle = (-(elided as isize)..0).map(Label::Elided);
    Ok(before
        .chars()
        .map(Label::Letter)
        .chain(middle)
        .chain(after.chars().map(Label::Letter))
        .collect())
}
