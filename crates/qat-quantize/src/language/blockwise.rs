//! Rounds a decoder's matrices block by block, from the last to the first.
//!
//! Each block is measured in the float model, so the order does not change the result. It is that
//! of the gradients.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, Result};
use qat_base::{Monitor, Stage};
use qat_calibration::segments::cut;
use qat_calibration::sweep::{SegmentWeights, Sweep, Tap};
use qat_graph::{Facts, Tensor};
use qat_passes::expand::expand_composites;
use qat_runtime::Device;
use rayon::prelude::*;

use super::balance::gated_pairs;
use super::batches::Batches;
use super::candidate::{Candidate, Measured, round, round_unmeasured};
use super::decoder::Decoder;
use super::matrix::Matrix;
use super::rebuild::{Application, Hollow};
use super::statistics::{HeldBack, Moments};

/// A segment has at least so many weights, in squares of the model's width. That is more than
/// attention has, so that a segment is a whole block.
const MIN_SEGMENT_SQUARES: usize = 6;

/// Whether the channels inside gated MLPs are [rescaled](super::balance) before they are rounded.
#[derive(Clone, Copy)]
pub enum Balancing {
    On,
    Off,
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
        measurer.step_back(&mut sweep, &weights, matrices, device)?;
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
        device: &Device,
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
        sweep.step_back(weights, &taps, |batch, mut pairs| {
            let is_fitted = batch < self.fitted;
            // The tokens that are held back are wanted on the host, where the roundings are tried.
            if is_fitted {
                pairs.take_on_gpu(|at, [input, gradient]| {
                    let own = passed[at];
                    let seen = self.seen.get_mut(&own.matrix);
                    let (moments, _) = seen.context("a matrix has no statistics")?;
                    moments.add_on_gpu((!own.is_lookup).then_some(input), gradient, device)
                })?;
            }
            pairs.take_on_host(|found| {
                self.seen
                    .par_iter_mut()
                    .for_each(|(&at, (moments, held_back))| {
                        let all = passed.iter().zip(found);
                        for (own, tensors) in all.filter(|(own, _)| own.matrix == at) {
                            let Some([input, gradient]) = tensors else {
                                continue;
                            };
                            match (is_fitted, own.is_lookup) {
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
        })?;
        let mut all = self.seen.values_mut();
        all.try_for_each(|(moments, _)| moments.fetch())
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
