//! What a run minimizes: the options, the choice among them, and the weights of samples and
//! classes.

mod choice;
mod class_counts;
mod objective;
mod options;
mod session;

pub use choice::{LossChoice, choose_loss};
pub use objective::{Objective, TermWeights, ensure_has_classes};
pub use options::{ClassWeights, Distill, Loss, LossOptions, pass_options};
pub use session::LossSession;
