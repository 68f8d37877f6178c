//! Files in, batches out.

mod arrays;
mod audio;
mod image_labels;
mod images;
mod layouts;
mod sample_files;
mod tables;
mod text;

use std::fs;

use anyhow::Result;
use qat_base::ErrorKind;
use qat_data::{DataOptions, Dataset};
use qat_graph::{DType, Extent, Tensor, ValueInfo};
use tempfile::TempDir;

/// Returns an input with any number of samples of this shape.
fn input(name: &str, dtype: DType, sample: &[usize]) -> ValueInfo {
    let sample = sample.iter().map(|&size| Extent::Fixed(size));
    ValueInfo::new(
        name,
        dtype,
        [Extent::Named("batch".into())].into_iter().chain(sample),
    )
}

/// Declares an input from a shape such as `2 batch 4`.
fn declared(name: &str, dtype: DType, shape: &str) -> ValueInfo {
    let extent = |word: &str| {
        word.parse()
            .map_or(Extent::Named(word.into()), Extent::Fixed)
    };
    ValueInfo::new(name, dtype, shape.split_whitespace().map(extent))
}

/// Returns the tensors of each run that all samples take.
fn runs(data: &Dataset, inputs: &[ValueInfo]) -> Result<Vec<Vec<Tensor>>> {
    let samples = data.select(inputs)?;
    let parts = samples.parts(&Vec::from_iter(0..samples.count()?))?;
    Ok(parts.into_iter().map(|part| part.tensors).collect())
}

fn labels() -> ValueInfo {
    input("labels", DType::Int64, &[])
}

fn names(names: &[&str]) -> Vec<String> {
    names.iter().map(ToString::to_string).collect()
}

/// Returns a tensor of 0, 1, 2 and so on.
fn counting(dtype: DType, shape: &[usize]) -> Tensor {
    Tensor::from_integers(
        dtype,
        shape,
        (0..shape.iter().product::<usize>() as i64).collect(),
    )
}

/// Writes these files into a temporary folder.
fn folder(files: &[(&str, &[u8])]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (path, bytes) in files
        .iter()
        .map(|(name, bytes)| (folder.path().join(name), bytes))
    {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }
    folder
}

/// Does what [`folder`] does, for files that were computed.
fn folder_of(files: impl IntoIterator<Item = (impl AsRef<str>, Vec<u8>)>) -> TempDir {
    let files = Vec::from_iter(files);
    folder(&Vec::from_iter(
        files
            .iter()
            .map(|(name, bytes)| (name.as_ref(), &bytes[..])),
    ))
}

fn options(change: impl FnOnce(&mut DataOptions)) -> DataOptions {
    let mut options = DataOptions::default();
    change(&mut options);
    options
}

/// Opens the first of these files.
fn open(files: &[(&str, &[u8])]) -> Result<Dataset> {
    open_with(files, |_| {})
}

fn open_with(files: &[(&str, &[u8])], change: impl FnOnce(&mut DataOptions)) -> Result<Dataset> {
    Dataset::open_with(&folder(files).path().join(files[0].0), &options(change))
}

/// Checks that there is an error, which has a kind and all these texts in its message.
#[track_caller]
fn assert_error<T: std::fmt::Debug>(result: Result<T>, texts: &[&str]) {
    let error = result.unwrap_err();
    let message = format!("{error:#}");
    assert!(texts.iter().all(|text| message.contains(text)), "{message}");
    let kind = ErrorKind::of(&error);
    assert!(
        matches!(
            kind,
            Some(ErrorKind::InvalidData | ErrorKind::InvalidOption)
        ),
        "{kind:?}: {message}"
    );
}

#[test]
fn bad_options_are_told_from_bad_data_and_the_systems_error_stays_a_cause() {
    let kind = |result: Result<Dataset>| ErrorKind::of(&result.unwrap_err());
    let table: [(&str, &[u8]); 1] = [("t.csv", b"a,b\n1,2\n")];
    assert_eq!(
        kind(open_with(&table, |options| options.flip = true)),
        Some(ErrorKind::InvalidOption)
    );
    assert_eq!(
        kind(open_with(&table, |options| options.std = vec![0.0])),
        Some(ErrorKind::InvalidOption)
    );
    assert_eq!(
        kind(open(&[("a.dat", b"1,2,3")])),
        Some(ErrorKind::InvalidData)
    );

    let files = folder(&[("x.npy", b"")]);
    let data = Dataset::open(files.path()).unwrap();
    fs::remove_file(files.path().join("x.npy")).unwrap();
    let on_opening = Dataset::open(&files.path().join("x.npy")).unwrap_err();
    let on_first_use = data.array("x").unwrap_err();
    for error in [on_opening, on_first_use] {
        assert!(error.root_cause().is::<std::io::Error>(), "{error:#}");
    }
}
