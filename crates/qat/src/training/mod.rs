//! The training API: a state, the module and optimizer that work on it, and a trainer on top of those.

mod averaging;
mod benchmark;
mod best;
mod buckets;
mod dampening;
mod external;
mod metrics;
mod module;
mod not_finite;
mod optimizer;
mod options;
mod profile;
mod rate_search;
mod reporting;
mod resume;
mod run;
mod saving;
mod schedule;
mod setback;
mod shared_step;
mod start;
mod state;
mod trainer;

pub use benchmark::{Benchmark, benchmark};
pub use module::{Module, StepOutput};
pub use optimizer::Optimizer;
pub use options::TrainOptions;
pub use profile::{Profile, ProfileRow, profile};
pub use schedule::{Schedule, Scheduler};
pub(crate) use start::PROBE_BATCH;
pub use state::{CheckpointState, Property};
pub(crate) use trainer::Finetuning;
pub use trainer::{Event, Progress, TrainReport, Trainer};
