//! Measures the range of each activation, in memory that does not grow with the data.
//!
//! One pass finds the extremes, and a second fills histograms between them if the method needs any.
//! The model sees one sample at a time, because kernels sum in an order that depends on the batch
//! size, and that would show in the last bits of a scale.

use std::collections::HashMap;

use anyhow::{Result, bail};
use qat_base::{ErrorKind, Stage};
use qat_calibration::probe::{Probe, Progress, Runner};
use qat_calibration::range::{Calibration, Fit, Grid, Histogram, extremes, storable};
use qat_graph::{DType, QuantSpec, Tensor};
use qat_targets::Target;
use rayon::prelude::*;

use crate::float_graph::FloatGraph;
use crate::placement::{ActivationQuantizer, MASK_THRESHOLD, Placement, RangeRule};
use crate::rules::Rules;

/// The outcome of calibration.
#[derive(Clone, Default)]
pub struct Ranges<'a> {
    /// The scale and zero point of each activation that does not share another's.
    pub fits: HashMap<&'a str, Fit>,
    /// The least and the greatest value of each activation that was measured.
    pub limits: HashMap<&'a str, [f32; 2]>,
    pub notices: Vec<String>,
}

impl<'a> Ranges<'a> {
    /// Gives an activation whose type has changed a fit that covers all of its values.
    pub fn cover(
        &mut self,
        name: &'a str,
        quantizer: &ActivationQuantizer,
        float: &FloatGraph,
        target: Target,
    ) -> Result<()> {
        let limits = self.limits.get(name).copied().unwrap_or([0.0, 1.0]);
        self.set(name, limits, quantizer, float, target)
    }

    /// Gives an activation the fit that covers these limits, unless the target prescribes one.
    pub fn set(
        &mut self,
        name: &'a str,
        [low, high]: [f32; 2],
        quantizer: &ActivationQuantizer,
        float: &FloatGraph,
        target: Target,
    ) -> Result<()> {
        let grid = activation_grid(quantizer.dtype, target)?;
        let fit = match quantizer.range {
            RangeRule::Fixed(fit) => fit,
            _ => usable_fit(
                grid.covering(low, high),
                &grid,
                quantizer,
                float.float_type(name),
                target,
            ),
        };
        self.fits.insert(name, fit);
        Ok(())
    }
}

/// What has been seen of one activation.
struct Observed<'a> {
    name: &'a str,
    /// Whether it is on its way into a Softmax, and so may hold an attention mask.
    is_score: bool,
    /// Its least and its greatest value, widened to include 0.
    limits: [f32; 2],
    method: Calibration,
    /// Its distribution, if the method needs more than the limits.
    histogram: Option<Histogram>,
}

impl Observed<'_> {
    /// Whether the data shows an attention mask in it.
    fn is_masked(&self) -> bool {
        self.is_score && self.limits[0] <= MASK_THRESHOLD
    }

    /// Widens the limits to cover a tensor. Returns "NaN" or "infinity" if it holds that. Only a
    /// score may be minus infinity.
    fn widen(&mut self, tensor: &Tensor) -> Option<&'static str> {
        let values = tensor.to_f32();
        let [low, high] = extremes(&values);
        self.limits = [self.limits[0].min(low), self.limits[1].max(high)];
        // Unlike `any`, this vectorizes.
        let has_nan = values
            .iter()
            .fold(false, |found, value| found | value.is_nan());
        if has_nan {
            Some("NaN")
        } else if self.limits[1].is_infinite() || (self.limits[0].is_infinite() && !self.is_score) {
            Some("infinity")
        } else {
            None
        }
    }
}

/// Finds a scale and zero point for each quantized activation, on all of the runner's data. Takes
/// the quantizers of masked scores out of the placement.
pub fn calibrate<'a>(
    float: &FloatGraph<'a>,
    placement: &mut Placement<'a>,
    rules: &Rules,
    runner: Runner,
) -> Result<Ranges<'a>> {
    let mut ranges = Ranges::default();
    let mut observed = Vec::new();
    for (&name, quantizer) in &placement.activations {
        if matches!(quantizer.range, RangeRule::Calibrated { .. }) {
            let is_score = placement.scores.contains(name);
            let method = rules.method_for(quantizer.dtype);
            observed.push(Observed {
                name,
                is_score,
                limits: [0.0; 2],
                method,
                histogram: None,
            });
        }
    }
    if !observed.is_empty() {
        observe(&mut observed, runner)?;

        let fit = |seen: &Observed<'a>| {
            let quantizer = &placement.activations[seen.name];
            Ok((
                seen.name,
                fit_activation(seen, quantizer, float, rules.target)?,
            ))
        };
        ranges.fits = runner
            .device
            .install(|| observed.par_iter().map(fit).collect::<Result<_>>())?;
        ranges.limits = observed
            .iter()
            .map(|seen| (seen.name, seen.limits))
            .collect();
        if let Some(dead) = observed
            .iter()
            .find(|seen| seen.limits == [0.0, 0.0] && !seen.is_score)
        {
            ranges.notices.push(format!(
                "'{}' is 0 for all calibration data, so its range is a guess",
                dead.name
            ));
        }
        for masked in observed.iter().filter(|seen| seen.is_masked()) {
            placement.leave_masked(masked.name);
        }
    }
    settle_unmeasured(float, placement, &mut ranges);
    Ok(ranges)
}

/// Adds the fits that the target prescribes, and drops the quantizers that shared the range of a
/// masked value. In the graph's order, a value comes after the one whose range it shares.
fn settle_unmeasured<'a>(
    float: &FloatGraph<'a>,
    placement: &mut Placement<'a>,
    ranges: &mut Ranges<'a>,
) {
    for name in float.graph.nodes.iter().flat_map(|node| &node.outputs) {
        let Some(quantizer) = placement.activations.get(name.as_str()) else {
            continue;
        };
        match quantizer.range {
            RangeRule::Fixed(fit) => {
                ranges.fits.insert(name, fit);
            }
            RangeRule::SameAs(input) if !placement.activations.contains_key(input) => {
                placement.leave_masked(name)
            }
            _ => {}
        }
    }
}

/// Runs the model on all of the runner's data, to find the limits and fill the histograms.
fn observe(observed: &mut [Observed], runner: Runner) -> Result<()> {
    let names: Vec<&str> = observed.iter().map(|seen| seen.name).collect();
    let Runner {
        graph,
        facts,
        data,
        device,
        monitor,
    } = runner;
    let mut probe = Probe::with_facts(graph, facts, &names, data, device)?;
    let passes = if observed
        .iter()
        .all(|seen| seen.method == Calibration::MinMax)
    {
        1
    } else {
        2
    };
    let progress = Progress::new(monitor, Stage::Calibrating, passes);

    probe.for_extremes(1, &progress, |row, tensors| {
        let widen = |(seen, tensor): (&mut Observed, &Tensor)| seen.widen(tensor);
        let faults: Vec<Option<&str>> = observed.par_iter_mut().zip(&tensors).map(widen).collect();
        for (name, fault) in names.iter().zip(faults) {
            if let Some(fault) = fault {
                bail!(ErrorKind::InvalidData.error(format!(
                    "'{name}' holds {fault} for sample {row}; mend the data, or `exclude` the \
                     nodes around it"
                )));
            }
        }
        Ok(())
    })?;

    for seen in observed
        .iter_mut()
        .filter(|seen| seen.method != Calibration::MinMax && !seen.is_masked())
    {
        seen.histogram = Some(Histogram::new(seen.limits));
    }
    if observed.iter().all(|seen| seen.histogram.is_none()) {
        return Ok(());
    }
    let histograms = observed.iter_mut().map(|seen| seen.histogram.as_mut());
    probe.fill(1, &progress, histograms.collect())
}

/// Returns the scale and zero point for what was seen of an activation.
fn fit_activation(
    seen: &Observed,
    quantizer: &ActivationQuantizer,
    float: &FloatGraph,
    target: Target,
) -> Result<Fit> {
    let grid = activation_grid(quantizer.dtype, target)?;
    let fit = match &seen.histogram {
        Some(histogram) => histogram.fit(&grid, seen.method),
        None => grid.covering(seen.limits[0], seen.limits[1]),
    };
    Ok(usable_fit(
        fit,
        &grid,
        quantizer,
        float.float_type(seen.name),
        target,
    ))
}

/// Returns the levels for an activation of this type. TensorRT and float8 need a zero point of 0.
pub fn activation_grid(dtype: DType, target: Target) -> Result<Grid> {
    let spec = QuantSpec::per_tensor(dtype)?;
    let is_symmetric = target == Target::TensorRt || !dtype.is_integer();
    Ok(if is_symmetric {
        Grid::symmetric(spec)
    } else {
        Grid {
            spec,
            zero_point: None,
        }
    })
}

/// Adjusts a scale so that the file can hold it and the engine takes it, and so that the top of the
/// range stays within a Clip that the quantizer replaces.
fn usable_fit(
    fit: Fit,
    grid: &Grid,
    quantizer: &ActivationQuantizer,
    float_type: Option<DType>,
    target: Target,
) -> Fit {
    let float_type = float_type.unwrap_or(DType::Float32);
    let measured = if fit.scale > 0.0 {
        fit.scale
    } else {
        1.0 / grid.steps()
    };
    let mut fit = Fit {
        scale: storable(measured.max(min_scale(grid, target)), float_type),
        ..fit
    };
    if let RangeRule::Calibrated { ceiling } = quantizer.range
        && grid.ends(fit)[1] > ceiling
    {
        let nearest = storable(ceiling / grid.steps(), float_type);
        let below = if float_type == DType::Float16 {
            storable(nearest * 0.999, float_type)
        } else {
            nearest.next_down()
        };
        fit.scale = if nearest * grid.steps() > ceiling {
            below
        } else {
            nearest
        };
    }
    fit
}

/// Returns the least scale that the target takes on this grid, with a margin for rounding.
pub fn min_scale(grid: &Grid, target: Target) -> f32 {
    1.0001 * target.min_range() / grid.steps()
}
