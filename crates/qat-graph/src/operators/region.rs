//! Regions: control flow in one flat graph, so that the passes find the layers of a branch or of a
//! loop's body among the other nodes.
//!
//! A region opens with a node that makes its *token*, and closes with one that reads it. Every value
//! that is no constant enters through a node that reads the token too. So the region's nodes are
//! those between the token and the end, and what follows from constants alone, such as a quantized
//! weight, lies outside. Regions never run: `qat-passes` nests them into If and Loop first.

use anyhow::{Context, Result, ensure};
use qat_expr::DType;
use qat_expr::Dim::Unknown;

use super::Declared::{Int, Ints};
use super::control::{iteration_count, stacked, truth};
use super::{MANY, Operator, Role};
use crate::context::InferenceContext;
use crate::fact::Fact;
use crate::graph::{LOOP_END, MERGE, Node};
use crate::tensor::Tensor;

/// Takes a condition, and gives the token of the branch that runs when it equals `value`.
pub const BRANCH: &str = "qat.Branch";
/// Takes a trip count and a condition, either of which may be left out, and then all values that the
/// loop reads. Gives the loop's token, and the iteration.
pub const LOOP_START: &str = "qat.LoopStart";
/// Takes a value from outside and a token, and gives that value inside.
pub const ENTER: &str = "qat.Enter";
/// Takes an initial value and a token, and gives the loop's state with this `index`. Its sizes along
/// the axes in `varying` change from one iteration to the next.
pub const CARRY: &str = "qat.Carry";

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    Operator::new(BRANCH, 1..=1, |ctx| {
        let condition = ctx.input(0);
        ensure!(
            condition.dtype == DType::Bool && condition.count().is_none_or(|count| count == 1),
            "its condition must be a single bool"
        );
        let runs = truth(condition).map(|value| value == ctx.node.flag("value"));
        Ok(vec![scalar(DType::Bool, runs.map(i64::from))])
    })
    .attributes(&[Int("value")])
    .zero_gradient(),
    // Where the number of iterations has a known limit, the token holds it.
    Operator::new(LOOP_START, 0..=MANY - 1, |ctx| {
        let always = scalar(DType::Bool, Some(1));
        let limit = iteration_count(ctx.optional(0), ctx.optional(1), &always);
        let token = scalar(DType::Int64, limit.map(|limit| limit as i64));
        Ok(vec![token, scalar(DType::Int64, None)])
    })
    .outputs(2)
    .zero_gradient(),
    Operator::new(ENTER, 2..=2, |ctx| Ok(vec![ctx.input(0).clone()])).role(Role::Reshape),
    Operator::new(CARRY, 2..=2, |ctx| {
        let mut state = ctx.input(0).like();
        for &axis in ctx.node.ints("varying").unwrap_or_default() {
            let axis = state.axis(axis)?;
            state.shape[axis] = Unknown;
        }
        Ok(vec![state])
    })
    .attributes(&[Int("index"), Ints("varying")]),
    Operator::new(MERGE, 2..=MANY, infer_merge)
        .outputs(MANY)
        .sized_by_running(),
    Operator::new(LOOP_END, 2..=MANY, infer_loop_end)
        .outputs(MANY)
        .attributes(&[Int("states")])
        .sized_by_running(),
];

/// Whether the node is one of those that mark a region.
pub fn is_marker(node: &Node) -> bool {
    node.is_any(&[BRANCH, LOOP_START, ENTER, CARRY, MERGE, LOOP_END])
}

/// Returns the values inside the regions that a node closes, which it gives as this output. A loop's
/// scan output stacks its value along a new first axis.
pub fn returned_as<'a>(end: &'a Node, output: &str) -> Vec<&'a str> {
    let count = end.outputs.len();
    let index = end.outputs.iter().position(|name| name == output);
    // The results come last, those of an If's two branches one after the other.
    let results = end.inputs.rchunks(count).take(end.closed_regions().len());
    Vec::from_iter(results.filter_map(|results| Some(results.get(index?)?.as_str())))
}

fn scalar(dtype: DType, value: Option<i64>) -> Fact {
    match value {
        Some(value) => Fact::constant(Tensor::from_integers(dtype, &[], vec![value])),
        None => Fact::fixed(dtype, &[]),
    }
}

fn infer_merge(ctx: &InferenceContext) -> Result<Vec<Fact>> {
    let count = ctx.node.outputs.len();
    ensure!(
        ctx.inputs.len() == 2 + 2 * count,
        "its branches give too few results"
    );
    let merged = |index: usize| {
        let when_true = ctx.input(2 + index);
        let when_false = ctx.input(2 + count + index);
        match truth(ctx.input(0)) {
            Some(true) => Ok(when_true.like()),
            Some(false) => Ok(when_false.like()),
            None => when_true.either(when_false),
        }
    };
    (0..count).map(merged).collect()
}

fn infer_loop_end(ctx: &InferenceContext) -> Result<Vec<Fact>> {
    let states = ctx.node.int("states").unwrap_or(0) as usize;
    let results: Vec<&Fact> = ctx.present().skip(2).collect();
    let (initial, rest) = results
        .split_at_checked(states)
        .context("it lacks states")?;
    let (next, rows) = rest.split_at_checked(states).context("it lacks states")?;
    let count = iteration_count(ctx.optional(0), None, ctx.input(1));
    let last = initial
        .iter()
        .zip(next)
        .map(|(initial, next)| initial.either(next));
    last.chain(rows.iter().map(|row| Ok(stacked(row, count))))
        .collect()
}
