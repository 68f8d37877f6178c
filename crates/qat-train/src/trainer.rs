//! The one training step: a batch, forward and backward, the loss log, and the update.

use std::ops::Range;

use anyhow::{Error, Result};
use qat_data::{Feed, Order, Samples, Share};
use qat_ranks::Group;
use qat_runtime::{Device, LossLog, StepLoss};
use qat_store::{Checkpoint, Folder};

use crate::module::{Module, Sharing};
use crate::optimizer::Optimizer;
use crate::state::SharedState;

/// A module and its optimizer, on the ranks of a job.
pub struct Trainer {
    /// The module, whose state starts as the folder's initial checkpoint.
    pub module: Module,
    /// The ranks that share each batch.
    pub ranks: &'static Group,
    pub(crate) optimizer: Optimizer,
    /// Collects the steps' losses on the device, so that the host need not wait for each.
    pub(crate) losses: Box<dyn LossLog>,
    /// `None` for a process that is alone.
    sharing: Option<Sharing>,
}

impl Trainer {
    /// Prepares a folder's graphs for this rank's device.
    pub fn new(folder: Folder, device: &Device, ranks: &'static Group) -> Result<Self> {
        let initial = folder.load_initial()?;
        Self::starting_from(initial, folder, device, ranks)
    }

    /// Does what [`Trainer::new`] does, for a caller that has read the initial checkpoint.
    pub fn starting_from(
        initial: Checkpoint,
        folder: Folder,
        device: &Device,
        ranks: &'static Group,
    ) -> Result<Self> {
        let (device, losses) = device.with_loss_log();
        let state = SharedState::new(initial);
        let mut module = Module::open(folder, &state, &device)?;
        module.ensure_has_loss()?;
        let sharing = if ranks.is_alone() {
            None
        } else {
            Some(module.prepare_sharing()?)
        };
        Ok(Self {
            optimizer: Optimizer::new(&module)?,
            module,
            losses,
            ranks,
            sharing,
        })
    }

    /// Returns the same order of samples, of which this rank reads its share.
    pub(crate) fn share_of(&self, order: Order) -> Result<Order> {
        if !self.ranks.is_alone() {
            self.module
                .check_shareable(self.ranks.size(), order.batch_size)?;
        }
        Ok(Order {
            share: Share {
                index: self.ranks.rank(),
                readers: self.ranks.size(),
            },
            ..order
        })
    }

    /// Starts to feed these steps.
    pub(crate) fn feed(&self, samples: &Samples, order: Order, steps: Range<u64>) -> Result<Feed> {
        match self.sharing {
            // This thread waits for the GPU in each step, so the GPU would wait while it gathers a batch.
            Some(Sharing::Gpu(_)) => Feed::ahead(samples, order, steps),
            _ => Feed::new(samples, order, steps),
        }
    }

    /// Tells the user why the steps so far were slower than the devices allow.
    pub(crate) fn notices(&self) -> Vec<String> {
        let mut notices = Vec::from_iter(self.module.device.capture_notice());
        if let Some(Sharing::Gpu(exchange)) = &self.sharing {
            notices.extend(exchange.notice());
        }
        notices
    }

    /// Starts one whole step on the feed's next batch.
    ///
    /// It does not wait for a GPU, so the next batch is gathered while that works. An error may
    /// therefore show only in the loss log.
    pub(crate) fn start_step(&mut self, feed: &mut Feed) -> Result<()> {
        let batch = feed.next_batch()?;
        self.module.device.clone().install(|| {
            let pending = match &mut self.sharing {
                Some(sharing) => self
                    .module
                    .start_shared_gradients(&batch, sharing, self.ranks)?,
                None => self.module.start_gradients(&batch)?,
            };
            self.losses.add(pending.loss, pending.terms)?;
            self.optimizer.start_update()
        })
    }

    /// Waits for the steps that have started, and returns their losses.
    ///
    /// `start_error` is why a further step did not start. An earlier step's error goes before it.
    pub(crate) fn wait(&mut self, start_error: Option<Error>) -> Result<Vec<StepLoss>> {
        let (losses, error) = self.losses.take();
        error.or(start_error).map_or(Ok(losses), Err)
    }
}
