//! [`qat::ort`] for `onnx_qat.training`.

pub mod generate;
pub mod module;
pub mod state;
