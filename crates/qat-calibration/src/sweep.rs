//! Takes a language model forward and then backward, one [segment](crate::segments) at a time.
//!
//! Only one segment's weights and inner values are in memory at once. The way forward keeps what
//! each segment starts from, and the way back computes the segment again from that.
//!
//! The gradient of the logits is random, with the covariance `diag(p) - p pᵀ` of the next token's
//! probabilities `p`. If a value moves by `e` and has the gradient `g`, then to second order the
//! mean of `(g · e)² / 2` is the KL divergence that the move causes.

use std::collections::HashMap;

use anyhow::{Context, Result};
use half::bf16;
use indexmap::IndexSet;
use qat_base::{Monitor, Stage};
use qat_graph::{Builder, DType, Facts, Graph, Tensor, ValueInfo};
use qat_passes::backward::write_gradients_from;
use qat_runtime::{Buffer, Device, Session};

use crate::formula::session;
use crate::gradients::{is_token, signs_like};
use crate::pairs::Pairs;
use crate::probe::{RandomSigns, SIGN_COUNT};
use crate::segments::Segment;

/// The values of a segment's weights, by name.
pub type SegmentWeights = HashMap<String, Tensor>;

/// The state of some batches on their way through a model's segments.
pub struct Sweep<'a> {
    /// The segments that the way back has yet to pass.
    segments: Vec<Segment>,
    batches: Vec<Batch>,
    /// The input that tells tokens from padding, if there is one.
    mask: Option<&'a str>,
    device: &'a Device,
    monitor: &'a dyn Monitor,
    /// How many times a segment has to run on a batch on the way back, in all.
    backward_runs: usize,
}

/// What is kept of one batch between two segments.
struct Batch {
    /// A tensor for each input of the model.
    inputs: Vec<Tensor>,
    /// The shape and the elements that each segment after the first starts from. They only serve
    /// statistics, so half their bits are enough.
    starts: Vec<(Vec<usize>, Vec<bf16>)>,
    /// The shape of each value that a later segment measures.
    shapes: HashMap<String, Vec<usize>>,
    /// The gradient of the value in which the last remaining segment ends, unless that is the
    /// logits.
    gradient: Option<Tensor>,
}

/// A value, and the value whose gradient is wanted with it.
pub type Tap<'t> = [&'t str; 2];

impl<'a> Sweep<'a> {
    /// Takes the batches forward, up to the last segment. `load` returns the values of some
    /// weights.
    pub fn forward(
        segments: Vec<Segment>,
        batches: Vec<Vec<Tensor>>,
        mask: Option<&'a str>,
        load: impl Fn(&[String]) -> Result<SegmentWeights>,
        device: &'a Device,
        monitor: &'a dyn Monitor,
    ) -> Result<Self> {
        let new_batch = |inputs| Batch {
            inputs,
            starts: Vec::new(),
            shapes: HashMap::new(),
            gradient: None,
        };
        let mut batches: Vec<Batch> = batches.into_iter().map(new_batch).collect();
        let mut streams: Vec<Option<Tensor>> = vec![None; batches.len()];
        let measured: IndexSet<&String> = segments.iter().flat_map(|own| &own.measured).collect();
        let total = (segments.len() - 1) * batches.len();
        let mut done = 0;
        for segment in &segments[..segments.len() - 1] {
            let graph = with_weights(segment, &load(&segment.weights)?);
            let b = Builder::beside(&graph);
            let is_own = |name: &&&String| graph.nodes.iter().any(|own| own.outputs.contains(name));
            let own_measured: Vec<&String> = measured.iter().filter(is_own).copied().collect();
            let mut outputs = vec![segment.end.clone()];
            outputs.extend(own_measured.iter().map(|name| b.shape(name)));
            let mut session = session(graph, &b, &outputs, device)?;

            for (batch, stream) in batches.iter_mut().zip(&mut streams) {
                let results = run(&mut session, batch.inputs_of(segment, stream.take()))?;
                let end = &results[0];
                let halves = end.to_f32().iter().copied().map(bf16::from_f32).collect();
                batch.starts.push((end.shape().to_vec(), halves));
                for (&name, shape) in own_measured.iter().zip(&results[1..]) {
                    let sizes = shape.to_i64().iter().map(|&size| size as usize).collect();
                    batch.shapes.insert(name.clone(), sizes);
                }
                *stream = Some(end.clone());
                done += 1;
                monitor.progress(Stage::Measuring, done, total)?;
            }
        }
        Ok(Self {
            backward_runs: segments.len() * batches.len(),
            segments,
            batches,
            mask,
            device,
            monitor,
        })
    }

    /// Returns the segment that [`Sweep::step_back`] will pass next, if any is left.
    pub fn next_segment(&self) -> Option<&Segment> {
        self.segments.last()
    }

    /// Passes the next segment backward. For each batch, `visit` gets the batch's number, and the
    /// value and the gradient of each tap that a gradient reaches.
    pub fn step_back(
        &mut self,
        weights: &SegmentWeights,
        taps: &[Tap],
        mut visit: impl FnMut(usize, Pairs) -> Result<()>,
    ) -> Result<()> {
        let segment = self.segments.pop().context("no segment is left")?;
        let mut graph = with_weights(&segment, weights);
        let b = Builder::beside(&graph);
        let given = b.fresh("given");
        let is_last = self.batches.iter().all(|batch| batch.gradient.is_none());
        let seed = if is_last {
            let signs = ValueInfo::fixed(&given, DType::Float32, &[SIGN_COUNT]);
            graph.inputs.push(signs);
            write_logits_gradient(&segment.end, &given, self.mask, &b)
        } else {
            let end = Facts::of(&graph)?[&segment.end].to_info(&given);
            graph.inputs.push(end);
            given
        };

        let mut wanted: Vec<String> = taps.iter().map(|[_, name]| (*name).into()).collect();
        wanted.extend(segment.start.clone());
        let gradients = write_gradients_from(&mut graph, &segment.end, seed, &wanted, &b)?;
        let mut outputs = IndexSet::new();
        let mut position = |name: &str| outputs.insert_full(name.to_owned()).0;
        let tapped: Vec<Option<[usize; 2]>> = taps
            .iter()
            .zip(&gradients)
            .map(|([value, _], gradient)| Some([*value, gradient.as_ref()?].map(&mut position)))
            .collect();
        // Where no gradient gets through, the segments before this one see zeros.
        let onward = segment.start.as_ref().map(|start| {
            let gradient = gradients[taps.len()].clone();
            position(&gradient.unwrap_or_else(|| b.zeros(&b.shape(start))))
        });
        let mut session = session(graph, &b, &Vec::from_iter(outputs), self.device)?;

        let mut signs = RandomSigns::default();
        let done = self.backward_runs - (self.segments.len() + 1) * self.batches.len();
        for (number, batch) in self.batches.iter_mut().enumerate() {
            let start = batch.starts.pop().map(|(shape, halves)| {
                Tensor::from_f32(&shape, halves.into_iter().map(bf16::to_f32).collect())
            });
            let mut inputs = batch.inputs_of(&segment, start);
            inputs.push(batch.gradient.take().unwrap_or_else(|| signs.draw()));
            let mut results = session.run(inputs.into_iter().map(Buffer::from).collect())?;
            // Like the segments' starts, the gradients of all batches wait in the host's memory.
            if let Some(at) = onward {
                let gradient = results.remove(at).into_host()?;
                results.insert(at, gradient.clone().into());
                batch.gradient = Some(gradient);
            }
            visit(number, Pairs::new(results, &tapped, self.device))?;
            self.monitor
                .progress(Stage::Rounding, done + number + 1, self.backward_runs)?;
        }
        Ok(())
    }
}

impl Batch {
    /// Returns a tensor for each input of a segment's graph.
    fn inputs_of(&self, segment: &Segment, start: Option<Tensor>) -> Vec<Tensor> {
        let mut inputs = self.inputs.clone();
        inputs.extend(start);
        for info in &segment.graph.inputs[inputs.len()..] {
            let dtype = info.dtype.unwrap_or(DType::Float32);
            inputs.push(Tensor::zeros(dtype, &self.shapes[&info.name]));
        }
        inputs
    }
}

/// Writes the random gradient of the logits, which is 0 for padding.
fn write_logits_gradient(logits: &str, signs: &str, mask: Option<&str>, b: &Builder) -> String {
    let peak = b.reduce("ReduceMax", logits, &[2], true);
    // These are in proportion to the roots of the probabilities.
    let roots = b.op("Exp", &[&b.scaled(&b.sub(logits, &peak), 0.5)]);
    let squares = b.mul(&roots, &roots);
    let total = b.reduce("ReduceSum", &squares, &[2], true);
    let signed = b.mul(&roots, &signs_like(logits, signs, b));
    let excess = b.div(&b.reduce("ReduceSum", &signed, &[2], true), &total);
    let mut factor = b.op("Reciprocal", &[&b.op("Sqrt", &[&total])]);
    if let Some(mask) = mask {
        factor = b.mul(&factor, &is_token(mask, logits, 3, b));
    }
    b.mul(&b.sub(&signed, &b.mul(&squares, &excess)), &factor)
}

fn with_weights(segment: &Segment, weights: &SegmentWeights) -> Graph {
    let mut graph = segment.graph.clone();
    for name in &segment.weights {
        graph.set_constant(name, weights[name].clone());
    }
    graph
}

fn run(session: &mut Session, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
    let outputs = session.run(inputs.into_iter().map(Buffer::from).collect())?;
    outputs.into_iter().map(Buffer::into_host).collect()
}

#[cfg(test)]
mod tests {
    use qat_base::Silent;
    use qat_graph::{Extent, Node};

    use super::*;
    use crate::segments::cut;

    const WORDS: usize = 40;
    const WIDTH: usize = 8;

    fn waves(shape: &[usize], frequency: f32, size: f32) -> Tensor {
        let count = shape.iter().product();
        let wave = |at: usize| size * ((at * at % 997) as f32 * frequency).sin();
        Tensor::from_f32(shape, (0..count).map(wave).collect())
    }

    /// Returns a lookup, two residual blocks and a head. The last block reads the lookup's shape.
    fn decoder() -> Graph {
        let nodes = vec![
            Node::new("Gather", &["table", "ids"], &["a"]),
            Node::new("Shape", &["a"], &["sizes"]),
            Node::new("MatMul", &["a", "first"], &["a1"]),
            Node::new("Add", &["a", "a1"], &["b"]),
            Node::new("MatMul", &["b", "second"], &["b1"]),
            Node::new("Reshape", &["b1", "sizes"], &["b2"]),
            Node::new("Tanh", &["b2"], &["b3"]),
            Node::new("Add", &["b", "b3"], &["c"]),
            Node::new("MatMul", &["c", "head"], &["logits"]),
        ];
        let mut graph = Graph {
            inputs: vec![ValueInfo::new(
                "ids",
                DType::Int64,
                [Extent::Unknown, Extent::Unknown],
            )],
            outputs: vec![ValueInfo::new("logits", DType::Float32, [])],
            nodes,
            ..Graph::default()
        };
        graph.set_constant("table", waves(&[WORDS, WIDTH], 1.1, 1.0));
        graph.set_constant("first", waves(&[WIDTH, WIDTH], 1.3, 0.4));
        graph.set_constant("second", waves(&[WIDTH, WIDTH], 1.7, 0.4));
        graph.set_constant("head", waves(&[WIDTH, WORDS], 1.9, 0.4));
        graph
    }

    fn log_chances(graph: &Graph, ids: &Tensor, device: &Device) -> Vec<f32> {
        let whole = Graph {
            outputs: Vec::new(),
            ..graph.clone()
        };
        let b = Builder::beside(&whole);
        let result = b.op("LogSoftmax", &["logits"]);
        let mut session = session(whole, &b, &[result], device).unwrap();
        run(&mut session, vec![ids.clone()])
            .unwrap()
            .remove(0)
            .into_f32()
    }

    #[test]
    fn gradients_from_segment_to_segment_predict_the_divergence_of_a_change() {
        let graph = decoder();
        let device = Device::cpu(Some(1)).unwrap();
        let weights = graph.initializers.keys().map(String::as_str).collect();
        let segments = cut(&graph, &Facts::of(&graph).unwrap(), &weights, 1);
        let ends = Vec::from_iter(segments.iter().map(|segment| segment.end.as_str()));
        assert_eq!(ends, ["a", "b", "c", "logits"]);
        assert_eq!(segments[2].measured, ["a"]);

        let ids = Tensor::from_i64(&[1, WORDS], (0..WORDS as i64).collect());
        let load = |names: &[String]| {
            let stored = |name: &String| (name.clone(), graph.initializers[name].tensor.clone());
            Ok(names.iter().map(stored).collect())
        };
        let batches = vec![vec![ids.clone()]; 100];
        let mut sweep = Sweep::forward(segments, batches, None, load, &device, &Silent).unwrap();
        // The change makes the first product greater by this share.
        let share = 0.03;
        let mut predicted = 0.0;
        while let Some(segment) = sweep.next_segment() {
            let taps = Vec::from_iter((segment.end == "b").then_some(["a1", "a1"]));
            let weights = load(&segment.weights).unwrap();
            let mut add = |found: &[Option<[&Tensor; 2]>]| {
                for [value, gradient] in found.iter().flatten() {
                    let [value, gradient] = [value.to_f32(), gradient.to_f32()];
                    for (value, gradient) in value.chunks(WIDTH).zip(gradient.chunks(WIDTH)) {
                        let shift: f32 = value.iter().zip(gradient).map(|(a, b)| a * b).sum();
                        predicted += (share * shift).powi(2) / 2.0 / 100.0;
                    }
                }
            };
            sweep
                .step_back(&weights, &taps, |_, pairs| pairs.take_on_host(&mut add))
                .unwrap();
        }

        let mut changed = graph.clone();
        changed.set_constant("first", waves(&[WIDTH, WIDTH], 1.3, 0.4 * (1.0 + share)));
        let [exact, other] = [&graph, &changed].map(|own| log_chances(own, &ids, &device));
        let terms = exact
            .iter()
            .zip(other)
            .map(|(exact, other)| exact.exp() * (exact - other));
        let measured: f32 = terms.sum();
        assert!(
            (predicted / measured - 1.0).abs() < 0.15,
            "{predicted} {measured}"
        );
    }
}
