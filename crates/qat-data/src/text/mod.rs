//! Texts in a table, which a tokenizer turns into a model's inputs.

mod padding;
mod pieces;
mod settings;
mod tags;
mod template;
mod tokenizer;
mod vocabulary;

use std::io::Read;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, bail, ensure};
use qat_graph::ValueInfo;
use rayon::prelude::*;

use crate::array::NamedArray;
use crate::classes::{listed, quoted};
use crate::column::Column;
use crate::contents::{Contents, Found, LabelGuess, Reading};
use crate::derived::is_mask;
use crate::matching::{self, LABELS, answer_kind, is_answer};
use crate::request::Request;
use crate::table::{Answer, Table, line_of};
use padding::{Padded, TokenRole};
use tokenizer::{Text, Tokenizer, Tokens, Truncation};

const TEXTS_AT_ONCE: usize = 4096;

/// The contents of a table of texts.
#[derive(Debug)]
struct Corpus {
    table: Table,
    tokenizer: Tokenizer,
    /// The column of the text, and that of the second of a pair.
    columns: Vec<usize>,
    /// The column that has a tag for each word.
    tags: Option<usize>,
    /// The samples for each truncation that was asked for so far.
    encoded: Mutex<Vec<(Truncation, Arc<[Tokens]>)>>,
}

/// Reads a table of texts, and its tokenizer.
pub fn read(path: &Path, file: impl Read, request: &Request) -> Result<Found> {
    let tokenizer_path = request
        .options
        .tokenizer
        .as_deref()
        .context("text needs `tokenizer`")?;
    let tokenizer = Tokenizer::open(tokenizer_path, request)?;
    let tokenizer_settings = Some(tokenizer.settings.clone());
    let mut table = Table::read(path, file, request)?;
    let columns = table.text_columns(request)?;
    let tags = tags::column(&table, columns[0]);
    match tags {
        Some(_) => table.classes = request.known_classes(),
        None => table.find_classes(request),
    }
    let found = table.found(|table| Corpus {
        table,
        tokenizer,
        columns,
        tags,
        encoded: Mutex::default(),
    });
    Ok(Found {
        files: vec![tokenizer_path.to_owned()],
        tokenizer_settings,
        ..found
    })
}

/// Tells what an input takes, by its name.
fn role(input: &ValueInfo) -> TokenRole {
    let name = input.name.to_lowercase();
    if is_mask(&name) {
        TokenRole::Mask
    } else if name.contains("type") || name.contains("segment") {
        TokenRole::Types
    } else {
        TokenRole::Ids
    }
}

impl Contents for Corpus {
    fn columns(&self, inputs: &[ValueInfo], reading: &Reading) -> Result<Vec<Column>> {
        let own = || inputs.iter().filter(|input| !is_answer(input));
        let names: Vec<&str> = own()
            .filter(|input| role(input) == TokenRole::Ids)
            .map(|input| input.name.as_str())
            .collect();
        ensure!(
            names.len() <= 1,
            "text gives token ids, a mask and token types, but beside the last two the model \
             takes {}; `fix_input` settles a switch",
            listed(&names)
        );
        let fixed = own().find_map(|input| input.shape.as_ref()?.get(1)?.size());
        let is_language = self.is_language(reading);
        let keeps_rest = is_language && self.columns.len() == 1;
        let wanted = reading
            .options
            .max_length
            .or(fixed)
            .unwrap_or(self.tokenizer.limit(keeps_rest));
        let limit = wanted.min(fixed.unwrap_or(usize::MAX));
        let samples = self.encoded(Truncation { limit, keeps_rest })?;
        let longest = fixed
            .unwrap_or_else(|| {
                samples
                    .iter()
                    .map(|sample| sample.ids.len())
                    .max()
                    .unwrap_or(0)
            })
            .max(1);
        let has_mask = own().any(|input| role(input) == TokenRole::Mask);
        // Without a mask, padding changes the answer, unless it follows all that a language model
        // looks at.
        let is_trimmed = fixed.is_none() && !reading.pads_alike && (has_mask || is_language);
        let pads_left = self.tokenizer.settings.pads_left && !is_language;
        let is_hidden = has_mask || reading.is_causal && !pads_left;
        let pad_id =
            self.pad_id(!is_hidden && samples.iter().any(|sample| sample.ids.len() < longest))?;
        let ids = Padded {
            samples: samples.clone(),
            role: TokenRole::Ids,
            longest,
            is_trimmed,
            pad_id,
            pads_left,
        };
        (reading.tell)(self.notice(&ids, limit, reading));
        let places = self.table.places(samples.iter().map(|sample| sample.row));
        inputs
            .iter()
            .map(|input| {
                Ok(self
                    .column(input, &ids, reading)?
                    .with_places(Some(places.clone())))
            })
            .collect()
    }

    fn answers(&self, _: &[ValueInfo], _: &str, reading: &Reading) -> Option<&'static str> {
        match self.table.answer {
            _ if self.is_language(reading) || self.tags.is_some() => Some(LABELS),
            Answer::Absent(_) => None,
            _ => Some(answer_kind(&self.table.answers())),
        }
    }

    fn label_guess(&self, _: &[ValueInfo], reading: &Reading) -> Option<LabelGuess> {
        if self.is_language(reading) || self.tags.is_some() {
            return None;
        }
        self.table.label_guess(false)
    }

    fn named(&self, name: &str) -> Option<NamedArray> {
        self.table.named(name)
    }
}

impl Corpus {
    /// Returns the column for one input. Those with a value for each token are padded as `ids` is.
    fn column(&self, input: &ValueInfo, ids: &Padded, reading: &Reading) -> Result<Column> {
        let is_language = self.is_language(reading);
        let has_places =
            input.name == LABELS && input.shape.as_ref().is_none_or(|shape| shape.len() == 2);
        let role = match self.tags {
            _ if !is_answer(input) => role(input),
            _ if has_places && is_language => TokenRole::NextTokens,
            Some(column) if has_places => {
                TokenRole::Tags(tags::numbers(&self.table, self.columns[0], column)?)
            }
            Some(column) => bail!(
                "the column '{}' has a tag for each word, but the loss needs '{}', of shape {}",
                self.table.names[column],
                input.name,
                input.show_shape()
            ),
            None if has_places && input.shape.is_some() => bail!(
                "the model needs a label for each token; name a column with a tag for each word \
                 with `label_column`, or add `next_token` for a language model"
            ),
            None => {
                let answers = self.table.answers();
                answers.array()?;
                self.table.check_labels(input)?;
                return matching::column(&answers, input);
            }
        };
        ensure!(
            input.shape.as_ref().is_none_or(|shape| shape.len() == 2),
            "text gives [samples, tokens], but the input '{}' needs {}",
            input.name,
            input.show_shape()
        );
        Ok(Column::made_by(
            Padded {
                role,
                ..ids.clone()
            },
            input,
        ))
    }

    /// Tells how the texts have become samples of at most `limit` tokens.
    fn notice(&self, ids: &Padded, limit: usize, reading: &Reading) -> String {
        let names: Vec<&String> = self
            .columns
            .iter()
            .map(|&column| &self.table.names[column])
            .collect();
        let mut notice = format!(
            "the texts in {} become {} samples of at most {} tokens",
            listed(&names),
            ids.samples.len(),
            ids.longest
        );
        let cut = ids.samples.iter().filter(|sample| sample.is_cut).count();
        if cut > 0 {
            let fate = if self.is_language(reading) {
                "go on in further samples"
            } else {
                "are cut"
            };
            notice +=
                &format!("; {cut} are longer than {limit} and {fate}, which `max_length` changes");
        }
        notice
    }

    /// Whether the texts are their own labels, as for a language model.
    fn is_language(&self, reading: &Reading) -> bool {
        reading.predicts_next_token && (self.tags.is_none() || reading.options.next_token)
    }

    /// Returns the id that fills up short texts. Where the model sees it, it must not be that of an
    /// arbitrary word.
    fn pad_id(&self, is_seen: bool) -> Result<u32> {
        match (self.tokenizer.settings.pad_id, self.tokenizer.first_word()) {
            (None, Some(word)) if is_seen => bail!(
                "the model has no mask, so it would read the padding as the token {}; the \
                 tokenizer names no pad token, so give it with `pad_token`, or put its \
                 tokenizer_config.json beside it",
                quoted(&word)
            ),
            (pad_id, _) => Ok(pad_id.unwrap_or(0)),
        }
    }

    /// Returns the tokens of all samples, and tokenizes the texts if this truncation is new.
    fn encoded(&self, truncation: Truncation) -> Result<Arc<[Tokens]>> {
        let mut encoded = self.encoded.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, samples)) = encoded.iter().find(|(known, _)| *known == truncation) {
            return Ok(samples.clone());
        }
        let encoder = self.tokenizer.encoder(truncation, self.columns.len() > 1)?;
        let encode = |(number, row): (usize, &csv::StringRecord)| {
            let first = &row[self.columns[0]];
            let second = self.columns.get(1).map(|&column| &row[column]);
            let words = if self.tags.is_some() {
                Some(tags::items(first))
            } else {
                tags::list(first)
            };
            let text = match words {
                Some(words) => Text::Words(words),
                None => Text::Plain(first),
            };
            encoder
                .encode(number, &text, second)
                .with_context(|| format!("cannot tokenize line {}", line_of(row)))
        };
        let mut samples = Vec::new();
        for (chunk, rows) in self.table.rows.chunks(TEXTS_AT_ONCE).enumerate() {
            let numbered = rows
                .par_iter()
                .enumerate()
                .map(|(at, row)| (chunk * TEXTS_AT_ONCE + at, row));
            for encoded in numbered.map(encode).collect::<Vec<_>>() {
                samples.extend(encoded?);
            }
        }
        let samples: Arc<[Tokens]> = samples.into();
        if let Some(empty) = samples.iter().find(|sample| sample.ids.is_empty()) {
            bail!(
                "line {} has no tokens in the column '{}'",
                line_of(&self.table.rows[empty.row]),
                self.table.names[self.columns[0]]
            );
        }
        encoded.push((truncation, samples.clone()));
        Ok(samples)
    }
}
