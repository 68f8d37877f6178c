//! safetensors: the length of a JSON index, that index, and the elements.

use std::io::Read;

use anyhow::{Context, Result};
use qat_graph::DType;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::array::{Array, ArrayLayout, FileRegion, NamedArray, may_hold_pixels};
use crate::payload::DAMAGED;

/// Whether a file that starts with these bytes is in this format.
pub fn recognizes(start: &[u8]) -> bool {
    matches!(start, [_, _, _, _, 0, 0, 0, 0, b'{', ..])
}

/// Lists the arrays of a file by name. Each is read when it is first asked for.
pub fn read(mut file: impl Read, whole: Option<FileRegion>) -> Result<Vec<NamedArray>> {
    let whole = whole.context("safetensors cannot come from a pipe")?;
    let mut prefix = [0; 8];
    let mut json = Vec::new();
    file.read_exact(&mut prefix)?;
    file.take(u64::from_le_bytes(prefix))
        .read_to_end(&mut json)?;
    let index: Metadata = serde_json::from_slice(&json)
        .with_context(|| format!("cannot read its index; {DAMAGED}"))?;
    let data = whole.after(8 + json.len() as u64);
    let named = |(name, info): (String, &TensorInfo)| {
        let info = info.clone();
        let data = data.clone();
        let dtype = DType::from_safetensors(&info.dtype.to_string());
        NamedArray::lazy(
            &name,
            dtype.is_some_and(|dtype| may_hold_pixels(dtype, &info.shape)),
            move || read_array(info, data),
        )
    };
    let mut arrays: Vec<NamedArray> = index.tensors().into_iter().map(named).collect();
    arrays.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(arrays)
}

fn read_array(
    TensorInfo {
        dtype,
        shape,
        data_offsets: (start, end),
    }: TensorInfo,
    data: FileRegion,
) -> Result<Array> {
    let known = DType::from_safetensors(&dtype.to_string());
    let dtype = known.with_context(|| format!("its type is {dtype}; convert it to F32 or I64"))?;
    let layout = ArrayLayout {
        dtype,
        shape,
        big_endian: false,
    };
    let length = (end - start) as u64;
    let region = data.part(start as u64, length).context(DAMAGED)?;
    region.reading(0, |file| {
        Array::read(&mut file.take(length), layout, Some(region.clone()))
    })
}
