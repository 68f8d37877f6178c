//! The operators, by family. Each has its attributes, shape rule and gradient rule in one place.
//!
//! A family's module lists its operators in `OPERATORS`, and [`Operator`] says what an entry holds.
//! `docs/adding-an-operator.md` walks through a new one. The rules use a few short names:
//!
//! | Name | Meaning |
//! |---|---|
//! | `b` | The [`Builder`](crate::graph::Builder) that receives the new nodes |
//! | `g` | The [`Backward`] of a gradient rule, which is a builder too |
//! | `x`, `y` | A node's data input, and its output |
//! | `dy` | The gradient of the loss with respect to `y` |
//!
//! Error messages speak of the node as "it", since shape inference puts its name in front.

mod accumulate;
mod activation;
mod arithmetic;
mod attention;
mod attributes;
mod backward;
mod bits;
mod broadcast;
mod cast;
pub mod causal_attention;
pub mod control;
pub mod conv;
mod conv_transpose;
pub mod ctc;
pub mod cumulative;
mod decoder_layers;
mod definition;
mod deform_conv;
mod determinant;
pub mod divergence;
mod einsum;
pub(crate) mod facts;
mod features;
mod filters;
pub mod fourier;
mod fused_attention;
mod fused_layers;
pub mod gather;
pub mod gelu;
mod generate;
mod grid_sample;
pub mod group_query;
mod heads;
mod indexing;
pub mod integer;
mod interpolate;
pub mod layer;
mod logic;
pub mod loss;
mod mask;
mod math;
mod matmul;
mod n_grams;
mod normalization;
pub mod optimizer;
pub mod packed;
pub mod pad;
mod partial;
mod pool;
pub mod quantize;
pub mod random;
mod rearrange;
pub mod recurrent;
pub mod reduce;
pub mod region;
mod reorder;
pub mod reshape;
pub mod resize;
pub mod roi_align;
mod rotary;
pub mod rotate;
pub mod scatter;
mod selection;
pub mod sequence;
pub mod sizing;
pub mod slice;
mod softmax;
mod standardize;
mod symbolic;
pub mod tape;
mod top_k;
mod trigonometry;
mod unpool;
pub mod window;

use std::collections::HashMap;
use std::sync::LazyLock;

use anyhow::{Context, Result};

use crate::graph::Node;
pub use attributes::Declared;
pub use backward::Backward;
pub use definition::{Body, Derivative, MANY, Operator, Role};

/// The operators of each family.
const FAMILIES: &[&[Operator]] = &[
    accumulate::OPERATORS,
    activation::OPERATORS,
    arithmetic::OPERATORS,
    attention::OPERATORS,
    bits::OPERATORS,
    broadcast::OPERATORS,
    cast::OPERATORS,
    causal_attention::OPERATORS,
    control::OPERATORS,
    conv::OPERATORS,
    conv_transpose::OPERATORS,
    ctc::OPERATORS,
    cumulative::OPERATORS,
    decoder_layers::OPERATORS,
    deform_conv::OPERATORS,
    determinant::OPERATORS,
    divergence::OPERATORS,
    einsum::OPERATORS,
    features::OPERATORS,
    filters::OPERATORS,
    fourier::OPERATORS,
    fused_attention::OPERATORS,
    fused_layers::OPERATORS,
    gather::OPERATORS,
    gelu::OPERATORS,
    generate::OPERATORS,
    grid_sample::OPERATORS,
    group_query::OPERATORS,
    indexing::OPERATORS,
    integer::OPERATORS,
    logic::OPERATORS,
    loss::OPERATORS,
    mask::OPERATORS,
    math::OPERATORS,
    matmul::OPERATORS,
    n_grams::OPERATORS,
    normalization::OPERATORS,
    optimizer::OPERATORS,
    packed::OPERATORS,
    pad::OPERATORS,
    pool::OPERATORS,
    quantize::OPERATORS,
    random::OPERATORS,
    rearrange::OPERATORS,
    recurrent::OPERATORS,
    reduce::OPERATORS,
    region::OPERATORS,
    reorder::OPERATORS,
    reshape::OPERATORS,
    resize::OPERATORS,
    roi_align::OPERATORS,
    rotary::OPERATORS,
    rotate::OPERATORS,
    scatter::OPERATORS,
    selection::OPERATORS,
    sequence::OPERATORS,
    slice::OPERATORS,
    softmax::OPERATORS,
    standardize::OPERATORS,
    tape::OPERATORS,
    top_k::OPERATORS,
    trigonometry::OPERATORS,
    unpool::OPERATORS,
];

/// Returns every supported operator.
pub fn all() -> impl Iterator<Item = &'static Operator> {
    FAMILIES.iter().copied().flatten()
}

/// Returns the node's operator, or `None` if it is unknown.
pub fn find(node: &Node) -> Option<&'static Operator> {
    static BY_KIND: LazyLock<HashMap<&str, &Operator>> =
        LazyLock::new(|| all().map(|op| (op.kind, op)).collect());
    // Another split into domain and operator can spell the same kind.
    BY_KIND
        .get(node.kind().as_str())
        .copied()
        .filter(|operator| node.is(operator.kind))
}

/// Returns what the node does to its first input. An unknown node has [`Role::Other`].
pub fn role(node: &Node) -> Role {
    find(node).map_or(Role::Other, |operator| operator.role)
}

/// Whether the node's first output holds only elements of its first input.
pub fn moves_elements(node: &Node) -> bool {
    matches!(role(node), Role::Reshape | Role::Move)
}

/// Returns the node's operator, if it is supported with these inputs, outputs and attributes.
pub fn check(node: &Node) -> Result<&'static Operator> {
    let operator = find(node).context("this operator is not supported")?;
    operator.check(node)?;
    Ok(operator)
}
