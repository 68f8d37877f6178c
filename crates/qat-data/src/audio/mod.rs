//! Recordings as data.
//!
//! `folder` finds the files and their answers, and `decode` reads them. `extractor` turns a waveform
//! into what the model takes, and `batches` does that for the windows of a batch.

mod batches;
mod decode;
mod extractor;
mod folder;
mod log_mel;

use std::sync::Arc;

use anyhow::{Result, bail};
use qat_base::numbers::counted;
use qat_graph::ValueInfo;

use crate::array::{Array, NamedArray};
use crate::classes::listed;
use crate::column::{Column, Places};
use crate::contents::{Contents, Reading};
use crate::derived::is_mask;
use crate::files::name_of;
use crate::matching::{self, answer_kind, is_answer};
use batches::{AudioBatches, windows};
use decode::Recording;
use extractor::Extractor;
pub use folder::{Listing, starts_with_recording};

/// The contents of a folder of recordings.
#[derive(Debug)]
struct Recordings {
    files: Arc<[Recording]>,
    /// The label or the target of each file, or else the error for a job that needs those.
    answers: NamedArray,
    /// Whether there are any, even ones that cannot be read.
    has_answers: bool,
    /// What is said in each file. It is empty if the data does not tell.
    transcripts: Vec<String>,
}

impl Recordings {
    /// Returns the batches for the one input that is neither a mask nor an answer.
    fn batches(&self, inputs: &[ValueInfo], reading: &Reading) -> Result<AudioBatches> {
        let is_own = |input: &&ValueInfo| !is_answer(input) && !is_mask(&input.name);
        let own = Vec::from_iter(inputs.iter().filter(is_own));
        let [input] = own[..] else {
            bail!(
                "recordings feed one input and its mask, but the model takes {}; name the folder \
                 that holds both an encoder and its decoder, or give an array for each input",
                listed(&Vec::from_iter(own.iter().map(|input| &input.name)))
            );
        };
        let extractor = Extractor::new(reading.config, input)?;
        Ok(AudioBatches {
            recordings: self.files.clone(),
            windows: windows(&self.files, &extractor),
            extractor: Arc::new(extractor),
            is_mask: false,
        })
    }

    /// Gives each window the answer of its recording.
    fn answer_column(&self, input: &ValueInfo, batches: &AudioBatches) -> Result<Column> {
        let of_files = self.answers.array()?.load()?;
        let width = of_files.len() / self.files.len();
        let windows = batches.windows.iter();
        let positions = windows.flat_map(|window| window.file * width..(window.file + 1) * width);
        let shape = [&[batches.windows.len()], &of_files.shape()[1..]].concat();
        let of_windows = Array::Loaded(of_files.take(&shape, positions));
        matching::column(&NamedArray::new(&self.answers.name, Ok(of_windows)), input)
    }

    /// Tells which recordings are longer than the model takes, if any are.
    fn notice_of_windows(&self, batches: &AudioBatches) -> Option<String> {
        let windows = batches.windows.iter();
        let long = Vec::from_iter(windows.filter(|own| own.is_part && own.frames.start == 0));
        let seconds = batches.extractor.window as f64 / batches.extractor.rate as f64;
        let loss = if self.transcripts.is_empty() {
            ""
        } else {
            ", to which no transcript can be matched"
        };
        Some(format!(
            "what lasts over {seconds} s is read in windows{loss}: {}, such as {}",
            counted(long.len(), "recording"),
            name_of(&self.files[long.first()?.file].path)
        ))
    }
}

impl Contents for Recordings {
    fn columns(&self, inputs: &[ValueInfo], reading: &Reading) -> Result<Vec<Column>> {
        let batches = self.batches(inputs, reading)?;
        self.notice_of_windows(&batches).map(reading.tell);
        let paths = batches.windows.iter().map(|own| &self.files[own.file].path);
        let places = Places::Recordings(paths.cloned().collect());
        let column = |input: &ValueInfo| {
            let column = if is_answer(input) {
                self.answer_column(input, &batches)?
            } else {
                let is_mask = is_mask(&input.name);
                Column::made_by(
                    AudioBatches {
                        is_mask,
                        ..batches.clone()
                    },
                    input,
                )
            };
            Ok(column.with_places(Some(places.clone())))
        };
        inputs.iter().map(column).collect()
    }

    fn answers(&self, _: &[ValueInfo], _: &str, _: &Reading) -> Option<&'static str> {
        self.has_answers.then(|| answer_kind(&self.answers))
    }

    fn target_texts(&self, inputs: &[ValueInfo], reading: &Reading) -> Result<Vec<Option<String>>> {
        let of_window = |window: &batches::Window| {
            let text = self.transcripts.get(window.file)?;
            (!window.is_part && !text.is_empty()).then(|| text.clone())
        };
        let batches = self.batches(inputs, reading)?;
        Ok(batches.windows.iter().map(of_window).collect())
    }
}
