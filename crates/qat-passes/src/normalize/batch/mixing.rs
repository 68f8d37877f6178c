//! Tells whether a node mixes samples in a way that its shapes do not show.

use qat_graph::InferenceContext;
use qat_graph::operators::layer::{self, LayerKind};
use qat_graph::operators::{self, Role};

use super::BatchRewriter;

impl BatchRewriter<'_> {
    /// Whether each sample's results depend on that sample alone, for a node whose outputs have
    /// grown as they should.
    pub(super) fn keeps_samples_apart(&self, ctx: &InferenceContext) -> bool {
        let node = ctx.node;
        let has_samples = |name: &String| self.places.contains_key(name);
        let holds_batch_size = |name: &String| {
            self.base.value(name).is_some() && !self.ignores_batch_size(name) && !has_samples(name)
        };
        // Expand and Resize take it as a size, but others would compute with it.
        if !node.is_any(&["Expand", "Resize"]) && node.inputs.iter().any(holds_batch_size) {
            return false;
        }
        // These pair each element of their indices with a place in their first input.
        if node.is_any(&["GatherElements", "ScatterElements"])
            && !node.inputs.iter().all(has_samples)
        {
            return false;
        }
        self.places
            .get(ctx.name(0))
            .is_none_or(|place| is_independent_along(ctx, place.axis))
    }
}

/// Whether the node treats each position along this axis of its first input by itself.
fn is_independent_along(ctx: &InferenceContext, axis: usize) -> bool {
    let node = ctx.node;
    if let Some(layer) = layer::of(node) {
        return match layer.kind() {
            LayerKind::Recurrent => axis == if node.flag("layout") { 0 } else { 1 },
            // A product that summed over the samples would have refused the grown batch.
            LayerKind::MatrixProduct if layer.is_standard() => true,
            _ => axis == 0,
        };
    }

    let own_axis = |default| ctx.axis(default).ok();
    // Whether the input at this position is known to list other axes only.
    let lists_other_axes = |index| match ctx.ints(index) {
        Ok(Some(listed)) => listed
            .iter()
            .all(|&at| ctx.input(0).axis(at).ok() != Some(axis)),
        _ => false,
    };
    match node.op_type.as_str() {
        "Softmax" | "LogSoftmax" | "Hardmax" | "Pack" | "Unpack" | "LpNormalization" | "TopK" => {
            own_axis(-1) != Some(axis)
        }
        "Concat" | "Split" | "LogCumSumExp" | "Gather" | "GatherElements" | "ScatterElements" => {
            own_axis(0) != Some(axis)
        }
        "LayerNormalization" | "RMSNormalization" | "SimplifiedLayerNormalization" => {
            own_axis(-1) > Some(axis)
        }
        "CumSum" | "CumProd" => lists_other_axes(1),
        "DFT" if ctx.optional(2).is_some() => lists_other_axes(2),
        "MeanVarianceNormalization" => (node.ints("axes").unwrap_or(&[0, 2, 3]).iter())
            .all(|&at| ctx.input(0).axis(at).ok() != Some(axis)),
        "ReverseSequence" => node.int("batch_axis").unwrap_or(1) == axis as i64,
        "Slice" => lists_other_axes(3),
        "Trilu" | "DFT" | "Det" | "Inverse" | "EyeLike" => axis + 2 < ctx.input(0).rank(),
        "GatherND" | "ScatterND" | "RoiAlign" => false,
        // Its range is that of the whole batch.
        "DynamicFakeQuant" => false,
        "Transpose" | "Expand" | "QuantizeLinear" | "DequantizeLinear" => true,
        kind => {
            kind.starts_with("Reduce") || operators::role(node) == Role::Elementwise || axis == 0
        }
    }
}
