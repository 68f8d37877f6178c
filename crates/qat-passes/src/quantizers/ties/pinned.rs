//! Finds the scales that must not change, and those that must not grow.

use std::collections::HashSet;

use qat_graph::operators::moves_elements;
use qat_graph::{DType, Node, Tensor, UseDef};

use super::groups::ScaleGroups;
use super::{BiasTie, Graphs};
use crate::quantizers::operators::{is_barrier, is_standard_layer};
use crate::quantizers::zero_points::scale_names;
use crate::quantizers::{Origin, Quantizer};

/// The greatest top of a range that is taken for the bound of a deleted Clip.
const MAX_CLIP_BOUND: f32 = 32.5;

/// Returns the leaders of the groups whose value must not change. `fixed` names the constants that
/// export cannot write.
pub(super) fn pinned_scales<'a>(
    graphs: &Graphs<'a>,
    groups: &ScaleGroups<'a>,
    ties: &[BiasTie],
    fixed: &HashSet<&str>,
) -> HashSet<&'a str> {
    let is_spelled_out = |scale: &&str| {
        graphs
            .fused
            .readers(scale)
            .iter()
            .any(|(reader, index)| !reader.is("qat.FakeQuant") || *index != 1)
    };
    let spelled_out = scale_names(graphs.source.graph).filter(is_spelled_out);
    let mut pinned: HashSet<_> = spelled_out.map(|scale| groups.leader(scale)).collect();

    let tied: HashSet<_> = ties
        .iter()
        .map(|tie| (tie.dequantized.as_str(), tie.reader.as_str()))
        .collect();
    for quantizer in graphs.quantizers {
        let is_tied =
            |(reader, _): &(&Node, usize)| tied.contains(&(&quantizer.output, &reader.outputs[0]));
        let is_untied_int32 = quantizer.spec.dtype == DType::Int32
            && !graphs.fused.readers(&quantizer.output).iter().all(is_tied);
        if is_untied_int32
            || has_fixed_range(&graphs.fused, quantizer)
            || would_write_any(quantizer, fixed)
        {
            pinned.insert(groups.leader(&quantizer.scale));
        }
    }
    pinned
}

/// Whether a new scale for this quantizer would make export write one of these constants.
fn would_write_any(quantizer: &Quantizer, constants: &HashSet<&str>) -> bool {
    let is_listed = |name: &String| constants.contains(name.as_str());
    is_listed(&quantizer.scale)
        || quantizer.scale_copies.iter().any(is_listed)
        || quantizer.origin == Origin::IntegerWeight && is_listed(&quantizer.tensor)
}

/// Whether engines prescribe the quantizer's range. They give a Softmax the range 0 to 1, and
/// Qualcomm's fix that of a 16-bit Sigmoid or Tanh too.
fn has_fixed_range(fused: &UseDef, quantizer: &Quantizer) -> bool {
    let (origin, _) = fused.trace_back(&quantizer.tensor, |node| {
        moves_elements(node) || is_barrier(node)
    });
    let Some(producer) = fused.producer(origin) else {
        return false;
    };
    let is_prescribed =
        |scale: &Tensor| *scale.to_f32() == [2f32.powi(-16)] || *scale.to_f32() == [2f32.powi(-15)];
    producer.is("Softmax")
        || producer.is_any(&["Sigmoid", "Tanh"])
            && fused
                .graph
                .constant(&quantizer.scale)
                .is_some_and(is_prescribed)
}

/// Whether a layer's output is quantized from exactly 0 to a whole number, as after ReLU6.
pub fn stands_for_clip(fused: &UseDef, quantizer: &Quantizer) -> bool {
    let scalar = |name| {
        fused
            .graph
            .constant(name)
            .filter(|value| value.len() == 1)
            .map(|value| value.to_f32()[0])
    };
    let Some(scale) = scalar(&quantizer.scale) else {
        return false;
    };
    let Some(zero_point) = scalar(&quantizer.zero_point) else {
        return false;
    };

    let (origin, _) = fused.trace_back(&quantizer.tensor, is_barrier);
    let ends_layer =
        |node: &Node| is_standard_layer(node) || node.is_any(&["Add", "BatchNormalization"]);
    let follows_layer = fused.producer(origin).is_some_and(ends_layer);
    let starts_at_zero = zero_point == quantizer.spec.min;
    let top = scale * (quantizer.spec.max - zero_point);
    let is_whole = (top - top.round()).abs() < 1e-5 * top;
    follows_layer && starts_at_zero && top <= MAX_CLIP_BOUND && is_whole
}
