//! Fits the scales that may change, and the zero points that may, to the least error.

use std::collections::HashSet;

use anyhow::Result;
use indexmap::IndexMap;
use qat_graph::{Tensor, known_dims};
use qat_passes::quantizers::Origin;
use rayon::prelude::*;

use super::{Site, Subject, Updates};
use crate::layers::before_layers;
use crate::probe::Probe;
use crate::range::{Grid, Histogram, refit_weight};

/// Squared error favours a few outliers, for which it can round all other values to 0. Lower powers clip them.
const POWERS: [f64; 3] = [2.0, 1.5, 1.0];

/// New numbers for the activations under one scale.
pub struct Refit {
    /// One for each power of the error.
    pub choices: [Updates; POWERS.len()],
    /// Whether no layer follows. Rare large values are then often the very results.
    pub is_last: bool,
}

impl<'a> Subject<'a> {
    /// The quantizers under each learned scale, where all are alike and of this kind.
    fn groups<'s>(&self, sites: &'s [Site<'a>], of_activations: bool) -> Vec<Vec<&'s Site<'a>>> {
        let (learned, mut groups): (HashSet<_>, _) =
            (self.description.parameters.iter().collect(), IndexMap::<_, Vec<&Site>>::new());
        for site in sites.iter().filter(|site| learned.contains(&site.quantizer.scale)) {
            groups.entry(&site.quantizer.scale).or_default().push(site);
        }
        let is_like = |site: &Site, first: &Site| {
            let is_same_weight = site.input == first.input && site.quantizer.origin != Origin::Activation;
            let is_of_kind = if of_activations { site.quantizer.origin == Origin::Activation } else { is_same_weight };
            is_of_kind && (site.quantizer.spec, &site.zero_points) == (first.quantizer.spec, &first.zero_points)
        };
        groups.into_values().filter(|group| group.iter().all(|site| is_like(site, group[0]))).collect()
    }

    /// A weight that was recovered from integers has no error, so this needs the float model's.
    pub fn refit_weights(&self) -> Updates {
        let refit = |group: &Vec<&Site>| {
            let (Site { quantizer, scales, zero_points, .. }, weight) = (group[0], self.tensors.get(group[0].input)?);
            let shape = self.tensors[&quantizer.scale].shape();
            quantizer.spec.check_shapes(&known_dims(weight.shape()), &known_dims(shape)).ok()?;
            Some((
                quantizer.scale.clone(),
                Tensor::from_f32(shape, refit_weight(weight, &quantizer.spec, scales, zero_points)),
            ))
        };
        self.device.install(|| self.groups(&self.sites(), false).iter().filter_map(refit).collect())
    }

    /// Ranges only shrink, since either end may stand for a Relu or Clip that was deleted. The values come from a run
    /// without the rounding of activations, which at bad ranges would leave nothing to measure in later layers.
    pub fn refit_activations(&self) -> Result<Vec<Refit>> {
        let sites = self.sites();
        let mut groups = self.groups(&sites, true);
        groups.retain(|group| group[0].ends().is_some());
        let inputs: Vec<&str> = groups.iter().map(|group| group[0].input).collect();
        if inputs.is_empty() {
            return Ok(Vec::new());
        }
        let graph = self.without_rounding(sites.iter().filter(|site| site.quantizer.origin == Origin::Activation));
        let mut histograms: Vec<Histogram> =
            groups.iter().filter_map(|group| group[0].ends()).map(Histogram::new).collect();
        Probe::new(&graph, &inputs, self.data, self.device)?.for_each(self.batch_size, |_, values| {
            histograms.par_iter_mut().zip(&values).for_each(|(bins, value)| bins.add(&value.to_f32()));
            Ok(())
        })?;

        let refit = |group: &Vec<&Site>, bins: &Histogram, power: f64| {
            let (first, mut updates) = (group[0].quantizer, Updates::new());
            let zero_point = (!group[0].has_free_zero_point).then(|| group[0].zero_points[0]);
            let fit = bins.least_error(&Grid { spec: first.spec, zero_point }, power);
            let like = |name: &String, value: f32| {
                (
                    name.clone(),
                    Tensor::from_reals(self.tensors[name].dtype(), self.tensors[name].shape(), [value.into()]),
                )
            };
            if fit.scale.is_normal() {
                updates.push(like(&first.scale, fit.scale));
                updates.extend(group.iter().map(|site| like(&site.quantizer.zero_point, fit.zero_point)));
            }
            updates
        };
        let inner = before_layers(self.graph.nodes.iter());
        let choices = |(group, bins): (&Vec<&Site>, &Histogram)| Refit {
            choices: POWERS.map(|power| refit(group, bins, power)),
            is_last: group.iter().all(|site| !inner.contains(&site.quantizer.output)),
        };
        Ok(self.device.install(|| groups.par_iter().zip(&histograms).map(choices).collect()))
    }
}
