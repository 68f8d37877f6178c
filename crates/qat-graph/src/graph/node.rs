//! A node and its attributes.

use super::{Graph, Opaque, Stored};
use crate::Tensor;

/// Values are named, as in ONNX. An empty name is an optional input or output that was left out.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Node {
    pub name: String,
    pub op_type: String,
    pub domain: String,
    /// Which of several model-local functions with this name the node calls.
    pub overload: String,
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
    pub attributes: Vec<Attribute>,
    pub rest: Opaque,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Attribute {
    pub name: String,
    pub value: AttributeValue,
    pub rest: Opaque,
}

#[derive(Clone, Debug, PartialEq)]
pub enum AttributeValue {
    Int(i64),
    Float(f32),
    Text(String),
    Ints(Vec<i64>),
    Floats(Vec<f32>),
    Texts(Vec<String>),
    Tensor(Stored),
    Graph(Box<Graph>),
    /// In a function body, the calling node's attribute of this name.
    Reference(String),
    /// A kind that no operator here reads. It stays in [`Attribute::rest`].
    Other,
}

impl Attribute {
    pub fn new(name: &str, value: impl Into<AttributeValue>) -> Self {
        Self { name: name.into(), value: value.into(), rest: Opaque::default() }
    }
}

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

fn split_kind(kind: &str) -> (&str, &str) {
    kind.rsplit_once('.').unwrap_or(("", kind))
}

impl Node {
    /// `kind` is the operator, behind its domain if it has one: `Relu`, `qat.FakeQuant`.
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

    #[must_use]
    pub fn with(mut self, name: &str, value: impl Into<AttributeValue>) -> Self {
        self.remove_attribute(name);
        self.attributes.push(Attribute::new(name, value));
        self
    }

    pub fn kind(&self) -> String {
        if self.domain.is_empty() { self.op_type.clone() } else { format!("{}.{}", self.domain, self.op_type) }
    }

    pub fn is(&self, kind: &str) -> bool {
        split_kind(kind) == (&self.domain, &self.op_type)
    }

    pub fn is_any(&self, kinds: &[&str]) -> bool {
        kinds.iter().any(|kind| self.is(kind))
    }

    /// How messages name the node.
    pub fn describe(&self) -> String {
        match self.outputs.first() {
            Some(output) if self.name.is_empty() => format!("the {} node that makes '{output}'", self.kind()),
            _ => format!("{} node '{}'", self.kind(), self.name),
        }
    }

    pub fn input(&self, index: usize) -> Option<&str> {
        self.inputs.get(index).map(String::as_str).filter(|name| !name.is_empty())
    }

    pub fn output(&self, index: usize) -> Option<&str> {
        self.outputs.get(index).map(String::as_str).filter(|name| !name.is_empty())
    }

    pub fn set_input(&mut self, index: usize, name: &str) {
        if self.inputs.len() <= index {
            self.inputs.resize(index + 1, String::new());
        }
        self.inputs[index] = name.into();
    }

    /// Every name that the node reads, also from inside its subgraphs.
    pub fn reads(&self) -> Vec<&str> {
        let mut names: Vec<&str> = self.inputs.iter().map(String::as_str).filter(|name| !name.is_empty()).collect();
        names.extend(self.subgraphs().flat_map(Graph::captured_names));
        names
    }

    pub fn subgraphs(&self) -> impl Iterator<Item = &Graph> {
        self.attributes.iter().filter_map(|attribute| match &attribute.value {
            AttributeValue::Graph(graph) => Some(&**graph),
            _ => None,
        })
    }

    pub fn subgraphs_mut(&mut self) -> impl Iterator<Item = &mut Graph> {
        self.attributes.iter_mut().filter_map(|attribute| match &mut attribute.value {
            AttributeValue::Graph(graph) => Some(&mut **graph),
            _ => None,
        })
    }

    /// Replaces each name that `new_name` has another for, in subgraphs too.
    pub fn rename_values(&mut self, new_name: &impl Fn(&str) -> Option<String>) {
        for name in self.inputs.iter_mut().chain(&mut self.outputs) {
            if let Some(new) = new_name(name) {
                *name = new;
            }
        }
        self.subgraphs_mut().for_each(|graph| graph.rename_values(new_name));
    }

    pub fn attribute(&self, name: &str) -> Option<&AttributeValue> {
        self.attributes.iter().find(|attribute| attribute.name == name).map(|attribute| &attribute.value)
    }

    pub fn remove_attribute(&mut self, name: &str) -> Option<AttributeValue> {
        let position = self.attributes.iter().position(|attribute| attribute.name == name)?;
        Some(self.attributes.remove(position).value)
    }

    // The getters read an attribute of another type as absent: `operators::check` refuses such nodes beforehand.

    pub fn int(&self, name: &str) -> Option<i64> {
        if let AttributeValue::Int(value) = self.attribute(name)? { Some(*value) } else { None }
    }

    /// An integer attribute that is a switch, off by default.
    pub fn flag(&self, name: &str) -> bool {
        self.int(name).is_some_and(|value| value != 0)
    }

    pub fn float(&self, name: &str) -> Option<f32> {
        if let AttributeValue::Float(value) = self.attribute(name)? { Some(*value) } else { None }
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        if let AttributeValue::Text(value) = self.attribute(name)? { Some(value) } else { None }
    }

    pub fn ints(&self, name: &str) -> Option<&[i64]> {
        if let AttributeValue::Ints(values) = self.attribute(name)? { Some(values) } else { None }
    }

    pub fn floats(&self, name: &str) -> Option<&[f32]> {
        if let AttributeValue::Floats(values) = self.attribute(name)? { Some(values) } else { None }
    }

    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        if let AttributeValue::Tensor(stored) = self.attribute(name)? { Some(&stored.tensor) } else { None }
    }

    /// The value of a `Constant` node, in any of its numeric forms.
    pub fn constant_value(&self) -> Option<Tensor> {
        let [attribute] = self.attributes.as_slice() else { return None };
        match (self.is("Constant"), attribute.name.as_str(), &attribute.value) {
            (true, "value", AttributeValue::Tensor(stored)) => Some(stored.tensor.clone()),
            (true, "value_float", AttributeValue::Float(value)) => Some(Tensor::scalar(*value)),
            (true, "value_int", AttributeValue::Int(value)) => Some(Tensor::from_i64(&[], vec![*value])),
            (true, "value_floats", AttributeValue::Floats(all)) => Some(Tensor::from_f32(&[all.len()], all.clone())),
            (true, "value_ints", AttributeValue::Ints(values)) => Some(Tensor::vector(values)),
            _ => None,
        }
    }
}
