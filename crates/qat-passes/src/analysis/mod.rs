//! The analysed model: a user's model with all that the passes work out about it, each part once.
//!
//! The analysis has four stages, and each builds on the one before:
//!
//! 1. [`AnalyzedModel::normalized`]: the graph in the one form that every pass expects.
//! 2. [`AnalyzedModel::with_zero_points`]: each Q and DQ has a constant scale and zero point.
//! 3. [`AnalyzedModel::fused`]: FakeQuant nodes stand in place of Q and DQ.
//! 4. [`AnalyzedModel::working`]: that graph, with the type and shape of each value.
//!
//! The [`pipeline`](crate::pipeline) module adds the methods that build graphs from the analysis.

mod fingerprint;
mod working;

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use anyhow::Result;
use qat_graph::{Facts, Model};

use crate::graph_analysis::SharedAnswers;
use crate::integer_forms::lower;
use crate::normalize::{Normalized, Scope, normalize, to_inference_mode};
use crate::quantizers::{Fused, WithZeroPoints, dequantize_output, fuse, resolve_zero_points};
use fingerprint::fingerprint;
pub use working::{FloatParts, WorkingGraph};

/// The target of the one `debug` record that each normalization logs.
pub const LOG_TARGET: &str = "qat::analysis";

/// A model, the part of it that is worked on, and its analysis.
///
/// It is immutable, and its clones share everything. A stage is computed when it is first asked
/// for, and then kept. So making the value costs nothing, and a model that one job must refuse can
/// still serve another: one in training mode cannot be scored as it is, but it can be trained.
///
/// The stages keep tensors of their own, such as a float copy of each integer weight. To free
/// those, drop the value and keep only its [`source`](Self::source).
#[derive(Clone)]
pub struct AnalyzedModel {
    source: Arc<Model>,
    scope: Scope,
    stages: Arc<Stages>,
    variants: Arc<Variants>,
}

/// The stages that have been computed. A stage that failed stays empty.
#[derive(Default)]
struct Stages {
    normalized: OnceLock<Normalized>,
    with_zero_points: OnceLock<WithZeroPoints>,
    fused: OnceLock<Fused>,
    facts: OnceLock<Facts>,
    answers: SharedAnswers,
}

/// The other graphs that have been derived from the same source. Each has an analysis of its own.
#[derive(Default)]
struct Variants {
    other_scopes: Mutex<Vec<AnalyzedModel>>,
    /// Holds `None` if no layer is in training mode.
    inference_mode: OnceLock<Option<AnalyzedModel>>,
    /// Holds `None` if the loss would not read quantized integers.
    real_output: OnceLock<Option<RealOutput>>,
}

/// A model whose quantized output has been given a DequantizeLinear, for the loss to read.
pub(crate) struct RealOutput {
    /// The model with the added output. Its scope ends there.
    pub model: AnalyzedModel,
    /// The name of the source's output, which holds integers.
    pub quantized: String,
    /// The name of the added output, which holds the real numbers that those stand for.
    pub real: String,
}

impl AnalyzedModel {
    /// Takes a model and the part of it to work on. Nothing is computed yet.
    pub fn new(source: Model, scope: Scope) -> Self {
        Self::unanalyzed(Arc::new(source), scope)
    }

    fn unanalyzed(source: Arc<Model>, scope: Scope) -> Self {
        Self {
            source,
            scope,
            stages: Arc::default(),
            variants: Arc::default(),
        }
    }

    /// Returns the model as the user gave it.
    pub fn source(&self) -> &Model {
        &self.source
    }

    /// Returns the part of the model that is worked on.
    pub fn scope(&self) -> &Scope {
        &self.scope
    }

    /// Returns the normalized graph, and the way back from it to the source.
    ///
    /// Fails with [`Unsupported`](crate::normalize::Unsupported) if the model has operators or
    /// attributes that we lack.
    pub fn normalized(&self) -> Result<&Normalized> {
        get_or_try_init(&self.stages.normalized, || {
            // The macro evaluates its arguments only if the level is enabled.
            log::debug!(
                target: LOG_TARGET,
                "normalizing the graph {:016x} within {:?}",
                fingerprint(&self.source),
                self.scope
            );
            normalize(&self.source, &self.scope)
        })
    }

    /// Returns the normalized graph in which each Q and DQ reads its scale and its zero point
    /// straight from initializers.
    pub fn with_zero_points(&self) -> Result<&WithZeroPoints> {
        get_or_try_init(&self.stages.with_zero_points, || {
            resolve_zero_points(&self.normalized()?.graph)
        })
    }

    /// Returns the graph with FakeQuant in place of Q and DQ, and its quantizers. It still has
    /// composite operators.
    pub fn fused(&self) -> Result<&Fused> {
        get_or_try_init(&self.stages.fused, || fuse(self.with_zero_points()?))
    }

    /// Returns the fused graph with its shapes. Nothing more can fail to be analysed then.
    pub fn working(&self) -> Result<WorkingGraph<'_>> {
        let graph = &self.fused()?.graph;
        Ok(WorkingGraph {
            graph,
            facts: get_or_try_init(&self.stages.facts, || Facts::of(graph))?,
            normalized: self.normalized()?,
            scope: &self.scope,
            answers: &self.stages.answers,
        })
    }

    /// Returns another model in the same scope. It shares this analysis if it computes with the
    /// same graph and constants, as it does when only its metadata differs.
    #[must_use]
    pub fn with_source(&self, source: Model) -> Self {
        let is_same = has_same_graph(&self.source, &source);
        let mut other = Self::new(source, self.scope.clone());
        if is_same {
            other.stages = Arc::clone(&self.stages);
        }
        other
    }

    /// Returns the same model in another scope. Asking twice gives the same analysis.
    #[must_use]
    pub fn with_scope(&self, scope: &Scope) -> Self {
        if *scope == self.scope {
            return self.clone();
        }
        let mut others = self
            .variants
            .other_scopes
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = others.iter().find(|other| other.scope == *scope) {
            return known.clone();
        }
        let other = Self::unanalyzed(Arc::clone(&self.source), scope.clone());
        others.push(other.clone());
        other
    }

    /// Returns the model as it behaves when it is deployed. That is this very model, unless some
    /// of its layers were exported in training mode.
    pub fn in_inference_mode(&self) -> &Self {
        self.switched_to_inference_mode().unwrap_or(self)
    }

    /// Whether some layers were exported in training mode.
    pub fn has_training_mode(&self) -> bool {
        self.switched_to_inference_mode().is_some()
    }

    fn switched_to_inference_mode(&self) -> Option<&Self> {
        let switch = || {
            Some(Self::new(
                to_inference_mode(&self.source)?,
                self.scope.clone(),
            ))
        };
        self.variants.inference_mode.get_or_init(switch).as_ref()
    }

    /// Returns the model with a real output, if a loss in this scope would read quantized integers.
    pub(crate) fn real_output(&self) -> Option<&RealOutput> {
        let dequantize = || {
            let quantized = match self.scope.ends.as_slice() {
                [] => &self.source.graph.outputs.first()?.name,
                [only] => only,
                _ => return None,
            };
            // A node such as QLinearConv ends in a QuantizeLinear of its own.
            let lowered = lower(&self.source).ok()?;
            let source = lowered.as_ref().map_or(self.source(), |own| &own.model);
            let (model, real) = dequantize_output(source, quantized)?;
            let scope = Scope {
                ends: vec![real.clone()],
                ..self.scope.clone()
            };
            Some(RealOutput {
                model: Self::new(model, scope),
                quantized: quantized.clone(),
                real,
            })
        };
        self.variants.real_output.get_or_init(dequantize).as_ref()
    }
}

/// Takes a model in the default scope.
impl From<Model> for AnalyzedModel {
    fn from(source: Model) -> Self {
        Self::new(source, Scope::default())
    }
}

impl fmt::Debug for AnalyzedModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AnalyzedModel")
            .field("graph", &self.source.graph.name)
            .field("scope", &self.scope)
            .finish_non_exhaustive()
    }
}

/// Whether two models agree in all that the analysis reads.
fn has_same_graph(a: &Model, b: &Model) -> bool {
    // Two maps are equal in any order, but the order of the initializers is that of a checkpoint.
    let has_same_order = a.graph.initializers.keys().eq(b.graph.initializers.keys());
    has_same_order && a.opsets == b.opsets && a.functions == b.functions && a.graph == b.graph
}

/// Does what the unstable `OnceLock::get_or_try_init` does.
fn get_or_try_init<T>(cell: &OnceLock<T>, compute: impl FnOnce() -> Result<T>) -> Result<&T> {
    if let Some(known) = cell.get() {
        return Ok(known);
    }
    let computed = compute()?;
    Ok(cell.get_or_init(|| computed))
}

#[cfg(test)]
mod tests {
    use qat_graph::{DType, Tensor};

    use super::*;
    use crate::testing::{graph, integers, model, node, quantized_layer};

    fn share_analysis(a: &AnalyzedModel, b: &AnalyzedModel) -> bool {
        std::ptr::eq(a.normalized().unwrap(), b.normalized().unwrap())
    }

    #[test]
    fn the_same_graph_in_the_same_scope_is_analysed_once() {
        let analyzed = AnalyzedModel::from(model(quantized_layer(), 13));
        assert!(share_analysis(&analyzed, &analyzed.clone()));
        assert!(share_analysis(&analyzed, analyzed.in_inference_mode()));
        assert!(share_analysis(
            &analyzed,
            &analyzed.with_scope(&Scope::default())
        ));

        let whole = Scope {
            is_whole: true,
            ..Scope::default()
        };
        assert!(!share_analysis(&analyzed, &analyzed.with_scope(&whole)));
        assert!(share_analysis(
            &analyzed.with_scope(&whole),
            &analyzed.with_scope(&whole)
        ));
    }

    #[test]
    fn new_metadata_keeps_the_analysis_and_new_numbers_do_not() {
        let analyzed = AnalyzedModel::from(model(quantized_layer(), 13));
        let mut source = analyzed.source().clone();
        source.producer = "another".into();
        let renamed = analyzed.with_source(source.clone());
        assert!(share_analysis(&analyzed, &renamed));
        assert_eq!(renamed.source().producer, "another");
        assert_eq!(fingerprint(&source), fingerprint(analyzed.source()));

        source.graph.set_constant("x_scale", Tensor::scalar(0.25));
        assert_ne!(fingerprint(&source), fingerprint(analyzed.source()));
        assert!(!share_analysis(&analyzed, &analyzed.with_source(source)));
    }

    #[test]
    fn a_model_in_training_mode_has_a_variant_that_is_not() {
        let constants = [
            ("ratio", Tensor::scalar(0.5)),
            ("on", integers(DType::Bool, &[], &[1])),
        ];
        let source = model(
            graph(&[2], &constants, [node("y = Dropout x ratio on")]),
            13,
        );
        let analyzed = AnalyzedModel::from(source);
        assert!(analyzed.has_training_mode());
        assert!(!analyzed.in_inference_mode().has_training_mode());
        assert!(share_analysis(
            analyzed.in_inference_mode(),
            analyzed.clone().in_inference_mode()
        ));
    }
}
