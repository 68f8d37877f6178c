//! A decoder's inputs that follow from its others: an empty cache, and the positions of the tokens.

use anyhow::{Context, Result, ensure};
use qat_base::{ErrorKind, WithKind};
use qat_graph::{DType, Tensor, ValueInfo};

use crate::conform::{conform, declared_type};

const POSITIONS: &str = "position_ids";

/// Whether [`derive()`] makes this input where the data lacks it.
pub fn is_derivable(input: &ValueInfo) -> bool {
    input.empty_cache_shape(1).is_some()
        || input.name == POSITIONS && input.shape.as_ref().is_none_or(|shape| shape.len() == 2)
}

/// Whether an input's name shows it to be an attention mask.
pub(crate) fn is_mask(name: &str) -> bool {
    name.to_lowercase().contains("mask")
}

/// Returns the mask that is worth reading for the sake of these inputs' positions, though it is
/// none of them.
pub(crate) fn helping_mask(inputs: &[ValueInfo]) -> Option<ValueInfo> {
    let helps = inputs.iter().any(|input| input.name == POSITIONS)
        && !inputs.iter().any(|input| is_mask(&input.name));
    helps.then(|| ValueInfo::new("attention_mask", DType::Int64, [None.into(), None.into()]))
}

/// Makes an empty cache or the tokens' positions. `given` holds the batch's other tensors by the
/// names of their inputs.
pub fn derive(input: &ValueInfo, given: &[(&str, &Tensor)]) -> Result<Tensor> {
    derive_from_tokens(input, given).with_kind(ErrorKind::InvalidData)
}

fn derive_from_tokens(input: &ValueInfo, given: &[(&str, &Tensor)]) -> Result<Tensor> {
    let sequences = || {
        given
            .iter()
            .filter(|(name, tensor)| tensor.shape().len() > 1 && !name.starts_with("past"))
    };
    let mask = sequences().find(|(name, tensor)| is_mask(name) && tensor.shape().len() == 2);
    let tokens = sequences().find(|(name, _)| !is_mask(name)).or(mask);
    let (_, tokens) = tokens.with_context(|| {
        format!(
            "the data has no '{}', and no tokens to make it for",
            input.name
        )
    })?;
    let batch = tokens.shape()[0];
    let length = tokens.shape()[1];
    if let Some(shape) = input.empty_cache_shape(batch) {
        return Tensor::try_zeros(declared_type(input)?, &shape);
    }
    let positions = match mask {
        Some((name, mask)) => positions_by_mask(name, mask, batch, length)?,
        None => {
            let has_cache = given
                .iter()
                .any(|(name, tensor)| name.starts_with("past") && !tensor.is_empty());
            ensure!(
                !has_cache,
                "the data has a cache but no mask, so it must also have '{POSITIONS}'"
            );
            (0..batch).flat_map(|_| 0..length as i64).collect()
        }
    };
    conform(&Tensor::from_i64(&[batch, length], positions), input)
}

/// Numbers the last `length` tokens of each row from 0, without counting those that are masked out.
fn positions_by_mask(name: &str, mask: &Tensor, batch: usize, length: usize) -> Result<Vec<i64>> {
    let shape = mask.shape();
    ensure!(
        shape[0] == batch && shape[1] >= length,
        "'{name}' has shape {shape:?}, but the tokens [{batch}, {length}]"
    );
    let marks = mask.to_f32();
    // The mask also covers any cache.
    let cached = shape[1] - length;
    let mut positions = Vec::with_capacity(batch * length);
    for row in marks.chunks(shape[1].max(1)) {
        let mut count = 0;
        for (place, &mark) in row.iter().enumerate() {
            count += i64::from(mark != 0.0);
            if place >= cached {
                positions.push((count - 1).max(0));
            }
        }
    }
    Ok(positions)
}
