//! The `qat` and `qat-gen` commands: flags, progress and exit codes. The work is done by the `qat` crate.
//!
//! The commands are stable. This library is internal to them, and has no stable API.

mod commands;
mod flags;
mod output;
mod profile_table;
mod progress;
mod report;
mod signals;

use std::process::ExitCode;

use clap::Parser;

/// `qat-gen`.
pub fn generate_main() -> ExitCode {
    exit_code(commands::Generate::parse().run())
}

/// `qat`.
pub fn main() -> ExitCode {
    exit_code(commands::Qat::parse().run())
}

type Outcome = Result<(), Box<dyn std::error::Error>>;

/// clap has already exited with 2 for bad usage.
fn exit_code(outcome: Outcome) -> ExitCode {
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            output::message(format_args!("error: {error}"));
            ExitCode::FAILURE
        }
    }
}
