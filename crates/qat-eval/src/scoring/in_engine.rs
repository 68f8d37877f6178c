//! The outcome of checking a model in an engine.

use serde::{Deserialize, Serialize};

use super::metric::Evaluation;
use crate::engine::Library;

/// How a written model does in onnxruntime, on the samples that it was scored on.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct EngineScores {
    /// The version of onnxruntime, such as `1.23`.
    pub version: String,
    /// The model's scores there, with its latency.
    pub evaluation: Evaluation,
    /// The float model's latency there, if there is one that the engine runs.
    pub float_latency_ms: Option<f64>,
}

/// Gathers what was measured in this library.
pub fn engine_scores(
    library: &Library,
    evaluation: Evaluation,
    float_latency_ms: Option<f64>,
) -> EngineScores {
    EngineScores {
        version: library.version().into(),
        evaluation,
        float_latency_ms,
    }
}
