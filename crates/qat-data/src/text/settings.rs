//! How transformers would use a tokenizer, by the configuration beside it.
//!
//! A `tokenizer.json` keeps the padding and the truncation of its last use, and transformers sets
//! both anew for each call.

use anyhow::{Context, Result};
use qat_base::{ErrorKind, WithKind};
use serde_json::Value;

use super::vocabulary::Vocabulary;
use crate::model_config::{CONFIG, GENAI_CONFIG, ModelConfig, SPECIAL_TOKENS, TOKENIZER_CONFIG};
use crate::preprocessing::TokenizerSettings;
use crate::request::Request;

/// The greatest length that is taken for a limit. transformers writes a huge number where a model
/// has none.
const MAX_REAL_LIMIT: u64 = 1 << 24;
const USUAL_PAD_TOKENS: [&str; 2] = ["[PAD]", "<pad>"];
const RARER_PAD_TOKENS: [&str; 4] = ["<PAD>", "[pad]", "<|pad|>", "<|padding|>"];
/// These models keep their first two positions for padding.
const SHIFTED_POSITIONS: [&str; 5] = ["roberta", "xlm-roberta", "camembert", "mpnet", "longformer"];

/// Settles how the tokenizer with this checksum is used: as it was before, or as its configuration
/// says.
pub fn settle(
    tokenizer: &Vocabulary,
    checksum: u32,
    request: &Request,
) -> Result<TokenizerSettings> {
    let given = request.given.tokenizer.as_deref();
    let beside = match given {
        Some(path) if request.options.use_model_config => ModelConfig::beside(path)?,
        _ => ModelConfig::default(),
    };
    let is_configured = beside.file(TOKENIZER_CONFIG).is_some();
    let mut settings = match request.stored.map(|stored| &stored.tokenizer_settings) {
        Some(Some(stored)) if stored.checksum == checksum && !is_configured => stored.clone(),
        Some(None) if given.is_none() && request.config.default_tokenizer.is_none() => {
            let own = of_own_file(tokenizer, checksum);
            TokenizerSettings {
                pad_id: own.pad_id.or(Some(0)),
                ..own
            }
        }
        _ => configured(tokenizer, checksum, &beside.completed_by(request.config)),
    };
    if let Some(token) = &request.options.pad_token {
        let unknown = || format!("`pad_token` is '{token}', but the tokenizer has no such token");
        settings.pad_id = Some(
            tokenizer
                .id_of(token)
                .with_context(unknown)
                .with_kind(ErrorKind::InvalidOption)?,
        );
    }
    Ok(settings)
}

/// Returns what the tokenizer's own file says.
fn of_own_file(tokenizer: &Vocabulary, checksum: u32) -> TokenizerSettings {
    let named = || {
        USUAL_PAD_TOKENS
            .iter()
            .find_map(|token| tokenizer.id_of(token))
    };
    TokenizerSettings {
        checksum,
        pad_id: tokenizer.pad_id().or_else(named),
        pads_left: tokenizer.pads_left(),
        cuts_left: tokenizer.cuts_left(),
        model_limit: None,
        spaces_texts: false,
        spaces_words: false,
    }
}

/// Returns what the configuration says, completed by the tokenizer's own file.
fn configured(tokenizer: &Vocabulary, checksum: u32, config: &ModelConfig) -> TokenizerSettings {
    let own = of_own_file(tokenizer, checksum);
    let is_left = |key| {
        config
            .value(TOKENIZER_CONFIG, key)
            .map(|side| side == "left")
    };
    let pad_token = [TOKENIZER_CONFIG, SPECIAL_TOKENS]
        .into_iter()
        .find_map(|file| {
            let token = config.value(file, "pad_token")?;
            tokenizer.id_of(token.get("content").unwrap_or(token).as_str()?)
        });
    let named = || {
        RARER_PAD_TOKENS
            .iter()
            .find_map(|token| tokenizer.id_of(token))
    };
    let pad_id = || {
        config
            .value(CONFIG, "pad_token_id")?
            .as_u64()?
            .try_into()
            .ok()
    };
    TokenizerSettings {
        checksum,
        pad_id: pad_token.or_else(pad_id).or(own.pad_id).or_else(named),
        pads_left: is_left("padding_side").unwrap_or(own.pads_left),
        cuts_left: is_left("truncation_side").unwrap_or(own.cuts_left),
        model_limit: model_limit(config),
        spaces_texts: tokenizer.lacks_prefix_space()
            && config.value(TOKENIZER_CONFIG, "add_prefix_space") == Some(&Value::Bool(true)),
        spaces_words: true,
    }
}

/// Returns the most tokens that the model takes, if its configuration says so.
fn model_limit(config: &ModelConfig) -> Option<usize> {
    let length = |file, key| {
        let length = config.value(file, key)?.as_f64()? as u64;
        (1..MAX_REAL_LIMIT)
            .contains(&length)
            .then_some(length as usize)
    };
    let model_type = config.value(CONFIG, "model_type").and_then(Value::as_str);
    let reserved = if model_type.is_some_and(|name| SHIFTED_POSITIONS.contains(&name)) {
        2
    } else {
        0
    };
    let positions = length(CONFIG, "max_position_embeddings").or(length(CONFIG, "n_positions"));
    let positions = positions.map(|count| count.saturating_sub(reserved));
    length(TOKENIZER_CONFIG, "model_max_length")
        .into_iter()
        .chain(positions)
        .chain(length(GENAI_CONFIG, "context_length"))
        .min()
}
