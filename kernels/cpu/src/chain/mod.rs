//! Runs a chain of elementwise work, FakeQuant among it, in one pass over memory.
//!
//! A chain is compiled to an [`Expression`], which is bound to its tensors as a [`Sink`]. The
//! elements are then taken a tile at a time. Each term is a loop over the tile, between registers:
//! buffers of one tile that stay in L1.

mod access;
mod compile;
mod expression;
mod folds;
mod functions;
mod instruction;
mod math;
mod quantize;
mod transfer;
mod writer;

use std::ops::Range;
use std::sync::atomic::AtomicBool;

use rayon::prelude::*;

use crate::scratch::Scratch;
use crate::shared_slice::SharedSlice;
use crate::tasks::{GRAIN, max_tasks};
pub use expression::{Expression, Operand};
pub(crate) use folds::{row_maximum, row_sum};
pub(crate) use math::{exp, tanh};
pub(crate) use transfer::to_bytes;
pub(crate) use writer::SinkWriter;

/// An expression that is bound to its tensors. It takes its elements in any order, each once.
pub struct Sink<'a> {
    expression: &'a Expression,
    inputs: Vec<&'a [u8]>,
    outputs: Vec<SharedSlice<'a, u8>>,
    /// Each task's results so far, if the chain has a fold.
    partials: Option<Scratch>,
    /// The most tasks that may share the work.
    tasks: usize,
    /// Whether any task has met a level that is NaN.
    met_nan: AtomicBool,
}

impl Expression {
    /// Binds the expression to its tensors, which follow the chain's reads and writes and are
    /// aligned to their elements. A read that a layer provides takes an empty slice.
    pub fn bind<'a>(&'a self, inputs: Vec<&'a [u8]>, outputs: Vec<&'a mut [u8]>) -> Sink<'a> {
        self.check_lengths(&inputs, &outputs);
        let mut tasks = max_tasks();
        if let Some(fold) = &self.fold {
            // With many results, the tasks' copies of them would outweigh the elements.
            let results = fold.floats();
            tasks = tasks.min((self.count / results).max(2 * GRAIN / results).max(1));
        }
        let partials = self.fold.as_ref().map(|fold| fold.start(tasks));
        let outputs = outputs.into_iter().map(SharedSlice::of).collect();
        Sink {
            expression: self,
            inputs,
            outputs,
            partials,
            tasks,
            met_nan: AtomicBool::new(false),
        }
    }
}

impl Sink<'_> {
    /// Runs a chain that no layer feeds. Returns false if a level was NaN, which a byte cannot
    /// hold.
    pub fn run(mut self) -> bool {
        let Expression { count, tile, .. } = *self.expression;
        assert!(!self.expression.is_fed, "the chain needs a layer");
        self.share(
            count.div_ceil(tile),
            GRAIN.div_ceil(tile),
            |tiles, writer| {
                for start in tiles.map(|index| index * tile) {
                    writer.evaluate(start, tile.min(count - start), &[]);
                }
            },
        );
        self.finish()
    }

    /// Completes any fold. Returns false if a level was NaN, which a byte cannot hold.
    pub(crate) fn finish(self) -> bool {
        if let (Some(fold), Some(partials)) = (&self.expression.fold, &self.partials) {
            let output = self.outputs[fold.write];
            // SAFETY: all tasks have ended, so nothing else uses the output.
            fold.finish(partials, unsafe { output.get(0, output.len()) });
        }
        !self.met_nan.into_inner()
    }

    /// Returns the number of elements that the sink takes.
    pub(crate) fn len(&self) -> usize {
        self.expression.count
    }

    /// Returns the length of the chain's rows, which each piece must be a multiple of.
    pub(crate) fn row_length(&self) -> usize {
        self.expression.row
    }

    /// Splits `count` items into consecutive ranges of at least `min_items`, and runs `work` on
    /// each with a writer of its own.
    pub(crate) fn share(
        &mut self,
        count: usize,
        min_items: usize,
        work: impl Fn(Range<usize>, &mut SinkWriter) + Sync,
    ) {
        let tasks = self.tasks.min(count / min_items.max(1)).max(1);
        let threads = rayon::current_num_threads();
        // Whole rounds of tasks leave no thread idle at the end.
        let tasks = if tasks > threads {
            tasks - tasks % threads
        } else {
            tasks
        };
        let Self {
            expression,
            inputs,
            outputs,
            met_nan,
            ..
        } = self;
        let partials = SharedSlice::of(self.partials.as_deref_mut().unwrap_or_default());
        let task_floats = expression.fold.as_ref().map_or(0, |fold| fold.floats());
        let task = |task: usize| {
            // SAFETY: each task has its own partial results.
            let partials = unsafe { partials.get(task * task_floats, task_floats) };
            let mut writer = SinkWriter::new(expression, inputs, outputs, partials, met_nan);
            work(
                task * count / tasks..(task + 1) * count / tasks,
                &mut writer,
            );
        };
        if tasks == 1 {
            task(0)
        } else {
            (0..tasks).into_par_iter().with_max_len(1).for_each(task)
        }
    }
}
