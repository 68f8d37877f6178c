//! Samples of equal shapes, stacked into arrays that are read file by file.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, bail, ensure};
use qat_graph::{Extent, Tensor, ValueInfo, element_count};

use super::entry::Entry;
use super::listing::{Sample, UNNAMED};
use crate::array::{Array, ArrayLayout, NamedArray, RowFiles};
use crate::arrays::Arrays;
use crate::column::{Column, Places};
use crate::conform::declared_type;
use crate::contents::{Contents, Reading};
use crate::files::{has_extension, name_of};
use crate::layout::batch_axis;
use crate::matching::{SAMPLE_WEIGHT, TARGET, is_for_loss};

/// Arrays of these names belong to the loss, as do `labels` and `target`.
pub const ANSWER_NAMES: [&str; 4] = ["label", "targets", "y", SAMPLE_WEIGHT];

/// All samples of a folder, in one reading of its files.
#[derive(Debug)]
pub struct Stacks {
    samples: Vec<Sample>,
    places: Arc<[PathBuf]>,
    /// The names that ONNX tensors give themselves, by the names of their files.
    tensor_names: HashMap<String, String>,
    /// The samples whose arrays have the same types and shapes.
    groups: OnceLock<Vec<Vec<usize>>>,
}

impl RowFiles for Vec<Arc<Entry>> {
    fn row(&self, row: usize) -> Result<Tensor> {
        self[row].load()
    }
}

/// Returns the number of an array that is named by its place among the inputs, as `input_0` is.
fn input_number(name: &str) -> Option<usize> {
    name.strip_prefix("input_")?.parse().ok()
}

impl Stacks {
    /// Takes at least one sample.
    pub fn new(samples: Vec<Sample>) -> Self {
        let tensor_name = |(key, entry): (&String, &Arc<Entry>)| {
            let is_tensor = has_extension(&entry.path, &["pb"]);
            let (name, _) = is_tensor.then(|| qat_onnx::read_tensor(&entry.path).ok())??;
            Some((key.clone(), name))
        };
        Self {
            tensor_names: samples[0].entries.iter().filter_map(tensor_name).collect(),
            places: samples.iter().map(|sample| sample.place.clone()).collect(),
            groups: OnceLock::new(),
            samples,
        }
    }

    /// Returns the first sample.
    pub fn first(&self) -> &Sample {
        &self.samples[0]
    }

    /// Returns the key of the array that has this name, or whose tensor has it.
    fn key_of(&self, name: &str) -> Option<&String> {
        let of_tensor = self.tensor_names.iter().filter(|(_, own)| *own == name);
        let keys = || self.first().entries.keys();
        (of_tensor.map(|(key, _)| key).min()).or_else(|| keys().find(|key| *key == name))
    }

    /// Whether the names of the arrays show that they are for these inputs.
    pub fn has_samples_for(&self, inputs: &[ValueInfo]) -> bool {
        let mut own = inputs.iter().filter(|input| !is_for_loss(&input.name));
        own.all(|input| self.key_of(&input.name).is_some())
            || ["input_0", "input", "inputs", "x"]
                .iter()
                .any(|name| self.key_of(name).is_some())
    }

    /// Whether a sample has one array for each of these inputs, by its name or its number, and no
    /// further numbered ones.
    pub fn has_just(&self, inputs: &[ValueInfo]) -> bool {
        let own = || inputs.iter().filter(|input| !is_for_loss(&input.name));
        let keys = || self.first().entries.keys();
        let is_named = |input: &ValueInfo| keys().any(|key| *key == input.name);
        own().all(is_named) || keys().filter_map(|key| input_number(key)).count() == own().count()
    }

    /// Returns the file or the folder of each sample.
    pub fn places(&self) -> impl Iterator<Item = &PathBuf> {
        self.places.iter()
    }

    /// Whether the first sample is just one for these inputs, and not a batch.
    pub fn has_single_samples(&self, inputs: &[ValueInfo]) -> bool {
        let is_batch = batch_axis(inputs).is_some_and(|batch| batch.size().is_none());
        let takes = |shape: &[usize]| {
            let is_single = |input: &ValueInfo| {
                input.accepts(&[&[1], shape].concat())
                    || input.accepts(shape) && (!is_batch || shape.first() == Some(&1))
            };
            inputs
                .iter()
                .filter(|input| !is_for_loss(&input.name))
                .any(is_single)
        };
        let entry = self.first().entries.get(UNNAMED);
        entry.is_some_and(|entry| entry.header().is_ok_and(|(_, shape)| takes(shape)))
    }

    /// Returns the names that arrays take in place of their keys: those of their inputs.
    fn renamed<'a>(&'a self, inputs: &'a [ValueInfo]) -> Result<HashMap<&'a str, &'a str>> {
        let own: Vec<&str> = (inputs.iter().map(|input| input.name.as_str()))
            .filter(|name| !is_for_loss(name))
            .collect();
        let keys = || self.first().entries.keys().map(String::as_str);
        let mut names: HashMap<&str, &str> = (inputs.iter())
            .filter_map(|input| Some((self.key_of(&input.name)?.as_str(), input.name.as_str())))
            .collect();
        let numbered = keys().filter(|key| input_number(key).is_some()).count();
        let is_answer = |key: &str| is_for_loss(key) || ANSWER_NAMES.contains(&key);
        let is_only_array =
            |key: &str| !is_answer(key) && keys().all(|other| other == key || is_answer(other));
        for (position, &name) in own.iter().enumerate() {
            if self.key_of(name).is_some() {
                continue;
            }
            let is_meant = |key: &&str| {
                input_number(key) == Some(position)
                    || own.len() == 1 && (["input", "inputs"].contains(key) || is_only_array(key))
            };
            let Some(key) = keys().find(is_meant).filter(|key| !names.contains_key(key)) else {
                continue;
            };
            ensure!(
                numbered == 0 || numbered == own.len(),
                "a sample has {numbered} numbered inputs, but the model takes {}, so it is unclear \
                 which is '{name}'; name the arrays after the inputs",
                own.len()
            );
            names.insert(key, name);
        }
        if self.key_of(TARGET).is_none() && inputs.iter().any(|input| input.name == TARGET) {
            names.insert("output_0", TARGET);
        }
        Ok(names)
    }

    fn groups(&self) -> &[Vec<usize>] {
        self.groups.get_or_init(|| {
            let mut numbers = HashMap::new();
            let mut groups: Vec<Vec<usize>> = Vec::new();
            for (row, sample) in self.samples.iter().enumerate() {
                let entries = sample.entries.iter();
                let headers =
                    Vec::from_iter(entries.map(|(key, entry)| (key, entry.header().ok())));
                let number = *numbers.entry(headers).or_insert(groups.len());
                groups.resize(groups.len().max(number + 1), Vec::new());
                groups[number].push(row);
            }
            groups
        })
    }

    /// Stacks an array of some samples. `input` tells what raw values are.
    fn stack(&self, key: &str, rows: &[usize], input: Option<RawInput>) -> Result<Array> {
        let entry = |&row: &usize| {
            let Sample { place, entries } = &self.samples[row];
            let missing = || format!("{} has no '{key}'", place.display());
            entries.get(key).cloned().with_context(missing)
        };
        let entries: Vec<Arc<Entry>> = rows.iter().map(entry).collect::<Result<_>>()?;
        let header = entries[0].header()?;
        for entry in &entries {
            let differs = || format!("its shape differs in {}", entry.path.display());
            ensure!(entry.header()? == header, differs());
        }
        let (dtype, shape) = match input.filter(|_| entries[0].is_raw()) {
            Some(raw) => (declared_type(raw.input)?, raw.shape(&entries[0])?),
            None => header.clone(),
        };
        let layout = ArrayLayout {
            dtype,
            shape: [&[rows.len()], &shape[..]].concat(),
            big_endian: false,
        };
        element_count(&layout.shape)?;
        Ok(Array::InFiles(layout, Arc::new(entries)))
    }

    /// Returns an array of all samples, if the first has it.
    pub fn named(&self, name: &str) -> Option<NamedArray> {
        let rows = Vec::from_iter(0..self.samples.len());
        Some(NamedArray::new(
            name,
            self.stack(self.key_of(name)?, &rows, None),
        ))
    }

    /// Returns the arrays of one group, named for these inputs.
    fn arrays(&self, rows: &[usize], names: &HashMap<&str, &str>, inputs: &[ValueInfo]) -> Arrays {
        let batch = batch_axis(inputs);
        let keys = self.samples[rows[0]].entries.keys();
        let array = |key: &String| {
            let name = names.get(key.as_str()).copied().unwrap_or(key);
            let mut unfed = inputs
                .iter()
                .filter(|input| !is_for_loss(&input.name) && self.key_of(&input.name).is_none());
            let input = inputs
                .iter()
                .find(|input| input.name == name)
                .or(unfed.next());
            let raw = input.map(|input| RawInput {
                input,
                batch_axis: batch.as_ref().and_then(|batch| batch.position_in(input)),
            });
            NamedArray::new(name, self.stack(key, rows, raw))
        };
        Arrays::stacked(keys.map(array).collect())
    }

    /// Returns the arrays of the first group, which stand for all.
    pub fn first_arrays(&self, inputs: &[ValueInfo]) -> Arrays {
        let names = self.renamed(inputs).unwrap_or_default();
        self.arrays(&self.groups()[0], &names, inputs)
    }

    /// Returns a column for each input.
    pub fn columns(&self, inputs: &[ValueInfo], reading: &Reading) -> Result<Vec<Column>> {
        let names = self.renamed(inputs)?;
        let groups = self.groups();
        let mut of_inputs = vec![Vec::new(); inputs.len()];
        let mut picks = vec![(0, 0); self.samples.len()];
        for (number, rows) in groups.iter().enumerate() {
            let place = || {
                format!(
                    "in {} and the samples like it",
                    name_of(&self.places[rows[0]])
                )
            };
            let columns = self.arrays(rows, &names, inputs).columns(inputs, reading);
            for (of_input, column) in of_inputs.iter_mut().zip(columns.with_context(place)?) {
                of_input.push(column);
            }
            for (in_group, &row) in rows.iter().enumerate() {
                picks[row] = (number, in_group);
            }
        }
        let picks: Arc<[(usize, usize)]> = picks.into();
        let column = |(mut columns, input): (Vec<Column>, &ValueInfo)| {
            let column = match columns.len() {
                1 => columns.remove(0),
                _ => match joined(&columns, &picks).filter(|_| is_for_loss(&input.name)) {
                    Some(array) => {
                        let mut column = Column::new(array, &columns[0].input, 1.0)?;
                        column.layout = columns[0].layout;
                        column
                    }
                    None => Column::picked(columns, picks.clone()),
                },
            };
            Ok(column.with_places(Some(Places::Samples(self.places.clone()))))
        };
        of_inputs.into_iter().zip(inputs).map(column).collect()
    }
}

/// The rows of several arrays, with the array and the row of each sample.
#[derive(Debug)]
struct PickedRows(Vec<Array>, Arc<[(usize, usize)]>);

impl RowFiles for PickedRows {
    fn row(&self, row: usize) -> Result<Tensor> {
        let (array, row) = self.1[row];
        self.0[array].row(row)
    }
}

/// Returns one array for all groups, if their rows are alike. So the labels of samples that differ
/// in length can still be read together.
fn joined(columns: &[Column], picks: &Arc<[(usize, usize)]>) -> Option<Array> {
    let arrays: Vec<Array> =
        (columns.iter().map(|column| column.array().cloned())).collect::<Option<_>>()?;
    let dtype = arrays[0].dtype();
    let row = &arrays[0].shape()[1..];
    let is_alike = |(column, array): (&Column, &Array)| {
        column.layout == columns[0].layout && array.dtype() == dtype && array.shape()[1..] == *row
    };
    let layout = ArrayLayout {
        dtype,
        shape: [&[picks.len()], row].concat(),
        big_endian: false,
    };
    let are_alike = columns.iter().zip(&arrays).all(is_alike);
    are_alike.then(|| Array::InFiles(layout, Arc::new(PickedRows(arrays, picks.clone()))))
}

/// The input that gives raw values their type and shape.
#[derive(Clone, Copy)]
struct RawInput<'a> {
    input: &'a ValueInfo,
    batch_axis: Option<usize>,
}

impl RawInput<'_> {
    /// Returns the shape of one file's values. One size that varies follows from its length.
    fn shape(self, entry: &Entry) -> Result<Vec<usize>> {
        let Self { input, batch_axis } = self;
        let dtype = declared_type(input)?;
        let bytes = entry.header()?.1[0];
        let declared = input.shape.as_deref().unwrap_or_default();
        let mut shape: Vec<usize> = declared
            .iter()
            .map(|size| size.size().unwrap_or(1))
            .collect();
        let needed = element_count(&shape)? * dtype.bits() / 8;
        let mut varying = (0..declared.len())
            .filter(|&axis| declared[axis].size().is_none() && Some(axis) != batch_axis);
        let about = format!(
            "the input '{}' is {dtype} of shape {}",
            input.name,
            input.show_shape()
        );
        let path = entry.path.display();
        let is_open = matches!(declared, [Extent::Named(_) | Extent::Unknown]);
        match (varying.next().or(is_open.then_some(0)), varying.next()) {
            _ if dtype.is_sub_byte() => bail!("{about}, which raw values cannot hold"),
            (Some(axis), None) if bytes > 0 && bytes.is_multiple_of(needed) => {
                shape[axis] = bytes / needed;
            }
            (_, None) if input.shape.is_some() => ensure!(
                bytes == needed,
                "{path} has {bytes} bytes, but {about}, which takes {needed} for one sample; raw \
                 values must have the input's type"
            ),
            _ => bail!(
                "{about}, so the length of {path} does not tell its sizes; save .npy files instead"
            ),
        }
        Ok(shape)
    }
}
