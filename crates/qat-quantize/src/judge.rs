//! Judges a draft on the held-back samples: by running it, or by the effect of each quantizer.

use std::collections::HashMap;

use anyhow::Result;
use qat_base::Stage;
use qat_calibration::effects::{Change, effects};
use qat_calibration::gradients::Projection;
use qat_calibration::probe::{Progress, Runner};
use qat_calibration::reference::Reference;
use qat_graph::{DType, Graph, QuantSpec, Tensor};
use qat_passes::graph_analysis::OutputSpec;
use rayon::prelude::*;

use crate::draft::{Candidate, Draft, WeightRead};
use crate::linear::LinearLayer;
use crate::tapped::TappedGraph;
use crate::weights::RoundedWeight;

/// The float model's results on the held-back samples.
pub struct Judge<'a> {
    /// Runs the float model on those samples.
    pub runner: Runner<'a>,
    pub reference: Reference<'a>,
    /// Weighs the results for gradients.
    pub projection: Projection,
}

/// The squared error that each quantizer causes by itself, as a share of the results' variance.
#[derive(Default)]
pub struct Effects<'a> {
    pub activations: HashMap<&'a str, f64>,
    /// The effect of each weight, for each type that it may get.
    weights: HashMap<(&'a str, DType), f64>,
}

impl<'a> Effects<'a> {
    /// Whether none has been measured.
    pub fn is_empty(&self) -> bool {
        self.activations.is_empty() && self.weights.is_empty()
    }

    /// Returns the effect of a weight with the type of this read, summed over all of its reads.
    pub fn of_weight(&self, read: &WeightRead<'a>) -> f64 {
        let known = self.weights.get(&(read.name, read.grid.spec.dtype));
        known.copied().unwrap_or(0.0)
    }

    pub fn of_weight_mut(&mut self, read: &WeightRead<'a>) -> &mut f64 {
        self.weights
            .entry((read.name, read.grid.spec.dtype))
            .or_default()
    }

    /// Returns the effect of each of a draft's quantizers.
    pub fn in_draft(&self, draft: &Draft<'a, '_>) -> Result<HashMap<Candidate<'a>, f64>> {
        let mut all = HashMap::new();
        for (&name, &effect) in &self.activations {
            all.insert(Candidate::Activation(name), effect);
        }
        for read in draft.weight_reads()? {
            all.insert(Candidate::Weight(read.name), self.of_weight(&read));
        }
        Ok(all)
    }
}

/// One way to round a weight, at one place where it is read.
#[derive(Clone, Copy)]
pub struct WeightTrial<'a, 'r> {
    pub read: WeightRead<'a>,
    pub rounded: &'r RoundedWeight,
}

impl<'r> Judge<'r> {
    /// Runs the float model. Returns `None` if there is no data, or no result that could be compared.
    pub fn new(runner: Runner<'r>, results: &'r [(String, OutputSpec)]) -> Result<Option<Self>> {
        if results.is_empty() || runner.data.is_absent() {
            return Ok(None);
        }
        let reference = Reference::new(runner, results, Stage::CheckingOutputs)?;
        Ok(Some(Self {
            runner,
            projection: reference.projection(None)?,
            reference,
        }))
    }

    /// Builds a draft's [trial](Draft::trial_graph), and rounds its weights on the device's threads.
    pub fn trial_graph<'a>(
        &self,
        draft: &Draft<'a, '_>,
        chosen: &[Candidate<'a>],
    ) -> Result<Graph> {
        self.runner.device.install(|| draft.trial_graph(chosen))
    }

    /// Returns the effects of a draft's activations and of the weights at these `reads`. Also
    /// returns that of each further trial.
    pub fn effects<'a>(
        &self,
        draft: &Draft<'a, '_>,
        tapped: &TappedGraph<'a>,
        projection: &Projection,
        reads: &[WeightRead<'a>],
        further: &[WeightTrial<'a, '_>],
    ) -> Result<(Effects<'a>, Vec<f64>)> {
        let weights = draft.weights;
        let round = |read: &WeightRead| weights.get(read.name, &read.grid);
        let device = self.runner.device;
        let rounded: Vec<_> = device.install(|| reads.par_iter().map(round).collect());
        let own = reads.iter().zip(&rounded);
        let own = own.map(|(&read, rounded)| WeightTrial { read, rounded });
        let trials = Vec::from_iter(own.chain(further.iter().copied()));
        let (mut effects, mut errors) = self.measure(draft, tapped, projection, &trials)?;
        let of_further = errors.split_off(reads.len());
        for (read, error) in reads.iter().zip(errors) {
            *effects.of_weight_mut(read) += error;
        }
        Ok((effects, of_further))
    }

    /// Returns the effects of a draft's activations, and that of each trial.
    fn measure<'a>(
        &self,
        draft: &Draft<'a, '_>,
        tapped: &TappedGraph<'a>,
        projection: &Projection,
        trials: &[WeightTrial<'a, '_>],
    ) -> Result<(Effects<'a>, Vec<f64>)> {
        let mut names = Vec::new();
        let mut roundings = Vec::new();
        for (&name, quantizer) in &draft.placement.activations {
            if let Some(tap) = tapped.taps.get(name) {
                names.push(name);
                roundings.push(Change::Rounding {
                    value: tap,
                    spec: QuantSpec::per_tensor(quantizer.dtype)?,
                    fit: draft.ranges.fits[name],
                });
            }
        }
        let node_of = |trial: &WeightTrial| {
            let input = trial.read.input;
            tapped
                .node(input.node)
                .filter(|node| node.input(input.index).is_some())
        };
        let of_weights = trials.iter().filter_map(|trial| {
            Some(Change::Constant {
                node: node_of(trial)?,
                index: trial.read.input.index,
                values: trial
                    .rounded
                    .values(draft.weights.float_values(trial.read.name)),
                offset: offset_of(trial, draft),
            })
        });

        let runner = tapped.runner(self.runner, self.reference.samples());
        let progress = Progress::new(runner.monitor, Stage::CheckingOutputs, 1);
        let changes = roundings.into_iter().chain(of_weights);
        let mut found = effects(runner, projection, changes, &progress)?.into_iter();
        let activations = Effects {
            activations: names.into_iter().zip(found.by_ref()).collect(),
            ..Effects::default()
        };
        let of_trial = |trial| node_of(trial).and_then(|_| found.next()).unwrap_or(0.0);
        Ok((activations, trials.iter().map(of_trial).collect()))
    }

    /// Returns the effect of each of a draft's quantizers under a projection.
    pub fn effects_under<'a>(
        &self,
        draft: &Draft<'a, '_>,
        projection: &Projection,
    ) -> Result<Effects<'a>> {
        let tapped = TappedGraph::new(draft.float, &draft.placement);
        let (effects, _) = self.effects(draft, &tapped, projection, &draft.weight_reads()?, &[])?;
        Ok(effects)
    }
}

/// Returns what a trial's corrected bias adds to its layer's output, in a shape that broadcasts.
fn offset_of(trial: &WeightTrial, draft: &Draft) -> Option<Tensor> {
    let offsets = &trial.rounded.correction.as_ref()?.offsets;
    let layer = LinearLayer::of(draft.float, draft.node(trial.read.input.node))?;
    Some(layer.per_channel(offsets.clone()))
}
