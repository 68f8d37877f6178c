//! RotaryEmbedding: turns pairs of features in each head by an angle that depends on the position.

use anyhow::{Context, Result, ensure};
use qat_expr::{Dim, show_dims};

use super::Declared::Int;
use super::Operator;
use super::attributes::positive_count;
use super::broadcast::{agree, check_fits};
use super::heads::{merge_heads, split_heads, split_shape};
use super::slice::slice_axis;
use crate::context::InferenceContext;
use crate::graph::{Attribute, Builder};

// The positions of the inputs.
const COSINES: usize = 1;
const SINES: usize = 2;
const POSITION_IDS: usize = 3;

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[Operator::composite("RotaryEmbedding", 3..=4, expand)
    .attributes(&[
        Int("interleaved"),
        Int("num_heads"),
        Int("rotary_embedding_dim"),
    ])
    .settings(&[COSINES, SINES, POSITION_IDS])];

fn expand(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let node = ctx.node;
    let given = &ctx.float_input(0)?.shape;
    let has_heads = given.len() == 4;
    let (x, shape) = if has_heads {
        (ctx.name(0).to_owned(), given.clone())
    } else {
        let heads = positive_count(node, "num_heads")?;
        (
            split_heads(b, ctx.name(0), heads),
            split_shape(given, heads)?,
        )
    };
    check_tables(ctx, &shape)?;
    let cosines = table_rows(ctx, b, COSINES);
    let sines = table_rows(ctx, b, SINES);

    // Only this many features of each head are rotated, and 0 means all.
    let rotated = node.int("rotary_embedding_dim").unwrap_or(0);
    ensure!(
        rotated >= 0 && rotated % 2 == 0,
        "rotary_embedding_dim = {rotated} is not valid"
    );
    let y = if rotated == 0 || shape[3] == Some(rotated as usize) {
        rotate(ctx, b, &x, &cosines, &sines)
    } else {
        let start = b.ints(&[0]);
        let middle = b.ints(&[rotated]);
        let end = b.dim(&x, 3);
        let front = rotate(
            ctx,
            b,
            &slice_axis(b, &x, 3, &start, &middle),
            &cosines,
            &sines,
        );
        b.concat(&[&front, &slice_axis(b, &x, 3, &middle, &end)], 3)
    };
    Ok(vec![if has_heads { y } else { merge_heads(b, &y) }])
}

/// Checks the tables and the position ids against the shape of the input, with heads.
fn check_tables(ctx: &InferenceContext, shape: &[Dim]) -> Result<()> {
    let table = agree(&ctx.input(COSINES).shape, &ctx.input(SINES).shape)?;
    let rank = if ctx.node.input(POSITION_IDS).is_some() {
        2
    } else {
        3
    };
    ensure!(
        table.len() == rank,
        "its tables have the shape {}, but need rank {rank}",
        show_dims(&table)
    );
    match ctx.optional(POSITION_IDS) {
        Some(ids) => {
            agree(&ids.shape, &[None, None])
                .context("its position_ids must be [batch, positions]")?;
            check_fits(ctx, &[POSITION_IDS], &[shape[0], shape[2]])
        }
        None => check_fits(ctx, &[COSINES], &[shape[0], shape[2], None]),
    }
}

/// Writes a table's row for each position, shaped to broadcast over the heads.
fn table_rows(ctx: &InferenceContext, b: &Builder, input: usize) -> String {
    let table = ctx.name(input);
    let rows = match ctx.node.input(POSITION_IDS) {
        Some(ids) => b.gather(table, ids, 0),
        None => table.into(),
    };
    b.unsqueeze(&rows, &[1])
}

/// Rotates each pair of features as a complex number. A pair is two neighbours if `interleaved`,
/// and otherwise the same place in both halves.
fn rotate(ctx: &InferenceContext, b: &Builder, x: &str, cosines: &str, sines: &str) -> String {
    let pairs = b.dim(cosines, 3);
    let two = b.ints(&[2]);
    let (axis, sizes) = if ctx.node.flag("interleaved") {
        (4, [&pairs, &two])
    } else {
        (3, [&two, &pairs])
    };
    let paired = b.reshape_to(x, &[&b.dims(x, 0, Some(3)), sizes[0], sizes[1]]);
    let parts = b.multi(
        "Split",
        &[&paired, &b.ints(&[1, 1])],
        &[Attribute::new("axis", axis)],
        2,
    );
    let cosines = b.unsqueeze(cosines, &[axis]);
    let sines = b.unsqueeze(sines, &[axis]);
    let real = b.sub(&b.mul(&parts[0], &cosines), &b.mul(&parts[1], &sines));
    let imaginary = b.add(&b.mul(&parts[0], &sines), &b.mul(&parts[1], &cosines));
    b.reshape(&b.concat(&[&real, &imaginary], axis), &b.shape(x))
}
