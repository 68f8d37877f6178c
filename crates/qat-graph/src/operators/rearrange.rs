//! Repeating a tensor, and moving blocks between its channels and its image.

use anyhow::{Context, Result, ensure};

use super::Declared::{self, Choice, Int};
use super::{Operator, Role};
use crate::{Builder, DType, Site};

const BLOCK_ATTRIBUTES: &[Declared] = &[Int("blocksize"), Choice("mode", &["DCR", "CRD"])];

pub const OPERATORS: &[Operator] = &[
    Operator::composite("Tile", 2..=2, expand_tile).role(Role::Move),
    Operator::composite("DepthToSpace", 1..=1, depth_to_space).attributes(BLOCK_ATTRIBUTES).role(Role::Move),
    Operator::composite("SpaceToDepth", 1..=1, space_to_depth).attributes(BLOCK_ATTRIBUTES).role(Role::Move),
];

/// One axis at a time, since devices limit the rank.
fn expand_tile(site: &Site, b: &Builder) -> Result<Vec<String>> {
    let (rank, repeats) = (site.input(0).rank(), site.input(1).as_shape()?);
    ensure!(site.input(1).shape == [Some(rank)], "it has {} repeats for {rank} axes", repeats.len());
    let repeat = |x: String, axis: usize| {
        let (count, at) = (b.gather(&b.cast(site.name(1), DType::Int64), &b.indices([axis]), 0), axis as i64);
        let copies = b.concat(&[&count, &b.ints(&vec![1; rank - axis])], 0);
        let sizes = [b.dims(&x, 0, Some(at)), b.mul(&count, &b.dim(&x, at)), b.dims(&x, at + 1, None)];
        b.reshape_to(&b.op("Expand", &[&b.unsqueeze(&x, &[at]), &copies]), &sizes.each_ref().map(String::as_str))
    };
    Ok(vec![(0..rank).rev().filter(|&axis| repeats[axis] != Some(1)).fold(site.name(0).into(), repeat)])
}

/// The side of a block, and the four sizes of the input.
fn block_and_sizes(site: &Site, b: &Builder) -> Result<(String, [String; 4])> {
    let (block, rank) =
        (site.node.int("blocksize").context("it lacks the attribute 'blocksize'")?, site.input(0).rank());
    ensure!((1..1 << 16).contains(&block), "blocksize = {block} is out of range");
    ensure!(rank == 4, "its input has rank {rank}, but must have 4");
    Ok((b.ints(&[block]), [0, 1, 2, 3].map(|axis| b.dim(site.name(0), axis))))
}

fn depth_to_space(site: &Site, b: &Builder) -> Result<Vec<String>> {
    let (block, [batch, channels, height, width]) = block_and_sizes(site, b)?;
    let depth = b.div(&channels, &b.mul(&block, &block));
    let ([first, second, third], order) = match site.node.text("mode") {
        Some("CRD") => ([&depth, &block, &block], [0, 1, 4, 2, 5, 3]),
        _ => ([&block, &block, &depth], [0, 3, 4, 1, 5, 2]),
    };
    let blocks = b.transpose(&b.reshape_to(site.name(0), &[&batch, first, second, third, &height, &width]), &order);
    Ok(vec![b.reshape_to(&blocks, &[&batch, &depth, &b.mul(&height, &block), &b.mul(&width, &block)])])
}

fn space_to_depth(site: &Site, b: &Builder) -> Result<Vec<String>> {
    let (block, [batch, channels, height, width]) = block_and_sizes(site, b)?;
    let (rows, columns) = (b.div(&height, &block), b.div(&width, &block));
    let order = if site.node.text("mode") == Some("CRD") { [0, 1, 3, 5, 2, 4] } else { [0, 3, 5, 1, 2, 4] };
    let blocks = b.reshape_to(site.name(0), &[&batch, &channels, &rows, &block, &columns, &block]);
    let depth = b.mul(&channels, &b.mul(&block, &block));
    Ok(vec![b.reshape_to(&b.transpose(&blocks, &order), &[&batch, &depth, &rows, &columns])])
}
