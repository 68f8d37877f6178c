//! Tapes: lists of tensors that a loop or a branch records, for the backward pass or for a
//! measurement. Unlike the rows of a scan output, the entries may differ in size.
//!
//! The [`Fact`] of a tape is one that holds for each entry. Other engines see an ONNX sequence.

use anyhow::{Context, Result, bail, ensure};
use qat_expr::Dim::{Known, Unknown};
use qat_expr::{DType, show_dims};

use super::Declared::{self, Int, Ints};
use super::Operator;
use super::slice::concatenated;
use crate::fact::Fact;
use crate::graph::{AttributeValue, Builder, Node};
use crate::tensor::Tensor;

/// Makes an empty tape.
pub const NEW: &str = "qat.NewTape";
/// Takes a tape and a tensor, and gives the tape with that tensor at its end.
pub const RECORD: &str = "qat.Record";
/// Takes a tape and a position, and gives that entry.
pub const READ: &str = "qat.ReadTape";
/// Gives all entries of a tape as one tensor, as [`joined`] does.
pub const JOIN: &str = "qat.JoinTape";
/// All the operators on tapes.
pub const KINDS: [&str; 4] = [NEW, RECORD, READ, JOIN];

/// The type and the shape of the entries, with -1 for a size that varies. A join may also reverse.
const ATTRIBUTES: &[Declared] = &[Int("dtype"), Ints("shape"), Int("reverse")];

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    Operator::new(NEW, 0..=0, |ctx| Ok(vec![entry_fact(ctx.node)?]))
        .attributes(ATTRIBUTES.split_at(2).0)
        .sized_by_running()
        .zero_gradient()
        .body(|node, b| {
            let dtype = entry_fact(node)?.dtype.to_onnx();
            Ok(vec![b.op_with(
                "SequenceEmpty",
                &[],
                &[("dtype", dtype.into())],
            )])
        }),
    Operator::new(RECORD, 2..=2, |ctx| {
        Ok(vec![ctx.input(0).either(ctx.input(1))?])
    })
    .sized_by_running()
    .zero_gradient()
    .body(|node, b| Ok(vec![b.op("SequenceInsert", &node.first_inputs::<2>())])),
    Operator::new(READ, 2..=2, |ctx| Ok(vec![ctx.input(0).like()]))
        .sized_by_running()
        .body(|node, b| Ok(vec![b.op("SequenceAt", &node.first_inputs::<2>())])),
    Operator::new(JOIN, 1..=1, |ctx| Ok(vec![joined_fact(ctx.input(0))]))
        .attributes(ATTRIBUTES)
        .sized_by_running()
        .zero_gradient()
        .body(|node, b| {
            ensure!(!node.flag("reverse"), "only a measurement reverses a tape");
            let is_stacked = is_stacked(&entry_fact(node)?);
            let attributes = [("axis", 0.into()), ("new_axis", is_stacked.into())];
            Ok(vec![b.op_with(
                "ConcatFromSequence",
                &[&node.inputs[0]],
                &attributes,
            )])
        }),
];

/// Writes an empty tape for entries like this one. No two calls give the same tape.
pub fn write_new(b: &Builder, entry: &Fact) -> String {
    let name = b.fresh("tape");
    b.push(with_entry_fact(Node::new(NEW, &[], &[&name]), entry));
    name
}

/// Returns the node that joins a tape of entries like this one, under the name `output`.
pub fn join_node(tape: &str, entry: &Fact, output: &str) -> Node {
    with_entry_fact(Node::new(JOIN, &[tape], &[output]), entry)
}

fn with_entry_fact(node: Node, entry: &Fact) -> Node {
    let sizes = entry
        .shape
        .iter()
        .map(|size| size.known().map_or(-1, |size| size as i64));
    node.with("dtype", entry.dtype.to_onnx())
        .with("shape", AttributeValue::Ints(sizes.collect()))
}

/// Reads the type and the shape of a tape's entries from a node's attributes.
fn entry_fact(node: &Node) -> Result<Fact> {
    let dtype = node
        .int("dtype")
        .context("it lacks the attribute 'dtype'")?;
    let sizes = node.ints("shape").unwrap_or_default().iter();
    Ok(Fact::new(
        DType::from_onnx(dtype),
        sizes.map(|&size| usize::try_from(size).ok().into()),
    ))
}

/// Whether entries like this one are joined along a new axis. A vector of a fixed length is more
/// likely to hold channels than samples.
fn is_stacked(entry: &Fact) -> bool {
    matches!(entry.shape[..], [] | [Known(_)])
}

/// Returns the fact of a joined tape, from that of its entries.
pub fn joined_fact(entry: &Fact) -> Fact {
    let rest = entry
        .shape
        .iter()
        .skip(usize::from(!is_stacked(entry)))
        .copied();
    entry.with_shape([Unknown].into_iter().chain(rest))
}

/// Stacks one or more tensors along a new first axis, and refuses them unless they have one shape.
pub fn stacked(rows: &[Tensor]) -> Result<Tensor> {
    let first = rows[0].shape();
    if let Some(other) = rows.iter().find(|row| row.shape() != first) {
        bail!(
            "the shapes {first:?} and {:?} cannot be stacked",
            other.shape()
        );
    }
    let shape = [&[1], first].concat();
    let rows: Vec<Tensor> = rows.iter().map(|row| row.reshaped(&shape)).collect();
    Ok(concatenated(&rows, 0))
}

/// Joins the entries of a tape along their first axis, as if they were more samples.
///
/// Entries that grow along another axis, as a decoder's cache does, are joined along that one. If
/// two axes vary, the entries that fit the last one stand for all.
pub fn joined(node: &Node, mut entries: Vec<Tensor>) -> Result<Tensor> {
    let fact = entry_fact(node)?;
    entries.retain(|entry| !entry.is_empty());
    if node.flag("reverse") {
        entries.reverse();
    }
    let Some(last) = entries.last().cloned() else {
        let mut shape = Vec::from_iter(
            joined_fact(&fact)
                .shape
                .iter()
                .map(|size| size.known().unwrap_or(1)),
        );
        shape[0] = 0;
        return Ok(Tensor::zeros(fact.dtype, &shape));
    };
    ensure!(
        entries
            .iter()
            .all(|entry| entry.shape().len() == fact.rank()),
        "its entries do not all have the shape {}",
        show_dims(&fact.shape)
    );
    if is_stacked(&fact) {
        return stacked(&entries);
    }
    let differs = |entry: &Tensor, axis: usize| entry.shape()[axis] != last.shape()[axis];
    let varies = |&axis: &usize| entries.iter().any(|entry| differs(entry, axis));
    let axis = (0..fact.rank()).find(varies).unwrap_or(0);
    entries.retain(|entry| (0..fact.rank()).all(|other| other == axis || !differs(entry, other)));
    Ok(concatenated(&entries, axis))
}
