//! Cells that hold a text's words, and a tag for each.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::classes::Classes;
use crate::table::{Table, line_of};

/// Returns the items of a cell, if it holds a JSON list.
pub fn list(cell: &str) -> Option<Vec<String>> {
    if !cell.starts_with('[') {
        return None;
    }
    let items: Vec<Value> = serde_json::from_str(cell).ok()?;
    Some(
        items
            .iter()
            .map(|item| {
                item.as_str()
                    .map_or_else(|| item.to_string(), str::to_owned)
            })
            .collect(),
    )
}

/// Returns the items of a cell that holds a JSON list, or words with spaces between them.
pub fn items(cell: &str) -> Vec<String> {
    list(cell).unwrap_or_else(|| cell.split_whitespace().map(str::to_owned).collect())
}

/// Returns the answer's column, if it holds tags and not the name of one class.
pub fn column(table: &Table, words: usize) -> Option<usize> {
    let &[column] = table.answer.columns() else {
        return None;
    };
    let matches = |row: &&csv::StringRecord| {
        row[column].contains(' ') && items(&row[column]).len() == items(&row[words]).len()
    };
    let are_tags = table.names[column].ends_with("_tags")
        || list(&table.rows[0][column]).is_some()
        || 2 * table.rows.iter().filter(matches).count() > table.rows.len();
    are_tags.then_some(column)
}

/// Returns, for each row, the class of each word.
pub fn numbers(table: &Table, words: usize, column: usize) -> Result<Arc<[Vec<i64>]>> {
    let numbering = table.classes.as_ref().map(Classes::numbering);
    let number = |tag: &String| {
        if let Some(number) = numbering.as_ref().and_then(|numbering| numbering.get(tag)) {
            return Ok(number as i64);
        }
        tag.parse().or_else(|_| {
            // Sorting the names would hardly ever give the model's order, which starts with O.
            let known = table.classes.as_ref().zip(numbering.as_ref());
            let (classes, numbering) = known
                .context("its tags are names; list them in the model's order with `classes`")?;
            classes.number(numbering, tag)
        })
    };
    let of_row = |row: &csv::StringRecord| {
        let tags = items(&row[column]);
        let words = items(&row[words]).len();
        ensure!(
            tags.len() == words,
            "it has {words} words, but {} tags",
            tags.len()
        );
        tags.iter().map(number).collect::<Result<Vec<i64>>>()
    };
    table
        .rows
        .iter()
        .map(|row| of_row(row).with_context(|| format!("line {}", line_of(row))))
        .collect()
}
