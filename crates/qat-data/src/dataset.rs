//! What a data file holds, and how it is matched to a graph's inputs.

use std::collections::HashSet;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, anyhow, bail, ensure};
use qat_graph::{DType, Tensor, ValueInfo};

use crate::array::{Array, Named};
use crate::classes::listed;
use crate::contents::{Found, Kind, Reading};
use crate::derived::{helping_mask, is_derivable};
use crate::matching::{LABELS, SAMPLE_WEIGHT, checked_weights};
use crate::samples::Samples;
use crate::shuffle::shuffled;
use crate::{DataOptions, Preprocessing, formats};

/// Clones share the data.
#[derive(Clone, Debug)]
pub struct Dataset {
    /// What errors call the data.
    origin: Arc<str>,
    kind: Kind,
    found: Arc<Found>,
    options: Arc<DataOptions>,
    /// The samples that belong to it, if not all do.
    rows: Option<Arc<[usize]>>,
    predicts_next_token: bool,
    pads_alike: bool,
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
        Self::open_as_before(path, options, None)
    }

    /// What is stored for data of this kind completes the options.
    pub fn open_as_before(path: &Path, given: &DataOptions, stored: Option<&Preprocessing>) -> Result<Self> {
        let stored = stored.filter(|stored| formats::kind_of(path, given).is_ok_and(|kind| kind == stored.kind));
        let options =
            stored.map_or_else(|| given.clone(), |stored| stored.complete(given, !formats::is_plain_text(path)));
        options.check()?;
        let data = Self::read(path, options, stored.map_or(&[], |stored| &stored.column_order))?;
        let (for_images, for_tables) = (given.image_flag().zip(Some("images")), given.table_flag().zip(Some("tables")));
        let for_names =
            (!given.classes.is_empty() && data.found.classes.is_empty()).then_some(("--classes", "named classes"));
        let misplaced = match data.kind {
            Kind::Arrays => for_images.or(for_tables),
            Kind::Images => for_tables,
            Kind::Table => for_images,
        };
        match misplaced.or(for_names) {
            Some((flag, kind)) => bail!("{}: {flag} is for {kind}, and this data has none", data.origin),
            None => Ok(data),
        }
    }

    /// With the same options and order of columns, and the same numbers for the classes even if some are missing there.
    pub fn open_alike(&self, path: &Path) -> Result<Self> {
        let other = Self::read(path, self.options_with_classes(), &self.found.column_order)?;
        Ok(Self { observer: self.observer.clone(), ..other })
    }

    fn options_with_classes(&self) -> DataOptions {
        DataOptions { classes: self.found.classes.clone(), ..DataOptions::clone(&self.options) }
    }

    /// `None` for arrays, which need none.
    pub fn preprocessing(&self) -> Option<Preprocessing> {
        let make = || Preprocessing::new(self.kind, self.options_with_classes(), self.found.column_order.clone());
        (self.kind != Kind::Arrays).then(make)
    }

    fn read(path: &Path, options: DataOptions, column_order: &[String]) -> Result<Self> {
        let origin = path.display().to_string();
        let (kind, mut found) =
            formats::read(path, &options, column_order).map_err(|error| anyhow!("{origin}: {error:#}"))?;
        found.files.insert(0, path.to_owned());
        if !found.classes.is_empty() && options.classes.is_empty() {
            found
                .notices
                .push(format!("its classes, from 0 on, are {}; --classes gives another order", listed(&found.classes)));
        }
        found.notices.iter_mut().for_each(|text| *text = format!("{origin}: {text}"));
        Ok(Self::new(&origin, kind, found, options))
    }

    fn new(origin: &str, kind: Kind, found: Found, options: DataOptions) -> Self {
        Self {
            origin: origin.into(),
            kind,
            found: Arc::new(found),
            predicts_next_token: options.next_token,
            options: Arc::new(options),
            rows: None,
            pads_alike: false,
            observer: None,
        }
    }

    pub fn from_arrays(arrays: Vec<(String, Tensor)>) -> Self {
        let arrays = arrays.into_iter().map(|(name, tensor)| Named::new(&name, Ok(Array::Loaded(tensor))));
        Self::new("the data", Kind::Arrays, Found::new(arrays.collect::<Vec<_>>()), DataOptions::default())
    }

    /// `hear` learns how the data is prepared for a model, once that is known.
    pub fn with_observer(self, hear: Box<dyn Fn(&str) + Send + Sync>) -> Self {
        Self { observer: Some(Arc::new(Observer { hear, told: Mutex::default() })), ..self }
    }

    /// For a language model, whose labels a text then holds. It changes the count, so it comes before any split.
    pub fn predicting_next_token(&self, predicts: bool) -> Self {
        Self { predicts_next_token: self.predicts_next_token || predicts, ..self.clone() }
    }

    /// For outputs that will be joined: every batch of text is as long as the longest sample.
    pub fn padded_alike(&self) -> Self {
        Self { pads_alike: true, ..self.clone() }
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
        let (count, chosen) = (keys.len(), chosen.min(keys.len()));
        // No epoch has this number, so the draw is unrelated to the order of training.
        let mut order = shuffled(count, seed, u64::MAX);
        order.sort_by_key(|&row| &keys[row]);
        let (mut parts, mut taken) = ([Vec::new(), Vec::new()], 0);
        for group in order.chunk_by(|&a, &b| keys[a] == keys[b]) {
            taken += group.len();
            let due = (taken as u128 * chosen as u128 + count as u128 / 2) / count as u128;
            let (drawn, rest) = group.split_at(due as usize - parts[0].len());
            parts[0].extend(drawn);
            parts[1].extend(rest);
        }
        parts.map(|rows: Vec<usize>| {
            let mut rows: Vec<usize> = rows.iter().map(|&row| self.rows.as_ref().map_or(row, |own| own[row])).collect();
            rows.sort_unstable();
            Self { rows: Some(rows.into()), ..self.clone() }
        })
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
        let Self { predicts_next_token, pads_alike, .. } = *self;
        read(&Reading { options: &self.options, predicts_next_token, pads_alike, tell: &|text| self.tell(text) })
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
        let (count, whole) = (samples.count()?, samples.count_in_file()?);
        let weights = checked_weights(&array, whole).with_context(|| self.origin.clone())?;
        ensure!(weights.iter().any(|&weight| weight > 0.0), "{}: every '{SAMPLE_WEIGHT}' is 0", self.origin);
        Ok(Some((0..count).map(|row| weights[samples.row_in_file(row)]).collect()))
    }
}
