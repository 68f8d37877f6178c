//! The keys and values in a model's `metadata_props`.

use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use anyhow::{Context, Result};
use prost::Message;
use prost::bytes::Bytes;
use qat_graph::{Model, Opaque};

use crate::{proto, wire};

/// Returns a model's metadata.
pub fn metadata(model: &Model) -> Result<Vec<(String, String)>> {
    Ok(entries(&proto::ModelProto::decode(
        model.rest.0.as_slice(),
    )?))
}

/// Returns the metadata of a model file, without reading its weights.
pub fn read_metadata(path: &Path) -> Result<Vec<(String, String)>> {
    let read = || {
        let file = File::open(path)?;
        let length = file.metadata()?.len();
        let pieces =
            wire::replace_raw_data(&mut BufReader::new(file), length, &mut wire::Span::skip)?;
        anyhow::Ok(entries(&proto::ModelProto::decode(Bytes::from(
            pieces.concat(),
        ))?))
    };
    read().with_context(|| format!("cannot read the model {}", path.display()))
}

/// Adds entries to a model's metadata, each in place of any that has its key. The others stay.
pub fn set_metadata(model: &mut Model, entries: Vec<(String, String)>) -> Result<()> {
    let mut rest = proto::ModelProto::decode(model.rest.0.as_slice())?;
    for (key, value) in entries {
        match rest
            .metadata_props
            .iter_mut()
            .find(|entry| entry.key() == key)
        {
            Some(entry) => entry.value = Some(value),
            None => rest.metadata_props.push(proto::StringStringEntryProto {
                key: Some(key),
                value: Some(value),
            }),
        }
    }
    model.rest = Opaque(rest.encode_to_vec());
    Ok(())
}

fn entries(model: &proto::ModelProto) -> Vec<(String, String)> {
    model
        .metadata_props
        .iter()
        .map(|entry| (entry.key().to_owned(), entry.value().to_owned()))
        .collect()
}
