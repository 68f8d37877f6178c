//! Opens data with the settings that its flags, its model and the model's earlier data give.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, anyhow, bail, ensure};

use super::Dataset;
use crate::classes::{ClassSource, Classes, listed};
use crate::contents::{Kind, Request};
use crate::formats;
use crate::model_config::ModelConfig;
use crate::options::DataOptions;
use crate::preprocessing::Preprocessing;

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
}
