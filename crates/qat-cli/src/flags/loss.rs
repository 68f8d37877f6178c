//! What the flags of a loss mean together. [`LossOptions`] defines each of them.

use qat::{Loss, LossOptions};

/// The id of `--loss`.
pub const LOSS_FLAG: &str = "loss";

/// Makes `--distill` imply `--loss distill`. `names_kind` says whether `--loss` was given.
pub fn imply_distillation(options: &mut LossOptions, names_kind: bool) {
    if !names_kind && options.kinds.is_empty() && !options.distill.is_empty() {
        options.kind = Loss::Distill;
    }
}
