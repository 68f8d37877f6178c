//! The ranks of a job, as one of them sees them.

use std::collections::BTreeMap;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Mutex, PoisonError};
use std::thread::JoinHandle;

use anyhow::{Context, Result, anyhow, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::link::parse_all;
use crate::machine::Seat;
use crate::{Exchange, Link, Neighbours};

/// `None` ends the thread.
type Job = Option<Box<dyn FnOnce(&mut Link) + Send>>;

/// A thread of its own does all exchanges, in the order in which they were asked for, so work can go on beside them.
/// Every rank must make the same calls. A topic says what a rank does, as in "rank 2 *adds up scores*".
pub struct Group {
    rank: usize,
    size: usize,
    neighbours: Neighbours,
    jobs: Option<Sender<Job>>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

/// The result of an exchange that has been started.
pub struct Pending<T>(Receiver<Result<T>>);

impl<T> Pending<T> {
    pub fn wait(self) -> Result<T> {
        self.0.recv().context("the exchange with the other ranks has ended")?
    }
}

impl Group {
    /// A process that works by itself.
    pub fn alone() -> &'static Self {
        static ALONE: Group =
            Group { rank: 0, size: 1, neighbours: Neighbours::NONE, jobs: None, thread: Mutex::new(None) };
        &ALONE
    }

    /// `connect` runs on the thread that then owns the exchange.
    #[cfg_attr(not(feature = "mpi"), allow(dead_code))]
    pub(crate) fn new(connect: impl FnOnce() -> Result<(Box<dyn Exchange>, Seat)> + Send + 'static) -> Result<Self> {
        let ((jobs, queue), (joined, outcome)) = (channel::<Job>(), channel());
        let serve = move || {
            let meet = |(exchange, seat)| {
                let mut link = Link::new(exchange);
                let neighbours = Neighbours::of(link.place().0, &link.gather("starts", &seat)?);
                Ok((link, neighbours))
            };
            match connect().and_then(meet) {
                Ok((mut link, neighbours)) => {
                    _ = joined.send(Ok((link.place(), neighbours)));
                    queue.iter().map_while(|job| job).for_each(|job| job(&mut link));
                    link.leave();
                }
                Err(error) => _ = joined.send(Err(error)),
            }
        };
        let thread = std::thread::Builder::new().spawn(serve).context("cannot start the thread that exchanges")?;
        let ((rank, size), neighbours) = Pending(outcome).wait()?;
        Ok(Self { rank, size, neighbours, jobs: Some(jobs), thread: Mutex::new(Some(thread)) })
    }

    /// Tells the other ranks, and closes the exchange.
    #[cfg_attr(not(feature = "mpi"), allow(dead_code))]
    pub(crate) fn leave(&self) {
        self.jobs.iter().for_each(|jobs| _ = jobs.send(None));
        _ = self.thread.lock().unwrap_or_else(PoisonError::into_inner).take().map(JoinHandle::join);
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// Rank 0, which alone writes files.
    pub fn is_lead(&self) -> bool {
        self.rank == 0
    }

    pub fn is_alone(&self) -> bool {
        self.jobs.is_none()
    }

    pub fn neighbours(&self) -> Neighbours {
        self.neighbours
    }

    /// Returns at once. For a process that is alone, waiting gives an error.
    pub fn start<T: Send + 'static>(&self, job: impl FnOnce(&mut Link) -> Result<T> + Send + 'static) -> Pending<T> {
        let (result, pending) = channel();
        if let Some(jobs) = &self.jobs {
            _ = jobs.send(Some(Box::new(move |link| _ = result.send(job(link)))));
        }
        Pending(pending)
    }

    /// Returns once all ranks have done the work. If it fails on one, it fails on all, with the same message, and the
    /// others stop at their next exchange. After that, the group can be used again.
    pub fn together<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.is_alone() {
            return work();
        }
        self.start(|link| {
            link.open_section();
            Ok(())
        });
        let outcome = work();
        let error = outcome.as_ref().err().map(|error| format!("{error:#}"));
        self.start(|link| link.close_section(error)).wait().and(outcome)
    }

    /// Every rank's value, by rank. JSON carries it, so its numbers must be finite.
    pub fn gather<T: Serialize + DeserializeOwned>(&self, topic: &'static str, own: T) -> Result<Vec<T>> {
        if self.is_alone() {
            return Ok(vec![own]);
        }
        let bytes = serde_json::to_vec(&own)?;
        parse_all(topic, &self.start(move |link| link.gather_bytes(topic, &bytes)).wait()?)
    }

    /// Whether it holds on any rank.
    pub fn any(&self, topic: &'static str, holds: bool) -> Result<bool> {
        Ok(if self.is_alone() { holds } else { self.gather(topic, holds)?.contains(&true) })
    }

    /// Only rank 0 does the work, and all get its result.
    pub fn led<T: Serialize + DeserializeOwned>(
        &self,
        topic: &'static str,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let own = self.is_lead().then(work).transpose()?;
        let sent = self.send_from_lead(topic, || Ok(serde_json::to_vec(&own)?))?;
        own.map_or_else(|| Ok(parse_all(topic, sent.as_slice())?.remove(0)), Ok)
    }

    /// The other ranks get rank 0's bytes, and rank 0 gets `None`. It makes them only if there are others.
    pub fn send_from_lead(
        &self,
        topic: &'static str,
        bytes: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<Option<Vec<u8>>> {
        if self.is_alone() {
            return Ok(None);
        }
        let own = if self.is_lead() { bytes()? } else { Vec::new() };
        let received = self.start(move |link| link.broadcast(topic, &own)).wait()?;
        Ok((!self.is_lead()).then_some(received))
    }

    /// Names the first of these facts in which a rank differs from rank 0. They are worked out only if there are others.
    pub fn ensure_same(&self, facts: impl FnOnce() -> Result<BTreeMap<String, String>>) -> Result<()> {
        if self.is_alone() {
            return Ok(());
        }
        let all = self.gather("compares its settings", facts()?)?;
        for (rank, facts) in all.iter().enumerate() {
            let differs = |(name, first): &(&String, &String)| facts.get(*name) != Some(first);
            if let Some((name, first)) = all[0].iter().find(differs) {
                let own = facts.get(name).ok_or_else(|| anyhow!("rank {rank} runs another version of qat"))?;
                bail!(
                    "{name} is {first} on rank 0, but {own} on rank {rank}; start every rank with the same command \
                     and files"
                );
            }
        }
        Ok(())
    }
}
