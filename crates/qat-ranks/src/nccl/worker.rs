//! The thread that makes a rank's calls to NCCL. Those block if another rank has failed, and the rank
//! must stay free to hear of that.

use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::Duration;

use anyhow::{Context, Result};
use qat_runtime::accelerator::Loan;
use serde::{Deserialize, Serialize};

use super::library::Communicator;

/// How long the thread sleeps between two looks at a sum.
const POLL: Duration = Duration::from_micros(20);
/// How long a rank waits for the thread to end. One that is stuck in NCCL is then left behind.
const PATIENCE_AT_END: Duration = Duration::from_secs(2);

/// How far a rank is with the task that it was given last.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Progress {
    Busy,
    Done,
    Failed(String),
}

/// A handle on the thread. Dropping it aborts what the thread does.
pub struct Worker {
    sums: Option<Sender<Box<dyn Loan>>>,
    outcomes: Receiver<Result<()>>,
}

impl Worker {
    /// Starts the thread, whose first task is to `connect`.
    pub fn start(connect: impl FnOnce() -> Result<Communicator> + Send + 'static) -> Result<Self> {
        let (sums, queue) = channel();
        let (report, outcomes) = channel();
        let work = move || {
            if let Err(error) = connect().and_then(|own| serve(own, &queue, &report)) {
                _ = report.send(Err(error));
            }
        };
        let thread = std::thread::Builder::new().spawn(work);
        thread.context("cannot start the thread that calls NCCL")?;
        Ok(Self {
            sums: Some(sums),
            outcomes,
        })
    }

    /// Gives it the task to sum a loan over the ranks.
    pub fn start_sum(&self, loan: Box<dyn Loan>) {
        if let Some(sums) = &self.sums {
            // If the thread has ended, waiting tells of it.
            _ = sums.send(loan);
        }
    }

    /// Waits at most so long for the end of its task.
    pub fn wait(&self, time: Duration) -> Progress {
        match self.outcomes.recv_timeout(time) {
            Ok(Ok(())) => Progress::Done,
            Ok(Err(error)) => Progress::Failed(format!("{error:#}")),
            Err(RecvTimeoutError::Timeout) => Progress::Busy,
            Err(RecvTimeoutError::Disconnected) => Progress::Failed("NCCL has stopped".into()),
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.sums = None;
        // The process may end next, and NCCL should be done with the driver by then.
        while self.outcomes.recv_timeout(PATIENCE_AT_END).is_ok() {}
    }
}

/// Does one sum after another, until one fails or the queue is closed.
fn serve(
    mut communicator: Communicator,
    queue: &Receiver<Box<dyn Loan>>,
    report: &Sender<Result<()>>,
) -> Result<()> {
    _ = report.send(Ok(()));
    for loan in queue {
        communicator.start_sum(loan)?;
        while !communicator.has_summed()? {
            // No task comes before this one has ended, so this only sleeps or finds the queue closed.
            if let Err(RecvTimeoutError::Disconnected) = queue.recv_timeout(POLL) {
                return Ok(());
            }
        }
        _ = report.send(Ok(()));
    }
    Ok(())
}
