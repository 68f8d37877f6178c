//! The gradient of a Gather, which touches only the rows that were used.

use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use burn_backend::{Shape, TensorData};
use burn_flex::FlexTensor;
use qat_graph::operators::gather::checked_index;
use qat_plan::{Plan, Slot, Step};

use super::pool::RUNS_KEPT;
use super::slices::Readable;
use crate::check::Check;

#[derive(Default)]
pub struct Sparse(Mutex<Vec<Earlier>>);

/// A result that is all zeros but for the used positions along its axis.
struct Earlier {
    tensor: FlexTensor,
    used: Vec<usize>,
    idle_runs: u32,
}

impl Sparse {
    fn kept(&self) -> MutexGuard<'_, Vec<Earlier>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn age(&self) {
        self.kept().retain_mut(|earlier| {
            earlier.idle_runs += 1;
            earlier.idle_runs <= RUNS_KEPT
        });
    }

    /// Zeros of this shape: an earlier result that nobody holds any more, with its used slices cleared.
    fn take(&self, [outer, size, inner]: [usize; 3]) -> (FlexTensor, Vec<usize>) {
        let (mut kept, shape) = (self.kept(), Shape::from([outer, size, inner]));
        let fits = |Earlier { tensor, .. }: &Earlier| tensor.is_unique() && *tensor.layout().shape() == shape;
        let Some(at) = kept.iter().position(fits) else {
            // The system gives zeros no memory until they are written.
            return (FlexTensor::from_data(TensorData::new(vec![0.0_f32; outer * size * inner], shape)), Vec::new());
        };
        let Earlier { mut tensor, mut used, .. } = kept.swap_remove(at);
        for slices in tensor.storage_mut::<f32>().chunks_exact_mut(size * inner) {
            used.iter().for_each(|position| slices[position * inner..][..inner].fill(0.0));
        }
        used.clear();
        (tensor, used)
    }
}

pub struct Gradient {
    /// Before, along and after the axis.
    sizes: [usize; 3],
    operands: Vec<Slot>,
}

impl Gradient {
    pub fn new(plan: &Plan, step: &Step) -> Result<Self> {
        let shape = plan.shape(step.results[0]);
        let axis = plan.values[step.results[0]].axis(step.node.int("axis").unwrap_or(0))?;
        let sizes = [shape[..axis].iter().product(), shape[axis], shape[axis + 1..].iter().product()];
        Ok(Self { sizes, operands: step.reads().collect() })
    }

    pub fn run(&self, operands: &Readable, sparse: &Sparse) -> Result<FlexTensor> {
        let ([_, size, inner], (mut gradient, mut used)) = (self.sizes, sparse.take(self.sizes));
        for &index in operands.get::<i64>(self.operands[1]) {
            used.push(checked_index(index, size).map_err(|_| Check::Index { size }.error([index, 0]))?);
        }
        let mut picked = operands.get::<f32>(self.operands[0]).chunks_exact(inner);
        for slices in gradient.storage_mut::<f32>().chunks_exact_mut(size * inner) {
            for (position, dy) in used.iter().zip(&mut picked) {
                slices[position * inner..][..inner].iter_mut().zip(dy).for_each(|(sum, dy)| *sum += dy);
            }
        }
        sparse.kept().push(Earlier { tensor: gradient.clone(), used, idle_runs: 0 });
        Ok(gradient)
    }
}
