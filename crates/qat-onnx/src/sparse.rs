//! Sparse initializers, which are read as the dense tensors that they stand for.

use anyhow::{Context, Result, ensure};
use qat_graph::{DType, Tensor};

/// Spreads `values` over a tensor of zeros. `indices` holds a flat position, or a row of coordinates, for each value.
pub fn to_dense(values: &Tensor, indices: &Tensor, shape: &[usize]) -> Result<Tensor> {
    let dtype = values.dtype();
    let width = dtype.bits() / 8;
    ensure!(width > 0, "its type {dtype} is not supported");
    ensure!(indices.dtype() == DType::Int64, "its indices are {}, but must be int64", indices.dtype());
    let mut dense = Tensor::try_zeros(dtype, shape)?;
    let flat = [dense.len()];
    let sizes = match *indices.shape() {
        [count] if count == values.len() => flat.as_slice(),
        [count, rank] if count == values.len() && rank == shape.len() && rank > 0 => shape,
        _ => anyhow::bail!("its {} values do not fit indices of shape {:?}", values.len(), indices.shape()),
    };
    let bytes = dense.bytes_mut().context("its memory is shared")?;
    for (value, index) in values.bytes().chunks(width).zip(indices.to_i64().chunks(sizes.len())) {
        let step = |position: usize, (&coordinate, &size): (&i64, &usize)| {
            Some(position * size + usize::try_from(coordinate).ok().filter(|&coordinate| coordinate < size)?)
        };
        let position = index.iter().zip(sizes).try_fold(0, step);
        let position = position.with_context(|| format!("its index {index:?} lies outside the shape {shape:?}"))?;
        bytes[position * width..][..width].copy_from_slice(value);
    }
    Ok(dense)
}
