//! The data of a model whose answer is a text.

use std::sync::Arc;

use anyhow::{Context, Result};
use qat_base::{ErrorKind, WithKind};
use qat_graph::ValueInfo;

use super::Dataset;
use crate::contents::Found;
use crate::model_config::ModelConfig;
use crate::preprocessing::DataKind;
use crate::samples::Samples;
use crate::text_output::{Target, TextModel, TextOutput, WithTargets};

impl Dataset {
    /// Whether it holds recordings.
    pub fn is_audio(&self) -> bool {
        self.kind == DataKind::Audio
    }

    /// Whether it is read for an encoder with a decoder, and does not have the decoder's tokens yet.
    pub fn lacks_decoder_tokens(&self) -> bool {
        matches!(self.config.text_model, Some(TextModel::EncoderDecoder(_)))
            && !self.is_absent
            && self.found.contents.targets().is_none()
    }

    /// Whether it is read for a model that was trained with the CTC loss.
    pub fn is_for_ctc(&self) -> bool {
        matches!(self.config.text_model, Some(TextModel::Ctc(_)))
    }

    /// Returns the data for a model with this configuration, as far as that says how the model
    /// writes text. Arrays are otherwise read without any configuration.
    pub fn writing_like(&self, model: &ModelConfig) -> Self {
        let mut config = ModelConfig::clone(&self.config);
        config.text_model = model.text_model.clone().or(config.text_model);
        config.default_tokenizer = config.default_tokenizer.or(model.default_tokenizer.clone());
        Self {
            config: Arc::new(config),
            ..self.clone()
        }
    }

    /// Returns the names of the model's classes, as the data or the model gives them, or none.
    pub fn class_names(&self) -> Vec<String> {
        let known = self
            .classes()
            .cloned()
            .or_else(|| self.config.stored_classes());
        known.map_or_else(|| self.config.labels(), |classes| classes.names)
    }

    /// Reads how the data's model writes text, if it does.
    pub fn text_output(&self) -> Result<Option<TextOutput>> {
        let tokenizer = self.options.tokenizer.as_deref();
        let tokenizer = tokenizer.or(self.config.default_tokenizer.as_deref());
        let model = self.config.text_model.as_ref();
        model.map(|model| model.open(tokenizer)).transpose()
    }

    /// Returns for each sample the text that a model with these inputs should write, if the data
    /// has that.
    pub fn target_texts(&self, inputs: &[ValueInfo]) -> Result<Vec<Option<String>>> {
        let samples = self.select(inputs)?;
        let contents = &self.found.contents;
        let texts = self.reading(|reading| contents.target_texts(inputs, reading));
        let texts = texts
            .with_context(|| self.origin.clone())
            .with_kind(ErrorKind::InvalidData)?;
        let text_of = |row: usize| texts.get(samples.row_in_file(row))?.clone();
        Ok((0..samples.count()?).map(text_of).collect())
    }

    /// Returns the target of a sample, by its row in the file, if the data has been given targets.
    pub fn target(&self, row_in_file: usize) -> Option<&Target> {
        self.found.contents.targets()?.get(row_in_file)
    }

    /// Returns the data with a target for each of its `samples`. These give `labels` and a decoder's
    /// inputs, in place of any answers that it had.
    pub fn with_targets(
        &self,
        samples: &Samples,
        targets: Vec<Target>,
        output: &TextOutput,
    ) -> Result<Self> {
        let ignores_labels = targets.iter().all(|target| target.is_generated);
        let mut in_file = vec![Target::default(); samples.count_in_file()?];
        for (row, target) in targets.into_iter().enumerate() {
            in_file[samples.row_in_file(row)] = target;
        }
        let (padding, max_length) = match output {
            TextOutput::Tokens(own) => (own.generation.ends[0], own.generation.max_length),
            TextOutput::Letters(own) => (own.blank, usize::MAX),
        };
        let contents = WithTargets {
            inner: self.found.clone(),
            targets: in_file.into(),
            padding,
            max_length,
        };
        let found = Found {
            files: self.found.files.clone(),
            column_order: self.found.column_order.clone(),
            tokenizer_settings: self.found.tokenizer_settings.clone(),
            notices: self.found.notices.clone(),
            ..Found::new(contents)
        };
        Ok(Self {
            found: Arc::new(found),
            knows_model: true,
            ignores_labels,
            ..self.clone()
        })
    }
}
