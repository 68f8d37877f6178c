//! What a data file holds, and how it is matched to a graph's inputs.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, anyhow, bail};
use qat_graph::{Tensor, ValueInfo};

use crate::DataOptions;
use crate::array::{Array, Named};
use crate::classes::listed;
use crate::formats::{self, Contents, Found};
use crate::matching::{LABELS, TARGET, assign, spare_answer};
use crate::samples::Samples;
use crate::shuffle::shuffled;

/// Clones share the data.
#[derive(Clone, Debug)]
pub struct Dataset {
    /// What errors call the data.
    origin: Arc<str>,
    found: Arc<Found>,
    options: Arc<DataOptions>,
    /// The samples that belong to it, if not all do.
    rows: Option<Arc<[usize]>>,
}

impl Dataset {
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_with(path, &DataOptions::default())
    }

    /// Labels that are absent, and arrays that cannot be read, are errors only when [`Dataset::select`] asks for them.
    pub fn open_with(path: &Path, options: &DataOptions) -> Result<Self> {
        options.check()?;
        let data = Self::read(path, options.clone(), None)?;
        let (for_images, for_tables) =
            (options.image_flag().zip(Some("images")), options.table_flag().zip(Some("tables")));
        let for_names =
            (!options.classes.is_empty() && data.found.classes.is_empty()).then_some(("--classes", "named classes"));
        let misplaced = match data.found.contents {
            Contents::Named(_) => for_images.or(for_tables),
            Contents::Images(_) => for_tables,
            Contents::Table(_) => for_images,
        };
        match misplaced.or(for_names) {
            Some((flag, kind)) => bail!("{}: {flag} is for {kind}, and this data has none", data.origin),
            None => Ok(data),
        }
    }

    /// With the same options and order of columns, and the same numbers for the classes even if some are missing there.
    pub fn open_alike(&self, path: &Path) -> Result<Self> {
        let options = DataOptions { classes: self.found.classes.clone(), ..DataOptions::clone(&self.options) };
        Self::read(path, options, Some(&self.found.contents))
    }

    fn read(path: &Path, options: DataOptions, like: Option<&Contents>) -> Result<Self> {
        let origin: Arc<str> = path.display().to_string().into();
        let mut found = formats::read(path, &options).map_err(|error| anyhow!("{origin}: {error:#}"))?;
        found.files.insert(0, path.to_owned());
        if let (Contents::Table(table), Some(Contents::Table(first))) = (&mut found.contents, like) {
            table.order_like(first);
        }
        if !found.classes.is_empty() && options.classes.is_empty() {
            found
                .notices
                .push(format!("its classes, from 0 on, are {}; --classes gives another order", listed(&found.classes)));
        }
        found.notices.iter_mut().for_each(|text| *text = format!("{origin}: {text}"));
        Ok(Self { origin, found: Arc::new(found), options: Arc::new(options), rows: None })
    }

    pub fn from_arrays(arrays: Vec<(String, Tensor)>) -> Self {
        let arrays = arrays.into_iter().map(|(name, tensor)| Named::new(&name, Ok(Array::Loaded(tensor)))).collect();
        Self {
            origin: "the data".into(),
            found: Arc::new(Contents::Named(arrays).into()),
            options: Arc::default(),
            rows: None,
        }
    }

    /// The path that was named, and the files that were read with it, but for images.
    pub fn files(&self) -> &[PathBuf] {
        &self.found.files
    }

    /// What was decided in reading it.
    pub fn notices(&self) -> &[String] {
        &self.found.notices
    }

    /// Draws `chosen` of its `count` samples at random, and returns them and the rest, each in the file's order.
    pub fn split(&self, count: usize, chosen: usize, seed: u64) -> [Self; 2] {
        // No epoch has this number, so the draw is unrelated to the order of training.
        let order = shuffled(count, seed, u64::MAX);
        <[_; 2]>::from(order.split_at(chosen.min(count))).map(|rows| {
            let mut rows: Vec<usize> = rows.iter().map(|&row| self.rows.as_ref().map_or(row, |own| own[row])).collect();
            rows.sort_unstable();
            Self { rows: Some(rows.into()), ..self.clone() }
        })
    }

    /// At most so many of its `count` samples, and the same ones each time.
    pub fn sample(&self, count: usize, most: usize) -> Self {
        let [chosen, _] = self.split(count, most, 0);
        chosen
    }

    /// Whether it has `labels` or a `target` beside the model's own inputs, even ones that cannot be read. Their names
    /// start with `prefix`.
    pub fn answers(&self, inputs: &[ValueInfo], prefix: &str) -> Option<&'static str> {
        let among = |arrays: &[Named]| {
            let is_there = |noun: &&str| arrays.iter().any(|array| array.name == format!("{prefix}{noun}"));
            [LABELS, TARGET].into_iter().find(is_there).or_else(|| spare_answer(arrays, inputs))
        };
        match &self.found.contents {
            Contents::Named(arrays) => among(arrays),
            Contents::Images(images) => (images.labels.array().is_ok() || self.files().len() > 1).then_some(LABELS),
            Contents::Table(table) => among(&table.arrays_for(inputs, &self.options).ok()?),
        }
    }

    /// Finds an array for each input, and ignores the rest. Checks rank, every fixed size but the first, and that types
    /// [`conform`](crate::conform).
    pub fn select(&self, inputs: &[ValueInfo]) -> Result<Samples> {
        let among = |arrays: &[Named]| Ok(assign(arrays, inputs)?.into_iter().map(|(_, column)| column).collect());
        let columns = match &self.found.contents {
            Contents::Named(arrays) => among(arrays),
            Contents::Images(images) => images.columns(inputs, &self.options),
            Contents::Table(table) => table.arrays_for(inputs, &self.options).and_then(|arrays| among(&arrays)),
        };
        let columns = columns.map_err(|error| anyhow!("{}: {error:#}", self.origin))?;
        Ok(Samples { origin: self.origin.clone(), columns, rows: self.rows.clone() })
    }
}
