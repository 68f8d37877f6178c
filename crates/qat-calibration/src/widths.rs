//! The types that each layer's weight could have, with their cost in bytes and in error.

use qat_graph::DType;

/// One layer or lookup table, with the types that its weight could have.
#[derive(Clone, Debug)]
pub struct LayerWidths {
    /// The layer's name, which the option `layer` matches.
    pub layer: String,
    /// The types, from the fewest bytes to the most. There is at least one.
    pub widths: Vec<Width>,
    /// The position in `widths` of the type that the weight has.
    pub chosen: usize,
    /// The [effect](crate::effects) of the quantizer on the layer's input. Layers that share that
    /// quantizer each have an equal part of it.
    pub input_error: f64,
}

/// A type for a weight.
#[derive(Clone, Copy, Debug)]
pub struct Width {
    /// The type of the levels.
    pub dtype: DType,
    /// The size of the levels, the scales and the zero points.
    pub bytes: u64,
    /// The [effect](crate::effects) of rounding the weight to it.
    pub error: f64,
}

/// Returns the size of a weight's levels, with so many scales and as many zero points.
pub fn weight_bytes(dtype: DType, elements: usize, scales: usize) -> u64 {
    (((elements + scales) * dtype.bits()).div_ceil(8) + scales * size_of::<f32>()) as u64
}

/// A step from one of a layer's types to the next wider one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Widening {
    /// The layer's position among all.
    pub layer: usize,
    /// The position of the wider type in the layer's `widths`.
    pub width: usize,
    /// The bytes that it adds.
    pub bytes: u64,
    /// The error that it removes.
    pub gain: f64,
}

impl Widening {
    /// Returns the error that it removes for each byte that it adds.
    pub fn gain_per_byte(&self) -> f64 {
        self.gain / self.bytes.max(1) as f64
    }
}

/// Lists the steps from all layers at their narrowest to all at their widest. Each is the one that
/// gains most for its bytes at that point, so the first steps give the least error for their size.
pub fn frontier(layers: &[LayerWidths]) -> Vec<Widening> {
    let mut ranked = Vec::new();
    for (position, layer) in layers.iter().enumerate() {
        // A step cannot come before the layer's earlier ones, so it ranks no higher than those.
        let mut rank = f64::INFINITY;
        for (narrow, pair) in layer.widths.windows(2).enumerate() {
            let step = Widening {
                layer: position,
                width: narrow + 1,
                bytes: pair[1].bytes.saturating_sub(pair[0].bytes),
                gain: pair[0].error - pair[1].error,
            };
            rank = rank.min(step.gain_per_byte());
            ranked.push((rank, step));
        }
    }
    ranked.sort_by(|(a, _), (b, _)| b.total_cmp(a));
    ranked.into_iter().map(|(_, step)| step).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn layer(widths: &[(u64, f64)]) -> LayerWidths {
        let width = |&(bytes, error)| Width {
            dtype: DType::Int8,
            bytes,
            error,
        };
        LayerWidths {
            layer: String::new(),
            widths: widths.iter().map(width).collect(),
            chosen: 0,
            input_error: 0.0,
        }
    }

    #[test]
    fn steps_come_by_gain_per_byte_and_in_each_layers_own_order() {
        let layers = [
            layer(&[(100, 9.0), (200, 1.0)]),
            layer(&[(10, 2.0), (20, 0.0)]),
            layer(&[(10, 5.0), (20, 4.9), (30, 0.0)]),
            layer(&[(10, 5.0)]),
        ];
        let order: Vec<_> = frontier(&layers)
            .iter()
            .map(|step| (step.layer, step.width))
            .collect();
        assert_eq!(order, [(1, 1), (0, 1), (2, 1), (2, 2)]);
    }
}
