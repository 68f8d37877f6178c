//! A decoder's inputs that follow from its others: an empty cache, and the positions of the tokens.

use anyhow::{Context, Result, ensure};
use qat_graph::{DType, Tensor, ValueInfo};

use crate::conform::{conform, declared_type};

const POSITIONS: &str = "position_ids";

/// Whether [`derive()`] makes it where the data lacks it.
pub fn is_derivable(input: &ValueInfo) -> bool {
    input.empty_cache_shape(1).is_some()
        || input.name == POSITIONS && input.shape.as_ref().is_none_or(|shape| shape.len() == 2)
}

pub(crate) fn is_mask(name: &str) -> bool {
    name.to_lowercase().contains("mask")
}

/// An array that is worth reading for the sake of these inputs, though it is none of them.
pub(crate) fn helping_mask(inputs: &[ValueInfo]) -> Option<ValueInfo> {
    let helps = inputs.iter().any(|input| input.name == POSITIONS) && !inputs.iter().any(|input| is_mask(&input.name));
    helps.then(|| ValueInfo::new("attention_mask", DType::Int64, [None.into(), None.into()]))
}

/// `given` holds the batch's other tensors by the names of their inputs.
pub fn derive(input: &ValueInfo, given: &[(&str, &Tensor)]) -> Result<Tensor> {
    let sequences = || given.iter().filter(|(name, tensor)| tensor.shape().len() > 1 && !name.starts_with("past"));
    let mask = sequences().find(|(name, tensor)| is_mask(name) && tensor.shape().len() == 2);
    let tokens = sequences().find(|(name, _)| !is_mask(name)).or(mask);
    let (_, tokens) =
        tokens.with_context(|| format!("the data has no '{}', and no tokens to make it for", input.name))?;
    let batch = tokens.shape()[0];
    let length = tokens.shape()[1];
    if let Some(shape) = input.empty_cache_shape(batch) {
        return Tensor::try_zeros(declared_type(input)?, &shape);
    }
    let positions = match mask {
        Some((name, mask)) => {
            let marks = mask.to_f32();
            let shape = mask.shape();
            ensure!(
                shape[0] == batch && shape[1] >= length,
                "'{name}' has shape {shape:?}, but the tokens [{batch}, {length}]"
            );
            let of_row = |row: usize| {
                let counts = marks[row * shape[1]..][..shape[1]].iter().scan(0, |count, &mark| {
                    *count += i64::from(mark != 0.0);
                    Some((*count - 1).max(0))
                });
                // The mask also covers any cache.
                counts.skip(shape[1] - length)
            };
            (0..batch).flat_map(of_row).collect()
        }
        None => {
            let has_cache = given.iter().any(|(name, tensor)| name.starts_with("past") && !tensor.is_empty());
            ensure!(!has_cache, "the data has a cache but no mask, so it must also have '{POSITIONS}'");
            (0..batch).flat_map(|_| 0..length as i64).collect()
        }
    };
    conform(&Tensor::from_i64(&[batch, length], positions), input)
}
