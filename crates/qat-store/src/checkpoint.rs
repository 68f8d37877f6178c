//! Checkpoints: safetensors files, with our header as JSON under one metadata key.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use indexmap::IndexMap;
use qat_graph::{DType, Tensor};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::{parse_versioned, with_version, write_file};

/// One key, because safetensors writes several in an order that varies from run to run.
const HEADER_KEY: &str = "qat";

const TYPES: [(DType, Dtype); 12] = [
    (DType::Float32, Dtype::F32),
    (DType::Float16, Dtype::F16),
    (DType::Float64, Dtype::F64),
    (DType::Int8, Dtype::I8),
    (DType::UInt8, Dtype::U8),
    (DType::Int16, Dtype::I16),
    (DType::UInt16, Dtype::U16),
    (DType::Int32, Dtype::I32),
    (DType::UInt32, Dtype::U32),
    (DType::Int64, Dtype::I64),
    (DType::UInt64, Dtype::U64),
    (DType::Bool, Dtype::BOOL),
];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Checkpoint {
    pub tensors: IndexMap<String, Tensor>,
    pub header: Header,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Header {
    /// The hash of the artifacts that this state was trained with. The initial checkpoint is part of that hash.
    pub artifacts: Option<String>,
    /// Completed updates.
    pub step: u64,
    /// Completed passes over the data, and the samples taken from the next one.
    pub epoch: u64,
    pub samples_into_epoch: u64,
    pub seed: u64,
    pub properties: BTreeMap<String, Property>,
    #[serde(skip_serializing_if = "History::is_empty")]
    pub history: History,
    /// What `qat train` needs to go on from here.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run: Option<serde_json::Value>,
    /// If the run had scored this state as far worse than its start, the two scores in words.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub setback: Option<String>,
    /// How the training data was read, unless it was arrays.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub preprocessing: Option<serde_json::Value>,
}

impl Header {
    /// Refuses to hand over a state that its own run has scored as ruined.
    pub fn ensure_no_setback(&self, path: &Path) -> Result<()> {
        let Some(setback) = &self.setback else { return Ok(()) };
        anyhow::bail!(
            "{} is far worse than its start: {setback}; resume the run, or train with a lower --lr",
            path.display()
        )
    }
}

/// A header as a file has it.
#[derive(Serialize, Deserialize)]
struct Sealed {
    /// See [`checksum`]. A file that another program has written may lack it.
    checksum: Option<String>,
    #[serde(flatten)]
    header: Header,
    #[serde(flatten, skip_serializing)]
    others: BTreeMap<String, IgnoredAny>,
}

/// Stands in a header while its checksum is computed.
const BLANK: &str = "00000000";

/// CRC-32 of the header's text, and of each tensor's name, type, shape and bytes in the order of the names.
fn checksum(header: &str, tensors: &IndexMap<String, Tensor>) -> String {
    let mut sum = crc32fast::Hasher::new();
    sum.update(header.as_bytes());
    for (name, tensor) in BTreeMap::from_iter(tensors) {
        sum.update(format!("{name}\0{}\0", tensor.dtype()).as_bytes());
        tensor.shape().iter().for_each(|&size| sum.update(&(size as u64).to_le_bytes()));
        sum.update(tensor.bytes());
    }
    format!("{:08x}", sum.finalize())
}

fn with_checksum(header: &str, old: &str, new: &str) -> String {
    header.replacen(&format!("\"checksum\":\"{old}\""), &format!("\"checksum\":\"{new}\""), 1)
}

/// How a run went, for its report.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct History {
    /// Steps, each with the mean training loss since the one before.
    pub losses: Vec<(u64, f64)>,
    /// Steps, each with the loss on the eval data and the value of any other metric.
    pub scores: Vec<(u64, f64, Option<f64>)>,
    /// The name of that metric.
    pub metric: String,
}

impl History {
    fn is_empty(&self) -> bool {
        self.losses.is_empty() && self.scores.is_empty()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Property {
    Int(i64),
    /// As text, because JSON has no infinity or NaN.
    Float(String),
    Text(String),
}

fn read_index(file: &mut dyn Read, length: u64) -> Result<(Metadata, Option<Sealed>)> {
    const DAMAGED: &str = "this is not a checkpoint, or it was cut short; restore it, or generate or train again";
    let (mut prefix, mut json) = ([0; 8], Vec::new());
    file.read_exact(&mut prefix).ok().context(DAMAGED)?;
    let data_length = length.checked_sub(u64::from_le_bytes(prefix).saturating_add(8)).context(DAMAGED)?;
    file.take(u64::from_le_bytes(prefix)).read_to_end(&mut json)?;
    let index: Metadata = serde_json::from_slice(&json).ok().context(DAMAGED)?;
    ensure!(index.data_len() as u64 == data_length, DAMAGED);
    let json = index.metadata().as_ref().and_then(|entries| entries.get(HEADER_KEY));
    let sealed = json.map(|json| parse_versioned(json.as_bytes())).transpose()?;
    Ok((index, sealed))
}

impl Checkpoint {
    pub fn load(path: &Path) -> Result<Self> {
        Self::opening(path, Self::read)
    }

    /// Reads no tensors, and so cannot verify the checksum.
    pub fn load_header(path: &Path) -> Result<Header> {
        Self::opening(path, |file, length| {
            Ok(read_index(file, length)?.1.map(|sealed| sealed.header).unwrap_or_default())
        })
    }

    fn opening<T>(path: &Path, read: fn(&mut dyn Read, u64) -> Result<T>) -> Result<T> {
        let shown = path.display();
        ensure!(!path.is_dir(), "{shown} is a folder; name a checkpoint in it, such as checkpoint.safetensors");
        ensure!(path.exists(), "the checkpoint {shown} does not exist; check the path, or run qat-gen again");
        let opened = File::open(path).and_then(|file| Ok((file.metadata()?.len(), file)));
        let (length, file) = opened.with_context(|| format!("cannot read the checkpoint {shown}"))?;
        read(&mut BufReader::new(file), length).with_context(|| shown.to_string())
    }

    /// Tensors come in the order of their names. A file with no header of ours is a state before any step.
    pub fn read(file: &mut dyn Read, length: u64) -> Result<Self> {
        let (index, sealed) = read_index(file, length)?;
        let metadata = index.metadata().clone().unwrap_or_default();
        let (mut tensors, mut entries) = (IndexMap::new(), Vec::from_iter(index.tensors()));
        entries.sort_by_key(|(_, info)| info.data_offsets);
        for (name, TensorInfo { dtype, shape, data_offsets: (start, end) }) in entries {
            let known = TYPES.iter().find(|(_, stored)| stored == dtype);
            let dtype = known.with_context(|| format!("the tensor '{name}' has the type {dtype}"))?.0;
            let tensor = Tensor::read(dtype, shape, file, (end - start) as u64);
            tensors.insert(name.clone(), tensor.with_context(|| format!("the tensor '{name}'"))?);
        }
        tensors.sort_keys();
        // Damage can also hit the very names that announce a checksum.
        let is_whole = match &sealed {
            Some(Sealed { checksum: Some(stated), .. }) => {
                *stated == checksum(&with_checksum(&metadata[HEADER_KEY], stated, BLANK), &tensors)
            }
            Some(Sealed { others, .. }) => others.keys().all(|key| key == "format_version"),
            None => metadata.values().all(|text| !text.starts_with("{\"format_version\"")),
        };
        ensure!(is_whole, "it is damaged, as its checksum does not match; restore it, or generate or train again");
        Ok(Self { tensors, header: sealed.map(|sealed| sealed.header).unwrap_or_default() })
    }

    /// The widest types come first, so that each tensor is aligned.
    pub fn write(&self, file: &mut dyn Write) -> Result<()> {
        let (mut tensors, mut entries, mut end) = (Vec::from_iter(&self.tensors), Vec::new(), 0);
        tensors.sort_by_key(|(name, tensor)| (Reverse(tensor.dtype().bits()), *name));
        for &(name, tensor) in &tensors {
            ensure!(name != "__metadata__", "safetensors reserves the name '{name}'; rename that weight in the model");
            let dtype = TYPES.iter().find(|(dtype, _)| *dtype == tensor.dtype());
            let dtype = dtype.with_context(|| format!("a checkpoint cannot hold '{name}' as {}", tensor.dtype()))?.1;
            let data_offsets = (end, end + tensor.bytes().len());
            entries.push((name.clone(), TensorInfo { dtype, shape: tensor.shape().to_vec(), data_offsets }));
            end = data_offsets.1;
        }
        let sealed = Sealed { checksum: Some(BLANK.into()), header: self.header.clone(), others: BTreeMap::new() };
        let blank = serde_json::to_string(&with_version(&sealed))?;
        let header = [(HEADER_KEY.to_owned(), with_checksum(&blank, BLANK, &checksum(&blank, &self.tensors)))];
        let mut json = serde_json::to_vec(&Metadata::new(Some(header.into_iter().collect()), entries)?)?;
        json.resize(json.len().next_multiple_of(8), b' ');
        file.write_all(&[&(json.len() as u64).to_le_bytes(), &json[..]].concat())?;
        Ok(tensors.into_iter().try_for_each(|(_, tensor)| file.write_all(tensor.bytes()))?)
    }

    pub fn from_bytes(mut bytes: &[u8]) -> Result<Self> {
        let length = bytes.len() as u64;
        Self::read(&mut bytes, length).context("the checkpoint in memory")
    }

    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.write(&mut bytes).map(|()| bytes)
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        write_file(path, |file| self.write(file))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn to_bytes(checkpoint: &Checkpoint) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        checkpoint.write(&mut bytes).map(|()| bytes)
    }

    fn from_bytes(bytes: &[u8]) -> Result<Checkpoint> {
        Checkpoint::read(&mut { bytes }, bytes.len() as u64)
    }

    fn sample() -> Checkpoint {
        let tensors = [("scale", Tensor::scalar(0.5)), ("zero", Tensor::zeros(DType::UInt16, &[2, 1]))];
        let properties = [("best".to_owned(), Property::Float("inf".into()))].into();
        let header = Header { artifacts: Some("abc".into()), step: 7, seed: u64::MAX, properties, ..Header::default() };
        Checkpoint { tensors: tensors.map(|(name, tensor)| (name.to_owned(), tensor)).into(), header }
    }

    #[test]
    fn a_checkpoint_comes_back_whole() {
        assert_eq!(from_bytes(&to_bytes(&sample()).unwrap()).unwrap(), sample());
    }

    #[test]
    fn no_flipped_bit_and_no_cut_goes_unnoticed() {
        let bytes = to_bytes(&sample()).unwrap();
        for (at, bit) in (0..bytes.len()).flat_map(|at| (0..8).map(move |bit| (at, bit))) {
            let mut flipped = bytes.clone();
            flipped[at] ^= 1 << bit;
            assert!(from_bytes(&flipped).is_err() && from_bytes(&bytes[..at]).is_err(), "byte {at}, bit {bit}");
        }
    }

    #[test]
    fn the_name_that_safetensors_reserves_is_refused() {
        let mut checkpoint = sample();
        checkpoint.tensors.insert("__metadata__".into(), Tensor::scalar(1.0));
        assert!(to_bytes(&checkpoint).unwrap_err().to_string().contains("reserves the name '__metadata__'"));
    }

    #[test]
    fn a_short_file_and_a_newer_format_are_refused() {
        let mut bytes = to_bytes(&sample()).unwrap();
        assert!(from_bytes(&bytes[..bytes.len() - 1]).unwrap_err().to_string().contains("cut short"));
        let marker = br#"format_version\":"#;
        let at = bytes.windows(marker.len()).position(|window| window == marker).unwrap();
        bytes[at + marker.len()] = b'9';
        assert!(from_bytes(&bytes).unwrap_err().to_string().contains("version 9, and this release reads up to 1"));
    }
}
