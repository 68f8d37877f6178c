//! A node and its attributes.

use super::{Graph, Opaque, Stored};
use crate::tensor::Tensor;

/// One operation of a graph.
///
/// Values are named, as in ONNX. An empty name is an optional input or output that was left out.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Node {
    /// The node's own name, which may be empty.
    pub name: String,
    /// The operator's name, without its domain.
    pub op_type: String,
    /// The operator's domain, which is empty for ONNX's own operators.
    pub domain: String,
    /// Which of several model-local functions with this name the node calls.
    pub overload: String,
    /// The names of the values that the node reads.
    pub inputs: Vec<String>,
    /// The names of the values that the node defines.
    pub outputs: Vec<String>,
    /// The settings of the operator.
    pub attributes: Vec<Attribute>,
    /// The other fields of the ONNX message, such as the doc string, still encoded.
    pub rest: Opaque,
}

/// A named setting of a node, which is fixed before the graph runs.
#[derive(Clone, Debug, PartialEq)]
pub struct Attribute {
    /// The attribute's name.
    pub name: String,
    /// The attribute's value.
    pub value: AttributeValue,
    /// The other fields of the ONNX message, still encoded.
    pub rest: Opaque,
}

/// The value of an attribute.
#[derive(Clone, Debug, PartialEq)]
pub enum AttributeValue {
    /// An integer. ONNX stores booleans this way too.
    Int(i64),
    /// A float.
    Float(f32),
    /// A string.
    Text(String),
    /// A list of integers.
    Ints(Vec<i64>),
    /// A list of floats.
    Floats(Vec<f32>),
    /// A list of strings.
    Texts(Vec<String>),
    /// A tensor.
    Tensor(Stored),
    /// A subgraph, such as a branch of an If.
    Graph(Box<Graph>),
    /// A reference from a function's body to the calling node's attribute of this name.
    Reference(String),
    /// A value that no operator here reads, such as a sparse tensor or a string that is not UTF-8.
    /// It stays encoded in [`Attribute::rest`].
    Other,
}

impl Attribute {
    /// Creates an attribute with this name and value.
    pub fn new(name: &str, value: impl Into<AttributeValue>) -> Self {
        Self {
            name: name.into(),
            value: value.into(),
            rest: Opaque::default(),
        }
    }
}

/// Implements `From<$source>` for [`AttributeValue`] with this variant.
macro_rules! attribute_from {
    ($($source:ty => $variant:ident),*) => {$(
        impl From<$source> for AttributeValue {
            fn from(value: $source) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}
attribute_from!(i64 => Int, i32 => Int, bool => Int, f32 => Float, &str => Text, Vec<i64> => Ints, Vec<f32> => Floats);
attribute_from!(Tensor => Tensor, Graph => Graph);

impl From<usize> for AttributeValue {
    fn from(value: usize) -> Self {
        Self::Int(value as i64)
    }
}

impl From<&[usize]> for AttributeValue {
    fn from(values: &[usize]) -> Self {
        Self::Ints(values.iter().map(|&value| value as i64).collect())
    }
}

/// Splits a kind such as `qat.FakeQuant` into its domain and its operator.
fn split_kind(kind: &str) -> (&str, &str) {
    kind.rsplit_once('.').unwrap_or(("", kind))
}

impl Node {
    /// Creates a node without attributes.
    ///
    /// `kind` is the operator's name, prefixed by its domain if it has one: `Relu`,
    /// `qat.FakeQuant`.
    pub fn new(kind: &str, inputs: &[&str], outputs: &[&str]) -> Self {
        let (domain, op_type) = split_kind(kind);
        let owned = |names: &[&str]| names.iter().map(|&name| name.to_owned()).collect();
        Self {
            op_type: op_type.into(),
            domain: domain.into(),
            inputs: owned(inputs),
            outputs: owned(outputs),
            ..Self::default()
        }
    }

    /// Returns the node with this attribute, in place of any that has the same name.
    #[must_use]
    pub fn with(mut self, name: &str, value: impl Into<AttributeValue>) -> Self {
        self.remove_attribute(name);
        self.attributes.push(Attribute::new(name, value));
        self
    }

    /// Returns the operator's name, prefixed by its domain if it has one, as [`Node::new`] takes
    /// it.
    pub fn kind(&self) -> String {
        if self.domain.is_empty() {
            self.op_type.clone()
        } else {
            format!("{}.{}", self.domain, self.op_type)
        }
    }

    /// Whether the node's operator and domain are this kind.
    pub fn is(&self, kind: &str) -> bool {
        split_kind(kind) == (&self.domain, &self.op_type)
    }

    /// Whether the node is of one of these kinds.
    pub fn is_any(&self, kinds: &[&str]) -> bool {
        kinds.iter().any(|kind| self.is(kind))
    }

    /// Describes the node for a message: by its name, or by its first output if it has no name.
    pub fn describe(&self) -> String {
        match self.outputs.first() {
            Some(output) if self.name.is_empty() => {
                format!("the {} node that makes '{output}'", self.kind())
            }
            _ => format!("{} node '{}'", self.kind(), self.name),
        }
    }

    /// Returns the name of the input at this position, unless it was left out.
    pub fn input(&self, index: usize) -> Option<&str> {
        self.inputs
            .get(index)
            .map(String::as_str)
            .filter(|name| !name.is_empty())
    }

    /// Returns the names of the first `N` inputs.
    ///
    /// # Panics
    ///
    /// Panics if the node has fewer.
    pub fn first_inputs<const N: usize>(&self) -> [&str; N] {
        std::array::from_fn(|index| self.inputs[index].as_str())
    }

    /// Returns the name of the output at this position, unless it was left out.
    pub fn output(&self, index: usize) -> Option<&str> {
        self.outputs
            .get(index)
            .map(String::as_str)
            .filter(|name| !name.is_empty())
    }

    /// Sets the input at this position. Any missing inputs before it are marked as left out.
    pub fn set_input(&mut self, index: usize, name: &str) {
        if self.inputs.len() <= index {
            self.inputs.resize(index + 1, String::new());
        }
        self.inputs[index] = name.into();
    }

    /// Returns the names of the node's inputs, and of the outer values that its subgraphs capture.
    pub fn reads(&self) -> Vec<&str> {
        let mut names: Vec<&str> = self
            .inputs
            .iter()
            .map(String::as_str)
            .filter(|name| !name.is_empty())
            .collect();
        names.extend(self.subgraphs().flat_map(Graph::captured_names));
        names
    }

    /// Returns the graphs among the node's attributes.
    pub fn subgraphs(&self) -> impl Iterator<Item = &Graph> {
        self.attributes
            .iter()
            .filter_map(|attribute| match &attribute.value {
                AttributeValue::Graph(graph) => Some(&**graph),
                _ => None,
            })
    }

    /// Returns the graphs among the node's attributes, to be changed.
    pub fn subgraphs_mut(&mut self) -> impl Iterator<Item = &mut Graph> {
        self.attributes
            .iter_mut()
            .filter_map(|attribute| match &mut attribute.value {
                AttributeValue::Graph(graph) => Some(&mut **graph),
                _ => None,
            })
    }

    /// Renames each input and output for which `new_name` returns a name, in subgraphs too.
    pub fn rename_values(&mut self, new_name: &impl Fn(&str) -> Option<String>) {
        for name in self.inputs.iter_mut().chain(&mut self.outputs) {
            if let Some(new) = new_name(name) {
                *name = new;
            }
        }
        for graph in self.subgraphs_mut() {
            graph.rename_values(new_name);
        }
    }

    /// Returns the value of the attribute with this name.
    pub fn attribute(&self, name: &str) -> Option<&AttributeValue> {
        self.attributes
            .iter()
            .find(|attribute| attribute.name == name)
            .map(|attribute| &attribute.value)
    }

    /// Removes the attribute with this name, and returns its value.
    pub fn remove_attribute(&mut self, name: &str) -> Option<AttributeValue> {
        let position = self
            .attributes
            .iter()
            .position(|attribute| attribute.name == name)?;
        Some(self.attributes.remove(position).value)
    }

    // The getters read an attribute of another type as absent: `operators::check` refuses such
    // nodes beforehand.

    /// Returns the value of an integer attribute.
    pub fn int(&self, name: &str) -> Option<i64> {
        if let AttributeValue::Int(value) = self.attribute(name)? {
            Some(*value)
        } else {
            None
        }
    }

    /// Reads an integer attribute as a boolean, which is false if the attribute is absent.
    pub fn flag(&self, name: &str) -> bool {
        self.int(name).is_some_and(|value| value != 0)
    }

    /// Returns the value of a float attribute.
    pub fn float(&self, name: &str) -> Option<f32> {
        if let AttributeValue::Float(value) = self.attribute(name)? {
            Some(*value)
        } else {
            None
        }
    }

    /// Returns the value of a string attribute.
    pub fn text(&self, name: &str) -> Option<&str> {
        if let AttributeValue::Text(value) = self.attribute(name)? {
            Some(value)
        } else {
            None
        }
    }

    /// Returns the value of an attribute that is a list of integers.
    pub fn ints(&self, name: &str) -> Option<&[i64]> {
        if let AttributeValue::Ints(values) = self.attribute(name)? {
            Some(values)
        } else {
            None
        }
    }

    /// Returns the value of an attribute that is a list of floats.
    pub fn floats(&self, name: &str) -> Option<&[f32]> {
        if let AttributeValue::Floats(values) = self.attribute(name)? {
            Some(values)
        } else {
            None
        }
    }

    /// Returns the value of a tensor attribute.
    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        if let AttributeValue::Tensor(stored) = self.attribute(name)? {
            Some(&stored.tensor)
        } else {
            None
        }
    }

    /// Returns the value of a `Constant` node, in any of its numeric forms.
    pub fn constant_value(&self) -> Option<Tensor> {
        if !self.is("Constant") {
            return None;
        }
        let [attribute] = self.attributes.as_slice() else {
            return None;
        };
        match (attribute.name.as_str(), &attribute.value) {
            ("value", AttributeValue::Tensor(stored)) => Some(stored.tensor.clone()),
            ("value_float", AttributeValue::Float(value)) => Some(Tensor::scalar(*value)),
            ("value_int", AttributeValue::Int(value)) => Some(Tensor::from_i64(&[], vec![*value])),
            ("value_floats", AttributeValue::Floats(values)) => {
                Some(Tensor::from_f32(&[values.len()], values.clone()))
            }
            ("value_ints", AttributeValue::Ints(values)) => Some(Tensor::vector(values)),
            _ => None,
        }
    }
}
