//! What each quantizer loses of its own values, and what each layer's rounding does to the model's output.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use indexmap::IndexMap;
use qat_graph::operators::moves_elements;
use qat_graph::{Links, Model, Tensor};
use qat_passes::normalize::Scope;
use qat_passes::pipeline::fused_graph;
use qat_passes::quantizers::Quantizer;
use rayon::prelude::*;

use super::{Site, Subject};
use crate::layers::is_layer;
use crate::probe::Probe;

/// Sums over all values that were seen.
#[derive(Clone, Copy, Debug, Default)]
pub struct QuantizerError {
    signal: f64,
    noise: f64,
    clipped: u64,
    count: u64,
}

impl QuantizerError {
    /// `None` if nothing is lost.
    pub fn decibels(&self) -> Option<f64> {
        // A weight that lies on its levels differs from them by float32's own rounding.
        (self.noise > 1e-13 * self.signal).then(|| 10.0 * (self.signal / self.noise).log10())
    }

    pub fn clipped_share(&self) -> f64 {
        self.clipped as f64 / self.count.max(1) as f64
    }

    fn record(&mut self, exact: f32, rounded: f32) {
        self.signal += f64::from(exact).powi(2);
        self.noise += f64::from(exact - rounded).powi(2);
        self.count += 1;
    }

    fn add(&mut self, site: &Site, tensor: &Tensor) {
        let spec = &site.quantizer.spec;

        for (&value, at) in tensor.to_f32().iter().zip(spec.scale_positions(tensor.shape())) {
            let (scale, zero_point) = (site.scales[at], site.zero_points[at]);
            // Such a quantizer is also a Relu, and what that drops is no loss.
            let value = if zero_point == spec.min { value.max(0.0) } else { value };
            self.record(value, (spec.level(value, scale, zero_point) - zero_point) * scale);
            self.clipped += u64::from(!(spec.min - 0.5..=spec.max + 0.5).contains(&(value / scale + zero_point)));
        }
    }
}

/// What happens to the model's output when only one layer rounds.
pub struct LayerCost {
    pub layer: String,
    pub output: QuantizerError,
    /// The share of class predictions that change.
    pub changed_answers: Option<f64>,
}

/// For each layer by its name, the outputs of the quantizers on its input and its weight.
pub fn layers_of(model: &Model, scope: &Scope) -> Result<IndexMap<String, Vec<String>>> {
    let graph = fused_graph(model, scope)?;
    let (links, mut layers) = (Links::new(&graph), IndexMap::new());
    for node in graph.nodes.iter().filter(|node| is_layer(node)) {
        let sources = node.inputs.iter().take(2).map(|name| links.trace_back(name, moves_elements).0);
        let quantized = sources.filter(|name| links.producer(name).is_some_and(|node| node.is("qat.FakeQuant")));
        let name = if node.name.is_empty() { &node.outputs[0] } else { &node.name };
        layers.insert(name.clone(), quantized.map(str::to_owned).collect::<Vec<_>>());
    }
    layers.retain(|_, quantizers| !quantizers.is_empty());
    Ok(layers)
}

impl<'a> Subject<'a> {
    /// Each activation is measured as it reaches its quantizer, with all earlier ones on.
    pub fn quantizer_errors(&self) -> Result<Vec<(&'a Quantizer, QuantizerError)>> {
        let sites = self.sites();
        let mut errors = vec![QuantizerError::default(); sites.len()];
        let (mut stored, mut computed): (Vec<_>, Vec<_>) =
            sites.iter().zip(&mut errors).partition(|(site, _)| self.tensors.contains_key(site.input));
        self.device
            .install(|| stored.par_iter_mut().for_each(|(site, error)| error.add(site, &self.tensors[site.input])));
        // The model's own inputs make it run on the data, even if only constants are quantized.
        let first_input = self.description.data_inputs.first().map(String::as_str);
        let inputs: Vec<&str> = computed.iter().map(|(site, _)| site.input).chain(first_input).collect();
        Probe::new(&self.without_rounding([]), &inputs, self.data, self.device)?.for_each(
            self.batch_size,
            |_, values| {
                computed.par_iter_mut().zip(&values).for_each(|((site, error), value)| error.add(site, value));
                Ok(())
            },
        )?;
        Ok(sites.iter().map(|site| site.quantizer).zip(errors).collect())
    }

    /// The costliest comes first. `layers` is from [`layers_of`].
    pub fn layer_costs(&self, layers: &IndexMap<String, Vec<String>>) -> Result<Vec<LayerCost>> {
        let (sites, head) = (self.sites(), self.description.heads.first());
        let output = head.map(|head| head.output.as_str()).or(self.graph.output_names().first().copied());
        let run = |rounding: &[String]| {
            let graph = self.without_rounding(sites.iter().filter(|site| !rounding.contains(&site.quantizer.output)));
            let mut batches = Vec::new();
            Probe::new(&graph, output.as_slice(), self.data, self.device)?.for_each(self.batch_size, |_, values| {
                batches.extend(values);
                Ok(())
            })?;
            anyhow::Ok(batches)
        };
        let (exact, mut costs) = (run(&[])?, Vec::new());
        let measured: HashSet<&String> = sites.iter().map(|site| &site.quantizer.output).collect();
        for (layer, quantizers) in layers.iter().filter(|(_, names)| names.iter().any(|name| measured.contains(name))) {
            let (mut output, mut changed, mut answers) = (QuantizerError::default(), 0, 0);
            for (exact, rounded) in exact.iter().zip(run(quantizers)?) {
                exact
                    .to_f32()
                    .iter()
                    .zip(rounded.to_f32().iter())
                    .for_each(|(&exact, &rounded)| output.record(exact, rounded));
                let classes = |output: &Tensor| head.and_then(|head| head.classes(output)).unwrap_or_default();
                let pairs = classes(exact).into_iter().zip(classes(&rounded));
                (changed, answers) =
                    pairs.fold((changed, answers), |(changed, all), (a, b)| (changed + usize::from(a != b), all + 1));
            }
            ensure!(output.noise.is_finite(), "the model's output is not finite; check the data for NaN or infinity");
            costs.push(LayerCost {
                layer: layer.clone(),
                output,
                changed_answers: (answers > 0).then(|| changed as f64 / answers as f64),
            });
        }
        costs.sort_by(|a, b| b.output.noise.total_cmp(&a.output.noise));
        Ok(costs)
    }
}
