//! The operators, by family. Each has its attributes, shape rule and gradient rule in one place.

mod activation;
mod arithmetic;
mod attention;
mod backward;
mod broadcast;
mod cast;
mod control;
pub mod conv;
mod conv_transpose;
pub mod cumulative;
mod definition;
mod einsum;
mod fused_attention;
mod fused_layers;
pub mod gather;
pub mod gelu;
mod generate;
mod heads;
mod indexing;
pub mod layer;
mod logic;
pub mod loss;
mod mask;
mod math;
mod matmul;
mod normalization;
pub mod optimizer;
pub mod pad;
mod pool;
pub mod quantize;
mod rearrange;
pub mod recurrent;
pub mod reduce;
pub mod reshape;
pub mod resize;
mod rotary;
mod scaler;
pub mod scatter;
pub mod slice;
mod softmax;
mod standardize;
mod top_k;
pub mod window;

use std::collections::HashMap;
use std::sync::LazyLock;

use anyhow::{Context, Result};

use crate::Node;
pub use backward::Backward;
pub use definition::{Declared, Derivative, MANY, Operator, Role};

const FAMILIES: &[&[Operator]] = &[
    activation::OPERATORS,
    arithmetic::OPERATORS,
    attention::OPERATORS,
    broadcast::OPERATORS,
    cast::OPERATORS,
    control::OPERATORS,
    conv::OPERATORS,
    conv_transpose::OPERATORS,
    cumulative::OPERATORS,
    einsum::OPERATORS,
    fused_attention::OPERATORS,
    fused_layers::OPERATORS,
    gather::OPERATORS,
    gelu::OPERATORS,
    generate::OPERATORS,
    indexing::OPERATORS,
    logic::OPERATORS,
    loss::OPERATORS,
    mask::OPERATORS,
    math::OPERATORS,
    matmul::OPERATORS,
    normalization::OPERATORS,
    optimizer::OPERATORS,
    pad::OPERATORS,
    pool::OPERATORS,
    quantize::OPERATORS,
    rearrange::OPERATORS,
    recurrent::OPERATORS,
    reduce::OPERATORS,
    reshape::OPERATORS,
    resize::OPERATORS,
    rotary::OPERATORS,
    scaler::OPERATORS,
    scatter::OPERATORS,
    slice::OPERATORS,
    softmax::OPERATORS,
    standardize::OPERATORS,
    top_k::OPERATORS,
];

pub fn all() -> impl Iterator<Item = &'static Operator> {
    FAMILIES.iter().copied().flatten()
}

pub fn find(node: &Node) -> Option<&'static Operator> {
    static BY_KIND: LazyLock<HashMap<&str, &Operator>> = LazyLock::new(|| all().map(|op| (op.kind, op)).collect());
    BY_KIND.get(node.kind().as_str()).copied().filter(|operator| node.is(operator.kind))
}

pub fn role(node: &Node) -> Role {
    find(node).map_or(Role::Other, |operator| operator.role)
}

/// Whether the node's first output holds only elements of its first input.
pub fn moves_elements(node: &Node) -> bool {
    matches!(role(node), Role::Reshape | Role::Move)
}

/// The node's operator, if it is supported with these inputs, outputs and attributes.
pub fn check(node: &Node) -> Result<&'static Operator> {
    let operator = find(node).context("this operator is not supported")?;
    operator.check(node)?;
    Ok(operator)
}
