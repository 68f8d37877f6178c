//! The folders that Hugging Face's Optimum exports: one model, or an encoder with its decoders.

use std::path::Path;

use anyhow::{Result, ensure};

/// The file that describes the model.
pub const CONFIG: &str = "config.json";
const MODEL: &str = "model.onnx";
const ENCODER: &str = "encoder_model.onnx";
/// The forms of a decoder. The first two can read a text from its start.
const DECODERS: [&str; 3] = [
    "decoder_model.onnx",
    "decoder_model_merged.onnx",
    "decoder_with_past_model.onnx",
];

/// Whether a folder has any file that only such a folder has, however sound it is otherwise.
pub fn is_in(folder: &Path) -> bool {
    let has = |name: &str| folder.join(name).symlink_metadata().is_ok();
    has(ENCODER) || has(MODEL) && has(CONFIG)
}

/// Returns the names of a folder's models: its only one, or its encoder and then its decoders.
pub fn model_names(folder: &Path) -> Result<Vec<&'static str>> {
    let has = |name: &&str| folder.join(name).symlink_metadata().is_ok();
    if !has(&ENCODER) {
        return Ok(vec![MODEL]);
    }
    ensure!(
        DECODERS[..2].iter().any(has),
        "it has {ENCODER}, but neither {} nor {}; add one, or name the encoder's file to work on \
         that alone",
        DECODERS[0],
        DECODERS[1]
    );
    Ok([ENCODER].into_iter().chain(DECODERS).filter(has).collect())
}
