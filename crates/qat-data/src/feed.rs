//! The batches of a run, in an order that follows from the step alone, so that a run can go on from any step.

use std::ops::Range;
use std::sync::mpsc::{Receiver, sync_channel};

use anyhow::{Context, Result};
use qat_graph::Tensor;

use crate::Samples;
use crate::shuffle::shuffled;

/// How many batches wait, beside the one that is being made.
const AHEAD: usize = 2;

/// One of several readers that divide each batch among them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share {
    pub index: usize,
    pub readers: usize,
}

impl Share {
    pub const WHOLE: Self = Self { index: 0, readers: 1 };

    /// The first readers take what does not divide evenly. It may be empty.
    pub fn of(self, places: Range<usize>) -> Range<usize> {
        let start = |index: usize| {
            places.start + index * (places.len() / self.readers) + index.min(places.len() % self.readers)
        };
        start(self.index)..start(self.index + 1)
    }
}

/// Neither number may be 0.
#[derive(Clone, Copy, Debug)]
pub struct Order {
    pub count: usize,
    pub batch_size: usize,
    pub seed: u64,
    pub shuffles: bool,
    /// Whether images are flipped and cropped at random, if their options ask for it.
    pub augments: bool,
    /// An empty share of a batch has no tensors.
    pub share: Share,
}

impl Order {
    /// That of the file, for scoring.
    pub fn plain(count: usize, batch_size: usize) -> Self {
        Self { count, batch_size, seed: 0, shuffles: false, augments: false, share: Share::WHOLE }
    }

    pub fn steps_per_epoch(&self) -> u64 {
        self.count.div_ceil(self.batch_size) as u64
    }

    /// The epoch of a step, and its batch's places in that epoch. All count from 0.
    pub fn position(&self, step: u64) -> (u64, Range<usize>) {
        let start = (step % self.steps_per_epoch()) as usize * self.batch_size;
        (step / self.steps_per_epoch(), start..self.count.min(start.saturating_add(self.batch_size)))
    }

    /// Returns the samples of a step's whole batch.
    pub fn rows_of(&self, step: u64) -> Vec<usize> {
        let (epoch, places) = self.position(step);
        if self.shuffles { shuffled(self.count, self.seed, epoch)[places].to_vec() } else { places.collect() }
    }

    /// Returns this reader's share of the samples that the first so many steps take, in the file's order.
    pub fn rows_within(&self, steps: u64) -> Vec<usize> {
        let taken = usize::try_from(steps).unwrap_or(usize::MAX).saturating_mul(self.batch_size).min(self.count);
        let mut rows = if self.shuffles { shuffled(self.count, self.seed, 0) } else { (0..self.count).collect() };
        rows.truncate(taken);
        rows.sort_unstable();
        rows[self.share.of(0..taken)].to_vec()
    }
}

/// Data that must be read or decoded is made ready on other threads while the step before runs.
pub struct Feed(Supply);

enum Supply {
    Here(Box<Cutter>),
    Ahead(Receiver<Result<Vec<Tensor>>>),
}

struct Cutter {
    samples: Samples,
    order: Order,
    steps: Range<u64>,
    /// An epoch, and its rows.
    rows: Option<(u64, Vec<usize>)>,
    /// The last batch, whose memory the next takes over.
    last: Vec<Tensor>,
}

impl Iterator for Cutter {
    type Item = Result<Vec<Tensor>>;

    fn next(&mut self) -> Option<Self::Item> {
        let Order { count, seed, shuffles, augments, .. } = self.order;
        let (epoch, places) = self.order.position(self.steps.next()?);
        let own = self.order.share.of(places.clone());
        if own.is_empty() {
            return Some(Ok(Vec::new()));
        }
        self.rows.take_if(|(own, _)| shuffles && *own != epoch);
        let (_, rows) = self
            .rows
            .get_or_insert_with(|| (epoch, if shuffles { shuffled(count, seed, epoch) } else { (0..count).collect() }));
        let batch = self.samples.next_batch(
            &rows[own],
            &rows[places],
            augments.then_some([seed, epoch]),
            std::mem::take(&mut self.last),
        );
        Some(batch.inspect(|batch| self.last.clone_from(batch)))
    }
}

impl Feed {
    pub fn new(samples: &Samples, order: Order, steps: Range<u64>) -> Result<Self> {
        let mut cutter = Cutter { samples: samples.clone(), order, steps, rows: None, last: Vec::new() };
        if samples.is_loaded() {
            return Ok(Self(Supply::Here(Box::new(cutter))));
        }
        // The thread ends when the feed is dropped.
        let (sender, receiver) = sync_channel(AHEAD);
        let thread = std::thread::Builder::new().spawn(move || cutter.try_for_each(|batch| sender.send(batch)));
        thread.context("cannot start the thread that reads data")?;
        Ok(Self(Supply::Ahead(receiver)))
    }

    /// An error after the last step.
    pub fn next_batch(&mut self) -> Result<Vec<Tensor>> {
        let batch = match &mut self.0 {
            Supply::Here(cutter) => cutter.next(),
            Supply::Ahead(receiver) => receiver.recv().ok(),
        };
        batch.context("reading the data has stopped")?
    }
}
