//! Matrix products and all three passes of a convolution, as one product whose operands are found by index arithmetic.
//!
//! burn's float32 matmul may round to TF32 unasked, and its convolution has no fast float32 form.

mod axes;
mod convolution;
mod direct;
mod matrices;
mod tiled;

use cubecl::server::Handle;
use qat_expr::chain::{Chain, Fold};

use crate::gpu::{MOST_TURNS, THREADS, buffer};
use crate::group::group_size;
use crate::{Gpu, View};
use axes::{Geometry, OperandsLaunch, size};
pub use convolution::{Convolution, ConvolutionPass};
pub use matrices::MatrixProduct;

/// With fewer rows or columns, most of a tile would be empty.
const LEAST_TILED: usize = 8;
/// A shorter share of the depth would spend more on its partial results than it saves.
const LEAST_SHARE: usize = 256;

/// The format that tensor cores round both operands to. They add in float32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TensorCores {
    Tf32,
    Bf16,
}

/// `y = alpha * a b + beta * bias`.
struct Product<'a> {
    geometry: Geometry,
    a: &'a Handle,
    b: &'a Handle,
    bias: Option<&'a Handle>,
    alpha: f32,
    beta: f32,
    cores: Option<TensorCores>,
}

impl Gpu {
    /// `length` is that of the dense tensor `y`, of which the product may write a part.
    fn product(&self, product: &Product, y: &Handle, length: usize) {
        let geometry = &product.geometry;
        let [batch, rows, columns, depth] = geometry.axes.each_ref().map(|axis| size(axis));
        let results = batch * rows * columns;
        let is_tiled = rows.min(columns) >= LEAST_TILED;
        let tile = self.tile_size(batch, rows, columns);
        let group = if results < self.traits.threads { group_size(depth / 8) } else { 1 };
        let (cubes, turns) = match is_tiled {
            true => (batch * rows.div_ceil(tile) * columns.div_ceil(tile), depth.div_ceil(tiled::DEPTH)),
            false => (results.div_ceil(THREADS / group), depth.div_ceil(group)),
        };

        // A weight's gradient has few results and a great depth, so several cubes share each result.
        let wished = (self.traits.threads / THREADS / 2 / cubes).min(depth / LEAST_SHARE);
        let splits = if results == length { wished.max(turns.div_ceil(MOST_TURNS)).max(1) } else { 1 };
        let share = depth.div_ceil(splits).next_multiple_of(tiled::DEPTH).max(1);
        let splits = depth.div_ceil(share).max(1);
        let partials = (splits > 1).then(|| self.client.empty(4 * splits * length));
        let operands = || {
            let [a, b, bias, y] =
                [product.a, product.b, product.bias.unwrap_or(product.a), partials.as_ref().unwrap_or(y)].map(buffer);
            let (beta, has_bias) = (product.beta, product.bias.is_some().into());
            OperandsLaunch::new(a, b, bias, y, product.alpha, beta, has_bias, splits, share, length)
        };
        match is_tiled {
            true => self.tiled_product(geometry, operands, cubes * splits, tile, product.cores),
            false => self.direct_product(geometry, operands, cubes * splits, group),
        }
        if let Some(handle) = &partials {
            let partials = View { handle, shape: &[splits * length], strides: &[1] };
            self.chain(&Chain::folding(partials.shape, Fold::sum([1, 1, splits, length])), &[partials], &[y], 0);
        }
    }
}
