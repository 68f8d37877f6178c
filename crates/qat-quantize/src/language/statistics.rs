//! What the samples show of one matrix: the covariances to round it by, and held-back tokens to
//! judge the result on.

use anyhow::Result;
use faer::MatRef;
use qat_graph::Tensor;
use qat_runtime::{Buffer, Device};
use rayon::prelude::*;

use super::basis::product;
use super::format::level;
use super::matrix::{Along, Matrix};
use super::rounded::{Compensation, Rounded};
use crate::round::covariance::Covariance;
use crate::round::on_device::{Picks, SquaredNorms};
use crate::round::{INPUT_DAMPING, MAX_BLOCK_WIDTH};

/// The least share by which the diagonal of the gradients' covariance is raised.
const GRADIENT_DAMPING: f64 = 0.4;
/// In a layer with over twice as many outputs as inputs, only so many rows at a time pass errors on
/// to each other. The gradients of an MLP's hidden channels are hardly related.
const FEW_ROWS: usize = 256;
/// The most elements of gradients that are held back for one product. Only the vocabulary's
/// gradients have more.
const MAX_HELD_BACK_ELEMENTS: usize = 1 << 24;
/// The errors of so many rows are judged at a time.
const ROWS_PER_TASK: usize = 256;

/// The covariances that one matrix is rounded by.
pub struct Moments {
    /// That of a layer's inputs, and of the gradients of the rows that are looked up.
    pub columns: Covariance,
    /// That of the gradients of a layer's outputs. The vocabulary's rows count as unrelated.
    pub rows: Option<Covariance>,
    norms_on_gpu: SquaredNorms,
}

/// Tokens that nothing is fitted on, as one matrix has seen them.
#[derive(Default)]
pub struct HeldBack {
    /// For each token in a product, the input.
    inputs: Vec<f32>,
    /// For each of those, the gradient of the output.
    gradients: Vec<f32>,
    /// For each token in a lookup, its row and the gradient of that.
    lookups: Vec<(usize, Vec<f32>)>,
}

impl Moments {
    pub fn new(matrix: &Matrix, is_vocabulary: bool) -> Self {
        let related_rows = if matrix.rows > 2 * matrix.columns {
            FEW_ROWS
        } else {
            MAX_BLOCK_WIDTH
        };
        Self {
            columns: Covariance::new(1, matrix.columns, MAX_BLOCK_WIDTH),
            rows: (!is_vocabulary).then(|| Covariance::new(1, matrix.rows, related_rows)),
            norms_on_gpu: SquaredNorms::default(),
        }
    }

    /// Returns how much the errors of each column count.
    pub fn importance(&self) -> Option<Vec<f32>> {
        let squares = self.columns.mean_squares();
        let greatest = squares.iter().copied().fold(0.0, f32::max);
        let is_usable = greatest.is_normal() && squares.iter().all(|square| square.is_finite());
        is_usable.then(|| squares.iter().map(|square| square / greatest).collect())
    }

    /// Factors the covariances. Returns `None` if they have seen nothing usable.
    pub fn compensation(self) -> Option<Compensation> {
        let Self { columns, rows, .. } = self;
        let (columns, rows) = rayon::join(
            move || columns.feedback(false, INPUT_DAMPING),
            move || rows?.feedback(false, GRADIENT_DAMPING),
        );
        Some(Compensation {
            columns: columns?,
            rows,
        })
    }

    /// Takes in a batch of a product. Each token counts by the norm of its gradient, so padding
    /// counts for nothing. The squared norms would let a few tokens decide.
    pub fn add_product(&mut self, inputs: &Tensor, gradients: &Tensor) {
        let tokens = inputs.len() / self.columns.width();
        let inputs = inputs.to_f32().into_owned();
        let gradients = gradients.to_f32();
        let vectors = gradients.par_chunks(gradients.len() / tokens);
        let squares: Vec<f64> = vectors.map(squared_norm).collect();
        let Some(rows) = &mut self.rows else {
            // The logits' squares are all below 1, and in the units of a tied lookup's terms.
            self.columns.add(inputs, &squares);
            return;
        };

        let norms: Vec<f64> = squares.into_iter().map(f64::sqrt).collect();
        let mut directions = gradients.into_owned();
        for (direction, &norm) in directions.chunks_mut(rows.width()).zip(&norms) {
            if norm > 0.0 {
                let inverse = norm.recip() as f32;
                direction.iter_mut().for_each(|value| *value *= inverse);
            } else {
                direction.fill(0.0);
            }
        }
        rayon::join(
            || self.columns.add(inputs, &norms),
            || rows.add(directions, &norms),
        );
    }

    /// Takes in the gradients of a batch of rows that were looked up.
    pub fn add_lookup(&mut self, gradients: &Tensor) {
        let gradients = gradients.to_f32().into_owned();
        let vectors = gradients.chunks(self.columns.width());
        let is_token = |vector| f64::from(squared_norm(vector) > 0.0);
        let weights: Vec<f64> = vectors.map(is_token).collect();
        self.columns.add(gradients, &weights);
    }

    /// Does what [`Moments::add_product`] does on a GPU, or without `inputs` what
    /// [`Moments::add_lookup`] does. [`Moments::fetch`] must follow the last batch.
    pub fn add_on_gpu(
        &mut self,
        inputs: Option<&Buffer>,
        gradients: &Buffer,
        device: &Device,
    ) -> Result<()> {
        let last_axis = |tensor: &Buffer| tensor.shape().len() - 1;
        let squares = self
            .norms_on_gpu
            .of(gradients, last_axis(gradients), device)?;
        let norms = Vec::from_iter(squares.iter().map(|square| square.sqrt()));
        let tokens = Vec::from_iter((0..squares.len()).filter(|&token| squares[token] > 0.0));
        let picks = |tensor, weights: &[f64]| {
            let weights = tokens.iter().map(|&token| weights[token]).collect();
            Picks::at(tensor, last_axis(tensor), &tokens, weights)
        };
        let columns = match (inputs, &mut self.rows) {
            (None, _) => picks(gradients, &vec![1.0; norms.len()]),
            (Some(inputs), None) => picks(inputs, &squares),
            (Some(inputs), Some(rows)) => {
                rows.add_on_device(&picks(gradients, &norms).normalized(&norms), device)?;
                picks(inputs, &norms)
            }
        };
        self.columns.add_on_device(&columns, device)
    }

    /// Fetches what has been added on a GPU, and lets go of that, so that any thread may drop it.
    pub fn fetch(&mut self) -> Result<()> {
        self.norms_on_gpu = SquaredNorms::default();
        self.columns.fetch()?;
        self.rows.as_mut().map_or(Ok(()), Covariance::fetch)
    }
}

impl HeldBack {
    /// Keeps a batch of a product, or an even part of it if `batches` of those would be too large.
    pub fn add_product(&mut self, inputs: &Tensor, gradients: &Tensor, batches: usize) {
        let step = (gradients.len() * batches).div_ceil(MAX_HELD_BACK_ELEMENTS);
        let kept = |tensor: &Tensor| -> Vec<f32> {
            let width = tensor.shape()[tensor.shape().len() - 1];
            let values = tensor.to_f32();
            Vec::from_iter(values.chunks(width).step_by(step)).concat()
        };
        // Each token that is kept stands for `step` of them.
        let factor = (step as f32).sqrt();
        self.inputs
            .extend(kept(inputs).iter().map(|value| value * factor));
        self.gradients.extend(kept(gradients));
    }

    /// Keeps a batch of a lookup in a table of so many rows.
    pub fn add_lookup(&mut self, indices: &Tensor, gradients: &Tensor, rows: usize) {
        let gradients = gradients.to_f32();
        let vectors = gradients.chunks(gradients.len() / indices.len());
        for (index, vector) in indices.to_i64().iter().zip(vectors) {
            let row = index.rem_euclid(rows as i64) as usize;
            self.lookups.push((row, vector.to_vec()));
        }
    }

    /// Makes the tokens what they would be if the inputs or the outputs' gradients had had these
    /// factors.
    pub fn rescale(&mut self, along: Along, factors: &[f32]) {
        let values = match along {
            Along::Rows => &mut self.inputs,
            Along::Columns => &mut self.gradients,
        };
        for (value, factor) in values.iter_mut().zip(factors.iter().cycle()) {
            *value *= factor;
        }
    }

    /// Returns the KL divergence that rounding a matrix causes, summed over the tokens. Returns
    /// `None` if there are none.
    pub fn divergence(&self, values: &Tensor, rounded: &Rounded) -> Option<f64> {
        let columns = values.shape()[1];
        let errors = |first, rows: &[f32]| rounded.errors(first, rows);
        let mut shifts = self.shifts(values, errors, &self.inputs);
        let values = values.to_f32();
        shifts.extend(self.lookups.iter().map(|(row, gradient)| {
            let own = &values[row * columns..][..columns];
            dot(&rounded.errors(*row, own), gradient)
        }));
        (!shifts.is_empty()).then(|| divergence_of(&shifts))
    }

    /// Returns the KL divergence, summed over the tokens, if onnxruntime rounds the inputs of a
    /// matrix to 127 steps of the greatest magnitude in their block.
    pub fn divergence_of_int8_inputs(&self, values: &Tensor, block_size: usize) -> f64 {
        let mut errors = self.inputs.clone();
        let tokens = errors.chunks_mut(values.shape()[1]);
        for block in tokens.flat_map(|token| token.chunks_mut(block_size)) {
            let peak = block
                .iter()
                .fold(f32::MIN_POSITIVE, |peak, value| value.abs().max(peak));
            let step = peak / 127.0;
            for value in block {
                *value -= (level(*value, step.recip(), 127.0, 254.0) - 127.0) * step;
            }
        }
        divergence_of(&self.shifts(values, |_, rows| rows.to_vec(), &errors))
    }

    /// Returns `gradient · (matrix × input)` for each token. The matrix is what `rows_of` makes of
    /// each run of rows of `values`, given the number of its first row.
    fn shifts(
        &self,
        values: &Tensor,
        rows_of: impl Fn(usize, &[f32]) -> Vec<f32> + Sync,
        inputs: &[f32],
    ) -> Vec<f32> {
        let columns = values.shape()[1];
        let tokens = inputs.len() / columns;
        let inputs = MatRef::from_column_major_slice(inputs, columns, tokens);
        let of_rows = |(task, own): (usize, &[f32])| -> Vec<f32> {
            let first = task * ROWS_PER_TASK;
            let rows = rows_of(first, own);
            let rows = MatRef::from_row_major_slice(&rows, rows.len() / columns, columns);
            let moves = product(rows, inputs);
            let gradients = self.gradients.chunks(values.shape()[0]).enumerate();
            let shift =
                |(token, all): (usize, &[f32])| dot(moves.col_as_slice(token), &all[first..]);
            gradients.map(shift).collect()
        };
        let elements = values.to_f32();
        let tasks = elements.par_chunks(ROWS_PER_TASK * columns).enumerate();
        let parts: Vec<Vec<f32>> = tasks.map(of_rows).collect();
        Vec::from_iter((0..tokens).map(|token| parts.iter().map(|part| part[token]).sum()))
    }
}

/// Returns the KL divergence, to second order, for each token's `gradient · error`.
fn divergence_of(shifts: &[f32]) -> f64 {
    let halves = shifts.iter().map(|&shift| f64::from(shift).powi(2) / 2.0);
    halves.filter(|half| half.is_finite()).sum()
}

/// Returns the sum of the products of the elements that both have. It is written so that it
/// vectorizes on any CPU.
fn dot(left: &[f32], right: &[f32]) -> f32 {
    const LANES: usize = 16;
    let length = left.len().min(right.len());
    let (left, last_left) = left[..length].as_chunks::<LANES>();
    let (right, last_right) = right[..length].as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for (left, right) in left.iter().zip(right) {
        for lane in 0..LANES {
            sums[lane] += left[lane] * right[lane];
        }
    }
    let last = last_left.iter().zip(last_right).map(|(a, b)| a * b);
    last.chain(sums).sum()
}

/// Returns the squared norm of a vector, or 0 if that is not finite.
pub fn squared_norm(vector: &[f32]) -> f64 {
    let square = dot(vector, vector);
    if square.is_finite() {
        square.into()
    } else {
        0.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_weighs_tokens_as_the_host_does() {
        let device = Device::cpu(Some(1)).unwrap();
        // The last two tokens are padding.
        let tokens = |frequency: f32| {
            let value = |at: usize| f32::from(at < 48) * (at as f32 * frequency).sin();
            Tensor::from_f32(&[2, 5, 6], (0..60).map(value).collect())
        };
        let inputs = tokens(1.3);
        let gradients = tokens(0.4);
        for is_vocabulary in [false, true] {
            let [mut on_host, mut on_device] = [(); 2].map(|()| Moments {
                columns: Covariance::new(1, 6, 6),
                rows: (!is_vocabulary).then(|| Covariance::new(1, 6, 4)),
                norms_on_gpu: SquaredNorms::default(),
            });
            on_host.add_product(&inputs, &gradients);
            on_host.add_lookup(&gradients);
            let [x, dy] = [&inputs, &gradients].map(|own| Buffer::from(own.clone()));
            on_device.add_on_gpu(Some(&x), &dy, &device).unwrap();
            on_device.add_on_gpu(None, &dy, &device).unwrap();
            on_device.fetch().unwrap();

            let [ours, theirs] = [on_device, on_host].map(|own| {
                let all = [own.columns].into_iter().chain(own.rows);
                Vec::from_iter(all.flat_map(|covariance| covariance.mean_squares()))
            });
            assert_eq!(ours.len(), if is_vocabulary { 6 } else { 12 });
            for (ours, theirs) in ours.iter().zip(theirs) {
                assert!(
                    theirs > 0.01 && (ours - theirs).abs() < 1e-5,
                    "{ours} {theirs}"
                );
            }
        }
    }
}
