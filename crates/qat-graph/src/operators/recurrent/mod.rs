//! The recurrent layers: LSTM, GRU and RNN.
//!
//! A layer expands to input projections and one `qat.Recurrence` for each direction. That is a
//! [`TimeLoop`] over the graph of one cell, and `qat.RecurrenceGrad` is the opposite loop over that
//! graph's derivative. Shape rules, kernels and bodies all come from these loops, so each cell's
//! equations are written once.

mod activation;
mod cell;
mod gradient;
mod layer;
mod time_loop;

use anyhow::Result;

use super::Declared::{Choice, Float, Floats, Int, Texts};
use super::layer::{LayerKind, LayerSpec};
use super::{Declared, MANY, Operator};
use crate::graph::Node;
pub use time_loop::TimeLoop;

/// The attribute, which ONNX lacks, of an LSTM that quantizes its hidden state dynamically before
/// each step's product.
pub const QUANTIZED_STATE: &str = "quantized_state";

/// Lists the attributes that all recurrent layers have, followed by these.
macro_rules! layer_attributes {
    ($($more:expr),*) => {
        &[
            Texts("activations"),
            Floats("activation_alpha"),
            Floats("activation_beta"),
            Float("clip"),
            Choice("direction", &["forward", "reverse", "bidirectional"]),
            Int("hidden_size"),
            Int("layout"),
            $($more),*
        ]
    };
}

/// The attributes of Recurrence and RecurrenceGrad.
const LOOP_ATTRIBUTES: &[Declared] = &[
    Choice("cell", &["LSTM", "GRU", "RNN"]),
    Texts("activations"),
    Floats("activation_alpha"),
    Floats("activation_beta"),
    Float("clip"),
    Int("input_forget"),
    Int("linear_before_reset"),
    Int("masked"),
    Int("peepholes"),
    Int(QUANTIZED_STATE),
    Int("reverse"),
];

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    Operator::composite("LSTM", 3..=8, layer::expand)
        .outputs(3)
        .attributes(layer_attributes![Int("input_forget"), Int(QUANTIZED_STATE)])
        .layer(LayerSpec::new(LayerKind::Recurrent).with_bias(3))
        .parameters(&[1, 2, 3, 7]),
    Operator::composite("GRU", 3..=6, layer::expand)
        .outputs(2)
        .attributes(layer_attributes![Int("linear_before_reset")])
        .layer(LayerSpec::new(LayerKind::Recurrent).with_bias(3))
        .parameters(&[1, 2, 3]),
    Operator::composite("RNN", 3..=6, layer::expand)
        .outputs(2)
        .attributes(layer_attributes![])
        .layer(LayerSpec::new(LayerKind::Recurrent).with_bias(3))
        .parameters(&[1, 2, 3]),
    looping("qat.Recurrence").gradient(gradient::rule),
    looping("qat.RecurrenceGrad"),
];

/// Defines an operator that runs a [`TimeLoop`].
const fn looping(kind: &'static str) -> Operator {
    Operator::new(kind, 1..=MANY, |ctx| time_loop(ctx.node)?.infer(ctx))
        .outputs(MANY)
        .attributes(LOOP_ATTRIBUTES)
        .body(|node, b| time_loop(node)?.as_scan(node, b))
}

/// Returns the loop that a Recurrence or RecurrenceGrad node stands for.
pub fn time_loop(node: &Node) -> Result<TimeLoop> {
    let forward = cell::forward_loop(node)?;
    if node.is("qat.Recurrence") {
        Ok(forward)
    } else {
        Ok(gradient::backward_loop(&forward)?.time_loop)
    }
}
