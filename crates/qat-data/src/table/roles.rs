//! Which of a table's columns hold the labels, the texts and the features.

use std::collections::{HashMap, HashSet, VecDeque};

use anyhow::{Context, Result, bail, ensure};

use super::kinds::{ColumnKind, holds_sentences, is_categorical};
use super::numbers::CellValues;
use super::{LABEL_NAMES, TEXT_NAMES, Table, are_numbers};
use crate::classes::{NameIndex, listed, loose, quoted};
use crate::contents::LabelGuess;
use crate::matching::SAMPLE_WEIGHT;
use crate::preprocessing::Preprocessing;
use crate::request::Request;

/// Columns of these names hold one text of a pair, however short their cells are.
const PAIR_NAMES: [&str; 8] = [
    "question",
    "query",
    "answer",
    "context",
    "passage",
    "premise",
    "hypothesis",
    "text_pair",
];

/// Where a table's labels or targets are.
#[derive(Clone, Debug)]
pub enum Answer {
    /// In these columns, as an option or their name says.
    Named(Vec<usize>),
    /// In this column, unless the model's input needs it as a feature. A guess rests on its values
    /// alone.
    Likely { column: usize, is_guess: bool },
    /// Several columns may hold them. This is the error for a job that needs them.
    Ambiguous(String),
    /// No column seems to hold them. This is the error for a job that needs them.
    Absent(String),
}

impl Answer {
    /// Returns the columns that are taken for the answer, if any are.
    pub fn columns(&self) -> &[usize] {
        match self {
            Self::Named(columns) => columns,
            Self::Likely { column, .. } => std::slice::from_ref(column),
            Self::Ambiguous(_) | Self::Absent(_) => &[],
        }
    }
}

impl Table {
    /// Settles which columns are used, in which order, and which of them hold the answer.
    pub(super) fn assign_roles(
        &mut self,
        reserved: Option<usize>,
        request: &Request,
    ) -> Result<()> {
        let Request { given, options, .. } = request;
        let has_texts = options.tokenizer.is_some();
        let stored = request
            .stored
            .filter(|stored| !stored.has_tokenizer && !has_texts);
        // Without names on both sides, only their places can match columns.
        let stored =
            stored.filter(|stored| !are_numbers(&stored.column_order) && !are_numbers(&self.names));
        // A stored column number would point elsewhere in a table of another order.
        let knows_names = stored.is_some_and(|stored| stored.answer_columns.is_some());
        let find = |given: &[String], completed: &[String]| match given {
            [] if knows_names => Ok(Vec::new()),
            [] => Ok(self.find_all(completed).into_iter().flatten().collect()),
            _ => self
                .find_all(given)
                .into_iter()
                .collect::<Result<Vec<usize>>>(),
        };
        let skipped: HashSet<usize> = find(&given.skip_columns, &options.skip_columns)?
            .into_iter()
            .chain(reserved)
            .collect();
        let labels = find(&given.label_columns, &options.label_columns)?;
        let texts: Vec<usize> = self
            .find_all(&options.text_columns)
            .into_iter()
            .flatten()
            .collect();

        let is_kept =
            |column: &usize| !skipped.contains(column) && !is_unnamed(&self.names[*column]);
        let (weights, used): (Vec<usize>, _) = (0..self.names.len())
            .filter(is_kept)
            .partition(|&column| self.names[column] == SAMPLE_WEIGHT);
        self.weights = weights.first().copied();
        self.used = used;
        match stored {
            Some(stored) => self.match_by_name(stored, labels),
            None if labels.is_empty() => {
                self.answer = self.find_answer(
                    &self.used_where(|column| !texts.contains(&column)),
                    has_texts,
                );
            }
            None => self.answer = Answer::Named(labels),
        }
        if let Answer::Likely {
            column,
            is_guess: true,
        } = self.answer
        {
            let name = quoted(&self.names[column]);
            self.notices.push(format!(
                "any labels are taken from the column {name}; `label_column` names another"
            ));
        }
        Ok(())
    }

    /// Finds each column by its name, or else by its number from 1.
    pub(super) fn find_all(&self, wanted: &[String]) -> Vec<Result<usize>> {
        let index = NameIndex::new(&self.names);
        let find = |name: &String| {
            if let Some(column) = index.get(name) {
                return Ok(column);
            }
            ensure!(
                !self.names.contains(name),
                "several columns are named '{name}'; give the number of one"
            );
            let number = name
                .parse::<usize>()
                .ok()
                .filter(|number| (1..=self.names.len()).contains(number));
            let missing = || {
                format!(
                    "it has no column '{name}'; its columns are {}",
                    listed(&self.names)
                )
            };
            number.map(|number| number - 1).with_context(missing)
        };
        wanted.iter().map(find).collect()
    }

    /// Takes the columns that the model was given before, in their order then. Other columns feed
    /// no input.
    fn match_by_name(&mut self, stored: &Preprocessing, labels: Vec<usize>) {
        // Columns that share a name keep their order among each other.
        let own_names: HashSet<&String> = self.names.iter().collect();
        let is_exact = stored
            .column_order
            .iter()
            .all(|name| own_names.contains(name));
        let key = |name: &str| {
            if is_exact {
                name.to_owned()
            } else {
                loose(name)
            }
        };
        let mut by_name: HashMap<String, VecDeque<usize>> = HashMap::new();
        for &column in &self.used {
            by_name
                .entry(key(&self.names[column]))
                .or_default()
                .push_back(column);
        }
        let old_answers = stored
            .answer_columns
            .as_ref()
            .map_or(&[][..], |columns| &columns.names);
        let mut matched = Vec::new();
        let mut missing = Vec::new();
        for name in &stored.column_order {
            match by_name.get_mut(&key(name)).and_then(VecDeque::pop_front) {
                Some(column) => {
                    // The model keeps its spelling when it is trained further.
                    self.names[column].clone_from(name);
                    matched.push(column);
                }
                None if old_answers.contains(name) => {}
                None => missing.push(name),
            }
        }
        let mut others: Vec<usize> = by_name.into_values().flatten().collect();
        others.sort_unstable();

        let index = NameIndex::new(&self.names);
        let answers: Option<Vec<usize>> = old_answers.iter().map(|name| index.get(name)).collect();
        self.answer = match (&stored.answer_columns, answers.as_deref()) {
            _ if !labels.is_empty() => Answer::Named(labels),
            (None, _) => self.find_answer(&self.used, false),
            (Some(old), Some(&[column])) if old.may_be_features => Answer::Likely {
                column,
                is_guess: false,
            },
            (_, Some(columns @ [_, ..])) => Answer::Named(columns.into()),
            _ => self
                .find_named_answer(&others)
                .unwrap_or_else(|| self.absent_answer()),
        };
        let answer_columns = self.answer.columns();
        let has_strangers = others.iter().any(|column| !answer_columns.contains(column));
        // Where the answer's columns were not stored, those that are missing may have been they.
        if !missing.is_empty() && (stored.answer_columns.is_some() || has_strangers) {
            self.mismatch = Some(format!(
                "the model was given the columns {}, but this table lacks {} and has {}; rename \
                 its columns, or feed them by their order with `no_model_config`",
                listed(&stored.column_order),
                listed(&missing),
                listed(&self.names)
            ));
        }
        matched.extend(
            others
                .iter()
                .filter(|column| answer_columns.contains(column)),
        );
        self.used = matched;
    }

    /// Looks for the answer among these columns by their names.
    fn find_named_answer(&self, candidates: &[usize]) -> Option<Answer> {
        let named = |names: &[&str]| -> Vec<usize> {
            candidates
                .iter()
                .copied()
                .filter(|&column| self.has_name(column, names))
                .collect()
        };
        // `y` may be a coordinate, so it counts only where no other name does.
        let (plain_names, coordinate) = LABEL_NAMES.split_at(LABEL_NAMES.len() - 1);
        match (&named(plain_names)[..], &named(coordinate)[..]) {
            ([], []) => None,
            (&[column], _) => Some(Answer::Named(vec![column])),
            ([], &[column]) => Some(Answer::Likely {
                column,
                is_guess: false,
            }),
            ([], several) | (several, _) => Some(self.ambiguous_answer(several)),
        }
    }

    /// Looks for the answer among these columns by their names, or else by their cells.
    fn find_answer(&self, candidates: &[usize], has_texts: bool) -> Answer {
        if let Some(answer) = self.find_named_answer(candidates) {
            return answer;
        }
        let of_kind = |kind| -> Vec<usize> {
            candidates
                .iter()
                .copied()
                .filter(|&at| self.kinds[at] == kind)
                .collect()
        };
        let mut words = of_kind(ColumnKind::Words);
        let whole = of_kind(ColumnKind::Whole);
        if has_texts {
            let is_text =
                |column| self.has_name(column, &TEXT_NAMES) || self.is_further_text(column);
            words.retain(|&column| {
                self.used.len() > 1 && !is_text(column) && is_categorical(&self.rows, column)
            });
        }
        // Beside texts, words are no likelier to be the labels than numbers are.
        let likeliest = if words.is_empty() || has_texts && !whole.is_empty() {
            whole
        } else {
            words
        };
        match likeliest[..] {
            [] => self.absent_answer(),
            [column] => Answer::Likely {
                column,
                is_guess: true,
            },
            _ => self.ambiguous_answer(&likeliest),
        }
    }

    fn ambiguous_answer(&self, columns: &[usize]) -> Answer {
        Answer::Ambiguous(format!(
            "the labels may be in any of the columns {}; name one with `label_column`, or leave \
             them out with `skip_column`",
            self.names_of(columns)
        ))
    }

    pub(super) fn absent_answer(&self) -> Answer {
        let names = self.names_of(&self.used);
        Answer::Absent(format!(
            "none of the columns {names} is named 'label'; name one with `label_column`"
        ))
    }

    fn has_name(&self, column: usize, names: &[&str]) -> bool {
        names
            .iter()
            .any(|name| self.names[column].eq_ignore_ascii_case(name))
    }

    /// Returns the used columns that hold no answer.
    pub(super) fn beside_answer(&self) -> Vec<usize> {
        let answers: HashSet<&usize> = self.answer.columns().iter().collect();
        self.used_where(|column| !answers.contains(&column))
    }

    /// Describes the answer's column, if it was chosen only for holding whole numbers.
    pub fn label_guess(&self, shifts_features: bool) -> Option<LabelGuess> {
        let Answer::Likely {
            column,
            is_guess: true,
        } = self.answer
        else {
            return None;
        };
        let values = || {
            self.rows
                .iter()
                .filter_map(|row| CellValues::of(&row[column]).any())
        };
        self.classes.is_none().then(|| LabelGuess {
            column: self.names[column].clone(),
            least: values().fold(f64::INFINITY, f64::min),
            greatest: values().fold(f64::NEG_INFINITY, f64::max),
            is_last: self.used.last() == Some(&column),
            shifts_features,
        })
    }

    /// Whether a column may hold a text that the model should read, and no label, tag or id.
    fn is_further_text(&self, column: usize) -> bool {
        let name = self.names[column].to_lowercase();
        let describes_labels = name.starts_with("label") || name.ends_with("tags");
        self.has_name(column, &PAIR_NAMES)
            || !describes_labels && holds_sentences(&self.rows, column)
    }

    /// Returns the column of each sample's text, and that of the second of a pair.
    pub fn text_columns(&self, request: &Request) -> Result<Vec<usize>> {
        let wanted = &request.options.text_columns;
        match self
            .find_all(wanted)
            .into_iter()
            .collect::<Result<Vec<usize>>>()
        {
            // Other data may call its one text otherwise than the stored name does.
            Err(_) if request.given.text_columns.is_empty() && wanted.len() == 1 => {}
            Ok(_) if wanted.is_empty() => {}
            found => return found,
        }
        let mut candidates = self.beside_answer();
        candidates.retain(|&column| {
            self.kinds[column] == ColumnKind::Words || self.has_name(column, &TEXT_NAMES)
        });
        let is_named = |column: &usize| self.has_name(*column, &TEXT_NAMES);
        if candidates.iter().any(is_named) {
            candidates.retain(|column| is_named(column) || self.is_further_text(*column));
        }
        if candidates.len() != 1 {
            bail!(
                "the columns with text are {}; name one with `text_column`, or two for pairs",
                self.names_of(&candidates)
            );
        }
        Ok(candidates)
    }
}

/// Whether a column is the index that pandas writes, also after it has been read and written once
/// more.
fn is_unnamed(name: &str) -> bool {
    name.is_empty()
        || name
            .strip_prefix("Unnamed: ")
            .is_some_and(|number| number.parse::<usize>().is_ok())
}
