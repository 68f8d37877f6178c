//! The protocol that keeps ranks from hanging.
//!
//! Every exchange starts with a round, in which each rank announces what it is about to do. A rank
//! that fails or exits announces that instead, in the next round, whichever that is. So the others
//! always hear of it, and skip what was to follow.

use anyhow::{Context, Result};
use qat_base::{ErrorKind, WithKind};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::exchange::Exchange;

/// The most bytes that one round of a broadcast carries. MPI counts in 32 bits.
const MAX_PIECE_BYTES: usize = 1 << 26;

/// What a rank says in a round.
#[derive(Serialize, Deserialize)]
enum Announcement {
    /// It is about to do this.
    About(String),
    /// It cannot go on.
    Failed(Failure),
}

#[derive(Clone, Serialize, Deserialize)]
struct Failure {
    /// The depth of the section that it ends. 0 ends the job.
    depth: usize,
    message: String,
}

/// The exchange, as its own thread sees it.
pub struct Link {
    exchange: Box<dyn Exchange>,
    /// How many sections are open. Each is a call of `Group::together`.
    depth: usize,
    /// A failure that all ranks know of, so that none starts another round until its section has
    /// ended.
    failure: Option<Failure>,
}

impl Link {
    pub(crate) fn new(exchange: Box<dyn Exchange>) -> Self {
        Self {
            exchange,
            depth: 0,
            failure: None,
        }
    }

    /// Returns every rank's value, by rank. JSON carries it, so its numbers must be finite.
    pub(crate) fn gather<T: Serialize + DeserializeOwned>(
        &mut self,
        topic: &str,
        own: &T,
    ) -> Result<Vec<T>> {
        let all = self.gather_bytes(topic, &serde_json::to_vec(own)?)?;
        parse_all(topic, &all)
    }

    /// Adds up the ranks' values, and returns the sum of their counts.
    pub fn sum(&mut self, count: u64, own: &[f32], sums: &mut [f32]) -> Result<u64> {
        let counts = self.gather(&format!("adds up {} numbers", own.len()), &count)?;
        self.exchange.sum(own, sums)?;
        Ok(counts.iter().sum())
    }

    /// Returns every rank's bytes, by rank.
    pub(crate) fn gather_bytes(&mut self, topic: &str, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.round(&Announcement::About(topic.into()), own)
    }

    /// Returns rank 0's bytes on the other ranks, and none on rank 0.
    pub(crate) fn broadcast(&mut self, topic: &str, bytes: &[u8]) -> Result<Vec<u8>> {
        let mut pieces = bytes.chunks(MAX_PIECE_BYTES);
        let mut received = Vec::new();
        loop {
            let piece = self
                .gather_bytes(topic, pieces.next().unwrap_or_default())?
                .swap_remove(0);
            if self.exchange.rank() != 0 {
                received.extend_from_slice(&piece);
            }
            if piece.len() < MAX_PIECE_BYTES {
                return Ok(received);
            }
        }
    }

    /// Starts a section, which a failure within it ends without ending the job.
    pub(crate) fn open_section(&mut self) {
        self.depth += 1;
    }

    /// Ends a section. It fails on all ranks, with one message, if the section failed on any.
    pub(crate) fn close_section(&mut self, error: Option<String>) -> Result<()> {
        let depth = self.depth;
        let announcement = match error {
            Some(message) => Announcement::Failed(Failure { depth, message }),
            None => Announcement::About("ends its work".into()),
        };
        let outcome = self.round(&announcement, &[]);
        self.forget_failure_from(depth);
        self.depth -= 1;
        outcome.map(drop)
    }

    /// Does the last round of all.
    pub(crate) fn leave(&mut self) {
        self.forget_failure_from(1);
        let message = "its process has ended, while others still needed it".into();
        _ = self.round(&Announcement::Failed(Failure { depth: 0, message }), &[]);
    }

    /// Forgets a failure that ends only a section of this depth, or a deeper one.
    fn forget_failure_from(&mut self, depth: usize) {
        if self
            .failure
            .as_ref()
            .is_some_and(|failure| failure.depth >= depth)
        {
            self.failure = None;
        }
    }

    /// Sends an announcement and a payload, and returns every rank's payload if all agree.
    fn round(&mut self, announcement: &Announcement, payload: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.ensure_no_failure()?;
        let own = [&serde_json::to_vec(announcement)?[..], b"\n", payload].concat();
        let mut messages = self.exchange.gather(&own)?;
        let announcements: Vec<Announcement> = messages
            .iter_mut()
            .map(take_announcement)
            .collect::<Result<_>>()?;
        self.failure = find_failure(&announcements);
        self.ensure_no_failure()?;
        Ok(messages)
    }

    fn ensure_no_failure(&self) -> Result<()> {
        match &self.failure {
            Some(failure) => Err(ErrorKind::Ranks.error(&failure.message)),
            None => Ok(()),
        }
    }
}

/// Removes the first line of a message, which leaves its payload.
fn take_announcement(message: &mut Vec<u8>) -> Result<Announcement> {
    let end = message
        .iter()
        .position(|&byte| byte == b'\n')
        .map_or(0, |at| at + 1);
    serde_json::from_slice(message.drain(..end).as_slice()).context("a rank runs another program")
}

/// Parses the JSON that each rank has sent.
pub fn parse_all<T: DeserializeOwned>(topic: &str, all: &[Vec<u8>]) -> Result<Vec<T>> {
    let parse = |(rank, bytes): (usize, &Vec<u8>)| {
        serde_json::from_slice(bytes)
            .with_context(|| format!("rank {rank} sent something unreadable when it {topic}"))
            .with_kind(ErrorKind::Ranks)
    };
    all.iter().enumerate().map(parse).collect()
}

/// Returns the outermost failure that a rank has announced, or one for ranks that are about to do
/// different things. Every rank finds the same.
fn find_failure(announcements: &[Announcement]) -> Option<Failure> {
    let mut failures = Vec::new();
    let mut topics = Vec::new();
    for (rank, announcement) in announcements.iter().enumerate() {
        match announcement {
            Announcement::Failed(failure) => failures.push((rank, failure)),
            Announcement::About(topic) => topics.push(topic),
        }
    }
    if let Some(&(rank, failure)) = failures.iter().min_by_key(|(_, failure)| failure.depth) {
        let is_common = topics.is_empty()
            && failures
                .iter()
                .all(|(_, other)| other.message == failure.message);
        let message = if is_common {
            failure.message.clone()
        } else {
            format!("rank {rank}: {}", failure.message)
        };
        return Some(Failure {
            message,
            ..*failure
        });
    }
    let rank = topics.iter().position(|topic| *topic != topics[0])?;
    let message = format!(
        "rank 0 {}, but rank {rank} {}; start every rank with the same command and files",
        topics[0], topics[rank]
    );
    Some(Failure { depth: 0, message })
}
