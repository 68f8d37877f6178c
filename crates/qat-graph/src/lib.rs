//! The one graph type that every pass and the runtime share, and the rules of each operator.
//!
//! - [`Model`], [`Graph`] and [`Node`] mirror ONNX, and [`Tensor`] holds constants.
//! - [`operators`] defines each operator: its attributes, its shape rule and its gradient.
//! - [`Facts`] applies the shape rules to a graph, and so knows a [`Fact`] about each value.
//! - [`Builder`] writes new nodes, for gradient rules and for passes alike.
//!
//! Internal to `qat`: this crate has no stable API.

mod context;
mod fact;
mod graph;
mod mapping;
pub mod operators;
mod quantize;
mod tensor;

pub use context::InferenceContext;
pub use fact::{Fact, known_dims, normalize_axis};
pub use graph::{
    Attribute, AttributeValue, BatchAxis, Builder, Encoding, Extent, Function, Graph, LOOP_END,
    MERGE, Model, Names, Node, Opaque, Stored, UseDef, ValueInfo,
};
pub use operators::facts::Facts;
pub use qat_expr::{DType, Dim, MiniFloat, Packing, QuantSpec, Term, show_dims};
pub use quantize::QuantSpecExt;
pub use tensor::{Tensor, element_count};

/// The ONNX opset of every working graph. Released onnxruntimes load it.
pub const OPSET: i64 = 21;

/// The input through which a model that joins an encoder and a decoder takes the decoder's tokens.
pub const DECODER_IDS: &str = "decoder_input_ids";
/// Its input that tells those tokens from padding.
pub const DECODER_MASK: &str = "decoder_attention_mask";

/// The domain of the operators that ONNX lacks.
pub const DOMAIN: &str = "qat";
