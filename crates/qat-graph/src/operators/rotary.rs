//! RotaryEmbedding: turns pairs of features in each head by an angle that depends on the position.

use anyhow::{Context, Result, bail, ensure};
use qat_expr::Dim::{Known, Unknown};
use qat_expr::{DType, Dim, show_dims};

use super::Declared::{Float, Int};
use super::Operator;
use super::attributes::positive_count;
use super::broadcast::{agree, check_fits};
use super::heads::{merge_heads, positions, split_heads, split_shape};
use super::slice::slice_axis;
use crate::context::InferenceContext;
use crate::graph::{Attribute, Builder};

// The positions of the standard operator's inputs.
const COSINES: usize = 1;
const SINES: usize = 2;
const POSITION_IDS: usize = 3;

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    Operator::composite("RotaryEmbedding", 3..=4, expand)
        .attributes(&[
            Int("interleaved"),
            Int("num_heads"),
            Int("rotary_embedding_dim"),
        ])
        .settings(&[COSINES, SINES, POSITION_IDS]),
    Operator::composite("com.microsoft.RotaryEmbedding", 4..=4, expand_microsoft)
        .attributes(&[
            Int("interleaved"),
            Int("is_packed_batching"),
            Int("num_heads"),
            Int("rotary_embedding_dim"),
            // onnxruntime reads this attribute and does not apply it.
            Float("scale"),
        ])
        .settings(&[1, 2, 3]),
];

/// The angles by which the heads of each position turn.
pub(super) struct Rotation {
    /// The cosines, as `[batch, 1, positions, pairs]`.
    pub cosines: String,
    /// The sines, in the same shape.
    pub sines: String,
    /// Whether a pair is two neighbours, and not the same place in both halves.
    pub interleaved: bool,
    /// How many features of each head turn, unless all do.
    pub width: Option<usize>,
}

impl Rotation {
    /// Turns a tensor with heads.
    fn apply(&self, b: &Builder, x: &str) -> String {
        let Some(width) = self.width else {
            return rotate(b, x, self);
        };
        // Stored graphs have this constant first.
        b.ints(&[0]);
        self.apply_to_first(b, x, &b.indices([width]))
    }

    /// Turns the first `width` features of each head.
    pub fn apply_to_first(&self, b: &Builder, x: &str, width: &str) -> String {
        let start = b.ints(&[0]);
        let end = b.dim(x, 3);
        let front = rotate(b, &slice_axis(b, x, 3, &start, width), self);
        b.concat(&[&front, &slice_axis(b, x, 3, width, &end)], 3)
    }
}

/// Checks that a head has as many features as the tables turn.
pub(super) fn check_width(width: usize, head_size: Dim) -> Result<()> {
    match head_size {
        Known(size) if size < width => {
            bail!("its tables turn {width} features, but a head has {size}")
        }
        _ => Ok(()),
    }
}

/// Returns the number of columns of the cosines at this input, and of the sines after it.
pub(super) fn table_pairs(ctx: &InferenceContext, cosines: usize) -> Result<usize> {
    let table = |input: usize| {
        ctx.optional(input)
            .context("it lacks cos_cache or sin_cache")
    };
    match agree(&table(cosines)?.shape, &table(cosines + 1)?.shape)?[..] {
        [_, Known(pairs)] if pairs > 0 => Ok(pairs),
        ref shape => bail!(
            "its tables have the shape {}, not [positions, pairs] with a fixed number of pairs",
            show_dims(shape)
        ),
    }
}

fn expand(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let node = ctx.node;
    let (x, shape) = with_heads(ctx, b, || positive_count(node, "num_heads"))?;
    check_tables(ctx, &shape)?;
    let cosines = table_rows(ctx, b, COSINES);
    let sines = table_rows(ctx, b, SINES);

    // Only this many features of each head are rotated, and 0 means all.
    let rotated = node.int("rotary_embedding_dim").unwrap_or(0);
    ensure!(
        rotated >= 0 && rotated % 2 == 0,
        "rotary_embedding_dim = {rotated} is not valid"
    );
    let rotation = Rotation {
        cosines,
        sines,
        interleaved: node.flag("interleaved"),
        width: Some(rotated as usize).filter(|&width| width > 0 && shape[3] != Known(width)),
    };
    Ok(vec![like_input(ctx, b, &rotation.apply(b, &x))])
}

/// Expands ONNX Runtime's operator, which takes the positions before the tables.
fn expand_microsoft(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    const POSITION_IDS: usize = 1;
    const COSINES: usize = 2;

    let node = ctx.node;
    ensure!(
        !node.flag("is_packed_batching"),
        "is_packed_batching = 1 is not supported"
    );
    let width = 2 * table_pairs(ctx, COSINES)?;
    let rotated = node.int("rotary_embedding_dim").unwrap_or(0);
    ensure!(
        rotated == 0 || rotated == width as i64,
        "rotary_embedding_dim = {rotated}, but its tables turn {width} features"
    );
    // Without a number of heads, each is as wide as the tables turn.
    let heads = || match ctx.input(0).shape[..] {
        [_, _, Known(hidden)] if !node.flag("num_heads") => Ok((hidden / width).max(1)),
        _ => positive_count(node, "num_heads"),
    };
    let (x, shape) = with_heads(ctx, b, heads)?;
    let given = ctx.name(POSITION_IDS);
    let ids = if ctx.input(POSITION_IDS).rank() == 2 {
        check_fits(ctx, &[POSITION_IDS], &[shape[0], shape[2]])?;
        given.into()
    } else {
        // A single number is the position of the first token.
        let first = b.reshape(&b.cast(given, DType::Int64), &b.ints(&[1, 1]));
        b.add(&first, &positions(b, &x))
    };
    check_width(width, shape[3])?;
    let rows = |table: usize| b.unsqueeze(&b.gather(ctx.name(table), &ids, 0), &[1]);
    let rotation = Rotation {
        cosines: rows(COSINES),
        sines: rows(COSINES + 1),
        interleaved: node.flag("interleaved"),
        width: (shape[3] != Known(width)).then_some(width),
    };
    Ok(vec![like_input(ctx, b, &rotation.apply(b, &x))])
}

/// Returns the first input with heads, and its shape. `heads` says how many a flat one has.
fn with_heads(
    ctx: &InferenceContext,
    b: &Builder,
    heads: impl FnOnce() -> Result<usize>,
) -> Result<(String, Vec<Dim>)> {
    let given = &ctx.float_input(0)?.shape;
    if given.len() == 4 {
        return Ok((ctx.name(0).to_owned(), given.clone()));
    }
    let heads = heads()?;
    Ok((
        split_heads(b, ctx.name(0), heads),
        split_shape(given, heads)?,
    ))
}

/// Merges the heads of `y` if the first input is flat.
fn like_input(ctx: &InferenceContext, b: &Builder, y: &str) -> String {
    if ctx.input(0).rank() == 4 {
        y.into()
    } else {
        merge_heads(b, y)
    }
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
            agree(&ids.shape, &[Unknown, Unknown])
                .context("its position_ids must be [batch, positions]")?;
            check_fits(ctx, &[POSITION_IDS], &[shape[0], shape[2]])
        }
        None => check_fits(ctx, &[COSINES], &[shape[0], shape[2], Unknown]),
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

/// Rotates each pair of features as a complex number.
fn rotate(b: &Builder, x: &str, rotation: &Rotation) -> String {
    let Rotation { cosines, sines, .. } = rotation;
    let pairs = b.dim(cosines, 3);
    let two = b.ints(&[2]);
    let (axis, sizes) = if rotation.interleaved {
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
