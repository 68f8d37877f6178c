//! Replaces each call of a model-local function by its body.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use qat_graph::{Attribute, AttributeValue, Function, Graph, Model, Names, Node, operators};

/// How deep calls may nest. Far above real models, it stops a function that calls itself.
const MAX_DEPTH: usize = 64;
/// How many calls there may be. It stops functions whose calls double at each level.
const MAX_CALLS: usize = 1_000_000;

/// A model's functions, by their domain, name and overload.
pub struct Functions<'a>(HashMap<[&'a str; 3], &'a Function>);

impl<'a> Functions<'a> {
    /// Indexes the functions of a model.
    pub fn of(model: &'a Model) -> Self {
        let key =
            |function: &'a Function| [function.domain.as_str(), &function.name, &function.overload];
        Self(
            model
                .functions
                .iter()
                .map(|function| (key(function), function))
                .collect(),
        )
    }

    /// Returns the function that a node calls. As in onnxruntime, an operator that has a kernel
    /// wins over a function of its name.
    pub fn called_by(&self, node: &Node) -> Option<&'a Function> {
        let function = *self
            .0
            .get(&[node.domain.as_str(), &node.op_type, &node.overload])?;
        operators::find(node).is_none().then_some(function)
    }
}

/// Returns the model's graph with each call, however deep, replaced by the function's body.
pub fn inline(model: &Model) -> Result<Graph> {
    let mut graph = model.graph.clone();
    let mut inliner = FunctionInliner {
        functions: Functions::of(model),
        names: Names::of(&graph),
        calls: 0,
    };
    graph.nodes = inliner.inline_calls(graph.nodes, 0)?;
    Ok(graph)
}

struct FunctionInliner<'a> {
    functions: Functions<'a>,
    names: Names,
    /// How many calls have been inlined.
    calls: usize,
}

impl FunctionInliner<'_> {
    /// Inlines the calls among nodes that lie within `depth` functions and subgraphs.
    fn inline_calls(&mut self, nodes: Vec<Node>, depth: usize) -> Result<Vec<Node>> {
        let mut flat = Vec::new();
        for mut node in nodes {
            let Some(function) = self.functions.called_by(&node) else {
                for graph in node.subgraphs_mut() {
                    graph.nodes = self.inline_calls(std::mem::take(&mut graph.nodes), depth + 1)?;
                }
                flat.push(node);
                continue;
            };
            self.calls += 1;
            ensure!(
                depth < MAX_DEPTH && self.calls < MAX_CALLS,
                "the calls of the function {} never end",
                node.kind()
            );
            let body = self
                .body(function, &node)
                .with_context(|| node.describe())?;
            flat.extend(self.inline_calls(body, depth + 1)?);
        }
        Ok(flat)
    }

    /// Returns the function's nodes, with the call's values and attributes.
    fn body(&mut self, function: &Function, call: &Node) -> Result<Vec<Node>> {
        let fits = call.inputs.len() <= function.inputs.len()
            && call.outputs.len() <= function.outputs.len();
        ensure!(fits, "it has more inputs or outputs than its function");

        let mut renamed: HashMap<String, String> = HashMap::new();
        for (index, inner) in function.inputs.iter().enumerate() {
            renamed.insert(
                inner.clone(),
                call.input(index).unwrap_or_default().to_owned(),
            );
        }
        let mut copies = Vec::new();
        for (inner, outer) in function
            .outputs
            .iter()
            .zip(&call.outputs)
            .filter(|(_, outer)| !outer.is_empty())
        {
            // A function may return one of its inputs, or one value twice.
            if let Some(earlier) = renamed.get(inner) {
                copies.push(Node::new("Identity", &[earlier], &[outer]));
            } else {
                renamed.insert(inner.clone(), outer.clone());
            }
        }
        let mut body = Graph {
            nodes: function.nodes.clone(),
            ..Graph::default()
        };
        let prefix = if call.name.is_empty() {
            &function.name
        } else {
            &call.name
        };
        for name in body
            .with_nested()
            .into_iter()
            .flat_map(Graph::defined_names)
        {
            renamed
                .entry(name.into())
                .or_insert_with(|| self.names.fresh(&format!("{prefix}/{name}")));
        }

        for node in &mut body.nodes {
            node.rename_values(&|name| renamed.get(name).cloned());
            bind_attributes(node, function, call);
            if !node.name.is_empty() {
                node.name = self.names.fresh(&format!("{prefix}/{}", node.name));
            }
        }
        Ok([body.nodes, copies].concat())
    }
}

/// Resolves references to the call's attributes. One with no value and no default drops out.
fn bind_attributes(node: &mut Node, function: &Function, call: &Node) {
    for inner in node.subgraphs_mut().flat_map(|graph| &mut graph.nodes) {
        bind_attributes(inner, function, call);
    }
    let bound = |attribute: Attribute| {
        let AttributeValue::Reference(name) = &attribute.value else {
            return Some(attribute);
        };
        let given = call
            .attributes
            .iter()
            .chain(&function.defaults)
            .find(|given| given.name == *name)?;
        Some(Attribute::new(&attribute.name, given.value.clone()))
    };
    node.attributes = std::mem::take(&mut node.attributes)
        .into_iter()
        .filter_map(bound)
        .collect();
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{graph, model, node};

    fn function(name: &str, nodes: impl Into<Vec<Node>>) -> Function {
        Function {
            name: name.into(),
            domain: "my".into(),
            inputs: vec!["a".into()],
            outputs: vec!["b".into()],
            defaults: vec![Attribute::new("slope", 0.5)],
            nodes: nodes.into(),
            ..Default::default()
        }
    }

    #[test]
    fn nested_calls_get_their_own_names_and_attributes() {
        let mut source = model(
            graph(
                &[2],
                &[],
                [
                    node("h = my.Outer x"),
                    node("y = my.Inner h").with("slope", 0.25),
                ],
            ),
            18,
        );
        let leaky =
            node("b = LeakyRelu t").with("alpha", AttributeValue::Reference("slope".into()));
        source.functions = vec![
            function("Outer", [node("b = my.Inner a")]),
            function("Inner", [node("t = Neg a"), leaky]),
        ];
        let mut inlined = inline(&source).unwrap();
        inlined.sort().unwrap();
        let slopes: Vec<_> = inlined
            .nodes
            .iter()
            .filter_map(|node| Some((node.output(0)?, node.float("alpha")?)))
            .collect();
        assert_eq!(
            (inlined.nodes.len(), slopes),
            (4, vec![("h", 0.5), ("y", 0.25)])
        );
    }

    #[test]
    fn a_function_that_calls_itself_is_refused() {
        let mut source = model(graph(&[2], &[], [node("y = my.Loop x")]), 18);
        source.functions = vec![function("Loop", [node("b = my.Loop a")])];
        assert_eq!(
            inline(&source).unwrap_err().to_string(),
            "the calls of the function my.Loop never end"
        );
    }
}
