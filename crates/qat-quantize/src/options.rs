//! What the user asks for, and what that means for each layer.

use std::fmt;

use anyhow::{Context, Result, ensure};
use qat_calibration::range::Calibration;
use qat_graph::{DType, Node};
use qat_passes::normalize::Scope;
use qat_passes::parameters::Pattern;

use crate::Target;
use qat_targets::{Types, least_opset};

/// The type of quantized values. It displays as ONNX spells it, in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum QuantType {
    /// -128 to 127.
    Int8,
    /// 0 to 255.
    UInt8,
    /// -8 to 7.
    Int4,
    /// 0 to 15.
    UInt4,
    /// -32768 to 32767.
    Int16,
    /// 0 to 65535.
    UInt16,
    /// An 8-bit float, from -448 to 448.
    Float8E4M3FN,
    /// Not quantized. It displays as `none`.
    Float,
}

impl QuantType {
    fn dtype(self) -> Option<DType> {
        Some(match self {
            Self::Int8 => DType::Int8,
            Self::UInt8 => DType::UInt8,
            Self::Int4 => DType::Int4,
            Self::UInt4 => DType::UInt4,
            Self::Int16 => DType::Int16,
            Self::UInt16 => DType::UInt16,
            Self::Float8E4M3FN => DType::Float8E4M3FN,
            Self::Float => return None,
        })
    }
}

impl fmt::Display for QuantType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.dtype().map_or("none".into(), |dtype| dtype.to_string()))
    }
}

/// Which elements of a weight share a scale.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Granularity {
    /// Those of one output channel.
    #[default]
    PerChannel,
    /// All.
    PerTensor,
    /// So many of one output channel, in matrix products. Convolutions stay per channel.
    PerBlock(usize),
}

/// Other types for some layers.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LayerTypes {
    /// Matches a node's name, its operator, its output or its weight.
    pub glob: String,
    /// The type of their weights.
    pub weights: QuantType,
    /// The type of their inputs. `None` keeps that of the other layers.
    pub activations: Option<QuantType>,
}

impl LayerTypes {
    /// For the layers that `glob` matches.
    pub fn new(glob: &str, weights: QuantType, activations: Option<QuantType>) -> Self {
        Self { glob: glob.into(), weights, activations }
    }
}

/// The settings of quantization. Each is also a flag of `qat quantize`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct QuantizeOptions {
    /// The engine whose rules the model must follow.
    pub target: Target,
    /// `None` is int8; int4 with blocks; or float8 with float8 activations.
    pub weights: Option<QuantType>,
    /// `None` is what suits the target and the weights: mostly uint8, and int8 for TensorRT.
    pub activations: Option<QuantType>,
    /// Of the weights.
    pub granularity: Granularity,
    /// `None` is min-max for 8 bits or more, and MSE for fewer. Weights take min-max or MSE in the same way.
    pub calibration: Option<Calibration>,
    /// The most samples to calibrate on, drawn from all of the data; 1024 by default.
    pub calibration_samples: usize,
    /// Exceptions to `weights` and `activations`. Of several that match a layer, the last wins.
    pub layers: Vec<LayerTypes>,
    /// Globs for nodes that stay float, matched like [`LayerTypes::glob`].
    pub exclude: Vec<String>,
    /// Keeps int8 weights within ±64 for any target and any activations. Without it, that is done for the weights
    /// that onnxruntime multiplies with 8-bit activations, so that x86 CPUs without VNNI cannot saturate.
    pub reduce_range: bool,
    /// Lets those weights use all 8 bits too, for a CPU that is known not to saturate. The flag is
    /// `--reduce-range=false`. [`reduce_range`](Self::reduce_range) wins over it.
    pub full_range: bool,
    /// How onnxruntime multiplies float activations with quantized matrices: 4 leaves it to round them to int8, and 1
    /// keeps them float. `None` is 4 unless that visibly changes the outputs.
    pub accuracy_level: Option<u8>,
    /// Leaves BatchNormalization unfolded.
    pub keep_batch_norm: bool,
    /// Keeps every type as it was asked for. Otherwise a quantizer that harms the outputs far more than the others is
    /// widened or left out.
    pub strict: bool,
    /// Values that end the part to quantize. What follows them may be unsupported, and stays as it is.
    pub loss_on: Vec<String>,
    /// Inputs such as switches, each with its value as text. The model keeps them.
    pub fixed_inputs: Vec<(String, String)>,
}

impl Default for QuantizeOptions {
    fn default() -> Self {
        Self {
            target: Target::default(),
            weights: None,
            activations: None,
            granularity: Granularity::default(),
            calibration: None,
            calibration_samples: 1024,
            layers: Vec::new(),
            exclude: Vec::new(),
            reduce_range: false,
            full_range: false,
            accuracy_level: None,
            keep_batch_norm: false,
            strict: false,
            loss_on: Vec::new(),
            fixed_inputs: Vec::new(),
        }
    }
}

/// The options with their defaults filled in, known to suit the target.
pub struct Rules<'a> {
    pub options: &'a QuantizeOptions,
    pub target: Target,
    pub types: Types,
    /// Each with the flag that it came from.
    exceptions: Vec<(&'static str, Pattern, Types)>,
}

impl QuantizeOptions {
    /// Whether weights that could saturate on x86 CPUs without VNNI get a reduced range.
    pub(crate) fn avoids_saturation(&self) -> bool {
        self.reduce_range || self.target == Target::Ort && !self.full_range
    }

    /// The part of the model that is quantized.
    pub(crate) fn scope(&self) -> Scope {
        Scope { fixed_inputs: self.fixed_inputs.clone(), ends: self.loss_on.clone(), is_whole: false }
    }

    pub(crate) fn rules(&self) -> Result<Rules<'_>> {
        ensure!(self.calibration_samples > 0, "cannot calibrate on 0 samples");
        ensure!(self.granularity != Granularity::PerBlock(0), "the block size is 0, but must be at least 1");
        if let Some(Calibration::Percentile(share)) = self.calibration {
            ensure!(share > 50.0 && share <= 100.0, "the percentile is {share}, but must be above 50 and at most 100");
        }
        let block_size = if let Granularity::PerBlock(size) = self.granularity { size } else { 0 };
        let [weights, activations] = [self.weights, self.activations].map(|given| given.map(QuantType::dtype));
        let types = self.target.with_defaults(weights, activations, block_size);
        self.target.check(types)?;

        let mut exceptions = Vec::new();
        for LayerTypes { glob, weights, activations } in &self.layers {
            let (weights, activations) = (weights.dtype(), activations.map_or(types.activations, QuantType::dtype));
            let block_size = if weights == types.weights { types.block_size } else { 0 };
            let own = self.target.with_defaults(Some(weights), Some(activations), block_size);
            self.target.check(own).with_context(|| format!("--layer '{glob}'"))?;
            exceptions.push(("--layer", Pattern::new(glob), own));
        }
        exceptions.extend(self.exclude.iter().map(|glob| ("--exclude", Pattern::new(glob), Types::FLOAT)));
        Ok(Rules { options: self, target: self.target, types, exceptions })
    }
}

fn matches(pattern: &Pattern, node: &Node, weight: Option<&str>) -> bool {
    let names = [node.name.as_str(), &node.op_type].into_iter().chain(node.output(0)).chain(weight);
    names.filter(|name| !name.is_empty()).any(|name| pattern.matches(name))
}

impl Rules<'_> {
    /// The types that an exception gives this node, if one does.
    pub fn exception_for(&self, node: &Node, weight: Option<&str>) -> Option<Types> {
        self.exceptions.iter().rev().find(|(_, pattern, _)| matches(pattern, node, weight)).map(|(.., types)| *types)
    }

    /// A misspelt name must not leave a layer quantized without a word. Each node comes with its weight.
    pub fn check_all_match(&self, nodes: &[(&Node, Option<&str>)]) -> Result<()> {
        for (flag, pattern, _) in &self.exceptions {
            let layers = nodes.iter().filter(|(_, weight)| weight.is_some());
            ensure!(
                nodes.iter().any(|(node, weight)| matches(pattern, node, *weight)),
                "{flag} '{}' matches no node; the layers have names like {}",
                pattern.text,
                layers.take(3).map(|(node, _)| node.name.as_str()).collect::<Vec<_>>().join(", ")
            );
        }
        Ok(())
    }

    fn all_types(&self) -> impl Iterator<Item = Types> {
        self.exceptions.iter().map(|(.., types)| *types).chain([self.types])
    }

    pub fn least_opset(&self) -> i64 {
        let is_per_axis = self.options.granularity != Granularity::PerTensor;
        let needs = |types: Types| {
            let of_weights = types.weights.map(|dtype| least_opset(dtype, is_per_axis, types.block_size > 0));
            of_weights.max(types.activations.map(|dtype| least_opset(dtype, false, false)))
        };
        self.all_types().filter_map(needs).max().unwrap_or(0)
    }

    pub fn missing_kernels(&self) -> Option<String> {
        self.all_types().find_map(|types| self.target.runs_in_float(types))
    }

    pub fn method_for(&self, dtype: DType) -> Calibration {
        self.options.calibration.unwrap_or(if dtype.bits() < 8 { Calibration::Mse } else { Calibration::MinMax })
    }
}
