//! The flags of a library's options struct, as the user gave them.

use std::marker::PhantomData;

use clap::parser::ValueSource;
use clap::{ArgMatches, Args, Command, FromArgMatches};

/// Adds the flags of `Options` to a command, and keeps what was given for them.
///
/// Commands have different defaults, so the flags are applied to a value instead of making one.
pub struct Given<Options> {
    matches: ArgMatches,
    options: PhantomData<Options>,
}

impl<Options: Args> Given<Options> {
    /// Returns the defaults with each given flag in place of its own. Bad usage ends the process.
    pub fn over(&self, mut defaults: Options) -> Options {
        if let Err(error) = defaults.update_from_arg_matches(&self.matches) {
            error.exit();
        }
        defaults
    }

    /// Returns the library's defaults with the given flags.
    pub fn options(&self) -> Options
    where
        Options: Default,
    {
        self.over(Options::default())
    }

    /// Whether the flag of the field with this name was given.
    pub fn has(&self, field: &str) -> bool {
        self.matches.value_source(field) == Some(ValueSource::CommandLine)
    }
}

impl<Options> FromArgMatches for Given<Options> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self {
            matches: matches.clone(),
            options: PhantomData,
        })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.matches = matches.clone();
        Ok(())
    }
}

impl<Options: Args> Args for Given<Options> {
    fn augment_args(command: Command) -> Command {
        // The struct's doc comment must not become the command's.
        let about = command.get_about().cloned();
        Options::augment_args(command)
            .about(about.unwrap_or_default())
            .long_about(None)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}
