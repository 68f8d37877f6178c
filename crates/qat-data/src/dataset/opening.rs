//! Opens data with the settings that the user, its model and the model's earlier data give.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use qat_base::{ErrorKind, WithKind};

use super::Dataset;
use crate::classes::{ClassSource, Classes, listed};
use crate::contents::Found;
use crate::formats;
use crate::model_config::ModelConfig;
use crate::options::DataOptions;
use crate::preprocessing::{DataKind, Preprocessing};
use crate::request::Request;

impl Dataset {
    /// Opens a file or a folder with the default options.
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_with(path, &DataOptions::default())
    }

    /// Opens a file or a folder. Labels that are absent, and arrays that cannot be read, are errors
    /// only when [`Dataset::select`] asks for them.
    pub fn open_with(path: &Path, options: &DataOptions) -> Result<Self> {
        let data = Self::open_for(path, options, &ModelConfig::default())?;
        Ok(Self {
            knows_model: false,
            ..data
        })
    }

    /// Like [`Dataset::open_with`], but what the model says about its data completes the options.
    pub fn open_for(path: &Path, given: &DataOptions, config: &ModelConfig) -> Result<Self> {
        let none = ModelConfig::default();
        let data = Self::read(
            path,
            given,
            if given.use_model_config {
                config
            } else {
                &none
            },
        )?;
        data.check_options_apply()?;
        Ok(data)
    }

    /// Opens other data with the same options and order of columns, and the same numbers for the
    /// classes even if some are missing there.
    pub fn open_alike(&self, path: &Path) -> Result<Self> {
        let other = Self::read(path, &self.given, &self.model_config())?;
        Ok(Self {
            observer: self.observer.clone(),
            metric: self.metric.clone(),
            knows_model: self.knows_model,
            ..other
        })
    }

    /// Reads the data again for a model, if it was opened without one. `config` is called only
    /// then.
    pub fn for_model(&self, config: impl FnOnce() -> Result<ModelConfig>) -> Result<Self> {
        let needs_none = self.kind == DataKind::Arrays && !self.found.has_byte_arrays;
        let is_settled = self.knows_model || needs_none || !self.given.use_model_config;
        let Some(path) = self.files().first() else {
            return Ok(self.clone());
        };
        if is_settled || self.rows.is_some() || !(path.is_file() || path.is_dir()) {
            return Ok(self.clone());
        }
        let config = config()?;
        if config.is_empty() {
            return Ok(self.clone());
        }
        let again = Self::read(path, &self.given, &config)?;
        Ok(Self {
            observer: self.observer.clone(),
            metric: self.metric.clone(),
            ..again
        }
        .predicting_next_token(self.predicts_next_token))
    }

    /// Returns the data as it is read for scoring a model that trains on `training`.
    pub fn matched_to(&self, training: &Self) -> Result<Self> {
        let matched = self.for_model(|| Ok(training.model_config()))?;
        Ok(Self {
            ignores_labels: training.ignores_labels && matched.classes().is_some(),
            ..matched.writing_like(&training.config)
        })
    }

    fn read(path: &Path, given: &DataOptions, config: &ModelConfig) -> Result<Self> {
        let origin = path.display().to_string();
        let is_same_kind = |stored: &&Preprocessing| {
            formats::kind_of(path, given, config).is_ok_and(|kind| kind == stored.kind)
        };
        let stored = config.preprocessing.as_ref().filter(is_same_kind);
        // Starting afresh is how a folder's stored switches are turned off.
        let restates_reading = given.pixel_range.is_some() || given.tokenizer.is_some();
        let starts_afresh = config.is_from_checkpoint && restates_reading;
        let mut options = match stored {
            Some(stored) if !starts_afresh && !stored.is_replaced_by(given) => {
                stored.complete(given, path)
            }
            _ => given.clone(),
        };
        if options.tokenizer.is_none()
            && let Some(tokenizer) = &config.default_tokenizer
            && formats::kind_of(path, given, config).is_ok_and(|kind| kind == DataKind::Table)
        {
            ensure!(
                tokenizer.exists(),
                ErrorKind::InvalidModel.error(format!(
                    "{origin}: the model's folder has no tokenizer, as {} does not exist; put it \
                     there, or name one with `tokenizer`",
                    tokenizer.display()
                ))
            );
            options.tokenizer = Some(tokenizer.clone());
        }
        if options.tokenizer.is_none() && stored.is_some_and(|stored| stored.has_tokenizer) {
            bail!(ErrorKind::InvalidOption.error(format!(
                "{origin}: the model takes tokenized text; name its tokenizer.json with \
                 `tokenizer`"
            )));
        }
        options.check()?;
        let config = if !options.use_model_config {
            config.clone().without_files()
        } else if let Some(tokenizer) = &given.tokenizer {
            config
                .clone()
                .completed_by(&ModelConfig::beside(tokenizer)?)
        } else {
            config.clone()
        };
        let request = Request {
            given,
            options: &options,
            config: &config,
            stored,
        };
        let (kind, mut found) = formats::read(path, &request)
            .with_context(|| origin.clone())
            .with_kind(ErrorKind::InvalidData)?;
        found.files.insert(0, path.to_owned());
        found.notices.extend(class_order_notice(&found));
        for notice in &mut found.notices {
            *notice = format!("{origin}: {notice}");
        }
        let data = Self::new(&origin, kind, found, options);
        Ok(Self {
            given: Arc::new(given.clone()),
            config: Arc::new(config),
            knows_model: true,
            ..data
        })
    }

    /// Refuses an option that is for another kind of data, and so would do nothing.
    fn check_options_apply(&self) -> Result<()> {
        let given = &self.given;
        let refuse = |option: &str, kind: &str| {
            let message = format!(
                "{}: {option} is for {kind}, and this data has none",
                self.origin
            );
            Err(ErrorKind::InvalidOption.error(message))
        };
        let image_option = match self.kind {
            DataKind::Images => None,
            DataKind::Arrays if self.found.has_byte_arrays => given.geometry_option(),
            DataKind::Arrays | DataKind::Table | DataKind::Audio => given.image_option(),
        };
        if let Some(option) = image_option {
            let kind = if self.kind == DataKind::Table {
                "images, which a table must name and have in its folder or one directly below"
            } else {
                "images"
            };
            return refuse(option, kind);
        }
        if self.kind != DataKind::Table
            && self.found.answer_columns.is_none()
            && let Some(option) = given.table_option()
        {
            return refuse(option, "tables");
        }
        if !given.classes.is_empty() && self.found.classes.is_none() {
            return refuse("`classes`", "named classes");
        }
        if given.next_token && self.kind != DataKind::Arrays && !self.is_text() {
            return refuse("`next_token`", "arrays of tokens or text with `tokenizer`");
        }
        Ok(())
    }

    /// Returns how the data is read, for later commands, or `None` if that needed no settings.
    pub fn preprocessing(&self) -> Option<Preprocessing> {
        // A void label alone is not worth losing how the model's images or texts are read.
        let stored = self.config.preprocessing.as_ref();
        let keeps_void_labels = !self.options.ignored_labels.is_empty()
            && stored.is_none_or(|stored| stored.kind == self.kind);
        let has_settings = self.kind == DataKind::Table
            || keeps_void_labels
            || self.found.answer_columns.is_some()
            || self.options.image_option().is_some()
            || self.classes().is_some();
        if !has_settings {
            return None;
        }
        let classes = self
            .classes()
            .cloned()
            .or_else(|| self.config.stored_classes());
        let mut preprocessing = Preprocessing::new(self.kind, &self.options, classes.as_ref());
        preprocessing.column_order = self.found.column_order.clone();
        preprocessing.answer_columns = self.found.answer_columns.clone();
        preprocessing.tokenizer_settings = self.found.tokenizer_settings.clone();
        Some(preprocessing)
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

/// Tells the order of the classes, unless the user gave it now or before.
fn class_order_notice(found: &Found) -> Option<String> {
    let Classes { names, source, .. } = found.classes.as_ref()?;
    let order = match source {
        ClassSource::Sorted => "sorted",
        ClassSource::Config => "as in config.json",
        ClassSource::Given | ClassSource::Stored => return None,
    };
    Some(format!(
        "its classes, from 0 on and {order}, are {}",
        listed(names)
    ))
}
