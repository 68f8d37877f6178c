//! The one helper that every operator test goes through. A [`Case`] is a single node and its
//! inputs.
//!
//! [`Case::check`] runs the node and its gradient graph, and demands that
//! - each gradient matches central differences along random directions;
//! - our CPU kernels, plain burn-flex and, with those features, burn-ndarray and wgpu agree.
//!
//! If `QAT_DUMP_CASES` names a folder, each case is also written there, for
//! `tests/python/test_bodies.py` to run in onnxruntime.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::sync::LazyLock;

use qat_graph::{
    AttributeValue, Builder, DType, Extent, Facts, Graph, Model, Node, Tensor, ValueInfo,
};
use qat_passes::backward::differentiate;
use qat_passes::expand::expand_composites;
use qat_passes::functions::portable_model;
use qat_runtime::{Buffer, Device, Session};
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// How far the central differences move an input.
const STEP: f32 = 2e-3;

/// The devices that must agree. The first is the CPU with our kernels.
static DEVICES: LazyLock<Vec<Device>> = LazyLock::new(|| {
    let devices = [
        Device::cpu(Some(2)),
        Device::reference(Some(1)),
        #[cfg(feature = "ndarray")]
        Device::ndarray(Some(1)),
        #[cfg(feature = "wgpu")]
        qat_runtime::gpu::wgpu_adapter()
            .expect("an adapter; Mesa has one in software")
            .open(None),
    ];
    devices.into_iter().map(Result::unwrap).collect()
});

/// A single node and its inputs, which are added in their order.
#[derive(Clone)]
pub struct Case {
    node: Node,
    /// The graph's inputs. Each float one gets a gradient if the operator has one for it.
    inputs: Vec<(String, Tensor)>,
    /// The inputs that are initializers.
    constants: Vec<(String, Tensor)>,
    /// The axes of the first input whose sizes the passes see. The others are hidden, as a rule may
    /// not rely on them.
    known_axes: Vec<usize>,
    opset: i64,
}

/// A case of this operator, with one output and no input yet.
pub fn case(kind: &str) -> Case {
    let node = Node::new(kind, &[], &["y0"]);
    Case {
        node,
        inputs: Vec::new(),
        constants: Vec::new(),
        known_axes: Vec::new(),
        opset: qat_graph::OPSET,
    }
}

/// A float32 tensor.
pub fn floats(shape: &[usize], values: &[f32]) -> Tensor {
    Tensor::from_f32(shape, values.to_vec())
}

/// A tensor of an integer or boolean type.
pub fn integers(dtype: DType, shape: &[usize], values: &[i64]) -> Tensor {
    Tensor::from_integers(dtype, shape, values.to_vec())
}

/// The results of a case on one device.
pub struct Results {
    /// The node's outputs.
    pub outputs: Vec<Tensor>,
    /// The gradients by the name of the input: `x0`, `x1` and so on, after its position.
    pub gradients: Vec<(String, Tensor)>,
}

/// The weights of the outputs in the sum whose gradients are taken.
#[derive(Clone, Copy)]
enum Weights {
    Random,
    Ones,
}

impl Case {
    /// Adds a float input of shuffled values between -2 and 2, spaced so that a small step crosses
    /// no tie.
    pub fn x(self, shape: &[usize]) -> Self {
        self.within(shape, -2.0, 2.0)
    }

    /// Like [`Case::x`], with values between `low` and `high`.
    pub fn within(self, shape: &[usize], low: f32, high: f32) -> Self {
        let count = shape.iter().product::<usize>();
        let position = self.node.inputs.len();
        let offset = 0.31 + 0.37 * (position % 2) as f32;
        let mut values: Vec<f32> = (0..count)
            .map(|at| low + (high - low) * (at as f32 + offset) / count as f32)
            .collect();
        values.shuffle(&mut ChaCha8Rng::seed_from_u64(position as u64));
        self.input(Tensor::from_f32(shape, values))
    }

    /// Adds an input whose value is known only at run time.
    pub fn input(mut self, value: Tensor) -> Self {
        let name = self.next_input();
        self.inputs.push((name, value));
        self
    }

    /// Adds an input whose value the passes know.
    pub fn constant(mut self, value: Tensor) -> Self {
        let name = self.next_input();
        self.constants.push((name, value));
        self
    }

    /// Adds a constant vector of int64.
    pub fn ints(self, values: &[i64]) -> Self {
        self.constant(Tensor::vector(values))
    }

    /// Leaves out an optional input.
    pub fn skip(mut self) -> Self {
        self.node.inputs.push(String::new());
        self
    }

    /// Sets an attribute.
    pub fn with(self, name: &str, value: impl Into<AttributeValue>) -> Self {
        Self {
            node: self.node.with(name, value),
            ..self
        }
    }

    /// Sets the number of outputs.
    pub fn outputs(mut self, count: usize) -> Self {
        self.node.outputs = (0..count).map(|index| format!("y{index}")).collect();
        self
    }

    /// Lets the passes see these sizes of the first input, as they would in any real model.
    pub fn known_axes(self, axes: &[usize]) -> Self {
        Self {
            known_axes: axes.to_vec(),
            ..self
        }
    }

    /// Sets the opset at which onnxruntime should read the node, for operators newer than the
    /// working one.
    pub fn opset(self, opset: i64) -> Self {
        Self { opset, ..self }
    }

    /// Gives the node another input, and returns its name.
    fn next_input(&mut self) -> String {
        self.node
            .inputs
            .push(format!("x{}", self.node.inputs.len()));
        self.node.inputs[self.node.inputs.len() - 1].clone()
    }

    /// Asserts that all devices agree, and that each gradient matches central differences along two
    /// random directions.
    #[track_caller]
    pub fn check(&self) {
        let results = self.run();
        let forward = expand_composites(&self.source()).unwrap();
        assert!(
            !results.gradients.is_empty(),
            "{:?} has no gradient",
            self.node
        );
        let mut session = Session::new(forward, &DEVICES[0]).unwrap();
        let weights = output_weights(&results.outputs);
        let mut random = ChaCha8Rng::seed_from_u64(1);
        for (name, gradient) in results.gradients.iter().flat_map(|gradient| [gradient; 2]) {
            let direction: Vec<f32> = (0..gradient.len())
                .map(|_| random.random_range(-1.0..1.0))
                .collect();
            let mut loss_at = |step: f32| {
                let moved = |value: &Tensor| {
                    value
                        .to_f32()
                        .iter()
                        .zip(&direction)
                        .map(|(x, d)| x + step * d)
                        .collect()
                };
                let input = |(other, value): &(String, Tensor)| {
                    if other == name {
                        Tensor::from_f32(value.shape(), moved(value))
                    } else {
                        value.clone()
                    }
                };
                let outputs = execute(&mut session, self.inputs.iter().map(input));
                weights
                    .iter()
                    .map(|(index, weight)| dot(&outputs[*index].to_f32(), &weight.to_f32()))
                    .sum::<f64>()
            };
            let measured = (loss_at(STEP) - loss_at(-STEP)) / f64::from(2.0 * STEP);
            let values = gradient.to_f32();
            let derived = dot(&values, &direction);
            let tolerance = 5e-3 * dot(&values, &values).sqrt() + 2e-3;
            assert!(
                (derived - measured).abs() <= tolerance,
                "{name} of {:?}: {derived}, measured {measured}",
                self.node
            );
        }
    }

    /// Runs on every device, and returns what they agree on.
    #[track_caller]
    fn run_weighted(&self, weights: Weights) -> Results {
        let source = self.source();
        let forward = expand_composites(&source).unwrap();
        let values = || self.inputs.iter().map(|(_, value)| value.clone());
        let outputs = execute(
            &mut Session::new(forward.clone(), &DEVICES[0]).unwrap(),
            values(),
        );
        let (graph, reached) = self.with_gradients(forward, &outputs, weights);

        let all: Vec<_> = DEVICES
            .iter()
            .map(|device| execute(&mut Session::new(graph.clone(), device).unwrap(), values()))
            .collect();
        for (device, results) in DEVICES.iter().zip(&all).skip(1) {
            for ((info, ours), theirs) in graph.outputs.iter().zip(&all[0]).zip(results) {
                assert!(
                    is_close(ours, theirs),
                    "{} of {:?}: {ours:?}, but {theirs:?} on {}",
                    info.name,
                    self.node,
                    device.name()
                );
            }
        }
        if let Some(folder) = std::env::var_os("QAT_DUMP_CASES") {
            self.dump(Path::new(&folder), source, &graph, &all[0]);
        }
        Results {
            gradients: reached
                .into_iter()
                .zip(all[0][outputs.len()..].to_vec())
                .collect(),
            outputs,
        }
    }

    /// Asserts only that all devices agree, for operators and inputs where finite differences say
    /// nothing.
    #[track_caller]
    pub fn run(&self) -> Results {
        self.run_weighted(Weights::Random)
    }

    /// The values of the first output.
    #[track_caller]
    pub fn values(&self) -> Vec<f32> {
        self.run().outputs[0].to_f32().into_owned()
    }

    /// The gradient of the sum of the outputs, for the `index`th input that has one.
    #[track_caller]
    pub fn slopes(&self, index: usize) -> Vec<f32> {
        self.run_weighted(Weights::Ones).gradients[index]
            .1
            .to_f32()
            .into_owned()
    }

    /// The message with which the passes or the runtime refuse the case, on every device.
    #[track_caller]
    pub fn error(&self) -> String {
        let refusal = |device| {
            let inputs = self
                .inputs
                .iter()
                .map(|(_, value)| value.clone().into())
                .collect();
            let run = |graph| Session::new(graph, device)?.run(inputs);
            format!(
                "{:#}",
                expand_composites(&self.untyped_source())
                    .and_then(run)
                    .err()
                    .expect("an error")
            )
        };
        let message = refusal(&DEVICES[0]);
        for device in &DEVICES[1..] {
            assert_eq!(refusal(device), message, "on {}", device.name());
        }
        message
    }

    /// The case as a graph whose outputs have placeholder types, which needs no shape inference.
    fn untyped_source(&self) -> Graph {
        let declare = |(name, value): &(String, Tensor)| {
            let is_known = |axis| name != "x0" || self.known_axes.contains(&axis);
            let extent =
                |(axis, &size): (usize, &usize)| Extent::from(is_known(axis).then_some(size));
            ValueInfo::new(
                name,
                value.dtype(),
                value.shape().iter().enumerate().map(extent),
            )
        };
        Graph {
            name: "case".into(),
            nodes: vec![self.node.clone()],
            inputs: self.inputs.iter().map(declare).collect(),
            initializers: self
                .constants
                .iter()
                .map(|(name, value)| (name.clone(), value.clone().into()))
                .collect(),
            outputs: self
                .node
                .outputs
                .iter()
                .map(|name| ValueInfo::new(name, DType::Float32, []))
                .collect(),
            ..Graph::default()
        }
    }

    /// The case as a graph whose outputs have their inferred types and shapes.
    fn source(&self) -> Graph {
        let mut graph = self.untyped_source();
        let facts = Facts::of(&graph).unwrap();
        graph.outputs = self
            .node
            .outputs
            .iter()
            .map(|name| facts[name].to_info(name))
            .collect();
        graph
    }

    /// Returns the training graph, and the names of the inputs that have a gradient.
    ///
    /// Adds the gradients of a weighted sum of the float outputs, after the outputs themselves.
    fn with_gradients(
        &self,
        mut graph: Graph,
        outputs: &[Tensor],
        weights: Weights,
    ) -> (Graph, Vec<String>) {
        if self.node.is_any(&["qat.AdamW", "qat.SGD"]) {
            return (graph, Vec::new());
        }
        let b = Builder::beside(&graph);
        b.enter("sum");
        let mut total = b.float(0.0);
        for (index, random) in output_weights(outputs) {
            let weight = match weights {
                Weights::Random => b.constant(random),
                Weights::Ones => b.float(1.0),
            };
            let output = b.cast(&self.node.outputs[index], DType::Float32);
            total = b.add(&total, &b.sum_all(&b.mul(&output, &weight)));
        }
        graph.nodes.extend(b.take_nodes());
        let names: Vec<String> = self.inputs.iter().map(|(name, _)| name.clone()).collect();
        differentiate(&graph, &total, &names, &[], &Default::default()).unwrap()
    }

    /// Writes the case, its training graph and their values as three models, in a new folder within
    /// `folder`.
    fn dump(&self, folder: &Path, source: Graph, graph: &Graph, results: &[Tensor]) {
        let mut hasher = DefaultHasher::new();
        format!("{:?}{:?}{graph:?}", self.node, self.inputs).hash(&mut hasher);
        let folder = folder.join(format!("{}-{:016x}", self.node.op_type, hasher.finish()));
        std::fs::create_dir_all(&folder).unwrap();

        let mut source = portable_model(&source).unwrap();
        source.opsets[0].1 = self.opset;
        source
            .opsets
            .extend([("com.microsoft".into(), 1), ("ai.onnx.ml".into(), 1)]);
        let named = self.inputs.iter().cloned().chain(
            graph
                .outputs
                .iter()
                .map(|info| info.name.clone())
                .zip(results.to_vec()),
        );
        let values = Graph {
            initializers: named.map(|(name, value)| (name, value.into())).collect(),
            ..Graph::default()
        };
        let models: [(_, Model); 3] = [
            ("source", source),
            ("training", portable_model(graph).unwrap()),
            ("values", portable_model(&values).unwrap()),
        ];
        for (name, model) in models {
            std::fs::write(
                folder.join(format!("{name}.onnx")),
                qat_onnx::encode(&model, "").unwrap().model,
            )
            .unwrap();
        }
    }
}

/// Runs a session on tensors of the host.
fn execute(session: &mut Session, inputs: impl Iterator<Item = Tensor>) -> Vec<Tensor> {
    let outputs = session.run(inputs.map(Buffer::from).collect()).unwrap();
    outputs
        .into_iter()
        .map(|output| output.into_host().unwrap())
        .collect()
}

/// Random weights for each float output, with its position.
fn output_weights(outputs: &[Tensor]) -> Vec<(usize, Tensor)> {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let weights = |(index, output): (usize, &Tensor)| {
        (
            index,
            Tensor::from_f32(
                output.shape(),
                (0..output.len())
                    .map(|_| random.random_range(-1.0..1.0))
                    .collect(),
            ),
        )
    };
    outputs
        .iter()
        .enumerate()
        .filter(|(_, output)| output.dtype().is_float())
        .map(weights)
        .collect()
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter()
        .zip(b)
        .map(|(&a, &b)| f64::from(a) * f64::from(b))
        .sum()
}

/// Whether two tensors have one type and shape, and nearly the same values. NaN is close only to
/// NaN.
fn is_close(a: &Tensor, b: &Tensor) -> bool {
    let close = |(a, b): (f64, f64)| {
        a == b || (a - b).abs() <= 1e-4 * (1.0 + b.abs()) || a.is_nan() && b.is_nan()
    };
    a.dtype() == b.dtype()
        && a.shape() == b.shape()
        && a.to_f64().into_iter().zip(b.to_f64()).all(close)
}
