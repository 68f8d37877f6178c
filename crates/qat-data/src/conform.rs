//! Which conversions of element type are made without being asked for.

use anyhow::{Result, bail, ensure};
use qat_base::{ErrorKind, WithKind};
use qat_graph::{DType, Tensor, ValueInfo};

/// Casts a tensor to the input's declared type. Anything may become a float; a value becomes an
/// integer or a bool only if that leaves it unchanged. Does not check the shape.
pub fn conform(tensor: &Tensor, input: &ValueInfo) -> Result<Tensor> {
    conform_rows(tensor, input, |row| row).with_kind(ErrorKind::InvalidData)
}

/// Like [`conform`], for some rows of an array. `row_in_file` gives the number by which an error
/// names a row.
pub(crate) fn conform_rows(
    tensor: &Tensor,
    input: &ValueInfo,
    row_in_file: impl FnOnce(usize) -> usize,
) -> Result<Tensor> {
    let name = &input.name;
    let found = tensor.dtype();
    let needed = declared_type(input)?;
    if found == needed {
        return Ok(tensor.clone());
    }
    ensure!(
        !matches!(found, DType::Other(_)),
        "the array '{name}' is of {found}; save it as {needed}"
    );
    let range = if needed == DType::Bool {
        Some((0, 1))
    } else {
        needed.integer_range()
    };
    if let Some((low, high)) = range
        && let Some((position, value)) = first_misfit(tensor, low, high)
    {
        let sample = row_in_file(position / tensor.shape().iter().skip(1).product::<usize>());
        bail!(
            "the array '{name}' ({found}) holds {value} in sample {sample}, but the model needs \
             {needed}: whole numbers from {low} to {high}. Check that it is the right array, or \
             convert its values"
        );
    }
    Ok(tensor.cast(needed))
}

/// Returns an input's element type, and refuses an input that is no tensor of numbers.
pub(crate) fn declared_type(input: &ValueInfo) -> Result<DType> {
    let refuse = |message: String| Err(ErrorKind::InvalidModel.error(message));
    match input.dtype {
        None => refuse(format!(
            "the input '{}' is not a tensor; export the model with tensor inputs",
            input.name
        )),
        Some(dtype @ DType::Other(_)) => refuse(format!(
            "the input '{}' is of {dtype}; export the model with numeric inputs",
            input.name
        )),
        Some(dtype) => Ok(dtype),
    }
}

/// Returns the position and the text of the first value that is not a whole number from `low` to
/// `high`.
fn first_misfit(tensor: &Tensor, low: i64, high: i64) -> Option<(usize, String)> {
    let fits = |value: i128| (i128::from(low)..=i128::from(high)).contains(&value);
    if tensor.dtype().is_integer() {
        // `to_i64` wraps the upper half of uint64.
        let unsigned = tensor.dtype() == DType::UInt64;
        let values = tensor.to_i64();
        let exact = values.iter().map(|&value| {
            if unsigned {
                i128::from(value as u64)
            } else {
                value.into()
            }
        });
        return exact
            .enumerate()
            .find(|&(_, value)| !fits(value))
            .map(|(at, value)| (at, value.to_string()));
    }
    let mut values = tensor.to_f64().into_iter().enumerate();
    let (at, value) = values.find(|&(_, value)| value.fract() != 0.0 || !fits(value as i128))?;
    Some((
        at,
        if tensor.dtype() == DType::Float64 {
            format!("{value:?}")
        } else {
            format!("{:?}", value as f32)
        },
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn convert(tensor: Tensor, dtype: DType) -> Result<Vec<f64>, String> {
        let result = conform(&tensor, &ValueInfo::fixed("x", dtype, &[]))
            .map_err(|error| error.to_string())?;
        assert_eq!(result.dtype(), dtype);
        Ok(result.to_f64())
    }

    #[test]
    fn values_that_fit_convert() {
        assert_eq!(convert(Tensor::scalar(0.5), DType::Float16).unwrap(), [0.5]);
        assert_eq!(convert(Tensor::scalar(-3.0), DType::Int64).unwrap(), [-3.0]);
        assert_eq!(
            convert(Tensor::vector(&[0, 255]), DType::UInt8).unwrap(),
            [0.0, 255.0]
        );
        assert_eq!(
            convert(Tensor::vector(&[0, 1]), DType::Bool).unwrap(),
            [0.0, 1.0]
        );
        assert_eq!(
            convert(Tensor::vector(&[1]).cast(DType::Bool), DType::Float32).unwrap(),
            [1.0]
        );
    }

    #[test]
    fn a_value_that_would_change_is_named() {
        for (tensor, dtype, text) in [
            (Tensor::scalar(0.1), DType::Int64, "holds 0.1 "),
            (Tensor::scalar(f32::NAN), DType::Int64, "holds NaN"),
            (Tensor::scalar(f32::INFINITY), DType::Int64, "holds inf"),
            (
                Tensor::scalar(2f32.powi(63)),
                DType::Int64,
                "holds 9.223372e18",
            ),
            (
                Tensor::vector(&[1, 256]),
                DType::UInt8,
                "holds 256 in sample 1",
            ),
            (Tensor::vector(&[2]), DType::Bool, "from 0 to 1"),
            (
                Tensor::vector(&[-1]).cast(DType::UInt64),
                DType::Int64,
                "holds 18446744073709551615",
            ),
            (Tensor::scalar(1.0), DType::Other(8), "ONNX type 8"),
        ] {
            let error = convert(tensor, dtype).unwrap_err();
            assert!(error.contains("'x'") && error.contains(text), "{error}");
        }
    }
}
