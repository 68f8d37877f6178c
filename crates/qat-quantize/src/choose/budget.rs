//! Chooses each weight's type so that the model meets a limit on its size, on its score, or both.

use anyhow::Result;
use indexmap::IndexMap;
use qat_base::ErrorKind;
use qat_base::numbers::{bytes, counted, percent};
use qat_calibration::widths::{LayerWidths, frontier};
use qat_graph::DType;
use qat_passes::analysis::AnalyzedModel;

use crate::meter::Meter;
use crate::rules::Rules;

/// The search for the least error divides the spare bytes into so many parts.
const BUCKETS: usize = 1 << 15;

/// The limits on a model, the types that its layers may get, and the means to measure it.
pub struct Budget<'r> {
    pub rules: &'r Rules<'r>,
    pub layers: &'r [LayerWidths],
    /// Whether the user has named the type of each layer.
    pub is_pinned: &'r [bool],
    pub meter: &'r Meter<'r>,
    /// Returns the model that would be written for a choice.
    pub write: &'r dyn Fn(&Choice) -> Result<AnalyzedModel>,
}

/// A type for each layer: a position in its widths, or `None` for float.
pub type Choice = Vec<Option<usize>>;

impl Budget<'_> {
    /// Returns the smallest choice within `max_drop`, or without that the most exact one within
    /// `max_size`. Fails if there is none, and says what was reached.
    pub fn meet(&self) -> Result<Choice> {
        let max_bytes = self.rules.max_bytes;
        let most_exact = max_bytes.map(|limit| self.most_exact(limit)).transpose()?;
        let Some(max_drop) = self.rules.options.max_drop else {
            let present = || self.layers.iter().map(|layer| Some(layer.chosen)).collect();
            return Ok(most_exact.unwrap_or_else(present));
        };
        let (mut choice, mut drop) = self.smallest(max_drop)?;
        if let Some(most_exact) = most_exact
            && Some(self.bytes(&choice)?) > max_bytes
        {
            drop = self.drop(&most_exact)?;
            choice = most_exact;
        }
        if drop <= max_drop {
            return Ok(choice);
        }
        Err(ErrorKind::InvalidOption.error(format!(
            "`max_drop={max_drop}` cannot be met{}: the most exact model loses {drop:.3} points, \
             at {}",
            if max_bytes.is_some() {
                " within `max_size`"
            } else {
                ""
            },
            self.describe(self.bytes(&choice)?)
        )))
    }

    fn describe(&self, size: u64) -> String {
        let share = size as f64 / self.meter.input.bytes as f64;
        format!("{}, which is {} of the input", bytes(size), percent(share))
    }

    fn bytes(&self, choice: &Choice) -> Result<u64> {
        (self.meter.bytes)((self.write)(choice)?.source())
    }

    fn drop(&self, choice: &Choice) -> Result<f64> {
        (self.meter.points_lost)(&(self.write)(choice)?)
    }

    fn narrowest(&self) -> Choice {
        vec![Some(0); self.layers.len()]
    }

    /// Returns by how many bytes the smallest model is within `max_size`, and fails if it is not.
    pub fn spare_bytes(&self) -> Result<u64> {
        let limit = self.rules.max_bytes.unwrap_or(u64::MAX);
        let least = self.bytes(&self.narrowest())?;
        limit.checked_sub(least).ok_or_else(|| {
            ErrorKind::InvalidOption.error(format!(
                "`max_size` allows {}, but the smallest model with these options takes {}",
                bytes(limit),
                self.describe(least)
            ))
        })
    }

    /// Returns the choice with the least error whose file is within `max_size`, which is so many
    /// bytes.
    fn most_exact(&self, limit: u64) -> Result<Choice> {
        let mut spare = self.spare_bytes()?;
        // The table does not count the bytes of the nodes that a type brings with it.
        loop {
            let choice = least_error(self.layers, spare)
                .into_iter()
                .map(Some)
                .collect();
            let excess = self.bytes(&choice)?.saturating_sub(limit);
            if excess == 0 {
                return Ok(choice);
            }
            spare = spare.saturating_sub(excess.max(spare / 100));
        }
    }

    /// Returns the smallest choice that loses at most so many points, or else the most exact one,
    /// with what it loses. The choices grow along the frontier, and then leave layers float.
    fn smallest(&self, max_drop: f64) -> Result<(Choice, f64)> {
        let steps = frontier(self.layers);
        let mut changes: Vec<_> = steps
            .iter()
            .map(|step| (step.layer, Some(step.width)))
            .collect();
        changes.extend(self.float_order().into_iter().map(|layer| (layer, None)));
        let after = |count: usize| -> Result<(Choice, f64)> {
            let mut choice = self.narrowest();
            for &(layer, width) in &changes[..count] {
                choice[layer] = width;
            }
            let drop = self.drop(&choice)?;
            Ok((choice, drop))
        };

        // Every count below `low` is taken to fail, and `best` is the outcome of `high`.
        let mut low = 0;
        let mut high = steps.len();
        let mut best = after(high)?;
        if best.1 > max_drop && high < changes.len() {
            low = high + 1;
            high = changes.len();
            best = after(high)?;
        }
        while best.1 <= max_drop && low < high {
            let middle = low.midpoint(high);
            let tried = after(middle)?;
            if tried.1 <= max_drop {
                high = middle;
                best = tried;
            } else {
                low = middle + 1;
            }
        }
        Ok(best)
    }

    /// Lists the layers that may stay float, with the most error for their bytes first. One layer
    /// at least is quantized.
    fn float_order(&self) -> Vec<usize> {
        let error_per_byte = |&position: &usize| {
            let layer = &self.layers[position];
            let widest = layer.widths[layer.widths.len() - 1];
            (widest.error + layer.input_error) / widest.bytes as f64
        };
        let all = 0..self.layers.len();
        let mut order: Vec<usize> = all.filter(|&position| !self.is_pinned[position]).collect();
        order.sort_by(|a, b| error_per_byte(b).total_cmp(&error_per_byte(a)));
        order.truncate(self.layers.len().saturating_sub(1));
        order
    }
}

/// Says how many weights have each of these types, beside so many float layers.
pub fn summary(types: impl Iterator<Item = DType>, float_layers: usize) -> String {
    let mut counts: IndexMap<DType, usize> = IndexMap::new();
    for dtype in types {
        *counts.entry(dtype).or_default() += 1;
    }
    counts.sort_by_key(|dtype, _| dtype.bits());
    let describe = |(dtype, &count)| format!("{} in {dtype}", counted(count, "weight"));
    let mut parts: Vec<String> = counts.iter().map(describe).collect();
    if float_layers > 0 {
        parts.push(format!("{} in float", counted(float_layers, "layer")));
    }
    format!("the budget leaves {}", parts.join(", "))
}

/// Returns the width of each layer that gives the least error in all, with at most `spare` bytes
/// beyond the narrowest. This is a knapsack problem, solved with sizes rounded up to buckets.
fn least_error(layers: &[LayerWidths], spare: u64) -> Vec<usize> {
    let bucket = spare.div_ceil(BUCKETS as u64).max(1);
    let capacity = (spare / bucket) as usize;
    let cost = |layer: &LayerWidths, width: usize| {
        let extra = layer.widths[width]
            .bytes
            .saturating_sub(layer.widths[0].bytes);
        extra.div_ceil(bucket) as usize
    };
    // For each capacity, the least error of the layers so far, and each layer's width there.
    let mut errors = vec![0.0; capacity + 1];
    let mut taken: Vec<Vec<u8>> = Vec::new();
    for layer in layers {
        let mut next = vec![f64::INFINITY; capacity + 1];
        let mut widths = vec![0; capacity + 1];
        for (position, width) in layer.widths.iter().enumerate() {
            let cost = cost(layer, position);
            for room in cost..=capacity {
                let error = errors[room - cost] + width.error;
                // Where no gradient tells them apart, the wider type is the safer one.
                if error <= next[room] {
                    next[room] = error;
                    widths[room] = position as u8;
                }
            }
        }
        errors = next;
        taken.push(widths);
    }

    let mut room = capacity;
    let mut chosen = vec![0; layers.len()];
    for (position, layer) in layers.iter().enumerate().rev() {
        chosen[position] = usize::from(taken[position][room]);
        room -= cost(layer, chosen[position]);
    }
    chosen
}

#[cfg(test)]
mod tests {
    use qat_calibration::widths::Width;

    use super::*;

    fn layer(bytes: u64, error: f64) -> LayerWidths {
        let width = |dtype, bytes, error| Width {
            dtype,
            bytes,
            error,
        };
        LayerWidths {
            layer: String::new(),
            widths: vec![
                width(DType::Int4, bytes, error),
                width(DType::Int8, 2 * bytes, 0.0),
            ],
            chosen: 0,
            input_error: 0.0,
        }
    }

    #[test]
    fn the_least_error_may_pass_over_the_best_gain_for_each_byte() {
        let layers = [layer(10, 3.0), layer(50, 10.0), layer(50, 9.0)];
        assert_eq!(least_error(&layers, 0), [0, 0, 0]);
        assert_eq!(least_error(&layers, 99), [1, 1, 0]);
        assert_eq!(least_error(&layers, 100), [0, 1, 1]);
        assert_eq!(least_error(&layers, u64::MAX), [1, 1, 1]);
    }
}
