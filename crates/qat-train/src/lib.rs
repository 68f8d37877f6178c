//! Trains an artifact folder: the state, the one step function, the optimizer, and the loop.
//!
//! A [`state::SharedState`] holds all that training changes. A [`module::Module`] runs the training
//! and eval graphs on it, and an [`optimizer::Optimizer`] the optimizer graph. A
//! [`trainer::Trainer`] joins those two into one step, and [`run`] is the loop around that step,
//! with its schedule, scoring, saving and resuming.
//!
//! Internal to `qat`, which makes the options, the events and the results public. The rest has no
//! stable API.

pub mod benchmark;
mod buckets;
mod gpu_exchange;
pub mod module;
pub mod observer;
pub mod optimizer;
pub mod options;
pub mod profile;
mod rate_search;
pub mod run;
pub mod schedule;
mod start;
pub mod state;
pub mod trainer;
