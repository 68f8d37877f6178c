//! Reads ONNX Runtime's checkpoints.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Seek, SeekFrom};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use qat_base::{ErrorKind, WithKind};
use qat_graph::{DType, Tensor, element_count};

use super::table::{FlatBuffer, FlatTable};
use super::{IDENTIFIER, OrtCheckpoint, VERSION, data_file, slots};
use crate::header::Property;

impl OrtCheckpoint {
    /// Reads a checkpoint file, and any external data beside it.
    pub fn load(path: &Path) -> Result<Self> {
        let bytes = fs::read(path)
            .with_context(|| format!("cannot read the checkpoint {}", path.display()))
            .with_kind(ErrorKind::InvalidArtifacts)?;
        Self::from_bytes(&bytes, Some(&data_file(path))).with_context(|| path.display().to_string())
    }

    /// Reads a checkpoint that is in memory. `data` is the file in which any external data lies.
    pub fn from_bytes(bytes: &[u8], data: Option<&Path>) -> Result<Self> {
        Self::decode(bytes, data).with_kind(ErrorKind::InvalidArtifacts)
    }

    fn decode(bytes: &[u8], data: Option<&Path>) -> Result<Self> {
        ensure!(
            bytes.get(4..8) == Some(IDENTIFIER.as_bytes()),
            "this is not a checkpoint of ONNX Runtime"
        );
        let buffer = FlatBuffer::new(bytes);
        let root = buffer.root()?;
        let version = i32::from_le_bytes(root.scalar(slots::root::VERSION, [0; 4])?);
        ensure!(
            (1..=VERSION).contains(&version),
            "it has version {version}, and this release reads 1 to {VERSION}"
        );
        let module = root
            .table(slots::root::MODULE)?
            .context("it holds no parameters")?;
        let is_nominal = module.scalar(slots::module::IS_NOMINAL, [0])? != [0];
        let read = |table: &FlatTable| match is_nominal {
            true => Tensor::try_zeros(dtype(table)?, &[0]),
            false => tensor(table, data),
        };
        let mut checkpoint = Self {
            trainable: named_tensors(&module, slots::module::TRAINABLE, read)?,
            frozen: named_tensors(&module, slots::module::FROZEN, read)?,
            is_nominal,
            ..Self::default()
        };
        let groups = root.tables(slots::root::GROUPS)?;
        ensure!(
            groups.len() <= 1,
            "it has {} optimizer groups, and only one is supported",
            groups.len()
        );
        if let Some(group) = groups.first() {
            checkpoint.read_optimizer_state(group, data)?;
        }
        if let Some(bag) = root.table(slots::root::PROPERTIES)? {
            checkpoint.properties = properties(&bag)?;
        }
        Ok(checkpoint)
    }

    fn read_optimizer_state(&mut self, group: &FlatTable, data: Option<&Path>) -> Result<()> {
        let step = i64::from_le_bytes(group.scalar(slots::group::STEP, [0; 8])?);
        self.step = step
            .try_into()
            .with_context(|| format!("its step is {step}"))?;
        for state in group.tables(slots::group::STATES)? {
            let mut moments =
                named_tensors(&state, slots::state::MOMENTS, |table| tensor(table, data))?;
            moments.sort_by(|(one, _), (other, _)| one.cmp(other));
            let moments = moments.into_iter().map(|(_, tensor)| tensor).collect();
            self.moments.insert(state.text(slots::NAME)?, moments);
        }
        Ok(())
    }
}

fn properties(bag: &FlatTable) -> Result<BTreeMap<String, Property>> {
    use slots::property::VALUE;

    let mut properties = BTreeMap::new();
    for property in bag.tables(slots::bag::INTS)? {
        let value = i64::from_le_bytes(property.scalar(VALUE, [0; 8])?);
        properties.insert(property.text(slots::NAME)?, Property::Int(value));
    }
    for property in bag.tables(slots::bag::FLOATS)? {
        let value = f64::from(f32::from_le_bytes(property.scalar(VALUE, [0; 4])?));
        properties.insert(
            property.text(slots::NAME)?,
            Property::Float(format!("{value:?}")),
        );
    }
    for property in bag.tables(slots::bag::TEXTS)? {
        let value = property.text(VALUE)?;
        properties.insert(property.text(slots::NAME)?, Property::Text(value));
    }
    Ok(properties)
}

/// Reads the list of tensors in a slot of `owner`.
fn named_tensors(
    owner: &FlatTable,
    slot: u16,
    read: impl Fn(&FlatTable) -> Result<Tensor>,
) -> Result<Vec<(String, Tensor)>> {
    let mut tensors = Vec::new();
    for table in owner.tables(slot)? {
        let name = table.text(slots::NAME)?;
        let tensor = read(&table).with_context(|| format!("the tensor '{name}'"))?;
        tensors.push((name, tensor));
    }
    Ok(tensors)
}

fn dtype(table: &FlatTable) -> Result<DType> {
    let number = i32::from_le_bytes(table.scalar(slots::tensor::DTYPE, [0; 4])?);
    let dtype = DType::from_onnx(number.into());
    ensure!(dtype.bits() > 0, "it has {dtype}, which is not supported");
    Ok(dtype)
}

fn tensor(table: &FlatTable, data: Option<&Path>) -> Result<Tensor> {
    let (sizes, _) = table.vector(slots::tensor::SHAPE, 8)?.as_chunks();
    let sizes = sizes
        .iter()
        .map(|&size| usize::try_from(i64::from_le_bytes(size)).ok());
    let shape = sizes
        .collect::<Option<Vec<usize>>>()
        .context("it has a negative size")?;
    let dtype = dtype(table)?;
    let offset = i64::from_le_bytes(table.scalar(slots::tensor::OFFSET, (-1_i64).to_le_bytes())?);
    let Ok(offset) = u64::try_from(offset) else {
        return Tensor::from_bytes(dtype, &shape, table.vector(slots::tensor::BYTES, 1)?);
    };
    let path = data.context("its data is in another file")?;
    let length = (element_count(&shape)? * dtype.bits()).div_ceil(8) as u64;
    let mut file = File::open(path)
        .with_context(|| format!("cannot read its data from {}", path.display()))?;
    ensure!(
        offset + length <= file.metadata()?.len(),
        "its data ends beyond the end of {}",
        path.display()
    );
    file.seek(SeekFrom::Start(offset))?;
    Tensor::read(dtype, &shape, &mut file, length)
}
