//! What a data file holds, and how it is matched to a graph's inputs.

mod opening;
mod texts;

use std::collections::HashSet;
use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use qat_base::{ErrorKind, WithKind};
use qat_graph::{DType, Tensor, ValueInfo};

use crate::array::{Array, NamedArray};
use crate::arrays::Arrays;
use crate::classes::Classes;
use crate::column::Column;
use crate::contents::{Found, LabelGuess, Reading};
use crate::derived::{helping_mask, is_derivable};
use crate::layout::Layout;
use crate::matching::{LABELS, SAMPLE_WEIGHT, checked_weights, is_for_loss};
use crate::model_config::ModelConfig;
use crate::options::DataOptions;
use crate::preprocessing::DataKind;
use crate::samples::Samples;
use crate::shuffle::draw;

/// The contents of a data file or folder, or some of their samples. Clones share the data.
#[derive(Clone, Debug)]
pub struct Dataset {
    /// What errors call the data.
    origin: Arc<str>,
    kind: DataKind,
    found: Arc<Found>,
    /// The options as the user gave them.
    given: Arc<DataOptions>,
    /// The given options, completed by the stored ones.
    options: Arc<DataOptions>,
    config: Arc<ModelConfig>,
    /// Whether it was opened for a model, even one that says nothing about its data.
    knows_model: bool,
    /// The samples that belong to it, if not all do.
    rows: Option<Arc<[usize]>>,
    predicts_next_token: bool,
    is_causal: bool,
    pads_alike: bool,
    /// Whether its labels have turned out not to be the model's, in a job that can do without them.
    ignores_labels: bool,
    is_absent: bool,
    is_one_run: bool,
    observer: Option<Arc<NoticeListener>>,
    metric: Option<MetricFunction>,
}

type NamedTensors = Vec<(String, Tensor)>;

/// The user's function that scores a model, from its outputs and from the data that it got.
#[derive(Clone)]
pub struct MetricFunction(pub Arc<dyn Fn(NamedTensors, NamedTensors) -> Result<f64> + Send + Sync>);

impl fmt::Debug for MetricFunction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("MetricFunction")
    }
}

/// The user's callback for notices, which hears each once.
struct NoticeListener {
    hear: Box<dyn Fn(&str) + Send + Sync>,
    told: Mutex<HashSet<String>>,
}

impl fmt::Debug for NoticeListener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("NoticeListener")
    }
}

impl Dataset {
    fn new(origin: &str, kind: DataKind, found: Found, options: DataOptions) -> Self {
        let options = Arc::new(options);
        Self {
            origin: origin.into(),
            kind,
            found: Arc::new(found),
            predicts_next_token: options.next_token,
            given: options.clone(),
            options,
            config: Arc::default(),
            knows_model: false,
            rows: None,
            is_causal: false,
            pads_alike: false,
            ignores_labels: false,
            is_absent: false,
            is_one_run: false,
            observer: None,
            metric: None,
        }
    }

    /// Wraps arrays that a program has made.
    pub fn from_arrays(arrays: Vec<(String, Tensor)>) -> Self {
        let arrays = arrays
            .into_iter()
            .map(|(name, tensor)| NamedArray::new(&name, Ok(Array::Loaded(tensor))));
        Self::new(
            "the data",
            DataKind::Arrays,
            Found::new(Arrays::in_memory(arrays.collect())),
            DataOptions::default(),
        )
    }

    /// Returns a stand-in for a job that was given no data.
    pub fn absent() -> Self {
        Self {
            is_absent: true,
            ..Self::from_arrays(Vec::new())
        }
    }

    /// Whether it is [`Dataset::absent`].
    pub fn is_absent(&self) -> bool {
        self.is_absent
    }

    /// Whether it holds texts for a tokenizer.
    pub fn is_text(&self) -> bool {
        self.options.tokenizer.is_some() && self.kind == DataKind::Table
    }

    /// Returns the names behind its labels, if they have any.
    pub fn classes(&self) -> Option<&Classes> {
        self.found.classes.as_ref().filter(|_| !self.ignores_labels)
    }

    /// Whether its labels may rest on a guess, which [`Dataset::label_guess`] then describes.
    pub fn may_guess_labels(&self) -> bool {
        self.found
            .answer_columns
            .as_ref()
            .is_some_and(|columns| columns.may_be_features)
    }

    /// Returns the column that is taken for the labels beside these inputs, if only its values
    /// suggest that.
    pub fn label_guess(&self, inputs: &[ValueInfo]) -> Option<LabelGuess> {
        self.reading(|reading| {
            self.found
                .contents
                .label_guess(&self.as_asked(inputs), reading)
        })
    }

    /// Returns the data without its [`labels`](Dataset::labels) and classes, for a job that does
    /// not train on them.
    pub fn ignoring_labels(&self) -> Self {
        Self {
            ignores_labels: true,
            ..self.clone()
        }
    }

    /// Sets a callback that learns how the data is prepared for a model, once that is known.
    pub fn with_observer(self, hear: Box<dyn Fn(&str) + Send + Sync>) -> Self {
        Self {
            observer: Some(Arc::new(NoticeListener {
                hear,
                told: Mutex::default(),
            })),
            ..self
        }
    }

    /// Sets the function of a custom metric.
    pub fn with_metric(self, metric: MetricFunction) -> Self {
        Self {
            metric: Some(metric),
            ..self
        }
    }

    /// Returns the function of a custom metric, if it has one.
    pub fn metric(&self) -> Option<&MetricFunction> {
        self.metric.as_ref()
    }

    /// Returns the data for a language model if `predicts`, whose labels a text then holds. It
    /// changes the count, so it comes before any split.
    pub fn predicting_next_token(&self, predicts: bool) -> Self {
        Self {
            predicts_next_token: self.predicts_next_token || predicts,
            ..self.clone()
        }
    }

    /// Returns the data for outputs that will be joined: every batch of text is as long as the
    /// longest sample. A causal model does not see the padding after a text.
    pub fn padded_alike(&self, is_causal: bool) -> Self {
        Self {
            pads_alike: true,
            is_causal,
            ..self.clone()
        }
    }

    /// Returns the path that was named, and the files that were read with it, but for images.
    pub fn files(&self) -> &[PathBuf] {
        &self.found.files
    }

    /// Returns what was decided in reading it.
    pub fn notices(&self) -> &[String] {
        &self.found.notices
    }

    /// Draws `chosen` of its samples at random, and returns them and the rest, each in the file's
    /// order. There is a key for each sample, and each key has the same share in both parts.
    pub fn split(&self, keys: &[impl Ord], chosen: usize, seed: u64) -> [Self; 2] {
        draw(keys, chosen, seed).map(|rows: Vec<usize>| self.subset(&rows))
    }

    /// Returns these of its samples, in the file's order.
    pub fn subset(&self, rows: &[usize]) -> Self {
        let mut rows: Vec<usize> = rows
            .iter()
            .map(|&row| self.rows.as_ref().map_or(row, |own| own[row]))
            .collect();
        rows.sort_unstable();
        Self {
            rows: Some(rows.into()),
            ..self.clone()
        }
    }

    /// Returns at most `limit` of its `count` samples, and the same ones each time.
    pub fn sample(&self, count: usize, limit: usize) -> Self {
        let [chosen, _] = self.split(&vec![(); count], limit, 0);
        chosen
    }

    /// Gives a notice to its observer, unless that has heard it before.
    pub fn tell(&self, text: String) {
        let Some(observer) = &self.observer else {
            return;
        };
        let is_new = observer
            .told
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .insert(text.clone());
        if is_new {
            (observer.hear)(&format!("{}: {text}", self.origin));
        }
    }

    /// Calls `read` with the settings by which the contents become inputs.
    fn reading<T>(&self, read: impl FnOnce(&Reading) -> T) -> T {
        read(&Reading {
            options: &self.options,
            config: &self.config,
            predicts_next_token: self.predicts_next_token,
            is_causal: self.is_causal || self.predicts_next_token,
            pads_alike: self.pads_alike,
            is_one_run: self.is_one_run,
            tell: &|text| self.tell(text),
        })
    }

    /// Leaves out the inputs that the data lacks and that follow from others.
    fn without_derived(&self, inputs: &[ValueInfo]) -> Vec<ValueInfo> {
        let is_read = |input: &&ValueInfo| {
            !is_derivable(input) || self.found.contents.named(&input.name).is_some()
        };
        inputs.iter().filter(is_read).cloned().collect()
    }

    /// Returns `labels` or `target`, if it has those beside the model's own inputs, even ones that
    /// cannot be read. Their names start with `prefix`.
    pub fn answers(&self, inputs: &[ValueInfo], prefix: &str) -> Option<&'static str> {
        let contents = &self.found.contents;
        let noun =
            self.reading(|reading| contents.answers(&self.as_asked(inputs), prefix, reading))?;
        // A void label of -1 makes a column of classes look like one of targets.
        let has_void_labels = !self.options.ignored_labels.is_empty()
            && contents.named(&format!("{prefix}{noun}")).is_none();
        Some(if has_void_labels { LABELS } else { noun })
    }

    /// Finds an array for each input, and ignores the rest. Checks rank, every fixed size but the
    /// batch size, and that types [`conform`](crate::conform).
    pub fn select(&self, inputs: &[ValueInfo]) -> Result<Samples> {
        let read = self.without_derived(inputs);
        // Derived positions are better for a mask, but the data need not have one.
        if read.len() < inputs.len()
            && let Some(mask) = helping_mask(inputs)
            && let Ok(samples) = self.samples_of(&[&read[..], &[mask]].concat(), inputs)
        {
            return Ok(samples);
        }
        self.samples_of(&read, inputs)
    }

    /// Returns the arrays as the tensors of one run, if these inputs take them as they are. They
    /// need not have samples at all.
    pub fn as_one_run(&self, inputs: &[ValueInfo]) -> Result<Option<Vec<Tensor>>> {
        if !self
            .found
            .contents
            .fits_one_run(&self.without_derived(inputs))
        {
            return Ok(None);
        }
        let data = Self {
            is_one_run: true,
            ..self.clone()
        };
        data.select(inputs)?.whole().map(Some)
    }

    /// Returns a column for each input, with its layout.
    fn columns(&self, inputs: &[ValueInfo], reading: &Reading) -> Result<Vec<Column>> {
        let contents = &self.found.contents;
        if contents.holds_arrays() {
            return contents.columns(inputs, reading);
        }
        let layouts = self.layouts(inputs);
        let mut columns = contents.columns(&Layout::all_stored(&layouts, inputs), reading)?;
        for (column, layout) in columns.iter_mut().zip(layouts) {
            column.layout = layout;
        }
        Ok(columns)
    }

    /// Returns the layout of each input, for contents that hold no arrays.
    fn layouts(&self, inputs: &[ValueInfo]) -> Vec<Layout> {
        let own = Vec::from_iter(inputs.iter().filter(|input| !is_for_loss(&input.name)));
        let is_unbatched = matches!(own[..], [only] if self.found.contents.is_unbatched(only));
        Layout::declared(inputs, is_unbatched)
    }

    /// Leaves out the derived inputs, and declares the others as the contents are asked for them.
    fn as_asked(&self, inputs: &[ValueInfo]) -> Vec<ValueInfo> {
        let read = self.without_derived(inputs);
        if self.found.contents.holds_arrays() {
            return read;
        }
        Layout::all_stored(&self.layouts(&read), &read)
    }

    /// Returns samples for `inputs`, with a column for each of `read`. The others are derived.
    fn samples_of(&self, read: &[ValueInfo], inputs: &[ValueInfo]) -> Result<Samples> {
        let columns = self.reading(|reading| self.columns(read, reading));
        let columns = columns
            .with_context(|| self.origin.clone())
            .with_kind(ErrorKind::InvalidData)?;
        let named = read.iter().zip(columns).map(|(input, mut column)| {
            if input.name.ends_with(LABELS) && input.dtype == Some(DType::Int64) {
                column
                    .ignored_labels
                    .clone_from(&self.options.ignored_labels);
            }
            (input.name.clone(), column)
        });
        Ok(Samples::new(
            self.origin.clone(),
            named.collect(),
            inputs,
            self.rows.clone(),
        ))
    }

    /// Returns its class labels in whatever shape they have, if it has any that can be read.
    pub fn labels(&self, inputs: &[ValueInfo]) -> Option<Samples> {
        if self.ignores_labels {
            return None;
        }
        let labels = ValueInfo {
            shape: None,
            ..ValueInfo::new(LABELS, DType::Int64, [])
        };
        let all = self.select(&[inputs, &[labels]].concat()).ok()?;
        all.count().is_ok().then(|| all.only(LABELS))
    }

    /// Returns the whole array of this name, if it has one.
    pub fn array(&self, name: &str) -> Result<Option<Tensor>> {
        let load = |named: NamedArray| named.array()?.load();
        let loaded = self.found.contents.named(name).map(load).transpose();
        loaded
            .with_context(|| format!("{}: cannot read the array '{name}'", self.origin))
            .with_kind(ErrorKind::InvalidData)
    }

    /// Returns a weight for each of these samples of it, if it has a `sample_weight`.
    pub fn sample_weights(&self, samples: &Samples) -> Result<Option<Vec<f32>>> {
        let Some(array) = self.array(SAMPLE_WEIGHT)? else {
            return Ok(None);
        };
        let count = samples.count()?;
        let whole = samples.count_in_file()?;
        let weights = checked_weights(&array, whole).with_context(|| self.origin.clone())?;
        ensure!(
            weights.iter().any(|&weight| weight > 0.0),
            ErrorKind::InvalidData.error(format!("{}: every '{SAMPLE_WEIGHT}' is 0", self.origin))
        );
        Ok(Some(
            (0..count)
                .map(|row| weights[samples.row_in_file(row)])
                .collect(),
        ))
    }
}
