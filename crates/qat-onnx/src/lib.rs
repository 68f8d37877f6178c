//! ONNX files to [`Model`]s and back. Fields that the graph type does not model stay encoded in its
//! `rest` fields, so nothing is lost. Only sparse initializers change: they become dense.
//!
//! Internal to `qat`: this crate has no stable API.

mod external;
mod metadata;
mod read;
mod sparse;
mod tensor;
mod wire;
mod write;

/// ONNX's protobuf messages, which `tests/schema.rs` generates from the schema.
#[allow(clippy::all, dead_code)]
mod proto {
    include!("../proto/onnx.rs");
}

use std::fs::{self, File};
use std::io::{self, BufReader, Cursor, SeekFrom};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use prost::Message;
use prost::bytes::Bytes;
use qat_graph::{Model, Tensor};

pub use external::Loading;
pub use metadata::{metadata, read_metadata, set_metadata};
use wire::ModelBytes;
pub use write::float_sequence;

/// The newest file format that is read. prost drops fields that its schema lacks, so a newer file
/// could lose something.
const NEWEST_IR_VERSION: i64 = proto::Version::IrVersion as i64;

const NOT_ONNX: &str = "this is not an ONNX model, or it was cut short; export or copy it again";

/// Reads a model, and any external data from the folder that it is in.
pub fn read(path: &Path) -> Result<Model> {
    Ok(read_with_files(path)?.0)
}

/// Reads a model as [`read()`] does, and also returns every file that it consists of, so that no
/// output replaces one.
pub fn read_with_files(path: &Path) -> Result<(Model, Vec<PathBuf>)> {
    load(path, Loading::AtOnce)
}

/// Does what [`read_with_files`] does, with a choice of when external data is read.
pub fn load(path: &Path, loading: Loading) -> Result<(Model, Vec<PathBuf>)> {
    ensure!(
        !path.is_dir(),
        "cannot read the model {}: it is a folder; name an .onnx file",
        path.display()
    );
    let mut source =
        open(path).with_context(|| format!("cannot read the model {}", path.display()))?;
    let mut files = vec![path.to_owned()];
    let model = parse(&mut source, Some(path), loading, &mut files)
        .with_context(|| path.display().to_string())?;
    Ok((model, files))
}

/// Reads a model that has no external data.
pub fn from_bytes(bytes: &[u8]) -> Result<Model> {
    parse(
        &mut Cursor::new(bytes),
        None,
        Loading::AtOnce,
        &mut Vec::new(),
    )
}

/// Reads a file that holds one tensor, as ONNX's tests and its model zoo have them. Returns the
/// tensor's name, which may be empty, and the tensor.
pub fn read_tensor(path: &Path) -> Result<(String, Tensor)> {
    const NO_TENSOR: &str = "it is no ONNX tensor of numbers, or it was cut short";
    let bytes = Bytes::from(fs::read(path).context("cannot open the file")?);
    let mut proto = proto::TensorProto::decode(bytes).context(NO_TENSOR)?;
    let name = proto.name.take().unwrap_or_default();
    let mut reader = read::ModelReader {
        path: Some(path),
        loading: Loading::AtOnce,
        files: &mut Vec::new(),
    };
    let tensor = reader.tensor(proto, None).context(NO_TENSOR)?.tensor;
    ensure!(tensor.dtype().bits() > 0, NO_TENSOR);
    Ok((name, tensor))
}

/// Opens a model's file. One that cannot seek, such as a pipe, is read into memory first.
fn open(path: &Path) -> io::Result<Box<dyn ModelBytes>> {
    if fs::metadata(path)?.is_file() {
        Ok(Box::new(BufReader::new(File::open(path)?)))
    } else {
        Ok(Box::new(Cursor::new(fs::read(path)?)))
    }
}

/// Reads a model from `source`, and adds the files of its external data to `files`.
fn parse(
    source: &mut dyn ModelBytes,
    path: Option<&Path>,
    loading: Loading,
    files: &mut Vec<PathBuf>,
) -> Result<Model> {
    let length = source.seek(SeekFrom::End(0))?;
    source.rewind()?;
    let is_pointer = source.fill_buf()?.starts_with(b"version https://git-lfs");
    ensure!(!is_pointer, "this is a Git LFS pointer; run `git lfs pull`");

    // The weights stay in the file for now, and are later read straight into their tensors.
    let pieces = wire::replace_raw_data(source, length, &mut wire::Span::skip)
        .ok()
        .context(NOT_ONNX)?;
    let model = match proto::ModelProto::decode(Bytes::from(pieces.concat())) {
        Ok(model) => model,
        // prost takes 100 messages within each other, and a subgraph adds three.
        Err(error) if error.to_string().contains("recursion limit") => {
            bail!("its graphs or types nest deeper than the limit of 30")
        }
        Err(_) => bail!(NOT_ONNX),
    };
    ensure!(
        model.graph.is_some() && model.ir_version.is_some() && !model.opset_import.is_empty(),
        NOT_ONNX
    );
    let version = model.ir_version();
    ensure!(
        version <= NEWEST_IR_VERSION,
        "its IR version is {version}, and the newest supported is {NEWEST_IR_VERSION}"
    );
    read::ModelReader {
        path,
        loading,
        files,
    }
    .model(model, source)
}

/// The contents of a model's files, each whole or in pieces.
pub struct Encoded<T = Vec<u8>> {
    /// The `.onnx` file.
    pub model: T,
    /// The file of external data, if any tensor is stored that way.
    pub data: Option<T>,
}

/// Encodes a model. `data_name` is the name that the file of external data will have, beside it.
pub fn encode(model: &Model, data_name: &str) -> Result<Encoded> {
    let Encoded { model, data } = encode_in_pieces(model, data_name)?;
    Ok(Encoded {
        model: model.concat(),
        data: data.map(|pieces| pieces.concat()),
    })
}

/// Encodes a model as [`encode`] does, in pieces that share the memory of its tensors.
pub fn encode_in_pieces(model: &Model, data_name: &str) -> Result<Encoded<Vec<Bytes>>> {
    let mut writer = write::ModelWriter {
        data_name,
        data: None,
    };
    let mut message = writer.model(model)?;
    let size = message.encoded_len();
    ensure!(
        size <= i32::MAX as usize,
        "the model takes {size} bytes, over the 2 GiB that one ONNX file can hold"
    );

    // prost would copy the weights, so it encodes the message with those left empty, and they are
    // then put back between its pieces.
    let mut weights = Vec::new();
    if let Some(graph) = &mut message.graph {
        let raw_data = graph
            .initializer
            .iter_mut()
            .filter_map(|tensor| tensor.raw_data.as_mut());
        weights.extend(raw_data.map(std::mem::take));
    }
    let skeleton = message.encode_to_vec();
    let mut weights = weights.into_iter();
    let put_back = &mut |_: &mut dyn ModelBytes, _| Ok(weights.next().unwrap_or_default());
    let model =
        wire::replace_raw_data(&mut Cursor::new(&skeleton), skeleton.len() as u64, put_back)?;
    Ok(Encoded {
        model,
        data: writer.data.map(|data| data.pieces),
    })
}

#[cfg(test)]
mod tests;
