//! What more bytes would buy: the error at each size, and the widening of each layer.
//!
//! A layer's cost is a squared error, and costs add up. The error of a model is the root of their
//! sum.

use qat_calibration::LayerCosts;
use qat_calibration::widths::{LayerWidths, frontier};
use qat_graph::DType;

/// A model's size in bytes, and its error against the float model.
pub type SizeAndError = (u64, f64);

/// The estimates of one model.
pub struct Tradeoff {
    /// The model as it is.
    pub present: SizeAndError,
    /// The least error at each size, from all layers at their narrowest to all at their widest.
    pub frontier: Vec<SizeAndError>,
    /// The layers, the costliest first.
    pub layers: Vec<LayerRow>,
}

/// One layer's cost, and the next step that lowers it.
pub struct LayerRow {
    pub layer: String,
    /// The type of its weight, if it has a quantized one of its own.
    pub dtype: Option<DType>,
    /// Its share of the model's squared error.
    pub share: f64,
    /// The flag, ready for a shell, that gives it wider types.
    pub flag: String,
    /// The bytes that this adds.
    pub added_bytes: u64,
    /// The model's error with it.
    pub error_then: f64,
}

/// What the estimates need to know of a model beyond its costs.
pub struct ModelFacts<'a> {
    /// Its size on disk.
    pub bytes: u64,
    /// The type of the weights that stay float.
    pub float_type: DType,
    /// Whether the layer of this name has an input of under 8 bits.
    pub has_narrow_input: &'a dyn Fn(&str) -> bool,
}

/// The squared error of a 4-bit activation is so many times that of an 8-bit one.
const NARROW_INPUT_FACTOR: f64 = 17.0 * 17.0;

impl Tradeoff {
    pub fn new(costs: &LayerCosts, model: &ModelFacts) -> Self {
        let layers = &costs.layers;
        let chosen_bytes: u64 = layers.iter().map(|own| own.widths[own.chosen].bytes).sum();
        let of_inputs: f64 = layers.iter().map(|own| own.input_error).sum();
        let of_weights: f64 = layers.iter().map(|own| own.widths[own.chosen].error).sum();
        let total = costs.other_error + of_inputs + of_weights;

        let narrowest = layers.iter().map(|own| own.widths[0]);
        let mut bytes = model.bytes.saturating_sub(chosen_bytes);
        let mut squared_error = costs.other_error + of_inputs;
        for width in narrowest {
            bytes += width.bytes;
            squared_error += width.error;
        }
        let mut points = vec![(bytes, root(squared_error))];
        for step in frontier(layers) {
            bytes += step.bytes;
            squared_error -= step.gain;
            points.push((bytes, root(squared_error)));
        }

        let mut rows: Vec<LayerRow> = layers.iter().map(|own| row(own, total, model)).collect();
        rows.sort_by(|a, b| b.share.total_cmp(&a.share));
        Self {
            present: (model.bytes, root(total)),
            frontier: points,
            layers: rows,
        }
    }
}

/// Subtracting gains can leave a sum just below 0.
fn root(squared_error: f64) -> f64 {
    squared_error.max(0.0).sqrt()
}

/// Describes a layer of a model whose squared error is `total`.
///
/// Fewer bits become eight. Every target takes a float layer, so that is the step after eight.
fn row(own: &LayerWidths, total: f64, model: &ModelFacts) -> LayerRow {
    let quoted = |text: &str| format!("'{}'", text.replace('\'', r"'\''"));
    let layer = &own.layer;
    let present = own.widths[own.chosen];
    let cost = present.error + own.input_error;
    let wider = own.widths[own.chosen..]
        .iter()
        .find(|width| width.dtype.bits() >= 8)
        .filter(|_| present.dtype.bits() < 8);

    let (flag, bytes, cost_then) = if (model.has_narrow_input)(layer) {
        let weight = wider.unwrap_or(&present);
        let flag = format!("--layer {}", quoted(&format!("{layer}=int8,uint8")));
        (
            flag,
            weight.bytes,
            weight.error + own.input_error / NARROW_INPUT_FACTOR,
        )
    } else if let Some(weight) = wider {
        let flag = format!("--layer {}", quoted(&format!("{layer}={}", weight.dtype)));
        (flag, weight.bytes, weight.error + own.input_error)
    } else {
        let bytes = present.bytes * model.float_type.bits() as u64 / present.dtype.bits() as u64;
        (format!("--exclude {}", quoted(layer)), bytes, 0.0)
    };
    LayerRow {
        layer: layer.clone(),
        dtype: (present.bytes > 0).then_some(present.dtype),
        share: if total > 0.0 { cost / total } else { 0.0 },
        flag,
        added_bytes: bytes.saturating_sub(present.bytes),
        error_then: root(total - cost + cost_then),
    }
}

#[cfg(test)]
mod tests {
    use qat_calibration::widths::Width;

    use super::*;

    /// Makes a layer that takes `bytes` at 4 bits, where it has this error, and has none at 8.
    fn layer(name: &str, bytes: u64, error: f64, chosen: usize) -> LayerWidths {
        let width = |dtype, bytes, error| Width {
            dtype,
            bytes,
            error,
        };
        LayerWidths {
            layer: name.into(),
            widths: vec![
                width(DType::Int4, bytes, error),
                width(DType::Int8, 2 * bytes, 0.0),
            ],
            chosen,
            input_error: 0.5,
        }
    }

    #[test]
    fn the_frontier_and_the_widenings_start_from_the_files_size_and_error() {
        let costs = LayerCosts {
            layers: vec![layer("large", 100, 8.0, 0), layer("it's small", 10, 7.0, 1)],
            other_error: 0.0,
        };
        let model = ModelFacts {
            bytes: 150,
            float_type: DType::Float32,
            has_narrow_input: &|_| false,
        };
        let tradeoff = Tradeoff::new(&costs, &model);
        assert_eq!(tradeoff.present, (150, 3.0));
        assert_eq!(tradeoff.frontier, [(140, 4.0), (150, 3.0), (250, 1.0)]);
        let steps: Vec<_> = (tradeoff.layers.iter())
            .map(|row| (row.flag.as_str(), row.added_bytes, row.error_then))
            .collect();
        let expected = [
            ("--layer 'large=int8'", 100, 1.0),
            (r"--exclude 'it'\''s small'", 60, 8.5_f64.sqrt()),
        ];
        assert_eq!(steps, expected);
    }
}
