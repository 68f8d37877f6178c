//! A graph and the shapes of its inputs, turned into a plan: the steps that are left once shape
//! arithmetic and constants are folded, with the moment at which each value dies. A plan knows no
//! device.
//!
//! A device takes up to three stages. [`Plan::new`] makes the plan. [`Plan::fuse`] joins its steps
//! as far as the device's kernels allow. [`memory::Memory::plan`] gives each value its storage
//! type, its strides and its place.
//!
//! A graph whose sizes depend on its values is a [`Split`] first, with plans for each part.
//!
//! Internal to `qat`: this crate has no stable API.

mod attention;
mod chunks;
mod fusion;
mod levels;
pub mod memory;
mod out_of_memory;
mod plan;
mod planner;
mod recompute;
mod split;
mod step;
mod uses;

pub use attention::{Factor, ScorePass, ScoreSink, ScoreSource};
pub use chunks::ChunkLimits;
pub use fusion::{AttentionLimits, Fusions};
pub use levels::Levels;
pub use out_of_memory::{OutOfMemory, can_reserve};
pub use plan::Plan;
pub use qat_expr::chain::{self, Slot};
pub use qat_expr::{Parameter, Update};
pub use split::{Part, Split, Work};
pub use step::{Fused, Layer, Operand, Step};
