//! Joins the outputs of several runs into those of all their samples.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, ensure};
use qat_data::{Part, move_axis, slice_along};
use qat_graph::Tensor;
use qat_graph::operators::slice::joined;

use crate::data::NamedTensors;

/// The outputs of some runs, in the order of their samples.
#[derive(Default)]
pub struct Joiner {
    /// The axis that counts the samples, for the outputs that declare it.
    pub declared_axes: HashMap<String, usize>,
    /// The outputs whose sizes depend on the inputs' values. Each sample gets its own array of
    /// those, even where the sizes happen to be equal.
    pub uneven: HashSet<String>,
    runs: Vec<Run>,
}

struct Run {
    count: usize,
    is_unbatched: bool,
    /// The shape and the batch axis of each input that has its samples on a later axis.
    states: Vec<(Vec<usize>, usize)>,
    outputs: NamedTensors,
}

impl Joiner {
    /// Adds the outputs for the next samples.
    pub fn add(&mut self, part: &Part, outputs: NamedTensors) {
        let state = |(tensor, axis): (&Tensor, &Option<usize>)| {
            Some((tensor.shape().to_vec(), axis.filter(|&axis| axis > 0)?))
        };
        self.runs.push(Run {
            count: part.count,
            is_unbatched: part.is_unbatched,
            states: (part.tensors.iter().zip(&part.axes))
                .filter_map(state)
                .collect(),
            outputs,
        });
    }

    /// Returns each output of all samples: joined along its batch axis, or along a new first axis
    /// if it has none. Where its sizes differ, each sample has an array `NAME/NUMBER` instead.
    pub fn finish(mut self) -> Result<NamedTensors> {
        if self.runs.len() <= 1 {
            return Ok(self.runs.pop().map(|run| run.outputs).unwrap_or_default());
        }
        let mut outputs = NamedTensors::new();
        for name in self.runs[0].outputs.keys() {
            let pieces: Vec<&Tensor> = self.runs.iter().map(|run| &run.outputs[name]).collect();
            let axis = self.batch_axis(name, &pieces);
            let shape = pieces[0].shape();
            ensure!(
                axis.is_some() || self.runs.iter().all(|run| run.count == 1),
                "the output '{name}', of shape {shape:?}, has no batch axis, \
                 so it cannot be joined over batches"
            );
            let with_samples_first = |piece: &&Tensor| match axis {
                Some(axis) => move_axis(piece, axis, 0),
                None => piece.reshaped(&[&[1], piece.shape()].concat()),
            };
            let rows: Vec<Tensor> = pieces.iter().map(with_samples_first).collect();
            let row_shape = &rows[0].shape()[1..];
            if self.uneven.contains(name) || rows.iter().any(|own| own.shape()[1..] != *row_shape) {
                let samples = (self.runs.iter().zip(pieces))
                    .flat_map(|(run, piece)| each_sample(piece, run.count, axis));
                outputs.extend(
                    samples
                        .enumerate()
                        .map(|(at, own)| (format!("{name}/{at}"), own)),
                );
                continue;
            }
            let count = rows.iter().map(|own| own.shape()[0]).sum();
            let all = joined(rows[0].dtype(), &rows).reshaped(&[&[count], row_shape].concat());
            outputs.insert(name.clone(), move_axis(&all, 0, axis.unwrap_or(0)));
        }
        Ok(outputs)
    }

    /// Returns the axis of an output that grows with the number of samples, if there is one.
    fn batch_axis(&self, name: &str, pieces: &[&Tensor]) -> Option<usize> {
        let first = &self.runs[0];
        let shape = pieces[0].shape();
        let has_per_sample = |axis: usize, size: usize| {
            let fits = |(run, piece): (&Run, &&Tensor)| {
                piece.shape().get(axis) == Some(&(size * run.count))
            };
            self.runs.iter().zip(pieces).all(fits)
        };
        let counts_samples = |axis: &usize| has_per_sample(*axis, 1);
        let of_state = first.states.iter().find(|(own, _)| own == shape);
        let has_batches = self.runs.iter().any(|run| run.count > 1);
        let known = (self.declared_axes.get(name).copied()).or(of_state.map(|(_, axis)| *axis));
        let later = (1..shape.len()).filter(|_| has_batches);
        let found = known
            .into_iter()
            .chain([0])
            .chain(later)
            .find(counts_samples);
        // A model may fold its tokens into the first axis.
        found.or_else(|| {
            let size = shape.first()? / first.count.max(1);
            (!first.is_unbatched && has_per_sample(0, size)).then_some(0)
        })
    }
}

/// Cuts the output of so many samples into that of each.
fn each_sample(output: &Tensor, count: usize, axis: Option<usize>) -> impl Iterator<Item = Tensor> {
    (0..count).map(move |sample| match axis {
        Some(axis) => {
            let size = output.shape()[axis] / count;
            slice_along(output, axis, sample * size..(sample + 1) * size)
        }
        None => output.clone(),
    })
}
