//! The float model as the runtime takes it, and what its parts are for.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use qat_graph::{Facts, Graph, Model};
use qat_passes::anatomy::{Anatomy, Profile};
use qat_passes::normalize::{Scope, normalize};
use qat_passes::pipeline::with_fake_quants;

pub struct Working {
    pub graph: Graph,
    /// The values that tell how well the model does.
    pub results: Vec<(String, Profile)>,
    /// The nodes that stay float, by their first outputs in the source.
    pub left_float: HashSet<String>,
    pub conditions: HashMap<String, bool>,
    pub notices: Vec<String>,
    source_names: HashMap<String, String>,
}

impl Working {
    pub fn new(model: &Model, scope: &Scope) -> Result<Self> {
        let normalized = normalize(model, scope)?;
        let graph = with_fake_quants(&normalized.graph)?;
        let facts = Facts::of(&graph)?;
        if let Some(name) = scope.ends.iter().find(|name| facts.get(name).is_none()) {
            anyhow::bail!("--loss-on '{name}' names no value of the model; its outputs are {:?}", graph.output_names());
        }
        let anatomy = Anatomy::new(&graph, &facts);
        let ends =
            if scope.ends.is_empty() { graph.output_names() } else { scope.ends.iter().map(String::as_str).collect() };
        let results =
            anatomy.compared(&ends).into_iter().map(|name| (name.to_owned(), anatomy.profile(name))).collect();
        let (regions, mut notices, mut left_float) = (anatomy.regions(), normalized.notices, HashSet::new());
        let own_name = |name: &str| normalized.source_names.get(name).cloned().unwrap_or_else(|| name.to_owned());
        for (part, values) in [
            ("the model's own loss stays", &anatomy.own_loss(&scope.ends)),
            ("the signal's fixed front end stays", &regions.front_end),
            ("the decoding after the last layers stays", &regions.decoding),
            ("layers whose weights were computed, not learned, stay", &regions.fixed_layers),
            ("the cache of keys and values stays", &anatomy.cache_values()),
        ] {
            let mut nodes = graph.nodes.iter().filter(|node| node.output(0).is_some_and(|id| values.contains(id)));
            let first = nodes.find(|node| !left_float.contains(&own_name(&node.outputs[0])));
            notices.extend(first.map(|node| format!("{part} float, from {} on", node.describe())));
            left_float.extend(values.iter().map(|name| own_name(name)));
        }
        Ok(Self {
            graph,
            results,
            left_float,
            conditions: normalized.conditions,
            notices,
            source_names: normalized.source_names,
        })
    }

    /// What the source calls a value of this graph.
    pub fn source_name<'a>(&'a self, name: &'a str) -> &'a str {
        self.source_names.get(name).map_or(name, String::as_str)
    }
}
