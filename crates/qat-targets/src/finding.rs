//! What a check of a model reports.

use serde::Serialize;

/// One thing that an engine would not take as it is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// What the engine would do.
    pub verdict: Verdict,
    /// The node's operator and name.
    pub node: String,
    /// Why the engine would do so.
    pub reason: String,
    #[serde(skip)]
    cause: Cause,
}

/// What an engine does with a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Verdict {
    /// It does not load the model, or cannot run it.
    Refused,
    /// It computes the node in float, or apart from its neighbours.
    Unfused,
    /// It runs the node, but computes other values than the model states, at least on some CPUs.
    Inexact,
}

/// The causes of findings that callers act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The engine has no integer kernel for a layer's types.
    NoKernel,
    /// A quantizer's range is narrower than the engine takes.
    NarrowRange,
    /// The cause is none of the above, and only the finding's reason tells it.
    Other,
}

impl Cause {
    /// Returns the cause of a finding.
    pub fn of(finding: &Finding) -> Self {
        finding.cause
    }
}

/// Collects the findings about one node.
#[derive(Default)]
pub struct Objections {
    entries: Vec<(Verdict, Cause, String)>,
}

impl Objections {
    /// Adds a finding whose cause callers act on.
    pub fn add_caused(&mut self, verdict: Verdict, cause: Cause, reason: impl Into<String>) {
        self.entries.push((verdict, cause, reason.into()));
    }

    /// Adds a finding.
    pub fn add(&mut self, verdict: Verdict, reason: impl Into<String>) {
        self.add_caused(verdict, Cause::Other, reason);
    }

    /// Adds that the engine refuses the node.
    pub fn refused(&mut self, reason: impl Into<String>) {
        self.add(Verdict::Refused, reason);
    }

    /// Adds that the engine leaves the node unfused.
    pub fn unfused(&mut self, reason: impl Into<String>) {
        self.add(Verdict::Unfused, reason);
    }

    /// Whether nothing has been found so far.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Returns the findings, as those of the node that `describe` names.
    pub fn about(self, describe: impl Fn() -> String) -> Vec<Finding> {
        let finding = |(verdict, cause, reason)| Finding {
            verdict,
            node: describe(),
            reason,
            cause,
        };
        self.entries.into_iter().map(finding).collect()
    }
}
