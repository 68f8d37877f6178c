//! Applies the remedy of one hazard to a patch.

use std::collections::HashMap;

use qat_graph::{DType, Node, Tensor};
use qat_targets::{Hazard, Reader, Remedy};

use super::biases::rounded_bias;
use super::patch::ModelPatch;

/// How a hazard was mended.
pub enum Mended {
    /// Only constants have changed, so the engine keeps its integer kernel.
    ByConstants,
    /// A barrier keeps the engine's optimizer away.
    ByBarrier,
}

/// Mends a hazard by its remedy, or else with a barrier.
pub fn mend(reader: &Reader, hazard: &Hazard, patch: &mut ModelPatch) -> Mended {
    match &hazard.remedy {
        Some(Remedy::RoundBias { index, scales, .. }) => {
            let old = &hazard.node.inputs[*index];
            if let Some(bias) = reader.value(old) {
                let name = patch.supersede(reader, old, rounded_bias(bias, scales));
                patch.rewire(hazard.node, *index, &name);
            }
        }
        Some(Remedy::SetScale(name, scale)) => patch.set_constant(name, scale.clone()),
        Some(Remedy::MakeUnsigned) => make_unsigned(reader, hazard.node, patch),
        // A weight that is still too wide here has a scale that cannot change.
        Some(Remedy::Narrow(_)) | None => {
            let (node, index) = hazard.barrier;
            patch.add_barrier(node, index);
            return Mended::ByBarrier;
        }
    }
    Mended::ByConstants
}

/// Turns an int8 quantizer into a uint8 one. Shifting its zero point by 128 changes no value.
fn make_unsigned(reader: &Reader, quantize: &Node, patch: &mut ModelPatch) {
    let dequantizers = reader
        .use_def
        .readers(&quantize.outputs[0])
        .iter()
        .map(|(node, _)| *node);
    // The name of each zero point's unsigned copy.
    let mut copies = HashMap::new();
    for node in [quantize].into_iter().chain(dequantizers) {
        let Some(signed) = reader.constant(node, 2) else {
            continue;
        };
        let copy = copies.entry(&node.inputs[2]).or_insert_with(|| {
            let unsigned =
                Tensor::from_integers(DType::UInt8, signed.shape(), vec![signed.to_i64()[0] + 128]);
            patch.add_constant(&format!("{}_unsigned", node.inputs[2]), unsigned)
        });
        patch.rewire(node, 2, copy);
    }
    patch.edit(quantize, |node| {
        node.remove_attribute("output_dtype");
    });
    patch.forget_type(&quantize.outputs[0]);
}
