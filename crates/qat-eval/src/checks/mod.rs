//! Checks that need both the data and the model, made before any long work.

mod class_order;
mod labels;
mod not_finite;
mod values;

pub use labels::{AnswerKind, LabelCheck, are_labels_in_doubt, check_class_count, check_guess};
pub use not_finite::locate_not_finite_loss;
pub use values::{check_data, check_values, counted_rows};
