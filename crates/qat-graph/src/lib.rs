//! The one graph type that every pass and the runtime share, and the rules of each operator.
//!
//! Internal to `qat`: this crate has no stable API.

mod graph;
mod infer;
pub mod operators;
mod quantize;
mod tensor;

pub use graph::{
    Attribute, AttributeValue, Builder, Encoding, Extent, Function, Graph, Links, Model, Names, Node, Opaque, Stored,
    ValueInfo,
};
pub use infer::{Dim, Fact, Facts, Site, known_dims, normalize_axis, show_dims};
pub use qat_expr::QuantSpec;
pub use quantize::QuantSpecExt;
pub use tensor::{DType, MiniFloat, Tensor, element_count};

/// The ONNX opset of every working graph. Released onnxruntimes load it.
pub const OPSET: i64 = 21;

/// The domain of the operators that ONNX lacks.
pub const DOMAIN: &str = "qat";
