//! One pass over attention's scores, which exist only a tile at a time.
//!
//! The scores have a *kept* axis, along which the results lie, and a *streamed* axis, which is summed
//! away. Those are the queries and the keys, either way round. A cube takes some kept positions, and
//! streams over all the others: it multiplies the *sources* into scores, runs a chain on them in its
//! registers, and adds what the chain gives to the *sinks*.

mod kernel;

use cubecl::prelude::*;
use cubecl::server::Handle;
use qat_expr::chain::{Chain, Folding, Read, TermId};

use crate::axes::Dimensions;
use crate::chain::Expression;
use crate::gemm::geometry::Layout;
use crate::gemm::product::{BLOCK, Product};
use crate::gemm::tile::{Loading, Tile};
use crate::gpu::{Gpu, THREADS, Traits, buffer, launch};
use crate::group::neutral;
use crate::instructions::matrix::Format;
use crate::instructions::memory::WorkspaceLaunch;
use crate::quantizer::{Operand, Parameter};
use crate::view::{Storage, View};
use crate::work::Work;
use kernel::{
    FoldSinkLaunch, MatMulSinkLaunch, ScoreReadLaunch, ScoreShapeLaunch, SourceLaunch,
    StridedLaunch, over_scores,
};

/// The number of kept positions that a cube takes.
const KEPT: usize = 4 * BLOCK;
/// The number of streamed positions that it takes at a time. Each warp then has one block of scores.
const STREAMED: usize = 2 * BLOCK;
/// The rows of the grid of warps.
const WARP_ROWS: usize = KEPT / BLOCK;
/// The sizes that a head's features are padded to.
const HEAD_SIZES: [usize; 3] = [32, 64, 128];

/// The work of one pass. Every view has the scores' batch axes first.
pub struct ScorePass<'a> {
    /// The GEMMs that give the chain's unstored reads.
    pub sources: Vec<ScoreSource<'a>>,
    /// The work on each score. Its last two axes are the queries and the keys.
    pub chain: &'a Chain,
    /// The tensor of each stored read, and `None` for each source, in their order.
    pub inputs: Vec<Option<View<'a>>>,
    /// What becomes of each of the chain's writes.
    pub sinks: Vec<ScoreSink<'a>>,
    /// Whether the keys are the kept axis.
    pub keeps_keys: bool,
}

/// A GEMM that gives a number for each query and key.
pub struct ScoreSource<'a> {
    /// The operand with a row for each query, and the one with a row for each key.
    pub operands: [Operand<'a>; 2],
    /// The format that floats may be rounded to.
    pub allowed: Format,
    /// Whether an earlier pass has computed it too.
    pub is_repeated: bool,
}

/// A reduction along the streamed axis.
pub enum ScoreSink<'a> {
    /// Folds the scores into one number for each kept position, in row-major order.
    Fold(Folding, &'a Handle),
    /// Multiplies the scores by another operand.
    MatMul {
        /// That operand, with a row for each streamed position.
        operand: Box<Operand<'a>>,
        /// The scale of the scores, if they are levels.
        scale: Option<Parameter<'a>>,
        /// The format that floats may be rounded to.
        allowed: Format,
        /// The result, with a row for each kept position.
        result: View<'a>,
    },
}

/// What a source is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct SourceCode {
    kept: Loading,
    streamed: Loading,
    /// The first word of its two tiles.
    first: usize,
}

/// What a sink that multiplies is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct SinkCode {
    term: TermId,
    operand: Loading,
    /// The first word of its tile of scores, which its operand's follows.
    first: usize,
}

impl SourceCode {
    fn product(self) -> Product {
        Product {
            a: self.kept.tile,
            b: self.streamed.tile,
            warp_rows: WARP_ROWS,
        }
    }
}

impl SinkCode {
    fn product(self) -> Product {
        Product {
            a: score_tile(self.operand.tile.format),
            b: self.operand.tile,
            warp_rows: WARP_ROWS,
        }
    }
}

/// The tile through which scores reach a sink.
fn score_tile(format: Format) -> Tile {
    Tile {
        format,
        free: KEPT,
        depth: STREAMED,
        is_depth_major: true,
    }
}

impl Traits {
    /// The most features in a head for which a pass with so many sources, and as many sinks, fits into
    /// shared memory in any format. It is 0 if none does.
    pub fn max_head_size(&self, matmuls: usize) -> usize {
        let words = |free: usize, depth: usize| {
            let tile = |is_depth_major| Tile {
                format: Format::Float32,
                free,
                depth,
                is_depth_major,
            };
            tile(true).words().max(tile(false).words())
        };
        let fits = |&size: &usize| {
            let source = words(KEPT, size) + words(STREAMED, size);
            let sink = words(KEPT, STREAMED) + words(size, STREAMED);
            4 * matmuls * (source + sink) <= self.shared_bytes
        };
        HEAD_SIZES.into_iter().rfind(fits).unwrap_or(0)
    }
}

impl Gpu {
    /// Launches one pass over attention's scores.
    pub fn score_pass(&self, pass: &ScorePass) {
        let shape = &pass.chain.shape;
        let batch_axes = shape.len() - 2;
        let batch = shape[..batch_axes].iter().product::<usize>();
        let kept_axis = batch_axes + usize::from(pass.keeps_keys);
        let streamed_axis = batch_axes + usize::from(!pass.keeps_keys);
        let scores = batch * shape[kept_axis] * shape[streamed_axis];
        let kept_first = |view: View<'_>| {
            let strides = [view.strides[kept_axis], view.strides[streamed_axis]];
            strided(&view, shape, strides)
        };

        let mut words = 0;
        let mut sources = Vec::new();
        for source in &pass.sources {
            let [kept, streamed] =
                [kept_axis, streamed_axis].map(|axis| &source.operands[axis - batch_axes]);
            let format = self.exact_or(source.operands.iter().all(is_levels), source.allowed);
            let features = kept.view.shape[batch_axes + 1];
            let [kept_layout, streamed_layout] =
                [kept, streamed].map(|operand| layout_in_batch(&operand.view, shape));
            let loading = |operand: &Operand, layout: &Layout, free: usize| {
                Loading::new(
                    layout,
                    operand.view.storage,
                    format,
                    [free, padded(features)],
                    false,
                )
            };
            let code = SourceCode {
                kept: loading(kept, &kept_layout, KEPT),
                streamed: loading(streamed, &streamed_layout, STREAMED),
                first: words,
            };
            words += code.kept.tile.words() + code.streamed.tile.words();
            sources.push(move || {
                SourceLaunch::new(
                    kept_layout.argument(kept),
                    streamed_layout.argument(streamed),
                    code,
                )
            });
            self.count(|| match source.is_repeated {
                true => Work {
                    repeated_operations: 2 * (scores * features) as u64,
                    ..Work::default()
                },
                false => Work::of_products(format, scores * features),
            });
        }

        let mut folds = Vec::new();
        let mut matmuls = Vec::new();
        for (sink, write) in pass.sinks.iter().zip(&pass.chain.writes) {
            let term = write.term;
            match sink {
                &ScoreSink::Fold(folding, handle) => folds.push(move || {
                    FoldSinkLaunch::new(buffer(handle), neutral(folding), term, folding)
                }),
                ScoreSink::MatMul {
                    operand,
                    scale,
                    allowed,
                    result,
                } => {
                    let format = self.exact_or(scale.is_some() && is_levels(operand), *allowed);
                    let features = result.shape[batch_axes + 1];
                    let layout = layout_in_batch(&operand.view.clone().transposed(), shape);
                    let size = [padded(features), STREAMED];
                    let code = SinkCode {
                        term,
                        operand: Loading::new(&layout, operand.view.storage, format, size, false),
                        first: words,
                    };
                    words += score_tile(format).words() + code.operand.tile.words();
                    matmuls.push(move || {
                        let scale = scale.as_ref().unwrap_or(&Parameter::Known(1.0));
                        let strides = [batch_axes, batch_axes + 1].map(|axis| result.strides[axis]);
                        let result = strided(result, shape, strides);
                        MatMulSinkLaunch::new(
                            layout.argument(operand),
                            scale.argument(0.0),
                            result,
                            code,
                        )
                    });
                    self.count(|| Work::of_products(format, scores * features));
                }
            }
        }
        // The threads' parts of a fold meet in the same memory, at the end.
        let words = words.max(2 * THREADS);

        let reads = || {
            let reads = pass.chain.reads.iter().zip(&pass.inputs);
            let read = |(read, view): (&Read, &Option<View>)| {
                let stored = view
                    .iter()
                    .map(|view| kept_first(view.reshaped(&read.shape)));
                ScoreReadLaunch::new(stored.collect())
            };
            reads.map(read).collect()
        };
        let tiles = shape[kept_axis].div_ceil(KEPT);
        let cubes = batch * tiles;
        let workspace = self.workspace(cubes, words);
        let expression = Expression {
            terms: pass.chain.terms.clone(),
            instructions: self.traits.instructions,
        };
        launch!(
            self,
            over_scores,
            cubes,
            ScoreShapeLaunch::new(cubes, tiles, shape[kept_axis], shape[streamed_axis]),
            sources.iter().map(|argument| argument()).collect(),
            reads(),
            folds.iter().map(|argument| argument()).collect(),
            matmuls.iter().map(|argument| argument()).collect(),
            self.context(pass.chain, 0),
            WorkspaceLaunch::of(&workspace),
            words,
            expression.clone(),
        );
    }

    /// The format for a product. Tensor cores hold levels exactly in bfloat16, and their sums in float32
    /// as long as those stay below 2²⁴, which a source's always do.
    fn exact_or(&self, are_levels: bool, allowed: Format) -> Format {
        if are_levels && self.traits.has_tensor_cores {
            Format::Bf16
        } else {
            allowed
        }
    }
}

fn is_levels(operand: &Operand) -> bool {
    operand.view.storage == Storage::Level
}

/// The size of the tile for so many features.
fn padded(features: usize) -> usize {
    features.next_power_of_two().max(HEAD_SIZES[0])
}

/// The scores' batch axes in a view, which may be broadcast along some.
fn batch_of(view: &View, scores: &[usize]) -> Dimensions {
    let strides = view.reshaped(&view.shape).strides;
    Dimensions::of(&scores[..scores.len() - 2], &strides)
}

/// The layout of matrices whose last axis is the depth, within the scores' batch.
fn layout_in_batch(view: &View, scores: &[usize]) -> Layout {
    Layout {
        batch: batch_of(view, scores),
        ..Layout::of_matrices(view)
    }
}

/// A batch of matrices with these strides for their rows and columns, as a kernel's argument.
fn strided(view: &View, scores: &[usize], strides: [usize; 2]) -> StridedLaunch {
    let [rows, columns] =
        strides.map(|stride| (stride != 0).then_some(stride).into_iter().collect());
    let batch = batch_of(view, scores).argument();
    StridedLaunch::new(
        buffer(view.handle),
        view.start,
        batch,
        rows,
        columns,
        view.storage,
    )
}
