//! Narrows or widens what trains, by name.

use std::collections::HashSet;

use anyhow::{Result, bail};
use globset::{Glob, GlobMatcher};

use super::Usage;

/// The patterns of the options `train` and `freeze`.
pub struct Selection {
    train: Vec<Pattern>,
    freeze: Vec<Pattern>,
}

/// A name or a glob.
pub struct Pattern {
    /// The pattern as the user wrote it.
    pub text: String,
    /// `None` if the text is no valid glob, and can only be a name.
    glob: Option<GlobMatcher>,
}

impl Pattern {
    /// Reads a pattern. Any text is one.
    pub fn new(text: &str) -> Self {
        Self {
            text: text.into(),
            glob: Glob::new(text).ok().map(|glob| glob.compile_matcher()),
        }
    }

    /// Whether the name is the pattern's very text, or matches it as a glob.
    pub fn matches(&self, name: &str) -> bool {
        self.text == name || self.glob.as_ref().is_some_and(|glob| glob.is_match(name))
    }
}

impl Selection {
    /// Reads the patterns of the two options.
    pub fn new(train: &[String], freeze: &[String]) -> Self {
        let parse = |text: &String| Pattern::new(text);
        Self {
            train: train.iter().map(parse).collect(),
            freeze: freeze.iter().map(parse).collect(),
        }
    }

    /// Whether a pattern of `freeze` matches the name.
    pub fn is_frozen(&self, name: &str) -> bool {
        self.freeze.iter().any(|pattern| pattern.matches(name))
    }

    /// Whether a pattern of `train` matches the name.
    pub fn asks_for(&self, name: &str) -> bool {
        self.train.iter().any(|pattern| pattern.matches(name))
    }

    /// Returns the constants that train. `scales` are only there for `freeze` to match.
    ///
    /// A pattern of `train` narrows training to its matches, less what `freeze` matches. If that
    /// would leave none of them, it is an exception to `freeze` instead. A pattern that matches
    /// nothing is an error.
    pub fn apply(&self, constants: &[(String, Usage)], scales: &[&str]) -> Result<Vec<String>> {
        let weights = || {
            constants
                .iter()
                .filter(|(_, usage)| *usage == Usage::Weight)
                .map(|(name, _)| name.as_str())
        };
        let unmatched = |option: &str, pattern: &Pattern| {
            let text = &pattern.text;
            let examples = weights().take(5).collect::<Vec<_>>().join(", ");
            format!("`{option}` '{text}' matches no parameter; the names are like {examples}")
        };
        for pattern in &self.freeze {
            let mut names = constants
                .iter()
                .map(|(name, _)| name.as_str())
                .chain(scales.iter().copied());
            if !names.any(|name| pattern.matches(name)) {
                bail!(unmatched("freeze", pattern));
            }
        }

        let mut narrowed_to: Option<HashSet<&str>> = None;
        let mut exceptions = HashSet::new();
        for pattern in &self.train {
            // A name may hold the characters of a glob.
            let is_name = constants.iter().any(|(name, _)| *name == pattern.text);
            let matches = |name: &&str| *name == pattern.text || !is_name && pattern.matches(name);
            let matched: Vec<&str> = weights().filter(matches).collect();
            if matched.iter().any(|name| !self.is_frozen(name)) {
                narrowed_to.get_or_insert_default().extend(matched);
            } else if !matched.is_empty() {
                exceptions.extend(matched);
            } else if is_name {
                exceptions.insert(&pattern.text);
            } else {
                bail!(unmatched("train", pattern));
            }
        }

        let is_chosen = |name: &str| {
            !self.is_frozen(name) && narrowed_to.as_ref().is_none_or(|only| only.contains(name))
        };
        let trains = |(name, usage): &&(String, Usage)| {
            exceptions.contains(name.as_str()) || (*usage == Usage::Weight && is_chosen(name))
        };
        Ok(constants
            .iter()
            .filter(trains)
            .map(|(name, _)| name.clone())
            .collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_narrow_freeze_and_make_exceptions() {
        let mut constants = ["body/0.w", "body/0.b", "body/1.w", "head.w"]
            .map(|n| (n.to_owned(), Usage::Weight))
            .to_vec();
        constants.push(("body/temperature".into(), Usage::Fixed));
        let owned = |patterns: &[&str]| {
            patterns
                .iter()
                .map(|pattern| pattern.to_string())
                .collect::<Vec<_>>()
        };
        let select =
            |train, freeze| Selection::new(&owned(train), &owned(freeze)).apply(&constants, &[]);
        assert_eq!(select(&[], &["body*"]).unwrap(), ["head.w"]);
        assert_eq!(
            select(&["body*"], &["*.b"]).unwrap(),
            ["body/0.w", "body/1.w"]
        );
        assert_eq!(
            select(&["body/1*"], &["body*"]).unwrap(),
            ["body/1.w", "head.w"]
        );
        assert_eq!(
            select(&["body/temperature"], &["*.?"]).unwrap(),
            ["body/temperature"]
        );
        assert!(
            select(&[], &["tail*"])
                .unwrap_err()
                .to_string()
                .starts_with("`freeze` 'tail*' matches no parameter")
        );
    }
}
