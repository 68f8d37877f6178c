//! The types and ranges that each engine takes. Those of TensorRT and QNN come from their documentation.

use std::fmt;

use anyhow::{Result, bail, ensure};
use qat_graph::DType::{self, Float8E4M3FN, Int4, Int8, Int16, UInt4, UInt8, UInt16};
use qat_graph::Node;

/// The scale and zero point that an engine prescribes for an operator's output.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FixedQuantizer {
    /// The distance between the values of two neighbouring levels.
    pub scale: f32,
    /// The level that stands for 0.
    pub zero_point: f32,
}

/// An engine that runs QDQ models. It displays as `ort`, `tensorrt` or `qnn`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Target {
    /// ONNX Runtime's CPU provider.
    #[default]
    Ort,
    /// NVIDIA's TensorRT.
    TensorRt,
    /// Qualcomm's HTP backend, through ONNX Runtime's QNN provider.
    Qnn,
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ort => "ort",
            Self::TensorRt => "tensorrt",
            Self::Qnn => "qnn",
        })
    }
}

/// Where an engine wants quantizers, beyond those on the inputs of layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PlacementStyle {
    /// Around the operators between layers for which it has integer kernels.
    BetweenLayers,
    /// On skip connections, and nowhere else.
    OnSkipConnections,
    /// Around every operator.
    AroundAll,
}

/// How one layer is quantized. `None` is float.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Types {
    pub weights: Option<DType>,
    pub activations: Option<DType>,
    /// 0 without blocks.
    pub block_size: usize,
}

impl Types {
    pub const FLOAT: Self = Self { weights: None, activations: None, block_size: 0 };
}

/// The first is the default.
pub const TENSORRT_BLOCK_SIZES: [usize; 2] = [128, 64];
/// Ends the finding that a range is below [`Target::least_range`].
pub const NARROW_RANGE: &str = "but must be at least 1e-4";
/// Part of every reason that [`Target::runs_in_float`] gives.
pub const NO_KERNEL: &str = "has no kernel for";

pub fn least_opset(dtype: DType, is_per_axis: bool, is_blocked: bool) -> i64 {
    match dtype.bits() {
        _ if is_blocked => 21,
        4 | 16 => 21,
        _ if dtype.mini_float().is_some() => 19,
        _ if is_per_axis => 13,
        _ => 10,
    }
}

pub fn is_byte(dtype: DType) -> bool {
    matches!(dtype, Int8 | UInt8)
}

impl Target {
    /// Where the engine wants quantizers.
    #[doc(hidden)]
    pub fn placement_style(self) -> PlacementStyle {
        match self {
            Self::Ort => PlacementStyle::BetweenLayers,
            Self::TensorRt => PlacementStyle::OnSkipConnections,
            Self::Qnn => PlacementStyle::AroundAll,
        }
    }

    #[doc(hidden)]
    pub fn weight_types(self) -> &'static [DType] {
        match self {
            Self::Ort => &[Int8, UInt8, Int4, UInt4, Int16, UInt16, Float8E4M3FN],
            Self::TensorRt => &[Int8, Float8E4M3FN, Int4],
            Self::Qnn => &[Int8, UInt8, Int16, Int4],
        }
    }

    #[doc(hidden)]
    pub fn activation_types(self) -> &'static [DType] {
        match self {
            Self::Ort => self.weight_types(),
            Self::TensorRt => &[Int8, Float8E4M3FN],
            Self::Qnn => &[UInt8, UInt16, Int8, Int16],
        }
    }

    /// The narrowest range that an activation or a weight may have.
    #[doc(hidden)]
    pub fn least_range(self) -> f32 {
        if self == Self::Qnn { 1e-4 } else { 0.0 }
    }

    /// The outer `None` is a type that was not given.
    #[doc(hidden)]
    pub fn with_defaults(
        self,
        weights: Option<Option<DType>>,
        activations: Option<Option<DType>>,
        block_size: usize,
    ) -> Types {
        let weights = weights.unwrap_or(Some(match activations {
            _ if block_size > 0 => Int4,
            Some(Some(Float8E4M3FN)) => Float8E4M3FN,
            _ => Int8,
        }));
        let needs_blocks = self == Self::TensorRt && weights == Some(Int4) && block_size == 0;
        let block_size = if needs_blocks { TENSORRT_BLOCK_SIZES[0] } else { block_size };
        let activations = activations.unwrap_or(match self {
            Self::Qnn if block_size > 0 => Some(UInt16),
            _ if block_size > 0 => None,
            _ if weights == Some(Float8E4M3FN) => weights,
            Self::TensorRt => Some(Int8),
            _ => Some(UInt8),
        });
        Types { weights, activations, block_size }
    }

    #[doc(hidden)]
    pub fn check(self, types: Types) -> Result<()> {
        let Types { weights, activations, block_size } = types;
        for (noun, dtype, taken) in
            [("weights", weights, self.weight_types()), ("activations", activations, self.activation_types())]
        {
            if let Some(dtype) = dtype.filter(|dtype| !taken.contains(dtype)) {
                let taken: Vec<String> = taken.iter().map(DType::to_string).collect();
                bail!("the target {self} takes no {dtype} {noun}; it takes {}", taken.join(", "));
            }
        }
        if let Some((weights, activations)) = weights.zip(activations) {
            let mixes_float8 = (weights == Float8E4M3FN) != (activations == Float8E4M3FN);
            let is_refused = mixes_float8
                || matches!((self, weights, activations), (Self::Ort, UInt8, Int8) | (Self::TensorRt, Int4, _));
            ensure!(!is_refused, "the target {self} takes no {weights} weights with {activations} activations");
        }
        match self {
            Self::Ort => ensure!(block_size == 0 || weights.is_some(), "blocks are for weights, but those stay float"),
            Self::TensorRt => {
                ensure!(
                    (block_size > 0) == (weights == Some(Int4)),
                    "the target {self} takes int4 weights only in blocks, and no others so"
                );
                ensure!(
                    block_size == 0 || TENSORRT_BLOCK_SIZES.contains(&block_size),
                    "the target {self} takes blocks of 64 or 128 weights, not of {block_size}"
                );
            }
            Self::Qnn => {
                ensure!(
                    weights.is_some() == activations.is_some(),
                    "the target {self} quantizes a layer's weights and activations together, or neither"
                );
                ensure!(
                    block_size == 0
                        || block_size % 8 == 0
                            && weights == Some(Int4)
                            && activations.is_some_and(|dtype| dtype.bits() == 16),
                    "the target {self} takes blocks only of int4 weights, in multiples of 8, with 16-bit activations"
                );
            }
        }
        Ok(())
    }

    /// Why a layer that the engine accepts gets no integer kernel.
    #[doc(hidden)]
    pub fn runs_in_float(self, types: Types) -> Option<String> {
        let name = |dtype: Option<DType>| dtype.map_or("float".into(), |dtype| dtype.to_string());
        let Types { weights, activations, block_size } = types;
        if self == Self::Ort && block_size > 0 && !(block_size.is_power_of_two() && (16..=256).contains(&block_size)) {
            return Some(format!(
                "the target {self} {NO_KERNEL} blocks of {block_size}, but for 16, 32, 64, 128 or 256"
            ));
        }
        let has_kernel = match (self, weights, activations) {
            (_, None, None) => true,
            (Self::Ort | Self::TensorRt, Some(weights), None) => block_size > 0 && weights.bits() <= 8,
            (Self::Ort, Some(weights), Some(activations)) => {
                is_byte(weights) && is_byte(activations) && block_size == 0
            }
            _ => weights.is_some() && activations.is_some(),
        };
        (!has_kernel).then(|| {
            format!("the target {self} {NO_KERNEL} {} weights with {} activations", name(weights), name(activations))
        })
    }

    /// The quantizer that the engine prescribes for this node's output.
    #[doc(hidden)]
    pub fn fixed_fit(self, node: &Node, dtype: DType) -> Option<FixedQuantizer> {
        let (min, max) = dtype.integer_range().map(|(min, max)| (min as f32, max as f32))?;
        let (scale, zero_point) = match (self, node.kind().as_str(), dtype) {
            // QLinearSoftmax rounds the scale's inverse down, and that of the float32 nearest to 1/255 is under 255.
            (Self::Ort | Self::Qnn, "Softmax", Int8 | UInt8) => ((1.0 / (max - min)).next_down(), min),
            (Self::Ort | Self::Qnn, "Softmax", _) => (1.0 / (max - min), min),
            (Self::Qnn, "Sigmoid", UInt16) => (2f32.powi(-16), 0.0),
            (Self::Qnn, "Tanh", UInt16) => (2f32.powi(-15), 32768.0),
            (Self::Qnn, "Sigmoid" | "Tanh", Int16) => (2f32.powi(-15), 0.0),
            _ => return None,
        };
        Some(FixedQuantizer { scale, zero_point })
    }
}
