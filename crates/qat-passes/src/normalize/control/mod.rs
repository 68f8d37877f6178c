//! Flattens a graph's control flow, so that the passes see one graph of tensors.
//!
//! | File | Its part |
//! |---|---|
//! | `branches.rs` | Replaces an If by one of its branches, or by a [region] for each |
//! | `loops.rs` | Replaces a Loop or a Scan by a region |
//! | `sequences.rs` | Writes the uses of a sequence in terms of the tensors that it holds |

mod branches;
mod loops;
mod sequences;

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, bail};
use indexmap::IndexSet;
use qat_graph::operators::sequence::is_on_sequence;
use qat_graph::operators::{self, region};
use qat_graph::{Builder, Fact, Facts, Graph, Node};

use super::support;
use crate::rewrite::with_nodes;
use sequences::Sequence;

/// What has become of the source's control flow. Each node is known by its first output.
#[derive(Clone, Default)]
pub struct ControlFlow {
    /// The condition of each If that gave way to one of its branches.
    pub conditions: HashMap<String, bool>,
    /// For each node that became regions, their tokens: those of its two branches, or of its body.
    pub tokens: HashMap<String, Vec<String>>,
}

/// Returns a sorted graph without subgraphs and sequences.
pub fn flatten(source: &Graph) -> Result<(Graph, ControlFlow)> {
    let is_plain = |node: &Node| node.subgraphs().next().is_none() && !is_on_sequence(node);
    if source.nodes.iter().all(is_plain) {
        return Ok((source.clone(), ControlFlow::default()));
    }
    let mut flattener = Flattener {
        b: &Builder::beside(source),
        graph: with_nodes(source, Vec::new()),
        facts: Facts::of_sources(source)?,
        defined: source.defined_names().map(str::to_owned).collect(),
        depths: source
            .inputs
            .iter()
            .map(|info| (info.name.clone(), 0))
            .collect(),
        regions: Vec::new(),
        sequences: HashMap::new(),
        control: ControlFlow::default(),
    };
    flattener.add_all(&source.nodes)?;
    let mut outputs = source.output_names().into_iter();
    if let Some(name) = outputs.find(|name| flattener.sequences.contains_key(*name)) {
        bail!("the output '{name}' is a sequence; name a tensor before it with `loss_on`");
    }
    flattener.graph.prune();
    Ok((flattener.graph, flattener.control))
}

/// Copies a graph node by node. A clone is a point to which an attempt can return.
#[derive(Clone)]
struct Flattener<'a> {
    b: &'a Builder,
    /// The new graph so far.
    graph: Graph,
    /// The facts of that graph.
    facts: Facts,
    /// The names of the source's main graph, and of the subgraphs that have been opened.
    defined: HashSet<String>,
    /// For each value that is no constant, how many regions lie around it.
    depths: HashMap<String, usize>,
    /// The regions that are open, the innermost last.
    regions: Vec<OpenRegion>,
    sequences: HashMap<String, Sequence>,
    control: ControlFlow,
}

/// A region whose nodes are being added.
#[derive(Clone)]
struct OpenRegion {
    token: String,
    is_loop: bool,
    /// Its name for each value that has entered it.
    entered: HashMap<String, String>,
}

impl Flattener<'_> {
    fn add_all(&mut self, nodes: &[Node]) -> Result<()> {
        nodes.iter().try_for_each(|node| self.add(node))
    }

    /// Adds one of the source's nodes, or what stands for it.
    fn add(&mut self, node: &Node) -> Result<()> {
        let passes_sequence = node.is_any(&["Identity", "qat.Assume"])
            && node
                .input(0)
                .is_some_and(|name| self.sequences.contains_key(name));
        let add = match node.kind().as_str() {
            "If" => Self::add_if,
            "Loop" => Self::add_loop,
            "Scan" => Self::add_scan,
            _ if passes_sequence || is_on_sequence(node) => Self::add_sequence_node,
            _ => return self.push(node.clone()),
        };
        self.b.enter(node.output(0).unwrap_or_default());
        operators::check(node)
            .and_then(|_| add(self, node))
            .with_context(|| node.describe())
    }

    /// Adds a node on tensors to the innermost open region.
    fn push(&mut self, mut node: Node) -> Result<()> {
        let mut is_constant = true;
        for name in &mut node.inputs {
            is_constant &= !self.depths.contains_key(name);
            *name = self.entered(name)?;
        }
        if is_constant {
            self.facts.infer(&node)?;
            self.graph.nodes.push(node);
            return Ok(());
        }
        self.push_at(node, self.regions.len())
    }

    /// Adds a node as it is. Its outputs lie within so many regions.
    fn push_at(&mut self, node: Node, depth: usize) -> Result<()> {
        self.facts.infer(&node)?;
        let outputs = node.outputs.iter().filter(|name| !name.is_empty());
        self.depths
            .extend(outputs.map(|name| (name.clone(), depth)));
        self.graph.nodes.push(node);
        Ok(())
    }

    /// Returns the name that a value has in the innermost open region, which it enters if need be.
    fn entered(&mut self, name: &str) -> Result<String> {
        let mut name = name.to_owned();
        let first = self.depths.get(&name).copied().unwrap_or(usize::MAX);
        for depth in first..self.regions.len() {
            if !self.regions[depth].entered.contains_key(&name) {
                let inside = self.b.fresh(&format!("{name}_entered"));
                let token = &self.regions[depth].token;
                self.push_at(
                    Node::new(region::ENTER, &[&name, token], &[&inside]),
                    depth + 1,
                )?;
                self.regions[depth].entered.insert(name.clone(), inside);
            }
            name = self.regions[depth].entered[&name].clone();
        }
        Ok(name)
    }

    /// Adds the nodes that `write` gives the builder, and returns its result.
    fn write<T>(&mut self, write: impl FnOnce(&Builder) -> T) -> Result<T> {
        let result = write(self.b);
        for node in self.b.take_nodes() {
            self.push(node)?;
        }
        Ok(result)
    }

    /// Returns what is known about a value that must be a tensor.
    fn fact(&self, name: &str) -> Result<&Fact> {
        self.facts
            .get(name)
            .with_context(|| format!("'{name}' is no tensor that is known here"))
    }

    /// Takes over the constants of a subgraph, and returns it with names that nothing else has.
    fn open(&mut self, subgraph: &Graph) -> Result<Graph> {
        support::check(subgraph)?;
        // A name stays if it can, so that export finds the subgraph's weights.
        let mut renamed = HashMap::new();
        for name in IndexSet::<&str>::from_iter(subgraph.defined_names()) {
            let own_value = subgraph.constant(name);
            let is_same_constant = own_value.is_some() && own_value == self.graph.constant(name);
            if !self.defined.insert(name.to_owned()) && !is_same_constant {
                renamed.insert(name, self.b.fresh(name));
            }
        }
        let mut opened = subgraph.clone();
        opened.rename_values(&|name| renamed.get(name).cloned());
        for (name, stored) in std::mem::take(&mut opened.initializers) {
            self.facts
                .insert(&name, Fact::constant(stored.tensor.clone()));
            self.graph.set_constant(&name, stored.tensor);
        }
        Ok(opened)
    }

    /// Opens the region of a token, which the node with this first output has made.
    fn begin_region(&mut self, node: &Node, token: &str) {
        let id = node.output(0).unwrap_or_default();
        self.control
            .tokens
            .entry(id.into())
            .or_default()
            .push(token.into());
        self.regions.push(OpenRegion {
            token: token.into(),
            is_loop: !node.is("If"),
            entered: HashMap::new(),
        });
    }

    /// Returns a name for an output, which the source may have left out.
    fn named(&self, output: &str) -> String {
        if output.is_empty() {
            self.b.fresh("unread")
        } else {
            output.into()
        }
    }
}
