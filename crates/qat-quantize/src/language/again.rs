//! Rounds the weights of a decoder that another tool has packed again, from its float model. The
//! graph stays as it is, so nothing is rotated.

use std::collections::HashMap;

use anyhow::Result;
use qat_base::Monitor;
use qat_data::Dataset;
use qat_graph::{DType, Graph};
use qat_passes::analysis::AnalyzedModel;
use qat_passes::constants::replace_constants;
use qat_passes::packed::{MATMUL_NBITS, PackedWeight, packed_weights};
use qat_runtime::Device;

use super::blockwise::Balancing;
use super::decoder::Decoder;
use super::format::Format;
use super::{flat, round};
use crate::options::QuantizeOptions;

/// Returns a model with MatMulNBits whose levels and scales are found anew, with compensation.
///
/// Returns `None` unless the `float` model is a decoder that has each of those layers. Whether its
/// weights are the ones that were packed only a score can tell.
pub fn round_again(
    packed: &AnalyzedModel,
    float: &AnalyzedModel,
    data: &Dataset,
    device: &Device,
    options: &QuantizeOptions,
    monitor: &dyn Monitor,
) -> Result<Option<AnalyzedModel>> {
    let float = flat(float)?;
    let Some(mut decoder) = Decoder::of(&float)? else {
        return Ok(None);
    };
    let mut model = packed.source().clone();
    let weights = packed_weights(&model);
    let Some(pairs) = pair_up(&mut decoder, &model.graph, &weights) else {
        return Ok(None);
    };
    let (candidates, _) = round(&mut decoder, data, Balancing::Off, device, options, monitor)?;

    let mut constants = HashMap::new();
    for (matrix, old) in pairs {
        let new = &candidates[matrix][0].packed;
        let zero_points = old.zero_points.as_ref().zip(new.zero_points.as_ref());
        let parts = [(&old.levels, &new.levels), (&old.scales, &new.scales)];
        for (old, new) in parts.into_iter().chain(zero_points) {
            constants.insert(old.name.clone(), new.reshaped(old.tensor.shape()));
        }
    }
    replace_constants(&mut model.graph, &constants);
    Ok(Some(packed.with_source(model)))
}

/// Finds the matrix of each MatMulNBits by the name of its output, and gives it that node's format.
fn pair_up<'w>(
    decoder: &mut Decoder,
    graph: &Graph,
    weights: &'w [PackedWeight],
) -> Option<Vec<(usize, &'w PackedWeight)>> {
    let mut pairs = Vec::new();
    for node in graph.nodes.iter().filter(|node| node.is(MATMUL_NBITS)) {
        let is_own = |weight: &&PackedWeight| node.input(1) == Some(&weight.levels.name);
        let weight = weights.iter().find(is_own)?;
        let position = decoder.sites.get(node.output(0)?)?.matrices[0];
        let matrix = &mut decoder.matrices[position];

        let layout = weight.layout;
        let zero_points = weight.zero_points.as_ref();
        let format = Format {
            dtype: layout.level_type(zero_points.is_some()),
            block_size: layout.block_size,
            scale_type: weight.scales.tensor.dtype(),
        };
        let fits = format.layout(matrix.rows, matrix.columns) == layout
            && weight.levels.tensor.len() == layout.weight_shape().iter().product::<usize>()
            && zero_points.is_none_or(|own| own.tensor.dtype() == DType::UInt8)
            && matrix.formats.iter().all(|&known| known == format);
        fits.then_some(())?;
        matrix.formats = vec![format];
        pairs.push((position, weight));
    }
    (!pairs.is_empty()).then_some(pairs)
}
