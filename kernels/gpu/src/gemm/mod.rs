//! Matrix products and all three passes of a convolution, as one GEMM whose operands are found by
//! index arithmetic.
//!
//! `matrices` and `convolution` describe the work as a `Geometry`. `tiled` computes it, or `direct`
//! if the result has few rows or columns.
//!
//! burn's float32 matmul may round to TF32 unasked, and its convolution has no fast float32 form.

mod axes;
mod convolution;
mod direct;
mod matrices;
mod tiled;

use cubecl::server::Handle;
use qat_expr::chain::{Chain, Fold};

use crate::gpu::{Gpu, MAX_ITERATIONS, THREADS, View, buffer};
use crate::group::group_size;
use axes::{GemmOperandsLaunch, Geometry, size};
pub use convolution::{Convolution, ConvolutionPass};
pub use matrices::MatMul;

/// The fewest rows and columns that are computed in tiles.
/// With fewer rows or columns, most of a tile would be empty.
const MIN_TILED_SIZE: usize = 8;
/// The shortest share of the depth that is worth a cube of its own. A shorter one would spend more
/// on its partial results than it saves.
const MIN_SHARE: usize = 256;

/// The format that tensor cores round both operands to. They add in float32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TensorCores {
    /// TensorFloat-32, which has 10 bits of mantissa.
    Tf32,
    /// Bfloat16, which has 7 bits of mantissa.
    Bf16,
}

/// The operands of `y = alpha * a b + beta * bias`, and where their elements lie.
struct Gemm<'a> {
    geometry: Geometry,
    a: &'a Handle,
    b: &'a Handle,
    bias: Option<&'a Handle>,
    alpha: f32,
    beta: f32,
    cores: Option<TensorCores>,
}

impl Gpu {
    /// Launches a GEMM. `length` is that of the dense tensor `y`, of which it may write a part.
    fn gemm(&self, gemm: &Gemm, y: &Handle, length: usize) {
        let geometry = &gemm.geometry;
        let [batch, rows, columns, depth] = geometry.axes.each_ref().map(|axis| size(axis));
        let results = batch * rows * columns;
        let is_tiled = rows.min(columns) >= MIN_TILED_SIZE;
        let tile = self.tile_size(batch, rows, columns);
        let group = if results < self.traits.threads {
            group_size(depth / 8)
        } else {
            1
        };
        let cubes = if is_tiled {
            batch * rows.div_ceil(tile) * columns.div_ceil(tile)
        } else {
            results.div_ceil(THREADS / group)
        };
        let turns = depth.div_ceil(if is_tiled { tiled::STAGE_DEPTH } else { group });

        // A weight's gradient has few results and a great depth, so several cubes share each
        // result.
        let wished = (self.traits.threads / THREADS / 2 / cubes).min(depth / MIN_SHARE);
        let splits = if results == length {
            wished.max(turns.div_ceil(MAX_ITERATIONS)).max(1)
        } else {
            1
        };
        let share = depth
            .div_ceil(splits)
            .next_multiple_of(tiled::STAGE_DEPTH)
            .max(1);
        let splits = depth.div_ceil(share).max(1);
        let partials = (splits > 1).then(|| self.client.empty(4 * splits * length));
        let operands = || {
            // Without a bias, `a` fills its binding, and is not read there.
            let [a, b, bias, y] = [
                gemm.a,
                gemm.b,
                gemm.bias.unwrap_or(gemm.a),
                partials.as_ref().unwrap_or(y),
            ]
            .map(buffer);
            let beta = gemm.beta;
            let has_bias = gemm.bias.is_some().into();
            GemmOperandsLaunch::new(
                a, b, bias, y, gemm.alpha, beta, has_bias, splits, share, length,
            )
        };
        if is_tiled {
            self.tiled_gemm(geometry, operands, cubes * splits, tile, gemm.cores);
        } else {
            self.direct_gemm(geometry, operands, cubes * splits, group);
        }
        if let Some(handle) = &partials {
            let partials = View {
                handle,
                shape: &[splits * length],
                strides: &[1],
            };
            self.chain(
                &Chain::folding(partials.shape, Fold::sum([1, 1, splits, length])),
                &[partials],
                &[y],
                0,
            );
        }
    }
}
