//! Stores weights, biases and tables as integers, each behind a DequantizeLinear.

use anyhow::{Context, Result, bail};
use qat_base::ErrorKind;
use qat_calibration::range::{Fit, Grid, parameter_tensors, storable};
use qat_graph::{DType, Node, QuantSpec, QuantSpecExt, Tensor};
use qat_targets::Target;
use qat_targets::layers::MAX_BIAS_LEVEL;

use super::{Parameters, Writer};
use crate::draft::Draft;
use crate::tied;

/// The least scale of a bias, which is just above the least normal float32.
const MIN_BIAS_SCALE: f64 = 2e-38;

/// The names of the three constants that stand for a quantized tensor.
#[derive(Clone)]
struct QuantizedConstants {
    levels: String,
    /// The type that the levels are stored in.
    dtype: DType,
    parameters: Parameters,
}

/// How a weight's integers lie in the file.
#[derive(Clone, Copy, PartialEq)]
enum Orientation {
    /// As the float weight did.
    Original,
    Transposed,
}

/// How a weight is stored and read.
#[derive(Clone, Copy, PartialEq)]
struct Form {
    orientation: Orientation,
    /// The type that the levels are cast to, and that their zero points have.
    read_type: DType,
}

/// A weight that has been stored.
#[derive(Clone)]
pub(super) struct StoredWeight<'a> {
    /// The float weight's name.
    name: &'a str,
    spec: QuantSpec,
    form: Form,
    scales: Vec<f32>,
    constants: QuantizedConstants,
}

/// A bias that becomes an int32. Its scales are the weight's, times that of the layer's input.
struct IntegerBias {
    values: Tensor,
    input_scale: f32,
}

impl IntegerBias {
    /// Returns the least scale of the weight for each output channel. With less, the bias would not
    /// fit an int32, or its scale would be no normal float.
    fn min_weight_scales(&self) -> Vec<f32> {
        let min_weight_scale = |value: &f32| {
            let min_bias_scale =
                (f64::from(value.abs()) / f64::from(MAX_BIAS_LEVEL)).max(MIN_BIAS_SCALE);
            (min_bias_scale / f64::from(self.input_scale)) as f32
        };
        self.values.to_f32().iter().map(min_weight_scale).collect()
    }
}

impl<'a> Writer<'a> {
    /// Copies a Gather so that it reads a quantized table, and dequantizes only the rows it takes.
    pub(super) fn add_lookup(&mut self, old: &'a Node) -> Result<()> {
        let output = old.outputs[0].as_str();
        let grid = self.draft.placement.table_grid(old, self.draft.float)?;
        // No Gather takes 4 bits.
        let form = Form {
            orientation: Orientation::Original,
            read_type: grid.spec.dtype.widened(),
        };
        let table = self.store_weight(&old.inputs[0], &grid, &[], form)?;
        let mut gather = old.clone();
        gather.inputs[0] = self.read_levels(table.name, &table.constants, form.read_type);
        gather.outputs[0] = self.names.fresh(&format!("{output}_quantized"));
        let rows = self.push(gather);
        self.add_q_or_dq(
            "DequantizeLinear",
            output,
            table.constants.parameters.inputs(&rows),
            output,
            &table.spec,
        );
        self.quantize_activation(output, output)
    }

    /// Makes `node`, the copy of `old`, read a quantized weight at this position, and a quantized
    /// bias if it is to have one. Layers never share a bias, as its scale depends on their input.
    pub(super) fn quantize_weight(
        &mut self,
        old: &'a Node,
        index: usize,
        grid: &Grid,
        node: &mut Node,
    ) -> Result<()> {
        if let Some(table) = self.transposed_table(old, grid)? {
            let form = Form {
                orientation: Orientation::Original,
                read_type: grid.spec.dtype,
            };
            let stored = self.store_weight(table, grid, &[], form)?;
            let rows = self.dequantize(table, &stored.constants, &grid.spec, form.read_type);
            let output = self.names.fresh(&format!("{rows}_transposed"));
            let transpose = Node::new("Transpose", &[&rows], &[&output]);
            node.inputs[index] = self.push(transpose.with("perm", vec![1_i64, 0]));
            return Ok(());
        }
        let bias = self.integer_bias(old)?;
        let min_scales = bias
            .as_ref()
            .map(IntegerBias::min_weight_scales)
            .unwrap_or_default();
        let mut orientation = Orientation::Original;
        let mut stored_spec = grid.spec;
        // onnxruntime makes a MatMulNBits only of a weight whose blocks lie along its first axis.
        if self.draft.rules.target == Target::Ort && grid.spec.block_size > 0 && old.flag("transB")
        {
            orientation = Orientation::Transposed;
            stored_spec.axis = Some(0);
            node.remove_attribute("transB");
        }
        let input = self.draft.placement.activations.get(old.inputs[0].as_str());
        let target = self.draft.rules.target;
        let form = Form {
            orientation,
            read_type: input.map_or(grid.spec.dtype, |input| {
                target.kernel_weight_type(grid.spec, input.dtype)
            }),
        };
        let weight = self.store_weight(&old.inputs[index], grid, &min_scales, form)?;
        node.inputs[index] =
            self.dequantize(weight.name, &weight.constants, &stored_spec, form.read_type);

        if let Some(IntegerBias {
            values,
            input_scale,
        }) = bias
        {
            let name = &old.inputs[2];
            let spec = QuantSpec {
                axis: weight.spec.axis.map(|_| 0),
                ..QuantSpec::per_tensor(DType::Int32)?
            };
            let fits: Vec<Fit> = weight
                .scales
                .iter()
                .map(|scale| Fit {
                    scale: scale * input_scale,
                    zero_point: 0.0,
                })
                .collect();
            let constants = self.store_quantized(name, &values, &spec, &fits, DType::Int32);
            node.inputs[2] = self.dequantize(name, &constants, &spec, DType::Int32);
        }
        Ok(())
    }

    /// Returns the table that a layer reads through a Transpose, if both are on this grid.
    fn transposed_table(&self, layer: &Node, grid: &Grid) -> Result<Option<&'a str>> {
        let Draft {
            float, placement, ..
        } = self.draft;
        for id in placement.tables.keys() {
            let lookup = self.draft.node(id);
            if tied::layer_of(float, placement, id) == Some(layer)
                && layer.inputs[1] != lookup.inputs[0]
                && placement.table_grid(lookup, float)? == *grid
            {
                return Ok(Some(&lookup.inputs[0]));
            }
        }
        Ok(None)
    }

    /// Returns the bias of a layer, if it becomes an int32.
    fn integer_bias(&self, layer: &'a Node) -> Result<Option<IntegerBias>> {
        let placement = &self.draft.placement;
        let input = layer.inputs[0].as_str();
        // The input may have lost its quantizer since the bias was placed.
        if !placement.biases.contains(layer.outputs[0].as_str())
            || !placement.activations.contains_key(input)
        {
            return Ok(None);
        }
        let name = &layer.inputs[2];
        let original = self.finite_constant(name)?;
        let values = self.biases.get(name).unwrap_or(original).clone();
        Ok(Some(IntegerBias {
            values,
            input_scale: self.activation_fit(input).scale,
        }))
    }

    /// Returns a constant's elements, and fails if any of them is NaN or infinite.
    fn finite_constant(&self, name: &str) -> Result<&'a Tensor> {
        let tensor = self
            .draft
            .float
            .constant(name)
            .with_context(|| format!("'{name}' is no constant"))?;
        if let Some(bad) = tensor.to_f32().iter().find(|value| !value.is_finite()) {
            let message =
                format!("its constant '{name}' holds {bad}; mend the model, or `exclude` the node");
            bail!(ErrorKind::InvalidModel.error(message));
        }
        Ok(tensor)
    }

    /// Quantizes and stores a weight, unless a copy that suits is stored already. `min_scales`
    /// holds the least scale for each output channel, or nothing.
    fn store_weight(
        &mut self,
        name: &'a str,
        grid: &Grid,
        min_scales: &[f32],
        form: Form,
    ) -> Result<StoredWeight<'a>> {
        let suits = |known: &&StoredWeight| {
            known.name == name
                && known.spec == grid.spec
                && known.form == form
                && min_scales
                    .iter()
                    .zip(known.scales.iter().cycle())
                    .all(|(min_scale, scale)| min_scale <= scale)
        };
        if let Some(known) = self.weights.iter().find(suits) {
            return Ok(known.clone());
        }

        let tensor = self.finite_constant(name)?;
        let rounded = self.draft.weights.get(name, grid);
        let mut fits = rounded.fits.clone();
        for (channel, &min_scale) in min_scales.iter().enumerate() {
            let fit = &mut fits[if grid.spec.axis.is_some() { channel } else { 0 }];
            fit.scale = storable(fit.scale.max(min_scale), self.float_type(name));
        }

        let values = match rounded.levels {
            Some(_) => rounded.values(tensor),
            None => tensor.clone(),
        };
        let constants = self.store_quantized(name, &values, &grid.spec, &fits, form.read_type);
        if form.orientation == Orientation::Transposed {
            for stored in constants.parameters.inputs(&constants.levels) {
                let transposed = self.graph.initializers[stored].tensor.transposed();
                self.graph.set_constant(stored, transposed);
            }
        }
        let scales = fits.iter().map(|fit| fit.scale).collect();
        let weight = StoredWeight {
            name,
            spec: grid.spec,
            form,
            scales,
            constants,
        };
        self.weights.push(weight.clone());
        Ok(weight)
    }

    /// Rounds a tensor with these fits, and stores its levels, scales and zero points.
    fn store_quantized(
        &mut self,
        name: &str,
        tensor: &Tensor,
        spec: &QuantSpec,
        fits: &[Fit],
        read_type: DType,
    ) -> QuantizedConstants {
        let [scale, zero_point] = parameter_tensors(
            fits,
            &spec.scale_shape(tensor.shape()),
            self.float_type(name),
            read_type,
        );
        let levels = self.store(
            &format!("{name}_quantized"),
            spec.quantize(tensor, &scale, &zero_point),
        );
        let parameters = self.store_parameters(name, [scale, zero_point]);
        QuantizedConstants {
            levels,
            dtype: spec.dtype,
            parameters,
        }
    }

    /// Returns the name of a stored tensor's levels in this type, and adds any Cast that it takes.
    fn read_levels(&mut self, name: &str, constants: &QuantizedConstants, dtype: DType) -> String {
        if dtype == constants.dtype {
            return constants.levels.clone();
        }
        let output = self.names.fresh(&format!("{name}_{dtype}"));
        let mut cast =
            Node::new("Cast", &[&constants.levels], &[&output]).with("to", dtype.to_onnx());
        cast.name = self.names.fresh(&format!("{name}_Cast"));
        self.push(cast)
    }

    /// Adds the DequantizeLinear of a stored tensor, and returns its output.
    fn dequantize(
        &mut self,
        name: &str,
        constants: &QuantizedConstants,
        spec: &QuantSpec,
        read_type: DType,
    ) -> String {
        let levels = self.read_levels(name, constants, read_type);
        let output = self.names.fresh(&format!("{name}_dequantized"));
        self.add_q_or_dq(
            "DequantizeLinear",
            name,
            constants.parameters.inputs(&levels),
            &output,
            spec,
        );
        output
    }
}
