//! Wins back the accuracy that 3-bit weights took from a digit classifier.
//!
//! It uses the digits that ship with the project, or the full MNIST if `FOLDER` names a folder with
//! its four IDX files:
//!
//!     cargo run --release --example mnist [-- FOLDER]

use std::error::Error;
use std::path::{Path, PathBuf};

use qat::{
    CheckpointState, Dataset, Device, EvalOptions, ExportOptions, GenerateOptions, Module,
    Optimizer, Schedule, Scheduler,
};

const EPOCHS: u64 = 5;
const BATCH_SIZE: usize = 64;

fn main() -> Result<(), Box<dyn Error>> {
    let shipped = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../artifacts/mnist");
    let digits = std::env::args_os()
        .nth(1)
        .map_or(shipped.clone(), PathBuf::from);
    let train = open(&digits, "train")?;
    let test = open(&digits, "t10k")?;
    let scratch = tempfile::tempdir()?;
    let model = shipped.join("model.onnx");
    let artifacts = scratch.path().join("artifacts");

    let mut options = GenerateOptions::default();
    options.learn_scales = true;
    let summary = qat::generate_artifacts(&model, &artifacts, &options)?;
    println!("Fused {} quantizers.", summary.quantizers.len());
    for quantizer in summary
        .quantizers
        .iter()
        .filter(|quantizer| quantizer.zero_point_created)
    {
        println!(
            "The zero point of '{}' was missing, and was created.",
            quantizer.tensor
        );
    }

    let state = CheckpointState::load(artifacts.join("checkpoint.safetensors"))?;
    let mut module = Module::new(&artifacts, &state)?;
    let mut optimizer = Optimizer::new(&module)?;
    let steps_per_epoch = train.batches(&module, BATCH_SIZE, None)?.len() as u64;
    let scheduler = Scheduler::new(Schedule::Cosine, 2e-3, EPOCHS * steps_per_epoch);
    for epoch in 1..=EPOCHS {
        let mut total_loss = 0.0;
        for batch in train.batches(&module, BATCH_SIZE, Some(epoch))? {
            total_loss += module.train_step(&batch?)?.loss;
            scheduler.step(&mut optimizer);
            optimizer.step()?;
            module.lazy_reset_grad();
        }
        println!(
            "Epoch {epoch}: loss {:.4}",
            total_loss / steps_per_epoch as f32
        );
    }

    let exported = scratch.path().join("trained.onnx");
    module.export_model_for_inferencing(&exported, &ExportOptions::default())?;
    for (when, file) in [("before", &model), ("after", &exported)] {
        let scores = qat::evaluate(file, &test, &Device::auto()?, &EvalOptions::default())?;
        let percent = 100.0 * scores.accuracy.unwrap_or_default();
        println!(
            "Accuracy {when} training: {percent:.2}% of {} test digits",
            scores.samples
        );
    }
    Ok(())
}

/// Opens the images of one split, gzipped or not.
fn open(folder: &Path, split: &str) -> qat::Result<Dataset> {
    let plain = folder.join(format!("{split}-images-idx3-ubyte"));
    Dataset::open(if plain.is_file() {
        plain
    } else {
        plain.with_extension("gz")
    })
}
