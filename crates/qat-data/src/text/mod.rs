//! Texts in a table, which a tokenizer turns into a model's inputs.

mod padding;
mod tags;
mod tokenizer;

use std::io::Read;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, bail, ensure};
use qat_graph::ValueInfo;

use crate::DataOptions;
use crate::array::Named;
use crate::classes::listed;
use crate::contents::{Contents, Found, Reading};
use crate::derived::is_mask;
use crate::matching::{self, LABELS, is_answer};
use crate::samples::Column;
use crate::table::{Table, line_of};
use padding::{Padded, Role};
use tokenizer::{Cutting, Text, Tokenizer, Tokens};

#[derive(Debug)]
struct Corpus {
    table: Table,
    tokenizer: Tokenizer,
    /// That of the text, and that of the second of a pair.
    columns: Vec<usize>,
    /// The column that has a tag for each word.
    tags: Option<usize>,
    encoded: Mutex<Vec<(Cutting, Arc<[Tokens]>)>>,
}

pub fn read(path: &Path, file: impl Read, options: &DataOptions) -> Result<Found> {
    let tokenizer = Tokenizer::open(options.tokenizer.as_deref().context("text needs --tokenizer")?)?;
    let mut table = Table::read(path, file, options)?;
    let columns = table.text_columns(options)?;
    let tags = tags::column(&table, columns[0]);
    match tags {
        Some(_) => table.classes.clone_from(&options.classes),
        None => table.find_classes(options)?,
    }
    let found = table.found(|table| Corpus { table, tokenizer, columns, tags, encoded: Mutex::default() });
    Ok(Found { files: Vec::from_iter(options.tokenizer.clone()), ..found })
}

fn role(input: &ValueInfo) -> Role {
    let name = input.name.to_lowercase();
    match name {
        _ if is_mask(&name) => Role::Mask,
        _ if name.contains("type") || name.contains("segment") => Role::Types,
        _ => Role::Ids,
    }
}

impl Contents for Corpus {
    fn columns(&self, inputs: &[ValueInfo], reading: &Reading) -> Result<Vec<Column>> {
        let own = || inputs.iter().filter(|input| !is_answer(input));
        let names: Vec<&str> =
            own().filter(|input| role(input) == Role::Ids).map(|input| input.name.as_str()).collect();
        ensure!(
            names.len() <= 1,
            "text gives token ids, a mask and token types, but beside the last two the model takes {}; --fix-input settles a switch",
            listed(&names)
        );
        let fixed = own().find_map(|input| input.shape.as_ref()?.get(1)?.size());
        let limit =
            reading.options.max_length.or(fixed).unwrap_or(self.tokenizer.limit()).min(fixed.unwrap_or(usize::MAX));
        let is_language = self.is_language(reading);
        let samples = self.encoded(Cutting { limit, keeps_rest: is_language && self.columns.len() == 1 })?;
        let longest = fixed.unwrap_or_else(|| samples.iter().map(|sample| sample.ids.len()).max().unwrap_or(0)).max(1);
        let has_mask = own().any(|input| role(input) == Role::Mask);
        // Without a mask, padding changes the answer, unless it follows all that a language model looks at.
        let is_trimmed = fixed.is_none() && !reading.pads_alike && (has_mask || is_language);
        let (pad_id, pads_left) = (self.tokenizer.pad_id(), self.tokenizer.pads_left() && !is_language);
        let padded = |role| Padded { samples: samples.clone(), role, longest, is_trimmed, pad_id, pads_left };
        let cut = samples.iter().filter(|sample| sample.is_cut).count();
        let fate = if is_language { "go on in further samples" } else { "are cut" };
        (reading.tell)(format!(
            "the texts in {} become {} samples of at most {longest} tokens{}",
            listed(&self.columns.iter().map(|&column| &self.table.names[column]).collect::<Vec<_>>()),
            samples.len(),
            if cut > 0 {
                format!("; {cut} are longer than {limit} and {fate}, which --max-length changes")
            } else {
                String::new()
            }
        ));
        let column = |input: &ValueInfo| {
            let has_places = input.name == LABELS && input.shape.as_ref().is_none_or(|shape| shape.len() == 2);
            let role = match self.tags {
                _ if !is_answer(input) => role(input),
                _ if has_places && is_language => Role::NextTokens,
                Some(column) if has_places => Role::Tags(tags::numbers(&self.table, self.columns[0], column)?),
                Some(column) => bail!(
                    "the column '{}' has a tag for each word, but the loss needs '{}', of shape {}",
                    self.table.names[column],
                    input.name,
                    input.show_shape()
                ),
                None if has_places && input.shape.is_some() => bail!(
                    "the model needs a label for each token; name a column with a tag for each word with --label-column, \
                     or add --next-token for a language model"
                ),
                None => {
                    let answers = self.table.answers(self.table.answer.clone());
                    return answers.array().and_then(|_| matching::column(&answers, input));
                }
            };
            ensure!(
                input.shape.as_ref().is_none_or(|shape| shape.len() == 2),
                "text gives [samples, tokens], but the input '{}' needs {}",
                input.name,
                input.show_shape()
            );
            Ok(Column::made_by(padded(role), input))
        };
        inputs.iter().map(column).collect()
    }

    fn answers(&self, _: &[ValueInfo], prefix: &str, reading: &Reading) -> Option<&'static str> {
        if self.is_language(reading) || self.tags.is_some() {
            return Some(LABELS);
        }
        vec![self.table.answers(self.table.answer.clone())].answers(&[], prefix, reading)
    }

    fn named(&self, name: &str) -> Option<Named> {
        self.table.named(name)
    }
}

impl Corpus {
    fn is_language(&self, reading: &Reading) -> bool {
        reading.predicts_next_token && (self.tags.is_none() || reading.options.next_token)
    }

    fn encoded(&self, cutting: Cutting) -> Result<Arc<[Tokens]>> {
        let mut encoded = self.encoded.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, samples)) = encoded.iter().find(|(known, _)| *known == cutting) {
            return Ok(samples.clone());
        }
        let text = |row: &csv::StringRecord| {
            let (first, second) = (&row[self.columns[0]], self.columns.get(1).map(|&column| row[column].to_owned()));
            match self.tags.map_or_else(|| tags::list(first), |_| Some(tags::items(first))) {
                Some(words) => Text::of_words(&words, second),
                None => Text { first: first.into(), second, word_ends: Vec::new() },
            }
        };
        let samples: Arc<[Tokens]> = self.tokenizer.encode(self.table.rows.iter().map(text).collect(), cutting)?.into();
        if let Some(empty) = samples.iter().find(|sample| sample.ids.is_empty()) {
            bail!(
                "line {} has no tokens in the column '{}'",
                line_of(&self.table.rows[empty.row]),
                self.table.names[self.columns[0]]
            );
        }
        encoded.push((cutting, samples.clone()));
        Ok(samples)
    }
}
