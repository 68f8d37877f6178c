//! Folders of arrays: with a file for each sample, or with one for each input.
//!
//! The names alone do not tell which, as `input_1.npy` may be either. So a folder keeps each
//! reading that its files allow, and the model's inputs choose among them.
//!
//! | File | Its part |
//! |---|---|
//! | `entry.rs` | Reads one array of one sample |
//! | `list.rs` | Reads a text that lists each sample's files |
//! | `listing.rs` | Sorts files into samples |
//! | `stacks.rs` | Stacks the samples of equal shapes, and matches them to the inputs |

mod entry;
mod list;
mod listing;
mod stacks;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use qat_graph::{DType, Tensor, ValueInfo};

use crate::array::{Array, NamedArray};
use crate::arrays::Arrays;
use crate::classes::{ClassSource, Classes, listed};
use crate::column::Column;
use crate::contents::{Contents, Found, Reading};
use crate::files::{SPLIT_NAMES, has_extension, has_word, name_of, stem_of};
use crate::formats::npy;
use crate::matching::{LABELS, is_for_loss};
use crate::request::Request;
use entry::Entry;
pub use listing::Listing;
use listing::{Sample, by_numbers};
use stacks::{ANSWER_NAMES, Stacks};

/// So many files such as `arr_0.npy` may stand for inputs and labels. More are samples.
const MAX_STAND_INS: usize = 4;
/// A folder of more files is not tried as one sample.
const MAX_FILES_OF_SAMPLE: usize = 512;

/// The contents of a folder of arrays.
#[derive(Debug)]
struct SampleFiles {
    /// The folder's own `.npy` files, as arrays of all samples.
    whole: Vec<NamedArray>,
    /// The readings with a file for each sample. The last needs no fitting names.
    readings: Vec<Stacks>,
    /// The folder as one sample, as a single `test_data_set_0` is for a model with several inputs.
    single: Option<Stacks>,
}

/// Whether a file beside the samples covers all of them.
fn covers_all(path: &Path) -> bool {
    let name = stem_of(path);
    let is_answer = is_for_loss(&name) || ANSWER_NAMES.contains(&&*name);
    is_answer && has_extension(path, &["npy"])
}

/// Reads a folder that has files of arrays.
pub fn read_folder(folder: &Path, listing: &Listing, request: &Request) -> Result<Found> {
    let is_npy = |path: &&PathBuf| has_extension(path, &["npy"]);
    let npy_files: Vec<&PathBuf> = listing.loose.iter().filter(is_npy).collect();
    let array = |path: &&PathBuf| npy::in_file(path, request.options);
    let whole: Vec<NamedArray> = npy_files.iter().map(array).collect();

    // Beside samples in other files, an `.npy` file is for all of them.
    let has_others = listing.loose.len() > npy_files.len() + 1 || !listing.subfolders.is_empty();
    let is_beside = |path: &PathBuf| covers_all(path) || has_others && is_npy(&path);
    let mut loose = listing.loose.clone();
    loose.retain(|path| !is_beside(path));

    let mut readings = Vec::new();
    let mut classes = None;
    let may_be_one = (2..=MAX_FILES_OF_SAMPLE).contains(&loose.len()) && npy_files.is_empty();
    let single = may_be_one.then(|| Stacks::new(vec![Sample::of_folder(folder, &loose)]));
    if loose.len() > 1 || listing.subfolders.is_empty() {
        readings.extend(by_numbers(&loose));
        readings.push(
            loose
                .iter()
                .map(|path| Sample::of_file(path))
                .collect::<Result<_>>()?,
        );
    } else if listing.has_subfolder_for_each_sample() && request.given.classes.is_empty() {
        readings.push(listing.subfolders_as_arrays());
        readings.push(listing.subfolders_as_samples()?);
    } else {
        readings.push(listing.subfolders_as_samples()?);
        readings.push(listing.subfolders_as_arrays());
        let names: Vec<String> = listing
            .subfolders
            .iter()
            .map(|(path, _)| name_of(path))
            .collect();
        let found = request.classes_for(names.iter().map(String::as_str));
        let doubt = doubt_about_classes(listing, &names, &found);
        readings.push(by_class(listing, &found, doubt.as_deref())?);
        let is_zoo = listing.nested().any(|path| name_of(path) == "input_0.pb");
        classes = (doubt.is_none() && !is_zoo && names.len() > 1).then_some(found);
    }
    readings.retain(|samples: &Vec<Sample>| !samples.is_empty());
    for (path, named) in npy_files.iter().zip(&whole) {
        if is_beside(path) {
            for samples in &mut readings {
                add_to_each(samples, path, named);
            }
        }
    }
    let readings: Vec<Stacks> = readings.into_iter().map(Stacks::new).collect();
    let has_byte_arrays = readings.iter().any(may_hold_pixels)
        || (whole.iter()).any(|array| array.may_hold_pixels && !is_for_loss(&array.name));
    Ok(Found {
        files: listing
            .loose
            .iter()
            .chain(listing.nested())
            .cloned()
            .collect(),
        classes,
        has_byte_arrays,
        ..Found::new(SampleFiles {
            whole,
            readings,
            single,
        })
    })
}

/// Whether a file is one sample, by its extension: an ONNX tensor, or raw values.
pub fn is_one_sample(path: &Path) -> bool {
    has_extension(path, &["pb", "raw"]) && path.is_file()
}

/// Reads a file that [is one sample](is_one_sample).
pub fn read_one(path: &Path) -> Result<Found> {
    Ok(found(vec![Sample::of_file(path)?]))
}

/// Reads a text that lists the files of the samples. Returns `None` for any other text.
pub fn read_list(path: &Path, text: &str) -> Option<Result<Found>> {
    Some(list::read(path, text)?.map(found))
}

/// Describes samples whose files allow no other reading.
fn found(samples: Vec<Sample>) -> Found {
    let stacks = Stacks::new(samples);
    Found {
        files: stacks.places().cloned().collect(),
        has_byte_arrays: may_hold_pixels(&stacks),
        ..Found::new(SampleFiles {
            whole: Vec::new(),
            readings: vec![stacks],
            single: None,
        })
    }
}

fn may_hold_pixels(stacks: &Stacks) -> bool {
    let holds_bytes = |entry: &Entry| matches!(entry.header(), Ok((DType::UInt8, _)));
    let mut entries = stacks.first().entries.iter();
    entries.any(|(name, entry)| !is_for_loss(name) && !entry.is_raw() && holds_bytes(entry))
}

/// Returns why the subfolders, which have these names, may be something other than classes.
fn doubt_about_classes(listing: &Listing, names: &[String], classes: &Classes) -> Option<String> {
    let numbering = classes.numbering();
    let are_known = classes.source != ClassSource::Sorted
        && names.iter().all(|name| numbering.get(name).is_some());
    let finding = if are_known || classes.are_own_numbers() {
        return None;
    } else if names.iter().all(|name| has_word(name, &SPLIT_NAMES)) {
        "look like parts of a data set; name one of them"
    } else if listing.has_alike_subfolders() {
        "have files of the same names; if they hold arrays, name them after the inputs, and \
         'labels' or 'target'"
    } else {
        return None;
    };
    Some(format!(
        "the subfolders {} {finding}, or if they are the classes, list them with `classes`",
        listed(names)
    ))
}

/// Takes each file for a sample, and its subfolder for its class if there are several. A `doubt` is
/// the error for a job that needs the classes.
fn by_class(listing: &Listing, classes: &Classes, doubt: Option<&str>) -> Result<Vec<Sample>> {
    let numbering = classes.numbering();
    let mut samples = Vec::new();
    for (folder, files) in &listing.subfolders {
        let number = match doubt {
            Some(doubt) => Err(anyhow!("{doubt}")),
            None => {
                (classes.check_order()).and_then(|()| classes.number(&numbering, &name_of(folder)))
            }
        };
        let label = number.map(|number| Array::Loaded(Tensor::vector(&[number])));
        let label = Arc::new(Entry::row(folder, label, 0));
        for path in files {
            let mut sample = Sample::of_file(path)?;
            if listing.subfolders.len() > 1 {
                sample.entries.entry(LABELS.into()).or_insert(label.clone());
            }
            samples.push(sample);
        }
    }
    Ok(samples)
}

/// Gives each sample its part of a file that is for all: its own row of labels, or all of a setting.
fn add_to_each(samples: &mut [Sample], path: &Path, named: &NamedArray) {
    let count = samples.len();
    for (row, sample) in samples.iter_mut().enumerate() {
        let own_row = || {
            let array = named.array()?;
            ensure!(
                array.shape().first() == Some(&count),
                "it has shape {:?}, but needs a row for each of the {count} samples",
                array.shape()
            );
            Ok(array.clone())
        };
        let entry = if covers_all(path) {
            Entry::row(path, own_row(), row)
        } else {
            Entry::file(path)
        };
        sample
            .entries
            .entry(named.name.clone())
            .or_insert(entry.into());
    }
}

impl SampleFiles {
    /// Returns the samples for these inputs, unless the files are arrays of all samples.
    fn reading_for(&self, inputs: &[ValueInfo]) -> Option<&Stacks> {
        let has_file = |name: &str| self.whole.iter().any(|array| array.name == name);
        let own = || inputs.iter().filter(|input| !is_for_loss(&input.name));
        let has_stand_in = has_file("x")
            || has_file("X")
            || has_file("arr_0") && self.whole.len() <= MAX_STAND_INS;
        if own().all(|input| has_file(&input.name)) && !self.whole.is_empty() || has_stand_in {
            return None;
        }
        let is_whole_sample = |single: &&Stacks| own().count() > 1 && single.has_just(inputs);
        if let Some(single) = self.single.as_ref().filter(is_whole_sample) {
            return Some(single);
        }
        let last = self.readings.last()?;
        if let Some(named) = self
            .readings
            .iter()
            .find(|stacks| stacks.has_samples_for(inputs))
        {
            return Some(named);
        }
        // Files such as `images.npy` and `masks.npy` are arrays under the wrong names.
        let is_series = last.places().all(|place| {
            !has_extension(place, &["npy"])
                || name_of(place).contains(|letter: char| letter.is_ascii_digit())
        });
        let is_sample = || own().count() == 1 && last.has_single_samples(inputs);
        (!own().any(|input| has_file(&input.name)) && is_series || is_sample()).then_some(last)
    }

    fn whole(&self) -> Arrays {
        Arrays::from_files(self.whole.clone())
    }
}

impl Contents for SampleFiles {
    fn columns(&self, inputs: &[ValueInfo], reading: &Reading) -> Result<Vec<Column>> {
        match self.reading_for(inputs) {
            Some(stacks) => stacks
                .columns(inputs, reading)
                .context("reading it as a file for each sample"),
            None => self.whole().columns(inputs, reading),
        }
    }

    fn answers(
        &self,
        inputs: &[ValueInfo],
        prefix: &str,
        reading: &Reading,
    ) -> Option<&'static str> {
        let arrays = match self.reading_for(inputs) {
            Some(stacks) => stacks.first_arrays(inputs),
            None => self.whole(),
        };
        arrays.answers(inputs, prefix, reading)
    }

    fn named(&self, name: &str) -> Option<NamedArray> {
        let whole = self.whole.iter().find(|array| array.name == name).cloned();
        whole.or_else(|| self.readings.iter().find_map(|stacks| stacks.named(name)))
    }

    fn holds_arrays(&self) -> bool {
        true
    }

    fn fits_one_run(&self, inputs: &[ValueInfo]) -> bool {
        self.reading_for(inputs).is_none() && self.whole().fits_one_run(inputs)
    }
}
