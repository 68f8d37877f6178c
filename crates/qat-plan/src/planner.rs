//! Walks a graph's nodes in order, folding what the shapes settle.

use std::collections::HashMap;

use anyhow::{Context, Result};
use qat_graph::operators::{self, Role};
use qat_graph::{Fact, Facts, Node};

use crate::{Slot, Step};

#[derive(Default)]
pub struct Planner<'a> {
    facts: Facts,
    pub slots: HashMap<&'a str, Slot>,
    pub values: Vec<Fact>,
    pub steps: Vec<Step>,
}

impl<'a> Planner<'a> {
    pub fn add_source(&mut self, name: &'a str, fact: Fact) -> Slot {
        self.facts.insert(name, fact.clone());
        self.add_value(name, fact)
    }

    fn add_value(&mut self, name: &'a str, fact: Fact) -> Slot {
        self.slots.insert(name, self.values.len());
        self.values.push(fact);
        self.values.len() - 1
    }

    pub fn add_node(&mut self, node: &'a Node) -> Result<()> {
        let results = self.facts.infer(node)?;
        for fact in &results {
            fact.sizes().with_context(|| node.describe())?;
        }
        let operand = |index| Some(self.slots[node.input(index)?]);
        let operands: Vec<_> = (0..node.inputs.len()).map(operand).collect();
        if let ([Some(first), ..], [result]) = (operands.as_slice(), results.as_slice())
            && is_identity(node, &self.values[*first], result)
        {
            self.slots.insert(&node.outputs[0], *first);
            return Ok(());
        }
        let is_folded = results.iter().all(|fact| fact.value.is_some());
        let results = node.outputs.iter().zip(results).map(|(name, fact)| self.add_value(name, fact)).collect();
        if !is_folded {
            self.steps.push(Step::new(node.clone(), operands, results));
        }
        Ok(())
    }
}

/// Whether, at these shapes, the node's output is its first input.
fn is_identity(node: &Node, input: &Fact, output: &Fact) -> bool {
    let may_be = operators::role(node) == Role::Reshape
        || node.is_any(&["Cast", "Expand", "qat.SumToShape", "qat.StopGradient"]);
    may_be && input.dtype == output.dtype && input.shape == output.shape
}
