//! Matrix products and all three passes of a convolution, as one GEMM whose operands are found by
//! index arithmetic, and whose results go through a chain before they are stored.
//!
//! `matrices` and `convolution` describe the work as a `geometry`. `tiling` chooses the tiles, which
//! `tile` loads and `product` multiplies. `kernel` runs those as a pipeline, and ends in `epilogue`.

mod convolution;
mod epilogue;
pub mod geometry;
mod kernel;
mod matrices;
pub mod product;
pub mod tile;
mod tiling;

use cubecl::prelude::*;
use qat_expr::chain::{Chain, Fold, Kind, Store};

use crate::chain::{BoundChain, ChainCode, Raw, WIDE};
use crate::divisor::by;
use crate::gpu::{Gpu, launch};
use crate::group::neutral;
use crate::instructions::Instructions;
use crate::instructions::matrix::Format;
use crate::instructions::memory::WorkspaceLaunch;
use crate::quantizer::Operand;
use crate::view::Storage;
use crate::work::Work;
pub use convolution::{Convolution, ConvolutionPass};
use epilogue::{PartialsLaunch, ResultsLaunch};
use geometry::Geometry;
use kernel::{GridLaunch, gemm};
use tiling::Tiling;

/// The greatest depth at which the products of any two operands of bytes fit into 32 bits.
pub const MAX_INTEGER_DEPTH: usize = i32::MAX as usize / (255 * 255);
/// The shortest share of the depth that is worth a cube of its own. A shorter one would spend more
/// on its partial results than it saves.
const MIN_SHARE: usize = 512;
/// The longest share that keeps a thread's loops within what Mesa's software driver runs.
const MAX_PORTABLE_SHARE: usize = 1 << 15;
/// The same for the stand-in, which loops over every sum.
const MAX_STAND_IN_SHARE: usize = 1 << 12;

/// One launch of the kernel.
struct Launch<'a> {
    geometry: &'a Geometry,
    operands: [&'a Operand<'a>; 2],
    tiling: Tiling,
    /// The number of cubes that share each result.
    splits: usize,
    /// The number of stages that each of those takes.
    share: usize,
}

impl Launch<'_> {
    fn row_tiles(&self) -> usize {
        self.geometry
            .a
            .free
            .size()
            .div_ceil(self.tiling.a.tile.free)
    }

    fn column_tiles(&self) -> usize {
        self.geometry
            .b
            .free
            .size()
            .div_ceil(self.tiling.b.tile.free)
    }

    fn tiles(&self) -> usize {
        self.geometry.a.batch.size() * self.row_tiles() * self.column_tiles()
    }

    /// The number of groups, whose columns are different channels.
    fn groups(&self) -> usize {
        let result = &self.geometry.result;
        if result.is_grouped {
            result.batch.size()
        } else {
            1
        }
    }

    /// The shape of its parts of a fold.
    fn partials(&self) -> [usize; 2] {
        let batches = self.geometry.a.batch.size() / self.groups();
        [
            batches * self.row_tiles(),
            self.groups() * self.geometry.b.free.size(),
        ]
    }
}

impl Gpu {
    /// The format in which two operands are multiplied, where floats may be rounded to `allowed`.
    fn format(&self, operands: [&Operand; 2], depth: usize, allowed: Format) -> Format {
        let are_levels = operands
            .iter()
            .all(|own| own.view.storage == Storage::Level);
        if self.traits.has_tensor_cores && are_levels && depth <= MAX_INTEGER_DEPTH {
            Format::Bytes
        } else {
            allowed
        }
    }

    /// Computes a layer as one or more GEMMs, which together give each element of the chain once.
    fn gemms(
        &self,
        parts: &[Geometry],
        operands: [&Operand; 2],
        allowed: Format,
        bound: &BoundChain,
    ) {
        let may_split = parts.len() == 1;
        let launches = parts
            .iter()
            .map(|part| self.plan(part, operands, allowed, may_split));
        let launches: Vec<Launch> = launches.collect();
        let splits = launches[0].splits;
        let channels = launches[0].partials()[1];
        let fold = bound.chain.fold();
        // Tiles can fold everything, or all but the channels.
        let folds_in_tiles = |fold: Fold| {
            let kept = bound
                .order
                .iter()
                .rfind(|&&axis| bound.chain.shape[axis] > 1);
            let keeps_channels = kept.is_some_and(|&axis| {
                !fold.reduces(axis) && [fold.results(), channels] == [bound.chain.shape[axis]; 2]
            });
            fold.blocked_axis.is_none() && (fold.results() == 1 || keeps_channels)
        };
        if splits > 1 || !fold.is_none_or(folds_in_tiles) {
            let raw = self.temporary(4 * splits * bound.count());
            let shape = [splits * bound.count()];
            let copy = Chain::copy(&shape, &shape, Kind::Float);
            for launch in &launches {
                self.launch_gemm(launch, &BoundChain::unary(&copy, &[0], None, &raw), 0);
            }
            return self.chain_after_sum(bound, &raw, splits);
        }

        let rows: usize = launches.iter().map(|launch| launch.partials()[0]).sum();
        let partials = fold.map(|_| self.temporary(4 * rows * channels));
        let mut tiled = bound.clone();
        let mut writes = bound.chain.writes.iter();
        let output = writes.position(|write| matches!(write.store, Store::Fold(_)));
        if let Some((output, partials)) = output.zip(partials.as_ref()) {
            tiled.outputs[output] = partials;
        }
        let mut start = 0;
        for launch in &launches {
            self.launch_gemm(launch, &tiled, start);
            start += launch.partials()[0] * channels;
        }
        if let Some(((fold, output), partials)) = fold.zip(output).zip(partials.as_ref()) {
            let axes = if fold.results() == 1 { u64::MAX } else { 1 };
            let rest = Fold { axes, ..fold };
            self.fold_matrix(partials, [rows, channels], rest, bound.outputs[output]);
        }
    }

    /// Chooses a GEMM's format and tiles, and how its cubes share the depth.
    fn plan<'a>(
        &self,
        geometry: &'a Geometry,
        operands: [&'a Operand<'a>; 2],
        allowed: Format,
        may_split: bool,
    ) -> Launch<'a> {
        let depth = geometry.a.depth.size();
        let format = self.format(operands, depth, allowed);
        let results = geometry.a.batch.size() * geometry.a.free.size() * geometry.b.free.size();
        self.count(|| Work::of_products(format, results * depth));
        // Integer sums stay exact only in one piece.
        let may_split = may_split && format != Format::Bytes;
        let max_splits = if may_split {
            (depth / MIN_SHARE).max(1)
        } else {
            1
        };
        let storages = operands.map(|operand| operand.view.storage);
        let tiling = Tiling::choose(geometry, storages, format, max_splits, self.traits);
        let stages = depth.div_ceil(tiling.a.tile.depth).max(1);
        let mut launch = Launch {
            geometry,
            operands,
            tiling,
            splits: 1,
            share: stages,
        };
        // A weight's gradient has few results and a great depth, so several cubes share each result.
        let busy = self.traits.gemm_cubes() / launch.tiles();
        let splits = busy.max(match self.traits.instructions {
            Instructions::Cuda => 1,
            Instructions::Portable => depth.div_ceil(MAX_PORTABLE_SHARE),
            Instructions::StandIn => depth.div_ceil(MAX_STAND_IN_SHARE),
        });
        launch.share = stages.div_ceil(splits.clamp(1, max_splits));
        launch.splits = stages.div_ceil(launch.share);
        launch
    }

    /// Launches the kernel. Its parts of a fold start at `first_partial`.
    fn launch_gemm(&self, launch: &Launch, bound: &BoundChain, first_partial: usize) {
        let Geometry { a, b, result } = launch.geometry;
        let columns = b.free.size();
        let is_aligned = |run: &usize| {
            columns.is_multiple_of(*run)
                && result.start.is_multiple_of(*run)
                && result.batch.is_aligned(*run)
                && result.rows.is_aligned(*run)
        };
        let run = [2 * WIDE, WIDE].into_iter().find(is_aligned).unwrap_or(1);
        let code = ChainCode::new(bound, run, self.traits.instructions);
        let cubes = launch.tiles() * launch.splits;
        let workspace = self.workspace(cubes, launch.tiling.words());
        let grid = || {
            let [splits, column_tiles, row_tiles] =
                [launch.splits, launch.column_tiles(), launch.row_tiles()].map(by);
            GridLaunch::new(cubes, splits, launch.share, column_tiles, row_tiles)
        };
        let results = || {
            let channels = launch.partials()[1];
            let (batch_channels, batch_partials) = if result.is_grouped {
                (columns, columns)
            } else {
                (0, launch.row_tiles() * channels)
            };
            let start = bound.chain.fold().map_or(0.0, |fold| neutral(fold.folding));
            ResultsLaunch::new(
                result.start,
                result.batch.argument(),
                result.rows.argument(),
                bound.count() / launch.splits,
                batch_channels,
                PartialsLaunch::new(first_partial, batch_partials, channels, start),
            )
        };
        launch!(
            self,
            gemm,
            cubes,
            a.argument(launch.operands[0]),
            b.argument(launch.operands[1]),
            grid(),
            results(),
            self.tensors(bound, Raw::Given, &code),
            WorkspaceLaunch::of(&workspace),
            launch.tiling,
            code.clone(),
        );
    }
}
