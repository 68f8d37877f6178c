//! Cells that hold a text's words, and a tag for each.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::classes;
use crate::table::{Table, line_of};

/// The items of a JSON list.
pub fn list(cell: &str) -> Option<Vec<String>> {
    let items: Vec<Value> = serde_json::from_str(cell.starts_with('[').then_some(cell)?).ok()?;
    Some(items.iter().map(|item| item.as_str().map_or_else(|| item.to_string(), str::to_owned)).collect())
}

/// As a JSON list, or with spaces between them.
pub fn items(cell: &str) -> Vec<String> {
    list(cell).unwrap_or_else(|| cell.split_whitespace().map(str::to_owned).collect())
}

/// The answer's column, if it holds tags and not the name of one class.
pub fn column(table: &Table, words: usize) -> Option<usize> {
    let &[column] = table.answer.as_deref().ok()? else { return None };
    let matches =
        |row: &&csv::StringRecord| row[column].contains(' ') && items(&row[column]).len() == items(&row[words]).len();
    let are_tags = table.names[column].ends_with("_tags")
        || list(&table.rows[0][column]).is_some()
        || 2 * table.rows.iter().filter(matches).count() > table.rows.len();
    are_tags.then_some(column)
}

/// For each row, the class of each word.
pub fn numbers(table: &Table, words: usize, column: usize) -> Result<Arc<[Vec<i64>]>> {
    let of_row = |row: &csv::StringRecord| {
        let (tags, words) = (items(&row[column]), items(&row[words]).len());
        ensure!(tags.len() == words, "it has {words} words, but {} tags", tags.len());
        let numbers: Option<Vec<i64>> = tags.iter().map(|tag| tag.parse().ok()).collect();
        if let Some(numbers) = numbers.filter(|numbers| {
            table.classes.is_empty() || !table.classes.contains(&numbers.first().unwrap_or(&0).to_string())
        }) {
            return Ok(numbers);
        }
        // Sorting the names would hardly ever give the model's order, which starts with O.
        ensure!(!table.classes.is_empty(), "its tags are names; list them in the model's order with --classes");
        Ok(classes::labels(tags.iter().map(String::as_str), &table.classes)?.to_i64().into_owned())
    };
    table.rows.iter().map(|row| of_row(row).with_context(|| format!("line {}", line_of(row)))).collect()
}
