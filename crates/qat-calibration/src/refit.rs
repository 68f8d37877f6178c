//! Fits learned scales anew for the least error, with their zero points where those may change.

use std::collections::HashSet;

use anyhow::Result;
use indexmap::IndexMap;
use qat_base::Stage;
use qat_graph::{Tensor, known_dims};
use qat_passes::quantizers::{Origin, Quantizer};
use rayon::prelude::*;

use crate::context::{CalibrationContext, StoredQuantizer, Updates};
use crate::layers::before_layers;
use crate::probe::{Probe, Progress};
use crate::range::{Fit, Grid, Histogram, refit_weight};

/// The powers of the error that are minimized, each for one choice. Squared error favours a few
/// outliers, for which it can round all other values to 0. Lower powers clip them.
const ERROR_POWERS: [f64; 3] = [2.0, 1.5, 1.0];

/// Proposals for a new scale and zero point, for the activations that share one scale.
pub struct Refit {
    /// One proposal for each power of the error, starting with the squared error.
    pub choices: [Updates; ERROR_POWERS.len()],
    /// Whether no layer follows these activations. Their rare large values are then often the very
    /// results.
    pub is_last: bool,
}

/// The range of the activations that share one learned scale.
pub struct ActivationRange<'a> {
    /// Their quantizers. There is at least one.
    pub quantizers: Vec<&'a Quantizer>,
    /// The name of the value that the first of them rounds.
    input: &'a str,
    /// The least and the greatest value that it stands for.
    pub limits: [f32; 2],
    /// Its levels, and its zero point unless that may change.
    pub grid: Grid,
    /// Whether no layer follows these activations.
    pub is_last: bool,
}

impl ActivationRange<'_> {
    /// Returns a fit as the scale and zero points, with the types and shapes that they have in
    /// `tensors`. Returns no updates if its scale is unusable.
    pub fn updates(&self, fit: Fit, tensors: &IndexMap<String, Tensor>) -> Updates {
        if !fit.scale.is_normal() {
            return Updates::new();
        }
        let update = |name: &String, value: f32| {
            let old = &tensors[name];
            (
                name.clone(),
                Tensor::from_reals(old.dtype(), old.shape(), [value.into()]),
            )
        };
        let mut updates = vec![update(&self.quantizers[0].scale, fit.scale)];
        let quantizers = self.quantizers.iter();
        updates.extend(quantizers.map(|own| update(&own.zero_point, fit.zero_point)));
        updates
    }
}

/// The quantizers that share a learned scale. It is never empty.
type ScaleGroup<'s, 'a> = Vec<&'s StoredQuantizer<'a>>;

impl<'a> CalibrationContext<'a> {
    /// Returns the scales with the least squared error, for each weight whose scales are learned.
    ///
    /// A weight that was recovered from integers has no error, so this helps only with the float
    /// model's weights.
    pub fn refit_weights(&self) -> Updates {
        let quantizers = self.stored_quantizers();
        let mut updates = Updates::new();
        for group in self
            .scale_groups(&quantizers)
            .iter()
            .filter(|group| is_of_one_weight(group))
        {
            let StoredQuantizer {
                quantizer,
                input,
                scales,
                zero_points,
                ..
            } = group[0];
            let Some(weight) = self.tensors.get(*input) else {
                continue;
            };
            let scale_shape = self.tensors[&quantizer.scale].shape();
            if quantizer
                .spec
                .check_shapes(&known_dims(weight.shape()), &known_dims(scale_shape))
                .is_ok()
            {
                let new_scales = self
                    .device
                    .install(|| refit_weight(weight, &quantizer.spec, scales, zero_points));
                updates.push((
                    quantizer.scale.clone(),
                    Tensor::from_f32(scale_shape, new_scales),
                ));
            }
        }
        updates
    }

    /// Lists the ranges of the activations whose scales are learned.
    pub fn activation_ranges(&self) -> Vec<ActivationRange<'a>> {
        let quantizers = self.stored_quantizers();
        let before_layer = before_layers(self.graph.nodes.iter());
        let range = |group: ScaleGroup<'_, 'a>| {
            let first = group[0];
            let limits = first
                .limits()
                .filter(|_| group.iter().all(|own| is_of_activation(own)))?;
            Some(ActivationRange {
                quantizers: group.iter().map(|stored| stored.quantizer).collect(),
                input: first.input,
                limits,
                grid: Grid {
                    spec: first.quantizer.spec,
                    zero_point: (!first.has_free_zero_point).then(|| first.zero_points[0]),
                },
                is_last: group
                    .iter()
                    .all(|stored| !before_layer.contains(&stored.quantizer.output)),
            })
        };
        self.scale_groups(&quantizers)
            .into_iter()
            .filter_map(range)
            .collect()
    }

    /// Proposes new ranges for the activations whose scales are learned.
    ///
    /// Ranges only shrink, since either end may stand for a Relu or Clip that was deleted. The
    /// values come from a run that does not round activations: with bad ranges, rounding would
    /// leave nothing to measure in later layers.
    pub fn refit_activations(&self) -> Result<Vec<Refit>> {
        let quantizers = self.stored_quantizers();
        let ranges = self.activation_ranges();
        if ranges.is_empty() {
            return Ok(Vec::new());
        }

        let mut histograms = Vec::from_iter(ranges.iter().map(|own| Histogram::new(own.limits)));
        let graph =
            self.without_rounding(quantizers.iter().filter(|stored| is_of_activation(stored)));
        let names: Vec<&str> = ranges.iter().map(|range| range.input).collect();
        let progress = Progress::new(self.monitor, Stage::Refitting, 1);
        Probe::new(&graph, &names, self.data, self.device)?.fill(
            self.batch_size,
            &progress,
            histograms.iter_mut().map(Some).collect(),
        )?;

        let tensors = self.tensors;
        let refit = |(range, histogram): (&ActivationRange, &Histogram)| Refit {
            choices: ERROR_POWERS
                .map(|power| range.updates(histogram.least_error(&range.grid, power), tensors)),
            is_last: range.is_last,
        };
        Ok(self
            .device
            .install(|| ranges.par_iter().zip(&histograms).map(refit).collect()))
    }

    /// Groups the quantizers by their learned scale. A group is left out unless its quantizers have
    /// the same levels and zero points.
    fn scale_groups<'s>(&self, quantizers: &'s [StoredQuantizer<'a>]) -> Vec<ScaleGroup<'s, 'a>> {
        let learned: HashSet<&String> = self.description.parameters.iter().collect();
        let mut groups: IndexMap<&String, ScaleGroup> = IndexMap::new();
        for stored in quantizers
            .iter()
            .filter(|stored| learned.contains(&stored.quantizer.scale))
        {
            groups
                .entry(&stored.quantizer.scale)
                .or_default()
                .push(stored);
        }
        let is_uniform = |group: &ScaleGroup| {
            let first = group[0];
            group.iter().all(|other| {
                other.quantizer.spec == first.quantizer.spec
                    && other.zero_points == first.zero_points
            })
        };
        groups.into_values().filter(is_uniform).collect()
    }
}

fn is_of_activation(stored: &StoredQuantizer) -> bool {
    stored.quantizer.origin == Origin::Activation
}

/// Whether all quantizers of the group round the same weight.
fn is_of_one_weight(group: &ScaleGroup) -> bool {
    group
        .iter()
        .all(|stored| stored.input == group[0].input && !is_of_activation(stored))
}
