//! Averages a step's gradients over the ranks, in buckets that leave as soon as they are full.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use qat_graph::Tensor;
use qat_ranks::{Group, Link, Pending};
use qat_runtime::{Buffer, StepLoss};

/// Smaller buckets wait for the network's latency more often, and larger ones start later.
const BUCKET_FLOATS: usize = 1 << 20;

/// The same on every rank, as it follows from the graph alone.
pub struct Buckets {
    /// The parameters with their shapes, in the order in which the backward pass finishes them.
    parameters: Vec<(String, Vec<usize>)>,
    positions: HashMap<String, usize>,
    ranges: Vec<Range<usize>>,
    /// What is sent and what comes back. Fresh memory would cost more than the exchange.
    scratch: Arc<Mutex<[Vec<f32>; 2]>>,
}

/// One step's way through the buckets.
pub struct Averaging<'a> {
    buckets: &'a Buckets,
    ranks: &'a Group,
    /// Nothing leaves before it is known.
    loss: Option<StepLoss>,
    waiting: Vec<Option<Buffer>>,
    sent: Vec<Pending<(Vec<Buffer>, StepLoss)>>,
}

impl Buckets {
    pub fn new(parameters: Vec<(String, Vec<usize>)>) -> Self {
        let (mut ranges, mut start, mut floats) = (Vec::new(), 0, 0);
        for (position, (_, shape)) in parameters.iter().enumerate() {
            floats += shape.iter().product::<usize>();
            if floats >= BUCKET_FLOATS || position + 1 == parameters.len() {
                ranges.push(start..position + 1);
                (start, floats) = (position + 1, 0);
            }
        }
        let positions = parameters.iter().enumerate().map(|(position, (name, _))| (name.clone(), position)).collect();
        Self { parameters, positions, ranges, scratch: Arc::default() }
    }

    pub fn order(&self) -> impl Iterator<Item = &str> {
        self.parameters.iter().map(|(name, _)| name.as_str())
    }

    pub fn begin<'a>(&'a self, ranks: &'a Group) -> Averaging<'a> {
        Averaging { buckets: self, ranks, loss: None, waiting: vec![None; self.parameters.len()], sent: Vec::new() }
    }
}

impl Averaging<'_> {
    /// This rank's own.
    pub fn set_loss(&mut self, loss: StepLoss) {
        self.loss = Some(loss);
        self.send_full();
    }

    /// The gradient of this rank's mean loss.
    pub fn add(&mut self, parameter: &str, gradient: Buffer) {
        self.waiting[self.buckets.positions[parameter]] = Some(gradient);
        self.send_full();
    }

    /// For a rank with no samples.
    pub fn add_nothing(&mut self) {
        self.set_loss(StepLoss { loss: 0.0, terms: 0 });
        for (name, shape) in &self.buckets.parameters {
            self.add(name, Tensor::zeros(qat_graph::DType::Float32, shape).into());
        }
    }

    fn send_full(&mut self) {
        while let (Some(loss), Some(range)) = (self.loss, self.buckets.ranges.get(self.sent.len()))
            && self.waiting[range.clone()].iter().all(Option::is_some)
        {
            let gradients = self.waiting[range.clone()].iter_mut().filter_map(Option::take).collect();
            let scratch = Arc::clone(&self.buckets.scratch);
            self.sent.push(self.ranks.start(move |link| {
                average(link, gradients, loss, &mut scratch.lock().unwrap_or_else(PoisonError::into_inner))
            }));
        }
    }

    /// Waits for the loss and the gradients of the whole batch.
    pub fn finish(self) -> Result<(StepLoss, HashMap<String, Buffer>)> {
        let (mut gradients, mut whole) = (Vec::new(), None);
        for bucket in self.sent {
            let (own, loss) = bucket.wait()?;
            gradients.extend(own);
            whole = Some(loss);
        }
        let whole = whole.filter(|_| gradients.len() == self.buckets.parameters.len());
        let names = self.buckets.parameters.iter().map(|(name, _)| name.clone());
        Ok((
            whole.context("the training graph left out a gradient; run qat-gen again")?,
            names.zip(gradients).collect(),
        ))
    }
}

/// Each rank counts as much as it has loss terms. The loss travels with the gradients.
fn average(
    link: &mut Link,
    mut gradients: Vec<Buffer>,
    own: StepLoss,
    [sent, sums]: &mut [Vec<f32>; 2],
) -> Result<(Vec<Buffer>, StepLoss)> {
    let weight = own.terms as f32;
    sent.clear();
    for gradient in &mut gradients {
        sent.extend(gradient.floats_mut()?.iter().map(|value| value * weight));
    }
    sent.push(own.loss * weight);
    sums.resize(sent.len().max(sums.len()), 0.0);
    let terms = link.sum(own.terms, sent, &mut sums[..sent.len()])?;

    let (factor, mut rest) = (1.0 / terms.max(1) as f32, &sums[..]);
    for gradient in &mut gradients {
        let values = gradient.floats_mut()?;
        values.iter_mut().zip(rest).for_each(|(value, sum)| *value = sum * factor);
        rest = &rest[values.len()..];
    }
    Ok((gradients, StepLoss { loss: rest[0] * factor, terms }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_closes_once_it_is_full_and_the_last_takes_the_rest() {
        let sizes = [10, BUCKET_FLOATS - 10, 3 * BUCKET_FLOATS, 5, 5];
        let buckets = Buckets::new(sizes.iter().enumerate().map(|(at, &size)| (at.to_string(), vec![size])).collect());
        assert_eq!(buckets.ranges, [0..2, 2..3, 3..5]);
    }
}
