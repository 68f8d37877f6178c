//! Recordings in, waveforms and features out.

use std::f32::consts::TAU;
use std::fs;
use std::path::Path;

use anyhow::Result;
use qat_data::{DataOptions, Dataset, ModelConfig, TextOutput};
use qat_graph::{DType, ValueInfo};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{assert_error, declared, folder, folder_of, labels, runs};

const RATE: usize = 8000;

/// Returns a WAV file of 16 bits with these channels.
fn wav(rate: usize, channels: &[&[f32]]) -> Vec<u8> {
    let frames = 0..channels[0].len();
    let samples = frames.flat_map(|frame| channels.iter().map(move |own| own[frame]));
    let data = Vec::from_iter(samples.flat_map(|own| ((own * 32768.0) as i16).to_le_bytes()));
    let count = channels.len();
    let word = |value: usize| (value as u32).to_le_bytes().to_vec();
    let header = [
        b"RIFF".to_vec(),
        word(36 + data.len()),
        b"WAVEfmt ".to_vec(),
        word(16),
        word(1 | count << 16),
        word(rate),
        word(rate * count * 2),
        word((count * 2) | 16 << 16),
        b"data".to_vec(),
        word(data.len()),
    ];
    [header.concat(), data].concat()
}

fn tone(hertz: f32, rate: usize, frames: usize) -> Vec<f32> {
    let sample = |frame: usize| 0.5 * (TAU * (hertz * frame as f32 / rate as f32).fract()).sin();
    (0..frames).map(sample).collect()
}

fn beep(frames: usize) -> Vec<u8> {
    wav(RATE, &[&tone(440.0, RATE, frames)])
}

fn chirp(extension: &str) -> Vec<u8> {
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/audio");
    fs::read(fixtures.join("chirp").with_extension(extension)).unwrap()
}

fn raw() -> Value {
    json!({"feature_extractor_type": "Wav2Vec2FeatureExtractor", "sampling_rate": RATE, "do_normalize": false})
}

fn waveform(length: &str) -> ValueInfo {
    declared("input_values", DType::Float32, &format!("batch {length}"))
}

/// Opens a folder for a model with this extractor, and with a CTC head if `letters` are given.
fn open_for(
    data: &TempDir,
    extractor: &Value,
    letters: Option<Value>,
) -> Result<(Dataset, TempDir)> {
    let mut files = vec![
        ("model.onnx", json!(0)),
        ("preprocessor_config.json", extractor.clone()),
    ];
    if let Some(letters) = letters {
        files.push((
            "config.json",
            json!({"architectures": ["Wav2Vec2ForCTC"], "pad_token_id": 3}),
        ));
        files.push(("vocab.json", letters));
    }
    let model = folder_of(
        files
            .into_iter()
            .map(|(name, own)| (name, own.to_string().into_bytes())),
    );
    let config = ModelConfig::default().with_files_beside(&model.path().join("model.onnx"))?;
    Ok((
        Dataset::open_for(data.path(), &DataOptions::default(), &config)?,
        model,
    ))
}

fn open(data: &TempDir) -> Result<Dataset> {
    Ok(open_for(data, &raw(), None)?.0)
}

/// Returns all that an input gets of a folder, end to end.
fn values(data: &TempDir, input: ValueInfo) -> Vec<f32> {
    let all = runs(&open(data).unwrap(), &[input]).unwrap().into_iter();
    all.flat_map(|mut run| run.remove(0).into_f32()).collect()
}

fn max_difference(values: &[f32], others: &[f32]) -> f32 {
    assert_eq!(values.len(), others.len());
    let differences = values.iter().zip(others).map(|(a, b)| (a - b).abs());
    differences.fold(0.0, f32::max)
}

#[test]
fn channels_are_averaged_and_what_the_new_rate_cannot_hold_is_filtered_out() {
    let channels = [440.0, 6000.0].map(|hertz| tone(hertz, 44100, 22050));
    let data = folder(&[("a.WAV", &wav(44100, &[&channels[0], &channels[1]]))]);
    let found = values(&data, waveform("length"));
    let expected = Vec::from_iter(tone(440.0, RATE, 4000).iter().map(|own| own / 2.0));
    assert_eq!(found.len(), expected.len());
    // The tones start and stop at once, which rings.
    assert!(max_difference(&found[200..3800], &expected[200..3800]) < 1e-3);
}

#[test]
fn each_format_gives_the_same_in_windows_as_at_once() {
    for (name, bytes) in [
        ("a.wav", beep(20000)),
        ("a.flac", chirp("flac")),
        ("a.ogg", chirp("ogg")),
        ("a.mp3", chirp("mp3")),
    ] {
        let data = folder(&[(name, &bytes)]);
        let mut whole = values(&data, waveform("length"));
        assert_eq!(whole.len(), 20000, "{name}");
        let power = whole.iter().map(|own| own * own).sum::<f32>() / 20000.0;
        assert!((power - 0.125).abs() < 0.02, "{name}: {power}");
        whole.resize(24000, 0.0);
        assert!(
            max_difference(&values(&data, waveform("6000")), &whole) < 1e-4,
            "{name}"
        );
    }
}

#[test]
fn a_cut_or_damaged_file_is_refused_and_a_silent_one_is_named() {
    for (name, bytes) in [
        ("b.wav", beep(9000)),
        ("b.flac", chirp("flac")),
        ("b.ogg", chirp("ogg")),
        ("b.mp3", chirp("mp3")),
    ] {
        let cut = &bytes[..bytes.len() * 9 / 10 - 1];
        assert_error(
            open(&folder(&[("a.wav", &beep(100)), (name, cut)])),
            &[name, "cut short"],
        );
        assert_error(
            open(&folder(&[(name, b"not a sound")])),
            &[name, "no whole"],
        );
    }
    let silence = wav(RATE, &[&[0.0; 100]]);
    let data = open(&folder(&[("a.wav", &beep(100)), ("quiet.wav", &silence)])).unwrap();
    assert!(
        data.notices()[0].ends_with("silent: 'quiet.wav'"),
        "{:?}",
        data.notices()
    );
    assert_error(
        open(&folder(&[("quiet.wav", &silence)])),
        &["every recording is silent"],
    );
    assert_error(
        open(&folder(&[("a.wav", &beep(100)), ("b.m4a", b"")])),
        &["b.m4a", "convert"],
    );
}

#[test]
fn a_file_that_was_written_to_a_pipe_is_not_cut() {
    let mut bytes = beep(3000);
    bytes[4..8].copy_from_slice(&0x7fff_f024_u32.to_le_bytes());
    bytes[40..44].copy_from_slice(&0x7fff_f000_u32.to_le_bytes());
    let found = values(&folder(&[("a.wav", &bytes)]), waveform("length"));
    assert!(max_difference(&found, &tone(440.0, RATE, 3000)) < 1e-4);
}

#[test]
fn each_window_has_the_label_of_its_folder_or_its_row() {
    let by_folder = folder(&[("no/a.wav", &beep(900)), ("yes/b.wav", &beep(2900))]);
    let table = b"file_name,label\nx/b.wav,yes\na.wav,no\n";
    let by_table = folder(&[
        ("a.wav", &beep(900)),
        ("x/b.wav", &beep(2900)),
        ("metadata.csv", table),
    ]);
    for (data, expected) in [(by_folder, [0, 1, 1]), (by_table, [1, 1, 0])] {
        let mask = declared("attention_mask", DType::Int64, "batch 2000");
        let run = runs(&open(&data).unwrap(), &[waveform("2000"), mask, labels()])
            .unwrap()
            .remove(0);
        assert_eq!(run[1].to_i64().iter().sum::<i64>(), 3800);
        assert_eq!(run[2].to_i64()[..], expected);
    }
    let missing = folder(&[("a.wav", &beep(900)), ("metadata.csv", table)]);
    assert_error(open(&missing), &["metadata.csv", "line 2", "x/b.wav"]);
}

#[test]
fn a_ctc_model_gets_transcripts_in_its_own_letters() {
    let table = b"file_name,speaker,transcription\na.wav,x,\"Ab, ba!\"\nlong.wav,y,a b\n";
    let data = folder(&[
        ("a.wav", &beep(900)),
        ("long.wav", &beep(2900)),
        ("metadata.csv", table),
    ]);
    let vocabulary = json!({"A": 0, "B": 1, "|": 2, "<pad>": 3});
    let (data, _model) = open_for(&data, &raw(), Some(vocabulary)).unwrap();
    assert!(data.classes().is_none());
    let texts = data.target_texts(&[waveform("2000")]).unwrap();
    assert_eq!(texts, [Some("Ab, ba!".into()), None, None]);
    let Some(TextOutput::Letters(letters)) = data.text_output().unwrap() else {
        panic!("the model has letters");
    };
    assert_eq!(letters.encode("Ab, ba!").unwrap(), [0, 1, 2, 1, 0]);
    assert!(
        letters
            .encode("a 7")
            .unwrap_err()
            .to_string()
            .contains("'7'")
    );
    assert_eq!(letters.decode(&[3, 0, 0, 3, 0, 2, 1, 1]), "AA B");
}

#[test]
fn the_models_configuration_must_say_what_it_takes() {
    let data = folder(&[("a.wav", &beep(900))]);
    let features = [declared("input_features", DType::Float32, "batch 16 50")];
    let select = |extractor: Value| open_for(&data, &extractor, None)?.0.select(&features);
    let whisper = |key: &str, value: Value| {
        let mut own = json!({"feature_extractor_type": "WhisperFeatureExtractor", "sampling_rate": RATE,
            "chunk_length": 1, "feature_size": 16});
        own[key] = value;
        select(own)
    };
    assert_eq!(
        whisper("n_fft", 400.into()).unwrap().batch(&[0]).unwrap()[0].shape(),
        [1, 16, 50]
    );
    assert_error(
        select(json!({})),
        &["preprocessor_config.json", "sampling_rate"],
    );
    assert_error(
        whisper("feature_size", 80.into()),
        &["[80, 50]", "input_features"],
    );
    assert_error(whisper("hop_length", 0.into()), &["hop_length is 0"]);
    assert_error(
        whisper("feature_extractor_type", "ASTFeatureExtractor".into()),
        &["ASTFeatureExtractor"],
    );
}
