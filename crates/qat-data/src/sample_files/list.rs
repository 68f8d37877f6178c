//! A text with a sample on each line, as Qualcomm's tools take it: paths with spaces between, each
//! of which may follow `NAME:=`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::listing::{Sample, holds_arrays};
use crate::classes::quoted;
use crate::files::has_extension;

/// Reads the text of the file `list`. Returns `None` unless it is such a list.
pub fn read(list: &Path, text: &str) -> Option<Result<Vec<Sample>>> {
    let lines = (1..).zip(
        text.lines()
            .flat_map(|line| line.split('\r'))
            .map(str::trim),
    );
    // Those two marks start a line that names the outputs.
    let lines = lines.filter(|(_, line)| !line.is_empty() && !line.starts_with(['#', '%']));
    let ends_in_file = |line: &str| holds_arrays(Path::new(line.trim_matches('"')));
    // Any other text is settled by its first line.
    let is_list = lines
        .clone()
        .next()
        .is_some_and(|(_, line)| ends_in_file(line))
        && 2 * lines.clone().filter(|(_, line)| ends_in_file(line)).count() > lines.clone().count();
    let numbered = |(number, line): (usize, &str)| {
        sample(list, line).with_context(|| format!("line {number}"))
    };
    is_list.then(|| lines.map(numbered).collect())
}

/// Cuts a line after each extension of a file of arrays, as a path may hold spaces too.
fn entries(line: &str) -> Vec<&str> {
    let mut entries = Vec::new();
    let mut start = 0;
    for (end, _) in line.match_indices(char::is_whitespace) {
        if holds_arrays(Path::new(line[start..end].trim_matches('"'))) {
            entries.push(line[start..end].trim());
            start = end;
        }
    }
    entries.push(line[start..].trim());
    entries
}

/// Finds a file from the list's folder, or else from the working one.
fn find(list: &Path, name: &str) -> Result<PathBuf> {
    let name = name.trim().trim_matches('"').replace('\\', "/");
    let places = [list.with_file_name("").join(&name), PathBuf::from(&name)];
    let found = places
        .into_iter()
        .find(|path| path.is_file() && holds_arrays(path));
    found.with_context(|| format!("{} is no file of arrays", quoted(&name)))
}

fn sample(list: &Path, line: &str) -> Result<Sample> {
    let mut files = Vec::new();
    for (position, entry) in entries(line).into_iter().enumerate() {
        files.push(match entry.split_once(":=") {
            Some((name, path)) => (name.trim().to_owned(), find(list, path)?),
            None => (format!("input_{position}"), find(list, entry)?),
        });
    }
    let place = &files[0].1;
    if files.len() == 1 && has_extension(place, &["npz"]) {
        return Sample::of_file(place);
    }
    let named = files.iter().map(|(name, path)| (name.clone(), &**path));
    Ok(Sample::of_files(place, named))
}
