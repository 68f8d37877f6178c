//! A table that names recordings and gives their transcripts or labels, as Hugging Face's
//! `metadata.csv` does.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::kinds::{ColumnKind, holds_sentences};
use super::{Answer, Table, first_lines, line_of, parse_rows};
use crate::classes::quoted;
use crate::encoding::read_all;
use crate::files::{is_recording, is_table};
use crate::options::DataOptions;
use crate::request::Request;

/// The usual names of a column of transcripts, the likeliest first.
const TRANSCRIPT_NAMES: [&str; 5] = [
    "transcription",
    "transcript",
    "text",
    "sentence",
    "normalized_text",
];
/// The subfolders in which data sets keep the recordings that their tables name without a folder.
const USUAL_FOLDERS: [&str; 4] = ["", "clips", "wavs", "audio"];

/// A table with the recording of each row.
pub struct RecordingTable {
    pub table: Table,
    pub recordings: Vec<PathBuf>,
    /// The transcript of each row, or nothing if the table has none.
    pub transcripts: Vec<String>,
}

/// Returns the recording that a cell of a table names, if that exists.
fn recording_named(table: &Path, cell: &str) -> Option<PathBuf> {
    let name = cell.replace('\\', "/");
    let in_folder = |folder: &&str| table.with_file_name(folder).join(&name);
    let mut paths = USUAL_FOLDERS.iter().map(in_folder);
    paths.find(|path| is_recording(path) && path.is_file())
}

impl RecordingTable {
    /// Whether a file is a table whose first rows name recordings that exist.
    pub fn names_recordings(path: &Path) -> bool {
        let text = (is_table(path) && path.is_file()).then(|| first_lines(path));
        let rows = text
            .flatten()
            .map(|text| parse_rows(path, &text, &DataOptions::default()));
        rows.and_then(Result::ok).is_some_and(|rows| {
            let mut cells = rows.records.iter().take(8).flatten();
            cells.any(|cell| is_recording(Path::new(cell)) && recording_named(path, cell).is_some())
        })
    }

    /// Reads the table, and finds each recording.
    pub fn read(path: &Path, request: &Request) -> Result<Self> {
        let rows = parse_rows(path, &read_all(File::open(path)?)?, request.options)?;
        let has_extension = |cell: &str| is_recording(Path::new(cell));
        let mut columns = rows
            .records
            .iter()
            .map(|row| row.iter().position(has_extension));
        let column = columns.find_map(|column| column).context(
            "none of its columns names a WAV, FLAC, MP3 or Ogg file; give each recording's path, \
             with its extension, in a column such as file_name",
        )?;
        let has_header = !has_extension(&rows.records[0][column]);
        let options = DataOptions {
            header: request.options.header.or(Some(has_header)),
            ..request.options.clone()
        };
        let request = Request {
            options: &options,
            stored: None,
            ..*request
        };
        let mut table = Table::of_rows(rows, Some(column), &request)?;
        let recording = |row: &csv::StringRecord| {
            recording_named(path, &row[column]).with_context(|| {
                format!(
                    "line {} names {}, but there is no such WAV, FLAC, MP3 or Ogg file",
                    line_of(row),
                    quoted(&row[column])
                )
            })
        };
        let recordings = table.rows.iter().map(recording).collect::<Result<_>>()?;

        let mut transcripts = Vec::new();
        if request.config.writes_text() {
            if let Some(column) = table.transcript_column(&request)? {
                transcripts.extend(table.rows.iter().map(|row| row[column].to_owned()));
            }
            table.answer = table.absent_answer();
            table.notices.clear();
        } else {
            table.ignore_captions();
            table.find_classes(&request);
        }
        Ok(Self {
            table,
            recordings,
            transcripts,
        })
    }
}

impl Table {
    /// Whether some columns hold labels or targets, even ones that cannot be read.
    pub fn has_answers(&self) -> bool {
        !matches!(self.answer, Answer::Absent(_))
    }

    /// Returns the column that an option names, or else one with a usual name, or else the only one
    /// of sentences.
    fn transcript_column(&self, request: &Request) -> Result<Option<usize>> {
        let given = request.given;
        let named = [&given.text_columns[..], &given.label_columns].concat();
        if let Some(column) = self.find_all(&named).into_iter().next() {
            return column.map(Some);
        }
        let with_name = |name: &&str| {
            let has_name = |column: usize| self.names[column].eq_ignore_ascii_case(name);
            self.used_where(has_name).pop()
        };
        if let Some(column) = TRANSCRIPT_NAMES.iter().find_map(with_name) {
            return Ok(Some(column));
        }
        let candidates = self.used_where(|column| {
            self.kinds[column] == ColumnKind::Words && holds_sentences(&self.rows, column)
        });
        ensure!(
            candidates.len() <= 1,
            "the transcripts may be in any of the columns {}; name one with `text_column`",
            self.names_of(&candidates)
        );
        Ok(candidates.first().copied())
    }
}
