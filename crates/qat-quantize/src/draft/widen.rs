//! Gives a quantizer another type, or leaves its value float.

use anyhow::Result;
use qat_calibration::range::Grid;
use qat_graph::{DType, QuantSpec};
use qat_targets::layers::is_layer;
use qat_targets::{Target, Types};

use super::{Candidate, Draft, WeightRead};
use crate::placement::{RangeRule, weight_grid};

/// The first opset that has 16-bit quantizers.
const INT16_OPSET: i64 = 21;

impl<'a> Draft<'a, '_> {
    /// Gives a quantizer the next wider type and returns that, or drops it and returns `None`.
    pub fn widen(&mut self, candidate: Candidate<'a>) -> Result<Option<DType>> {
        let name = match candidate {
            Candidate::Activation(owner) => return self.widen_activation(owner),
            Candidate::Weight(name) => name,
        };
        let is_narrow = |read: &WeightRead| read.name == name && read.grid.spec.dtype.bits() < 8;
        if self.weight_reads()?.iter().any(is_narrow) {
            self.set_weight_type(name, DType::Int8)?;
            Ok(Some(DType::Int8))
        } else {
            self.drop_weight(name)?;
            Ok(None)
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
    fn widen_activation(&mut self, owner: &'a str) -> Result<Option<DType>> {
        let target = self.rules.target;
        let wider = self.wider_activation_type(self.placement.activations[owner].dtype);
        let placement = &mut self.placement;
        let sharing: Vec<&str> = placement
            .activations
            .keys()
            .copied()
            .filter(|name| placement.range_owner(name) == owner)
            .collect();
        let Some(wider) = wider else {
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
        self.ranges.cover(owner, quantizer, self.float, target)?;

        // The int8 weights that now meet 8-bit activations could saturate.
        for read in self.weight_reads()? {
            let node = self.node(read.input.node);
            if is_layer(node)
                && sharing.contains(&node.inputs[0].as_str())
                && read.grid.spec.dtype == DType::Int8
            {
                self.placement.weights[&read.input] = self.grid_for(read, DType::Int8)?;
            }
        }
        Ok(Some(wider))
    }

    /// Gives a weight this type wherever it is read.
    pub fn set_weight_type(&mut self, name: &str, dtype: DType) -> Result<()> {
        for read in self.reads_of(name)? {
            let grid = self.grid_for(read, dtype)?;
            match self.placement.tables.get_mut(read.input.node) {
                Some(table_type) => *table_type = dtype,
                None => self.placement.weights[&read.input] = grid,
            }
        }
        Ok(())
    }

    /// Leaves a weight float wherever it is read.
    fn drop_weight(&mut self, name: &str) -> Result<()> {
        for WeightRead { input, .. } in self.reads_of(name)? {
            self.placement.tables.shift_remove(input.node);
            self.placement.weights.shift_remove(&input);
            self.placement.biases.remove(input.node);
        }
        Ok(())
    }

    /// Leaves the layers that have this weight wholly float.
    pub fn drop_layers(&mut self, weight: &str) -> Result<()> {
        for read in self.reads_of(weight)? {
            self.placement
                .leave_input_float(self.node(read.input.node), self.float);
        }
        self.drop_weight(weight)
    }

    fn reads_of(&self, name: &str) -> Result<Vec<WeightRead<'a>>> {
        let mut reads = self.weight_reads()?;
        reads.retain(|read| read.name == name);
        Ok(reads)
    }

    /// Returns the types that the node of a read would have with a weight of this type.
    pub fn types_for(&self, read: WeightRead, dtype: DType) -> Types {
        let node = self.node(read.input.node);
        let quantizer = self.placement.activations.get(node.inputs[0].as_str());
        let types = Types {
            weights: Some(dtype),
            activations: quantizer.map(|quantizer| quantizer.dtype),
            block_size: read.grid.spec.block_size,
        };
        let takes_blocks = self.rules.target.check(types).is_ok();
        Types {
            block_size: if takes_blocks { types.block_size } else { 0 },
            ..types
        }
    }

    /// Returns the levels that a read would have with this type, beside the input that it now has.
    pub fn grid_for(&self, read: WeightRead, dtype: DType) -> Result<Grid> {
        if self.placement.tables.contains_key(read.input.node) {
            return Ok(Grid::symmetric(QuantSpec::per_tensor(dtype)?));
        }
        let rank = self.weights.float_values(read.name).shape().len();
        let types = self.types_for(read, dtype);
        weight_grid(self.rules, self.node(read.input.node), dtype, types, rank)
    }
}
