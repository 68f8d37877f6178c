//! What is known about data before it is read: from the user, and from the model.

use std::collections::BTreeSet;

use crate::classes::{ClassSource, Classes};
use crate::model_config::ModelConfig;
use crate::options::DataOptions;
use crate::preprocessing::Preprocessing;

/// All that a reader knows before it opens the data.
pub struct Request<'a> {
    /// The options as the user gave them.
    pub given: &'a DataOptions,
    /// The given options, completed by the stored ones.
    pub options: &'a DataOptions,
    /// What the model says about its data.
    pub config: &'a ModelConfig,
    /// How the model's earlier data was read, if it was of the same kind.
    pub stored: Option<&'a Preprocessing>,
}

impl Request<'_> {
    /// Returns the classes that the user or the model names, if either does.
    pub fn known_classes(&self) -> Option<Classes> {
        if !self.options.classes.is_empty() {
            let names = self.options.classes.clone();
            return Some(Classes {
                names,
                source: ClassSource::Given,
                is_assumed: false,
            });
        }
        if let Some(stored) = self.config.stored_classes() {
            return Some(stored);
        }
        let names = self.config.labels();
        (!names.is_empty()).then_some(Classes {
            names,
            source: ClassSource::Config,
            is_assumed: true,
        })
    }

    /// Returns the classes for data with these names: the known ones, or else the names, sorted.
    pub fn classes_for<'a>(&self, found: impl Iterator<Item = &'a str>) -> Classes {
        let found: BTreeSet<&str> = found.collect();
        match self.known_classes() {
            Some(known) if !is_uninformative(&known, &found) => known,
            _ => Classes::sorted(found),
        }
    }
}

/// Whether a configuration's classes say nothing about the names in the data: they share none, and
/// either the data has codes for its classes or the configuration has placeholders.
fn is_uninformative(known: &Classes, found: &BTreeSet<&str>) -> bool {
    let numbering = known.numbering();
    known.source == ClassSource::Config
        && found.iter().all(|name| numbering.get(name).is_none())
        && (found.iter().all(|name| is_code(name)) || known.are_placeholders())
}

/// Whether a name is a number, or a WordNet id such as ImageNet's folders have.
fn is_code(name: &str) -> bool {
    name.strip_prefix('n')
        .filter(|digits| digits.len() == 8)
        .unwrap_or(name)
        .parse::<u64>()
        .is_ok()
}
