//! Makes a plan of a graph. It walks the nodes in order, and folds what the shapes settle.

use std::cell::OnceCell;
use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use qat_expr::chain::Slot;
use qat_graph::operators::{self, Body, Role};
use qat_graph::{
    Builder, Fact, Facts, Graph, InferenceContext, Node, Tensor, ValueInfo, show_dims,
};

use crate::out_of_memory::{OutOfMemory, can_reserve};
use crate::plan::Plan;
use crate::step::Step;

/// Results below this size are taken to fit in memory.
const LARGE_BYTES: usize = 1 << 28;

/// Tells whether a device has its own kernel for a node, at the sizes of its inputs.
type HasKernel<'a> = dyn Fn(&InferenceContext) -> bool + 'a;

impl Plan {
    /// Plans a graph for inputs of these shapes. The graph must be sorted, and hold no composite
    /// operators. An operator whose kernel is optional becomes the steps of its body.
    pub fn new(graph: &Graph, input_shapes: &[&[usize]]) -> Result<Self> {
        let fact = |(info, shape): (&ValueInfo, &&[usize])| {
            let name = &info.name;
            let dtype = info
                .dtype
                .with_context(|| format!("the input '{name}' is not a tensor"))?;
            Ok(Fact::fixed(dtype, shape))
        };
        let inputs = graph.inputs.iter().zip(input_shapes).map(fact);
        Self::with_kernels(graph, &inputs.collect::<Result<Vec<_>>>()?, &[], &|_| false)
    }

    /// Does what [`Plan::new`] does, for a device that has some of the optional kernels. The graph
    /// may also read the `known` values, which the plan takes as constants.
    pub fn with_kernels(
        graph: &Graph,
        given: &[Fact],
        known: &[(String, Tensor)],
        has_kernel: &HasKernel,
    ) -> Result<Self> {
        ensure!(
            given.len() == graph.inputs.len(),
            "the graph takes {} inputs",
            graph.inputs.len()
        );
        let mut planner = Planner {
            graph,
            has_kernel,
            builder: OnceCell::new(),
            facts: Facts::default(),
            slots: HashMap::new(),
            values: Vec::new(),
            steps: Vec::new(),
        };
        let mut inputs = Vec::new();
        for (info, fact) in graph.inputs.iter().zip(given) {
            info.check_shape(&fact.sizes()?)?;
            inputs.push(planner.add_source(&info.name, fact.clone()));
        }
        for (name, value) in known {
            planner.add_source(name, Fact::constant(value.clone()));
        }
        for (name, stored) in &graph.initializers {
            planner.add_source(name, Fact::constant(stored.tensor.clone()));
        }
        for node in &graph.nodes {
            planner.add_node(node)?;
        }
        let slot = |name| {
            planner
                .slots
                .get(name)
                .copied()
                .with_context(|| format!("nothing makes the output '{name}'"))
        };
        let outputs = graph
            .output_names()
            .into_iter()
            .map(slot)
            .collect::<Result<_>>()?;
        let mut plan = Self {
            values: planner.values,
            inputs,
            steps: planner.steps,
            outputs,
        };
        plan.mark_liveness();
        check_largest_result(&plan)?;
        Ok(plan)
    }
}

/// Fails if the plan's largest result cannot be allocated, which while running would abort the
/// process.
fn check_largest_result(plan: &Plan) -> Result<()> {
    let bytes = |fact: &Fact| {
        fact.count()
            .unwrap_or(0)
            .saturating_mul(fact.dtype.bits().div_ceil(8))
    };
    let results = plan.steps.iter().flat_map(|step| {
        step.results
            .iter()
            .map(move |&slot| (step, &plan.values[slot]))
    });
    // Reversed, so that the message names the first of equal results.
    let Some((step, largest)) = results.rev().max_by_key(|(_, fact)| bytes(fact)) else {
        return Ok(());
    };
    if bytes(largest) < LARGE_BYTES || can_reserve(bytes(largest)) {
        return Ok(());
    }
    let result = format!(
        "{}: its result of shape {}",
        step.node.describe(),
        show_dims(&largest.shape)
    );
    Err(OutOfMemory(format!(
        "{result} takes {} MiB, which does not fit in memory",
        bytes(largest) >> 20
    ))
    .into())
}

/// A plan in the making.
struct Planner<'a> {
    graph: &'a Graph,
    has_kernel: &'a HasKernel<'a>,
    /// Writes the bodies of operators, once one is needed.
    builder: OnceCell<Builder>,
    facts: Facts,
    /// The slot of each of the graph's values, by name.
    slots: HashMap<String, Slot>,
    values: Vec<Fact>,
    steps: Vec<Step>,
}

impl Planner<'_> {
    /// Adds a value that no node computes: an input or an initializer.
    fn add_source(&mut self, name: &str, fact: Fact) -> Slot {
        self.facts.insert(name, fact.clone());
        self.add_value(name, fact)
    }

    fn add_value(&mut self, name: &str, fact: Fact) -> Slot {
        self.slots.insert(name.into(), self.values.len());
        self.values.push(fact);
        self.values.len() - 1
    }

    /// Adds a node's results, and a step for it unless they are constants or its own input.
    fn add_node(&mut self, node: &Node) -> Result<()> {
        let results = self.facts.infer(node)?;
        for fact in &results {
            fact.sizes().with_context(|| node.describe())?;
        }
        let operator = operators::check(node)?;
        if let Some(body) = operator.body
            && operator.has_optional_kernel
            && !(self.has_kernel)(&self.facts.ctx(node))
        {
            return self.add_body(node, body).with_context(|| node.describe());
        }
        let operand = |index| Some(self.slots[node.input(index)?]);
        let operands: Vec<_> = (0..node.inputs.len()).map(operand).collect();
        if let ([Some(first), ..], [result]) = (operands.as_slice(), results.as_slice())
            && is_identity(node, &self.values[*first], result)
        {
            self.slots.insert(node.outputs[0].clone(), *first);
            return Ok(());
        }
        let is_folded = results.iter().all(|fact| fact.value.is_some());
        let results = node
            .outputs
            .iter()
            .zip(results)
            .map(|(name, fact)| self.add_value(name, fact))
            .collect();
        if !is_folded {
            let mut step = Step::new(node.clone(), operands, results);
            if operator.has_optional_kernel {
                self.drop_empty_values(&mut step);
            }
            self.steps.push(step);
        }
        Ok(())
    }

    /// Spares an optional kernel the empty operands and results that it has accepted, such as a
    /// decoder's past. Those results become constants.
    fn drop_empty_values(&mut self, step: &mut Step) {
        let is_empty = |fact: &Fact| fact.count() == Some(0);
        for operand in &mut step.operands {
            operand.take_if(|operand| is_empty(&self.values[operand.slot]));
        }
        step.results.retain(|&slot| {
            let fact = &mut self.values[slot];
            if let (true, Ok(shape)) = (is_empty(fact), fact.sizes()) {
                fact.value = Some(Tensor::zeros(fact.dtype, &shape));
            }
            !is_empty(fact)
        });
    }

    /// Adds the nodes of an operator's body, which give its results their names.
    fn add_body(&mut self, node: &Node, body: Body) -> Result<()> {
        let b = self.builder.get_or_init(|| Builder::beside(self.graph));
        b.enter(node.output(0).unwrap_or_default());
        for (name, result) in node.outputs.iter().zip(body(node, b)?) {
            b.define(name, &result);
        }
        for part in b.take_nodes() {
            self.add_node(&part)?;
        }
        Ok(())
    }
}

/// Returns whether, at these shapes, the node's output is its first input.
fn is_identity(node: &Node, input: &Fact, output: &Fact) -> bool {
    let may_be = operators::role(node) == Role::Reshape
        || node.is_any(&["Cast", "Expand", "qat.SumToShape", "qat.StopGradient"]);
    may_be && input.dtype == output.dtype && input.shape == output.shape
}

#[cfg(test)]
mod tests {
    use qat_graph::Dim::Known;
    use qat_graph::{DType, Extent, ValueInfo};

    use super::*;

    fn graph(build: impl Fn(&Builder) -> String) -> Graph {
        let builder = Builder::default();
        let output = ValueInfo::new(&build(&builder), DType::Float32, []);
        let input = ValueInfo::new(
            "x",
            DType::Float32,
            [Extent::Named("batch".into()), Extent::Fixed(6)],
        );
        Graph {
            nodes: builder.take_nodes(),
            inputs: vec![input],
            outputs: vec![output],
            ..Graph::default()
        }
    }

    fn kinds(plan: &Plan) -> Vec<String> {
        plan.steps.iter().map(|step| step.node.kind()).collect()
    }

    #[test]
    fn shape_arithmetic_identities_and_values_used_only_for_their_shape_leave_no_step() {
        let graph = graph(|b| {
            let rows = b.mul(&b.dim(&b.op("Exp", &["x"]), 0), &b.int(2));
            b.reshape_to(
                &b.sum_like(&b.op("Relu", &["x"]), "x"),
                &[&rows, &b.ints(&[-1])],
            )
        });
        let plan = Plan::new(&graph, &[&[5, 6]]).unwrap();
        assert_eq!(kinds(&plan), ["Relu", "Reshape"]);
        assert_eq!(plan.values[plan.outputs[0]].shape, [Known(10), Known(3)]);
    }

    #[test]
    fn a_value_dies_at_its_last_use_only() {
        let plan = Plan::new(
            &graph(|b| b.add(&b.op("Relu", &["x"]), &b.mul("x", "x"))),
            &[&[1, 6]],
        )
        .unwrap();
        let last_uses = |step: &Step| {
            step.operands
                .iter()
                .flatten()
                .map(|operand| operand.is_last_use)
                .collect()
        };
        assert_eq!(
            plan.steps.iter().map(last_uses).collect::<Vec<Vec<_>>>(),
            [&[false][..], &[false, true], &[true, true]]
        );
    }

    #[test]
    fn a_step_is_backward_if_only_gradients_need_it() {
        let mut graph = graph(|b| {
            let shared = b.op("Relu", &["x"]);
            b.define("gradient", &b.op("Neg", &[&shared]));
            b.op("Exp", &[&shared])
        });
        graph
            .outputs
            .push(ValueInfo::new("gradient", DType::Float32, []));
        let mut plan = Plan::new(&graph, &[&[1, 6]]).unwrap();
        plan.mark_backward(|output| output == 1);
        assert_eq!(
            plan.steps
                .iter()
                .map(|step| step.is_backward)
                .collect::<Vec<_>>(),
            [false, true, false]
        );
    }

    #[test]
    fn inputs_must_have_their_declared_shapes() {
        let error = Plan::new(&graph(|b| b.op("Relu", &["x"])), &[&[2, 7]])
            .err()
            .unwrap();
        assert_eq!(
            error.to_string(),
            "'x' has shape [2, 7], but the model takes [batch, 6]"
        );
    }
}
