//! Where a model keeps what it knows about its data: class names, column names and preprocessing.

use std::path::Path;

use anyhow::{Context, Result};
use qat_data::{Dataset, ModelConfig, Preprocessing};
use qat_graph::Model;
use qat_store::{Checkpoint, Folder, Header, ModelFolder};

use crate::source::{ModelSource, names_artifacts};

/// Returns the configuration of a model or an artifact folder, without reading any weights.
///
/// `None` if the path is neither. What is wrong with it is left for the command itself to report.
pub fn of_path(path: &Path) -> Result<Option<ModelConfig>> {
    if names_artifacts(path) {
        return Folder::open(path)
            .ok()
            .map(|folder| of_trained_folder(&folder))
            .transpose();
    }
    let source = ModelSource::from(path);
    // The data would otherwise be refused first, for want of the folder's tokenizer.
    source.folder()?;
    // Reading a pipe would leave nothing of the model.
    let file = source.first_file().filter(|file| file.is_file());
    let Some(Ok(metadata)) = file.map(|file| qat_onnx::read_metadata(&file)) else {
        return Ok(None);
    };
    of_source(&metadata, source)
        .with_context(|| source.describe())
        .map(Some)
}

/// Returns the configuration of a model that was read from `source`.
pub fn of_model(model: &Model, source: ModelSource) -> Result<ModelConfig> {
    of_source(&qat_onnx::metadata(model)?, source).with_context(|| source.describe())
}

/// Returns data as it is read for a model that was read from `source`.
pub fn data_for(data: &Dataset, model: &Model, source: ModelSource) -> Result<Dataset> {
    let data = data.for_model(|| of_model(model, source))?;
    if source.is_encoder_decoder() {
        return Ok(data.writing_like(&of_model(model, source)?));
    }
    Ok(data)
}

/// Returns the configuration in a model's metadata, completed by the files beside `neighbour`.
pub fn of_metadata(metadata: &[(String, String)], neighbour: Option<&Path>) -> Result<ModelConfig> {
    let config = ModelConfig::from_metadata(metadata)?;
    match neighbour {
        Some(file) => config.with_files_beside(file),
        None => Ok(config),
    }
}

/// Does what [`of_metadata`] does, and adds what the layout of the model's folder shows.
fn of_source(metadata: &[(String, String)], source: ModelSource) -> Result<ModelConfig> {
    let config = of_metadata(metadata, source.neighbour().as_deref())?;
    Ok(
        match source.folder()?.filter(ModelFolder::is_from_optimum) {
            Some(folder) => {
                config.in_optimum_folder(&folder.neighbour(), folder.is_encoder_decoder())
            }
            None => config,
        },
    )
}

/// Returns the configuration that `qat-gen` kept with a folder's source model.
pub fn of_folder(folder: &Folder) -> Result<ModelConfig> {
    let metadata = qat_onnx::read_metadata(&folder.source_path()).unwrap_or_default();
    ModelConfig::from_metadata(&metadata).with_context(|| folder.damaged())
}

/// Returns a folder's configuration, with the way in which its training data was read.
fn of_trained_folder(folder: &Folder) -> Result<ModelConfig> {
    let mut config = of_folder(folder)?;
    let header = Checkpoint::load_header(&folder.trained_checkpoint()).unwrap_or_default();
    if header.preprocessing.is_some() && folder.ensure_owns(&header).is_ok() {
        let damaged = || format!("{} is damaged", folder.trained_checkpoint().display());
        config.preprocessing = stored_preprocessing(&header).with_context(damaged)?;
        config.is_from_checkpoint = true;
        if let Some(stored) = &mut config.preprocessing {
            stored.tokenizer = stored.has_tokenizer.then(|| folder.tokenizer());
        }
    }
    Ok(config)
}

fn stored_preprocessing(header: &Header) -> Result<Option<Preprocessing>> {
    Ok(header
        .preprocessing
        .clone()
        .map(serde_json::from_value)
        .transpose()?)
}

/// Writes a configuration into a model's metadata. The user's own entries stay.
pub fn store(model: &mut Model, config: &ModelConfig) -> Result<()> {
    qat_onnx::set_metadata(model, config.to_metadata()?)
}

/// Copies the configuration files beside a model into its metadata, so that they still hold once it
/// has moved.
pub fn take_along(model: &mut Model, source: ModelSource) -> Result<()> {
    let config = of_model(model, source)?;
    store(model, &config)
}

/// Writes into a model's metadata how the data was read on which a checkpoint was trained.
pub fn store_training(model: &mut Model, header: &Header) -> Result<()> {
    let mut config = ModelConfig::default();
    config.preprocessing = stored_preprocessing(header).context("the checkpoint is damaged")?;
    store(model, &config)
}
