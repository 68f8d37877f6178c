//! Repeating a tensor, and moving blocks between its channels and its image.

use anyhow::{Context, Result, ensure};
use qat_expr::DType;
use qat_expr::Dim::Known;

use super::Declared::{self, Choice, Int};
use super::{Operator, Role};
use crate::context::InferenceContext;
use crate::graph::Builder;

const BLOCK_ATTRIBUTES: &[Declared] = &[Int("blocksize"), Choice("mode", &["DCR", "CRD"])];

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    Operator::composite("Tile", 2..=2, expand_tile).role(Role::Move),
    Operator::composite("DepthToSpace", 1..=1, depth_to_space)
        .attributes(BLOCK_ATTRIBUTES)
        .role(Role::Move),
    Operator::composite("SpaceToDepth", 1..=1, space_to_depth)
        .attributes(BLOCK_ATTRIBUTES)
        .role(Role::Move),
];

/// Expands Tile one axis at a time, since devices limit the rank.
fn expand_tile(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let rank = ctx.input(0).rank();
    let repeats = ctx.input(1).as_shape()?;
    ensure!(
        ctx.input(1).shape == [Known(rank)],
        "it has {} repeats for {rank} axes",
        repeats.len()
    );
    let mut x = ctx.name(0).to_owned();
    for axis in (0..rank).rev().filter(|&axis| repeats[axis] != Known(1)) {
        // The copies go on a new axis, which is then merged with the one after it.
        let count = b.gather(&b.cast(ctx.name(1), DType::Int64), &b.indices([axis]), 0);
        let copies = b.concat(&[&count, &b.ints(&vec![1; rank - axis])], 0);
        let axis = axis as i64;
        let before = b.dims(&x, 0, Some(axis));
        let tiled_size = b.mul(&count, &b.dim(&x, axis));
        let after = b.dims(&x, axis + 1, None);
        let repeated = b.op("Expand", &[&b.unsqueeze(&x, &[axis]), &copies]);
        x = b.reshape_to(&repeated, &[&before, &tiled_size, &after]);
    }
    Ok(vec![x])
}

/// The side of a block and the four sizes of the input, each as a vector of length 1.
struct BlockSizes {
    block: String,
    batch: String,
    channels: String,
    height: String,
    width: String,
}

impl BlockSizes {
    fn write(ctx: &InferenceContext, b: &Builder) -> Result<Self> {
        let block = ctx
            .node
            .int("blocksize")
            .context("it lacks the attribute 'blocksize'")?;
        ensure!(
            (1..1 << 16).contains(&block),
            "blocksize = {block} is out of range"
        );
        let rank = ctx.input(0).rank();
        ensure!(rank == 4, "its input has rank {rank}, but must have 4");
        let x = ctx.name(0);
        Ok(Self {
            block: b.ints(&[block]),
            batch: b.dim(x, 0),
            channels: b.dim(x, 1),
            height: b.dim(x, 2),
            width: b.dim(x, 3),
        })
    }
}

fn depth_to_space(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let BlockSizes {
        block,
        batch,
        channels,
        height,
        width,
    } = BlockSizes::write(ctx, b)?;
    let depth = b.div(&channels, &b.mul(&block, &block));
    // The mode says whether the depth varies slowest among the channels, or fastest.
    let (shape, order): ([&str; 6], _) = match ctx.node.text("mode") {
        Some("CRD") => (
            [&batch, &depth, &block, &block, &height, &width],
            [0, 1, 4, 2, 5, 3],
        ),
        _ => (
            [&batch, &block, &block, &depth, &height, &width],
            [0, 3, 4, 1, 5, 2],
        ),
    };
    let blocks = b.transpose(&b.reshape_to(ctx.name(0), &shape), &order);
    Ok(vec![b.reshape_to(
        &blocks,
        &[
            &batch,
            &depth,
            &b.mul(&height, &block),
            &b.mul(&width, &block),
        ],
    )])
}

fn space_to_depth(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let BlockSizes {
        block,
        batch,
        channels,
        height,
        width,
    } = BlockSizes::write(ctx, b)?;
    let rows = b.div(&height, &block);
    let columns = b.div(&width, &block);
    let order = if ctx.node.text("mode") == Some("CRD") {
        [0, 1, 3, 5, 2, 4]
    } else {
        [0, 3, 5, 1, 2, 4]
    };
    let blocks = b.reshape_to(
        ctx.name(0),
        &[&batch, &channels, &rows, &block, &columns, &block],
    );
    let depth = b.mul(&channels, &b.mul(&block, &block));
    Ok(vec![b.reshape_to(
        &b.transpose(&blocks, &order),
        &[&batch, &depth, &rows, &columns],
    )])
}
