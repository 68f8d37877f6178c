//! Rounds a decoder's matrices block by block, from the last to the first.
//!
//! Each block is measured in the float model, so the order does not change the result. It is that
//! of the gradients.

use std::collections::{BTreeMap, HashSet};

use anyhow::Result;
use qat_base::{Monitor, Stage};
use qat_calibration::segments::cut;
use qat_calibration::sweep::{SegmentWeights, Sweep, Tap};
use qat_graph::{Facts, Tensor};
use qat_passes::expand::expand_composites;
use qat_runtime::Device;
use rayon::prelude::*;

use super::balance::gated_pairs;
use super::batches::Batches;
use super::decoder::Decoder;
use super::matrix::Matrix;
use super::rebuild::{Application, Hollow};
use super::rounded::{Packed, Rounded};
use super::statistics::{HeldBack, Moments, squared_norm};
use crate::options::{FLOAT_LEVEL, INT8_LEVEL};

/// A segment has at least so many weights, in squares of the model's width. That is more than
/// attention has, so that a segment is a whole block.
const MIN_SEGMENT_SQUARES: usize = 6;

/// onnxruntime may always round the inputs of a product if that adds no more KL divergence than this.
const MAX_INPUT_DIVERGENCE: f64 = 0.005;

/// Whether the channels inside gated MLPs are [rescaled](super::balance) before they are rounded.
#[derive(Clone, Copy)]
pub enum Balancing {
    On,
    Off,
}

/// A matrix in one of its formats.
pub struct Candidate {
    pub packed: Packed,
    /// The mean KL divergence that it causes on the held-back tokens. Without any, it is the share of
    /// the matrix that is lost.
    pub error: f64,
    /// What onnxruntime adds to that if it rounds the inputs to int8.
    pub input_error: f64,
}

impl Candidate {
    /// Returns the faster accuracy level, unless that would cost both much and more than the weight.
    pub fn accuracy_level(&self) -> u8 {
        if self.input_error > self.error.max(MAX_INPUT_DIVERGENCE) {
            FLOAT_LEVEL
        } else {
            INT8_LEVEL
        }
    }
}

/// A matrix that is ready to be rounded.
pub struct Measured {
    pub values: Tensor,
    pub moments: Option<Moments>,
    pub held_back: HeldBack,
}

/// Rounds each matrix to each of its formats, with no regard to data.
pub fn round_without_data(
    decoder: &Decoder,
    device: &Device,
    monitor: &dyn Monitor,
) -> Result<Vec<Vec<Candidate>>> {
    let mut all = Vec::new();
    for matrix in &decoder.matrices {
        all.push(device.install(|| round_unmeasured(matrix))?);
        monitor.progress(Stage::Rounding, all.len(), decoder.matrices.len())?;
    }
    Ok(all)
}

/// Rounds each matrix to each of its formats, with its errors compensated on these batches.
pub fn round_with_data(
    decoder: &mut Decoder,
    hollow: &Hollow,
    batches: Batches,
    balancing: Balancing,
    device: &Device,
    monitor: &dyn Monitor,
) -> Result<Vec<Vec<Candidate>>> {
    let graph = expand_composites(&hollow.graph)?;
    let names: HashSet<&str> = hollow.matrices.keys().map(String::as_str).collect();
    let min_elements = MIN_SEGMENT_SQUARES * decoder.width * decoder.width;
    let segments = cut(&graph, &Facts::of(&graph)?, &names, min_elements);
    let pairs = match balancing {
        Balancing::On => gated_pairs(decoder),
        Balancing::Off => Vec::new(),
    };
    let held_back_tokens = batches.held_back_tokens.max(1) as f64;
    let mut measurer = Measurer {
        fitted: batches.fitted,
        held_back: batches.inputs.len() - batches.fitted,
        vocabulary: decoder.vocabulary,
        pending: hollow.applications.iter().collect(),
        seen: BTreeMap::new(),
    };
    let matrices = &mut decoder.matrices;
    let load = |names: &[String], matrices: &[Matrix]| -> Result<SegmentWeights> {
        let load = |name: &String| Ok((name.clone(), matrices[hollow.matrices[name]].load()?));
        device.install(|| names.par_iter().map(load).collect())
    };
    let mut sweep = Sweep::forward(
        segments,
        batches.inputs,
        decoder.mask.as_deref(),
        |names| load(names, matrices),
        device,
        monitor,
    )?;

    let mut all: Vec<Vec<Candidate>> = matrices.iter().map(|_| Vec::new()).collect();
    while let Some(segment) = sweep.next_segment() {
        let weights = load(&segment.weights, matrices)?;
        measurer.step_back(&mut sweep, &weights, matrices)?;
        let loaded = weights.into_iter();
        let mut complete: BTreeMap<usize, Measured> = loaded
            .filter_map(|(name, values)| measurer.take(hollow.matrices[&name], values))
            .collect();
        device.install(|| {
            for pair in &pairs {
                pair.balance(&mut complete, matrices);
            }
            let round = |(at, measured)| (at, round(&matrices[at], measured));
            for (at, mut candidates) in complete.into_par_iter().map(round).collect::<Vec<_>>() {
                for candidate in &mut candidates {
                    candidate.error /= held_back_tokens;
                    candidate.input_error /= held_back_tokens;
                }
                all[at] = candidates;
            }
        });
    }
    // The logits do not depend on what is left, but other outputs may.
    for (matrix, candidates) in matrices.iter().zip(&mut all) {
        if candidates.len() < matrix.formats.len() {
            *candidates = device.install(|| round_unmeasured(matrix))?;
        }
    }
    Ok(all)
}

/// Gathers the statistics of the matrices as a sweep passes them.
struct Measurer<'h> {
    /// The number of batches to fit on, and of the held-back ones after them.
    fitted: usize,
    held_back: usize,
    vocabulary: usize,
    /// The applications that the sweep has not passed.
    pending: Vec<&'h Application>,
    /// What has been seen of each matrix that has not been taken.
    seen: BTreeMap<usize, (Moments, HeldBack)>,
}

impl Measurer<'_> {
    /// Takes the sweep through its next segment.
    fn step_back(
        &mut self,
        sweep: &mut Sweep,
        weights: &SegmentWeights,
        matrices: &[Matrix],
    ) -> Result<()> {
        let nodes = sweep.next_segment().into_iter();
        let nodes = nodes.flat_map(|segment| &segment.graph.nodes);
        let made: HashSet<&String> = nodes.flat_map(|node| &node.outputs).collect();
        let passed = self
            .pending
            .extract_if(.., |own| made.contains(&own.output));
        let passed: Vec<&Application> = passed
            .filter(|own| !matrices[own.matrix].formats.is_empty())
            .collect();
        for own in &passed {
            let matrix = &matrices[own.matrix];
            let is_table = own.is_lookup || matrix.rows == self.vocabulary;
            let start = || (Moments::new(matrix, is_table), HeldBack::default());
            self.seen.entry(own.matrix).or_insert_with(start);
        }

        let taps: Vec<Tap> = passed
            .iter()
            .map(|own| [&*own.input, &own.output])
            .collect();
        sweep.step_back(weights, &taps, |batch, found| {
            self.seen
                .par_iter_mut()
                .for_each(|(&at, (moments, held_back))| {
                    let all = passed.iter().zip(found);
                    for (own, tensors) in all.filter(|(own, _)| own.matrix == at) {
                        let Some([input, gradient]) = tensors.filter(|[_, own]| !own.is_empty())
                        else {
                            continue;
                        };
                        match (batch < self.fitted, own.is_lookup) {
                            (true, true) => moments.add_lookup(gradient),
                            (true, false) => moments.add_product(input, gradient),
                            (false, true) => {
                                held_back.add_lookup(input, gradient, matrices[at].rows)
                            }
                            (false, false) => {
                                held_back.add_product(input, gradient, self.held_back)
                            }
                        }
                    }
                });
        })
    }

    /// Returns a matrix with all that has been seen of it, unless an earlier segment reads it too.
    fn take(&mut self, matrix: usize, values: Tensor) -> Option<(usize, Measured)> {
        if self.pending.iter().any(|own| own.matrix == matrix) {
            return None;
        }
        let (moments, held_back) = self.seen.remove(&matrix)?;
        let measured = Measured {
            values,
            moments: Some(moments),
            held_back,
        };
        Some((matrix, measured))
    }
}

fn round_unmeasured(matrix: &Matrix) -> Result<Vec<Candidate>> {
    let unmeasured = Measured {
        values: matrix.load()?,
        moments: None,
        held_back: HeldBack::default(),
    };
    Ok(round(matrix, unmeasured))
}

/// Rounds a matrix to each of its formats. Compensation is kept unless the held-back tokens show
/// that it does harm.
fn round(matrix: &Matrix, measured: Measured) -> Vec<Candidate> {
    let Measured {
        values,
        moments,
        held_back,
    } = measured;
    let importance = moments.as_ref().and_then(Moments::importance);
    let importance = importance.unwrap_or_else(|| vec![1.0; matrix.columns]);
    let compensation = moments.and_then(Moments::compensation);
    let elements = values.to_f32();
    let block_sizes = matrix.formats.iter().map(|format| format.block_size);
    let input_error = block_sizes.max().map_or(0.0, |size| {
        held_back.divergence_of_int8_inputs(&values, size)
    });
    let to_format = |&format| {
        let judged = |rounded: Rounded| (held_back.divergence(&values, &rounded), rounded);
        let mut best = judged(Rounded::nearest(&elements, &importance, format));
        if let Some(compensation) = &compensation {
            let compensated = judged(best.1.compensated(&elements, compensation));
            if compensated.0 <= best.0 {
                best = compensated;
            }
        }
        let (divergence, rounded) = best;
        Candidate {
            packed: rounded.pack(),
            input_error,
            error: divergence.unwrap_or_else(|| share_lost(&elements, matrix.columns, &rounded)),
        }
    };
    matrix.formats.iter().map(to_format).collect()
}

/// Returns the squared error of a rounded matrix, as a share of its squared values.
fn share_lost(values: &[f32], columns: usize, rounded: &Rounded) -> f64 {
    let mut lost = 0.0;
    let mut whole = f64::MIN_POSITIVE;
    for (row, values) in values.chunks(columns).enumerate() {
        lost += squared_norm(&rounded.errors(row, values));
        whole += squared_norm(values);
    }
    lost / whole
}
