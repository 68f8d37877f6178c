//! Normalization layers.

use anyhow::{Result, ensure};

use super::Declared::{Float, Int};
use super::Operator;
use super::broadcast::agree;
use crate::{Builder, Site};

pub const OPERATORS: &[Operator] = &[Operator::composite("BatchNormalization", 5..=5, expand_batch_normalization)
    .attributes(&[Float("epsilon"), Float("momentum"), Int("training_mode")])
    .parameters(&[1, 2])
    .settings(&[3, 4])];

/// Shapes one value per channel so that it broadcasts over a tensor of this rank.
pub fn per_channel(b: &Builder, values: &str, rank: usize) -> String {
    b.unsqueeze(values, &(1..rank as i64 - 1).collect::<Vec<_>>())
}

/// The inference behaviour. Folding to one gain and one shift first rounds as onnxruntime does.
fn expand_batch_normalization(site: &Site, b: &Builder) -> Result<Vec<String>> {
    ensure!(!site.node.flag("training_mode"), "training_mode is on; export the model for inference");
    let x = site.float_input(0)?;
    for fact in site.present().skip(1) {
        agree(&fact.shape, &[x.shape.get(1).copied().unwrap_or(Some(1))])?;
    }
    let [input, scale, bias, mean, variance] = [0, 1, 2, 3, 4].map(|index| site.name(index));
    let deviation = b.op("Sqrt", &[&b.add(variance, &b.float(site.node.float("epsilon").unwrap_or(1e-5)))]);
    let gain = b.mul(&b.op("Reciprocal", &[&deviation]), scale);
    let shift = b.sub(bias, &b.mul(mean, &gain));
    Ok(vec![b.add(&b.mul(input, &per_channel(b, &gain, x.rank())), &per_channel(b, &shift, x.rank()))])
}
