//! What goes wrong in the kernels of a model that names them itself, as with QLinearConv.

use anyhow::Result;
use qat_graph::{DType, Model};
use qat_passes::constants::writable_constants;
use qat_passes::integer_forms::{MultipliedWeight, lower};
use qat_passes::quantizers::REDUCED_LIMIT;

use super::kernels::SATURATION;
use crate::finding::{Finding, Objections, Verdict};

/// Lists the nodes in a model's integer forms that compute other values on some CPUs.
pub fn findings(model: &Model) -> Result<Vec<Finding>> {
    let finding = |weight: MultipliedWeight| {
        let mut found = Objections::default();
        let reason =
            format!("its int8 weight goes beyond ±64, where {SATURATION}; use `reduce_range`");
        found.add(Verdict::Inexact, reason);
        found.about(|| weight.node.clone())
    };
    Ok(saturating_weights(model)?
        .into_iter()
        .flat_map(finding)
        .collect())
}

/// Lists the int8 weights in a model's integer forms that saturate on x86 CPUs without VNNI.
pub fn saturating_weights(model: &Model) -> Result<Vec<MultipliedWeight>> {
    let Some(lowered) = lower(model)? else {
        return Ok(Vec::new());
    };
    let constants = writable_constants(&lowered.model.graph);
    let is_wide = |&level: &u8| f32::from((level as i8).unsigned_abs()) > REDUCED_LIMIT;
    let mut weights = lowered.weights;
    weights.retain(|weight| {
        let levels = constants.get(&weight.levels);
        levels.is_some_and(|own| own.dtype() == DType::Int8 && own.bytes().iter().any(is_wide))
    });
    Ok(weights)
}
