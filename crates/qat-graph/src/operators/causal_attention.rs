//! `qat.CausalAttention`, a decoder's attention as one primitive with its own gradient.
//!
//! It keeps nothing but its inputs for the backward pass, which computes the scores again. They
//! need never reach memory, where a composition would keep a square of them for each head.
//!
//! Queries, keys and values come packed as `[batch, positions, hidden]`, with their heads side by
//! side in that order. Each query and each key has a position, and a query sees the keys up to its
//! own. The keys of any past come before the new ones.

use anyhow::{Context, Result, ensure};
use qat_expr::Dim::{Known, Unknown};
use qat_expr::{AttentionSpec, DType, Dim};

use super::Declared::{self, Float, Int};
use super::attributes::positive_count;
use super::broadcast::agree;
use super::heads::{
    KeysAndValues, join_with_past, merge_heads, repeat_heads, scale_of, scores, split_heads,
    split_shape,
};
use super::{Backward, Operator};
use crate::context::InferenceContext;
use crate::fact::Fact;
use crate::graph::{Attribute, Builder, Node};

/// The operator. Its inputs are the packed heads, the positions of the queries and of all keys as
/// int64 `[batch, count]`, and perhaps the past's keys and values with heads.
pub const CAUSAL_ATTENTION: &str = "qat.CausalAttention";
/// Its gradient. It takes the result's gradient after the positions, and gives those of the packed
/// heads and of any past.
pub const CAUSAL_ATTENTION_GRAD: &str = "qat.CausalAttentionGrad";

const QUERY_POSITIONS: usize = 1;
const KEY_POSITIONS: usize = 2;
/// The position of the result's gradient among the inputs of the gradient.
const DY: usize = 3;

const ATTRIBUTES: &[Declared] = &[
    Int("heads"),
    Int("shared_heads"),
    Int("window"),
    Float("scale"),
    Float("softcap"),
];

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    Operator::new(CAUSAL_ATTENTION, 3..=5, |ctx| Ok(vec![result(ctx)?]))
        .attributes(ATTRIBUTES)
        .gradient(gradient)
        .body(body)
        .optional_kernel(),
    Operator::new(CAUSAL_ATTENTION_GRAD, 4..=6, |ctx| {
        agree(&result(ctx)?.shape, &ctx.float_input(DY)?.shape)?;
        let past = ctx.present().skip(DY + 1);
        Ok(ctx.present().take(1).chain(past).map(Fact::like).collect())
    })
    .outputs(3)
    .attributes(ATTRIBUTES)
    .body(gradient_body)
    .optional_kernel(),
];

/// Reads the attributes of either operator.
pub fn spec(node: &Node) -> Result<AttentionSpec> {
    let heads = positive_count(node, "heads")?;
    let shared_heads = positive_count(node, "shared_heads")?;
    check_heads(heads, shared_heads)?;
    Ok(AttentionSpec {
        heads,
        shared_heads,
        window: node.int("window"),
        scale: node.float("scale"),
        softcap: node.float("softcap"),
    })
}

/// Checks that so many heads of queries make whole groups.
pub(super) fn check_heads(heads: usize, shared_heads: usize) -> Result<()> {
    ensure!(
        heads.is_multiple_of(shared_heads) && heads < 1 << 20,
        "{heads} heads of queries cannot share {shared_heads} of keys"
    );
    Ok(())
}

/// Returns the attributes that [`spec`] reads.
pub(super) fn attributes(spec: &AttentionSpec) -> Vec<Attribute> {
    let mut attributes = vec![
        Attribute::new("heads", spec.heads),
        Attribute::new("shared_heads", spec.shared_heads),
    ];
    attributes.extend(spec.window.map(|size| Attribute::new("window", size)));
    attributes.extend(spec.scale.map(|scale| Attribute::new("scale", scale)));
    attributes.extend(spec.softcap.map(|cap| Attribute::new("softcap", cap)));
    attributes
}

/// Returns the position of the input that would hold the past's keys. Its values follow.
pub fn past_input(node: &Node) -> usize {
    DY + usize::from(node.is(CAUSAL_ATTENTION_GRAD))
}

/// Checks the inputs of either operator, and returns the fact of attention's result.
fn result(ctx: &InferenceContext) -> Result<Fact> {
    let spec = spec(ctx.node)?;
    let packed = ctx.float_input(0)?;
    let shape = split_shape(&packed.shape, spec.all_heads())?;
    let [samples, length, head_size] = [shape[0], shape[2], shape[3]];
    let mut keys: Dim = length;
    let first = past_input(ctx.node);
    if ctx.inputs.len() > first {
        let past = |index| ctx.optional(index).context("it lacks a part of its past");
        let given = agree(&past(first)?.shape, &past(first + 1)?.shape)?;
        let expected = [samples, Known(spec.shared_heads), Unknown, head_size];
        let cached = agree(&given, &expected).context("its past does not fit its keys")?[2];
        keys = length + cached;
    }
    for (input, count) in [(QUERY_POSITIONS, length), (KEY_POSITIONS, keys)] {
        let positions = ctx.input(input);
        ensure!(
            positions.dtype == DType::Int64,
            "its positions must be int64"
        );
        agree(&positions.shape, &[samples, count])?;
    }
    Ok(packed.with_shape([samples, length, head_size * Known(spec.heads)]))
}

fn gradient(g: &Backward, input: usize) -> Result<String> {
    let node = g.ctx.node;
    let dy = g.dy();
    let mut inputs: Vec<&str> = node.inputs.iter().map(String::as_str).collect();
    inputs.insert(DY, &dy);
    // The positions have no gradient, so the past's come second and third.
    let outputs = node.inputs.len() - KEY_POSITIONS;
    let mut gradients = g.multi(CAUSAL_ATTENTION_GRAD, &inputs, &node.attributes, outputs);
    Ok(gradients.swap_remove(input.saturating_sub(KEY_POSITIONS)))
}

/// Takes packed heads apart, into the queries and the keys and values.
pub(super) fn unpack_heads(b: &Builder, spec: &AttentionSpec, x: &str) -> (String, KeysAndValues) {
    let packed = split_heads(b, x, spec.all_heads());
    let counts = b.indices([spec.heads, spec.shared_heads, spec.shared_heads]);
    let parts = b.multi(
        "Split",
        &[&packed, &counts],
        &[Attribute::new("axis", 1)],
        3,
    );
    let [query, key, value] = [0, 1, 2].map(|at| parts[at].clone());
    (query, KeysAndValues { key, value })
}

/// Attention's operands, with one head of keys and values for each head of queries.
pub(super) struct Operands<'a> {
    spec: AttentionSpec,
    query: String,
    key: String,
    value: String,
    /// The positions of the queries and of the keys.
    positions: [&'a str; 2],
}

impl<'a> Operands<'a> {
    /// Takes queries, keys and values with heads, and the positions of the first two.
    pub fn new(
        b: &Builder,
        spec: AttentionSpec,
        query: &str,
        shared: &KeysAndValues,
        positions: [&'a str; 2],
    ) -> Self {
        Self {
            spec,
            key: repeat_heads(b, &shared.key, query),
            value: repeat_heads(b, &shared.value, query),
            query: query.into(),
            positions,
        }
    }

    /// Takes the inputs of a node of either operator.
    fn of(node: &'a Node, b: &Builder) -> Result<Self> {
        let spec = spec(node)?;
        let (query, new) = unpack_heads(b, &spec, &node.inputs[0]);
        let past = match &node.inputs[past_input(node)..] {
            [key, value] => Some(KeysAndValues {
                key: key.clone(),
                value: value.clone(),
            }),
            _ => None,
        };
        let (joined, _) = join_with_past(b, past, new);
        let positions = [QUERY_POSITIONS, KEY_POSITIONS].map(|at| node.inputs[at].as_str());
        Ok(Self::new(b, spec, &query, &joined, positions))
    }

    /// Writes the scores after any cap.
    fn capped_scores(&self, b: &Builder) -> String {
        let scores = scores(b, &self.query, &self.key, self.spec.scale);
        match self.spec.softcap {
            Some(cap) => b.scaled(&b.op("Tanh", &[&b.div(&scores, &b.float(cap))]), cap),
            None => scores,
        }
    }

    /// Writes the input of the softmax: the scores with any bias, and minus infinity for each key
    /// that a query does not see.
    pub fn visible_scores(&self, b: &Builder, bias: Option<&str>) -> String {
        let [queries, keys] = self.positions;
        let behind = b.sub(&b.unsqueeze(queries, &[1, 3]), &b.unsqueeze(keys, &[1, 2]));
        let mut seen = b.op("GreaterOrEqual", &[&behind, &b.int(0)]);
        if let Some(window) = self.spec.window {
            seen = b.op("And", &[&seen, &b.op("Less", &[&behind, &b.int(window)])]);
        }
        let scores = b.add_bias(&self.capped_scores(b), bias);
        b.op("Where", &[&seen, &scores, &b.float(f32::NEG_INFINITY)])
    }

    /// Writes the values' sums under these weights, as `[batch, positions, hidden]`.
    pub fn mix(&self, b: &Builder, weights: &str) -> String {
        merge_heads(b, &b.op("MatMul", &[weights, &self.value]))
    }

    fn weights(&self, b: &Builder) -> String {
        b.op("Softmax", &[&self.visible_scores(b, None)])
    }

    /// Writes the gradient of the unscaled products of queries and keys. `dy` has heads.
    fn product_gradient(&self, b: &Builder, dy: &str) -> String {
        let weights = self.weights(b);
        let of_weights = b.op("MatMul", &[dy, &transposed(b, &self.value)]);
        let mean = b.reduce("ReduceSum", &b.mul(&weights, &of_weights), &[-1], true);
        let mut gradient = b.mul(&weights, &b.sub(&of_weights, &mean));
        if let Some(cap) = self.spec.softcap {
            let tanh = b.div(&self.capped_scores(b), &b.float(cap));
            gradient = b.mul(&gradient, &b.sub(&b.float(1.0), &b.mul(&tanh, &tanh)));
        }
        b.mul(&gradient, &scale_of(b, &self.query, self.spec.scale))
    }

    /// Sums a gradient over the heads of queries that share a head of keys.
    fn sum_over_group(&self, b: &Builder, x: &str) -> String {
        let groups = b.indices([self.spec.shared_heads, self.spec.group_size()]);
        let grouped = b.reshape_to(x, &[&b.dim(x, 0), &groups, &b.dims(x, 2, None)]);
        b.reduce("ReduceSum", &grouped, &[2], false)
    }
}

fn transposed(b: &Builder, x: &str) -> String {
    b.swap_axes(x, 4, 2, 3)
}

fn body(node: &Node, b: &Builder) -> Result<Vec<String>> {
    let operands = Operands::of(node, b)?;
    Ok(vec![operands.mix(b, &operands.weights(b))])
}

fn gradient_body(node: &Node, b: &Builder) -> Result<Vec<String>> {
    let operands = Operands::of(node, b)?;
    let dy = split_heads(b, &node.inputs[DY], operands.spec.heads);
    let of_products = operands.product_gradient(b, &dy);
    let mut packed = vec![b.op("MatMul", &[&of_products, &operands.key])];
    let mut of_past = Vec::new();
    for (left, right) in [(&of_products, &operands.query), (&operands.weights(b), &dy)] {
        let of_all = operands.sum_over_group(b, &b.op("MatMul", &[&transposed(b, left), right]));
        let Some(past) = node.input(past_input(node)) else {
            packed.push(of_all);
            continue;
        };
        let lengths = b.concat(&[&b.dim(past, 2), &b.dim(&dy, 2)], 0);
        let parts = b.multi(
            "Split",
            &[&of_all, &lengths],
            &[Attribute::new("axis", 2)],
            2,
        );
        of_past.push(parts[0].clone());
        packed.push(parts[1].clone());
    }
    Ok([vec![merge_heads(b, &b.concat_all(&packed, 1))], of_past].concat())
}
