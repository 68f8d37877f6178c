//! The batches of a run, in an order that follows from the step alone, so that a run can go on from
//! any step.

use std::ops::Range;
use std::sync::mpsc::sync_channel;

use anyhow::{Context, Result};
use qat_base::{ErrorKind, WithKind};
use qat_graph::Tensor;

use crate::column::Augmentation;
use crate::part::Part;
use crate::samples::Samples;
use crate::shuffle::shuffled;

/// How many batches wait, beside the one that is being made.
const AHEAD: usize = 2;

/// One of several readers that divide each batch among them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share {
    /// This reader's number, from 0.
    pub index: usize,
    /// The number of readers.
    pub readers: usize,
}

impl Share {
    /// The share of a reader that is alone.
    pub const WHOLE: Self = Self {
        index: 0,
        readers: 1,
    };

    /// Returns this reader's part of a batch, which may be empty. The first readers take what does
    /// not divide evenly.
    pub fn of(self, places: Range<usize>) -> Range<usize> {
        let start = |index: usize| {
            places.start
                + index * (places.len() / self.readers)
                + index.min(places.len() % self.readers)
        };
        start(self.index)..start(self.index + 1)
    }
}

/// Which samples each step of a run takes.
#[derive(Clone, Copy, Debug)]
pub struct Order {
    /// The number of samples, which is not 0.
    pub count: usize,
    /// The number of samples in a whole batch, which is not 0.
    pub batch_size: usize,
    /// The seed of the shuffling and the augmentation.
    pub seed: u64,
    /// Whether each epoch has a random order of its own.
    pub shuffles: bool,
    /// Whether images are flipped and cropped at random, if their options ask for it.
    pub augments: bool,
    /// The part of each batch that this reader takes. An empty one has no parts.
    pub share: Share,
}

impl Order {
    /// Returns the file's own order, for scoring.
    pub fn plain(count: usize, batch_size: usize) -> Self {
        Self {
            count,
            batch_size,
            seed: 0,
            shuffles: false,
            augments: false,
            share: Share::WHOLE,
        }
    }

    /// Returns the samples of an epoch, in its order.
    pub fn rows_of_epoch(&self, epoch: u64) -> Vec<usize> {
        if self.shuffles {
            shuffled(self.count, self.seed, epoch)
        } else {
            (0..self.count).collect()
        }
    }

    /// Returns the number of batches in an epoch, of which the last may be short.
    pub fn steps_per_epoch(&self) -> u64 {
        self.count.div_ceil(self.batch_size) as u64
    }

    /// Returns the epoch of a step, and its batch's places in that epoch. All count from 0.
    pub fn position(&self, step: u64) -> (u64, Range<usize>) {
        let start = (step % self.steps_per_epoch()) as usize * self.batch_size;
        (
            step / self.steps_per_epoch(),
            start..self.count.min(start.saturating_add(self.batch_size)),
        )
    }

    /// Returns the samples of a step's whole batch.
    pub fn rows_of(&self, step: u64) -> Vec<usize> {
        let (epoch, places) = self.position(step);
        if self.shuffles {
            shuffled(self.count, self.seed, epoch)[places].to_vec()
        } else {
            places.collect()
        }
    }

    /// Returns this reader's share of the samples that the first so many steps take, in the file's
    /// order.
    pub fn rows_within(&self, steps: u64) -> Vec<usize> {
        let taken = usize::try_from(steps)
            .unwrap_or(usize::MAX)
            .saturating_mul(self.batch_size)
            .min(self.count);
        let mut rows = self.rows_of_epoch(0);
        rows.truncate(taken);
        rows.sort_unstable();
        rows[self.share.of(0..taken)].to_vec()
    }
}

/// The batches of some steps, one after another. Data that must be read or decoded is made ready on
/// other threads while the step before runs.
pub struct Feed(Box<dyn Iterator<Item = Result<Vec<Part>>> + Send>);

/// Cuts samples into the batches of some steps.
struct Batcher {
    samples: Samples,
    order: Order,
    steps: Range<u64>,
    /// An epoch, and its rows.
    rows: Option<(u64, Vec<usize>)>,
    /// The last batch, whose memory the next takes over.
    last: Vec<Tensor>,
}

impl Iterator for Batcher {
    type Item = Result<Vec<Part>>;

    fn next(&mut self) -> Option<Self::Item> {
        let order = self.order;
        let (epoch, places) = order.position(self.steps.next()?);
        let own_places = order.share.of(places.clone());
        if own_places.is_empty() {
            return Some(Ok(Vec::new()));
        }
        if order.shuffles && self.rows.as_ref().is_some_and(|(known, _)| *known != epoch) {
            self.rows = None;
        }
        let (_, rows) = self
            .rows
            .get_or_insert_with(|| (epoch, order.rows_of_epoch(epoch)));
        let augmentation = order.augments.then_some(Augmentation {
            seed: order.seed,
            epoch,
        });
        let earlier = std::mem::take(&mut self.last);
        let batch =
            self.samples
                .next_batch(&rows[own_places], &rows[places], augmentation, earlier);
        if let Ok([only]) = batch.as_deref() {
            self.last.clone_from(&only.tensors);
        }
        Some(batch)
    }
}

impl Batcher {
    fn new(samples: &Samples, order: Order, steps: Range<u64>) -> Self {
        Self {
            samples: samples.clone(),
            order,
            steps,
            rows: None,
            last: Vec::new(),
        }
    }
}

impl Feed {
    /// Starts to feed these steps.
    pub fn new(samples: &Samples, order: Order, steps: Range<u64>) -> Result<Self> {
        Self::of(samples, Batcher::new(samples, order, steps))
    }

    /// Does what [`Feed::new`] does, on another thread even if a batch is only a copy of memory.
    pub fn ahead(samples: &Samples, order: Order, steps: Range<u64>) -> Result<Self> {
        Self::on_thread(Batcher::new(samples, order, steps))
    }

    /// Starts to feed a batch for each of these lists of rows, as [`Samples::parts`] makes it.
    pub fn of_rows(
        samples: &Samples,
        batches: impl Iterator<Item = Vec<usize>> + Send + 'static,
    ) -> Result<Self> {
        let own = samples.clone();
        Self::of(samples, batches.map(move |rows| own.parts(&rows)))
    }

    fn of(
        samples: &Samples,
        batches: impl Iterator<Item = Result<Vec<Part>>> + Send + 'static,
    ) -> Result<Self> {
        if samples.is_loaded() {
            Ok(Self(Box::new(batches)))
        } else {
            Self::on_thread(batches)
        }
    }

    /// Has another thread make the batches in advance. It ends when the feed is dropped.
    fn on_thread(
        mut batches: impl Iterator<Item = Result<Vec<Part>>> + Send + 'static,
    ) -> Result<Self> {
        let (sender, receiver) = sync_channel(AHEAD);
        let thread = std::thread::Builder::new()
            .spawn(move || batches.try_for_each(|batch| sender.send(batch)));
        thread.context("cannot start the thread that reads data")?;
        Ok(Self(Box::new(receiver.into_iter())))
    }

    /// Returns the next step's batch. After the last step it is an error.
    pub fn next_batch(&mut self) -> Result<Vec<Part>> {
        self.0
            .next()
            .context("reading the data has stopped")
            .with_kind(ErrorKind::InvalidData)?
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{RecvTimeoutError, channel};
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_few_batches_are_made_before_they_are_asked_for() {
        let (started, starts) = channel();
        let batches = (0..).map(move |number| {
            _ = started.send(number);
            Ok(Vec::new())
        });
        let mut feed = Feed::on_thread(batches).unwrap();
        let long = Duration::from_secs(60);
        for number in 0..=AHEAD {
            assert_eq!(starts.recv_timeout(long), Ok(number));
        }
        let short = Duration::from_millis(50);
        assert_eq!(starts.recv_timeout(short), Err(RecvTimeoutError::Timeout));
        feed.next_batch().unwrap();
        assert_eq!(starts.recv_timeout(long), Ok(AHEAD + 1));
        drop(feed);
        assert_eq!(
            starts.recv_timeout(long),
            Err(RecvTimeoutError::Disconnected)
        );
    }
}
