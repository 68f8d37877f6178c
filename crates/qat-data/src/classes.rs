//! From the names of classes to their numbers.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result, ensure};
use qat_graph::Tensor;

/// The given order, or else that of the names' bytes, as torchvision and scikit-learn have it.
pub fn in_order<'a>(found: impl Iterator<Item = &'a str>, given: &[String]) -> Result<Vec<String>> {
    if !given.is_empty() {
        ensure!(BTreeSet::from_iter(given).len() == given.len(), "--classes names a class twice");
        return Ok(given.to_vec());
    }
    let names: Vec<String> = found.collect::<BTreeSet<_>>().into_iter().map(str::to_owned).collect();
    let numbers: Option<Vec<u64>> = names.iter().map(|name| name.parse().ok()).collect();
    ensure!(
        numbers.is_none_or(|numbers| numbers.is_sorted()),
        "its classes are named by numbers, which sort otherwise as text ({}); give the model's order with --classes",
        listed(&names)
    );
    Ok(names)
}

pub fn labels<'a>(names: impl Iterator<Item = &'a str>, classes: &[String]) -> Result<Tensor> {
    let numbers: HashMap<&str, i64> = classes.iter().map(String::as_str).zip(0..).collect();
    let number = |name| {
        numbers.get(name).copied().with_context(|| format!("the class '{name}' is not among {}", listed(classes)))
    };
    Ok(Tensor::vector(&names.map(number).collect::<Result<Vec<_>>>()?))
}

/// The first few, in quotes.
pub fn listed(names: &[impl AsRef<str>]) -> String {
    const SHOWN: usize = 12;
    let shown: Vec<String> = names.iter().take(SHOWN).map(|name| format!("'{}'", name.as_ref())).collect();
    match names.len() {
        0 => "none".into(),
        1..=SHOWN => shown.join(", "),
        count => format!("{} and {} more", shown.join(", "), count - SHOWN),
    }
}
