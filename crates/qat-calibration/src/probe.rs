//! Runs a graph over a dataset to see its inner values, and reports how far it has come.

use std::cell::Cell;

use anyhow::{Context, Result};
use qat_base::{Monitor, Stage};
use qat_data::{Dataset, Feed, Samples, is_derivable, is_for_loss};
use qat_graph::{Facts, Graph, Names, Node, Tensor, ValueInfo};
use qat_passes::expand::expand_composites;
use qat_runtime::{Buffer, Device, Session};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;

use crate::range::Histogram;

/// The length of the vector of random signs that a probed graph may take. It is a prime, so that
/// repeating the vector lines up with no axis of a tensor.
pub(crate) const SIGN_COUNT: usize = 65_521;

/// A source of vectors of [`SIGN_COUNT`] values of 1 or -1, which are the same in every run.
pub(crate) struct RandomSigns(ChaCha8Rng);

impl Default for RandomSigns {
    fn default() -> Self {
        Self(ChaCha8Rng::seed_from_u64(0))
    }
}

impl RandomSigns {
    pub(crate) fn draw(&mut self) -> Tensor {
        let signs = (0..SIGN_COUNT).map(|_| if self.0.random() { 1.0 } else { -1.0 });
        Tensor::from_f32(&[SIGN_COUNT], signs.collect())
    }
}

/// A graph with all that it takes to run it on data.
#[derive(Clone, Copy)]
pub struct Runner<'a> {
    /// The graph in the form that the runtime takes, but for composite operators.
    pub graph: &'a Graph,
    /// The type and shape of each of its values.
    pub facts: &'a Facts,
    /// The samples to run on.
    pub data: &'a Dataset,
    /// The device that runs the graph.
    pub device: &'a Device,
    /// Takes the progress after each batch, and may cancel the run.
    pub monitor: &'a dyn Monitor,
}

impl Runner<'_> {
    /// Returns the number of samples in the data.
    pub fn sample_count(&self) -> Result<usize> {
        self.data.select(&self.graph.inputs)?.count()
    }
}

/// The progress of a stage that passes over data one or more times, counted in samples.
pub struct Progress<'a> {
    monitor: &'a dyn Monitor,
    stage: Stage,
    /// The samples of the passes that have ended.
    samples_done: Cell<usize>,
    /// The passes that are still expected, including the present one.
    passes_left: Cell<usize>,
}

impl<'a> Progress<'a> {
    /// Starts a stage. If it takes more passes than expected, its total grows with each.
    pub fn new(monitor: &'a dyn Monitor, stage: Stage, expected_passes: usize) -> Self {
        Self {
            monitor,
            stage,
            samples_done: Cell::new(0),
            passes_left: Cell::new(expected_passes),
        }
    }

    /// Reports that the present pass has seen `done` of its `count` samples. Fails if the job was
    /// cancelled.
    fn report(&self, done: usize, count: usize) -> Result<()> {
        let earlier = self.samples_done.get();
        let passes_left = self.passes_left.get().max(1);
        if done == count {
            self.samples_done.set(earlier + count);
            self.passes_left.set(passes_left - 1);
        }
        self.monitor
            .progress(self.stage, earlier + done, earlier + passes_left * count)
    }
}

/// A graph that is ready to compute some of its values for each sample of a dataset.
pub struct Probe {
    session: Session,
    samples: Samples,
    /// Draws the graph's last input, if that is a vector of random signs and not data.
    signs: Option<RandomSigns>,
}

impl Probe {
    /// Prepares to compute the named `values` of a graph. The data needs only the inputs that they
    /// depend on.
    pub fn new(source: &Graph, values: &[&str], data: &Dataset, device: &Device) -> Result<Self> {
        Self::with_facts(source, &Facts::of(source)?, values, data, device)
    }

    /// Does what [`Probe::new`] does, for `values` whose types and shapes are known already.
    pub fn with_facts(
        source: &Graph,
        facts: &Facts,
        values: &[&str],
        data: &Dataset,
        device: &Device,
    ) -> Result<Self> {
        Self::with_signs(source, facts, values, None, data, device)
    }

    /// Does what [`Probe::with_facts`] does, for a graph whose last input may be named `signs`.
    /// That input then gets [`SIGN_COUNT`] new values of 1 or -1 for each batch.
    pub(crate) fn with_signs(
        source: &Graph,
        facts: &Facts,
        values: &[&str],
        signs: Option<&str>,
        data: &Dataset,
        device: &Device,
    ) -> Result<Self> {
        let mut names = Names::of(source);
        let mut graph = Graph {
            outputs: Vec::new(),
            ..source.clone()
        };
        for &value in values {
            let fact = facts
                .get(value)
                .with_context(|| format!("no value is named '{value}'"))?;
            let copy = names.fresh(value);
            graph.nodes.push(Node::new("Identity", &[value], &[&copy]));
            graph.outputs.push(fact.to_info(&copy));
        }
        graph.prune();
        let read_counts = graph.read_counts();
        let is_read = |info: &ValueInfo| read_counts.contains_key(info.name.as_str());
        let is_signs = |info: &ValueInfo| Some(info.name.as_str()) == signs;
        let select = |is_kept: &dyn Fn(&ValueInfo) -> bool| {
            let kept = graph
                .inputs
                .iter()
                .filter(|info| is_kept(info) && !is_signs(info));
            let inputs = Vec::from_iter(kept.cloned());
            anyhow::Ok((data.select(&inputs)?, inputs))
        };
        // Only beside the other inputs does a setting show that it has no samples of its own.
        let (samples, mut inputs) =
            select(&|info| is_read(info) || !is_for_loss(&info.name) && !is_derivable(info))
                .or_else(|_| select(&is_read))?;
        let signs_input = graph
            .inputs
            .last()
            .filter(|info| is_signs(info) && is_read(info));
        let takes_signs = signs_input.is_some();
        inputs.extend(signs_input.cloned());
        graph.inputs = inputs;
        Ok(Self {
            samples,
            signs: takes_signs.then(RandomSigns::default),
            session: Session::new(expand_composites(&graph)?, device)?,
        })
    }

    /// Returns the samples that the graph runs on.
    pub(crate) fn samples(&self) -> &Samples {
        &self.samples
    }

    /// Passes over the data once. For each batch, `visit` gets the row that its first sample has in
    /// the file, and the values. It runs in the device's thread pool.
    ///
    /// A model that is tied to a batch size runs with that size, and its last batch is filled up
    /// from the start of the data.
    pub fn for_each(
        &mut self,
        batch_size: usize,
        progress: &Progress,
        mut visit: impl FnMut(usize, Vec<Tensor>) -> Result<()> + Send,
    ) -> Result<()> {
        let device = self.session.device().clone();
        self.for_each_on_device(batch_size, progress, |row, values| {
            let values = values.into_iter().map(Buffer::into_host);
            let values = values.collect::<Result<_>>()?;
            device.install(|| visit(row, values))
        })
    }

    /// Does what [`Probe::for_each`] does, for a `visit` that wants no more of each value than its
    /// extremes and whether it holds NaN. A GPU sends two elements that tell just that.
    pub fn for_extremes(
        &mut self,
        batch_size: usize,
        progress: &Progress,
        mut visit: impl FnMut(usize, Vec<Tensor>) -> Result<()> + Send,
    ) -> Result<()> {
        let device = self.session.device().clone();
        let Some(gpu) = device.accelerator() else {
            return self.for_each(batch_size, progress, visit);
        };
        let as_tensor = |extremes: Option<[f32; 2]>| {
            let values = extremes.map_or(Vec::new(), Vec::from);
            Tensor::from_f32(&[values.len()], values)
        };
        self.for_each_on_device(batch_size, progress, |row, values| {
            let extremes = gpu.extremes(&values)?;
            visit(row, extremes.into_iter().map(as_tensor).collect())
        })
    }

    /// Passes over the data once, and counts each value in its histogram, if it has one. A GPU counts
    /// by itself, and sends the counts at the end.
    pub fn fill(
        &mut self,
        batch_size: usize,
        progress: &Progress,
        mut histograms: Vec<Option<&mut Histogram>>,
    ) -> Result<()> {
        let device = self.session.device().clone();
        let Some(gpu) = device.accelerator() else {
            return self.for_each(batch_size, progress, |_, values| {
                let pairs = histograms.par_iter_mut().zip(&values);
                pairs.for_each(|(histogram, value)| {
                    if let Some(histogram) = histogram {
                        histogram.add(&value.to_f32());
                    }
                });
                Ok(())
            });
        };
        let mut counters = Vec::new();
        for (at, histogram) in histograms.into_iter().enumerate() {
            counters.extend(histogram.map(|own| (at, gpu.bin_counter(own.bins()), own)));
        }
        self.for_each_on_device(batch_size, progress, |_, values| {
            counters
                .iter_mut()
                .try_for_each(|(at, counter, _)| counter.add(&values[*at]))
        })?;
        for (_, counter, histogram) in counters {
            histogram.add_counts(&counter.finish()?);
        }
        Ok(())
    }

    /// Does what [`Probe::for_each`] does, but leaves the values on the device, and calls `visit` on
    /// this thread.
    pub(crate) fn for_each_on_device(
        &mut self,
        batch_size: usize,
        progress: &Progress,
        mut visit: impl FnMut(usize, Vec<Buffer>) -> Result<()>,
    ) -> Result<()> {
        let count = self.samples.count()?;
        let fixed_size = self.samples.fixed_batch_size();
        let batch_size = fixed_size.unwrap_or(batch_size).max(1);
        let starts = (0..count).step_by(batch_size);
        let rows_from = move |start: usize| {
            let end = match fixed_size {
                Some(_) => start + batch_size,
                None => count.min(start + batch_size),
            };
            (start..end).map(|row| row % count).collect()
        };
        let mut feed = Feed::of_rows(&self.samples, starts.clone().map(rows_from))?;
        for start in starts {
            let mut first = start;
            for part in feed.next_batch()? {
                let first_row = self.samples.row_in_file(first % count);
                first += part.count;
                let mut inputs = part.tensors;
                inputs.extend(self.signs.as_mut().map(RandomSigns::draw));
                let inputs = inputs.into_iter().map(Buffer::from).collect();
                let outputs = self.session.run(inputs).with_context(|| {
                    format!("running on sample {first_row} of {}", self.samples.origin())
                })?;
                visit(first_row, outputs)?;
            }
            progress.report(count.min(start + batch_size), count)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    #[derive(Default)]
    struct Recorder(RefCell<Vec<(usize, usize)>>);

    impl Monitor for Recorder {
        fn progress(&self, _: Stage, done: usize, total: usize) -> Result<()> {
            self.0.borrow_mut().push((done, total));
            Ok(())
        }
    }

    #[test]
    fn progress_adds_up_over_passes_and_its_total_grows_with_an_unexpected_one() {
        let recorder = Recorder::default();
        let progress = Progress::new(&recorder, Stage::Calibrating, 2);
        for done in [4, 6, 4, 6, 4, 6] {
            progress.report(done, 6).unwrap();
        }
        assert_eq!(
            recorder.0.take(),
            [(4, 12), (6, 12), (10, 12), (12, 12), (16, 18), (18, 18)]
        );
    }
}
