//! An index of the node that defines each value, and of the nodes that use it.

use std::collections::HashMap;

use super::{Graph, Node};

/// The producer and the readers of each value of a graph. Reads from inside subgraphs are not
/// counted.
pub struct UseDef<'a> {
    /// The graph that is indexed.
    pub graph: &'a Graph,
    producers: HashMap<&'a str, &'a Node>,
    readers: HashMap<&'a str, Vec<(&'a Node, usize)>>,
}

impl<'a> UseDef<'a> {
    /// Indexes the graph's nodes.
    pub fn new(graph: &'a Graph) -> Self {
        let mut producers = HashMap::new();
        let mut readers: HashMap<_, Vec<_>> = HashMap::new();
        for node in &graph.nodes {
            for name in node.outputs.iter().filter(|name| !name.is_empty()) {
                producers.insert(name.as_str(), node);
            }
            for (index, name) in node
                .inputs
                .iter()
                .enumerate()
                .filter(|(_, name)| !name.is_empty())
            {
                readers
                    .entry(name.as_str())
                    .or_default()
                    .push((node, index));
            }
        }
        Self {
            graph,
            producers,
            readers,
        }
    }

    /// Returns the node that defines the value. An input or an initializer has none.
    pub fn producer(&self, name: &str) -> Option<&'a Node> {
        self.producers.get(name).copied()
    }

    /// Returns each node that reads the value, with the value's position among its inputs.
    pub fn readers(&self, name: &str) -> &[(&'a Node, usize)] {
        self.readers.get(name).map_or(&[], Vec::as_slice)
    }

    /// Follows first inputs back through the nodes that `passes` accepts. Returns where that ends,
    /// and the nodes on the way in the order in which they run.
    pub fn trace_back(
        &self,
        mut name: &'a str,
        passes: impl Fn(&Node) -> bool,
    ) -> (&'a str, Vec<&'a Node>) {
        let mut path = Vec::new();
        while let Some(node) = self
            .producer(name)
            .filter(|node| passes(node) && node.output(0) == Some(name))
        {
            let Some(input) = node.input(0) else { break };
            path.push(node);
            name = input;
        }
        path.reverse();
        (name, path)
    }

    /// Returns the readers of a value. A reader that takes it as its first input, and that `passes`
    /// accepts, is replaced by the readers of its own outputs, and so on.
    pub fn readers_past(
        &self,
        name: &str,
        passes: impl Fn(&Node) -> bool,
    ) -> Vec<(&'a Node, usize)> {
        let mut pending = self.readers(name).to_vec();
        let mut found = Vec::new();
        while let Some((node, index)) = pending.pop() {
            if index == 0 && passes(node) {
                pending.extend(node.outputs.iter().flat_map(|output| self.readers(output)));
            } else {
                found.push((node, index));
            }
        }
        found
    }
}
