//! The commands as another front end calls them, so that it has the same options and defaults.

use std::ffi::OsString;

use clap::{Command, CommandFactory, Parser};

use crate::commands::Qat;
use crate::frontend::Shared;
use crate::output::{Answer, Fallible};

/// A call of `finetune`, `quantize`, `eval` or `inspect`, whose flags have been checked.
pub struct Call(Qat);

impl Call {
    /// Returns the definition of the command with this name.
    pub fn definition(name: &str) -> Option<Command> {
        let mut program = Qat::command();
        program.build();
        program.find_subcommand(name).cloned()
    }

    /// Parses the words that would follow `qat` on a command line.
    pub fn parse(words: Vec<OsString>) -> Result<Self, clap::Error> {
        Qat::try_parse_from(["qat".into()].into_iter().chain(words)).map(Self)
    }

    /// Returns how many samples of `--data` the command can use, unless it takes all that there are.
    pub fn samples_needed(&self) -> Option<usize> {
        match &self.0 {
            Qat::Finetune(command) => command.samples_needed(),
            Qat::Quantize(command) => command.samples_needed(),
            _ => None,
        }
    }

    /// Does the command's work. An error is a [`qat::Error`], or else one of usage.
    pub fn run(self, frontend: &Shared) -> Fallible<Answer> {
        match self.0 {
            Qat::Finetune(command) => command.answer(frontend),
            Qat::Quantize(command) => command.answer(frontend),
            Qat::Eval(command) => command.answer(frontend, false),
            Qat::Inspect(command) => command.answer(frontend),
            _ => Err("only a command line runs this command".into()),
        }
    }
}
