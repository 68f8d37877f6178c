//! A table that names images and gives their labels, as Kaggle and Hugging Face have them.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use qat_graph::ValueInfo;

use super::{Answer, Table, first_lines, line_of, parse_rows};
use crate::array::NamedArray;
use crate::classes::{listed, quoted};
use crate::column::Column;
use crate::contents::{Contents, Found, Reading};
use crate::encoding::read_all;
use crate::files::{has_word, is_image, is_table, name_of, stem_of, visible_entries};
use crate::images::{ImageAnswers, ImageSource, Images};
use crate::matching::LABELS;
use crate::model_config::ModelConfig;
use crate::options::DataOptions;
use crate::preprocessing::DataKind;
use crate::request::Request;

const FIRST_ROWS: usize = 8;
/// The extensions that an id may lack.
const EXTENSIONS: [&str; 3] = ["jpg", "jpeg", "png"];
/// Parts of the usual names for a column of images.
const ID_NAMES: [&str; 6] = ["id", "file", "image", "img", "path", "name"];

/// A table of which one column names images.
pub struct ImageTable {
    path: PathBuf,
    column: usize,
    /// The folders in which the first images are found. Several are an error.
    folders: Vec<PathBuf>,
    /// Whether the first row is a header, if that column shows it.
    has_header: Option<bool>,
}

/// Returns the images in a folder that a cell may name, with their extension or without.
fn images_named(folder: &Path, cell: &str) -> Vec<PathBuf> {
    let name = cell.replace('\\', "/");
    let existing = |name: String| Some(folder.join(name)).filter(|path| path.is_file());
    if is_image(Path::new(&name)) {
        return Vec::from_iter(existing(name));
    }
    let with = |extension: &&str| {
        existing(format!("{name}.{extension}"))
            .or_else(|| existing(format!("{name}.{}", extension.to_uppercase())))
    };
    let found: Vec<PathBuf> = EXTENSIONS.iter().filter_map(with).collect();
    // pandas writes whole numbers with a point once their column has had a gap.
    match cell.strip_suffix(".0") {
        Some(id) if found.is_empty() && id.parse::<u64>().is_ok() => images_named(folder, id),
        _ => found,
    }
}

/// Returns where a table's images may lie: in its own folder, or in one below. Archives often
/// repeat a folder's name, as in `train/train`.
fn folders_near(table: &Path) -> Vec<PathBuf> {
    let own = table.with_file_name("");
    let mut folders = vec![own.clone()];
    for entry in visible_entries(&own.join(".")).unwrap_or_default() {
        let below = own.join(name_of(&entry));
        folders.extend([below.clone(), below.join(name_of(&entry))]);
    }
    folders.retain(|folder| *folder == own || folder.is_dir());
    folders
}

/// Narrows down the folders that have a table's images: to its own, or to those that start with a
/// word of its name, as `train_images` does for `trainLabels.csv`.
fn likeliest(table: &Path, mut folders: Vec<PathBuf>) -> Vec<PathBuf> {
    let stem = stem_of(table).to_lowercase();
    let is_own = |folder: &PathBuf| *folder == table.with_file_name("");
    let is_namesake = |folder: &PathBuf| {
        let name = name_of(folder).to_lowercase();
        let word = name.split(|letter: char| !letter.is_alphabetic()).next();
        word.is_some_and(|word| word.len() > 2 && stem.contains(word))
    };
    if folders.iter().any(is_own) {
        folders.retain(is_own);
    } else if folders.iter().any(is_namesake) {
        folders.retain(is_namesake);
    }
    folders
}

impl ImageTable {
    /// Recognizes a table that was given as the data. It stays one of features or texts for a model
    /// that has had such a table.
    pub fn at(path: &Path, given: &DataOptions, config: &ModelConfig) -> Option<Self> {
        let stored = config.preprocessing.as_ref();
        let takes_tables = given.tokenizer.is_some()
            || config.default_tokenizer.is_some()
            || stored.is_some_and(|stored| stored.kind == DataKind::Table);
        (!takes_tables).then(|| Self::recognize(path, given))?
    }

    /// Returns the tables that may label a folder's images. Where those lie in several subfolders,
    /// which may be classes, only Hugging Face's `metadata` counts.
    pub fn in_folder(folder: &Path, has_subfolders: bool, request: &Request) -> Vec<Self> {
        let is_metadata = |path: &PathBuf| stem_of(path).eq_ignore_ascii_case("metadata");
        let mut paths = visible_entries(folder).unwrap_or_default();
        paths.retain(|path| is_table(path) && !has_word(&stem_of(path), &["submission"]));
        if has_subfolders || paths.iter().any(is_metadata) {
            paths.retain(is_metadata);
        }
        let recognize = |path: &PathBuf| Self::recognize(path, request.given);
        paths.iter().filter_map(recognize).collect()
    }

    /// Looks for a column, among those not skipped, most of whose first cells name images.
    fn recognize(path: &Path, given: &DataOptions) -> Option<Self> {
        let text = (is_table(path) && path.is_file()).then(|| first_lines(path))??;
        let rows = parse_rows(path, &text, given).ok()?;
        let top = &rows.records[0];
        let later = &rows.records[usize::from(rows.records.len() > 1)..];
        let near = folders_near(path);
        let with_column = |column: usize| {
            let name = rows.names.get(column).map_or(&top[column], String::as_str);
            let cells = later.iter().take(FIRST_ROWS).map(|row| &row[column]);
            let cells: HashSet<&str> = cells.collect();
            let number = (column + 1).to_string();
            let mut skipped = given.skip_columns.iter();
            let is_skipped = skipped.any(|own| own.eq_ignore_ascii_case(name) || *own == number);
            // A column of classes may name a few pictures by chance.
            let may_hold_ids = 2 * cells.len() > later.len().min(FIRST_ROWS)
                && (column == 0 && !name.is_empty()
                    || ID_NAMES
                        .iter()
                        .any(|part| name.to_lowercase().contains(part)));
            let has_extensions = cells.iter().any(|cell| is_image(Path::new(cell)));
            if is_skipped || !(may_hold_ids || has_extensions) {
                return None;
            }
            let names_image = |folder: &Path, cell: &str| !images_named(folder, cell).is_empty();
            let has_most = |folder: &&PathBuf| {
                2 * cells
                    .iter()
                    .filter(|cell| names_image(folder, cell))
                    .count()
                    > cells.len()
            };
            let folders = likeliest(path, near.iter().filter(has_most).cloned().collect());
            let folder = folders.first()?;
            let is_sample = is_image(Path::new(name)) || names_image(folder, name);
            let is_name =
                !name.contains(char::is_numeric) && names_image(folder, &later[0][column]);
            let table = Self {
                path: path.into(),
                column,
                has_header: (is_sample || is_name).then_some(!is_sample),
                folders,
            };
            Some((!has_extensions, table))
        };
        // A row's number may be some image's name too, so whole names come first.
        let found = (0..top.len()).filter_map(with_column);
        found
            .min_by_key(|(is_id, _)| *is_id)
            .map(|(_, table)| table)
    }

    /// Returns the name of its file.
    pub fn name(&self) -> String {
        name_of(&self.path)
    }

    /// Reads its images and their answers.
    pub fn read(&self, request: &Request) -> Result<Found> {
        Ok(self.read_with_images(request)?.0)
    }

    /// Does what [`ImageTable::read`] does for a table in a folder, and tells which of the folder's
    /// images it leaves out.
    pub fn read_among(&self, all: &[PathBuf], request: &Request) -> Result<Found> {
        let (mut found, images) = self
            .read_with_images(request)
            .with_context(|| self.name())?;
        let images: HashSet<&PathBuf> = images.iter().collect();
        let unlisted = Vec::from_iter(all.iter().filter(|path| !images.contains(path)));
        let name = self.name();
        found.notices.insert(0, format!("{name} lists its images"));
        if let Some(first) = unlisted.first() {
            found.notices.push(format!(
                "images that {name} does not list are skipped: {}, such as {}",
                unlisted.len(),
                name_of(first)
            ));
        }
        found.files.push(self.path.clone());
        Ok(found)
    }

    fn read_with_images(&self, request: &Request) -> Result<(Found, Vec<PathBuf>)> {
        let [folder] = &self.folders[..] else {
            bail!(
                "the images that it names are in each of the folders {}; move it into the one \
                 that it is for",
                listed(&Vec::from_iter(
                    self.folders.iter().map(|path| name_of(path))
                ))
            );
        };
        let options = DataOptions {
            header: request.options.header.or(self.has_header),
            ..request.options.clone()
        };
        let request = Request {
            options: &options,
            stored: None,
            ..*request
        };
        let rows = parse_rows(&self.path, &read_all(File::open(&self.path)?)?, &options)?;
        ensure!(
            self.column < rows.records[0].len(),
            "its rows differ in their widths"
        );
        let mut table = Table::of_rows(rows, Some(self.column), &request)?;
        let images = self.images(&table, folder)?;
        table.ignore_captions();
        table.find_classes(&request);
        let answers = answers(&table, &images);
        let source = ImageSource::Files(images.clone().into());
        let mut found = table.found(|table| ListedImages {
            images: Images { source, answers },
            table,
        });
        // An image has no features that its labels could be confused with.
        if let Some(columns) = &mut found.answer_columns {
            columns.may_be_features = false;
        }
        Ok((found, images))
    }

    /// Returns the image of each row.
    fn images(&self, table: &Table, folder: &Path) -> Result<Vec<PathBuf>> {
        let image = |row: &csv::StringRecord| {
            let cell = &row[self.column];
            let named = || format!("line {} names {}", line_of(row), quoted(cell));
            match &images_named(folder, cell)[..] {
                [only] => Ok(only.clone()),
                [] => bail!(
                    "{}, but {} has no such JPEG or PNG image",
                    named(),
                    folder.join(".").display()
                ),
                [one, other, ..] => bail!(
                    "{}, which may be {} or {}; add the extension",
                    named(),
                    name_of(one),
                    name_of(other)
                ),
            }
        };
        table.rows.iter().map(image).collect()
    }
}

/// Returns the answers for the images of a table's rows.
fn answers(table: &Table, images: &[PathBuf]) -> ImageAnswers {
    if let Err(error) = ensure_one_answer(table, images) {
        return ImageAnswers::classes(Err(error), true);
    }
    let mut answers = table.answers();
    answers.name = LABELS.into();
    match table.answer {
        Answer::Absent(_) => ImageAnswers::Absent(answers),
        _ if table.classes.is_some() => ImageAnswers::Classes(answers),
        _ => ImageAnswers::Numbers(answers),
    }
}

/// Refuses an image with several answers, as in a table with a row for each object.
fn ensure_one_answer(table: &Table, images: &[PathBuf]) -> Result<()> {
    let mut first_rows = HashMap::new();
    for (image, row) in images.iter().zip(&table.rows) {
        let first = *first_rows.entry(image).or_insert(row);
        ensure!(
            (table.answer.columns().iter()).all(|&column| first[column] == row[column]),
            "lines {} and {} give {} different labels; keep one row for each image",
            line_of(first),
            line_of(row),
            name_of(image)
        );
    }
    Ok(())
}

/// The contents of such a table: its images, and any weights.
#[derive(Debug)]
struct ListedImages {
    images: Images,
    table: Table,
}

impl Contents for ListedImages {
    fn columns(&self, inputs: &[ValueInfo], reading: &Reading) -> Result<Vec<Column>> {
        for input in inputs {
            self.table.check_labels(input)?;
        }
        self.images.columns(inputs, reading)
    }

    fn is_unbatched(&self, input: &ValueInfo) -> bool {
        self.images.is_unbatched(input)
    }

    fn answers(
        &self,
        inputs: &[ValueInfo],
        prefix: &str,
        reading: &Reading,
    ) -> Option<&'static str> {
        self.images.answers(inputs, prefix, reading)
    }

    fn named(&self, name: &str) -> Option<NamedArray> {
        self.table.named(name)
    }
}
