//! Writing new nodes as expressions.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};

use super::{Attribute, AttributeValue, Graph, Node};
use crate::{DType, Tensor};

/// Hands out names that nothing in a graph uses.
#[derive(Clone, Default)]
pub struct Names {
    taken: HashSet<String>,
    /// The last suffix tried for each stem, so that a much-used stem is not searched from the start.
    suffixes: HashMap<String, usize>,
}

impl Names {
    pub fn of(graph: &Graph) -> Self {
        let mut names = Self::default();
        for graph in graph.with_nested() {
            names.taken.extend(graph.defined_names().map(str::to_owned));
            names.taken.extend(graph.value_infos.iter().map(|info| info.name.clone()));
            names.taken.extend(graph.nodes.iter().map(|node| node.name.clone()));
        }
        names
    }

    /// `stem` if it is free, or else `stem_2`, `stem_3` and so on.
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

/// Collects nodes. Each method returns the name of a value, and takes `&self` so that calls nest.
/// Asking for the same operation twice gives the first result again.
#[derive(Default)]
pub struct Builder(RefCell<State>);

#[derive(Default)]
struct State {
    nodes: Vec<Node>,
    names: Names,
    scope: String,
    known: HashMap<String, Vec<String>>,
}

impl Builder {
    /// A builder whose new names do not collide with those of `graph`.
    pub fn beside(graph: &Graph) -> Self {
        Self(RefCell::new(State { names: Names::of(graph), ..State::default() }))
    }

    /// Starts the names of later values with `scope`, so that a reader can tell where they came from.
    pub fn enter(&self, scope: &str) {
        self.0.borrow_mut().scope = format!("{scope}/");
    }

    pub fn fresh(&self, stem: &str) -> String {
        self.0.borrow_mut().names.fresh(stem)
    }

    /// Removes and returns the nodes written so far. Later requests do not reuse them, as they may be placed later.
    pub fn take_nodes(&self) -> Vec<Node> {
        let state = &mut *self.0.borrow_mut();
        state.known.clear();
        std::mem::take(&mut state.nodes)
    }

    /// Adds a node as it is.
    pub fn push(&self, node: Node) {
        self.0.borrow_mut().nodes.push(node);
    }

    /// Makes `value` available under `name`, which the caller has made sure is free.
    pub fn define(&self, name: &str, value: &str) {
        self.push(Node::new("Identity", &[value], &[name]));
    }

    pub fn op(&self, kind: &str, inputs: &[&str]) -> String {
        self.op_with(kind, inputs, &[])
    }

    pub fn op_with(&self, kind: &str, inputs: &[&str], attributes: &[(&str, AttributeValue)]) -> String {
        let attributes: Vec<_> = attributes.iter().map(|(name, value)| Attribute::new(name, value.clone())).collect();
        self.multi(kind, inputs, &attributes, 1).remove(0)
    }

    /// An operation with the attributes of another node.
    pub fn op_like(&self, kind: &str, inputs: &[&str], like: &Node) -> String {
        self.multi(kind, inputs, &like.attributes, 1).remove(0)
    }

    /// What `node` does, with `x` as its first input.
    pub fn redo(&self, node: &Node, x: &str) -> String {
        let inputs: Vec<&str> = [x].into_iter().chain(node.inputs[1..].iter().map(String::as_str)).collect();
        self.op_like(&node.kind(), &inputs, node)
    }

    /// An operation with any number of outputs.
    pub fn multi(&self, kind: &str, inputs: &[&str], attributes: &[Attribute], outputs: usize) -> Vec<String> {
        let mut key = format!("{kind}{inputs:?}{outputs}");
        for Attribute { name, value, .. } in attributes {
            key += &match value {
                AttributeValue::Tensor(stored) => format!("{name}{:?}{:?}", stored.tensor, stored.tensor.bytes()),
                other => format!("{name}{other:?}"),
            };
        }
        let state = &mut *self.0.borrow_mut();
        let made = state.known.entry(key).or_insert_with(|| {
            let mut node = Node { attributes: attributes.to_vec(), ..Node::new(kind, inputs, &[]) };
            let stem = format!("{}{}", state.scope, node.op_type);
            node.outputs = (0..outputs).map(|_| state.names.fresh(&stem)).collect();
            state.nodes.push(node.clone());
            node.outputs
        });
        made.clone()
    }

    pub fn constant(&self, tensor: Tensor) -> String {
        self.op_with("Constant", &[], &[("value", tensor.into())])
    }

    pub fn float(&self, value: f32) -> String {
        self.constant(Tensor::scalar(value))
    }

    pub fn int(&self, value: i64) -> String {
        self.constant(Tensor::from_i64(&[], vec![value]))
    }

    pub fn ints(&self, values: &[i64]) -> String {
        self.constant(Tensor::vector(values))
    }

    pub fn indices(&self, values: impl IntoIterator<Item = usize>) -> String {
        self.ints(&values.into_iter().map(|value| value as i64).collect::<Vec<_>>())
    }

    pub fn add(&self, a: &str, b: &str) -> String {
        self.op("Add", &[a, b])
    }

    pub fn sub(&self, a: &str, b: &str) -> String {
        self.op("Sub", &[a, b])
    }

    pub fn mul(&self, a: &str, b: &str) -> String {
        self.op("Mul", &[a, b])
    }

    pub fn div(&self, a: &str, b: &str) -> String {
        self.op("Div", &[a, b])
    }

    /// `x` times a number; `x` itself for 1.
    pub fn scaled(&self, x: &str, factor: f32) -> String {
        if factor == 1.0 { x.into() } else { self.mul(x, &self.float(factor)) }
    }

    /// `x` where `condition` holds, and 0 elsewhere.
    pub fn only_where(&self, condition: &str, x: &str) -> String {
        self.op("Where", &[condition, x, &self.float(0.0)])
    }

    pub fn cast(&self, x: &str, to: DType) -> String {
        self.op_with("Cast", &[x], &[("to", to.to_onnx().into())])
    }

    pub fn shape(&self, x: &str) -> String {
        self.op("Shape", &[x])
    }

    /// The sizes of the axes from `start` on, up to `end` if it is given. Negative axes count from the last.
    pub fn dims(&self, x: &str, start: i64, end: Option<i64>) -> String {
        let mut attributes = vec![("start", start.into())];
        attributes.extend(end.map(|end| ("end", end.into())));
        self.op_with("Shape", &[x], &attributes)
    }

    /// The size of one axis, as a vector of length 1.
    pub fn dim(&self, x: &str, axis: i64) -> String {
        self.dims(x, axis, (axis != -1).then_some(axis + 1))
    }

    /// The number of elements, as a float.
    pub fn count(&self, x: &str) -> String {
        self.cast(&self.op("Size", &[x]), DType::Float32)
    }

    /// The integers below `limit`, which has one element.
    pub fn range(&self, limit: &str) -> String {
        self.op("Range", &[&self.int(0), &self.reshape(limit, &self.ints(&[])), &self.int(1)])
    }

    /// A tensor of this shape, with the one element of `value` everywhere.
    pub fn filled(&self, shape: &str, value: Tensor) -> String {
        self.op_with("ConstantOfShape", &[shape], &[("value", value.reshaped(&[1]).into())])
    }

    pub fn zeros(&self, shape: &str) -> String {
        self.filled(shape, Tensor::scalar(0.0))
    }

    /// A 0 in `shape` is a size, not a copy of the input's.
    pub fn reshape(&self, x: &str, shape: &str) -> String {
        self.op_with("Reshape", &[x, shape], &[("allowzero", 1.into())])
    }

    /// Reshapes to these pieces of a shape, joined.
    pub fn reshape_to(&self, x: &str, pieces: &[&str]) -> String {
        self.reshape(x, &self.concat(pieces, 0))
    }

    pub fn unsqueeze(&self, x: &str, axes: &[i64]) -> String {
        if axes.is_empty() { x.into() } else { self.op("Unsqueeze", &[x, &self.ints(axes)]) }
    }

    pub fn transpose(&self, x: &str, permutation: &[usize]) -> String {
        self.op_with("Transpose", &[x], &[("perm", permutation.into())])
    }

    /// Exchanges two axes of a tensor of this rank.
    pub fn swap_axes(&self, x: &str, rank: usize, first: usize, second: usize) -> String {
        let mut permutation: Vec<usize> = (0..rank).collect();
        permutation.swap(first, second);
        if first == second { x.into() } else { self.transpose(x, &permutation) }
    }

    pub fn concat(&self, parts: &[&str], axis: i64) -> String {
        if let [only] = parts { (*only).into() } else { self.op_with("Concat", parts, &[("axis", axis.into())]) }
    }

    pub fn gather(&self, x: &str, indices: &str, axis: i64) -> String {
        self.op_with("Gather", &[x, indices], &[("axis", axis.into())])
    }

    /// Reduces over `axes`, or over all if there are none.
    pub fn reduce(&self, kind: &str, x: &str, axes: &[i64], keep_dims: bool) -> String {
        self.op_with(kind, &[x, &self.ints(axes)], &[("keepdims", keep_dims.into())])
    }

    pub fn sum_all(&self, x: &str) -> String {
        self.reduce("ReduceSum", x, &[], false)
    }

    /// Undoes broadcasting: sums `x` over the axes along which `like` was stretched.
    pub fn sum_like(&self, x: &str, like: &str) -> String {
        self.op("qat.SumToShape", &[x, &self.shape(like)])
    }
}
