//! Causal attention and its gradient, a tile of queries at a time.
//!
//! A tile's scores stay in the cache from the product that makes them to the one that uses them,
//! and the backward pass computes them again. Keys that no query of a tile sees are skipped.

mod matrix;
mod rotation;

use std::ops::Range;

use qat_expr::AttentionSpec;
use rayon::prelude::*;

use crate::chain::{exp, row_maximum, row_sum, tanh};
use crate::gemm::TILE_ROWS;
use crate::shared_slice::SharedSlice;
use crate::simd::{Vector, multiversion};
use matrix::Matrix;
pub use rotation::rotate;

/// The most queries in a tile. Fewer would skip more hidden keys, and reuse each key less.
const TILE_QUERIES: usize = 6 * TILE_ROWS;

/// The inputs of attention without a past.
#[derive(Clone, Copy)]
pub struct Attention<'a> {
    /// The heads, the window, the scale and the cap.
    pub spec: AttentionSpec,
    /// The number of tokens in each sample.
    pub length: usize,
    /// The number of features in each head.
    pub head_size: usize,
    /// For each token, the heads of its queries, its keys and its values.
    pub packed: &'a [f32],
    /// The position of each token's query. It must see at least one key.
    pub query_positions: &'a [i64],
    /// The position of each token's key.
    pub key_positions: &'a [i64],
}

/// Some neighbouring queries of one head, and the keys that they may see. Both are counted within
/// their sample.
struct Tile {
    sample: usize,
    queries: Range<usize>,
    keys: Range<usize>,
}

impl<'a> Attention<'a> {
    /// Writes each token's mixed values, head by head.
    pub fn run(self, y: &mut [f32]) {
        let heads = self.spec.heads;
        self.check(y.len());
        let y = SharedSlice::of(y);
        (0..self.samples() * heads)
            .into_par_iter()
            .for_each(|task| self.run_head(task / heads, task % heads, y));
    }

    /// Writes the gradient of the packed heads, from the gradient `dy` of the result.
    pub fn gradient(self, dy: &[f32], dx: &mut [f32]) {
        let groups = self.spec.shared_heads;
        self.check(dy.len());
        assert_eq!(dx.len(), self.packed.len());
        let dx = SharedSlice::of(dx);
        (0..self.samples() * groups)
            .into_par_iter()
            .for_each(|task| self.group_gradient(task / groups, task % groups, dy, dx));
    }

    fn check(&self, results: usize) {
        let tokens = self.query_positions.len();
        assert!(
            tokens.is_multiple_of(self.length)
                && self.key_positions.len() == tokens
                && self.packed.len() == tokens * self.spec.all_heads() * self.head_size
                && results == tokens * self.spec.heads * self.head_size,
            "attention's operands do not fit together"
        );
    }

    fn samples(&self) -> usize {
        self.query_positions.len() / self.length
    }

    /// Returns the numbers among all heads of a group's keys and of its values.
    fn shared_heads_of(&self, group: usize) -> [usize; 2] {
        let keys = self.spec.heads + group;
        [keys, keys + self.spec.shared_heads]
    }

    /// Returns where a token's head starts, in a tensor with so many `heads`.
    fn start(&self, heads: usize, sample: usize, token: usize, head: usize) -> usize {
        ((sample * self.length + token) * heads + head) * self.head_size
    }

    /// Yields one head of some tokens of a sample. The tensor may have any number of heads.
    fn head_of<'x>(
        self,
        x: &'x [f32],
        sample: usize,
        tokens: Range<usize>,
        head: usize,
    ) -> impl ExactSizeIterator<Item = &'x [f32]> + use<'a, 'x> {
        let heads = x.len() / self.query_positions.len() / self.head_size;
        tokens.map(move |token| &x[self.start(heads, sample, token, head)..][..self.head_size])
    }

    /// Copies a packed head of a whole sample, with a row for each token.
    fn by_rows(self, sample: usize, head: usize) -> Matrix {
        let rows = self.head_of(self.packed, sample, 0..self.length, head);
        Matrix::of_rows(rows, self.head_size)
    }

    /// Copies a packed head of a whole sample, with a column for each token.
    fn by_columns(self, sample: usize, head: usize) -> Matrix {
        let columns = self.head_of(self.packed, sample, 0..self.length, head);
        Matrix::of_columns(columns, self.head_size)
    }

    /// Copies one head of a tile's queries, or of their results' gradient.
    fn of_tile(self, x: &[f32], tile: &Tile, head: usize) -> Matrix {
        let rows = self.head_of(x, tile.sample, tile.queries.clone(), head);
        Matrix::of_rows(rows, self.head_size)
    }

    fn positions_of(&self, all: &'a [i64], sample: usize, tokens: &Range<usize>) -> &'a [i64] {
        &all[sample * self.length..][tokens.clone()]
    }

    fn tiles(self, sample: usize) -> impl Iterator<Item = Tile> {
        let keys = self.positions_of(self.key_positions, sample, &(0..self.length));
        (0..self.length).step_by(TILE_QUERIES).map(move |start| {
            let queries = start..self.length.min(start + TILE_QUERIES);
            let positions = self.positions_of(self.query_positions, sample, &queries);
            let lowest = positions.iter().copied().min().unwrap_or(0);
            let highest = positions.iter().copied().max().unwrap_or(0);
            let seen = self.first_seen(lowest)..=highest;
            let first = keys.iter().position(|key| seen.contains(key)).unwrap_or(0);
            let last = keys.iter().rposition(|key| seen.contains(key)).unwrap_or(0);
            Tile {
                sample,
                queries,
                keys: first..last + 1,
            }
        })
    }

    /// Returns the earliest position that a query at this one sees.
    fn first_seen(&self, position: i64) -> i64 {
        let first = |window: i64| position.saturating_sub(window).saturating_add(1);
        self.spec.window.map_or(i64::MIN, first)
    }

    fn scale(&self) -> f32 {
        let usual = (self.head_size as f32).sqrt().recip();
        self.spec.scale.unwrap_or(usual)
    }

    /// Writes the products of a tile's `rows` with the tokens that are the `columns`.
    fn products(&self, tile: &Tile, rows: &Matrix, columns: &Matrix, products: &mut Matrix) {
        products.set_product(
            rows.as_left(tile.queries.len(), self.head_size),
            columns.as_right(0..self.head_size, tile.keys.clone()),
        );
    }

    /// Writes the sums of the tokens that are the `rows`, under each query's `weights`, into one
    /// head of `results`.
    ///
    /// # Safety
    /// Nothing else uses that head of the tile's tokens.
    unsafe fn mix(
        &self,
        tile: &Tile,
        weights: &Matrix,
        rows: &Matrix,
        head: usize,
        results: SharedSlice<f32>,
    ) {
        let size = self.head_size;
        let heads = results.len() / self.query_positions.len() / size;
        let mut sums = Matrix::new(TILE_QUERIES, size);
        sums.set_product(
            weights.as_left(tile.queries.len(), tile.keys.len()),
            rows.as_right(tile.keys.clone(), 0..size),
        );
        for (row, token) in tile.queries.clone().enumerate() {
            // SAFETY: the caller has these elements to itself.
            let place = unsafe { results.get(self.start(heads, tile.sample, token, head), size) };
            place.copy_from_slice(sums.row(row, size));
        }
    }

    fn run_head(self, sample: usize, head: usize, y: SharedSlice<f32>) {
        let [key_head, value_head] = self.shared_heads_of(head / self.spec.group_size());
        let keys = self.by_columns(sample, key_head);
        let values = self.by_rows(sample, value_head);
        let mut weights = Matrix::new(TILE_QUERIES, self.length);
        for tile in self.tiles(sample) {
            let queries = self.of_tile(self.packed, &tile, head);
            self.products(&tile, &queries, &keys, &mut weights);
            to_weights(&self, &tile, &mut weights, None);
            // SAFETY: each task has its own head of its own sample.
            unsafe { self.mix(&tile, &weights, &values, head, y) };
        }
    }

    fn group_gradient(self, sample: usize, group: usize, dy: &[f32], dx: SharedSlice<f32>) {
        let size = self.head_size;
        let shared_heads = self.shared_heads_of(group);
        let [keys, values] = shared_heads.map(|head| self.by_columns(sample, head));
        let key_rows = self.by_rows(sample, shared_heads[0]);
        let [mut weights, mut gradients] = [(); 2].map(|()| Matrix::new(TILE_QUERIES, self.length));
        let mut addends = Matrix::new(self.length, size);
        let shared_gradient = |token: usize, head: usize| {
            let start = self.start(self.spec.all_heads(), sample, token, head);
            // SAFETY: each task has its own group of its own sample, and uses one row at a time.
            unsafe { dx.get(start, size) }
        };
        for token in 0..self.length {
            for head in shared_heads {
                shared_gradient(token, head).fill(0.0);
            }
        }

        let group_size = self.spec.group_size();
        for head in group * group_size..(group + 1) * group_size {
            for tile in self.tiles(sample) {
                let queries = self.of_tile(self.packed, &tile, head);
                let dy = self.of_tile(dy, &tile, head);
                self.products(&tile, &queries, &keys, &mut weights);
                self.products(&tile, &dy, &values, &mut gradients);
                to_weights(&self, &tile, &mut weights, Some(&mut gradients));
                // SAFETY: each task has its own group of its own sample.
                unsafe { self.mix(&tile, &gradients, &key_rows, head, dx) };

                let rows = 0..tile.queries.len();
                let factors = [(&gradients, &queries), (&weights, &dy)];
                for (head, (left, right)) in shared_heads.into_iter().zip(factors) {
                    addends.set_product(
                        left.as_right(rows.clone(), 0..tile.keys.len()),
                        right.as_right(rows.clone(), 0..size),
                    );
                    for (row, token) in tile.keys.clone().enumerate() {
                        let sums = shared_gradient(token, head).iter_mut();
                        sums.zip(addends.row(row, size))
                            .for_each(|(sum, addend)| *sum += addend);
                    }
                }
            }
        }
    }
}

multiversion! {
    /// Turns a tile's products of queries and keys into the weights of the values. If `gradients`
    /// has those weights' gradients, it gets those of the products.
    fn to_weights<V>(
        attention: &Attention,
        tile: &Tile,
        products: &mut Matrix,
        gradients: Option<&mut Matrix>,
    ) {
        let mut gradients = gradients;
        let count = tile.keys.len();
        let scale = attention.scale();
        let keys = attention.positions_of(attention.key_positions, tile.sample, &tile.keys);
        let queries = attention.positions_of(attention.query_positions, tile.sample, &tile.queries);
        // The slope of each score in its product.
        let mut slopes = Matrix::new(1, count);
        let slopes = slopes.row_mut(0, count);
        slopes.fill(scale);
        for (row, &position) in queries.iter().enumerate() {
            let scores = products.row_mut(row, count);
            scores.iter_mut().for_each(|score| *score *= scale);
            if let Some(cap) = attention.spec.softcap {
                for (score, slope) in scores.iter_mut().zip(slopes.iter_mut()) {
                    let bounded = tanh::<V>(*score / cap);
                    *score = cap * bounded;
                    *slope = scale * (1.0 - bounded * bounded);
                }
            }
            let first = attention.first_seen(position);
            for (score, &key) in scores.iter_mut().zip(keys) {
                let is_seen = (first <= key) & (key <= position);
                *score = if is_seen { *score } else { f32::NEG_INFINITY };
            }
            softmax::<V>(scores);
            if let Some(gradients) = &mut gradients {
                through_softmax::<V>(scores, slopes, gradients.row_mut(row, count));
            }
        }
    }
}

#[inline(always)]
fn softmax<V: Vector>(scores: &mut [f32]) {
    let peak = row_maximum(scores);
    for score in scores.iter_mut() {
        *score = exp::<V>(*score - peak);
    }
    let factor = row_sum::<V>(scores).recip();
    for score in scores {
        *score *= factor;
    }
}

/// Turns the gradients of a softmax's `weights` into those of its scores, times their `slopes`.
#[inline(always)]
fn through_softmax<V: Vector>(weights: &[f32], slopes: &[f32], gradients: &mut [f32]) {
    let mut mean = V::zero();
    for (weights, gradients) in weights.chunks(V::LANES).zip(gradients.chunks(V::LANES)) {
        mean = V::load(weights).multiply_add(V::load(gradients), mean);
    }
    let mean = mean.sum();
    for ((gradient, weight), slope) in gradients.iter_mut().zip(weights).zip(slopes) {
        *gradient = (*gradient - mean) * weight * slope;
    }
}
