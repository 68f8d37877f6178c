//! ONNX files to [`Model`]s and back. Fields that the graph type does not model stay encoded in its `rest` fields,
//! so nothing is lost. Only sparse initializers change: they become dense.
//!
//! Internal to `qat`: this crate has no stable API.

mod external;
mod metadata;
mod read;
mod sparse;
mod tensor;
mod wire;
mod write;

#[allow(clippy::all, dead_code)]
mod proto {
    include!(concat!(env!("OUT_DIR"), "/onnx.rs"));
}

use std::fs::{self, File};
use std::io::{self, BufReader, Cursor, SeekFrom};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use prost::Message;
use prost::bytes::Bytes;
use qat_graph::Model;

pub use metadata::{metadata, read_metadata, set_metadata};
use wire::Source;

/// prost drops fields that its schema lacks, so a newer file could lose something.
const NEWEST_IR_VERSION: i64 = proto::Version::IrVersion as i64;

/// Reads a model, and any external data from the folder that it is in.
pub fn read(path: &Path) -> Result<Model> {
    Ok(read_with_files(path)?.0)
}

/// Like [`read`], and also returns every file that the model consists of, so that no output replaces one.
pub fn read_with_files(path: &Path) -> Result<(Model, Vec<PathBuf>)> {
    ensure!(!path.is_dir(), "cannot read the model {}: it is a folder; name an .onnx file", path.display());
    let open = || -> io::Result<Box<dyn Source>> {
        Ok(match fs::metadata(path)?.is_file() {
            true => Box::new(BufReader::new(File::open(path)?)),
            false => Box::new(Cursor::new(fs::read(path)?)),
        })
    };
    let mut source = open().with_context(|| format!("cannot read the model {}", path.display()))?;
    let mut files = vec![path.to_owned()];
    let model = parse(&mut source, Some(path), &mut files).with_context(|| path.display().to_string())?;
    Ok((model, files))
}

/// Reads a model that has no external data.
pub fn from_bytes(bytes: &[u8]) -> Result<Model> {
    parse(&mut Cursor::new(bytes), None, &mut Vec::new())
}

fn parse(source: &mut dyn Source, path: Option<&Path>, files: &mut Vec<PathBuf>) -> Result<Model> {
    const NOT_ONNX: &str = "this is not an ONNX model, or it was cut short; export or copy it again";
    let length = source.seek(SeekFrom::End(0))?;
    source.rewind()?;
    let is_pointer = source.fill_buf()?.starts_with(b"version https://git-lfs");
    ensure!(!is_pointer, "this is a Git LFS pointer; run `git lfs pull`");
    let pieces = wire::replace_raw_data(source, length, &mut read::note_span).ok().context(NOT_ONNX)?;
    let model = proto::ModelProto::decode(Bytes::from(pieces.concat())).map_err(|error| {
        // prost takes 100 messages within each other, and a subgraph adds three.
        anyhow!(if error.to_string().contains("recursion limit") {
            "its graphs or types nest deeper than the limit of 30"
        } else {
            NOT_ONNX
        })
    })?;
    ensure!(model.graph.is_some() && model.ir_version.is_some() && !model.opset_import.is_empty(), NOT_ONNX);
    let version = model.ir_version();
    ensure!(
        version <= NEWEST_IR_VERSION,
        "its IR version is {version}, and the newest supported is {NEWEST_IR_VERSION}"
    );
    read::Reader { path, files: files.into() }.model(model, source)
}

/// The files of a model.
pub struct Encoded<T = Vec<u8>> {
    pub model: T,
    /// The external data, if any tensor is stored that way.
    pub data: Option<T>,
}

/// `data_name` is the name that the file of external data will have, beside the model.
pub fn encode(model: &Model, data_name: &str) -> Result<Encoded> {
    let Encoded { model, data } = encode_in_pieces(model, data_name)?;
    Ok(Encoded { model: model.concat(), data: data.map(|pieces| pieces.concat()) })
}

/// Like [`encode`], in pieces that share the memory of the tensors.
pub fn encode_in_pieces(model: &Model, data_name: &str) -> Result<Encoded<Vec<Bytes>>> {
    let mut writer = write::Writer { data_name, data: None };
    let mut encoded = writer.model(model)?;
    let size = encoded.encoded_len();
    ensure!(size <= i32::MAX as usize, "the model takes {size} bytes, over the 2 GiB that one ONNX file can hold");
    let initializers = encoded.graph.iter_mut().flat_map(|graph| &mut graph.initializer);
    let weights: Vec<Bytes> = initializers.filter_map(|tensor| tensor.raw_data.as_mut().map(std::mem::take)).collect();
    let (rest, mut weights) = (encoded.encode_to_vec(), weights.into_iter());
    let put_back = &mut |_: &mut dyn Source, _| Ok(weights.next().unwrap_or_default());
    let model = wire::replace_raw_data(&mut Cursor::new(&rest), rest.len() as u64, put_back)?;
    Ok(Encoded { model, data: writer.data.map(|data| data.pieces) })
}

#[cfg(test)]
mod tests;
