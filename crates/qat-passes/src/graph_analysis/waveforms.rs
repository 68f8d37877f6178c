//! Finds the outputs that are synthesized sound, and the layers that work near a sound's sample rate.

use std::collections::HashMap;

use qat_graph::Dim::Known;
use qat_graph::Node;
use qat_graph::operators::fourier::SPECTRUM_FRAME;

use super::GraphAnalysis;
use super::caches::is_fused_attention;
use super::flow::{self, Values};

/// A signal is taken for sound if the model makes at least so many samples of each of its frames.
const MIN_UPSAMPLING: f64 = 32.0;
/// The rounding of an activation is heard as hiss if fewer samples than this are made of each of
/// its elements. Later upsampling filters out that of the earlier ones.
const MIN_QUIET_UPSAMPLING: f64 = 4.0;
/// An input is taken for sound if convolutions make one frame of at least so many of its samples.
const MIN_DOWNSAMPLING: f64 = 100.0;

impl<'a> GraphAnalysis<'a> {
    /// Returns the values of the convolutions that turn a raw waveform into a transformer's frames,
    /// as in wav2vec2. Sound spans more levels than 8 bits have, and they pass its noise on.
    pub fn waveform_encoder(&self) -> Values<'a> {
        let graph = self.use_def.graph;
        let rates = self.sample_rates();
        let dense = flow::after(graph, |node| self.is_layer(node) && !node.is("Conv"));
        let is_early = |node: &Node| node.is("Conv") && !flow::makes_any(node, &dense);
        let convolutions = Vec::from_iter(graph.nodes.iter().filter(|node| is_early(node)));
        let (Some(first), Some(last)) = (convolutions.first(), convolutions.last()) else {
            return Values::new();
        };
        let attends = |node: &Node| {
            is_fused_attention(node)
                || node.is("Softmax") && self.facts[&node.outputs[0]].rank() > 2
        };
        let is_encoder = matches!(self.shape(&first.inputs[0]), [_, Known(1), _])
            && (rates.get(last.outputs[0].as_str()))
                .is_some_and(|rate| rate * MIN_DOWNSAMPLING <= 1.0)
            && graph
                .nodes
                .iter()
                .any(|node| attends(node) && flow::makes_any(node, &dense));
        if !is_encoder {
            return Values::new();
        }
        let mut values = flow::before(graph, is_early);
        values.extend(convolutions.into_iter().flat_map(flow::outputs));
        values.retain(|name| rates.contains_key(name));
        values
    }

    /// Returns the outputs that a vocoder makes: long signals of one channel, upsampled from frames.
    pub fn waveforms(&self) -> Vec<&'a str> {
        let rates = self.sample_rates();
        let is_signal = |name: &str| match self.shape(name) {
            [] => false,
            [rows @ .., length] => {
                rows.iter().skip(1).all(|&size| size == Known(1))
                    && length
                        .known()
                        .is_none_or(|length| length >= SPECTRUM_FRAME / 4)
            }
        };
        let mut outputs = self.use_def.graph.output_names();
        outputs.retain(|name| {
            rates.get(name).is_some_and(|&rate| rate >= MIN_UPSAMPLING)
                && self.facts[name].dtype.is_float()
                && is_signal(name)
        });
        outputs
    }

    /// Returns the values of a vocoder's last stages, whose rounding would be heard.
    pub fn audible_values(&self) -> Values<'a> {
        let rates = self.sample_rates();
        let waveforms = self.waveforms();
        let Some(rate) = waveforms.iter().map(|name| rates[name]).reduce(f64::min) else {
            return Values::new();
        };
        let mut audible = flow::before(self.use_def.graph, |node| {
            flow::outputs(node).any(|name| waveforms.contains(&name))
        });
        audible.extend(waveforms);
        audible.retain(|name| {
            rates
                .get(name)
                .is_some_and(|own| own * MIN_QUIET_UPSAMPLING > rate)
        });
        audible
    }

    /// Returns how many elements each value has along time for one of the inputs', as far as the
    /// strides of convolutions along one axis tell.
    fn sample_rates(&self) -> HashMap<&'a str, f64> {
        let mut rates: HashMap<&str, f64> = HashMap::new();
        for node in &self.use_def.graph.nodes {
            if self.data_inputs(node).next().is_none() || flow::reads_only_shape(node) {
                continue;
            }
            let given = self.data_inputs(node);
            let given = given.map(|name| rates.get(name).copied().unwrap_or(1.0));
            let rate = given.fold(0.0, f64::max) * upsampling(node);
            rates.extend(flow::outputs(node).map(|name| (name, rate)));
        }
        rates
    }
}

/// Returns the factor by which a node lengthens a signal. It is 1 for one that works on an image.
fn upsampling(node: &Node) -> f64 {
    let strides = node.ints("strides").unwrap_or_default();
    let mut long = strides.iter().filter(|&&stride| stride > 1);
    match (long.next(), long.next()) {
        (Some(&stride), None) if node.is("ConvTranspose") => stride as f64,
        (Some(&stride), None) => 1.0 / stride as f64,
        _ => 1.0,
    }
}
