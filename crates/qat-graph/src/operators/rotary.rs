//! RotaryEmbedding: turns pairs of features in each head by an angle that depends on the position.

use anyhow::{Context, Result, ensure};

use super::Declared::Int;
use super::Operator;
use super::broadcast::agree;
use super::heads::{merge_heads, split_heads, split_shape};
use super::normalization::{check_fits, positive_count};
use super::slice::slice_axis;
use crate::{Attribute, Builder, Site, show_dims};

pub const OPERATORS: &[Operator] = &[Operator::composite("RotaryEmbedding", 3..=4, expand)
    .attributes(&[Int("interleaved"), Int("num_heads"), Int("rotary_embedding_dim")])
    .settings(&[1, 2, 3])];

fn expand(site: &Site, b: &Builder) -> Result<Vec<String>> {
    let (node, given) = (site.node, &site.float_input(0)?.shape);
    let (x, shape) = if given.len() == 4 {
        (site.name(0).to_owned(), given.clone())
    } else {
        let heads = positive_count(node, "num_heads")?;
        (split_heads(b, site.name(0), heads), split_shape(given, heads)?)
    };
    let table = agree(&site.input(1).shape, &site.input(2).shape)?;
    let rank = if node.input(3).is_some() { 2 } else { 3 };
    ensure!(table.len() == rank, "its tables have the shape {}, but need rank {rank}", show_dims(&table));
    match site.optional(3) {
        Some(ids) => {
            agree(&ids.shape, &[None, None]).context("its position_ids must be [batch, positions]")?;
            check_fits(site, &[3], &[shape[0], shape[2]])?;
        }
        None => check_fits(site, &[1], &[shape[0], shape[2], None])?,
    }
    let [cosines, sines] = [1, 2].map(|index| {
        let rows = node.input(3).map_or_else(|| site.name(index).into(), |ids| b.gather(site.name(index), ids, 0));
        b.unsqueeze(&rows, &[1])
    });

    let turned = node.int("rotary_embedding_dim").unwrap_or(0);
    ensure!(turned >= 0 && turned % 2 == 0, "rotary_embedding_dim = {turned} is not valid");
    let y = if turned == 0 || shape[3] == Some(turned as usize) {
        turn(site, b, &x, &cosines, &sines)
    } else {
        let (start, middle, end) = (b.ints(&[0]), b.ints(&[turned]), b.dim(&x, 3));
        let front = turn(site, b, &slice_axis(b, &x, 3, &start, &middle), &cosines, &sines);
        b.concat(&[&front, &slice_axis(b, &x, 3, &middle, &end)], 3)
    };
    Ok(vec![if given.len() == 4 { y } else { merge_heads(b, &y) }])
}

/// A pair is two neighbours if `interleaved`, and else the same place in both halves.
fn turn(site: &Site, b: &Builder, x: &str, cosines: &str, sines: &str) -> String {
    let (pairs, two) = (b.dim(cosines, 3), b.ints(&[2]));
    let (axis, sizes) = if site.node.flag("interleaved") { (4, [&pairs, &two]) } else { (3, [&two, &pairs]) };
    let paired = b.reshape_to(x, &[&b.dims(x, 0, Some(3)), sizes[0], sizes[1]]);
    let parts = b.multi("Split", &[&paired, &b.ints(&[1, 1])], &[Attribute::new("axis", axis)], 2);
    let [cosines, sines] = [cosines, sines].map(|table| b.unsqueeze(table, &[axis]));
    let real = b.sub(&b.mul(&parts[0], &cosines), &b.mul(&parts[1], &sines));
    let imaginary = b.add(&b.mul(&parts[0], &sines), &b.mul(&parts[1], &cosines));
    b.reshape(&b.concat(&[&real, &imaginary], axis), &b.shape(x))
}
