//! Who makes and who reads each value.

use std::collections::HashMap;

use super::{Graph, Node};

pub struct Links<'a> {
    pub graph: &'a Graph,
    producers: HashMap<&'a str, &'a Node>,
    readers: HashMap<&'a str, Vec<(&'a Node, usize)>>,
}

impl<'a> Links<'a> {
    pub fn new(graph: &'a Graph) -> Self {
        let (mut producers, mut readers) = (HashMap::new(), HashMap::<_, Vec<_>>::new());
        for node in &graph.nodes {
            producers.extend(node.outputs.iter().filter(|name| !name.is_empty()).map(|name| (name.as_str(), node)));
            for (index, name) in node.inputs.iter().enumerate().filter(|(_, name)| !name.is_empty()) {
                readers.entry(name.as_str()).or_default().push((node, index));
            }
        }
        Self { graph, producers, readers }
    }

    pub fn producer(&self, name: &str) -> Option<&'a Node> {
        self.producers.get(name).copied()
    }

    /// Each node that reads the value, with the position among its inputs.
    pub fn readers(&self, name: &str) -> &[(&'a Node, usize)] {
        self.readers.get(name).map_or(&[], Vec::as_slice)
    }

    /// Follows first inputs back through the nodes that `passes` accepts. Returns where that ends, and the nodes on
    /// the way in the order in which they run.
    pub fn trace_back(&self, mut name: &'a str, passes: impl Fn(&Node) -> bool) -> (&'a str, Vec<&'a Node>) {
        let mut path = Vec::new();
        while let Some(node) = self.producer(name).filter(|node| passes(node) && node.output(0) == Some(name)) {
            let Some(input) = node.input(0) else { break };
            path.push(node);
            name = input;
        }
        path.reverse();
        (name, path)
    }

    /// The readers of a value, looking past those that take it as their first input and that `passes` accepts.
    pub fn readers_past(&self, name: &str, passes: impl Fn(&Node) -> bool) -> Vec<(&'a Node, usize)> {
        let (mut pending, mut found) = (self.readers(name).to_vec(), Vec::new());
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
