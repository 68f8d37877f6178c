//! Decides which packed weights keep their levels in training.

use qat_graph::Model;

use super::description::Description;
use super::options::Options;
use crate::analysis::AnalyzedModel;
use crate::packed::{FrozenWeight, PackedWeight, Unpacked, packed_weights, unpack};
use crate::parameters::Selection;

/// The most packed weights of a model whose levels train by default. Each takes 16 bytes then, for
/// its master, its gradient and AdamW's moments, where a frozen one takes about one.
const MAX_UNPACKED_WEIGHTS: usize = 1 << 24;

/// Returns the model in which the packed weights whose levels train are unpacked.
pub fn with_trainable_levels(model: &AnalyzedModel, selection: &Selection) -> AnalyzedModel {
    let total: usize = (packed_weights(model.source()).iter())
        .map(PackedWeight::count)
        .sum();
    let trains = |weight: &PackedWeight| {
        let name = &weight.levels.name;
        selection.asks_for(name) || (total <= MAX_UNPACKED_WEIGHTS && !selection.is_frozen(name))
    };
    match unpack(model.source(), trains) {
        Some(unpacked) => model.with_source(unpacked.model),
        None => model.clone(),
    }
}

impl Description {
    /// Returns the source as training saw it, if the levels of any packed weight trained.
    pub fn unpacked(&self, source: &Model) -> Option<Unpacked> {
        unpack(source, |weight| {
            let mut quantizers = self.quantizers.iter();
            quantizers.any(|quantizer| quantizer.tensor == weight.levels.name)
        })
    }
}

/// Says what trains of the weights that stay packed, unless there are none or the user chose so.
pub fn frozen_levels_notice(
    weights: &[FrozenWeight],
    selection: &Selection,
    options: &Options,
) -> Option<String> {
    let first = (weights.iter()).find(|weight| !selection.is_frozen(&weight.levels))?;
    let scales = if options.learn_scales {
        "their scales train, and so do the model's float weights, such as its gains"
    } else {
        "only the model's float weights train, and with `learn_scales` their scales too"
    };
    Some(format!(
        "to save memory, packed weights keep their levels ({}, such as '{}'): {scales}; \
         `train` names those whose levels should train, at 16 bytes a weight",
        weights.len(),
        first.levels
    ))
}
