//! The protocol that keeps ranks from hanging.
//!
//! Every exchange starts with a round, in which each rank says what it is about to do. A rank that fails or exits says
//! that instead, in the next round, whichever that is. So the others always hear of it, and skip what was to follow.

use anyhow::{Context, Result, anyhow};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Exchange;

/// The most bytes that one round of a broadcast carries. MPI counts in 32 bits.
const PIECE: usize = 1 << 26;

#[derive(Serialize, Deserialize)]
enum Word {
    About(String),
    Failed(Failure),
}

#[derive(Clone, Serialize, Deserialize)]
struct Failure {
    /// That of the section which it ends. 0 ends the job.
    depth: usize,
    message: String,
}

/// The exchange, as its own thread sees it.
pub struct Link {
    exchange: Box<dyn Exchange>,
    /// How many sections are open.
    depth: usize,
    /// All ranks know of it, so none starts another round until its section has ended.
    failure: Option<Failure>,
}

impl Link {
    pub(crate) fn new(exchange: Box<dyn Exchange>) -> Self {
        Self { exchange, depth: 0, failure: None }
    }

    pub(crate) fn place(&self) -> (usize, usize) {
        self.exchange.place()
    }

    /// Every rank's value, by rank. JSON carries it, so its numbers must be finite.
    pub(crate) fn gather<T: Serialize + DeserializeOwned>(&mut self, topic: &str, own: &T) -> Result<Vec<T>> {
        self.gather_bytes(topic, &serde_json::to_vec(own)?).and_then(|all| parse_all(topic, &all))
    }

    /// Adds up the ranks' values, and returns the sum of their counts.
    pub fn sum(&mut self, count: u64, own: &[f32], sums: &mut [f32]) -> Result<u64> {
        let total = self.gather(&format!("adds up {} numbers", own.len()), &count)?.iter().sum();
        self.exchange.sum(own, sums).map(|()| total)
    }

    pub(crate) fn gather_bytes(&mut self, topic: &str, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.round(Word::About(topic.into()), own)
    }

    /// Rank 0's bytes, for the other ranks.
    pub(crate) fn broadcast(&mut self, topic: &str, bytes: &[u8]) -> Result<Vec<u8>> {
        let (mut pieces, mut received, is_lead) = (bytes.chunks(PIECE), Vec::new(), self.place().0 == 0);
        loop {
            let piece = self.gather_bytes(topic, pieces.next().unwrap_or_default())?.swap_remove(0);
            received.extend_from_slice(if is_lead { &[] } else { &piece });
            if piece.len() < PIECE {
                return Ok(received);
            }
        }
    }

    pub(crate) fn open_section(&mut self) {
        self.depth += 1;
    }

    /// Fails on all ranks, with one message, if the section failed on any.
    pub(crate) fn close_section(&mut self, error: Option<String>) -> Result<()> {
        let depth = self.depth;
        let word =
            error.map_or(Word::About("ends its work".into()), |message| Word::Failed(Failure { depth, message }));
        let outcome = self.round(word, &[]);
        self.failure.take_if(|failure| failure.depth >= depth);
        self.depth -= 1;
        outcome.map(drop)
    }

    /// The last round of all.
    pub(crate) fn leave(&mut self) {
        self.failure.take_if(|failure| failure.depth > 0);
        let message = "its process has ended, while others still needed it".into();
        _ = self.round(Word::Failed(Failure { depth: 0, message }), &[]);
    }

    fn round(&mut self, word: Word, payload: &[u8]) -> Result<Vec<Vec<u8>>> {
        if self.failure.is_none() {
            let mut messages = self.exchange.gather(&[&serde_json::to_vec(&word)?[..], b"\n", payload].concat())?;
            let take_word = |message: &mut Vec<u8>| {
                let end = message.iter().position(|&byte| byte == b'\n').map_or(0, |at| at + 1);
                serde_json::from_slice(message.drain(..end).as_slice()).context("a rank runs another program")
            };
            self.failure = judge(&messages.iter_mut().map(take_word).collect::<Result<Vec<Word>>>()?);
            if self.failure.is_none() {
                return Ok(messages);
            }
        }
        Err(anyhow!(self.failure.as_ref().map(|failure| failure.message.clone()).unwrap_or_default()))
    }
}

pub fn parse_all<T: DeserializeOwned>(topic: &str, all: &[Vec<u8>]) -> Result<Vec<T>> {
    let parse = |(rank, bytes): (usize, &Vec<u8>)| {
        serde_json::from_slice(bytes).with_context(|| format!("rank {rank} sent something unreadable when it {topic}"))
    };
    all.iter().enumerate().map(parse).collect()
}

/// The same on every rank.
fn judge(words: &[Word]) -> Option<Failure> {
    let (mut failures, mut topics) = (Vec::new(), Vec::new());
    for (rank, word) in words.iter().enumerate() {
        match word {
            Word::Failed(failure) => failures.push((rank, failure)),
            Word::About(topic) => topics.push(topic),
        }
    }
    if let Some(&(rank, failure)) = failures.iter().min_by_key(|(_, failure)| failure.depth) {
        let is_common = topics.is_empty() && failures.iter().all(|(_, other)| other.message == failure.message);
        let message = if is_common { failure.message.clone() } else { format!("rank {rank}: {}", failure.message) };
        return Some(Failure { message, ..*failure });
    }
    let rank = topics.iter().position(|topic| *topic != topics[0])?;
    let message = format!(
        "rank 0 {}, but rank {rank} {}; start every rank with the same command and files",
        topics[0], topics[rank]
    );
    Some(Failure { depth: 0, message })
}
