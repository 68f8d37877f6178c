//! ONNX files to [`Model`]s and back. Fields that the graph type does not model stay encoded in its `rest` fields,
//! so nothing is lost.
//!
//! Internal to `qat`: this crate has no stable API.

mod external;
mod read;
mod tensor;
mod write;

#[allow(clippy::all, dead_code)]
mod proto {
    include!(concat!(env!("OUT_DIR"), "/onnx.rs"));
}

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use prost::Message;
use prost::bytes::Bytes;
use qat_graph::Model;

/// prost drops fields that its schema lacks, so a newer file could lose something.
const NEWEST_IR_VERSION: i64 = proto::Version::IrVersion as i64;

/// Reads a model, and any external data from the folder that it is in.
pub fn read(path: &Path) -> Result<Model> {
    Ok(read_with_files(path)?.0)
}

/// Like [`read`], and also returns every file that the model consists of, so that no output replaces one.
pub fn read_with_files(path: &Path) -> Result<(Model, Vec<PathBuf>)> {
    ensure!(!path.is_dir(), "cannot read the model {}: it is a folder; name an .onnx file", path.display());
    let reader = read::Reader { folder: path.parent(), files: vec![path.to_owned()].into() };
    let bytes = fs::read(path).with_context(|| format!("cannot read the model {}", path.display()))?;
    let model = parse(bytes.into(), &reader).with_context(|| path.display().to_string())?;
    Ok((model, reader.files.into_inner()))
}

/// Reads a model that has no external data.
pub fn from_bytes(bytes: &[u8]) -> Result<Model> {
    parse(Bytes::copy_from_slice(bytes), &read::Reader::default())
}

fn parse(bytes: Bytes, reader: &read::Reader) -> Result<Model> {
    const NOT_ONNX: &str = "this is not an ONNX model, or it was cut short; export or copy it again";
    ensure!(!bytes.starts_with(b"version https://git-lfs"), "this is a Git LFS pointer; run `git lfs pull`");
    let model = proto::ModelProto::decode(bytes).ok().context(NOT_ONNX)?;
    ensure!(model.graph.is_some() && model.ir_version.is_some() && !model.opset_import.is_empty(), NOT_ONNX);
    let version = model.ir_version();
    ensure!(
        version <= NEWEST_IR_VERSION,
        "its IR version is {version}, and the newest supported is {NEWEST_IR_VERSION}"
    );
    reader.model(model)
}

/// The files of a model.
pub struct Encoded {
    pub model: Vec<u8>,
    /// The external data, if any tensor is stored that way.
    pub data: Option<Vec<u8>>,
}

/// `data_name` is the name that the file of external data will have, beside the model.
pub fn encode(model: &Model, data_name: &str) -> Result<Encoded> {
    let mut writer = write::Writer { data_name, data: None };
    let encoded = writer.model(model)?;
    let size = encoded.encoded_len();
    ensure!(size <= i32::MAX as usize, "the model takes {size} bytes, over the 2 GiB that one ONNX file can hold");
    Ok(Encoded { model: encoded.encode_to_vec(), data: writer.data })
}

#[cfg(test)]
mod tests;
