//! onnxruntime-genai's `genai_config.json`: which file holds the model, and what that must be like.

use std::fs;
use std::path::{Component, Path};

use anyhow::{Context, Result, bail, ensure};
use qat_graph::{Graph, ValueInfo};
use serde_json::Value;

/// The file's name.
pub const CONFIG: &str = "genai_config.json";
/// What stands for a layer's number in the name of a cache.
const LAYER: &str = "%d";

/// The configuration of a folder with one decoder.
pub struct GenaiConfig {
    text: String,
    json: Value,
}

impl GenaiConfig {
    /// Reads the configuration of a folder. Errors leave the file's name to the caller.
    pub fn read(folder: &Path) -> Result<Self> {
        let bytes = fs::read(folder.join(CONFIG)).context("cannot read it")?;
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
        ensure!(!is_malformed, "it is not UTF-8; save it in that encoding");
        let config = Self {
            json: serde_json::from_str(&text).context("it is not JSON")?,
            text: text.into_owned(),
        };
        config.ensure_one_model()?;
        let filename = config.filename();
        ensure!(
            !filename.is_empty(),
            "it names no model file in model.decoder.filename"
        );
        let is_inside = Path::new(filename)
            .components()
            .all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        ensure!(
            is_inside,
            "its model file '{filename}' is outside the folder; move it there, and mend \
             model.decoder.filename"
        );
        ensure!(
            folder.join(filename).is_file(),
            "it names the model file '{filename}', which the folder lacks"
        );
        Ok(config)
    }

    fn decoder(&self) -> &Value {
        &self.json["model"]["decoder"]
    }

    /// Returns the path of the decoder's file within the folder.
    pub fn filename(&self) -> &str {
        self.decoder()["filename"].as_str().unwrap_or_default()
    }

    /// Returns the configuration's bytes, for a folder whose decoder has this name.
    pub fn naming(&self, filename: &str) -> Result<Vec<u8>> {
        if self.filename() == filename {
            return Ok(self.text.clone().into_bytes());
        }
        let mut json = self.json.clone();
        json["model"]["decoder"]["filename"] = filename.into();
        Ok(serde_json::to_vec_pretty(&json)?)
    }

    /// Refuses a pipeline, and a decoder that an encoder or a vision model feeds.
    fn ensure_one_model(&self) -> Result<()> {
        let names_file = |part: &Value| part["filename"].as_str().is_some_and(|it| !it.is_empty());
        let has_stages =
            |part: &Value| part["pipeline"].as_array().is_some_and(|it| !it.is_empty());
        for (name, part) in self.json["model"].as_object().into_iter().flatten() {
            let place = match name.as_str() {
                _ if has_stages(part) => format!("model.{name}.pipeline"),
                "decoder" => continue,
                _ if names_file(part) => format!("model.{name}"),
                _ => continue,
            };
            bail!(
                "it has further models in {place}, and only a folder with one decoder is \
                 supported; name each .onnx file by itself"
            );
        }
        Ok(())
    }

    /// Finds what the configuration says otherwise than the graph. What either leaves open passes.
    pub fn check(&self, graph: &Graph) -> Result<()> {
        self.check_names(graph)?;
        self.check_layers(graph)?;
        let logits = self.decoder()["outputs"]["logits"].as_str();
        for output in &graph.outputs {
            if output.name == logits.unwrap_or("logits") {
                let width = output.shape.as_ref().and_then(|shape| shape.last()?.size());
                let place = format!("the last axis of '{}'", output.name);
                ensure_equal(&self.json["model"], "vocab_size", width, &place)?;
            }
        }
        self.check_heads(graph)
    }

    /// Returns each key of the section `inputs` or `outputs`, with the name that it gives.
    fn names(&self, section: &str) -> impl Iterator<Item = (&str, &str)> {
        let entries = self.decoder()[section].as_object().into_iter().flatten();
        entries.filter_map(|(key, name)| Some((key.as_str(), name.as_str()?)))
    }

    fn check_names(&self, graph: &Graph) -> Result<()> {
        for (section, values) in [("inputs", &graph.inputs), ("outputs", &graph.outputs)] {
            let is_unnamed = |value: &ValueInfo| {
                graph.constant(&value.name).is_none()
                    && !self.names(section).any(|(_, name)| matches(name, value))
            };
            for (key, name) in self.names(section) {
                // The engine feeds a mask or positions only to a graph that takes them.
                let is_needed = ["input_ids", "logits"].contains(&key)
                    || name.contains(LAYER)
                    || section == "inputs" && values.iter().any(is_unnamed);
                if is_needed && !values.iter().any(|value| matches(name, value)) {
                    let other = values.iter().find(|value| is_unnamed(value));
                    let hint = other.map(|value| format!("; it has '{}'", value.name));
                    bail!(
                        "{section}.{key} is '{name}', which is none of the graph's {section}{}",
                        hint.unwrap_or_default()
                    );
                }
            }
        }
        Ok(())
    }

    fn check_layers(&self, graph: &Graph) -> Result<()> {
        // In a hybrid model, each kind of cache belongs to only some of the layers.
        let numbers = self.names("inputs").flat_map(|(_, pattern)| {
            let inputs = graph.inputs.iter();
            inputs.filter_map(move |input| layer_of(pattern, &input.name))
        });
        let layers = numbers.max().map(|last| last.saturating_add(1));
        let place = "the number of layers with a cache";
        ensure_equal(self.decoder(), "num_hidden_layers", layers, place)
    }

    fn check_heads(&self, graph: &Graph) -> Result<()> {
        let decoder = self.decoder();
        let keys = decoder["inputs"]["past_key_names"].as_str();
        let cache = (graph.inputs.iter()).find(|input| keys.is_some_and(|it| matches(it, input)));
        if let Some(cache) = cache
            && let Some([_, heads, _, head_size]) = cache.shape.as_deref()
        {
            let axis = |number: usize| format!("axis {number} of '{}'", cache.name);
            ensure_equal(decoder, "num_key_value_heads", heads.size(), &axis(1))?;
            ensure_equal(decoder, "head_size", head_size.size(), &axis(3))?;
        }
        let mut nodes = graph.nodes.iter();
        let Some(attention) = nodes.find(|node| node.op_type == "GroupQueryAttention") else {
            return Ok(());
        };
        let count = |name| usize::try_from(attention.int(name)?).ok();
        let place = |what: &str| format!("{what} of the node '{}'", attention.name);
        for (key, attribute) in [
            ("num_attention_heads", "num_heads"),
            ("num_key_value_heads", "kv_num_heads"),
        ] {
            ensure_equal(decoder, key, count(attribute), &place(attribute))?;
        }
        // The builder leaves the cache's last axis open, but declares the attention's width.
        let mut declared = graph.value_infos.iter();
        let result = declared.find(|info| attention.outputs.first() == Some(&info.name));
        let width = result.and_then(|info| info.shape.as_ref()?.last()?.size());
        let head_size = width.and_then(|width| width.checked_div(count("num_heads")?));
        ensure_equal(decoder, "head_size", head_size, &place("the head size"))
    }
}

/// Fails if a section has another number under `key` than the graph has at `place`.
fn ensure_equal(section: &Value, key: &str, actual: Option<usize>, place: &str) -> Result<()> {
    let stated = &section[key];
    match actual {
        Some(actual) if !stated.is_null() && stated.as_f64() != Some(actual as f64) => {
            bail!("{key} is {stated}, but {place} is {actual}")
        }
        _ => Ok(()),
    }
}

/// Whether a value has this name, or one that the pattern gives for some layer.
fn matches(pattern: &str, value: &ValueInfo) -> bool {
    pattern == value.name || layer_of(pattern, &value.name).is_some()
}

/// Returns the layer for which a pattern such as `present.%d.key` gives this name.
fn layer_of(pattern: &str, name: &str) -> Option<usize> {
    let (before, after) = pattern.split_once(LAYER)?;
    name.strip_prefix(before)?.strip_suffix(after)?.parse().ok()
}
