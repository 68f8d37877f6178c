//! Gives a culprit a wider type, or leaves it float if the target has none.

use anyhow::Result;
use qat_calibration::range::Grid;
use qat_graph::{DType, Node};
use qat_targets::layers::is_layer;
use qat_targets::{Target, Types};

use super::{Candidate, SensitivityCheck, WeightRead};
use crate::calibrate::Ranges;
use crate::placement::{NodeInput, Placement, RangeRule, weight_grid};

/// The first opset that has 16-bit quantizers.
const INT16_OPSET: i64 = 21;

impl<'a> SensitivityCheck<'a, '_> {
    /// Gives a culprit a wider type and returns that type, or drops it and returns `None`.
    pub(super) fn widen(
        &self,
        culprit: Candidate<'a>,
        placement: &mut Placement<'a>,
        ranges: &mut Ranges<'a>,
    ) -> Result<Option<DType>> {
        match culprit {
            Candidate::Activation(owner) => self.widen_activation(owner, placement, ranges),
            Candidate::Weight(name) => self.widen_weight(name, placement),
        }
    }

    /// Returns the next wider type that the target has for an activation.
    fn wider_activation_type(&self, dtype: DType) -> Option<DType> {
        let has_16_bits = self.rules.target == Target::Qnn && self.opset >= INT16_OPSET;
        match dtype {
            DType::Int4 | DType::UInt4 => Some(DType::UInt8),
            DType::UInt8 if has_16_bits => Some(DType::UInt16),
            DType::Int8 if has_16_bits => Some(DType::Int16),
            _ => None,
        }
    }

    /// Widens or drops the quantizer of an activation, with those that share its range.
    fn widen_activation(
        &self,
        owner: &'a str,
        placement: &mut Placement<'a>,
        ranges: &mut Ranges<'a>,
    ) -> Result<Option<DType>> {
        let target = self.rules.target;
        let sharing: Vec<&str> = placement
            .activations
            .keys()
            .copied()
            .filter(|name| placement.range_owner(name) == owner)
            .collect();
        let Some(wider) = self.wider_activation_type(placement.activations[owner].dtype) else {
            placement
                .activations
                .retain(|name, _| !sharing.contains(name));
            placement.absorbed.retain(|_, output| *output != owner);
            return Ok(None);
        };
        for name in &sharing {
            placement.activations[name].dtype = wider;
        }
        let quantizer = &mut placement.activations[owner];
        let ceiling = if let RangeRule::Calibrated { ceiling } = quantizer.range {
            ceiling
        } else {
            f32::INFINITY
        };
        quantizer.range = RangeRule::own(self.float, target, owner, wider, ceiling);
        ranges.cover(owner, quantizer, self.float, target)?;

        // The int8 weights that now meet 8-bit activations could saturate.
        let readers = sharing
            .iter()
            .flat_map(|name| self.float.use_def.readers(name));
        for (layer, _) in readers.filter(|(node, _)| is_layer(node)) {
            let input = NodeInput::weight_of(&layer.outputs[0]);
            if let Some(grid) = placement.weights.get(&input)
                && grid.spec.dtype == DType::Int8
                && grid.spec.block_size == 0
                && let Some(weight) = self.float.weight(layer, 1)
            {
                placement.weights[&input] =
                    self.int8_grid(layer, weight.shape().len(), placement)?;
            }
        }
        Ok(Some(wider))
    }

    /// Widens a weight of fewer than 8 bits to int8, and leaves any other float.
    fn widen_weight(&self, name: &'a str, placement: &mut Placement<'a>) -> Result<Option<DType>> {
        let rank = self
            .float
            .constant(name)
            .map_or(0, |weight| weight.shape().len());
        let mut wider = None;
        let reads = self.weight_reads(placement)?;
        for WeightRead { input, grid, .. } in reads.into_iter().filter(|read| read.name == name) {
            let node = self.node(input.node);
            if grid.spec.dtype.bits() < 8 {
                wider = Some(DType::Int8);
                placement.weights[&input] = self.int8_grid(node, rank, placement)?;
            } else if placement.tables.contains(input.node) {
                placement.tables.remove(input.node);
            } else {
                placement.weights.shift_remove(&input);
                placement.biases.remove(input.node);
                if is_layer(node) && !placement.reads_quantized(node, 0) {
                    placement.quantized_layers -= 1;
                }
            }
        }
        Ok(wider)
    }

    /// Returns the levels for an int8 weight of this layer, beside the input that it now has.
    fn int8_grid(&self, layer: &Node, rank: usize, placement: &Placement<'a>) -> Result<Grid> {
        let activations = placement
            .activations
            .get(layer.inputs[0].as_str())
            .map(|quantizer| quantizer.dtype);
        weight_grid(
            self.rules,
            layer,
            DType::Int8,
            Types {
                activations,
                ..Types::FLOAT
            },
            rank,
        )
    }
}
