//! The training API: a state, the module and optimizer that work on it, and a trainer on top of
//! those. The work is done in `qat-train`.

mod batches;
pub mod module;
pub mod optimizer;
pub mod state;
pub mod timing;
pub mod trainer;
