//! Files in, batches out.

mod arrays;
mod images;
mod tables;
mod text;

use std::fs;

use anyhow::Result;
use qat_data::{DataOptions, Dataset};
use qat_graph::{DType, Extent, Tensor, ValueInfo};
use tempfile::TempDir;

fn input(name: &str, dtype: DType, sample: &[usize]) -> ValueInfo {
    let sample = sample.iter().map(|&size| Extent::Fixed(size));
    ValueInfo::new(name, dtype, [Extent::Named("batch".into())].into_iter().chain(sample))
}

fn labels() -> ValueInfo {
    input("labels", DType::Int64, &[])
}

fn names(names: &[&str]) -> Vec<String> {
    names.iter().map(ToString::to_string).collect()
}

fn counting(dtype: DType, shape: &[usize]) -> Tensor {
    Tensor::from_integers(dtype, shape, (0..shape.iter().product::<usize>() as i64).collect())
}

fn folder(files: &[(&str, &[u8])]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (path, bytes) in files.iter().map(|(name, bytes)| (folder.path().join(name), bytes)) {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }
    folder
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

#[track_caller]
fn assert_error<T: std::fmt::Debug>(result: Result<T>, texts: &[&str]) {
    let error = format!("{:#}", result.unwrap_err());
    assert!(texts.iter().all(|text| error.contains(text)), "{error}");
}
