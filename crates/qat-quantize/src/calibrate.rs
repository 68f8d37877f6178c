//! Measures the range of each activation, in memory that does not grow with the data.
//!
//! One pass finds the extremes, and a second fills bins between them. The model sees one sample at a time, because
//! kernels sum in an order that depends on the batch size, and that would show in the last bits of a scale.

use std::collections::HashMap;

use anyhow::{Result, bail};
use qat_base::{Monitor, Stage};
use qat_calibration::probe::{Probe, Progress};
use qat_data::Dataset;
use qat_graph::{DType, Graph, QuantSpec};
use qat_runtime::Device;
use rayon::prelude::*;

use crate::options::Rules;
use crate::placement::{Activation, HIDING, Plan, Range};
use crate::range::{Fit, Grid, Histogram, extremes, storable};
use crate::source::Source;
use crate::{Calibration, Target};

#[derive(Clone, Copy)]
pub struct Run<'a> {
    /// The model as the runtime takes it.
    pub working: &'a Graph,
    pub data: &'a Dataset,
    pub device: &'a Device,
}

#[derive(Default)]
pub struct Ranges<'a> {
    /// For each activation that does not share another's.
    pub fits: HashMap<&'a str, Fit>,
    /// The least and the greatest value of those that were calibrated.
    limits: HashMap<&'a str, [f32; 2]>,
    pub samples: usize,
    pub notices: Vec<String>,
}

impl<'a> Ranges<'a> {
    /// Gives an activation whose type has changed a fit that covers all of its values.
    pub fn cover(&mut self, name: &'a str, activation: &Activation, source: &Source, target: Target) -> Result<()> {
        let (grid, [low, high]) =
            (grid_of(activation.dtype, target)?, self.limits.get(name).copied().unwrap_or([0.0, 1.0]));
        let fit = match activation.range {
            Range::Fixed(fit) => fit,
            _ => usable(grid.covering(low, high), &grid, activation, source.float_type(name), target),
        };
        self.fits.insert(name, fit);
        Ok(())
    }
}

/// Takes the quantizers of masked scores out of the plan.
pub fn calibrate<'a>(
    source: &Source<'a>,
    plan: &mut Plan<'a>,
    rules: &Rules,
    run: Run,
    monitor: &dyn Monitor,
) -> Result<Ranges<'a>> {
    let mut ranges = Ranges::default();
    let is_calibrated = |(_, activation): &(&&str, &Activation)| matches!(activation.range, Range::Calibrated { .. });
    let names: Vec<&str> = plan.activations.iter().filter(is_calibrated).map(|(name, _)| *name).collect();
    if !names.is_empty() {
        let count = check_data(&run, plan, rules.options.calibration_samples, &mut ranges.notices)?;
        ranges.samples = count.min(rules.options.calibration_samples);
        ranges.notices.extend((ranges.samples < count).then(|| {
            format!("calibrating on {} of the {count} samples; --calibration-samples sets how many", ranges.samples)
        }));
        let mut probe = Probe::new(run.working, &names, &run.data.sample(count, ranges.samples), run.device)?;
        let progress = Progress::new(monitor, Stage::Calibrating, 1);
        let limits = find_limits(&mut probe, &names, plan, &progress)?;
        let is_masked = |at: usize| plan.scores.contains(names[at]) && limits[at][0] <= HIDING;
        let method = |at: usize| {
            if is_masked(at) { Calibration::MinMax } else { rules.method_for(plan.activations[names[at]].dtype) }
        };
        let mut histograms: Vec<_> = (0..names.len())
            .map(|at| (method(at) != Calibration::MinMax).then(|| Histogram::new(limits[at])))
            .collect();
        if histograms.iter().any(Option::is_some) {
            probe.for_each(1, &progress, |_, values| {
                histograms
                    .par_iter_mut()
                    .zip(&values)
                    .for_each(|(bins, value)| bins.iter_mut().for_each(|bins| bins.add(&value.to_f32())));
                Ok(())
            })?;
        }
        let fit = |at: usize| {
            let (activation, [low, high]) = (&plan.activations[names[at]], limits[at]);
            let grid = grid_of(activation.dtype, rules.target)?;
            let fit =
                histograms[at].as_ref().map_or_else(|| grid.covering(low, high), |bins| bins.fit(&grid, method(at)));
            Ok((names[at], usable(fit, &grid, activation, source.float_type(names[at]), rules.target)))
        };
        ranges.fits = run.device.install(|| (0..names.len()).into_par_iter().map(fit).collect::<Result<_>>())?;
        ranges.limits = names.iter().copied().zip(limits.iter().copied()).collect();
        let dead =
            names.iter().zip(&limits).find(|(name, limits)| **limits == [0.0, 0.0] && !plan.scores.contains(**name));
        ranges
            .notices
            .extend(dead.map(|(name, _)| format!("'{name}' is 0 for all calibration data, so its range is a guess")));
        let masked: Vec<&str> = (0..names.len()).filter(|&at| is_masked(at)).map(|at| names[at]).collect();
        masked.into_iter().for_each(|name| plan.leave_masked(name));
    }
    // What shared the range of a masked value has none. A shared value follows its input in the graph's order.
    for name in source.graph.nodes.iter().flat_map(|node| &node.outputs) {
        match plan.activations.get_key_value(name.as_str()).map(|(name, activation)| (*name, activation.range)) {
            Some((name, Range::Fixed(fit))) => _ = ranges.fits.insert(name, fit),
            Some((name, Range::SameAs(input))) if !plan.activations.contains_key(input) => plan.leave_masked(name),
            _ => {}
        }
    }
    Ok(ranges)
}

fn grid_of(dtype: DType, target: Target) -> Result<Grid> {
    let spec = QuantSpec::per_tensor(dtype)?;
    Ok(if target == Target::TensorRt || !dtype.is_integer() {
        Grid::symmetric(spec)
    } else {
        Grid { spec, zero_point: None }
    })
}

/// Looks at all samples if they are in memory, and else at the `most` that calibration takes. Returns how many there are.
fn check_data(run: &Run, plan: &Plan, most: usize, notices: &mut Vec<String>) -> Result<usize> {
    let (inputs, samples) = (&run.working.inputs, run.data.select(&run.working.inputs)?);
    let (count, origin) = (samples.count()?, samples.origin());
    let samples = if samples.is_loaded() { samples.clone() } else { run.data.sample(count, most).select(inputs)? };
    let (first, mut varies, mut differs) = (samples.batch(&[0])?, false, samples.count()? == 1);
    for row in 0..samples.count()? {
        let sample = samples.batch(&[row])?;
        for (input, tensor) in inputs.iter().zip(&sample) {
            let (values, name) = (tensor.to_f32(), &input.name);
            let is_mask = |value: f32| value == f32::NEG_INFINITY && plan.scores.contains(name.as_str());
            if let Some(bad) = values.iter().find(|&&value| !value.is_finite() && !is_mask(value)) {
                bail!(
                    "{origin}: sample {} of '{name}' holds {bad}; calibration needs finite data",
                    samples.row_in_file(row)
                );
            }
            varies = varies || values.iter().any(|value| *value != values[0]);
        }
        differs = differs || sample != first;
    }
    if !differs || count == 1 && !varies {
        notices.push(format!(
            "{origin} is constant, as all its samples are the same, so the ranges may not suit real data"
        ));
    }
    Ok(count)
}

fn find_limits(probe: &mut Probe, names: &[&str], plan: &Plan, progress: &Progress) -> Result<Vec<[f32; 2]>> {
    let mut limits = vec![[0.0_f32; 2]; names.len()];
    probe.for_each(1, progress, |sample, values| {
        let widen = |((limits, tensor), name): ((&mut [f32; 2], &qat_graph::Tensor), &&str)| {
            let values = tensor.to_f32();
            let [low, high] = extremes(&values);
            *limits = [limits[0].min(low), limits[1].max(high)];
            let has_nan = values.iter().fold(false, |found, value| found | value.is_nan());
            let is_infinite = limits[1].is_infinite() || limits[0].is_infinite() && !plan.scores.contains(name);
            (has_nan || is_infinite).then(|| (name.to_string(), if has_nan { "NaN" } else { "infinity" }))
        };
        let bad: Vec<_> = limits.par_iter_mut().zip(&values).zip(names).filter_map(widen).collect();
        match bad.first() {
            Some((name, bad)) => {
                bail!("'{name}' holds {bad} for sample {sample}; mend the data, or --exclude the nodes around it")
            }
            None => Ok(()),
        }
    })?;
    Ok(limits)
}

/// A fit that the file can hold and the engine takes, and whose top stays within a Clip that it replaces.
fn usable(fit: Fit, grid: &Grid, activation: &Activation, float: Option<DType>, target: Target) -> Fit {
    let (float, measured) =
        (float.unwrap_or(DType::Float32), if fit.scale > 0.0 { fit.scale } else { 1.0 / grid.steps() });
    let mut fit = Fit { scale: storable(measured.max(1.0001 * target.least_range() / grid.steps()), float), ..fit };
    if let Range::Calibrated { ceiling } = activation.range
        && grid.ends(fit)[1] > ceiling
    {
        let exact = storable(ceiling / grid.steps(), float);
        let below = if float == DType::Float16 { storable(exact * 0.999, float) } else { exact.next_down() };
        fit.scale = if exact * grid.steps() > ceiling { below } else { exact };
    }
    fit
}
