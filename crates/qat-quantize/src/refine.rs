//! Fits the activations' ranges and the weights' levels to the model's results, and keeps each fit
//! only where the held-back samples show a gain.

use std::collections::HashMap;

use anyhow::Result;
use qat_calibration::layers::before_layers;
use qat_calibration::probe::Runner;
use qat_data::Dataset;

use crate::calibrate::activation_grid;
use crate::clipping::ClippingCosts;
use crate::draft::{Candidate, Draft, WeightRead};
use crate::judge::{Effects, Judge, WeightTrial};
use crate::observe::{Statistic, observe};
use crate::placement::RangeRule;
use crate::round::{WeightStatistics, compensate_each, start_statistics};
use crate::tapped::TappedGraph;
use crate::weights::RoundedWeight;

/// Improves a draft, if there are samples to fit on, and returns the effects of its quantizers.
/// Each weight is rounded to all grids that the `options` have for it.
pub fn refine<'a>(
    draft: &mut Draft<'a, '_>,
    options: &[WeightRead<'a>],
    fitting: Option<&Dataset>,
    judge: &Judge,
) -> Result<Effects<'a>> {
    let tapped = TappedGraph::new(draft.float, &draft.placement);
    let mut compensated = Vec::new();
    if let Some(fitting) = fitting {
        let runner = tapped.runner(judge.runner, fitting);
        let samples = runner.sample_count()?;
        let mut of_weights = start_statistics(draft.float, &draft.placement, &tapped, samples);
        let mut of_ranges = start_clipping_costs(draft, &tapped);
        observe_for_fitting(runner, judge, &mut of_weights, &mut of_ranges)?;

        fit_ranges(draft, &of_ranges, judge)?;
        compensated = compensate(draft, of_weights, options, runner)?;
    }

    let trials = compensated.iter();
    let trials = Vec::from_iter(trials.map(|(read, rounded)| WeightTrial {
        read: *read,
        rounded,
    }));
    let (mut effects, errors) =
        judge.effects(draft, &tapped, &judge.projection, options, &trials)?;
    for ((read, rounded), error) in compensated.into_iter().zip(errors) {
        let known = effects.of_weight_mut(&read);
        if error < *known {
            *known = error;
            draft.weights.set(read.name, rounded);
        }
    }
    Ok(effects)
}

/// Gathers the statistics of weights and of ranges in one pass. Each of the latter comes with what
/// tells its range.
pub fn observe_for_fitting<T>(
    runner: Runner,
    judge: &Judge,
    of_weights: &mut [WeightStatistics],
    of_ranges: &mut [(T, ClippingCosts)],
) -> Result<()> {
    let of_weights = of_weights.iter_mut().map(|own| own as &mut dyn Statistic);
    let of_ranges = of_ranges
        .iter_mut()
        .map(|(_, own)| own as &mut dyn Statistic);
    observe(
        runner,
        &judge.projection,
        of_weights.chain(of_ranges).collect(),
    )
}

/// Starts the clipping costs of each activation whose range may be fitted, beside its name.
///
/// What follows the last layer keeps its whole range, as its rare large values are often the
/// answer.
fn start_clipping_costs<'a>(
    draft: &Draft<'a, '_>,
    tapped: &TappedGraph,
) -> Vec<(&'a str, ClippingCosts)> {
    if !draft.rules.fits_ranges() {
        return Vec::new();
    }
    let before_layer = before_layers(draft.float.graph.nodes.iter());
    let mut all = Vec::new();
    for (&name, quantizer) in &draft.placement.activations {
        if matches!(quantizer.range, RangeRule::Calibrated { .. })
            && quantizer.dtype.is_integer()
            && before_layer.contains(&name.to_owned())
            && let Some(tap) = tapped.taps.get(name)
        {
            all.push((
                name,
                ClippingCosts::new(
                    tap,
                    draft.ranges.limits[name],
                    draft.float.trusts_gradients(name),
                ),
            ));
        }
    }
    all
}

/// Gives the activations the ranges that cost least, if the model then runs more exactly.
fn fit_ranges<'a>(
    draft: &mut Draft<'a, '_>,
    costs: &[(&'a str, ClippingCosts)],
    judge: &Judge,
) -> Result<()> {
    let target = draft.rules.target;
    let mut fitted = draft.clone();
    for (name, costs) in costs {
        let quantizer = &draft.placement.activations[name];
        if let Some(limits) = costs.best_limits(&activation_grid(quantizer.dtype, target)?) {
            fitted
                .ranges
                .set(name, limits, quantizer, draft.float, target)?;
        }
    }
    if fitted.ranges.fits == draft.ranges.fits {
        return Ok(());
    }
    let mut activations = draft.candidates()?;
    activations.retain(|candidate| matches!(candidate, Candidate::Activation(_)));
    let distance = |draft: &Draft<'a, '_>| {
        judge
            .reference
            .distance(&judge.trial_graph(draft, &activations)?)
    };
    if distance(&fitted)? < distance(draft)? {
        *draft = fitted;
    }
    Ok(())
}

/// Rounds each weight that has statistics to each of its grids, with compensation.
fn compensate<'a>(
    draft: &Draft<'a, '_>,
    statistics: Vec<WeightStatistics>,
    options: &[WeightRead<'a>],
    runner: Runner,
) -> Result<Vec<(WeightRead<'a>, RoundedWeight)>> {
    let mut by_name: HashMap<&str, Vec<WeightRead>> = HashMap::new();
    for read in options {
        by_name.entry(read.name).or_default().push(*read);
    }
    let weights = draft.weights;
    compensate_each(statistics, runner, |name, compensator| {
        let to_grid = |read: &WeightRead<'a>| {
            let nearest = weights.get(name, &read.grid);
            (
                *read,
                compensator.round(weights.float_values(name), &nearest),
            )
        };
        by_name[name].iter().map(to_grid).collect()
    })
}
