//! What a model takes of a recording, as its `preprocessor_config.json` says.

use anyhow::{Context, Result, bail, ensure};
use qat_graph::{Extent, ValueInfo};
use serde_json::{Map, Value};

use super::decode::RATES;
use super::log_mel::LogMel;
use crate::model_config::{ModelConfig, PREPROCESSOR_CONFIG, is_for_audio};

/// The longest window of a waveform whose length the model leaves open. The memory of attention
/// grows with its square.
const USUAL_SECONDS: usize = 30;
/// What transformers adds to the variance of a waveform that it normalizes.
const EPSILON: f64 = 1e-7;

/// Turns waveforms into one input of a model, as a feature extractor of transformers does.
#[derive(Clone, Debug)]
pub struct Extractor {
    /// The sample rate that the model takes, in hertz.
    pub rate: usize,
    /// The most samples that the model takes at once.
    pub window: usize,
    /// Whether a shorter waveform is filled up to the window.
    pads: bool,
    padding_value: f32,
    normalizes: bool,
    /// Without it, the model takes the waveform.
    log_mel: Option<LogMel>,
}

/// Reads a whole number of the configuration, which must lie in this range.
fn number(
    config: &Map<String, Value>,
    key: &str,
    usual: usize,
    range: std::ops::RangeInclusive<usize>,
) -> Result<usize> {
    let Some(value) = config.get(key) else {
        return Ok(usual);
    };
    let number = value.as_f64().filter(|number| number.fract() == 0.0);
    let number = number.map(|number| number as usize);
    number.filter(|own| range.contains(own)).with_context(|| {
        format!(
            "its {key} is {value}, but must be a whole number from {} to {}",
            range.start(),
            range.end()
        )
    })
}

impl Extractor {
    /// Reads the model's configuration, and makes sure that the result fits this input.
    pub fn new(config: &ModelConfig, input: &ValueInfo) -> Result<Self> {
        let file = config
            .file(PREPROCESSOR_CONFIG)
            .filter(|own| is_for_audio(own));
        let file = file.with_context(|| {
            format!(
                "only a {PREPROCESSOR_CONFIG} with a sampling_rate says what the model takes of a \
                 recording; put the model's own beside it"
            )
        })?;
        let extractor = Self::of_file(file, input).context(PREPROCESSOR_CONFIG)?;
        let batch = input.shape.iter().flatten().next().and_then(Extent::size);
        let shape = [vec![batch.unwrap_or(1)], extractor.shape(extractor.window)].concat();
        ensure!(
            input.accepts(&shape),
            "by {PREPROCESSOR_CONFIG}, a recording has the shape {:?}, but the input '{}' needs {}",
            &shape[1..],
            input.name,
            input.show_shape()
        );
        Ok(extractor)
    }

    fn of_file(config: &Map<String, Value>, input: &ValueInfo) -> Result<Self> {
        const MAX_WINDOW: usize = 1 << 26;
        let rate = number(config, "sampling_rate", 16_000, RATES)?;
        let normalizes = config.get("do_normalize").and_then(Value::as_bool);
        let padding_value = config.get("padding_value").and_then(Value::as_f64);
        let padding_value = padding_value.unwrap_or(0.0) as f32;
        let kind = config.get("feature_extractor_type").and_then(Value::as_str);
        let is_whisper = match kind {
            Some("WhisperFeatureExtractor") => true,
            Some("Wav2Vec2FeatureExtractor") => false,
            Some(other) => bail!(
                "its feature_extractor_type is {other}, and only Whisper's and wav2vec2's are \
                 known; give the model's inputs as arrays"
            ),
            None => config.contains_key("n_fft"),
        };
        if !is_whisper {
            let fixed = input.shape.as_ref().and_then(|shape| shape.get(1)?.size());
            let fixed = fixed.filter(|length| (2..=MAX_WINDOW).contains(length));
            return Ok(Self {
                rate,
                window: fixed.unwrap_or(USUAL_SECONDS * rate),
                pads: fixed.is_some(),
                padding_value,
                normalizes: normalizes.unwrap_or(true),
                log_mel: None,
            });
        }
        let window = rate * number(config, "chunk_length", 30, 1..=MAX_WINDOW / rate)?;
        let frame_length = number(config, "n_fft", 400, 2..=window.min(1 << 16))?;
        let hop = number(config, "hop_length", 160, 1..=window)?;
        let bands = number(config, "feature_size", 80, 1..=MAX_WINDOW / (window / hop))?;
        Ok(Self {
            rate,
            window,
            pads: true,
            padding_value,
            normalizes: normalizes.unwrap_or(false),
            log_mel: Some(LogMel::new(bands, frame_length, hop, rate)),
        })
    }

    fn padded_length(&self, samples: usize) -> usize {
        if self.pads { self.window } else { samples }
    }

    /// Returns the shape of the input for a waveform of so many samples, without the batch axis.
    pub fn shape(&self, samples: usize) -> Vec<usize> {
        let length = self.padded_length(samples);
        match &self.log_mel {
            Some(log_mel) => log_mel.shape(length).to_vec(),
            None => vec![length],
        }
    }

    /// Returns the input for a waveform.
    pub fn features(&self, mut waveform: Vec<f32>) -> Vec<f32> {
        if self.normalizes {
            normalize(&mut waveform);
        }
        waveform.resize(self.padded_length(waveform.len()), self.padding_value);
        match &self.log_mel {
            Some(log_mel) => log_mel.of(&waveform),
            None => waveform,
        }
    }

    /// Returns the attention mask for a waveform of so many samples: 1 for each place along the
    /// input's last axis that is no padding.
    pub fn mask(&self, samples: usize) -> Vec<f32> {
        let hop = self.log_mel.as_ref().map_or(1, |log_mel| log_mel.hop);
        let places = 0..self.padded_length(samples) / hop;
        places.map(|at| f32::from(at * hop < samples)).collect()
    }
}

/// Gives a waveform the mean 0 and the variance 1.
fn normalize(waveform: &mut [f32]) {
    let count = waveform.len().max(1) as f64;
    let values = || waveform.iter().map(|&value| f64::from(value));
    let mean = values().sum::<f64>() / count;
    let variance = values().map(|value| (value - mean).powi(2)).sum::<f64>() / count;
    let deviation = (variance + EPSILON).sqrt();
    for value in waveform {
        *value = ((f64::from(*value) - mean) / deviation) as f32;
    }
}
