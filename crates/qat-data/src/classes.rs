//! From the names of classes to their numbers.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::Path;

use anyhow::{Result, bail, ensure};
use qat_base::{ErrorKind, WithKind};
use unicode_normalization::UnicodeNormalization;

use crate::encoding::read_text;

/// The names of a model's classes, in the order of its outputs.
#[derive(Clone, Debug)]
pub struct Classes {
    /// The name of each class, from class 0 on.
    pub names: Vec<String>,
    /// Where their order comes from.
    pub source: ClassSource,
    /// Whether no user has ever stated their order, so that the model's answers may still show it
    /// to be wrong.
    pub is_assumed: bool,
}

/// Where the order of the classes comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClassSource {
    /// The user gave it.
    Given,
    /// It was stored when the model was trained or quantized.
    Stored,
    /// It is the `id2label` of a `config.json`.
    Config,
    /// Nothing says it, so the data's names are sorted, as torchvision and scikit-learn do.
    Sorted,
}

impl Classes {
    /// Returns these names as classes in sorted order, as nothing states another.
    pub(crate) fn sorted(names: BTreeSet<&str>) -> Self {
        // macOS writes an accent apart from its letter, and other systems do not.
        let mut spellings = HashSet::new();
        let distinct = names
            .into_iter()
            .filter(|name| spellings.insert(name.nfc().collect::<String>()));
        Self {
            names: distinct.map(str::to_owned).collect(),
            source: ClassSource::Sorted,
            is_assumed: true,
        }
    }

    /// Whether they are the `LABEL_0` and so on that transformers writes for a model without names.
    pub(crate) fn are_placeholders(&self) -> bool {
        self.names
            .iter()
            .enumerate()
            .all(|(at, name)| *name == format!("LABEL_{at}"))
    }

    /// Whether each name is the number of its own class, so that a class that is missing shifts
    /// none.
    pub fn are_own_numbers(&self) -> bool {
        self.names
            .iter()
            .enumerate()
            .all(|(at, name)| name.parse() == Ok(at))
    }

    /// Refuses sorted names that nobody would have sorted so.
    pub(crate) fn check_order(&self) -> Result<()> {
        let numbers: Option<Vec<i64>> = self.names.iter().map(|name| name.parse().ok()).collect();
        ensure!(
            self.source != ClassSource::Sorted || numbers.is_none_or(|numbers| numbers.is_sorted()),
            "its classes are named by numbers, which sort otherwise as text ({}); give the \
             model's order with `classes`",
            listed(&self.names)
        );
        Ok(())
    }

    /// Returns an index from the names to their numbers.
    pub(crate) fn numbering(&self) -> NameIndex<'_> {
        NameIndex::new(&self.names)
    }

    /// Returns the number of a class. `numbering` is that of these classes.
    pub(crate) fn number(&self, numbering: &NameIndex, name: &str) -> Result<i64> {
        if let Some(number) = numbering.get(name) {
            return Ok(number as i64);
        }
        let whose = match self.source {
            ClassSource::Given | ClassSource::Sorted => "",
            ClassSource::Stored => ", which the model was trained with; `classes` gives others",
            ClassSource::Config => {
                ", the id2label of config.json; give the data's names in that order with `classes`"
            }
        };
        bail!(
            "the class {} is not among {}{whose}",
            quoted(name),
            listed(&self.names)
        )
    }
}

/// Finds names in a list: as they are written, or else whatever their letter case and the marks
/// between their words.
pub struct NameIndex<'a> {
    exact: HashMap<&'a str, Option<usize>>,
    /// `None` where several names are spelled alike.
    loose: HashMap<String, Option<usize>>,
}

impl<'a> NameIndex<'a> {
    /// Indexes these names.
    pub fn new(names: &'a [String]) -> Self {
        let mut index = Self {
            exact: HashMap::new(),
            loose: HashMap::new(),
        };
        for (at, name) in names.iter().enumerate() {
            index
                .exact
                .entry(name)
                .and_modify(|place| *place = None)
                .or_insert(Some(at));
            index
                .loose
                .entry(loose(name))
                .and_modify(|place| *place = None)
                .or_insert(Some(at));
        }
        index
    }

    /// Returns the position of the only such name.
    pub fn get(&self, name: &str) -> Option<usize> {
        *self
            .exact
            .get(name)
            .or_else(|| self.loose.get(&loose(name)))?
    }
}

/// Spells a name so that `Golden Retriever` and `golden_retriever` are the same.
pub fn loose(name: &str) -> String {
    name.trim()
        .nfc()
        .collect::<String>()
        .to_lowercase()
        .replace('_', " ")
}

/// Reads a file with the name of one class on each line.
pub fn read_class_names(path: &Path) -> Result<Vec<String>> {
    let text = read_text(path).with_kind(ErrorKind::InvalidData)?;
    let names: Vec<String> = text
        .split(['\r', '\n'])
        .map(str::trim)
        .filter(|name| !name.is_empty())
        .map(str::to_owned)
        .collect();
    ensure!(
        !names.is_empty(),
        ErrorKind::InvalidData.error(format!("{} names no class", path.display()))
    );
    Ok(names)
}

/// Puts a name or a cell in quotes for a message, and cuts off a long one.
pub fn quoted(text: &str) -> String {
    const SHOWN: usize = 80;
    match text.char_indices().nth(SHOWN) {
        Some((end, _)) => format!("'{}...'", &text[..end]),
        None => format!("'{text}'"),
    }
}

/// Lists the first few names for a message.
pub fn listed(names: &[impl AsRef<str>]) -> String {
    const SHOWN: usize = 12;
    let shown: Vec<String> = names
        .iter()
        .take(SHOWN)
        .map(|name| quoted(name.as_ref()))
        .collect();
    match names.len() {
        0 => "none".into(),
        1..=SHOWN => shown.join(", "),
        count => format!("{} and {} more", shown.join(", "), count - SHOWN),
    }
}
