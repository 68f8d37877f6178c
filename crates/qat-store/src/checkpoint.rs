//! Checkpoints: safetensors files, with our header as JSON under one metadata key.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use indexmap::IndexMap;
use qat_base::{ErrorKind, WithKind};
use qat_graph::{DType, Tensor};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::atomic::write_file;
use crate::header::Header;
use crate::version::{parse_versioned, with_version};

/// The metadata key of our header. There is only one, because safetensors writes several in an
/// order that varies from run to run.
const HEADER_KEY: &str = "qat";

/// Stands for the checksum in a header while that is computed.
const BLANK_CHECKSUM: &str = "00000000";

/// The element types that a checkpoint can hold, each with its safetensors type.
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

/// A model's weights and its optimizer's state, with the position of the run that made them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Checkpoint {
    /// The tensors, by name.
    pub tensors: IndexMap<String, Tensor>,
    /// Everything else.
    pub header: Header,
}

impl Checkpoint {
    /// Reads a checkpoint file, and verifies its checksum.
    pub fn load(path: &Path) -> Result<Self> {
        Self::load_sharing(path, &IndexMap::new())
    }

    /// Does what [`Checkpoint::load`] does. A tensor that equals its namesake in `known` shares the
    /// memory of that, so that a teacher's weights are not held twice.
    pub fn load_sharing(path: &Path, known: &IndexMap<String, Tensor>) -> Result<Self> {
        read_file(path, |file, length| Self::read(file, length, known))
    }

    /// Reads only the header of a checkpoint file, and so cannot verify the checksum.
    pub fn load_header(path: &Path) -> Result<Header> {
        read_file(path, |file, length| {
            Ok(Index::read(file, length)?.into_header())
        })
    }

    /// Reads a checkpoint of `length` bytes. Its tensors come in the order of their names. A file
    /// with no header of ours is a state before any step.
    fn read(file: &mut dyn Read, length: u64, known: &IndexMap<String, Tensor>) -> Result<Self> {
        let index = Index::read(file, length)?;
        let tensors = index.read_tensors(file, known)?;
        ensure!(
            index.matches_checksum(&tensors),
            "it is damaged, as its checksum does not match; restore it, or generate or train again"
        );
        Ok(Self {
            tensors,
            header: index.into_header(),
        })
    }

    /// Writes the checkpoint. The widest types come first, so that each tensor is aligned.
    pub fn write(&self, file: &mut dyn Write) -> Result<()> {
        let mut tensors = Vec::from_iter(&self.tensors);
        tensors.sort_by_key(|(name, tensor)| (Reverse(tensor.dtype().bits()), *name));
        let entries = index_entries(&tensors).with_kind(ErrorKind::InvalidModel)?;
        let metadata = [(HEADER_KEY.to_owned(), self.sealed_header()?)]
            .into_iter()
            .collect();
        let mut json = serde_json::to_vec(&Metadata::new(Some(metadata), entries)?)?;
        json.resize(json.len().next_multiple_of(8), b' ');
        file.write_all(&[&(json.len() as u64).to_le_bytes(), &json[..]].concat())?;
        for (_, tensor) in tensors {
            file.write_all(tensor.bytes())?;
        }
        Ok(())
    }

    /// Returns the header's JSON, with the format version and the checksum.
    fn sealed_header(&self) -> Result<String> {
        let sealed = SealedHeader {
            checksum: Some(BLANK_CHECKSUM.into()),
            header: self.header.clone(),
            other_fields: BTreeMap::new(),
        };
        let blank = serde_json::to_string(&with_version(&sealed))?;
        Ok(replace_checksum(
            &blank,
            BLANK_CHECKSUM,
            &checksum(&blank, &self.tensors),
        ))
    }

    /// Reads a checkpoint that is in memory.
    pub fn from_bytes(mut bytes: &[u8]) -> Result<Self> {
        let length = bytes.len() as u64;
        let checkpoint =
            Self::read(&mut bytes, length, &IndexMap::new()).context("the checkpoint in memory");
        checkpoint.with_kind(ErrorKind::InvalidArtifacts)
    }

    /// Returns the bytes of the checkpoint's file.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.write(&mut bytes)?;
        Ok(bytes)
    }

    /// Writes the checkpoint to a file, whole or not at all.
    pub fn save(&self, path: &Path) -> Result<()> {
        write_file(path, |file| self.write(file))
    }
}

/// Opens a checkpoint file, and gives it to `read` with its length. Errors name the file.
fn read_file<T>(path: &Path, read: impl FnOnce(&mut dyn Read, u64) -> Result<T>) -> Result<T> {
    let shown = path.display();
    let open_and_read = || {
        ensure!(
            !path.is_dir(),
            "{shown} is a folder; name a checkpoint in it, such as checkpoint.safetensors"
        );
        ensure!(
            path.exists(),
            "the checkpoint {shown} does not exist; check the path, or run qat-gen again"
        );
        let unreadable = || format!("cannot read the checkpoint {shown}");
        let file = File::open(path).with_context(unreadable)?;
        let length = file.metadata().with_context(unreadable)?.len();
        read(&mut BufReader::new(file), length).with_context(|| shown.to_string())
    };
    open_and_read().with_kind(ErrorKind::InvalidArtifacts)
}

/// Describes tensors that will be written one after another, in this order.
fn index_entries(tensors: &[(&String, &Tensor)]) -> Result<Vec<(String, TensorInfo)>> {
    let mut entries = Vec::new();
    let mut start = 0;
    for &(name, tensor) in tensors {
        ensure!(
            name != "__metadata__",
            "safetensors reserves the name '{name}'; rename that weight in the model"
        );
        let Some(&(_, dtype)) = TYPES.iter().find(|(own, _)| *own == tensor.dtype()) else {
            bail!("a checkpoint cannot hold '{name}' as {}", tensor.dtype())
        };
        let end = start + tensor.bytes().len();
        let info = TensorInfo {
            dtype,
            shape: tensor.shape().to_vec(),
            data_offsets: (start, end),
        };
        entries.push((name.clone(), info));
        start = end;
    }
    Ok(entries)
}

/// A header as a file has it.
#[derive(Serialize, Deserialize)]
struct SealedHeader {
    /// The file's [`checksum`]. A file that another program has written may lack it.
    checksum: Option<String>,
    #[serde(flatten)]
    header: Header,
    #[serde(flatten, skip_serializing)]
    other_fields: BTreeMap<String, IgnoredAny>,
}

/// What a checkpoint file holds before the data of its tensors.
struct Index {
    safetensors: Metadata,
    sealed: Option<SealedHeader>,
}

impl Index {
    /// Reads the start of a file of `length` bytes, and checks that the rest is as long as it says.
    fn read(file: &mut dyn Read, length: u64) -> Result<Self> {
        const DAMAGED: &str = "this is not a checkpoint, or it was cut short; restore it, or \
                               generate or train again";
        let mut prefix = [0; 8];
        file.read_exact(&mut prefix).ok().context(DAMAGED)?;
        let json_length = u64::from_le_bytes(prefix);
        let data_length = length
            .checked_sub(json_length.saturating_add(8))
            .context(DAMAGED)?;
        let mut json = Vec::new();
        file.take(json_length).read_to_end(&mut json)?;
        let safetensors: Metadata = serde_json::from_slice(&json).ok().context(DAMAGED)?;
        ensure!(safetensors.data_len() as u64 == data_length, DAMAGED);
        let header = safetensors
            .metadata()
            .as_ref()
            .and_then(|entries| entries.get(HEADER_KEY));
        let sealed = header
            .map(|json| parse_versioned(json.as_bytes()))
            .transpose()?;
        Ok(Self {
            safetensors,
            sealed,
        })
    }

    /// Reads the tensors that follow the index, and sorts them by name.
    fn read_tensors(
        &self,
        file: &mut dyn Read,
        known: &IndexMap<String, Tensor>,
    ) -> Result<IndexMap<String, Tensor>> {
        let mut entries = Vec::from_iter(self.safetensors.tensors());
        entries.sort_by_key(|(_, info)| info.data_offsets);
        let mut tensors = IndexMap::new();
        for (name, info) in entries {
            let Some(&(dtype, _)) = TYPES.iter().find(|(_, stored)| *stored == info.dtype) else {
                bail!("the tensor '{name}' has the type {}", info.dtype)
            };
            let (start, end) = info.data_offsets;
            let tensor = Tensor::read(dtype, &info.shape, file, (end - start) as u64);
            let tensor = tensor.with_context(|| format!("the tensor '{name}'"))?;
            let same = known.get(&name).filter(|known| **known == tensor);
            tensors.insert(name, same.cloned().unwrap_or(tensor));
        }
        tensors.sort_keys();
        Ok(tensors)
    }

    /// Whether the file's checksum holds, or the file never had one.
    fn matches_checksum(&self, tensors: &IndexMap<String, Tensor>) -> bool {
        let Some(metadata) = self.safetensors.metadata() else {
            return true;
        };
        match &self.sealed {
            Some(SealedHeader {
                checksum: Some(stated),
                ..
            }) => {
                let blank = replace_checksum(&metadata[HEADER_KEY], stated, BLANK_CHECKSUM);
                *stated == checksum(&blank, tensors)
            }
            // Damage can also hit the very names that announce a checksum.
            Some(sealed) => sealed
                .other_fields
                .keys()
                .all(|key| key == "format_version"),
            None => metadata
                .values()
                .all(|text| !text.starts_with("{\"format_version\"")),
        }
    }

    fn into_header(self) -> Header {
        self.sealed.map(|sealed| sealed.header).unwrap_or_default()
    }
}

/// Returns the CRC-32 of the header's text, and of each tensor's name, type, shape and bytes in
/// the order of the names.
fn checksum(header: &str, tensors: &IndexMap<String, Tensor>) -> String {
    let mut sum = crc32fast::Hasher::new();
    sum.update(header.as_bytes());
    for (name, tensor) in BTreeMap::from_iter(tensors) {
        sum.update(format!("{name}\0{}\0", tensor.dtype()).as_bytes());
        for &size in tensor.shape() {
            sum.update(&(size as u64).to_le_bytes());
        }
        sum.update(tensor.bytes());
    }
    format!("{:08x}", sum.finalize())
}

/// Changes the checksum in a header's text, and no other byte of it.
fn replace_checksum(header: &str, old: &str, new: &str) -> String {
    header.replacen(
        &format!("\"checksum\":\"{old}\""),
        &format!("\"checksum\":\"{new}\""),
        1,
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::header::Property;

    fn from_bytes(bytes: &[u8]) -> Result<Checkpoint> {
        Checkpoint::read(&mut { bytes }, bytes.len() as u64, &IndexMap::new())
    }

    fn sample() -> Checkpoint {
        let tensors = [
            ("scale", Tensor::scalar(0.5)),
            ("zero", Tensor::zeros(DType::UInt16, &[2, 1])),
        ];
        let properties = [("best".to_owned(), Property::Float("inf".into()))].into();
        let header = Header {
            artifacts: Some("abc".into()),
            step: 7,
            seed: u64::MAX,
            properties,
            ..Header::default()
        };
        Checkpoint {
            tensors: tensors
                .map(|(name, tensor)| (name.to_owned(), tensor))
                .into(),
            header,
        }
    }

    #[test]
    fn a_checkpoint_comes_back_whole() {
        assert_eq!(from_bytes(&sample().to_bytes().unwrap()).unwrap(), sample());
    }

    #[test]
    fn no_flipped_bit_and_no_cut_goes_unnoticed() {
        let bytes = sample().to_bytes().unwrap();
        for (at, bit) in (0..bytes.len()).flat_map(|at| (0..8).map(move |bit| (at, bit))) {
            let mut flipped = bytes.clone();
            flipped[at] ^= 1 << bit;
            assert!(
                from_bytes(&flipped).is_err() && from_bytes(&bytes[..at]).is_err(),
                "byte {at}, bit {bit}"
            );
        }
    }

    #[test]
    fn the_name_that_safetensors_reserves_is_refused() {
        let mut checkpoint = sample();
        checkpoint
            .tensors
            .insert("__metadata__".into(), Tensor::scalar(1.0));
        assert!(
            checkpoint
                .to_bytes()
                .unwrap_err()
                .to_string()
                .contains("reserves the name '__metadata__'")
        );
    }

    #[test]
    fn a_short_file_and_a_newer_format_are_refused() {
        let mut bytes = sample().to_bytes().unwrap();
        assert!(
            from_bytes(&bytes[..bytes.len() - 1])
                .unwrap_err()
                .to_string()
                .contains("cut short")
        );
        let error = Checkpoint::from_bytes(&bytes[..9]).unwrap_err();
        assert_eq!(ErrorKind::of(&error), Some(ErrorKind::InvalidArtifacts));
        let marker = br#"format_version\":"#;
        let at = bytes
            .windows(marker.len())
            .position(|window| window == marker)
            .unwrap();
        bytes[at + marker.len()] = b'9';
        assert!(
            from_bytes(&bytes)
                .unwrap_err()
                .to_string()
                .contains("version 9, and this release reads up to 1")
        );
    }
}
