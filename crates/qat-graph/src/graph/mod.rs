//! Models and graphs. They mirror ONNX closely enough that reading and writing loses nothing.

mod batch_axis;
mod builder;
mod cache;
mod names;
mod node;
mod order;
mod use_def;

use std::collections::{HashMap, HashSet};
use std::fmt;

use anyhow::{Result, ensure};
use indexmap::IndexMap;
use qat_expr::{DType, Dim};

use crate::tensor::Tensor;
pub use batch_axis::BatchAxis;
pub use builder::Builder;
pub use names::Names;
pub use node::{Attribute, AttributeValue, Node};
pub use order::{LOOP_END, MERGE};
pub use use_def::UseDef;

/// The fields of an ONNX message that no pass reads (doc strings, metadata and the like), still
/// encoded.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Opaque(pub Vec<u8>);

/// An ONNX model: its main graph, and the operator sets and functions that the graph uses.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Model {
    /// The version of the ONNX file format.
    pub ir_version: i64,
    /// Each operator domain that the model imports, with its version.
    pub opsets: Vec<(String, i64)>,
    /// The name of the program that wrote the model.
    pub producer: String,
    /// The main graph.
    pub graph: Graph,
    /// The operators that the model defines for itself.
    pub functions: Vec<Function>,
    /// The model's other fields.
    pub rest: Opaque,
}

impl Model {
    /// Imports a domain of operators at this version, unless it is imported already.
    pub fn import_opset(&mut self, domain: &str, version: i64) {
        if self.opsets.iter().all(|(imported, _)| imported != domain) {
            self.opsets.push((domain.into(), version));
        }
    }

    /// Returns the version of the standard operators, if the model imports them.
    pub fn opset(&self) -> Option<i64> {
        self.opsets
            .iter()
            .find(|(domain, _)| domain.is_empty() || domain == "ai.onnx")
            .map(|(_, version)| *version)
    }
}

/// An operator that a model defines for itself.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Function {
    /// The `op_type` of the nodes that call the function.
    pub name: String,
    /// The domain of the nodes that call the function.
    pub domain: String,
    /// What tells the function from others with the same name and domain.
    pub overload: String,
    /// The names under which the body reads the caller's inputs.
    pub inputs: Vec<String>,
    /// The values of the body that become the caller's outputs.
    pub outputs: Vec<String>,
    /// The names of the attributes that have no default.
    pub attributes: Vec<String>,
    /// The attributes that have a default, with that value.
    pub defaults: Vec<Attribute>,
    /// The function's body.
    pub nodes: Vec<Node>,
    /// Each operator domain that the body imports, with its version.
    pub opsets: Vec<(String, i64)>,
    /// The function's other fields.
    pub rest: Opaque,
}

/// A computation graph, whose nodes are joined by the names of their values.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Graph {
    /// The graph's name, which has no effect on what it computes.
    pub name: String,
    /// The nodes. They are in running order after [`Graph::sort`].
    pub nodes: Vec<Node>,
    /// The constants, by name, in the order of the file.
    pub initializers: IndexMap<String, Stored>,
    /// The values that the graph takes. Some exporters also list initializers here.
    pub inputs: Vec<ValueInfo>,
    /// The values that the graph returns.
    pub outputs: Vec<ValueInfo>,
    /// The declared types of inner values. They are kept for writing, and never trusted.
    pub value_infos: Vec<ValueInfo>,
    /// The graph's other fields.
    pub rest: Opaque,
}

/// A tensor as a file holds it.
#[derive(Clone, Debug, PartialEq)]
pub struct Stored {
    /// The tensor's type, shape and values.
    pub tensor: Tensor,
    /// Where the file keeps the values.
    pub encoding: Encoding,
    /// The tensor's other fields.
    pub rest: Opaque,
}

/// Where in an ONNX file the values of a tensor are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    /// The values are little-endian bytes in `raw_data`.
    Raw,
    /// The values are in `float_data`, `int32_data` or one of their siblings.
    Typed,
    /// The values are in a file beside the model.
    External,
}

impl From<Tensor> for Stored {
    fn from(tensor: Tensor) -> Self {
        Self {
            tensor,
            encoding: Encoding::Raw,
            rest: Opaque::default(),
        }
    }
}

/// The declared type of a value.
#[derive(Clone, Debug, PartialEq)]
pub struct ValueInfo {
    /// The value's name.
    pub name: String,
    /// The element type, or `None` if the value is not a tensor.
    pub dtype: Option<DType>,
    /// The size of each axis, or `None` if not even the rank is declared.
    pub shape: Option<Vec<Extent>>,
    /// The declaration's other fields.
    pub rest: Opaque,
}

impl ValueInfo {
    /// Declares a tensor of this type and shape.
    pub fn new(name: &str, dtype: DType, shape: impl IntoIterator<Item = Extent>) -> Self {
        Self {
            name: name.into(),
            dtype: Some(dtype),
            shape: Some(shape.into_iter().collect()),
            rest: Opaque::default(),
        }
    }

    /// Declares a value without a type.
    pub fn untyped(name: &str) -> Self {
        Self {
            name: name.into(),
            dtype: None,
            shape: None,
            rest: Opaque::default(),
        }
    }

    /// Declares a tensor whose sizes are all fixed.
    pub fn fixed(name: &str, dtype: DType, shape: &[usize]) -> Self {
        Self::new(name, dtype, shape.iter().map(|&size| Extent::Fixed(size)))
    }

    /// Whether a tensor of this shape can be the value.
    pub fn accepts(&self, shape: &[usize]) -> bool {
        self.shape.as_ref().is_none_or(|declared| {
            let fits = |(extent, &size): (&Extent, &usize)| {
                extent.size().is_none_or(|fixed| fixed == size)
            };
            declared.len() == shape.len() && declared.iter().zip(shape).all(fits)
        })
    }

    /// Refuses a shape that this input cannot have.
    pub fn check_shape(&self, shape: &[usize]) -> Result<()> {
        ensure!(
            self.accepts(shape),
            "'{}' has shape {shape:?}, but the model takes {}",
            self.name,
            self.show_shape()
        );
        Ok(())
    }

    /// Returns the shape as messages show it: `[batch, 784]`.
    pub fn show_shape(&self) -> String {
        let Some(shape) = &self.shape else {
            return "any shape".into();
        };
        format!(
            "[{}]",
            shape
                .iter()
                .map(Extent::to_string)
                .collect::<Vec<_>>()
                .join(", ")
        )
    }
}

/// The declared size of one axis.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Extent {
    /// The size is always this number.
    Fixed(usize),
    /// The size varies, and is the same wherever this name appears.
    Named(String),
    /// Nothing is declared about the size.
    Unknown,
}

impl Extent {
    /// Returns the size, if it is fixed.
    pub fn size(&self) -> Option<usize> {
        if let Self::Fixed(size) = self {
            Some(*size)
        } else {
            None
        }
    }

    /// Returns the size as shape inference takes it from a declaration: known or unknown.
    pub fn dim(&self) -> Dim {
        self.size().into()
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
    /// Returns the value of the initializer with this name.
    pub fn constant(&self, name: &str) -> Option<&Tensor> {
        self.initializers.get(name).map(|stored| &stored.tensor)
    }

    /// Adds an initializer, or replaces the one with this name.
    pub fn set_constant(&mut self, name: &str, tensor: Tensor) {
        self.initializers.insert(name.into(), tensor.into());
    }

    /// Returns the names of the graph's outputs.
    pub fn output_names(&self) -> Vec<&str> {
        self.outputs.iter().map(|info| info.name.as_str()).collect()
    }

    /// Returns the names of this graph's inputs, initializers and node outputs, without those of
    /// its subgraphs.
    pub fn defined_names(&self) -> impl Iterator<Item = &str> {
        let given = self
            .inputs
            .iter()
            .map(|info| &info.name)
            .chain(self.initializers.keys());
        let computed = self.nodes.iter().flat_map(|node| &node.outputs);
        given
            .chain(computed)
            .map(String::as_str)
            .filter(|name| !name.is_empty())
    }

    /// Returns the names that a subgraph takes from the graphs around it.
    pub fn captured_names(&self) -> Vec<&str> {
        let defined: HashSet<&str> = self.defined_names().collect();
        let read = self
            .nodes
            .iter()
            .flat_map(Node::reads)
            .chain(self.output_names());
        read.filter(|name| !defined.contains(name)).collect()
    }

    /// Counts how often each value is read: by nodes, by their subgraphs, and as an output.
    pub fn read_counts(&self) -> HashMap<&str, usize> {
        let mut counts = HashMap::new();
        for name in self
            .nodes
            .iter()
            .flat_map(Node::reads)
            .chain(self.output_names())
        {
            *counts.entry(name).or_default() += 1;
        }
        counts
    }

    /// Drops the declarations of values and constants that a rewrite has removed. `source` is the
    /// graph before that rewrite.
    pub fn drop_stale_declarations(&mut self, source: &Self) {
        let initializers = &self.initializers;
        self.inputs.retain(|info| {
            source.constant(&info.name).is_none() || initializers.contains_key(&info.name)
        });
        let defined: HashSet<String> = self.defined_names().map(str::to_owned).collect();
        self.value_infos.retain(|info| defined.contains(&info.name));
    }

    /// Gives a value another name wherever it appears.
    pub fn rename(&mut self, old: &str, new: &str) {
        self.rename_values(&|name| (name == old).then(|| new.to_owned()));
    }

    /// Replaces each name for which `new_name` returns another, in subgraphs too.
    pub fn rename_values(&mut self, new_name: &impl Fn(&str) -> Option<String>) {
        let renamed = |name: String| new_name(&name).unwrap_or(name);
        for info in self
            .inputs
            .iter_mut()
            .chain(&mut self.outputs)
            .chain(&mut self.value_infos)
        {
            info.name = renamed(std::mem::take(&mut info.name));
        }
        self.initializers = self
            .initializers
            .drain(..)
            .map(|(name, stored)| (renamed(name), stored))
            .collect();
        for node in &mut self.nodes {
            node.rename_values(new_name);
        }
    }

    /// Returns this graph, followed by all the subgraphs inside it, at any depth.
    pub fn with_nested(&self) -> Vec<&Self> {
        let mut graphs = vec![self];
        for subgraph in self.nodes.iter().flat_map(Node::subgraphs) {
            graphs.extend(subgraph.with_nested());
        }
        graphs
    }
}
