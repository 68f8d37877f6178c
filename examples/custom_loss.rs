//! Trains the digit classifier with a loss that is written here: the multi-class hinge.
//!
//!     cargo run --release --example custom_loss

use std::error::Error;
use std::path::Path;

use qat::{Batch, CheckpointState, Dataset, Device, GenerateOptions, Loss, Module, Optimizer};

const EPOCHS: u64 = 3;

fn main() -> Result<(), Box<dyn Error>> {
    let shipped = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../artifacts/mnist");
    let scratch = tempfile::tempdir()?;
    let model = shipped.join("model.onnx");
    let artifacts = scratch.path().join("artifacts");
    let mut options = GenerateOptions::default();
    options.loss.kind = Loss::External;
    options.learn_scales = true;
    qat::generate_artifacts(&model, &artifacts, &options)?;

    let state = CheckpointState::load(artifacts.join("checkpoint.safetensors"))?;
    let mut module = Module::new(&artifacts, &state)?;
    let mut optimizer = Optimizer::new(&module)?;
    let train = Dataset::open(shipped.join("train-images-idx3-ubyte.gz"))?;
    for epoch in 1..=EPOCHS {
        let mut losses = Vec::new();
        for batch in train.batches(&module, 64, Some(epoch))? {
            let batch = batch?;
            let outputs = module.forward(&batch)?;
            let (name, scores) = outputs.iter().next().ok_or("the model has no output")?;
            let labels = batch.get("labels").ok_or("the data has no labels")?;
            let (loss, gradient) = hinge(&scores.to_f32(), &labels.to_i64());
            module.backward(&Batch::new().with(name, scores.shape(), &gradient)?)?;
            optimizer.step()?;
            module.lazy_reset_grad();
            losses.push(loss);
        }
        println!(
            "Epoch {epoch}: loss {:.4}",
            losses.iter().sum::<f32>() / losses.len() as f32
        );
    }

    let exported = scratch.path().join("trained.onnx");
    module.export_model_for_inferencing(&exported, &Default::default())?;
    let test = Dataset::open(shipped.join("t10k-images-idx3-ubyte.gz"))?;
    for (when, file) in [("before", &model), ("after", &exported)] {
        let accuracy = qat::evaluate(file, &test, &Device::auto()?, &Default::default())?.accuracy;
        println!(
            "Accuracy {when} training: {:.2}%",
            100.0 * accuracy.unwrap_or_default()
        );
    }
    Ok(())
}

/// Returns the mean hinge loss and its gradient. Each wrong class should score at least 1 below the
/// right one.
fn hinge(scores: &[f32], labels: &[i64]) -> (f32, Vec<f32>) {
    let classes = scores.len() / labels.len();
    let share = 1.0 / labels.len() as f32;
    let mut loss = 0.0;
    let mut gradient = vec![0.0; scores.len()];
    for ((scores, slopes), &label) in scores
        .chunks(classes)
        .zip(gradient.chunks_mut(classes))
        .zip(labels)
    {
        let right = label as usize;
        for wrong in (0..classes).filter(|&class| class != right) {
            let shortfall = 1.0 + scores[wrong] - scores[right];
            if shortfall > 0.0 {
                loss += share * shortfall;
                slopes[wrong] += share;
                slopes[right] -= share;
            }
        }
    }
    (loss, gradient)
}
