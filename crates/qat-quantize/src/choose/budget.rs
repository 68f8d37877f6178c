//! Chooses each weight's type so that the model meets a limit on its size, on its score, or both.

use anyhow::Result;
use qat_base::ErrorKind;
use qat_base::numbers::{bytes, percent};
use qat_calibration::widths::{LayerWidths, frontier};
use qat_passes::analysis::AnalyzedModel;

use super::table::WidthTable;
use crate::draft::Draft;
use crate::meter::Meter;

/// The search for the least error divides the spare bytes into so many parts.
const BUCKETS: usize = 1 << 15;

/// The limits on a model, and the means to measure it.
pub struct Budget<'r> {
    pub max_bytes: Option<u64>,
    pub max_drop: Option<f64>,
    pub meter: &'r Meter<'r>,
    /// Turns a draft into the model that would be written.
    pub write: &'r dyn Fn(&Draft) -> Result<AnalyzedModel>,
}

/// A type for each layer of a [`WidthTable`]: a position in its widths, or `None` for float.
type Choice = Vec<Option<usize>>;

impl Budget<'_> {
    /// Returns the smallest draft within `max_drop`, or without that the most exact one within
    /// `max_bytes`. Fails if there is none, and says what was reached.
    pub fn meet<'a, 'r>(&self, draft: &Draft<'a, 'r>, table: &WidthTable) -> Result<Draft<'a, 'r>> {
        let search = Search {
            budget: self,
            draft,
            table,
        };
        let most_exact = self
            .max_bytes
            .map(|limit| search.most_exact(limit))
            .transpose()?;
        let Some(max_drop) = self.max_drop else {
            return most_exact.map_or_else(|| Ok(draft.clone()), |choice| search.apply(&choice));
        };
        let (mut choice, mut drop) = search.smallest(max_drop)?;
        if let Some(most_exact) = most_exact
            && Some(search.bytes(&choice)?) > self.max_bytes
        {
            drop = search.drop(&most_exact)?;
            choice = most_exact;
        }
        if drop <= max_drop {
            return search.apply(&choice);
        }
        Err(ErrorKind::InvalidOption.error(format!(
            "`max_drop={max_drop}` cannot be met{}: the most exact model loses {drop:.3} points, \
             at {}",
            if self.max_bytes.is_some() {
                " within `max_size`"
            } else {
                ""
            },
            self.describe(search.bytes(&choice)?)
        )))
    }

    fn describe(&self, size: u64) -> String {
        let share = size as f64 / self.meter.input_bytes as f64;
        format!("{}, which is {} of the input", bytes(size), percent(share))
    }
}

struct Search<'s, 'a, 'r> {
    budget: &'s Budget<'s>,
    draft: &'s Draft<'a, 'r>,
    table: &'s WidthTable<'s>,
}

impl<'a, 'r> Search<'_, 'a, 'r> {
    fn apply(&self, choice: &Choice) -> Result<Draft<'a, 'r>> {
        let mut draft = self.draft.clone();
        let layers = self.table.weights.iter().zip(&self.table.layers);
        for ((name, layer), width) in layers.zip(choice) {
            match *width {
                Some(width) if width == layer.chosen => {}
                Some(width) => draft.set_weight_type(name, layer.widths[width].dtype)?,
                None => draft.drop_layers(name)?,
            }
        }
        Ok(draft)
    }

    fn bytes(&self, choice: &Choice) -> Result<u64> {
        let model = (self.budget.write)(&self.apply(choice)?)?;
        (self.budget.meter.bytes)(model.source())
    }

    fn drop(&self, choice: &Choice) -> Result<f64> {
        (self.budget.meter.points_lost)(&(self.budget.write)(&self.apply(choice)?)?)
    }

    fn narrowest(&self) -> Choice {
        vec![Some(0); self.table.layers.len()]
    }

    /// Returns the choice with the least error whose file has at most so many bytes.
    fn most_exact(&self, limit: u64) -> Result<Choice> {
        let least = self.bytes(&self.narrowest())?;
        let Some(mut spare) = limit.checked_sub(least) else {
            return Err(ErrorKind::InvalidOption.error(format!(
                "`max_size` allows {}, but the smallest model with these options takes {}",
                bytes(limit),
                self.budget.describe(least)
            )));
        };
        // The table does not count the bytes of the nodes that a type brings with it.
        loop {
            let choice = least_error(&self.table.layers, spare)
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
        let steps = frontier(&self.table.layers);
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
            let layer = &self.table.layers[position];
            let widest = layer.widths[layer.widths.len() - 1];
            (widest.error + layer.input_error) / widest.bytes as f64
        };
        let all = 0..self.table.layers.len();
        let mut order: Vec<usize> = all
            .filter(|&position| !self.table.is_pinned[position])
            .collect();
        order.sort_by(|a, b| error_per_byte(b).total_cmp(&error_per_byte(a)));
        order.truncate(self.table.layers.len().saturating_sub(1));
        order
    }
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
    use qat_graph::DType;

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
