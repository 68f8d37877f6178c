//! Files with one sample on each line, as plain text or as JSON.

use anyhow::{Context, Result, bail, ensure};
use csv::{Position, StringRecord};
use indexmap::{IndexMap, IndexSet};
use serde::Deserialize;
use serde_json::Value;

use super::dialect::Rows;

/// The name of the column of a file that holds only texts.
const TEXT: &str = "text";
/// The most different keys in a file. Each line gets a cell for every key of any other.
const MAX_KEYS: usize = 4096;

/// Returns the lines that are not blank, with their numbers. A line ends in LF, CRLF or CR.
pub fn numbered(text: &str) -> impl Iterator<Item = (u64, &str)> {
    (1..)
        .zip(text.lines().flat_map(|line| line.split('\r')))
        .filter(|(_, line)| !line.trim().is_empty())
}

fn rows(names: Vec<String>, lines: impl Iterator<Item = (u64, StringRecord)>) -> Result<Rows> {
    let placed = |(line, mut record): (u64, StringRecord)| {
        record.set_position(Some(Position::new().set_line(line).clone()));
        record
    };
    let records: Vec<StringRecord> = lines.map(placed).collect();
    ensure!(!records.is_empty() && !names.is_empty(), "it has no rows");
    Ok(Rows {
        records,
        names,
        separator: None,
        titles: Vec::new(),
    })
}

/// Reads a text on each line, as one column.
pub fn plain(text: &str) -> Result<Rows> {
    rows(
        vec![TEXT.into()],
        numbered(text).map(|(number, line)| (number, StringRecord::from(vec![line]))),
    )
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Line {
    Object(IndexMap<String, Value>),
    Other(Value),
}

/// Reads a JSON object on each line. Each key is a column, and a list stays JSON within its cell.
pub fn json(text: &str) -> Result<Rows> {
    let mut names = IndexSet::new();
    let mut lines = Vec::new();
    for (number, line) in numbered(text) {
        ensure!(
            !line.trim_start().starts_with('['),
            "line {number} starts a JSON list, but each line must hold one object"
        );
        let parsed = serde_json::from_str(line)
            .map_err(|error| anyhow::anyhow!("it goes wrong at column {}", error.column()));
        let object = match parsed.with_context(|| format!("line {number} is not JSON"))? {
            Line::Object(object) => object,
            Line::Other(text @ Value::String(_)) => IndexMap::from([(TEXT.into(), text)]),
            Line::Other(_) => bail!(
                "line {number} must hold an object, such as {{\"text\": \"...\"}}, or a string"
            ),
        };
        names.extend(object.keys().cloned());
        ensure!(
            names.len() <= MAX_KEYS,
            "by line {number} it has over {MAX_KEYS} different keys"
        );
        lines.push((number, object));
    }
    let cell = |value: Option<Value>| match value {
        None | Some(Value::Null) => String::new(),
        Some(Value::String(text)) => text,
        Some(other) => other.to_string(),
    };
    let record = |(number, mut object): (u64, IndexMap<String, Value>)| {
        (
            number,
            names
                .iter()
                .map(|name| cell(object.swap_remove(name)))
                .collect(),
        )
    };
    rows(
        names.iter().cloned().collect(),
        lines.into_iter().map(record),
    )
}
