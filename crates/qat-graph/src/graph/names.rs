//! Fresh names for new values and nodes.

use std::collections::{HashMap, HashSet};

use super::Graph;

/// Hands out names that nothing in a graph uses.
#[derive(Clone, Default)]
pub struct Names {
    taken: HashSet<String>,
    /// The last suffix tried for each stem, so that a much-used stem is not searched from the
    /// start.
    suffixes: HashMap<String, usize>,
}

impl Names {
    /// Starts with the names of all values and nodes in `graph` and its subgraphs as taken.
    pub fn of(graph: &Graph) -> Self {
        let mut names = Self::default();
        for graph in graph.with_nested() {
            names.taken.extend(graph.defined_names().map(str::to_owned));
            names
                .taken
                .extend(graph.value_infos.iter().map(|info| info.name.clone()));
            names
                .taken
                .extend(graph.nodes.iter().map(|node| node.name.clone()));
        }
        names
    }

    /// Takes and returns `stem` if it is free, or else the next of `stem_2`, `stem_3` and so on.
    pub fn fresh(&mut self, stem: &str) -> String {
        let mut name = stem.to_owned();
        while !self.taken.insert(name.clone()) {
            let suffix = self.suffixes.entry(stem.to_owned()).or_insert(1);
            *suffix += 1;
            name = format!("{stem}_{suffix}");
        }
        name
    }
}
