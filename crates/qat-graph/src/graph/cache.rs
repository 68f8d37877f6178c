//! The inputs through which a decoder takes the keys and values of earlier tokens.

use super::ValueInfo;

impl ValueInfo {
    /// For such an input, its shape before any token has been seen. Nothing but its name marks it.
    pub fn empty_cache_shape(&self, batch: usize) -> Option<Vec<usize>> {
        // `past_values` is what forecasting models call their data.
        let rest = self.name.strip_prefix("past")?.trim_start_matches(['_', '.']);
        let is_cache = ["key", "value_", "value."].iter().any(|word| rest.starts_with(word))
            || rest.starts_with(|first: char| first.is_ascii_digit());
        let declared = self.shape.as_ref().filter(|_| is_cache)?;
        let varying: Vec<usize> = (0..declared.len()).filter(|&axis| declared[axis].size().is_none()).collect();
        let (batch_axis, length_axis) = match varying[..] {
            [length] if length > 0 => (0, length),
            [batch, length] => (batch, length),
            _ => return None,
        };
        let mut shape: Vec<usize> = declared.iter().map(|extent| extent.size().unwrap_or(0)).collect();
        (shape[batch_axis], shape[length_axis]) = (batch, 0);
        Some(shape)
    }
}

#[cfg(test)]
mod tests {
    use crate::{DType, ValueInfo};

    #[test]
    fn only_caches_with_one_clear_length_can_be_empty() {
        let shape = |name, sizes: &[usize]| {
            let extents = sizes.iter().map(|&size| (size > 0).then_some(size).into());
            ValueInfo::new(name, DType::Float32, extents).empty_cache_shape(5)
        };
        assert_eq!(shape("past_key_values.0.key", &[0, 2, 0, 8]), Some(vec![5, 2, 0, 8]));
        assert_eq!(shape("past_3", &[2, 0, 4, 0, 8]), Some(vec![2, 5, 4, 0, 8]));
        assert_eq!(shape("past_values", &[0, 0, 8]), None);
        assert_eq!(shape("past_key_values.0.key", &[0, 2, 64, 8]), None);
    }
}
