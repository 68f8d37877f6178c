//! Results go to stdout, and all else to stderr. Unlike `println!`, neither panics on a closed
//! pipe.
//!
//! Names come from users' files, so no character that could steer a terminal is printed as it is.

use std::fmt::Display;
use std::io::{ErrorKind, Write};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use same_file::Handle;
use serde::Serialize;

use crate::spelling::spelled;

/// A result whose error is shown to the user.
pub type Fallible<T> = Result<T, Box<dyn std::error::Error>>;
/// How a command ends.
pub type Outcome = Fallible<()>;

/// The result of a command that has `--json`, in both of its forms.
pub struct Answer {
    /// What the command prints with `--json`.
    pub json: String,
    /// What it prints for people.
    pub text: String,
}

impl Answer {
    pub(crate) fn new(
        fields: &impl Serialize,
        lines: impl IntoIterator<Item = String>,
    ) -> Fallible<Self> {
        Ok(Self {
            json: serde_json::to_string(fields)?,
            text: Vec::from_iter(lines).join("\n"),
        })
    }

    pub(crate) fn print(self, as_json: bool) -> Outcome {
        result(if as_json { self.json } else { self.text })
    }
}

static IS_MUTED: AtomicBool = AtomicBool::new(false);
static IS_STDOUT_TAKEN: AtomicBool = AtomicBool::new(false);

/// Silences this process, as for the ranks other than 0.
pub fn mute() {
    IS_MUTED.store(true, Ordering::Relaxed);
}

/// Whether this process has been silenced.
pub fn is_muted() -> bool {
    IS_MUTED.load(Ordering::Relaxed)
}

/// Sends results to stderr if this output file is stdout, so that the file arrives whole.
pub fn make_way_for(file: &Path) {
    if is_stdout(file) {
        IS_STDOUT_TAKEN.store(true, Ordering::Relaxed);
    }
}

/// Compares without opening the file, which for a named pipe would wait for its other end.
#[cfg(unix)]
fn is_stdout(file: &Path) -> bool {
    use std::os::unix::fs::MetadataExt;
    let is_null = file == Path::new("/dev/null");
    let both = file.metadata().ok().zip(Handle::stdout().ok());
    !is_null
        && both
            .is_some_and(|(file, stdout)| file.dev() == stdout.dev() && file.ino() == stdout.ino())
}

#[cfg(not(unix))]
fn is_stdout(file: &Path) -> bool {
    Handle::from_path(file).is_ok_and(|file| Handle::stdout().is_ok_and(|stdout| file == stdout))
}

/// Spells each control character, and each that reorders text, as JSON does. Valid JSON stays
/// valid.
pub fn escaped(text: &str) -> String {
    let reorders =
        |character| matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() || reorders(character) {
            shown += &format!("\\u{:04x}", u32::from(character));
        } else {
            shown.push(character);
        }
    }
    shown
}

/// Escapes each line, and puts `separator` between them.
fn escaped_lines(text: impl Display, separator: &str) -> String {
    text.to_string()
        .split('\n')
        .map(escaped)
        .collect::<Vec<_>>()
        .join(separator)
}

/// Prints a command's result, which may have several lines.
pub fn result(text: impl Display) -> Outcome {
    if is_muted() {
        return Ok(());
    }
    let is_diverted = IS_STDOUT_TAKEN.load(Ordering::Relaxed);
    let stream: &mut dyn Write = if is_diverted {
        &mut std::io::stderr()
    } else {
        &mut std::io::stdout()
    };
    match writeln!(stream, "{}", escaped_lines(text, "\n")) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(format!("cannot write the result: {error}").into())
        }
        _ => Ok(()),
    }
}

/// Prints to stderr, with options spelled as flags. Later lines are indented, so that a name with a
/// line break cannot pass for a message of ours.
pub fn message(text: impl Display) {
    if !is_muted() {
        _ = writeln!(
            std::io::stderr(),
            "{}",
            escaped_lines(spelled(&text.to_string()), "\n  ")
        );
    }
}

/// Prints a decision or a doubt that the user should know of, on one line.
pub fn notice(text: impl Display) {
    message(format_args!("note: {}", escaped(&text.to_string())));
}
