//! Results go to stdout, and all else to stderr. Unlike `println!`, neither panics on a closed pipe.

use std::fmt::Display;
use std::io::{ErrorKind, Write};

use crate::Outcome;

pub fn result(text: impl Display) -> Outcome {
    match writeln!(std::io::stdout(), "{text}") {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(format!("cannot write the result: {error}").into()),
        _ => Ok(()),
    }
}

pub fn message(text: impl Display) {
    _ = writeln!(std::io::stderr(), "{text}");
}

pub fn notice(text: impl Display) {
    message(format_args!("note: {text}"));
}
