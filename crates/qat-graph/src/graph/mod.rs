//! Models and graphs. They mirror ONNX closely enough that reading and writing loses nothing.

mod builder;
mod cache;
mod links;
mod node;
mod order;

use std::collections::{HashMap, HashSet};
use std::fmt;

use indexmap::IndexMap;

use crate::{DType, Tensor};
pub use builder::{Builder, Names};
pub use links::Links;
pub use node::{Attribute, AttributeValue, Node};

/// The fields of an ONNX message that no pass reads (doc strings, metadata and the like), still encoded.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Opaque(pub Vec<u8>);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Model {
    pub ir_version: i64,
    /// Domains and their versions.
    pub opsets: Vec<(String, i64)>,
    pub producer: String,
    pub graph: Graph,
    pub functions: Vec<Function>,
    pub rest: Opaque,
}

impl Model {
    /// The version of the standard operators.
    pub fn opset(&self) -> Option<i64> {
        self.opsets.iter().find(|(domain, _)| domain.is_empty() || domain == "ai.onnx").map(|(_, version)| *version)
    }
}

/// An operator that a model defines for itself.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Function {
    pub name: String,
    pub domain: String,
    pub overload: String,
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
    /// The attributes that have no default.
    pub attributes: Vec<String>,
    pub defaults: Vec<Attribute>,
    pub nodes: Vec<Node>,
    pub opsets: Vec<(String, i64)>,
    pub rest: Opaque,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Graph {
    pub name: String,
    pub nodes: Vec<Node>,
    pub initializers: IndexMap<String, Stored>,
    pub inputs: Vec<ValueInfo>,
    pub outputs: Vec<ValueInfo>,
    /// Declared types of inner values. Kept for writing, never trusted.
    pub value_infos: Vec<ValueInfo>,
    pub rest: Opaque,
}

/// A tensor as a file holds it.
#[derive(Clone, Debug, PartialEq)]
pub struct Stored {
    pub tensor: Tensor,
    pub encoding: Encoding,
    pub rest: Opaque,
}

/// Where in an ONNX file the values of a tensor are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    Raw,
    /// In `float_data`, `int32_data` or their siblings.
    Typed,
    /// In a file beside the model.
    External,
}

impl From<Tensor> for Stored {
    fn from(tensor: Tensor) -> Self {
        Self { tensor, encoding: Encoding::Raw, rest: Opaque::default() }
    }
}

/// The declared type of a value.
#[derive(Clone, Debug, PartialEq)]
pub struct ValueInfo {
    pub name: String,
    /// `None` if the value is not a tensor.
    pub dtype: Option<DType>,
    pub shape: Option<Vec<Extent>>,
    pub rest: Opaque,
}

impl ValueInfo {
    pub fn new(name: &str, dtype: DType, shape: impl IntoIterator<Item = Extent>) -> Self {
        Self {
            name: name.into(),
            dtype: Some(dtype),
            shape: Some(shape.into_iter().collect()),
            rest: Opaque::default(),
        }
    }

    pub fn fixed(name: &str, dtype: DType, shape: &[usize]) -> Self {
        Self::new(name, dtype, shape.iter().map(|&size| Extent::Fixed(size)))
    }

    /// Whether a tensor of this shape can be the value.
    pub fn accepts(&self, shape: &[usize]) -> bool {
        self.shape.as_ref().is_none_or(|declared| {
            let fits = |(extent, &size): (&Extent, &usize)| extent.size().is_none_or(|fixed| fixed == size);
            declared.len() == shape.len() && declared.iter().zip(shape).all(fits)
        })
    }

    /// The shape as messages show it: `[batch, 784]`.
    pub fn show_shape(&self) -> String {
        let Some(shape) = &self.shape else { return "any shape".into() };
        format!("[{}]", shape.iter().map(Extent::to_string).collect::<Vec<_>>().join(", "))
    }
}

/// The declared size of one axis.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Extent {
    Fixed(usize),
    Named(String),
    Unknown,
}

impl Extent {
    pub fn size(&self) -> Option<usize> {
        if let Self::Fixed(size) = self { Some(*size) } else { None }
    }
}

impl From<Option<usize>> for Extent {
    fn from(size: Option<usize>) -> Self {
        size.map_or(Self::Unknown, Self::Fixed)
    }
}

impl fmt::Display for Extent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(size) => write!(f, "{size}"),
            Self::Named(name) => f.write_str(name),
            Self::Unknown => f.write_str("?"),
        }
    }
}

impl Graph {
    pub fn constant(&self, name: &str) -> Option<&Tensor> {
        self.initializers.get(name).map(|stored| &stored.tensor)
    }

    pub fn set_constant(&mut self, name: &str, tensor: Tensor) {
        self.initializers.insert(name.into(), tensor.into());
    }

    pub fn output_names(&self) -> Vec<&str> {
        self.outputs.iter().map(|info| info.name.as_str()).collect()
    }

    /// The inputs, initializers and node outputs of this graph, without those of its subgraphs.
    pub fn defined_names(&self) -> impl Iterator<Item = &str> {
        let given = self.inputs.iter().map(|info| &info.name).chain(self.initializers.keys());
        given.chain(self.nodes.iter().flat_map(|node| &node.outputs)).map(String::as_str).filter(|n| !n.is_empty())
    }

    /// The names that a subgraph takes from the graphs around it.
    fn captured_names(&self) -> Vec<&str> {
        let defined: HashSet<&str> = self.defined_names().collect();
        let read = self.nodes.iter().flat_map(Node::reads).chain(self.output_names());
        read.filter(|name| !defined.contains(name)).collect()
    }

    /// How often each value is read: by nodes, by their subgraphs, and as an output.
    pub fn read_counts(&self) -> HashMap<&str, usize> {
        let mut counts = HashMap::new();
        self.nodes
            .iter()
            .flat_map(Node::reads)
            .chain(self.output_names())
            .for_each(|name| *counts.entry(name).or_default() += 1);
        counts
    }

    /// After a rewrite of `source`, drops what it declared of values and constants that are gone.
    pub fn drop_stale_declarations(&mut self, source: &Self) {
        let initializers = &self.initializers;
        self.inputs.retain(|info| source.constant(&info.name).is_none() || initializers.contains_key(&info.name));
        let defined: HashSet<String> = self.defined_names().map(str::to_owned).collect();
        self.value_infos.retain(|info| defined.contains(&info.name));
    }

    /// Gives a value another name wherever it appears.
    pub fn rename(&mut self, old: &str, new: &str) {
        self.rename_values(&|name| (name == old).then(|| new.to_owned()));
    }

    pub fn rename_values(&mut self, new_name: &impl Fn(&str) -> Option<String>) {
        let renamed = |name: String| new_name(&name).unwrap_or(name);
        for info in self.inputs.iter_mut().chain(&mut self.outputs).chain(&mut self.value_infos) {
            info.name = renamed(std::mem::take(&mut info.name));
        }
        self.initializers = self.initializers.drain(..).map(|(name, stored)| (renamed(name), stored)).collect();
        self.nodes.iter_mut().for_each(|node| node.rename_values(new_name));
    }

    /// This graph and all those inside it.
    pub fn with_nested(&self) -> Vec<&Self> {
        [self].into_iter().chain(self.nodes.iter().flat_map(Node::subgraphs).flat_map(Self::with_nested)).collect()
    }
}
