//! Helps with writing a model: where it may go, and how large it will be.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use qat_graph::Model;
use qat_passes::analysis::AnalyzedModel;

/// Refuses a place for a model where it, or its external data, would replace one of these files.
pub fn ensure_not_input(out: &Path, inputs: &[PathBuf]) -> Result<()> {
    for written in [out, &out.with_added_extension("data")] {
        for input in inputs {
            qat_store::ensure_distinct(written, input)?;
        }
    }
    Ok(())
}

/// Returns the bytes that a model takes at this path, with its external data.
pub fn file_size(model: &Model, path: &Path) -> Result<u64> {
    let data_name = format!(
        "{}.data",
        path.file_name().unwrap_or_default().to_string_lossy()
    );
    let encoded = qat_onnx::encode_in_pieces(model, &data_name)?;
    Ok(encoded
        .model
        .iter()
        .chain(encoded.data.iter().flatten())
        .map(|piece| piece.len() as u64)
        .sum())
}

/// Returns the bytes that a model took in the `files` that it was read from, or would take in one.
pub fn input_size(model: &Model, files: &[PathBuf]) -> Result<u64> {
    let sizes = files.iter().map(|file| Some(file.metadata().ok()?.len()));
    match sizes.sum() {
        Some(0) | None => file_size(model, Path::new("")),
        Some(bytes) => Ok(bytes),
    }
}

/// Returns the [size](file_size) that a QDQ model has if all its quantized weights are stored as
/// integers.
pub fn folded_size(model: &AnalyzedModel, path: &Path) -> Result<u64> {
    file_size(&model.fold_weights()?, path)
}

/// Returns the model as one file would hold it.
pub fn model_bytes(model: &Model) -> Result<Vec<u8>> {
    let encoded = qat_onnx::encode(model, "")?;
    ensure!(
        encoded.data.is_none(),
        "the model keeps tensors in a second file, so it can only be saved"
    );
    Ok(encoded.model)
}
