//! Results go to stdout, and all else to stderr. Unlike `println!`, neither panics on a closed pipe.

use std::fmt::Display;
use std::io::{ErrorKind, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use crate::Outcome;

static IS_MUTED: AtomicBool = AtomicBool::new(false);

/// For the ranks other than 0.
pub fn mute() {
    IS_MUTED.store(true, Ordering::Relaxed);
}

pub fn is_muted() -> bool {
    IS_MUTED.load(Ordering::Relaxed)
}

pub fn result(text: impl Display) -> Outcome {
    if is_muted() {
        return Ok(());
    }
    match writeln!(std::io::stdout(), "{text}") {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(format!("cannot write the result: {error}").into()),
        _ => Ok(()),
    }
}

pub fn message(text: impl Display) {
    if !is_muted() {
        _ = writeln!(std::io::stderr(), "{text}");
    }
}

pub fn notice(text: impl Display) {
    message(format_args!("note: {text}"));
}
