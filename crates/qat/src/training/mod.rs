//! The training API: a state, the module and optimizer that work on it, and a trainer on top of those.

mod benchmark;
mod metrics;
mod module;
mod optimizer;
mod profile;
mod reporting;
mod schedule;
mod state;
mod trainer;

pub use benchmark::{Benchmark, benchmark};
pub use module::{Module, StepOutput};
pub use optimizer::Optimizer;
pub use profile::{Profile, ProfileRow, profile};
pub use schedule::{Schedule, Scheduler};
pub use state::{CheckpointState, Property};
pub use trainer::{Event, Progress, TrainOptions, TrainReport, Trainer};
