//! Sums among the ranks' GPUs by NCCL, which takes nothing through the host.
//!
//! NCCL waits without end for a rank that has failed. So it is only ever called after a round of the
//! [protocol](crate::link), and the ranks hold further rounds while they wait for it. All of them
//! therefore come to the same outcome: a result, or the same *reason* why there is none.

mod library;
#[cfg(all(test, unix))]
mod tests;
mod worker;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use qat_runtime::accelerator::{CudaGpu, Loan};
use serde::{Deserialize, Serialize};

use crate::group::Group;
use library::{Communicator, Library};
use worker::{Progress, Worker};

/// The environment variable that keeps NCCL out if it is 0.
const SWITCH: &str = "QAT_NCCL";
/// How long a rank waits for NCCL before it asks how the others fare.
const ROUND_INTERVAL: Duration = Duration::from_millis(100);
/// How long NCCL may take for anything, given that all ranks have begun it.
const TIME_LIMIT: Duration = Duration::from_secs(300);

/// The ranks' GPUs, joined by NCCL.
pub struct Nccl {
    /// The thread that calls NCCL, or the reason why NCCL has been given up.
    worker: Result<Worker, String>,
    time_limit: Duration,
}

/// What a rank brings to NCCL.
#[derive(Serialize, Deserialize)]
struct Offer {
    version: String,
    /// The UUID of its GPU.
    gpu: String,
}

impl Nccl {
    /// Joins the ranks' GPUs, if every rank has one of its own, and the same NCCL. Otherwise it gives
    /// the reason. Every rank must call it.
    pub fn join(group: &Group, gpu: Result<Box<dyn CudaGpu>>) -> Result<Result<Self, String>> {
        Self::join_within(TIME_LIMIT, group, gpu)
    }

    fn join_within(
        time_limit: Duration,
        group: &Group,
        gpu: Result<Box<dyn CudaGpu>>,
    ) -> Result<Result<Self, String>> {
        let (offer, own) = match gpu.and_then(load) {
            Ok((offer, library, gpu)) => (Ok(offer), Some((library, gpu))),
            Err(error) => (Err(format!("{error:#}")), None),
        };
        let offers = group.gather("looks for NCCL", offer)?;
        if let Err(reason) = check_offers(offers) {
            return Ok(Err(reason));
        }
        let (library, gpu) = own.context("the ranks disagree about NCCL")?;
        let new_id = || Ok(library.new_id().map_err(|error| format!("{error:#}")));
        let id = match group.run_on_root("starts NCCL", new_id)? {
            Ok(id) => id,
            Err(reason) => return Ok(Err(reason)),
        };
        let rank = group.rank();
        let size = group.size();
        let worker = Worker::start(move || Communicator::new(library, gpu, &id, rank, size))?;
        let outcome = watch(group, &worker, time_limit)?;
        Ok(outcome.map(|()| Self {
            worker: Ok(worker),
            time_limit,
        }))
    }

    /// Replaces each float of a loan by its sum over the ranks, and waits for that. Every rank must
    /// call it. Once it has given a reason, the floats may be anything, and it gives no other result.
    pub fn sum(&mut self, group: &Group, loan: Box<dyn Loan>) -> Result<Result<(), String>> {
        let worker = match &self.worker {
            Ok(worker) => worker,
            Err(reason) => return Ok(Err(reason.clone())),
        };
        // NCCL does not check that the ranks' buffers are alike.
        let lengths = Vec::from_iter(loan.spans().into_iter().map(|(_, length)| length));
        let topic = format!("adds up {lengths:?} numbers on its GPU");
        group.start(move |link| link.gather(&topic, &())).wait()?;

        worker.start_sum(loan);
        let outcome = watch(group, worker, self.time_limit);
        match &outcome {
            Ok(Ok(())) => {}
            Ok(Err(reason)) => self.worker = Err(reason.clone()),
            Err(error) => self.worker = Err(format!("{error:#}")),
        }
        outcome
    }
}

/// Loads the first copy of NCCL that can be loaded.
fn load(gpu: Box<dyn CudaGpu>) -> Result<(Offer, Library, Box<dyn CudaGpu>)> {
    let is_off = std::env::var_os(SWITCH).is_some_and(|value| value == "0");
    ensure!(!is_off, "{SWITCH} is 0");
    let mut found = Err(anyhow::anyhow!(
        "NCCL is not installed; pip install nvidia-nccl-cu12"
    ));
    for file in gpu.nccl_files() {
        found = Library::open(&file).with_context(|| format!("cannot load {}", file.display()));
        if found.is_ok() {
            break;
        }
    }
    let library = found?;
    let offer = Offer {
        version: library.version()?,
        gpu: gpu.uuid()?,
    };
    Ok((offer, library, gpu))
}

/// Gives the reason why ranks with these offers cannot use NCCL, if there is one.
fn check_offers(offers: Vec<Result<Offer, String>>) -> Result<(), String> {
    let mut earlier: Vec<Offer> = Vec::new();
    for (rank, offer) in offers.into_iter().enumerate() {
        let offer = offer.map_err(|reason| format!("rank {rank}: {reason}"))?;
        if let Some(other) = earlier.iter().position(|other| other.gpu == offer.gpu) {
            return Err(format!("ranks {other} and {rank} share a GPU"));
        }
        if let Some(first) = earlier.first().filter(|own| own.version != offer.version) {
            return Err(format!(
                "rank 0 has NCCL {}, but rank {rank} has {}",
                first.version, offer.version
            ));
        }
        earlier.push(offer);
    }
    Ok(())
}

/// Waits until every rank's worker has done its task, or gives the reason why one has not.
fn watch(group: &Group, worker: &Worker, time_limit: Duration) -> Result<Result<(), String>> {
    let began = Instant::now();
    let mut own = Progress::Busy;
    loop {
        if own == Progress::Busy {
            own = worker.wait(ROUND_INTERVAL);
        }
        if own == Progress::Busy && began.elapsed() > time_limit {
            own = Progress::Failed(format!("NCCL has been stuck for {time_limit:?}"));
        }
        let all = group.gather("waits for NCCL", own.clone())?;
        for (rank, progress) in all.iter().enumerate() {
            if let Progress::Failed(reason) = progress {
                return Ok(Err(format!("rank {rank}: {reason}")));
            }
        }
        if !all.contains(&Progress::Busy) {
            return Ok(Ok(()));
        }
    }
}
