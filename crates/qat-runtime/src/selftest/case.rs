//! A small graph with seeded inputs, and its gradients.

use std::cell::RefCell;
use std::ops::Deref;

use anyhow::Result;
use qat_graph::{AttributeValue, Builder, DType, Facts, Graph, Tensor, ValueInfo};
use qat_passes::backward::differentiate;
use qat_passes::expand::expand_composites;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::SelfTest;
use crate::buffer::Buffer;
use crate::device::Device;
use crate::session::Session;

/// A graph builder that also makes the graph's inputs, from a fixed seed.
pub struct Case {
    builder: Builder,
    random: RefCell<ChaCha8Rng>,
    /// The name and the value of each input.
    inputs: RefCell<Vec<(String, Tensor)>>,
    /// The inputs whose gradients are compared.
    varying: RefCell<Vec<String>>,
}

impl Deref for Case {
    type Target = Builder;

    fn deref(&self) -> &Builder {
        &self.builder
    }
}

impl Case {
    /// A case with no node and no input.
    pub fn new() -> Self {
        Self {
            builder: Builder::default(),
            random: RefCell::new(ChaCha8Rng::seed_from_u64(0)),
            inputs: RefCell::default(),
            varying: RefCell::default(),
        }
    }

    /// Draws floats uniformly from `low..high`.
    pub fn random(&self, shape: &[usize], low: f32, high: f32) -> Tensor {
        let random = &mut *self.random.borrow_mut();
        Tensor::from_f32(
            shape,
            (0..shape.iter().product())
                .map(|_: usize| random.random_range(low..high))
                .collect(),
        )
    }

    /// Draws integers uniformly from `low..end`.
    pub fn random_integers(&self, shape: &[usize], low: i64, end: i64) -> Tensor {
        let random = &mut *self.random.borrow_mut();
        Tensor::from_i64(
            shape,
            (0..shape.iter().product())
                .map(|_: usize| random.random_range(low..end))
                .collect(),
        )
    }

    /// Adds an input that takes no gradient, and returns its name.
    pub fn given(&self, value: Tensor) -> String {
        let name = self.fresh("x");
        self.inputs.borrow_mut().push((name.clone(), value));
        name
    }

    /// Adds an input whose gradient is compared, and returns its name.
    pub fn varying(&self, value: Tensor) -> String {
        let name = self.given(value);
        self.varying.borrow_mut().push(name.clone());
        name
    }

    /// Adds an input of random floats between -2 and 2, whose gradient is compared.
    pub fn x(&self, shape: &[usize]) -> String {
        self.varying(self.random(shape, -2.0, 2.0))
    }

    /// Adds an operator whose attributes are `lists` of integers, and `more` single ones.
    pub fn windowed(
        &self,
        kind: &str,
        inputs: &[&str],
        lists: &[(&str, &[usize])],
        more: &[(&str, i64)],
    ) -> String {
        let lists = lists
            .iter()
            .map(|&(name, list)| (name, AttributeValue::from(list)));
        let more = more.iter().map(|&(name, value)| (name, value.into()));
        let attributes: Vec<_> = lists.chain(more).collect();
        self.op_with(kind, inputs, &attributes)
    }
}

/// A self-test that compares the outputs that `build` returns, and the gradients of a random
/// weighted sum of them.
pub fn check(name: &str, limit: f64, build: impl FnOnce(&Case) -> Vec<String>) -> Result<SelfTest> {
    let case = Case::new();
    let outputs = build(&case)
        .into_iter()
        .map(|name| ValueInfo::new(&name, DType::Float32, []))
        .collect();
    let declare =
        |(name, value): &(String, Tensor)| ValueInfo::fixed(name, value.dtype(), value.shape());
    let inputs = case.inputs.borrow().iter().map(declare).collect();
    let mut graph = expand_composites(&Graph {
        nodes: case.take_nodes(),
        inputs,
        outputs,
        ..Graph::default()
    })?;

    let facts = Facts::of(&graph)?;
    let b = Builder::beside(&graph);
    let count = graph.outputs.len();
    let mut total = b.float(0.0);
    for output in graph
        .outputs
        .iter()
        .filter(|output| facts[&output.name].dtype == DType::Float32)
    {
        let weights = b.constant(case.random(&facts[&output.name].sizes()?, -1.0, 1.0));
        total = b.add(&total, &b.sum_all(&b.mul(&output.name, &weights)));
    }
    graph.nodes.extend(b.take_nodes());
    let (graph, _) = differentiate(
        &graph,
        &total,
        &case.varying.borrow(),
        &[],
        &Default::default(),
    )?;

    let inputs: Vec<Tensor> = case
        .inputs
        .take()
        .into_iter()
        .map(|(_, value)| value)
        .collect();
    let gradients: Vec<String> = graph.outputs[count..]
        .iter()
        .map(|info| info.name.clone())
        .collect();
    let run = move |device: &Device| {
        let is_gradient = |name: &str| gradients.iter().any(|gradient| gradient == name);
        let mut session = Session::new(graph.clone(), device)?.with_gradients(is_gradient);
        let outputs = session.run(inputs.iter().cloned().map(Buffer::from).collect())?;
        outputs.into_iter().map(Buffer::into_host).collect()
    };
    Ok(SelfTest::new(name, limit, Box::new(run)))
}
