//! Makes a QDQ model compute in its engine, under that engine's default settings, what it computes
//! here.
//!
//! It serves the models that we quantize and those that users bring alike. It changes numbers where
//! that is enough, and the graph only where it must. A model that needs nothing comes back as it
//! was.

mod accuracy_level;
mod biases;
mod patch;
mod remedies;

use std::collections::HashSet;

use anyhow::Result;
use qat_base::{ErrorKind, Monitor};
use qat_data::Dataset;
use qat_graph::Model;
use qat_passes::analysis::AnalyzedModel;
use qat_passes::export::{narrow_weights, widen_ranges};
use qat_passes::normalize::flattened;
use qat_runtime::Device;
use qat_targets::{
    Cause, Finding, Hazard, Reader, Remedy, Target, Verdict, dynamic_shapes, findings,
    saturating_weights,
};

use crate::options::QuantizeOptions;
pub use biases::{with_integer_biases, with_restored_biases};
pub(crate) use patch::barrier;
use patch::patched;
use remedies::{Mended, mend};

/// The most refused nodes that an error lists.
const MAX_LISTED: usize = 5;
/// The most searches for hazards. A new scale changes the grid of a bias, so a second search may
/// find more.
const MAX_HAZARD_ROUNDS: usize = 2;

/// The engine that a model is meant for, and data on which to try the model.
pub struct EngineAdapter<'a> {
    /// Names the target, and says how it is set up.
    pub options: &'a QuantizeOptions,
    /// The samples on which the engine's own rounding is tried.
    pub data: &'a Dataset,
    /// The device that runs those trials.
    pub device: &'a Device,
    /// Takes the progress of the trials, and may cancel them.
    pub monitor: &'a dyn Monitor,
}

/// A model that suits its engine.
pub struct Adapted {
    /// The model with its analysis, which is the given one if nothing had to change.
    pub model: AnalyzedModel,
    /// What was changed, for the owner of a model that was quantized elsewhere.
    pub changes: Vec<String>,
    /// What every user should know.
    pub notices: Vec<String>,
}

impl Adapted {
    fn set_model(&mut self, model: Model) {
        self.model = self.model.with_source(model);
    }

    /// Returns the model without functions, as the engines' rules read it.
    fn flattened(&self) -> Result<Model> {
        flattened(self.model.source(), 0)
    }
}

impl EngineAdapter<'_> {
    /// Mends what the engine would mishandle, and fails on what it would refuse all the same.
    ///
    /// Weights that need other scales are rounded from those of the `float` model, if there is one.
    pub fn adapt(&self, model: &AnalyzedModel, float: Option<&AnalyzedModel>) -> Result<Adapted> {
        let target = self.options.target;
        let mut adapted = Adapted {
            model: model.clone(),
            changes: Vec::new(),
            notices: Vec::new(),
        };
        if self.options.avoids_saturation() {
            self.reduce_range(&mut adapted, float)?;
        }
        self.mend_hazards(&mut adapted)?;
        self.choose_accuracy_level(&mut adapted)?;
        if target != Target::Ort {
            self.mend_refusals(&mut adapted)?;
        }
        if let Some(finding) = dynamic_shapes(adapted.model.source(), target).first() {
            adapted
                .notices
                .push(format!("{}: {}", finding.node, finding.reason));
        }
        Ok(adapted)
    }

    /// Rounds anew the int8 weights that would saturate in onnxruntime on a CPU without VNNI.
    fn reduce_range(&self, adapted: &mut Adapted, float: Option<&AnalyzedModel>) -> Result<()> {
        let mut weights = HashSet::new();
        Reader::new(&adapted.flattened()?, Target::Ort).visit(&mut |reader| {
            for hazard in reader.hazards() {
                if let Some(Remedy::Narrow(name)) = hazard.remedy {
                    weights.insert(name.to_owned());
                }
            }
        });
        // A model that names its integer kernels has been run with them, so it keeps its precision.
        let in_kernels = saturating_weights(adapted.model.source())?;
        if self.options.reduce_range {
            weights.extend(in_kernels.into_iter().map(|weight| weight.levels));
        } else if !in_kernels.is_empty() {
            adapted.notices.push(
                "its int8 weights go beyond ±64, where x86 CPUs without VNNI can saturate; \
                 they keep that range, unless `reduce_range` is given"
                    .into(),
            );
        }
        if weights.is_empty() {
            return Ok(());
        }
        adapted.set_model(narrow_weights(
            &adapted.model,
            &weights,
            &self.options.scope(),
            float,
        )?);
        adapted.changes.push(
            "int8 weights are rounded anew within ±64, as x86 CPUs without VNNI saturate beyond \
             that; `reduce_range=false` keeps their range, and so does a `target` other than ort"
                .into(),
        );
        Ok(())
    }

    /// Mends the places that onnxruntime's optimizer would mishandle. Each round tells of the first
    /// that new constants have mended, and of the first that took a barrier.
    fn mend_hazards(&self, adapted: &mut Adapted) -> Result<()> {
        for _ in 0..MAX_HAZARD_ROUNDS {
            let mut first_by_constants = None;
            let mut first_by_barrier = None;
            let mended = patched(
                &adapted.flattened()?,
                self.options.target,
                |reader, patch| {
                    for hazard in reader
                        .hazards()
                        .iter()
                        .filter(|hazard| self.must_mend(hazard))
                    {
                        let (first, outcome) = match mend(reader, hazard, patch) {
                            Mended::ByConstants => {
                                (&mut first_by_constants, "its constants now allow for that")
                            }
                            Mended::ByBarrier => (
                                &mut first_by_barrier,
                                "a Sum of one input now prevents that",
                            ),
                        };
                        if first.is_none() {
                            *first = Some(format!(
                                "{}: {}; {outcome}",
                                hazard.node.describe(),
                                hazard.reason
                            ));
                        }
                    }
                },
            );
            let Some(mended) = mended else { break };
            adapted.set_model(mended);
            adapted.changes.extend(first_by_constants);
            adapted.changes.extend(first_by_barrier);
        }
        Ok(())
    }

    fn must_mend(&self, hazard: &Hazard) -> bool {
        match hazard.remedy {
            Some(Remedy::Narrow(_)) => self.options.avoids_saturation(),
            _ => !hazard.is_harmless_now(),
        }
    }

    /// Mends what TensorRT or QNN would refuse. What cannot be mended without quantizing anew is an
    /// error.
    fn mend_refusals(&self, adapted: &mut Adapted) -> Result<()> {
        let target = self.options.target;
        if target == Target::TensorRt
            && let Some(model) = biases::with_float_biases(&adapted.flattened()?, target, |_| true)
        {
            adapted.set_model(model);
            adapted.changes.push(format!(
                "the int32 biases become floats, as the target {target} takes no others"
            ));
        }
        let mut found = findings(adapted.model.source(), target)?;
        if found
            .iter()
            .any(|finding| Cause::of(finding) == Cause::NarrowRange)
        {
            adapted.set_model(widen_ranges(
                &adapted.model,
                target.min_range(),
                &self.options.scope(),
            )?);
            adapted.changes.push(format!(
                "ranges that are too narrow for the target {target} are widened"
            ));
            found = findings(adapted.model.source(), target)?;
        }
        found.retain(|finding| finding.verdict == Verdict::Refused);
        if found.is_empty() {
            Ok(())
        } else {
            Err(refusal(target, &found))
        }
    }
}

/// Returns the error that a target would refuse a model for these findings.
fn refusal(target: Target, refused: &[Finding]) -> anyhow::Error {
    let lines: String = refused
        .iter()
        .take(MAX_LISTED)
        .map(|finding| format!("  {}: {}\n", finding.node, finding.reason))
        .collect();
    ErrorKind::InvalidModel.error(format!(
        "the target {target} would refuse the model:\n{lines}`qat inspect` with `target={target}` \
         lists all {} findings of this kind; start from the float model, or choose another \
         `target`",
        refused.len()
    ))
}
