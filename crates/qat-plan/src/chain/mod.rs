//! Lowers steps to chains.

mod lower;
mod rows;

pub(crate) use lower::lower;
pub use qat_expr::chain::*;
