//! Spells the options that the libraries name in backticks as flags.

use std::collections::HashMap;
use std::sync::OnceLock;

use clap::{ArgAction, Command};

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
    let mut result = String::with_capacity(text.len());
    let mut rest = text;
    while let Some((before, after)) = rest.split_once('`') {
        result += before;
        match after
            .split_once('`')
            .and_then(|(quoted, tail)| Some((flag(quoted)?, tail)))
        {
            Some((flag, tail)) => {
                result += &flag;
                rest = tail;
            }
            None => {
                result.push('`');
                rest = after;
            }
        }
    }
    result + rest
}

/// Returns the flag for `name` or `name=value`, if there is such an option.
fn flag(option: &str) -> Option<String> {
    let name = option.split('=').next()?;
    let long = name.replace('_', "-");
    let separator = FLAGS.get()?.get(&long)?;
    Some(match option.split_once('=') {
        Some((_, value)) => format!("--{long}{separator}{value}"),
        None => format!("--{long}"),
    })
}
