//! How a decoder generates greedily, as its `generation_config.json` says.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};

use crate::model_config::{CONFIG, find_beside, read_object};

const GENERATION_CONFIG: &str = "generation_config.json";
/// The most tokens that are generated for one sample. A decoder that repeats itself never ends, and
/// this is where OpenAI's own Whisper stops it.
const MAX_NEW_TOKENS: usize = 224;
/// So many are generated where the configuration sets no limit. Each token costs more than the one
/// before it, and tells no more of the model.
const USUAL_NEW_TOKENS: usize = 32;

/// The rules by which a decoder's tokens are chosen.
#[derive(Clone, Debug)]
pub struct Generation {
    /// For each place before the text, the tokens that it may have. The first has just one. Whisper
    /// chooses its language among several.
    pub prompt: Vec<Vec<u32>>,
    /// The tokens that end a text, of which there is at least one.
    pub ends: Vec<u32>,
    /// The tokens that are never chosen.
    pub suppressed: Vec<u32>,
    /// Those that are not chosen as the first of the text either.
    pub suppressed_first: Vec<u32>,
    /// The most tokens that are generated after the prompt.
    pub max_new_tokens: usize,
    /// The same, where a text is compared with a given one, and so must be whole.
    tokens_of_whole_text: usize,
    /// The most tokens that the decoder has positions for.
    pub max_length: usize,
    /// Whether a text starts with a space, as Whisper's do.
    pub(super) starts_with_space: bool,
}

/// The settings of `generation_config.json`, over those of `config.json`.
struct Settings(Map<String, Value>);

fn token(value: &Value) -> Option<u32> {
    value.as_u64()?.try_into().ok()
}

impl Settings {
    fn get(&self, key: &str) -> Option<&Value> {
        self.0.get(key)
    }

    /// Reads a token id, or a list of them.
    fn tokens(&self, key: &str) -> Result<Vec<u32>> {
        let Some(value) = self.get(key) else {
            return Ok(Vec::new());
        };
        let items = value
            .as_array()
            .map_or(std::slice::from_ref(value), Vec::as_slice);
        let tokens: Option<_> = items.iter().map(token).collect();
        tokens.with_context(|| format!("{key} is {value}, but must hold token ids"))
    }

    fn count(&self, key: &str) -> Option<usize> {
        Some(token(self.get(key)?)? as usize)
    }

    /// Returns the token that `forced_decoder_ids` puts at a place, if it puts one there.
    fn forced(&self, place: usize) -> Option<u32> {
        let mut pairs = self.get("forced_decoder_ids")?.as_array()?.iter();
        token(&pairs.find(|pair| pair[0] == place)?[1])
    }

    /// Returns what follows Whisper's first token: the language, the task, and no timestamps.
    fn whisper_prompt(&self, no_timestamps: u32) -> Vec<Vec<u32>> {
        let languages = self.get("lang_to_id").and_then(Value::as_object);
        let is_english = self.get("is_multilingual") == Some(&Value::Bool(false));
        let Some(languages) = languages.filter(|_| !is_english) else {
            return vec![vec![no_timestamps]];
        };
        let named = |key: &str| self.get(key).and_then(Value::as_str);
        let language = named("language").and_then(|name| {
            token(
                languages
                    .get(name)
                    .or(languages.get(&format!("<|{name}|>")))?,
            )
        });
        let languages = match language.or(self.forced(1)) {
            Some(language) => vec![language],
            None => languages.values().filter_map(token).collect(),
        };
        let task_token = |task: &str| token(&self.get("task_to_id")?[task]);
        let task = named("task").and_then(task_token);
        let task = task.or(self.forced(2)).or(task_token("transcribe"));
        let mut prompt = vec![languages, Vec::from_iter(task), vec![no_timestamps]];
        prompt.retain(|tokens| !tokens.is_empty());
        prompt
    }
}

impl Generation {
    /// Lifts the usual limit on a text's length, if the configuration has not set that.
    pub fn allow_whole_texts(&mut self) {
        self.max_new_tokens = self.tokens_of_whole_text;
    }

    /// Reads the configuration files beside this one.
    pub(super) fn beside(file: &Path) -> Result<Self> {
        let mut settings = Map::new();
        for name in [CONFIG, GENERATION_CONFIG] {
            if let Some(path) = find_beside(file, name) {
                let own = read_object(&path)?.into_iter();
                // The newer file also says what is not forced, by a null.
                settings.extend(
                    own.filter(|(key, value)| !value.is_null() || key.starts_with("forced")),
                );
            }
        }
        settings.retain(|_, value| !value.is_null());
        Self::of(&Settings(settings))
            .with_context(|| file.with_file_name(GENERATION_CONFIG).display().to_string())
    }

    fn of(settings: &Settings) -> Result<Self> {
        let mut starts = settings.tokens("decoder_start_token_id")?;
        starts.extend(settings.tokens("bos_token_id")?);
        let start = starts.first().with_context(|| {
            format!(
                "neither it nor {CONFIG} has a decoder_start_token_id; add the model's own file"
            )
        })?;
        let ends = settings.tokens("eos_token_id")?;
        ensure!(
            !ends.is_empty(),
            "neither it nor {CONFIG} has an eos_token_id"
        );

        let mut prompt = vec![vec![*start]];
        let no_timestamps = settings.tokens("no_timestamps_token_id")?.pop();
        if let Some(no_timestamps) = no_timestamps {
            prompt.extend(settings.whisper_prompt(no_timestamps));
        } else {
            prompt.extend(
                settings
                    .tokens("forced_bos_token_id")?
                    .pop()
                    .map(|own| vec![own]),
            );
            while let Some(forced) = settings.forced(prompt.len()) {
                prompt.push(vec![forced]);
            }
        }
        let positions = ["max_target_positions", "max_position_embeddings"];
        let max_length = positions.iter().find_map(|key| settings.count(key));
        let max_length = max_length.unwrap_or(usize::MAX).max(prompt.len() + 1);
        let after_prompt = |length: usize| length.saturating_sub(prompt.len());
        let stated = settings.count("max_new_tokens");
        let stated = stated.or(settings.count("max_length").map(after_prompt));
        let most = MAX_NEW_TOKENS.min(after_prompt(max_length));
        Ok(Self {
            max_new_tokens: stated.unwrap_or(USUAL_NEW_TOKENS).clamp(1, most),
            tokens_of_whole_text: stated.unwrap_or(most).clamp(1, most),
            suppressed: settings.tokens("suppress_tokens")?,
            suppressed_first: settings.tokens("begin_suppress_tokens")?,
            starts_with_space: no_timestamps.is_some(),
            max_length,
            prompt,
            ends,
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn generation(settings: Value) -> Result<Generation> {
        Generation::of(&Settings(serde_json::from_value(settings)?))
    }

    #[test]
    fn whisper_chooses_its_language_unless_one_is_named() {
        let mut settings = json!({"decoder_start_token_id": 1, "eos_token_id": 0,
            "lang_to_id": {"<|de|>": 2, "<|en|>": 3}, "task_to_id": {"transcribe": 4, "translate": 5},
            "no_timestamps_token_id": 6, "forced_decoder_ids": [[1, null], [2, 4]]});
        let prompt = |settings: &Value| generation(settings.clone()).unwrap().prompt;
        assert_eq!(prompt(&settings), [vec![1], vec![2, 3], vec![4], vec![6]]);
        settings["language"] = "en".into();
        settings["task"] = "translate".into();
        assert_eq!(prompt(&settings), [[1], [3], [5], [6]]);
        settings["is_multilingual"] = false.into();
        assert_eq!(prompt(&settings), [[1], [6]]);
    }

    #[test]
    fn a_text_stays_within_the_decoders_positions() {
        let settings = json!({"decoder_start_token_id": 2, "eos_token_id": [2, 9],
            "forced_bos_token_id": 0, "max_length": 142, "max_position_embeddings": 20});
        let bart = generation(settings).unwrap();
        assert_eq!(bart.prompt, [[2], [0]]);
        assert_eq!(bart.max_new_tokens, 18);
        let error = generation(json!({"decoder_start_token_id": -1})).unwrap_err();
        assert!(error.to_string().contains("decoder_start_token_id is -1"));
    }
}
