//! The inputs through which a decoder takes the keys and values of earlier tokens.

use super::ValueInfo;

impl ValueInfo {
    /// If this input is a key-value cache, returns its shape before any token has been seen.
    pub fn empty_cache_shape(&self, batch_size: usize) -> Option<Vec<usize>> {
        if !is_cache_name(&self.name) {
            return None;
        }
        let declared = self.shape.as_ref()?;
        let varying: Vec<usize> = (0..declared.len())
            .filter(|&axis| declared[axis].size().is_none())
            .collect();
        let (batch_axis, length_axis) = match varying[..] {
            [length_axis] if length_axis > 0 => (0, length_axis),
            [batch_axis, length_axis] => (batch_axis, length_axis),
            _ => return None,
        };
        let mut shape: Vec<usize> = declared
            .iter()
            .map(|extent| extent.size().unwrap_or(0))
            .collect();
        shape[batch_axis] = batch_size;
        shape[length_axis] = 0;
        Some(shape)
    }
}

/// Whether exporters give this name to a cache. Nothing else marks one.
fn is_cache_name(name: &str) -> bool {
    let Some(rest) = name.strip_prefix("past") else {
        return false;
    };
    let rest = rest.trim_start_matches(['_', '.']);
    // `past_values` must not match: it is what forecasting models call their data.
    ["key", "value_", "value."]
        .iter()
        .any(|word| rest.starts_with(word))
        || rest.starts_with(|first: char| first.is_ascii_digit())
}

#[cfg(test)]
mod tests {
    use crate::graph::ValueInfo;
    use qat_expr::DType;

    #[test]
    fn only_caches_with_one_clear_length_can_be_empty() {
        // A size of 0 stands for one that varies.
        let shape = |name, sizes: &[usize]| {
            let extents = sizes.iter().map(|&size| (size > 0).then_some(size).into());
            ValueInfo::new(name, DType::Float32, extents).empty_cache_shape(5)
        };
        assert_eq!(
            shape("past_key_values.0.key", &[0, 2, 0, 8]),
            Some(vec![5, 2, 0, 8])
        );
        assert_eq!(shape("past_3", &[2, 0, 4, 0, 8]), Some(vec![2, 5, 4, 0, 8]));
        assert_eq!(shape("past_values", &[0, 0, 8]), None);
        assert_eq!(shape("past_key_values.0.key", &[0, 2, 64, 8]), None);
    }
}
