//! The `qat` and `qat-gen` commands: flags, progress and exit codes. The work is done by the `qat`
//! crate.
//!
//! The commands are stable. This library is internal to them, and has no stable API.

mod allocator;
mod commands;
mod flags;
mod output;
mod profile_table;
mod progress;
mod report;
mod signals;
mod spelling;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

pub use crate::allocator::Allocator;
use crate::output::Outcome;

/// Runs the command `qat-gen`.
pub fn generate_main() -> ExitCode {
    exit_code(start::<commands::Generate>().run())
}

/// Runs the command `qat`.
pub fn main() -> ExitCode {
    exit_code(start::<commands::Qat>().run())
}

/// The flags of any command that name a file to write.
const OUTPUT_FLAGS: [&str; 4] = ["out", "report", "metrics", "ort_checkpoint"];

/// Parses the command line, and sets up the process for it.
fn start<Command: Parser>() -> Command {
    signals::report_exhaustion();
    let matches = spelling::learn(
        Command::command(),
        &[commands::Qat::command(), commands::Generate::command()],
    )
    .get_matches();
    let flags = matches.subcommand().map_or(&matches, |(_, flags)| flags);
    for file in OUTPUT_FLAGS
        .iter()
        .filter_map(|flag| flags.try_get_one::<PathBuf>(flag).ok()?)
    {
        output::make_way_for(file);
    }
    Command::from_arg_matches(&matches).unwrap_or_else(|error| error.exit())
}

/// Shows any error, and returns the exit code. clap has already exited with 2 for bad usage.
fn exit_code(outcome: Outcome) -> ExitCode {
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            output::message(format_args!("error: {error}"));
            ExitCode::FAILURE
        }
    }
}
