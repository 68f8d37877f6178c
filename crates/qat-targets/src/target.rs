//! The list of engines, and what quantizing asks of the chosen one.

use std::fmt;

use anyhow::Result;
use qat_graph::{DType, Node, QuantSpec};

use crate::engine::{Engine, FixedQuantizer, PlacementStyle};
use crate::ort::Ort;
use crate::qnn::Qnn;
use crate::tensorrt::TensorRt;
use crate::types::Types;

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

impl Target {
    /// The rules of this engine.
    pub(crate) fn engine(self) -> &'static dyn Engine {
        match self {
            Self::Ort => &Ort,
            Self::TensorRt => &TensorRt,
            Self::Qnn => &Qnn,
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.engine().name())
    }
}

// `qat` makes `Target` public, but these methods are for its inner crates alone.
#[doc(hidden)]
impl Target {
    /// Every target, for the front ends to list.
    pub const ALL: [Self; 3] = [Self::Ort, Self::TensorRt, Self::Qnn];

    /// Where the engine wants quantizers.
    pub fn placement_style(self) -> PlacementStyle {
        self.engine().placement_style()
    }

    /// The types that the engine takes for weights.
    pub fn weight_types(self) -> &'static [DType] {
        self.engine().weight_types()
    }

    /// The types that the engine takes for activations.
    pub fn activation_types(self) -> &'static [DType] {
        self.engine().activation_types()
    }

    /// The narrowest range that an activation or a weight may have.
    pub fn min_range(self) -> f32 {
        self.engine().min_range()
    }

    /// Returns the type in which a layer reads a weight, beside activations of this type. If that
    /// is not the type that the weight is stored in, a Cast comes between.
    pub fn kernel_weight_type(self, weight: QuantSpec, activations: DType) -> DType {
        let cast = self.engine().cast_for_kernel(Types {
            weights: Some(weight.dtype),
            activations: Some(activations),
            block_size: weight.block_size,
        });
        cast.unwrap_or(weight.dtype)
    }

    /// Whether a layer of these types has int8 weights, and would run as well with int4.
    pub fn can_narrow(self, types: Types) -> bool {
        let narrow = Types {
            weights: Some(DType::Int4),
            ..types
        };
        let has_kernel = |types| self.runs_in_float(types).is_none();
        types.weights == Some(DType::Int8)
            && self.check(narrow).is_ok()
            && (has_kernel(narrow) || !has_kernel(types))
    }

    /// Whether a product of two activations, as in attention, is worth quantizing for the engine.
    pub fn gains_from_integer_attention(self) -> bool {
        self.engine().gains_from_integer_attention()
    }

    /// Fills in the types that were not given with those that suit the engine.
    ///
    /// The outer `None` is a type that was not given, and the inner one is float. A `block_size` of
    /// 0 asks for no blocks.
    pub fn with_defaults(
        self,
        weights: Option<Option<DType>>,
        activations: Option<Option<DType>>,
        block_size: usize,
    ) -> Types {
        let default_weights = if block_size > 0 {
            DType::Int4
        } else if activations == Some(Some(DType::Float8E4M3FN)) {
            DType::Float8E4M3FN
        } else {
            DType::Int8
        };
        let engine = self.engine();
        let weights = weights.unwrap_or(Some(default_weights));
        let block_size = if block_size > 0 {
            block_size
        } else {
            engine.default_block_size(weights)
        };
        let activations =
            activations.unwrap_or_else(|| engine.default_activations(weights, block_size));
        Types {
            weights,
            activations,
            block_size,
        }
    }

    /// Fails if the engine refuses a layer of these types.
    pub fn check(self, types: Types) -> Result<()> {
        self.engine().accept_types(types)
    }

    /// Says why a layer that the engine accepts gets no integer kernel, if it gets none.
    pub fn runs_in_float(self, types: Types) -> Option<String> {
        let missing = self.engine().missing_kernel(types)?;
        Some(format!("the target {self} has no kernel for {missing}"))
    }

    /// Returns the quantizer that the engine prescribes for this node's output, if it prescribes
    /// one.
    pub fn fixed_quantizer(self, node: &Node, dtype: DType) -> Option<FixedQuantizer> {
        self.engine().fixed_quantizer(node, dtype)
    }
}
