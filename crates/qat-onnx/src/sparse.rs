//! Sparse initializers, which are read as the dense tensors that they stand for.

use anyhow::{Context, Result, bail, ensure};
use qat_graph::{DType, Tensor};

/// Spreads `values` over a tensor of zeros. `indices` holds a flat position, or a row of
/// coordinates, for each value.
pub fn to_dense(values: &Tensor, indices: &Tensor, shape: &[usize]) -> Result<Tensor> {
    let dtype = values.dtype();
    let width = dtype.bits() / 8;
    ensure!(width > 0, "its type {dtype} is not supported");
    ensure!(
        indices.dtype() == DType::Int64,
        "its indices are {}, but must be int64",
        indices.dtype()
    );
    let mut dense = Tensor::try_zeros(dtype, shape)?;
    // A flat position is the one coordinate of a vector of all elements.
    let flat = [dense.len()];
    let sizes = match *indices.shape() {
        [count] if count == values.len() => flat.as_slice(),
        [count, rank] if count == values.len() && rank == shape.len() && rank > 0 => shape,
        _ => bail!(
            "its {} values do not fit indices of shape {:?}",
            values.len(),
            indices.shape()
        ),
    };
    let bytes = dense.bytes_mut().context("its memory is shared")?;
    for (value, index) in values
        .bytes()
        .chunks(width)
        .zip(indices.to_i64().chunks(sizes.len()))
    {
        let position = flat_position(index, sizes)
            .with_context(|| format!("its index {index:?} lies outside the shape {shape:?}"))?;
        bytes[position * width..][..width].copy_from_slice(value);
    }
    Ok(dense)
}

/// Returns the row-major position of these coordinates, unless one lies outside its axis.
fn flat_position(coordinates: &[i64], sizes: &[usize]) -> Option<usize> {
    let mut position = 0;
    for (&coordinate, &size) in coordinates.iter().zip(sizes) {
        let coordinate = usize::try_from(coordinate).ok()?;
        if coordinate >= size {
            return None;
        }
        position = position * size + coordinate;
    }
    Some(position)
}
