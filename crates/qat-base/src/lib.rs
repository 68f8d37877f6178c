//! What every stage of a job shares: the kinds of errors, the monitor that follows and cancels
//! its work, and the parsers and comparison of its options.
//!
//! Internal to `qat`: this crate has no stable API.

pub mod error;
pub mod monitor;
pub mod numbers;
pub mod options;

pub use error::{ErrorKind, WithKind};
pub use monitor::{Monitor, Silent, Stage, Within};
