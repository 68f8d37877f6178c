//! The operators on sequences and on optional values.
//!
//! No graph that runs has a sequence: normalization follows each one, and writes its uses in terms
//! of the tensors that it holds.

use anyhow::{Result, bail};
use qat_expr::DType;

use super::Declared::{self, Int};
use super::{MANY, Operator};
use crate::context::InferenceContext;
use crate::fact::Fact;
use crate::graph::{Builder, Node};
use crate::tensor::Tensor;

const fn on_sequence(
    kind: &'static str,
    inputs: std::ops::RangeInclusive<usize>,
    attributes: &'static [Declared],
) -> Operator {
    Operator::new(kind, inputs, infer_outside_graph).attributes(attributes)
}

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    on_sequence("SequenceEmpty", 0..=0, &[Int("dtype")]),
    on_sequence("SequenceConstruct", 1..=MANY, &[]),
    on_sequence("SplitToSequence", 1..=2, &[Int("axis"), Int("keepdims")]),
    on_sequence("SequenceInsert", 2..=3, &[]),
    on_sequence("SequenceErase", 1..=2, &[]),
    on_sequence("SequenceAt", 2..=2, &[]),
    on_sequence("SequenceLength", 1..=1, &[]),
    on_sequence("ConcatFromSequence", 1..=1, &[Int("axis"), Int("new_axis")]),
    // An optional value that is there is just that value.
    Operator::composite("Optional", 1..=1, same_value),
    Operator::composite("OptionalGetElement", 1..=1, same_value),
    Operator::composite("OptionalHasElement", 0..=1, |ctx, b| {
        let is_there = i64::from(ctx.optional(0).is_some());
        Ok(vec![b.constant(Tensor::from_integers(
            DType::Bool,
            &[],
            vec![is_there],
        ))])
    }),
];

/// Whether the node makes or reads a sequence.
pub fn is_on_sequence(node: &Node) -> bool {
    node.domain.is_empty() && node.op_type.contains("Sequence") && !node.is("ReverseSequence")
}

fn infer_outside_graph(_: &InferenceContext) -> Result<Vec<Fact>> {
    bail!("it takes only a sequence that the graph makes itself")
}

fn same_value(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    Ok(vec![b.op("Identity", &[ctx.name(0)])])
}
