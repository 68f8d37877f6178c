//! What a model says about its data: in its metadata, and in the files that Hugging Face keeps
//! beside it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use qat_base::{ErrorKind, WithKind};
use serde_json::{Map, Value};

use crate::classes::{ClassSource, Classes};
use crate::encoding::read_text;
use crate::preprocessing::Preprocessing;
use crate::text_output::TextModel;

/// The file that describes a model.
pub const CONFIG: &str = "config.json";
/// The file that says how images or recordings are prepared.
pub const PREPROCESSOR_CONFIG: &str = "preprocessor_config.json";
/// The file that says how a tokenizer is used.
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
/// The file that names a tokenizer's special tokens.
pub const SPECIAL_TOKENS: &str = "special_tokens_map.json";
/// The file that describes a language model to onnxruntime-genai. Only its section `model` is read.
pub const GENAI_CONFIG: &str = "genai_config.json";
const TOKENIZER: &str = "tokenizer.json";

/// Each file, with the keys of it that bear on reading data. `None` is all of them.
const FILES: [(&str, Option<&[&str]>); 5] = [
    (
        CONFIG,
        Some(&[
            "id2label",
            "pad_token_id",
            "max_position_embeddings",
            "n_positions",
            "model_type",
        ]),
    ),
    (PREPROCESSOR_CONFIG, None),
    (
        TOKENIZER_CONFIG,
        Some(&[
            "pad_token",
            "model_max_length",
            "padding_side",
            "truncation_side",
            "add_prefix_space",
        ]),
    ),
    (SPECIAL_TOKENS, Some(&["pad_token"])),
    (GENAI_CONFIG, Some(&["context_length", "vocab_size"])),
];

/// The keys of an image processor. A `preprocessor_config.json` without any is for something
/// else.
const IMAGE_KEYS: [&str; 7] = [
    "size",
    "crop_size",
    "image_mean",
    "image_std",
    "rescale_factor",
    "do_rescale",
    "do_resize",
];

/// A file's contents lie in a model's metadata under this prefix and its name.
const METADATA_PREFIX: &str = "qat.";
const PREPROCESSING_KEY: &str = "qat.preprocessing";

/// All that is known of the data that a model takes, apart from its inputs' shapes.
///
/// It travels in the model's metadata, so it still holds when the model has left the folder of its
/// configuration files.
#[derive(Clone, Debug, Default)]
pub struct ModelConfig {
    /// How data was read when the model was last trained or quantized.
    pub preprocessing: Option<Preprocessing>,
    /// Whether that comes from an artifact folder's checkpoint, and not from the model.
    pub is_from_checkpoint: bool,
    /// The tokenizer of the model's folder, which reads text unless the user names another. It is
    /// not stored.
    pub(crate) default_tokenizer: Option<PathBuf>,
    /// How the model writes text, if it does. It is not stored either.
    pub(crate) text_model: Option<TextModel>,
    /// The contents of the configuration files, by their names.
    files: BTreeMap<&'static str, Map<String, Value>>,
}

impl ModelConfig {
    /// Reads what [`ModelConfig::to_metadata`] wrote. Other entries are ignored.
    pub fn from_metadata(metadata: &[(String, String)]) -> Result<Self> {
        let mut config = Self::default();
        for (key, json) in metadata {
            let damaged = || format!("the model's metadata '{key}' is damaged; remove that entry");
            if key == PREPROCESSING_KEY {
                config.preprocessing = Some(
                    serde_json::from_str(json)
                        .with_context(damaged)
                        .with_kind(ErrorKind::InvalidModel)?,
                );
            } else if let Some((name, _)) = FILES
                .iter()
                .find(|(name, _)| key.strip_prefix(METADATA_PREFIX) == Some(name))
            {
                config.files.insert(
                    name,
                    serde_json::from_str(json)
                        .with_context(damaged)
                        .with_kind(ErrorKind::InvalidModel)?,
                );
            }
        }
        Ok(config)
    }

    /// Returns the entries that keep this in a model's metadata.
    pub fn to_metadata(&self) -> Result<Vec<(String, String)>> {
        let mut entries = Vec::new();
        if let Some(preprocessing) = &self.preprocessing {
            entries.push((
                PREPROCESSING_KEY.to_owned(),
                serde_json::to_string(preprocessing)?,
            ));
        }
        for (name, contents) in &self.files {
            entries.push((
                format!("{METADATA_PREFIX}{name}"),
                serde_json::to_string(contents)?,
            ));
        }
        Ok(entries)
    }

    /// Adds the configuration files that lie beside a model, unless its metadata has settled what
    /// they would.
    pub fn with_files_beside(mut self, model: &Path) -> Result<Self> {
        let mut beside = Self::beside(model)?;
        if let Some(stored) = &mut self.preprocessing {
            // The model was trained without it.
            if stored.describes_pixels() {
                beside.files.remove(PREPROCESSOR_CONFIG);
            }
            stored.tokenizer =
                find_beside(model, TOKENIZER).filter(|path| stored.was_tokenized_by(path));
        }
        self.default_tokenizer =
            find_beside(model, GENAI_CONFIG).map(|config| config.with_file_name(TOKENIZER));
        self.text_model = is_ctc_model(model).then(|| TextModel::Ctc(model.to_owned()));
        Ok(self.completed_by(&beside))
    }

    /// Completes the configuration of a model that the user has named by its folder, where this file
    /// lies. The folder's tokenizer becomes the default.
    pub fn in_optimum_folder(mut self, file: &Path, has_decoder: bool) -> Self {
        self.default_tokenizer = find_beside(file, TOKENIZER);
        if has_decoder {
            (self.default_tokenizer).get_or_insert_with(|| file.with_file_name(TOKENIZER));
            self.text_model = Some(TextModel::EncoderDecoder(file.to_owned()));
        }
        self
    }

    /// Whether the model's answer is a text, which the data may hold in place of a label.
    pub(crate) fn writes_text(&self) -> bool {
        self.text_model.is_some()
    }

    /// Whether the model says how it takes recordings.
    pub(crate) fn takes_audio(&self) -> bool {
        self.file(PREPROCESSOR_CONFIG).is_some_and(is_for_audio)
    }

    /// Reads the configuration files that lie beside a model or a tokenizer.
    pub(crate) fn beside(file: &Path) -> Result<Self> {
        let mut config = Self::default();
        for (name, keys) in FILES {
            let Some(path) = find_beside(file, name) else {
                continue;
            };
            let mut contents = match read_object(&path) {
                Ok(contents) => contents,
                // Many programs have a file of this name, in dialects of their own.
                Err(_) if name == CONFIG && !mentions_labels(&path) => continue,
                Err(error) => return Err(ErrorKind::InvalidData.wrap(error)),
            };
            if name == GENAI_CONFIG {
                let section = contents.get("model").and_then(Value::as_object);
                contents = section.cloned().unwrap_or_default();
            }
            contents.retain(|key, value| {
                !value.is_null() && keys.is_none_or(|keys| keys.contains(&key.as_str()))
            });
            let is_understood = is_for_images(&contents) || is_for_audio(&contents);
            if !contents.is_empty() && (name != PREPROCESSOR_CONFIG || is_understood) {
                config.files.insert(name, contents);
            }
        }
        Ok(config)
    }

    /// Takes each file that this lacks from the other.
    pub(crate) fn completed_by(mut self, other: &Self) -> Self {
        for (name, contents) in &other.files {
            self.files.entry(name).or_insert_with(|| contents.clone());
        }
        self
    }

    /// Forgets the configuration files, and keeps the preprocessing.
    pub(crate) fn without_files(self) -> Self {
        Self {
            files: BTreeMap::new(),
            ..self
        }
    }

    /// Whether the model says nothing about its data.
    pub fn is_empty(&self) -> bool {
        self.preprocessing.is_none()
            && self.files.is_empty()
            && self.default_tokenizer.is_none()
            && self.text_model.is_none()
    }

    /// Returns the contents of the configuration file of this name.
    pub(crate) fn file(&self, name: &str) -> Option<&Map<String, Value>> {
        self.files.get(name)
    }

    /// Returns one setting of a configuration file.
    pub(crate) fn value(&self, file: &str, key: &str) -> Option<&Value> {
        self.file(file)?.get(key)
    }

    /// Returns the names of `id2label` in the order of their numbers, or none.
    pub(crate) fn labels(&self) -> Vec<String> {
        self.value(CONFIG, "id2label")
            .and_then(ordered_labels)
            .unwrap_or_default()
    }

    /// Returns the classes with which the model was last trained or quantized, if they had names.
    pub(crate) fn stored_classes(&self) -> Option<Classes> {
        let stored = self
            .preprocessing
            .as_ref()
            .filter(|stored| !stored.classes.is_empty())?;
        Some(Classes {
            names: stored.classes.clone(),
            source: ClassSource::Stored,
            is_assumed: stored.has_assumed_classes,
        })
    }
}

/// Looks in a file's folder, and above it if that is the `onnx` folder of a repository on the hub.
pub(crate) fn find_beside(file: &Path, name: &str) -> Option<PathBuf> {
    if !file.is_file() {
        return None;
    }
    let own = file.with_file_name(name);
    if own.is_file() {
        return Some(own);
    }
    // The file itself may be a link into the hub's cache, so only its folder is resolved.
    let folder = std::path::absolute(file)
        .ok()?
        .parent()?
        .canonicalize()
        .ok()?;
    let above = folder.with_file_name(name);
    (folder.ends_with("onnx") && above.is_file()).then_some(above)
}

/// Whether the contents of a `preprocessor_config.json` are those of an image processor.
pub(crate) fn is_for_images(contents: &Map<String, Value>) -> bool {
    IMAGE_KEYS.iter().any(|key| contents.contains_key(*key))
}

/// Whether they are those of a feature extractor for audio.
pub(crate) fn is_for_audio(contents: &Map<String, Value>) -> bool {
    contents.contains_key("sampling_rate")
}

/// Whether the `config.json` beside a model names an architecture with a CTC head.
fn is_ctc_model(model: &Path) -> bool {
    let config = find_beside(model, CONFIG).and_then(|path| read_object(&path).ok());
    let name = config
        .as_ref()
        .and_then(|own| own.get("architectures")?[0].as_str());
    name.is_some_and(|name| name.ends_with("ForCTC"))
}

/// Reads a file with one JSON object.
pub(crate) fn read_object(path: &Path) -> Result<Map<String, Value>> {
    let text = read_text(path)?;
    // Python writes these, though JSON has no such numbers.
    let text = [": Infinity", ": -Infinity", ": NaN"]
        .iter()
        .fold(text, |text, word| text.replace(word, ": null"));
    serde_json::from_str(&text)
        .with_context(|| format!("{} is no JSON object; mend or move it", path.display()))
}

fn mentions_labels(path: &Path) -> bool {
    let key = b"id2label";
    std::fs::read(path).is_ok_and(|bytes| bytes.windows(key.len()).any(|window| window == key))
}

/// Returns the names of an `id2label` by their numbers. A number that it leaves out, as those of
/// COCO's classes do, gets a placeholder.
fn ordered_labels(id2label: &Value) -> Option<Vec<String>> {
    const MAX_CLASSES: usize = 1 << 20;
    let text = |name: &Value| {
        name.as_str()
            .map_or_else(|| name.to_string(), str::to_owned)
    };
    if let Value::Array(names) = id2label {
        return Some(names.iter().map(text).collect());
    }
    let numbered = id2label
        .as_object()?
        .iter()
        .filter_map(|(number, name)| Some((number.parse().ok()?, text(name))));
    let mut names: BTreeMap<usize, String> = numbered.collect();
    let last = *names
        .keys()
        .next_back()
        .filter(|&&last| last < MAX_CLASSES)?;
    Some(
        (0..=last)
            .map(|number| {
                names
                    .remove(&number)
                    .unwrap_or_else(|| format!("LABEL_{number}"))
            })
            .collect(),
    )
}
