//! Writing new nodes as expressions.

use std::cell::RefCell;
use std::collections::HashMap;

use qat_expr::DType;

use super::{Attribute, AttributeValue, Graph, Names, Node};
use crate::tensor::Tensor;

/// Collects new nodes, which are written as nested expressions.
///
/// Each method adds nodes and returns the name of the value that they compute. Methods take
/// `&self`, so that calls nest. Asking for the same operation twice gives the first result again.
///
/// The order of the calls decides the order and the names of the nodes, and so the bytes of every
/// stored graph.
#[derive(Default)]
pub struct Builder(RefCell<State>);

#[derive(Default)]
struct State {
    nodes: Vec<Node>,
    names: Names,
    /// The prefix of each new name.
    scope: String,
    /// The outputs of each operation so far, by its [`operation_key`].
    known: HashMap<String, Vec<String>>,
}

/// Returns a text that is the same for two operations exactly if they compute the same.
fn operation_key(kind: &str, inputs: &[&str], attributes: &[Attribute], outputs: usize) -> String {
    let mut key = format!("{kind}{inputs:?}{outputs}");
    for Attribute { name, value, .. } in attributes {
        key += &match value {
            // A tensor's `Debug` form leaves out the values of a large one.
            AttributeValue::Tensor(stored) => {
                format!("{name}{:?}{:?}", stored.tensor, stored.tensor.bytes())
            }
            other => format!("{name}{other:?}"),
        };
    }
    key
}

impl Builder {
    /// Creates a builder whose new names do not collide with those of `graph`.
    pub fn beside(graph: &Graph) -> Self {
        Self(RefCell::new(State {
            names: Names::of(graph),
            ..State::default()
        }))
    }

    /// Starts the names of later values with `scope`, so that a reader can tell where they came
    /// from.
    pub fn enter(&self, scope: &str) {
        self.0.borrow_mut().scope = format!("{scope}/");
    }

    /// Takes and returns an unused name, as [`Names::fresh`] does.
    pub fn fresh(&self, stem: &str) -> String {
        self.0.borrow_mut().names.fresh(stem)
    }

    /// Removes and returns the nodes written so far. Later requests do not reuse them, as they may
    /// be placed later.
    pub fn take_nodes(&self) -> Vec<Node> {
        let state = &mut *self.0.borrow_mut();
        state.known.clear();
        std::mem::take(&mut state.nodes)
    }

    /// Calls `write`, and returns its result with the nodes that it wrote. Those are for a subgraph
    /// or another place: they reuse none of the builder's own, and are not among them.
    pub fn apart<T>(&self, write: impl FnOnce() -> T) -> (T, Vec<Node>) {
        let known = std::mem::take(&mut self.0.borrow_mut().known);
        let nodes = self.take_nodes();
        let result = write();
        let written = self.take_nodes();
        let state = &mut *self.0.borrow_mut();
        state.known = known;
        state.nodes = nodes;
        (result, written)
    }

    /// Adds a node as it is.
    pub fn push(&self, node: Node) {
        self.0.borrow_mut().nodes.push(node);
    }

    /// Makes `value` available under `name`, which the caller has made sure is free.
    pub fn define(&self, name: &str, value: &str) {
        self.push(Node::new("Identity", &[value], &[name]));
    }

    /// Adds a node with one output and no attributes. `kind` is as in [`Node::new`].
    pub fn op(&self, kind: &str, inputs: &[&str]) -> String {
        self.op_with(kind, inputs, &[])
    }

    /// Adds a node with one output and these attributes.
    pub fn op_with(
        &self,
        kind: &str,
        inputs: &[&str],
        attributes: &[(&str, AttributeValue)],
    ) -> String {
        let attributes: Vec<_> = attributes
            .iter()
            .map(|(name, value)| Attribute::new(name, value.clone()))
            .collect();
        self.multi(kind, inputs, &attributes, 1).remove(0)
    }

    /// Adds a node with one output and the attributes of the node `like`.
    pub fn op_like(&self, kind: &str, inputs: &[&str], like: &Node) -> String {
        self.multi(kind, inputs, &like.attributes, 1).remove(0)
    }

    /// Adds a copy of `node` that has `x` as its first input, and one output.
    pub fn redo(&self, node: &Node, x: &str) -> String {
        let inputs: Vec<&str> = [x]
            .into_iter()
            .chain(node.inputs[1..].iter().map(String::as_str))
            .collect();
        self.op_like(&node.kind(), &inputs, node)
    }

    /// Adds a node with this number of outputs, and returns their names.
    pub fn multi(
        &self,
        kind: &str,
        inputs: &[&str],
        attributes: &[Attribute],
        outputs: usize,
    ) -> Vec<String> {
        let key = operation_key(kind, inputs, attributes, outputs);
        let state = &mut *self.0.borrow_mut();
        if let Some(names) = state.known.get(&key) {
            return names.clone();
        }
        let mut node = Node {
            attributes: attributes.to_vec(),
            ..Node::new(kind, inputs, &[])
        };
        let stem = format!("{}{}", state.scope, node.op_type);
        let names: Vec<String> = (0..outputs).map(|_| state.names.fresh(&stem)).collect();
        node.outputs = names.clone();
        state.nodes.push(node);
        state.known.insert(key, names.clone());
        names
    }

    /// Adds a Constant node with this value.
    pub fn constant(&self, tensor: Tensor) -> String {
        self.op_with("Constant", &[], &[("value", tensor.into())])
    }

    /// Adds a constant float32 scalar.
    pub fn float(&self, value: f32) -> String {
        self.constant(Tensor::scalar(value))
    }

    /// Adds a constant int64 scalar.
    pub fn int(&self, value: i64) -> String {
        self.constant(Tensor::from_i64(&[], vec![value]))
    }

    /// Adds a constant int64 vector.
    pub fn ints(&self, values: &[i64]) -> String {
        self.constant(Tensor::vector(values))
    }

    /// Adds a constant int64 vector of sizes, axes or positions.
    pub fn indices(&self, values: impl IntoIterator<Item = usize>) -> String {
        self.ints(
            &values
                .into_iter()
                .map(|value| value as i64)
                .collect::<Vec<_>>(),
        )
    }

    /// Computes `a + b`.
    pub fn add(&self, a: &str, b: &str) -> String {
        self.op("Add", &[a, b])
    }

    /// Computes `x + bias`, or returns `x` itself if there is no bias.
    pub fn add_bias(&self, x: &str, bias: Option<&str>) -> String {
        match bias {
            Some(bias) => self.add(x, bias),
            None => x.into(),
        }
    }

    /// Computes `a - b`.
    pub fn sub(&self, a: &str, b: &str) -> String {
        self.op("Sub", &[a, b])
    }

    /// Computes `a * b`, element by element.
    pub fn mul(&self, a: &str, b: &str) -> String {
        self.op("Mul", &[a, b])
    }

    /// Computes `a / b`.
    pub fn div(&self, a: &str, b: &str) -> String {
        self.op("Div", &[a, b])
    }

    /// Multiplies `x` by a number, or returns `x` itself if that is 1.
    pub fn scaled(&self, x: &str, factor: f32) -> String {
        if factor == 1.0 {
            x.into()
        } else {
            self.mul(x, &self.float(factor))
        }
    }

    /// Keeps `x` where `condition` holds, and gives 0 elsewhere.
    pub fn only_where(&self, condition: &str, x: &str) -> String {
        self.op("Where", &[condition, x, &self.float(0.0)])
    }

    /// Converts `x` to another element type.
    pub fn cast(&self, x: &str, to: DType) -> String {
        self.op_with("Cast", &[x], &[("to", to.to_onnx().into())])
    }

    /// Gives the shape of `x`, as an int64 vector.
    pub fn shape(&self, x: &str) -> String {
        self.op("Shape", &[x])
    }

    /// Gives the sizes of the axes from `start` on, up to but without `end` if that is given.
    /// Negative axes count from the last.
    pub fn dims(&self, x: &str, start: i64, end: Option<i64>) -> String {
        let mut attributes = vec![("start", start.into())];
        if let Some(end) = end {
            attributes.push(("end", end.into()));
        }
        self.op_with("Shape", &[x], &attributes)
    }

    /// Gives the size of one axis, as a vector of length 1.
    pub fn dim(&self, x: &str, axis: i64) -> String {
        // An end of 0 would mean the first axis, not the place after the last.
        let end = if axis == -1 { None } else { Some(axis + 1) };
        self.dims(x, axis, end)
    }

    /// Gives the number of elements of `x`, as a float.
    pub fn count(&self, x: &str) -> String {
        self.cast(&self.op("Size", &[x]), DType::Float32)
    }

    /// Gives the integers from 0 up to but without `limit`, which has one element.
    pub fn range(&self, limit: &str) -> String {
        self.op(
            "Range",
            &[
                &self.int(0),
                &self.reshape(limit, &self.ints(&[])),
                &self.int(1),
            ],
        )
    }

    /// Gives a tensor of this shape, with the one element of `value` everywhere.
    pub fn filled(&self, shape: &str, value: Tensor) -> String {
        self.op_with(
            "ConstantOfShape",
            &[shape],
            &[("value", value.reshaped(&[1]).into())],
        )
    }

    /// Gives float32 zeros of this shape.
    pub fn zeros(&self, shape: &str) -> String {
        self.filled(shape, Tensor::scalar(0.0))
    }

    /// Reshapes `x`. A 0 in `shape` is a size, not a copy of the input's.
    pub fn reshape(&self, x: &str, shape: &str) -> String {
        self.op_with("Reshape", &[x, shape], &[("allowzero", 1.into())])
    }

    /// Reshapes `x` to the shape that these vectors make when they are joined.
    pub fn reshape_to(&self, x: &str, pieces: &[&str]) -> String {
        self.reshape(x, &self.concat(pieces, 0))
    }

    /// Inserts an axis of size 1 at each of these positions of the result.
    pub fn unsqueeze(&self, x: &str, axes: &[i64]) -> String {
        if axes.is_empty() {
            x.into()
        } else {
            self.op("Unsqueeze", &[x, &self.ints(axes)])
        }
    }

    /// Reorders the axes of `x`: axis `i` of the result is its axis `permutation[i]`.
    pub fn transpose(&self, x: &str, permutation: &[usize]) -> String {
        self.op_with("Transpose", &[x], &[("perm", permutation.into())])
    }

    /// Exchanges two axes of a tensor of this rank.
    pub fn swap_axes(&self, x: &str, rank: usize, first: usize, second: usize) -> String {
        let mut permutation: Vec<usize> = (0..rank).collect();
        permutation.swap(first, second);
        if first == second {
            x.into()
        } else {
            self.transpose(x, &permutation)
        }
    }

    /// Moves one axis of a tensor of this rank to another position, and keeps the order of the rest.
    pub fn move_axis(&self, x: &str, rank: usize, from: usize, to: usize) -> String {
        let mut permutation: Vec<usize> = (0..rank).filter(|&axis| axis != from).collect();
        permutation.insert(to, from);
        if from == to {
            x.into()
        } else {
            self.transpose(x, &permutation)
        }
    }

    /// Joins tensors along an axis. A single one is returned as it is.
    pub fn concat(&self, parts: &[&str], axis: i64) -> String {
        if let [only] = parts {
            (*only).into()
        } else {
            self.op_with("Concat", parts, &[("axis", axis.into())])
        }
    }

    /// Joins tensors as [`Builder::concat`] does, for a list of owned names.
    pub fn concat_all(&self, parts: &[String], axis: i64) -> String {
        let parts: Vec<&str> = parts.iter().map(String::as_str).collect();
        self.concat(&parts, axis)
    }

    /// Picks the slices of `x` at these indices along an axis.
    pub fn gather(&self, x: &str, indices: &str, axis: i64) -> String {
        self.op_with("Gather", &[x, indices], &[("axis", axis.into())])
    }

    /// Applies a reduction such as `ReduceSum` over `axes`, or over all if there are none. With
    /// `keep_dims`, the reduced axes stay, with size 1.
    pub fn reduce(&self, kind: &str, x: &str, axes: &[i64], keep_dims: bool) -> String {
        self.op_with(
            kind,
            &[x, &self.ints(axes)],
            &[("keepdims", keep_dims.into())],
        )
    }

    /// Sums all elements of `x` to a scalar.
    pub fn sum_all(&self, x: &str) -> String {
        self.reduce("ReduceSum", x, &[], false)
    }

    /// Undoes broadcasting: sums `x` over the axes along which `like` was stretched.
    pub fn sum_like(&self, x: &str, like: &str) -> String {
        self.op("qat.SumToShape", &[x, &self.shape(like)])
    }
}
