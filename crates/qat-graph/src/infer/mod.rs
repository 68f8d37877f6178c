//! Types, shapes and constant values, worked out node by node.

mod fact;
mod site;

use std::collections::HashMap;
use std::ops::Index;

use anyhow::{Context, Result, ensure};

use crate::operators::{self, Operator, Role};
use crate::{Builder, DType, Graph, Node, Tensor, element_count};
pub use fact::{Dim, Fact, known_dims, normalize_axis, show_dims};
pub use site::Site;

/// Values above this size are left to the device, unless computing them is only a change of view.
const FOLDING_LIMIT: usize = 1 << 16;

/// Stands for an unknown size while a partly known shape goes through operators that only move elements.
const UNKNOWN: i64 = i64::MIN + 0x5a5a_5a5a;

/// What is known about each value of a graph.
#[derive(Default)]
pub struct Facts {
    by_name: HashMap<String, Fact>,
    folds_any_size: bool,
}

impl Facts {
    /// The facts of a sorted graph, from the declared shapes of its inputs.
    pub fn of(graph: &Graph) -> Result<Self> {
        Self::of_sources(graph)?.through(graph)
    }

    /// Like [`Facts::of`], with the values of large constant expressions too.
    pub fn with_all_constants(graph: &Graph) -> Result<Self> {
        Self { folds_any_size: true, ..Self::of_sources(graph)? }.through(graph)
    }

    fn through(mut self, graph: &Graph) -> Result<Self> {
        for node in &graph.nodes {
            self.infer(node)?;
        }
        Ok(self)
    }

    /// The facts of the inputs and initializers alone.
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

    pub fn insert(&mut self, name: &str, fact: Fact) {
        self.by_name.insert(name.into(), fact);
    }

    pub fn get(&self, name: &str) -> Option<&Fact> {
        self.by_name.get(name)
    }

    pub fn value(&self, name: &str) -> Option<&Tensor> {
        self.get(name)?.value.as_ref()
    }

    pub fn site<'a>(&'a self, node: &'a Node) -> Site<'a> {
        Site { node, inputs: (0..node.inputs.len()).map(|index| self.get(node.input(index)?)).collect() }
    }

    /// Adds the facts of a node's outputs, and returns them. Those of its inputs must be there.
    pub fn infer(&mut self, node: &Node) -> Result<Vec<Fact>> {
        let outputs = self.outputs_of(node).with_context(|| node.describe())?;
        for (name, fact) in node.outputs.iter().zip(&outputs).filter(|(name, _)| !name.is_empty()) {
            self.insert(name, fact.clone());
        }
        Ok(outputs)
    }

    /// Like [`Facts::infer`], without adding anything.
    pub fn outputs_of(&self, node: &Node) -> Result<Vec<Fact>> {
        let operator = operators::check(node)?;
        for name in node.inputs.iter().filter(|name| !name.is_empty()) {
            let dtype = self.get(name).with_context(|| format!("its input '{name}' has no value"))?.dtype;
            ensure!(!matches!(dtype, DType::Other(_)), "its input '{name}' has {dtype}, which is not supported");
        }
        let site = self.site(node);
        let mut outputs = match operator.infer {
            Some(infer) => infer(&site)?,
            None => infer_by_expansion(operator, &site)?,
        };
        ensure!(outputs.len() >= node.outputs.len(), "it has {} outputs, not {}", node.outputs.len(), outputs.len());
        outputs.truncate(node.outputs.len());
        for fact in &outputs {
            element_count(&fact.shape.iter().map(|dim| dim.unwrap_or(1)).collect::<Vec<_>>())?;
        }
        if let [output] = outputs.as_mut_slice()
            && (self.folds_any_size || operator.role == Role::Reshape || output.count() <= Some(FOLDING_LIMIT))
        {
            fold(operator, &site, output)?;
        }
        Ok(outputs)
    }
}

impl Index<&str> for Facts {
    type Output = Fact;

    fn index(&self, name: &str) -> &Fact {
        &self.by_name[name]
    }
}

/// A composite operator has the shapes of the nodes that it stands for.
fn infer_by_expansion(operator: &Operator, site: &Site) -> Result<Vec<Fact>> {
    let (builder, mut inner) = (Builder::default(), Facts::default());
    for (index, fact) in site.inputs.iter().enumerate() {
        if let Some(&fact) = fact.as_ref().filter(|_| inner.get(site.name(index)).is_none()) {
            inner.insert(&builder.fresh(site.name(index)), fact.clone());
        }
    }
    let results = operator.expanded(site, &builder)?.context("it has no shape rule")?;
    for node in builder.take_nodes() {
        let outputs = inner.outputs_of(&node)?;
        inner.by_name.extend(node.outputs.into_iter().zip(outputs));
    }
    Ok(results.iter().map(|name| inner[name].clone()).collect())
}

/// Computes the output if the inputs allow.
fn fold(operator: &Operator, site: &Site, output: &mut Fact) -> Result<()> {
    let (Some(evaluate), Ok(shape)) = (operator.evaluate, output.sizes()) else { return Ok(()) };
    if output.value.is_some() {
        return Ok(());
    }
    if site.present().all(|fact| fact.value.is_some()) {
        output.value = Some(evaluate(site, output.dtype, &shape)?);
        return Ok(());
    }

    let moves_elements = operators::moves_elements(site.node) || site.node.is_any(&["Concat", "Cast"]);
    if !moves_elements || output.dtype != DType::Int64 || site.present().all(|fact| fact.partial.is_none()) {
        return Ok(());
    }
    let filled = |index: usize, fact: &Fact| match (&fact.partial, fact.sizes()) {
        (Some(partial), Ok(shape)) if index == 0 || site.node.is("Concat") => {
            Fact::constant(Tensor::from_i64(&shape, partial.iter().map(|size| size.unwrap_or(UNKNOWN)).collect()))
        }
        _ => fact.clone(),
    };
    let inputs: Vec<_> = site.inputs.iter().enumerate().map(|(i, fact)| fact.map(|fact| filled(i, fact))).collect();
    if inputs.iter().flatten().all(|fact| fact.value.is_some()) {
        let site = Site { node: site.node, inputs: inputs.iter().map(Option::as_ref).collect() };
        let moved = evaluate(&site, output.dtype, &shape)?;
        *output = Fact::integers(&shape, moved.to_i64().iter().map(|&v| (v != UNKNOWN).then_some(v)).collect());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Extent, ValueInfo};

    fn graph(shape: &[Extent], build: impl Fn(&Builder) -> String) -> (Graph, String) {
        let builder = Builder::default();
        let output = build(&builder);
        let inputs = vec![ValueInfo::new("x", DType::Float32, shape.iter().cloned())];
        (Graph { nodes: builder.take_nodes(), inputs, ..Graph::default() }, output)
    }

    #[test]
    fn known_sizes_survive_shape_arithmetic_beside_unknown_ones() {
        let (graph, y) = graph(&[Extent::Unknown, Extent::Fixed(12)], |b| {
            let batch = b.unsqueeze(&b.gather(&b.shape("x"), &b.int(0), 0), &[0]);
            b.reshape_to("x", &[&batch, &b.ints(&[3, 4])])
        });
        assert_eq!(Facts::of(&graph).unwrap()[&y].shape, [None, Some(3), Some(4)]);
    }

    #[test]
    fn errors_name_the_node_and_the_shapes() {
        let (graph, _) = graph(&[Extent::Fixed(2), Extent::Fixed(3)], |b| b.op("MatMul", &["x", "x"]));
        let message = format!("{:#}", Facts::of(&graph).err().unwrap());
        assert!(message.contains("MatMul node") && message.contains("[2, 3] by [2, 3]"), "{message}");
    }
}
