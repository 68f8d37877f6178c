//! What an engine would refuse in a QDQ model, or would not run in integers. It reads only the file's constants, so
//! operators that we cannot run are no obstacle.

mod hazards;
mod nodes;
mod quantizers;
mod reader;
mod requantized;
mod signed;

use anyhow::Result;
use qat_graph::{Model, ValueInfo};
use qat_passes::normalize::flattened;
use serde::Serialize;

use crate::Target;
pub use hazards::{Hazard, Remedy};
pub use reader::{Quantizer, Reader};

/// One thing that an engine would not take as it is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// What the engine would do.
    pub verdict: Verdict,
    /// The node's operator and name.
    pub node: String,
    /// Why.
    pub reason: String,
}

/// What an engine does with a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Verdict {
    /// It does not load the model, or cannot run it.
    Refused,
    /// It computes the node in float, or apart from its neighbours.
    Unfused,
    /// It runs the node, but computes other values than the model states, at least on some CPUs.
    Inexact,
}

/// The causes of findings that callers act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The engine has no integer kernel for a layer's types.
    NoKernel,
    /// A quantizer's range is narrower than the engine takes.
    NarrowRange,
    /// Anything else.
    Other,
}

impl Cause {
    /// Returns the cause of a finding.
    pub fn of(finding: &Finding) -> Self {
        if finding.reason.contains(crate::target::NO_KERNEL) {
            Self::NoKernel
        } else if finding.reason.ends_with(crate::target::NARROW_RANGE) {
            Self::NarrowRange
        } else {
            Self::Other
        }
    }
}

/// Lists what the engine would refuse, leave unfused or compute differently.
pub fn findings(model: &Model, target: Target) -> Result<Vec<Finding>> {
    let model = flattened(model, 0)?;
    let mut found = dynamic_shapes(&model, target);
    Reader::new(&model, target).visit(&mut |reader| add_findings(reader, &mut found));
    Ok(found)
}

/// Why the types of a QDQ model's layers give no integer kernels, if they give none.
pub fn missing_kernels(model: &Model, target: Target) -> Option<String> {
    let mut reasons = findings(model, target).ok()?.into_iter().map(|finding| finding.reason);
    reasons.find(|reason| reason.contains(crate::target::NO_KERNEL))
}

type Reasons = Vec<(Verdict, String)>;

fn add_findings(reader: &Reader, found: &mut Vec<Finding>) {
    for node in &reader.links.graph.nodes {
        let reasons = match reader.quantizer(node) {
            Some(quantizer) => reader.check_quantizer(&quantizer),
            None => reader.check_node(node),
        };
        found.extend(reasons.into_iter().map(|(verdict, reason)| Finding { verdict, node: node.describe(), reason }));
    }
    let hazards = reader.hazards().into_iter().filter(|hazard| !hazard.is_harmless_now());
    found.extend(hazards.map(|hazard| Finding {
        verdict: hazard.verdict,
        node: hazard.node.describe(),
        reason: hazard.reason,
    }));
}

/// Finds the inputs whose sizes QNN needs fixed. That can also be done as the model loads, so nothing is refused.
pub fn dynamic_shapes(model: &Model, target: Target) -> Vec<Finding> {
    let is_dynamic = |info: &&ValueInfo| {
        let is_static = info.shape.as_ref().is_some_and(|shape| shape.iter().all(|extent| extent.size().is_some()));
        target == Target::Qnn && !is_static && model.graph.constant(&info.name).is_none()
    };
    let finding = |info: &ValueInfo| Finding {
        verdict: Verdict::Unfused,
        node: format!("the input '{}'", info.name),
        reason: format!(
            "its shape {} is dynamic, and the target qnn runs only static shapes; fix the sizes with onnxruntime's \
             make_dynamic_shape_fixed, or with a free dimension override",
            info.show_shape()
        ),
    };
    model.graph.inputs.iter().filter(is_dynamic).map(finding).collect()
}
