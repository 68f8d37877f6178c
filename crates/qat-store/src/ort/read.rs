use std::fs::{self, File};
use std::io::{Seek, SeekFrom};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use qat_graph::{DType, Tensor, element_count};

use super::table::{Buffer, Table};
use super::{IDENTIFIER, OrtCheckpoint, VERSION, data_file};
use crate::Property;

impl OrtCheckpoint {
    pub fn load(path: &Path) -> Result<Self> {
        let bytes = fs::read(path).with_context(|| format!("cannot read the checkpoint {}", path.display()))?;
        Self::from_bytes(&bytes, Some(&data_file(path))).with_context(|| path.display().to_string())
    }

    /// `data` is where any external data lies.
    pub fn from_bytes(bytes: &[u8], data: Option<&Path>) -> Result<Self> {
        ensure!(bytes.get(4..8) == Some(IDENTIFIER.as_bytes()), "this is not a checkpoint of ONNX Runtime");
        let buffer = Buffer::new(bytes);
        let root = buffer.root()?;
        let version = i32::from_le_bytes(root.scalar(0, [0; 4])?);
        ensure!((1..=VERSION).contains(&version), "it has version {version}, and this release reads 1 to {VERSION}");
        let module = root.table(1)?.context("it holds no parameters")?;
        ensure!(
            module.scalar(2, [0])? == [0],
            "it is a nominal checkpoint, with names but no values; name a full one with --checkpoint"
        );

        let tensors = |table: &Table, slot| -> Result<Vec<_>> {
            table.tables(slot)?.iter().map(|table| named_tensor(table, data)).collect()
        };
        let mut read = Self { trainable: tensors(&module, 0)?, frozen: tensors(&module, 1)?, ..Self::default() };
        let groups = root.tables(2)?;
        ensure!(groups.len() <= 1, "it has {} optimizer groups, and only one is supported", groups.len());
        for group in groups {
            let step = i64::from_le_bytes(group.scalar(1, [0; 8])?);
            read.step = step.try_into().with_context(|| format!("its step is {step}"))?;
            for state in group.tables(3)? {
                let mut moments = tensors(&state, 1)?;
                moments.sort_by(|a, b| a.0.cmp(&b.0));
                read.moments.insert(state.text(0)?, moments.into_iter().map(|(_, tensor)| tensor).collect());
            }
        }
        for (bag, slot) in root.table(3)?.into_iter().flat_map(|bag| (0..3).map(move |slot| (bag, slot))) {
            for property in bag.tables(slot)? {
                let value = match slot {
                    0 => Property::Int(i64::from_le_bytes(property.scalar(1, [0; 8])?)),
                    1 => Property::Float(format!("{:?}", f64::from(f32::from_le_bytes(property.scalar(1, [0; 4])?)))),
                    _ => Property::Text(property.text(1)?),
                };
                read.properties.insert(property.text(0)?, value);
            }
        }
        Ok(read)
    }
}

fn named_tensor(table: &Table, data: Option<&Path>) -> Result<(String, Tensor)> {
    let name = table.text(0)?;
    let tensor = tensor(table, data).with_context(|| format!("the tensor '{name}'"))?;
    Ok((name, tensor))
}

fn tensor(table: &Table, data: Option<&Path>) -> Result<Tensor> {
    let sizes = table.vector(2, 8)?.as_chunks().0.iter().map(|&size| i64::from_le_bytes(size).try_into());
    let shape: Vec<usize> = sizes.collect::<Result<_, _>>().ok().context("it has a negative size")?;
    let dtype = DType::from_onnx(i32::from_le_bytes(table.scalar(3, [0; 4])?).into());
    ensure!(dtype.bits() > 0, "it has {dtype}, which is not supported");
    let Ok(offset) = u64::try_from(i64::from_le_bytes(table.scalar(6, [0xff; 8])?)) else {
        return Tensor::from_bytes(dtype, &shape, table.vector(4, 1)?);
    };
    let (path, length) =
        (data.context("its data is in another file")?, (element_count(&shape)? * dtype.bits()).div_ceil(8) as u64);
    let mut file = File::open(path).with_context(|| format!("cannot read its data from {}", path.display()))?;
    ensure!(offset + length <= file.metadata()?.len(), "its data ends beyond the end of {}", path.display());
    file.seek(SeekFrom::Start(offset))?;
    Tensor::read(dtype, &shape, &mut file, length)
}
