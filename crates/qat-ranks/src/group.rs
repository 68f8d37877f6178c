//! The ranks of a job, as one of them sees them.

use std::collections::BTreeMap;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Mutex, PoisonError};
use std::thread::JoinHandle;

use anyhow::{Context, Result};
use qat_base::{ErrorKind, WithKind};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::exchange::Exchange;
use crate::link::{Link, parse_all};
use crate::machine::{Neighbours, Seat};

/// What the exchanging thread is asked to do.
enum Command {
    Run(Box<dyn FnOnce(&mut Link) + Send>),
    Leave,
}

/// The ranks of a job.
///
/// A thread of its own does all exchanges, in the order in which they were asked for, so work can
/// go on beside them. Every rank must make the same calls. A `topic` says what a rank does, as in
/// "rank 2 *adds up scores*".
pub struct Group {
    membership: Membership,
    /// The queue of the exchanging thread. A process that is alone has none.
    commands: Option<Sender<Command>>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

/// What a rank learns on joining the others.
struct Membership {
    rank: usize,
    size: usize,
    neighbours: Neighbours,
}

/// The result of an exchange that has been started.
pub struct Pending<T>(Receiver<Result<T>>);

impl<T> Pending<T> {
    /// Blocks until the exchange is done.
    pub fn wait(self) -> Result<T> {
        let received = self
            .0
            .recv()
            .context("the exchange with the other ranks has ended");
        received.flatten().with_kind(ErrorKind::Ranks)
    }
}

impl Group {
    /// Returns the group of a process that works by itself.
    pub fn alone() -> &'static Self {
        static ALONE: Group = Group {
            membership: Membership {
                rank: 0,
                size: 1,
                neighbours: Neighbours::NONE,
            },
            commands: None,
            thread: Mutex::new(None),
        };
        &ALONE
    }

    /// Joins the other ranks. `connect` runs on the thread that then owns the exchange.
    #[cfg_attr(not(feature = "mpi"), allow(dead_code))]
    pub(crate) fn new(
        connect: impl FnOnce() -> Result<(Box<dyn Exchange>, Seat)> + Send + 'static,
    ) -> Result<Self> {
        let (commands, queue) = channel();
        let (joined, outcome) = channel();
        let serve = move || match connect().and_then(|(exchange, seat)| meet(exchange, &seat)) {
            Ok((mut link, membership)) => {
                _ = joined.send(Ok(membership));
                while let Ok(Command::Run(job)) = queue.recv() {
                    job(&mut link);
                }
                link.leave();
            }
            Err(error) => {
                _ = joined.send(Err(error));
            }
        };
        let thread = std::thread::Builder::new()
            .spawn(serve)
            .context("cannot start the thread that exchanges")?;
        let membership = Pending(outcome).wait()?;
        Ok(Self {
            membership,
            commands: Some(commands),
            thread: Mutex::new(Some(thread)),
        })
    }

    /// Tells the other ranks that this one is done, and closes the exchange.
    #[cfg_attr(not(feature = "mpi"), allow(dead_code))]
    pub(crate) fn leave(&self) {
        self.send(Command::Leave);
        if let Some(thread) = self
            .thread
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .take()
        {
            _ = thread.join();
        }
    }

    /// Queues a command. Without a thread to run it, it is dropped, which its [`Pending`] reports.
    fn send(&self, command: Command) {
        if let Some(commands) = &self.commands {
            _ = commands.send(command);
        }
    }

    /// Returns this rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.membership.rank
    }

    /// Returns the number of ranks.
    pub fn size(&self) -> usize {
        self.membership.size
    }

    /// Whether this is rank 0, which alone writes files.
    pub fn is_root(&self) -> bool {
        self.rank() == 0
    }

    /// Whether this process works by itself.
    pub fn is_alone(&self) -> bool {
        self.commands.is_none()
    }

    /// Returns this rank's place among those of its machine.
    pub fn neighbours(&self) -> Neighbours {
        self.membership.neighbours
    }

    /// Starts an exchange, and returns at once. For a process that is alone, waiting gives an
    /// error.
    pub fn start<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Link) -> Result<T> + Send + 'static,
    ) -> Pending<T> {
        let (result, pending) = channel();
        self.send(Command::Run(Box::new(move |link| {
            _ = result.send(job(link));
        })));
        Pending(pending)
    }

    /// Does some work, and returns once all ranks have done it.
    ///
    /// If it fails on one rank, it fails on all with the same message, and the others stop at their
    /// next exchange. After that, the group can be used again. The error keeps its kind and its
    /// causes where it was raised, and has the kind [`ErrorKind::Ranks`] elsewhere, so the ranks
    /// must not choose their next exchange by its kind or type.
    pub fn together<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.is_alone() {
            return work();
        }
        self.start(|link| {
            link.open_section();
            Ok(())
        });
        let outcome = work();
        let own_message = outcome.as_ref().err().map(|error| format!("{error:#}"));
        match (
            self.start(|link| link.close_section(own_message)).wait(),
            outcome,
        ) {
            (Ok(()), outcome) => outcome,
            (Err(shared), Ok(_)) => Err(shared),
            (Err(shared), Err(own)) => Err(own_if_reported(own, shared)),
        }
    }

    /// Returns every rank's value, by rank. JSON carries it, so its numbers must be finite.
    pub fn gather<T: Serialize + DeserializeOwned>(
        &self,
        topic: &'static str,
        own: T,
    ) -> Result<Vec<T>> {
        if self.is_alone() {
            return Ok(vec![own]);
        }
        let bytes = serde_json::to_vec(&own)?;
        let all = self
            .start(move |link| link.gather_bytes(topic, &bytes))
            .wait()?;
        parse_all(topic, &all)
    }

    /// Whether a condition holds on any rank.
    pub fn any(&self, topic: &'static str, holds: bool) -> Result<bool> {
        if self.is_alone() {
            return Ok(holds);
        }
        Ok(self.gather(topic, holds)?.contains(&true))
    }

    /// Does some work on rank 0 only, and returns its result on all ranks.
    pub fn run_on_root<T: Serialize + DeserializeOwned>(
        &self,
        topic: &'static str,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        if self.is_root() {
            let result = work()?;
            self.broadcast_from_root(topic, || Ok(serde_json::to_vec(&result)?))?;
            return Ok(result);
        }
        let received = self.broadcast(topic, Vec::new())?;
        Ok(parse_all(topic, &[received])?.remove(0))
    }

    /// Returns rank 0's bytes on the other ranks, and `None` on rank 0. That calls `bytes` only if
    /// there are others.
    pub fn broadcast_from_root(
        &self,
        topic: &'static str,
        bytes: impl FnOnce() -> Result<Vec<u8>>,
    ) -> Result<Option<Vec<u8>>> {
        if !self.is_root() {
            return self.broadcast(topic, Vec::new()).map(Some);
        }
        if !self.is_alone() {
            self.broadcast(topic, bytes()?)?;
        }
        Ok(None)
    }

    fn broadcast(&self, topic: &'static str, own: Vec<u8>) -> Result<Vec<u8>> {
        self.start(move |link| link.broadcast(topic, &own)).wait()
    }

    /// Fails with the first of these facts in which a rank differs from rank 0. They are worked out
    /// only if there are other ranks.
    pub fn ensure_same(
        &self,
        facts: impl FnOnce() -> Result<BTreeMap<String, String>>,
    ) -> Result<()> {
        if self.is_alone() {
            return Ok(());
        }
        let all = self.gather("compares its settings", facts()?)?;
        for (rank, facts) in all.iter().enumerate() {
            for (name, expected) in &all[0] {
                let message = match facts.get(name) {
                    Some(found) if found == expected => continue,
                    Some(found) => format!(
                        "{name} is {expected} on rank 0, but {found} on rank {rank}; start every \
                         rank with the same command and files"
                    ),
                    None => format!("rank {rank} runs another version of qat"),
                };
                return Err(ErrorKind::Ranks.error(message));
            }
        }
        Ok(())
    }
}

/// Does the first exchange, in which the ranks tell each other where they run.
fn meet(exchange: Box<dyn Exchange>, seat: &Seat) -> Result<(Link, Membership)> {
    let rank = exchange.rank();
    let size = exchange.size();
    let mut link = Link::new(exchange);
    let seats = link.gather("starts", seat)?;
    Ok((
        link,
        Membership {
            rank,
            size,
            neighbours: Neighbours::of(rank, &seats),
        },
    ))
}

/// Returns this rank's own error if that is the one which all ranks report, and else the shared
/// one. Either way, the message is that of `shared`.
fn own_if_reported(own: anyhow::Error, shared: anyhow::Error) -> anyhow::Error {
    let own_message = format!("{own:#}");
    let shared_message = format!("{shared:#}");
    if shared_message == own_message {
        return own;
    }
    match shared_message.split_once(": ") {
        Some((rank, message)) if message == own_message => own.context(rank.to_owned()),
        _ => shared,
    }
}
