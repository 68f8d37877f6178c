//! Makes a QDQ model compute in its engine, under that engine's default settings, what it computes here.
//!
//! It serves the models that we quantize and those that users bring alike. It changes numbers where that is enough,
//! and the graph only where it must. A model that needs nothing comes back as it was.

mod accuracy_level;
mod biases;
mod patch;

use std::collections::{HashMap, HashSet};

use anyhow::{Result, bail};
use qat_base::Monitor;
use qat_data::Dataset;
use qat_graph::{DType, Model, Node, Tensor};
use qat_passes::export::{narrow_weights, widen_ranges};
use qat_passes::normalize::flattened;
use qat_runtime::Device;

use crate::{QuantizeOptions, Target, Verdict, findings};
pub use biases::RoundedBiases;
pub(crate) use patch::barrier;
use patch::{Patch, patched};
use qat_targets::{Cause, Hazard, Reader, Remedy, dynamic_shapes};

/// How many refused nodes an error lists.
const MAX_LISTED: usize = 5;

/// The engine that a model is meant for, and data on which to try the model.
pub struct Engine<'a> {
    pub options: &'a QuantizeOptions,
    pub data: &'a Dataset,
    pub device: &'a Device,
    /// Takes the progress of trying the model, and may cancel it.
    pub monitor: &'a dyn Monitor,
}

/// A model that suits its engine.
pub struct Adapted {
    pub model: Model,
    /// What was changed, for the owner of a model that was quantized elsewhere.
    pub changes: Vec<String>,
    /// What every user should know.
    pub notices: Vec<String>,
}

impl Engine<'_> {
    /// Mends what the engine would mishandle, and fails on what it would refuse all the same. Weights that need other
    /// scales are rounded from those of the `float` model, if there is one.
    pub fn adapt(&self, model: Model, float: Option<&Model>) -> Result<Adapted> {
        let mut adapted = Adapted { model, changes: Vec::new(), notices: Vec::new() };
        self.reduce_range(&mut adapted, float)?;
        self.mend_hazards(&mut adapted)?;
        if let Some((model, notice)) = accuracy_level::with_exact_products(&flattened(&adapted.model, 0)?, self)? {
            adapted.model = model;
            adapted.notices.extend(notice);
        }
        if self.options.target != Target::Ort {
            self.mend_refusals(&mut adapted)?;
        }
        let dynamic = dynamic_shapes(&adapted.model, self.options.target);
        adapted.notices.extend(dynamic.first().map(|finding| format!("{}: {}", finding.node, finding.reason)));
        Ok(adapted)
    }

    fn reduce_range(&self, adapted: &mut Adapted, float: Option<&Model>) -> Result<()> {
        if !self.options.avoids_saturation() {
            return Ok(());
        }
        let mut weights = HashSet::new();
        Reader::new(&flattened(&adapted.model, 0)?, Target::Ort).visit(&mut |reader| {
            for hazard in reader.hazards() {
                if let Some(Remedy::Narrow(name)) = hazard.remedy {
                    weights.insert(name.to_owned());
                }
            }
        });
        if !weights.is_empty() {
            adapted.model = narrow_weights(&adapted.model, &weights, &self.options.scope(), float)?;
            adapted.changes.push(
                "int8 weights are rounded anew within ±64, as x86 CPUs without VNNI saturate beyond that; \
                 --reduce-range=false keeps their range, and so does a --target other than ort"
                    .into(),
            );
        }
        Ok(())
    }

    fn mend_hazards(&self, adapted: &mut Adapted) -> Result<()> {
        // A new scale changes the grid of a bias, so a second round may find more.
        for _ in 0..2 {
            let mut first_changes = [None, None];
            let mended = patched(&flattened(&adapted.model, 0)?, self.options.target, |reader, patch| {
                for hazard in reader.hazards().iter().filter(|hazard| self.must_mend(hazard)) {
                    let has_barrier = apply_remedy(reader, hazard, patch);
                    let outcome = if has_barrier {
                        "a Sum of one input now prevents that"
                    } else {
                        "its constants now allow for that"
                    };
                    first_changes[usize::from(has_barrier)]
                        .get_or_insert_with(|| format!("{}: {}; {outcome}", hazard.node.describe(), hazard.reason));
                }
            });
            let Some(mended) = mended else { break };
            adapted.model = mended;
            adapted.changes.extend(first_changes.into_iter().flatten());
        }
        Ok(())
    }

    fn must_mend(&self, hazard: &Hazard) -> bool {
        match hazard.remedy {
            Some(Remedy::Narrow(_)) => self.options.avoids_saturation(),
            _ => !hazard.is_harmless_now(),
        }
    }

    /// For TensorRT and QNN. What cannot be mended without quantizing anew is an error.
    fn mend_refusals(&self, adapted: &mut Adapted) -> Result<()> {
        let target = self.options.target;
        if target == Target::TensorRt
            && let Some(model) = biases::with_float_biases(&flattened(&adapted.model, 0)?, target, |_| true)
        {
            adapted.model = model;
            adapted.changes.push(format!("the int32 biases become floats, as the target {target} takes no others"));
        }
        let mut refused = findings(&adapted.model, target)?;
        if refused.iter().any(|finding| Cause::of(finding) == Cause::NarrowRange) {
            adapted.model = widen_ranges(&adapted.model, target.least_range(), &self.options.scope())?;
            adapted.changes.push(format!("ranges that are too narrow for the target {target} are widened"));
            refused = findings(&adapted.model, target)?;
        }
        refused.retain(|finding| finding.verdict == Verdict::Refused);
        if refused.is_empty() {
            return Ok(());
        }
        let lines: String = refused
            .iter()
            .take(MAX_LISTED)
            .map(|finding| format!("  {}: {}\n", finding.node, finding.reason))
            .collect();
        bail!(
            "the target {target} would refuse the model:\n{lines}`qat inspect --target {target}` lists all {} findings \
             of this kind; start from the float model, or choose another --target",
            refused.len()
        )
    }
}

/// Returns whether it took a barrier. A weight that is still too wide here has a scale that cannot change.
fn apply_remedy(reader: &Reader, hazard: &Hazard, patch: &mut Patch) -> bool {
    match &hazard.remedy {
        Some(Remedy::RoundBias { index, scales, .. }) => {
            let old = &hazard.node.inputs[*index];
            if let Some(bias) = reader.value(old) {
                let name = patch.supersede(reader, old, biases::rounded(bias, scales));
                patch.rewire(hazard.node, *index, &name, None);
            }
            false
        }
        Some(Remedy::SetScale(name, scale)) => {
            patch.set_constant(name, scale.clone());
            false
        }
        Some(Remedy::MakeUnsigned) => {
            make_unsigned(reader, hazard.node, patch);
            false
        }
        Some(Remedy::Narrow(_)) | None => {
            patch.add_barrier(hazard.barrier.0, hazard.barrier.1);
            true
        }
    }
}

/// Shifts the levels of an int8 quantizer by 128, which changes no value.
fn make_unsigned(reader: &Reader, quantize: &Node, patch: &mut Patch) {
    let dequantizers = reader.links.readers(&quantize.outputs[0]).iter().map(|(node, _)| *node);
    let mut shifted = HashMap::new();
    for node in [quantize].into_iter().chain(dequantizers) {
        let Some(old) = reader.constant(node, 2) else { continue };
        let name = shifted.entry(&node.inputs[2]).or_insert_with(|| {
            let zero_point = Tensor::from_integers(DType::UInt8, old.shape(), vec![old.to_i64()[0] + 128]);
            patch.add_constant(&format!("{}_unsigned", node.inputs[2]), zero_point)
        });
        patch.edit(node, None, |node| node.inputs[2].clone_from(name));
    }
    patch.edit(quantize, None, |node| _ = node.remove_attribute("output_dtype"));
    patch.forget_type(&quantize.outputs[0]);
}
