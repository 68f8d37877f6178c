//! Texts in a table, which a tokenizer turns into a model's inputs.

mod chat;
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
use crate::encoding::read_all;
use crate::files::{JSON_LINES, has_extension, is_plain_text};
use crate::matching::{self, LABELS, answer_kind, is_answer};
use crate::request::Request;
use crate::table::{Answer, Table, line_of, numbered_lines};
use chat::{ChatTemplate, MESSAGES};
use padding::{Padded, TokenRole};
use tokenizer::{Text, Tokenizer, Tokens, Truncation};
pub use vocabulary::Vocabulary;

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
    /// The whole of a plain text file, if a language model may read it as one text.
    document: Option<String>,
    /// The text of each row, if the rows are conversations.
    conversations: Option<Vec<String>>,
    /// The samples for each cutting that was asked for so far.
    encoded: Mutex<Vec<(Cutting, Arc<[Tokens]>)>>,
}

/// How the texts become samples.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Cutting {
    /// Each row starts a sample.
    Rows(Truncation),
    /// The whole document fills samples of so many tokens.
    Windows(usize),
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
    let text = read_all(file)?;
    let mut table = Table::parse(path, &text, request)?;
    let chat_column = chat_column(path, &table, request);
    let columns = match chat_column {
        Some(column) => vec![column],
        None => table.text_columns(request)?,
    };
    let conversations = chat_column
        .map(|_| render_conversations(&text, tokenizer_path))
        .transpose()?;
    let may_pack = is_plain_text(path) && request.options.pack != Some(false);
    let document = may_pack.then(|| with_plain_line_ends(text));
    let tags = tags::column(&table, columns[0])
        .filter(|_| chat_column.is_none() && !request.config.writes_text());
    match tags {
        _ if request.config.writes_text() => {}
        Some(_) => table.classes = request.known_classes(),
        None => table.find_classes(request),
    }
    let found = table.found(|table| Corpus {
        table,
        tokenizer,
        columns,
        tags,
        document,
        conversations,
        encoded: Mutex::default(),
    });
    Ok(Found {
        files: vec![tokenizer_path.to_owned()],
        tokenizer_settings,
        ..found
    })
}

/// Returns the column of JSON Lines that holds conversations, unless the user has named another.
fn chat_column(path: &Path, table: &Table, request: &Request) -> Option<usize> {
    let column = table.names.iter().position(|name| name == MESSAGES)?;
    let named = &request.given.text_columns;
    let is_wanted = named.is_empty() || *named == [MESSAGES];
    let has_objects = || table.rows.iter().any(|row| row[column].starts_with("[{"));
    (is_wanted && has_extension(path, &JSON_LINES) && has_objects()).then_some(column)
}

/// Returns the text that the tokenizer's chat template makes of each line.
fn render_conversations(lines: &str, tokenizer: &Path) -> Result<Vec<String>> {
    let template = ChatTemplate::beside(tokenizer)?;
    numbered_lines(lines)
        .map(|(number, line)| {
            template
                .render(line)
                .with_context(|| format!("line {number}"))
        })
        .collect()
}

/// Ends each line with LF, so that a text has the same tokens on whichever system it was saved.
fn with_plain_line_ends(text: String) -> String {
    if text.contains('\r') {
        text.replace("\r\n", "\n").replace('\r', "\n")
    } else {
        text
    }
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
        let (cutting, samples) = self.samples(fixed, reading)?;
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
        (reading.tell)(self.notice(&ids, cutting, reading));
        let places = matches!(cutting, Cutting::Rows(_))
            .then(|| self.table.places(samples.iter().map(|sample| sample.row)));
        inputs
            .iter()
            .map(|input| {
                Ok(self
                    .column(input, &ids, reading)?
                    .with_places(places.clone()))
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

    fn target_texts(&self, _: &[ValueInfo], _: &Reading) -> Result<Vec<Option<String>>> {
        let texts = self.table.answer_texts().into_iter().flatten();
        Ok(texts
            .map(|text| (!text.is_empty()).then_some(text))
            .collect())
    }

    fn named(&self, name: &str) -> Option<NamedArray> {
        self.table.named(name)
    }
}

impl Corpus {
    /// Returns the samples, and how they were cut. `fixed` is the model's length, if it has one.
    fn samples(&self, fixed: Option<usize>, reading: &Reading) -> Result<(Cutting, Arc<[Tokens]>)> {
        let limit = |usual: usize| {
            let wanted = reading.options.max_length.or(fixed).unwrap_or(usual);
            wanted.min(fixed.unwrap_or(usize::MAX))
        };
        let keeps_rest = self.is_language(reading) && self.columns.len() == 1;
        if keeps_rest && self.document.is_some() {
            let cutting = Cutting::Windows(limit(self.tokenizer.window()));
            let windows = self.encoded(cutting, reading)?;
            if !windows.is_empty() {
                return Ok((cutting, windows));
            }
        }
        let limit = limit(self.tokenizer.limit(keeps_rest));
        let cutting = Cutting::Rows(Truncation { limit, keeps_rest });
        Ok((cutting, self.encoded(cutting, reading)?))
    }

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

    /// Tells how the texts have become samples.
    fn notice(&self, ids: &Padded, cutting: Cutting, reading: &Reading) -> String {
        let Cutting::Rows(Truncation { limit, .. }) = cutting else {
            return format!(
                "the text is packed into {} samples of {} tokens; `max_length` changes that, and \
                 `pack=false` reads each line by itself",
                ids.samples.len(),
                ids.longest
            );
        };
        let form = match self.conversations {
            Some(_) => "go through the chat template, and ",
            None => "",
        };
        let names: Vec<&String> = self
            .columns
            .iter()
            .map(|&column| &self.table.names[column])
            .collect();
        let mut notice = format!(
            "the texts in {} {form}become {} samples of at most {} tokens",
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

    /// Returns the tokens of all samples, and tokenizes the texts if this cutting is new.
    fn encoded(&self, cutting: Cutting, reading: &Reading) -> Result<Arc<[Tokens]>> {
        let mut encoded = self.encoded.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, samples)) = encoded.iter().find(|(known, _)| *known == cutting) {
            return Ok(samples.clone());
        }
        let samples: Arc<[Tokens]> = match cutting {
            Cutting::Rows(truncation) => self.encode_rows(truncation)?.into(),
            Cutting::Windows(limit) => {
                let keeps_rest = true;
                let encoder = self
                    .tokenizer
                    .encoder(Truncation { limit, keeps_rest }, false)?;
                let document = self.document.as_deref().unwrap_or_default();
                let windows = encoder.windows(document, reading.tell);
                windows.context("cannot tokenize it")?.into()
            }
        };
        encoded.push((cutting, samples.clone()));
        Ok(samples)
    }

    fn encode_rows(&self, truncation: Truncation) -> Result<Vec<Tokens>> {
        let encoder = match self.conversations {
            Some(_) => self.tokenizer.bare_encoder(truncation)?,
            None => self.tokenizer.encoder(truncation, self.columns.len() > 1)?,
        };
        let encode = |(number, row): (usize, &csv::StringRecord)| {
            let first = &row[self.columns[0]];
            let second = self.columns.get(1).map(|&column| &row[column]);
            let text = match &self.conversations {
                Some(rendered) => Text::Rendered(&rendered[number]),
                None if self.tags.is_some() => Text::Words(tags::items(first)),
                None => tags::list(first).map_or(Text::Plain(first), Text::Words),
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
        if let Some(empty) = samples.iter().find(|sample| sample.ids.is_empty()) {
            bail!(
                "line {} has no tokens in the column '{}'",
                line_of(&self.table.rows[empty.row]),
                self.table.names[self.columns[0]]
            );
        }
        Ok(samples)
    }
}
