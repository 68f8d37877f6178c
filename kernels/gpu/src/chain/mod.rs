//! A chain of elementwise operators as one kernel, which is compiled for that chain. FakeQuant and
//! its gradient are links like any other, so whatever comes before or after them costs no pass of
//! its own.
//!
//! A chain visits its elements in the order in which its results lie in memory. Where the sizes
//! allow, a thread takes four adjacent ones: a word of levels, or one wide load of floats.

mod expression;
mod fake_quant;
mod fold;
mod functions;
mod load;
mod rows;
mod store;
mod tensors;

use cubecl::prelude::*;
use cubecl::server::Handle;
use qat_expr::chain::{Chain, Fold, Folding, Store};

use crate::gpu::{Gpu, THREADS, launch};
use crate::guard::Guard;
use crate::status::CheckId;
use crate::view::{Storage, View, row_major};
use crate::window::Window;
pub use expression::{Context, Expression, evaluate};
pub use functions::{Value, apply_pair, float, widen};
pub use load::{load_adjacent, load_at};
pub use store::store_at;
pub use tensors::{ChainCode, Raw, Tensors};

/// The most adjacent elements that a thread takes at a time.
pub const WIDE: usize = 4;

/// A chain with its tensors.
#[derive(Clone)]
pub struct BoundChain<'a> {
    /// The chain.
    pub chain: &'a Chain,
    /// The chain's axes as its results lie in memory, from the slowest. Any row axes come last.
    pub order: &'a [usize],
    /// The tensor of each read, or `None` for the raw result of the layer that the chain follows.
    pub inputs: Vec<Option<View<'a>>>,
    /// The buffer of each write.
    pub outputs: Vec<&'a Handle>,
    /// The check that an undefined integer function raises.
    pub check: CheckId,
}

impl<'a> BoundChain<'a> {
    /// A chain with one read and one write that cannot fail.
    pub(crate) fn unary(
        chain: &'a Chain,
        order: &'a [usize],
        input: Option<View<'a>>,
        output: &'a Handle,
    ) -> Self {
        Self {
            chain,
            order,
            inputs: vec![input],
            outputs: vec![output],
            check: 0,
        }
    }

    /// The number of elements.
    pub(crate) fn count(&self) -> usize {
        self.chain.shape.iter().product()
    }

    /// The size of the fastest axis.
    pub(crate) fn innermost(&self) -> usize {
        self.order.last().map_or(1, |&axis| self.chain.shape[axis])
    }

    /// The buffer of the only write, if that is a layer's raw result as it is.
    pub(crate) fn plain_output(&self) -> Option<&'a Handle> {
        match (&self.chain.terms[..], &self.chain.writes[..]) {
            ([_], [write]) if write.store == Store::Each => Some(self.outputs[0]),
            _ => None,
        }
    }
}

impl Gpu {
    /// Launches a chain, all of whose reads are stored.
    pub fn chain(&self, bound: &BoundChain) {
        self.chain_with(bound, Raw::None);
    }

    /// Launches a chain that follows a layer, whose raw result lies in a buffer in the chain's order.
    pub(crate) fn chain_after(&self, bound: &BoundChain, raw: &Handle) {
        let raw = View::dense(raw, Storage::Float, &bound.chain.shape, bound.order);
        let mut bound = bound.clone();
        for input in &mut bound.inputs {
            input.get_or_insert_with(|| raw.clone());
        }
        self.chain(&bound);
    }

    /// Launches a chain that computes a window's result where it reads it.
    pub(crate) fn chain_over(&self, bound: &BoundChain, window: &Window) {
        self.chain_with(bound, Raw::Window(window));
    }

    fn chain_with(&self, bound: &BoundChain, raw: Raw) {
        if let Some(fold) = bound.chain.fold() {
            return self.fold(bound, raw, fold);
        }
        if !bound.chain.row_axes.is_empty() && self.rows(bound) {
            return;
        }
        let count = bound.count();
        let run = match raw {
            Raw::Window(_) => bound.innermost(),
            Raw::None | Raw::Given => count,
        };
        let code = ChainCode::new(bound, run, self.traits.instructions);
        launch!(
            self,
            elementwise,
            count.div_ceil(THREADS * code.width),
            self.tensors(bound, raw, &code),
            count,
            code.clone()
        );
    }

    /// Copies a tensor to a buffer, in row-major order.
    pub fn copy(&self, from: View, to: &Handle) {
        let chain = Chain::copy(&from.shape, &from.shape, from.storage.kind());
        let order = row_major(from.shape.len());
        self.chain(&BoundChain::unary(&chain, &order, Some(from), to));
    }

    /// Sets so many floats to 0.
    pub fn clear(&self, floats: &Handle, count: usize) {
        self.chain(&BoundChain {
            inputs: Vec::new(),
            ..BoundChain::unary(&Chain::zeros(&[count]), &[0], None, floats)
        });
    }

    /// Adds up the rows of a dense float matrix of this shape.
    pub fn sum_rows(&self, matrix: &Handle, shape: [usize; 2], sums: &Handle) {
        let fold = Fold::over_axes(Folding::Sum, &shape, &[0]).expect("two axes always fit");
        self.fold_matrix(matrix, shape, fold, sums);
    }

    /// Reduces a dense float matrix of this shape.
    pub(crate) fn fold_matrix(&self, matrix: &Handle, shape: [usize; 2], fold: Fold, to: &Handle) {
        let view = View::dense(matrix, Storage::Float, &shape, &[0, 1]);
        let chain = Chain::folding(&shape, fold);
        self.chain(&BoundChain::unary(&chain, &[0, 1], Some(view), to));
    }

    /// Launches a chain that follows a layer whose raw result is the sum of so many parts. They lie
    /// one after the other, each in the chain's order.
    pub(crate) fn chain_after_sum(&self, bound: &BoundChain, parts: &Handle, count: usize) {
        let shape = [count, bound.count()];
        if let Some(output) = bound.plain_output() {
            return self.sum_rows(parts, shape, output);
        }
        if count == 1 {
            return self.chain_after(bound, parts);
        }
        let raw = self.temporary(4 * bound.count());
        self.sum_rows(parts, shape, &raw);
        self.chain_after(bound, &raw);
    }
}

/// The kernel for a chain that reduces nothing.
#[cube(launch, create_dummy_kernel)]
fn elementwise(
    tensors: &mut Tensors,
    count: usize,
    #[comptime] code: ChainCode,
    guard: &mut Guard,
) {
    let element = (CUBE_POS * THREADS + UNIT_POS as usize) * comptime!(code.width);
    let given = Sequence::<f32>::new();
    tensors.run(element, element < count, &given, &given, code);
    guard.check_accesses();
}
