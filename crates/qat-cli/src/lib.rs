//! The `qat` and `qat-gen` commands: flags, progress and exit codes. The work is done by the `qat`
//! crate.
//!
//! The commands are stable. This library is internal to them and to the Python package, and has no
//! stable API.

mod allocator;
mod call;
mod commands;
mod flags;
mod frontend;
mod output;
mod profile_table;
mod progress;
mod report;
mod signals;
mod spelling;

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{CommandFactory, Parser};

pub use crate::allocator::Allocator;
pub use crate::call::Call;
pub use crate::frontend::Frontend;
use crate::output::Outcome;
pub use crate::output::{Answer, escaped};

/// Runs the command `qat-gen` with these arguments, of which the first is its name. Returns the exit
/// code.
pub fn generate_main(arguments: Vec<OsString>) -> u8 {
    exit_code(start::<commands::Generate>(arguments).run())
}

/// Runs the command `qat`, as [`generate_main`] does the other.
pub fn main(arguments: Vec<OsString>) -> u8 {
    exit_code(start::<commands::Qat>(arguments).run())
}

/// The flags of any command that name a file to write.
const OUTPUT_FLAGS: [&str; 4] = ["out", "report", "metrics", "ort_checkpoint"];

/// Parses the command line, and sets up the process for it.
fn start<Command: Parser>(arguments: Vec<OsString>) -> Command {
    signals::report_exhaustion();
    let matches = spelling::learn(
        Command::command(),
        &[commands::Qat::command(), commands::Generate::command()],
    )
    .get_matches_from(arguments);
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
fn exit_code(outcome: Outcome) -> u8 {
    match outcome {
        Ok(()) => 0,
        Err(error) => {
            output::message(format_args!("error: {error}"));
            1
        }
    }
}
