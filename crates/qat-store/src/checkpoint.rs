//! Checkpoints: safetensors files, with our header as JSON under one metadata key.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use indexmap::IndexMap;
use qat_graph::{DType, Tensor};
use safetensors::{Dtype, SafeTensors, View};
use serde::{Deserialize, Serialize};

use crate::{Staging, parse_versioned, with_version};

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
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Property {
    Int(i64),
    /// As text, because JSON has no infinity or NaN.
    Float(String),
    Text(String),
}

struct Entry<'a>(&'a Tensor, Dtype);

impl View for Entry<'_> {
    fn dtype(&self) -> Dtype {
        self.1
    }

    fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    fn data(&self) -> Cow<'_, [u8]> {
        self.0.bytes().into()
    }

    fn data_len(&self) -> usize {
        self.0.bytes().len()
    }
}

impl Checkpoint {
    pub fn load(path: &Path) -> Result<Self> {
        let shown = path.display();
        ensure!(!path.is_dir(), "{shown} is a folder; name a checkpoint in it, such as checkpoint.safetensors");
        ensure!(path.exists(), "the checkpoint {shown} does not exist; check the path, or run qat-gen again");
        let bytes = fs::read(path).with_context(|| format!("cannot read the checkpoint {shown}"))?;
        Self::from_bytes(&bytes).with_context(|| shown.to_string())
    }

    /// Tensors come in the order of their names. A file with no header of ours is a state before any step.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        const DAMAGED: &str = "this is not a checkpoint, or it was cut short; restore it, or generate or train again";
        let (file, (_, metadata)) = SafeTensors::deserialize(bytes)
            .and_then(|file| Ok((file, SafeTensors::read_metadata(bytes)?)))
            .context(DAMAGED)?;
        let json = metadata.metadata().as_ref().and_then(|entries| entries.get(HEADER_KEY));
        let header = json.map(|json| parse_versioned(json.as_bytes())).transpose()?.unwrap_or_default();
        let mut tensors = IndexMap::new();
        for (name, view) in file.iter() {
            let dtype = TYPES.iter().find(|(_, stored)| *stored == view.dtype());
            let dtype = dtype.with_context(|| format!("the tensor '{name}' has the type {}", view.dtype()))?.0;
            tensors.insert(name.to_owned(), Tensor::from_bytes(dtype, view.shape(), view.data())?);
        }
        tensors.sort_keys();
        Ok(Self { tensors, header })
    }

    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut entries = Vec::new();
        for (name, tensor) in &self.tensors {
            ensure!(name != "__metadata__", "safetensors reserves the name '{name}'; rename that weight in the model");
            let dtype = TYPES.iter().find(|(dtype, _)| *dtype == tensor.dtype());
            let dtype = dtype.with_context(|| format!("a checkpoint cannot hold '{name}' as {}", tensor.dtype()))?.1;
            entries.push((name, Entry(tensor, dtype)));
        }
        let header = serde_json::to_string(&with_version(&self.header))?;
        Ok(safetensors::serialize(entries, Some([(HEADER_KEY.to_owned(), header)].into_iter().collect()))?)
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        let mut staging = Staging::default();
        staging.add(path, &self.to_bytes()?)?;
        staging.commit()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> Checkpoint {
        let tensors = [("scale", Tensor::scalar(0.5)), ("zero", Tensor::zeros(DType::UInt16, &[2, 1]))];
        let properties = [("best".to_owned(), Property::Float("inf".into()))].into();
        let header = Header { artifacts: Some("abc".into()), step: 7, seed: u64::MAX, properties, ..Header::default() };
        Checkpoint { tensors: tensors.map(|(name, tensor)| (name.to_owned(), tensor)).into(), header }
    }

    #[test]
    fn a_checkpoint_comes_back_whole() {
        assert_eq!(Checkpoint::from_bytes(&sample().to_bytes().unwrap()).unwrap(), sample());
    }

    #[test]
    fn the_name_that_safetensors_reserves_is_refused() {
        let mut checkpoint = sample();
        checkpoint.tensors.insert("__metadata__".into(), Tensor::scalar(1.0));
        assert!(checkpoint.to_bytes().unwrap_err().to_string().contains("reserves the name '__metadata__'"));
    }

    #[test]
    fn a_short_file_and_a_newer_format_are_refused() {
        let mut bytes = sample().to_bytes().unwrap();
        assert!(Checkpoint::from_bytes(&bytes[..bytes.len() - 1]).unwrap_err().to_string().contains("cut short"));
        let marker = br#"format_version\":"#;
        let at = bytes.windows(marker.len()).position(|window| window == marker).unwrap();
        bytes[at + marker.len()] = b'9';
        assert!(
            Checkpoint::from_bytes(&bytes)
                .unwrap_err()
                .to_string()
                .contains("version 9, and this release reads up to 1")
        );
    }
}
