//! Shape inference: it applies each operator's rules to a graph, node by node, and so finds the
//! type, the shape and any constant value of each tensor.

use std::collections::HashMap;
use std::ops::Index;

use anyhow::{Context, Result, ensure};
use qat_expr::DType;

use super::control::{self, LoopLayout};
use super::{Operator, Role, partial};
use crate::context::InferenceContext;
use crate::fact::Fact;
use crate::graph::{Builder, Graph, Node, ValueInfo};
use crate::tensor::{Tensor, element_count};

/// The most elements of a value that is computed here. Larger ones are left to the device, unless
/// computing them is only a change of view.
const FOLDING_LIMIT: usize = 1 << 16;

/// What is known about each value of a graph.
#[derive(Clone, Default)]
pub struct Facts {
    by_name: HashMap<String, Fact>,
    /// Whether constants beyond [`FOLDING_LIMIT`] are computed too.
    folds_any_size: bool,
}

impl Facts {
    /// Infers the facts of a sorted graph, from the declared shapes of its inputs.
    pub fn of(graph: &Graph) -> Result<Self> {
        Self::of_sources(graph)?.infer_nodes(graph)
    }

    /// Infers the facts as [`Facts::of`] does, and computes large constant expressions too.
    pub fn with_all_constants(graph: &Graph) -> Result<Self> {
        Self {
            folds_any_size: true,
            ..Self::of_sources(graph)?
        }
        .infer_nodes(graph)
    }

    fn infer_nodes(mut self, graph: &Graph) -> Result<Self> {
        for node in &graph.nodes {
            self.infer(node)?;
        }
        Ok(self)
    }

    /// Returns the facts of the graph's inputs and initializers alone.
    pub fn of_sources(graph: &Graph) -> Result<Self> {
        let mut facts = Self::default();
        for info in &graph.inputs {
            facts.insert(&info.name, Fact::declared(info)?);
        }
        for (name, stored) in &graph.initializers {
            facts.insert(name, Fact::constant(stored.tensor.clone()));
        }
        Ok(facts)
    }

    /// Records what is known about a value.
    pub fn insert(&mut self, name: &str, fact: Fact) {
        self.by_name.insert(name.into(), fact);
    }

    /// Returns what is known about a value, if it has been inferred.
    pub fn get(&self, name: &str) -> Option<&Fact> {
        self.by_name.get(name)
    }

    /// Returns a value itself, if it follows from constants and shapes.
    pub fn value(&self, name: &str) -> Option<&Tensor> {
        self.get(name)?.value.as_ref()
    }

    /// Pairs a node with what is known about its inputs.
    pub fn ctx<'a>(&'a self, node: &'a Node) -> InferenceContext<'a> {
        InferenceContext {
            node,
            inputs: (0..node.inputs.len())
                .map(|index| self.get(node.input(index)?))
                .collect(),
        }
    }

    /// Adds the facts of a node's outputs, and returns them. Those of its inputs must be there.
    pub fn infer(&mut self, node: &Node) -> Result<Vec<Fact>> {
        let outputs = self.outputs_of(node).with_context(|| node.describe())?;
        for (name, fact) in node
            .outputs
            .iter()
            .zip(&outputs)
            .filter(|(name, _)| !name.is_empty())
        {
            self.insert(name, fact.clone());
        }
        Ok(outputs)
    }

    /// Returns the facts of a node's outputs, as [`Facts::infer`] does, but does not add them.
    pub fn outputs_of(&self, node: &Node) -> Result<Vec<Fact>> {
        let operator = super::check(node)?;
        for name in node.inputs.iter().filter(|name| !name.is_empty()) {
            let dtype = self
                .get(name)
                .with_context(|| format!("its input '{name}' has no value"))?
                .dtype;
            ensure!(
                !matches!(dtype, DType::Other(_)),
                "its input '{name}' has {dtype}, which is not supported"
            );
        }
        let ctx = self.ctx(node);
        let mut outputs = match operator.infer {
            Some(_) if control::is_nested(node) => self.outputs_of_nested(&ctx)?,
            Some(infer) => infer(&ctx)?,
            None => infer_by_expansion(operator, &ctx)?,
        };
        if let Some(select) = operator.select
            && ctx.present().all(|fact| fact.value.is_some())
        {
            outputs = select(&ctx)?.into_iter().map(Fact::constant).collect();
        }
        ensure!(
            outputs.len() >= node.outputs.len(),
            "it has {} outputs, not {}",
            node.outputs.len(),
            outputs.len()
        );
        outputs.truncate(node.outputs.len());
        // Refuses absurd shapes before anything is allocated for them.
        for fact in &outputs {
            element_count(
                &fact
                    .shape
                    .iter()
                    .map(|dim| dim.known().unwrap_or(1))
                    .collect::<Vec<_>>(),
            )?;
        }
        if let [output] = outputs.as_mut_slice() {
            let is_cheap = operator.role == Role::Reshape
                || output.count().is_none_or(|count| count <= FOLDING_LIMIT);
            if self.folds_any_size || is_cheap {
                fold(operator, &ctx, output)?;
            }
        }
        Ok(outputs)
    }

    /// Returns the facts within each subgraph of an If or a Loop, in the order of
    /// [`control::subgraphs`]. Those of a loop's body hold in every iteration.
    pub fn within(&self, node: &Node) -> Result<Vec<Self>> {
        if !node.is("Loop") {
            let branches = control::subgraphs(node)?.into_iter();
            return branches
                .map(|branch| self.of_subgraph(branch, &[]))
                .collect();
        }
        control::check_depth(node)?;
        let layout = LoopLayout::of(node)?;
        let mut inputs = vec![
            Fact::fixed(DType::Int64, &[]),
            Fact::constant(Tensor::from_integers(DType::Bool, &[], vec![1])),
        ];
        inputs.extend(node.inputs.iter().skip(2).map(|name| self[name].like()));
        // Each round forgets at least one size, so this ends.
        loop {
            let body = self.of_subgraph(layout.body, &inputs)?;
            let mut widened = inputs.clone();
            for (state, next) in widened[2..].iter_mut().zip(layout.next_states()) {
                *state = state.either(&body[&next.name])?;
            }
            if widened == inputs {
                return Ok(vec![body]);
            }
            inputs = widened;
        }
    }

    /// Infers the facts of a subgraph that gets these inputs, and captures values from this graph.
    fn of_subgraph(&self, graph: &Graph, inputs: &[Fact]) -> Result<Self> {
        let mut facts = Self::default();
        for name in graph.captured_names() {
            let fact = self
                .get(name)
                .with_context(|| format!("'{name}' has no value"))?;
            facts.insert(name, fact.clone());
        }
        for (name, stored) in &graph.initializers {
            facts.insert(name, Fact::constant(stored.tensor.clone()));
        }
        ensure!(
            graph.inputs.len() == inputs.len(),
            "a branch takes no inputs"
        );
        for (info, fact) in graph.inputs.iter().zip(inputs) {
            facts.insert(&info.name, fact.clone());
        }
        facts.infer_nodes(graph)
    }

    /// Returns the facts of the outputs of an If or a Loop.
    fn outputs_of_nested(&self, ctx: &InferenceContext) -> Result<Vec<Fact>> {
        let within = self.within(ctx.node)?;
        if let [when_true, when_false] = &within[..] {
            let branches = control::subgraphs(ctx.node)?;
            let results = branches[0].outputs.iter().zip(&branches[1].outputs);
            return results
                .map(|(a, b)| when_true[&a.name].either(&when_false[&b.name]))
                .collect();
        }
        let layout = LoopLayout::of(ctx.node)?;
        let fact = |info: &ValueInfo| &within[0][&info.name];
        let next_condition = fact(&layout.body.outputs[0]);
        let count = control::iteration_count(ctx.optional(0), ctx.optional(1), next_condition);
        let states = layout.states().iter().map(|info| fact(info).clone());
        let rows = layout.scan_outputs().iter().map(fact);
        Ok(states
            .chain(rows.map(|row| control::stacked(row, count)))
            .collect())
    }
}

impl Index<&str> for Facts {
    type Output = Fact;

    fn index(&self, name: &str) -> &Fact {
        &self.by_name[name]
    }
}

/// Infers the outputs of a composite operator from the nodes that it stands for.
fn infer_by_expansion(operator: &Operator, ctx: &InferenceContext) -> Result<Vec<Fact>> {
    let builder = Builder::default();
    let mut inner = Facts::default();
    for (index, fact) in ctx.inputs.iter().enumerate() {
        let name = ctx.name(index);
        if let Some(fact) = *fact
            && inner.get(name).is_none()
        {
            // Taking the name keeps the expansion from giving it to a value of its own.
            inner.insert(&builder.fresh(name), fact.clone());
        }
    }
    let results = operator
        .expanded(ctx, &builder)?
        .context("it has no shape rule")?;
    for node in builder.take_nodes() {
        let outputs = inner.outputs_of(&node)?;
        inner.by_name.extend(node.outputs.into_iter().zip(outputs));
    }
    Ok(results.iter().map(|name| inner[name].clone()).collect())
}

/// Computes the output's value, or some of its elements, as far as the inputs allow.
fn fold(operator: &Operator, ctx: &InferenceContext, output: &mut Fact) -> Result<()> {
    let Some(evaluate) = operator.evaluate else {
        return Ok(());
    };
    let Ok(shape) = output.sizes() else {
        return Ok(());
    };
    if output.value.is_some() {
        return Ok(());
    }
    if ctx.present().all(|fact| fact.value.is_some()) {
        output.value = Some(evaluate(ctx, output.dtype, &shape)?);
        return Ok(());
    }
    if let Some(terms) = partial::follow(ctx, evaluate, output.dtype, &shape)? {
        *output = Fact::whole_numbers(output.dtype, &shape, terms);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use qat_expr::Dim::{Known, Unknown};

    use crate::graph::{Extent, ValueInfo};

    /// Builds a graph with one input `x` of this shape, and returns it with its output's name.
    fn graph(shape: &[Extent], build: impl Fn(&Builder) -> String) -> (Graph, String) {
        let builder = Builder::default();
        let output = build(&builder);
        let inputs = vec![ValueInfo::new("x", DType::Float32, shape.iter().cloned())];
        (
            Graph {
                nodes: builder.take_nodes(),
                inputs,
                ..Graph::default()
            },
            output,
        )
    }

    #[test]
    fn known_sizes_survive_shape_arithmetic_beside_unknown_ones() {
        let (graph, y) = graph(&[Extent::Unknown, Extent::Fixed(12)], |b| {
            let batch = b.unsqueeze(&b.gather(&b.shape("x"), &b.int(0), 0), &[0]);
            b.reshape_to("x", &[&batch, &b.ints(&[3, 4])])
        });
        assert_eq!(
            Facts::of(&graph).unwrap()[&y].shape,
            [Unknown, Known(3), Known(4)]
        );
    }

    #[test]
    fn errors_name_the_node_and_the_shapes() {
        let (graph, _) = graph(&[Extent::Fixed(2), Extent::Fixed(3)], |b| {
            b.op("MatMul", &["x", "x"])
        });
        let message = format!("{:#}", Facts::of(&graph).err().unwrap());
        assert!(
            message.contains("MatMul node") && message.contains("[2, 3] by [2, 3]"),
            "{message}"
        );
    }
}
