//! Spells the options that the libraries name in backticks as flags.

use std::collections::HashMap;
use std::sync::OnceLock;

use clap::{ArgAction, Command};
use qat_base::options::with_flags;

/// The long flags of the running program, each with what stands between it and its value.
static FLAGS: OnceLock<HashMap<String, char>> = OnceLock::new();

/// Notes the flags of a program and its subcommands, and spells the options in their help.
///
/// The help keeps only the first paragraph of each option's doc comment. The rest is for Rust.
pub fn learn(program: Command, others: &[Command]) -> Command {
    let programs = others.iter().chain([&program]);
    let commands = programs.flat_map(|own| own.get_subcommands().chain([own]));
    let flags = commands
        .flat_map(Command::get_arguments)
        .filter_map(|flag| {
            let separator = if flag.is_require_equals_set() {
                '='
            } else {
                ' '
            };
            Some((flag.get_long()?.to_owned(), separator))
        });
    _ = FLAGS.set(flags.collect());
    with_spelled_help(program).mut_subcommands(with_spelled_help)
}

fn with_spelled_help(command: Command) -> Command {
    command.mut_args(|flag| {
        let mut help = flag.get_help().map(ToString::to_string).unwrap_or_default();
        let is_list =
            matches!(flag.get_action(), ArgAction::Append) && flag.get_value_delimiter().is_none();
        if is_list && !help.to_lowercase().contains("repeat") {
            help += ". May be repeated";
        }
        flag.help(spelled(&help)).long_help(None)
    })
}

/// Turns `` `class_axis` `` into `--class-axis`, and `` `loss=mse` `` into `--loss mse`.
pub fn spelled(text: &str) -> String {
    with_flags(text, |flag| FLAGS.get()?.get(flag).copied())
}
