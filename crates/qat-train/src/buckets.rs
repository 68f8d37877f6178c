//! Averages a step's gradients over ranks on CPUs, in buckets that leave as soon as they are full.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Result, bail};
use qat_graph::Tensor;
use qat_ranks::{Group, Link, Pending};
use qat_runtime::{Buffer, StepLoss};

/// Smaller buckets wait for the network's latency more often, and larger ones start later.
const BUCKET_FLOATS: usize = 1 << 20;

/// The parameters, divided into buckets whose gradients are sent together.
///
/// The division is the same on every rank, as it follows from the graph alone.
pub struct Buckets {
    /// The parameters with their shapes, in the order in which the backward pass finishes them.
    parameters: Vec<(String, Vec<usize>)>,
    /// The position of each parameter in that order.
    positions: HashMap<String, usize>,
    /// The positions that each bucket covers.
    ranges: Vec<Range<usize>>,
    /// What is sent and what comes back. Fresh memory would cost more than the exchange.
    scratch: Arc<Mutex<[Vec<f32>; 2]>>,
}

/// The exchange of one step's gradients, while it is under way.
pub struct AllReduce<'a> {
    buckets: &'a Buckets,
    ranks: &'a Group,
    /// This rank's loss. Nothing leaves before it is known.
    loss: Option<StepLoss>,
    /// The gradients whose bucket is not full yet, by position.
    waiting: Vec<Option<Buffer>>,
    sent: Vec<Pending<(Vec<Buffer>, StepLoss)>>,
}

impl Buckets {
    /// Divides these parameters, which come with their shapes and in the order of their gradients.
    pub fn new(parameters: Vec<(String, Vec<usize>)>) -> Self {
        let mut ranges = Vec::new();
        let mut start = 0;
        let mut floats = 0;
        for (position, (_, shape)) in parameters.iter().enumerate() {
            floats += shape.iter().product::<usize>();
            if floats >= BUCKET_FLOATS || position + 1 == parameters.len() {
                ranges.push(start..position + 1);
                start = position + 1;
                floats = 0;
            }
        }
        let positions = parameters
            .iter()
            .enumerate()
            .map(|(position, (name, _))| (name.clone(), position))
            .collect();
        Self {
            parameters,
            positions,
            ranges,
            scratch: Arc::default(),
        }
    }

    /// Returns the parameters' names, in the order in which their gradients are sent.
    pub fn order(&self) -> impl Iterator<Item = &str> {
        self.parameters.iter().map(|(name, _)| name.as_str())
    }

    /// Begins the exchange of one step.
    pub fn begin<'a>(&'a self, ranks: &'a Group) -> AllReduce<'a> {
        AllReduce {
            buckets: self,
            ranks,
            loss: None,
            waiting: vec![None; self.parameters.len()],
            sent: Vec::new(),
        }
    }
}

impl AllReduce<'_> {
    /// Gives the loss of this rank's share of the batch.
    pub fn set_loss(&mut self, loss: StepLoss) {
        self.loss = Some(loss);
        self.send_full();
    }

    /// Gives a parameter's gradient of this rank's mean loss.
    pub fn add(&mut self, parameter: &str, gradient: Buffer) {
        self.waiting[self.buckets.positions[parameter]] = Some(gradient);
        self.send_full();
    }

    /// Gives zeros for everything, as a rank with no samples must.
    pub fn add_nothing(&mut self) {
        self.set_loss(StepLoss::NONE);
        for (name, shape) in &self.buckets.parameters {
            self.add(name, Tensor::zeros(qat_graph::DType::Float32, shape).into());
        }
    }

    /// Sends the next buckets, as far as they are full.
    fn send_full(&mut self) {
        while let (Some(loss), Some(range)) = (self.loss, self.buckets.ranges.get(self.sent.len()))
            && self.waiting[range.clone()].iter().all(Option::is_some)
        {
            let gradients = self.waiting[range.clone()]
                .iter_mut()
                .filter_map(Option::take)
                .collect();
            let scratch = Arc::clone(&self.buckets.scratch);
            self.sent.push(self.ranks.start(move |link| {
                average(
                    link,
                    gradients,
                    loss,
                    &mut scratch.lock().unwrap_or_else(PoisonError::into_inner),
                )
            }));
        }
    }

    /// Waits for the loss and the gradients of the whole batch.
    pub fn finish(self) -> Result<(StepLoss, HashMap<String, Buffer>)> {
        let mut gradients = Vec::new();
        let mut whole_loss = None;
        for bucket in self.sent {
            let (own, loss) = bucket.wait()?;
            gradients.extend(own);
            whole_loss = Some(loss);
        }
        match whole_loss {
            Some(loss) if gradients.len() == self.buckets.parameters.len() => Ok((
                loss,
                self.buckets
                    .order()
                    .map(str::to_owned)
                    .zip(gradients)
                    .collect(),
            )),
            _ => bail!("the training graph left out a gradient; run qat-gen again"),
        }
    }
}

/// Averages one bucket over the ranks, each of which counts as much as it has loss terms.
///
/// The loss travels as the last number, after the gradients.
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

    let factor = 1.0 / terms.max(1) as f32;
    let mut rest = &sums[..];
    for gradient in &mut gradients {
        let values = gradient.floats_mut()?;
        for (value, sum) in values.iter_mut().zip(rest) {
            *value = sum * factor;
        }
        rest = &rest[values.len()..];
    }
    Ok((
        gradients,
        StepLoss {
            loss: rest[0] * factor,
            terms,
        },
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_closes_once_it_is_full_and_the_last_takes_the_rest() {
        let sizes = [10, BUCKET_FLOATS - 10, 3 * BUCKET_FLOATS, 5, 5];
        let buckets = Buckets::new(
            sizes
                .iter()
                .enumerate()
                .map(|(at, &size)| (at.to_string(), vec![size]))
                .collect(),
        );
        assert_eq!(buckets.ranges, [0..2, 2..3, 3..5]);
    }
}
