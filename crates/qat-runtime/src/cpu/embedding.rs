//! The gradient of a Gather, which touches only the rows that were used.

use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use burn_backend::{Shape, TensorData};
use burn_flex::FlexTensor;
use qat_plan::{Plan, Slot, Step};

use super::pool::MAX_IDLE_RUNS;
use super::slices::OperandSlices;
use crate::check::checked_position;

/// The gradients that earlier runs have returned. Clearing the few used rows of one is far cheaper
/// than making a table of zeros.
#[derive(Default)]
pub struct SparseGradients(Mutex<Vec<KeptGradient>>);

/// A result that is all zeros but for the used positions along its axis.
struct KeptGradient {
    tensor: FlexTensor,
    /// The positions that are not zero.
    used: Vec<usize>,
    /// The number of runs that have ended since it was written.
    idle_runs: u32,
}

impl SparseGradients {
    fn kept(&self) -> MutexGuard<'_, Vec<KeptGradient>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Counts a finished run, and drops the gradients that have gone out of use.
    pub fn age(&self) {
        self.kept().retain_mut(|earlier| {
            earlier.idle_runs += 1;
            earlier.idle_runs <= MAX_IDLE_RUNS
        });
    }

    /// Returns zeros of this shape, and an empty list for the used positions. If it can, it clears
    /// an earlier result that nobody holds any more.
    fn take(&self, [outer, size, inner]: [usize; 3]) -> (FlexTensor, Vec<usize>) {
        let mut kept = self.kept();
        let shape = Shape::from([outer, size, inner]);
        let fits = |KeptGradient { tensor, .. }: &KeptGradient| {
            tensor.is_unique() && *tensor.layout().shape() == shape
        };
        let Some(at) = kept.iter().position(fits) else {
            // The system gives zeros no memory until they are written.
            return (
                FlexTensor::from_data(TensorData::new(vec![0.0_f32; outer * size * inner], shape)),
                Vec::new(),
            );
        };
        let KeptGradient {
            mut tensor,
            mut used,
            ..
        } = kept.swap_remove(at);
        for slices in tensor.storage_mut::<f32>().chunks_exact_mut(size * inner) {
            for position in &used {
                slices[position * inner..][..inner].fill(0.0);
            }
        }
        used.clear();
        (tensor, used)
    }
}

/// The kernel for the gradient of a Gather.
pub struct GatherGradient {
    /// The number of the result's elements before, along and after the axis.
    sizes: [usize; 3],
    /// The slots of the output's gradient and of the indices.
    operands: Vec<Slot>,
}

impl GatherGradient {
    /// The kernel for a `qat.GatherGrad` step.
    pub fn new(plan: &Plan, step: &Step) -> Result<Self> {
        let shape = plan.shape(step.results[0]);
        let axis = plan.values[step.results[0]].axis(step.node.int("axis").unwrap_or(0))?;
        let sizes = [
            shape[..axis].iter().product(),
            shape[axis],
            shape[axis + 1..].iter().product(),
        ];
        Ok(Self {
            sizes,
            operands: step.reads().collect(),
        })
    }

    /// Adds each slice of the output's gradient to the position that it was gathered from.
    pub fn run(&self, operands: &OperandSlices, sparse: &SparseGradients) -> Result<FlexTensor> {
        let [_, size, inner] = self.sizes;
        let (mut gradient, mut used) = sparse.take(self.sizes);
        for &index in operands.get::<i64>(self.operands[1]) {
            used.push(checked_position(index, size)?);
        }
        let mut picked = operands.get::<f32>(self.operands[0]).chunks_exact(inner);
        for slices in gradient.storage_mut::<f32>().chunks_exact_mut(size * inner) {
            for (position, dy) in used.iter().zip(&mut picked) {
                slices[position * inner..][..inner]
                    .iter_mut()
                    .zip(dy)
                    .for_each(|(sum, dy)| *sum += dy);
            }
        }
        sparse.kept().push(KeptGradient {
            tensor: gradient.clone(),
            used,
            idle_runs: 0,
        });
        Ok(gradient)
    }
}
