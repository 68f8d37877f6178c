//! What a data file holds, and how it is matched to a graph's inputs.

use std::collections::HashSet;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, anyhow, bail, ensure};
use qat_graph::{DType, Tensor, ValueInfo};

use crate::array::{Array, Named};
use crate::arrays::Arrays;
use crate::classes::{ClassSource, Classes, listed};
use crate::contents::{Found, Kind, LabelGuess, Reading, Request};
use crate::derived::{helping_mask, is_derivable};
use crate::formats;
use crate::matching::{LABELS, SAMPLE_WEIGHT, checked_weights};
use crate::model_config::ModelConfig;
use crate::options::DataOptions;
use crate::preprocessing::Preprocessing;
use crate::samples::Samples;
use crate::shuffle::draw;

/// The contents of a data file or folder, or some of their samples. Clones share the data.
#[derive(Clone, Debug)]
pub struct Dataset {
    /// What errors call the data.
    origin: Arc<str>,
    kind: Kind,
    found: Arc<Found>,
    /// The options as the user gave them.
    given: Arc<DataOptions>,
    /// Those, completed by the stored ones.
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
    observer: Option<Arc<Observer>>,
}

/// Hears each notice once.
struct Observer {
    hear: Box<dyn Fn(&str) + Send + Sync>,
    told: Mutex<HashSet<String>>,
}

impl fmt::Debug for Observer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Observer")
    }
}

impl Dataset {
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_with(path, &DataOptions::default())
    }

    /// Labels that are absent, and arrays that cannot be read, are errors only when [`Dataset::select`] asks for them.
    pub fn open_with(path: &Path, options: &DataOptions) -> Result<Self> {
        let data = Self::open_for(path, options, &ModelConfig::default())?;
        Ok(Self { knows_model: false, ..data })
    }

    /// Like [`Dataset::open_with`], but what the model says about its data completes the options.
    pub fn open_for(path: &Path, given: &DataOptions, config: &ModelConfig) -> Result<Self> {
        let none = ModelConfig::default();
        let data = Self::read(path, given, if given.use_model_config { config } else { &none })?;
        data.check_flags_apply()?;
        Ok(data)
    }

    /// Opens other data with the same options and order of columns, and the same numbers for the classes even if some
    /// are missing there.
    pub fn open_alike(&self, path: &Path) -> Result<Self> {
        let other = Self::read(path, &self.given, &self.model_config())?;
        Ok(Self { observer: self.observer.clone(), knows_model: self.knows_model, ..other })
    }

    /// Reads the data again for a model, if it was opened without one. `config` is called only then.
    pub fn for_model(&self, config: impl FnOnce() -> Result<ModelConfig>) -> Result<Self> {
        let needs_none = self.kind == Kind::Arrays && !self.found.has_byte_arrays;
        let can_reopen = |path: &&PathBuf| self.rows.is_none() && (path.is_file() || path.is_dir());
        let is_settled = self.knows_model || needs_none || !self.given.use_model_config;
        let Some(path) = self.files().first().filter(|path| !is_settled && can_reopen(path)) else {
            return Ok(self.clone());
        };
        let config = config()?;
        if config.is_empty() {
            return Ok(self.clone());
        }
        let again = Self::read(path, &self.given, &config)?;
        Ok(Self { observer: self.observer.clone(), ..again }.predicting_next_token(self.predicts_next_token))
    }

    /// Returns the data as it is read for scoring a model that trains on `training`.
    pub fn matched_to(&self, training: &Self) -> Result<Self> {
        let matched = self.for_model(|| Ok(training.model_config()))?;
        Ok(Self { ignores_labels: training.ignores_labels && matched.classes().is_some(), ..matched })
    }

    fn read(path: &Path, given: &DataOptions, config: &ModelConfig) -> Result<Self> {
        let origin = path.display().to_string();
        let is_same_kind =
            |stored: &&Preprocessing| formats::kind_of(path, given).is_ok_and(|kind| kind == stored.kind);
        let stored = config.preprocessing.as_ref().filter(is_same_kind);
        // Starting afresh is how a folder's stored switches are turned off.
        let restates_reading = given.pixel_range.is_some() || given.tokenizer.is_some();
        let starts_afresh = config.is_from_checkpoint && restates_reading;
        let options = match stored.filter(|stored| !starts_afresh && !stored.is_replaced_by(given)) {
            Some(stored) => stored.complete(given, !formats::is_plain_text(path)),
            None => given.clone(),
        };
        ensure!(
            options.tokenizer.is_some() || stored.is_none_or(|stored| !stored.has_tokenizer),
            "{origin}: the model takes tokenized text; name its tokenizer.json with --tokenizer"
        );
        options.check()?;
        let config = match &options.tokenizer {
            _ if !options.use_model_config => config.clone().without_files(),
            Some(tokenizer) if given.tokenizer.is_some() => {
                config.clone().completed_by(&ModelConfig::beside(tokenizer)?)
            }
            _ => config.clone(),
        };
        let request = Request { given, options: &options, config: &config, stored };
        let (kind, mut found) = formats::read(path, &request).map_err(|error| anyhow!("{origin}: {error:#}"))?;
        found.files.insert(0, path.to_owned());
        if let Some(Classes { names, source, .. }) = &found.classes {
            let whence = match source {
                ClassSource::Sorted => Some("sorted"),
                ClassSource::Config => Some("as in config.json"),
                ClassSource::Given | ClassSource::Stored => None,
            };
            let notice = |whence| format!("its classes, from 0 on and {whence}, are {}", listed(names));
            found.notices.extend(whence.map(notice));
        }
        found.notices.iter_mut().for_each(|text| *text = format!("{origin}: {text}"));
        let data = Self::new(&origin, kind, found, options);
        Ok(Self { given: Arc::new(given.clone()), config: Arc::new(config), knows_model: true, ..data })
    }

    /// Refuses a flag that is for another kind of data, and so would do nothing.
    fn check_flags_apply(&self) -> Result<()> {
        let given = &self.given;
        let image_flag = match self.kind {
            Kind::Images => None,
            Kind::Arrays if self.found.has_byte_arrays => given.geometry_flag(),
            Kind::Arrays | Kind::Table => given.image_flag(),
        };
        let has_tokens = self.kind == Kind::Arrays || self.is_text();
        let misplaced = [
            (image_flag, "images"),
            (given.table_flag().filter(|_| self.kind != Kind::Table), "tables"),
            ((!given.classes.is_empty() && self.found.classes.is_none()).then_some("--classes"), "named classes"),
            ((given.next_token && !has_tokens).then_some("--next-token"), "arrays of tokens or text with --tokenizer"),
        ];
        match misplaced.into_iter().find_map(|(flag, kind)| flag.zip(Some(kind))) {
            Some((flag, kind)) => bail!("{}: {flag} is for {kind}, and this data has none", self.origin),
            None => Ok(()),
        }
    }

    /// Returns how the data is read, for later commands. `None` if that needed no settings.
    pub fn preprocessing(&self) -> Option<Preprocessing> {
        let has_settings = self.kind == Kind::Table || self.options.image_flag().is_some() || self.classes().is_some();
        let classes = self.classes().cloned().or_else(|| self.config.stored_classes());
        has_settings.then(|| Preprocessing::new(self.kind, &self.options, &self.found, classes.as_ref()))
    }

    /// Returns what a model says about its data once it has been trained or calibrated on this.
    pub fn model_config(&self) -> ModelConfig {
        let mut config = ModelConfig::clone(&self.config);
        if let Some(own) = self.preprocessing() {
            config.preprocessing = Some(own);
            config.is_from_checkpoint = false;
        }
        config
    }

    fn new(origin: &str, kind: Kind, found: Found, options: DataOptions) -> Self {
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
            observer: None,
        }
    }

    pub fn from_arrays(arrays: Vec<(String, Tensor)>) -> Self {
        let arrays = arrays.into_iter().map(|(name, tensor)| Named::new(&name, Ok(Array::Loaded(tensor))));
        Self::new("the data", Kind::Arrays, Found::new(Arrays::in_memory(arrays.collect())), DataOptions::default())
    }

    /// Whether it holds texts for a tokenizer.
    pub fn is_text(&self) -> bool {
        self.options.tokenizer.is_some() && self.kind == Kind::Table
    }

    /// Returns the names behind its labels, if they have any.
    pub fn classes(&self) -> Option<&Classes> {
        self.found.classes.as_ref().filter(|_| !self.ignores_labels)
    }

    /// Whether its labels may rest on a guess, which [`Dataset::label_guess`] then describes.
    pub fn may_guess_labels(&self) -> bool {
        self.found.answer_columns.as_ref().is_some_and(|columns| columns.may_be_features)
    }

    /// Returns the column that is taken for the labels beside these inputs, if only its values suggest that.
    pub fn label_guess(&self, inputs: &[ValueInfo]) -> Option<LabelGuess> {
        self.reading(|reading| self.found.contents.label_guess(&self.without_derived(inputs), reading))
    }

    /// Returns the data without its [`labels`](Dataset::labels) and classes, for a job that does not train on them.
    pub fn ignoring_labels(&self) -> Self {
        Self { ignores_labels: true, ..self.clone() }
    }

    /// `hear` learns how the data is prepared for a model, once that is known.
    pub fn with_observer(self, hear: Box<dyn Fn(&str) + Send + Sync>) -> Self {
        Self { observer: Some(Arc::new(Observer { hear, told: Mutex::default() })), ..self }
    }

    /// For a language model, whose labels a text then holds. It changes the count, so it comes before any split.
    pub fn predicting_next_token(&self, predicts: bool) -> Self {
        Self { predicts_next_token: self.predicts_next_token || predicts, ..self.clone() }
    }

    /// For outputs that will be joined: every batch of text is as long as the longest sample. A causal model does not
    /// see the padding after a text.
    pub fn padded_alike(&self, is_causal: bool) -> Self {
        Self { pads_alike: true, is_causal, ..self.clone() }
    }

    /// The path that was named, and the files that were read with it, but for images.
    pub fn files(&self) -> &[PathBuf] {
        &self.found.files
    }

    /// What was decided in reading it.
    pub fn notices(&self) -> &[String] {
        &self.found.notices
    }

    /// Draws `chosen` of its samples at random, and returns them and the rest, each in the file's order. There is a
    /// key for each sample, and each key has the same share in both parts.
    pub fn split(&self, keys: &[impl Ord], chosen: usize, seed: u64) -> [Self; 2] {
        draw(keys, chosen, seed).map(|rows: Vec<usize>| self.subset(&rows))
    }

    /// Returns these of its samples, in the file's order.
    pub fn subset(&self, rows: &[usize]) -> Self {
        let mut rows: Vec<usize> = rows.iter().map(|&row| self.rows.as_ref().map_or(row, |own| own[row])).collect();
        rows.sort_unstable();
        Self { rows: Some(rows.into()), ..self.clone() }
    }

    /// At most so many of its `count` samples, and the same ones each time.
    pub fn sample(&self, count: usize, most: usize) -> Self {
        let [chosen, _] = self.split(&vec![(); count], most, 0);
        chosen
    }

    /// Tells its observer, unless that has heard it before.
    pub fn tell(&self, text: String) {
        let is_new = |observer: &&Arc<Observer>| {
            observer.told.lock().unwrap_or_else(PoisonError::into_inner).insert(text.clone())
        };

        if let Some(observer) = self.observer.as_ref().filter(is_new) {
            (observer.hear)(&format!("{}: {text}", self.origin));
        }
    }

    fn reading<T>(&self, read: impl FnOnce(&Reading) -> T) -> T {
        read(&Reading {
            options: &self.options,
            config: &self.config,
            predicts_next_token: self.predicts_next_token,
            is_causal: self.is_causal || self.predicts_next_token,
            pads_alike: self.pads_alike,
            tell: &|text| self.tell(text),
        })
    }

    fn without_derived(&self, inputs: &[ValueInfo]) -> Vec<ValueInfo> {
        let is_read = |input: &&ValueInfo| !is_derivable(input) || self.found.contents.named(&input.name).is_some();
        inputs.iter().filter(is_read).cloned().collect()
    }

    /// Whether it has `labels` or a `target` beside the model's own inputs, even ones that cannot be read. Their names
    /// start with `prefix`.
    pub fn answers(&self, inputs: &[ValueInfo], prefix: &str) -> Option<&'static str> {
        self.reading(|reading| self.found.contents.answers(&self.without_derived(inputs), prefix, reading))
    }

    /// Finds an array for each input, and ignores the rest. Checks rank, every fixed size but the first, and that types
    /// [`conform`](crate::conform).
    pub fn select(&self, inputs: &[ValueInfo]) -> Result<Samples> {
        let select = |read: Vec<ValueInfo>| {
            let columns = self.reading(|reading| self.found.contents.columns(&read, reading));
            let named = read
                .into_iter()
                .map(|input| input.name)
                .zip(columns.map_err(|error| anyhow!("{}: {error:#}", self.origin))?);
            Ok(Samples::new(self.origin.clone(), named.collect(), inputs, self.rows.clone()))
        };
        let read = self.without_derived(inputs);
        let mask = helping_mask(inputs).filter(|_| read.len() < inputs.len());
        mask.and_then(|mask| select([&read[..], &[mask]].concat()).ok()).map_or_else(|| select(read), Ok)
    }

    /// Its class labels in whatever shape they have, if it has any that can be read.
    pub fn labels(&self, inputs: &[ValueInfo]) -> Option<Samples> {
        if self.ignores_labels {
            return None;
        }
        let labels = ValueInfo { shape: None, ..ValueInfo::new(LABELS, DType::Int64, []) };
        let all = self.select(&[inputs, &[labels]].concat()).ok()?;
        all.count().is_ok().then(|| all.only(LABELS))
    }

    /// The whole array of this name, if it has one.
    pub fn array(&self, name: &str) -> Result<Option<Tensor>> {
        let load = |named: Named| named.array()?.load();
        let loaded = self.found.contents.named(name).map(load).transpose();
        loaded.with_context(|| format!("{}: cannot read the array '{name}'", self.origin))
    }

    /// One for each of these samples of it, if it has a `sample_weight`.
    pub fn sample_weights(&self, samples: &Samples) -> Result<Option<Vec<f32>>> {
        let Some(array) = self.array(SAMPLE_WEIGHT)? else { return Ok(None) };
        let count = samples.count()?;
        let whole = samples.count_in_file()?;
        let weights = checked_weights(&array, whole).with_context(|| self.origin.clone())?;
        ensure!(weights.iter().any(|&weight| weight > 0.0), "{}: every '{SAMPLE_WEIGHT}' is 0", self.origin);
        Ok(Some((0..count).map(|row| weights[samples.row_in_file(row)]).collect()))
    }
}
