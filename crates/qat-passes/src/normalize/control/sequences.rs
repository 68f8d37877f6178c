//! Follows each sequence through the graph, and writes its uses in terms of the tensors that it holds.

use anyhow::{Context, Result, bail, ensure};
use qat_graph::operators::slice::slice_axis;
use qat_graph::{DType, Node, normalize_axis};

use super::Flattener;
use crate::control::State;

/// The most elements of a sequence that is taken apart into a tensor for each.
const MAX_LENGTH: usize = 4096;

/// A sequence, as the runs of elements that it is made of.
#[derive(Clone, Default)]
pub struct Sequence(Vec<Run>);

/// Some elements of a sequence that follow each other.
#[derive(Clone, PartialEq)]
enum Run {
    /// This tensor.
    One(String),
    /// The rows of this tensor.
    Rows(String),
    /// The slices of a tensor along an axis, between the bounds in two vectors.
    Slices {
        tensor: String,
        axis: usize,
        starts: String,
        ends: String,
    },
    /// All that a loop's state with this name held at the start of the iteration.
    Earlier(String),
}

impl Sequence {
    /// Returns the sequence of these tensors.
    pub fn of(tensors: Vec<String>) -> Self {
        Self(tensors.into_iter().map(Run::One).collect())
    }

    /// Returns the tensors that the elements come from.
    pub fn sources(&self) -> impl Iterator<Item = String> {
        self.0.iter().filter_map(|run| match run {
            Run::One(tensor) | Run::Rows(tensor) | Run::Slices { tensor, .. } => {
                Some(tensor.clone())
            }
            Run::Earlier(_) => None,
        })
    }
}

fn read_in_loop(state: &str) -> anyhow::Error {
    anyhow::anyhow!("a loop that changes the sequence '{state}' may only append to it")
}

impl Flattener<'_> {
    /// Adds what stands for a node that makes or reads a sequence.
    pub(super) fn add_sequence_node(&mut self, node: &Node) -> Result<()> {
        let output = &node.outputs[0];
        if node.is_any(&["SequenceAt", "SequenceLength", "ConcatFromSequence"]) {
            let runs = self.runs(&node.inputs[0])?;
            let result = match node.op_type.as_str() {
                "SequenceAt" => self.element(&runs, &node.inputs[1])?,
                "SequenceLength" => self.length(&runs)?,
                _ => {
                    let axis = node.int("axis").context("it lacks the attribute 'axis'")?;
                    self.concatenate(&runs, axis, node.flag("new_axis"))?
                }
            };
            return self.write(|b| b.define(output, &result));
        }
        let sequence = match node.op_type.as_str() {
            "SequenceEmpty" => Sequence::default(),
            "SequenceConstruct" => Sequence::of(node.inputs.clone()),
            "SplitToSequence" => Sequence(vec![self.split(node)?]),
            "SequenceInsert" | "SequenceErase" => self.edited(node)?,
            _ => Sequence(self.runs(&node.inputs[0])?),
        };
        self.sequences.insert(output.clone(), sequence);
        Ok(())
    }

    /// Returns the elements of a sequence, or else the tensor with this name alone.
    pub(super) fn tensors_of(&mut self, name: &str) -> Result<Vec<String>> {
        match self.sequences.get(name) {
            Some(sequence) => self.elements(&sequence.0.clone()),
            None => Ok(vec![name.into()]),
        }
    }

    /// Defines a loop's state that is a sequence, as the body sees it.
    pub(super) fn carry_sequence(&mut self, state: &State, stays_the_same: bool) {
        let name = &state.current.name;
        let sequence = if stays_the_same {
            self.sequences[&state.initial].clone()
        } else {
            Sequence(vec![Run::Earlier(name.clone())])
        };
        self.sequences.insert(name.clone(), sequence);
    }

    /// Returns a stack of the elements that an iteration appends to a state, if it appends any.
    pub(super) fn appended_in_iteration(&mut self, state: &State) -> Result<Option<String>> {
        let before = self.runs(&state.current.name)?;
        let after = self.runs(&state.next.name)?;
        match after.strip_prefix(&before[..]) {
            Some([]) => Ok(None),
            Some(appended) => self.concatenate(appended, 0, true).map(Some),
            None => Err(read_in_loop(&state.current.name)),
        }
    }

    /// Defines a state's sequence after the loop. `stacks` holds what each iteration has appended.
    pub(super) fn finish_sequence(&mut self, state: &State, stacks: Option<String>) -> Result<()> {
        let mut runs = self.runs(&state.initial)?;
        if let Some(stacks) = stacks {
            runs.push(Run::Rows(self.concatenate(
                &[Run::Rows(stacks)],
                0,
                false,
            )?));
        }
        self.sequences.insert(state.last.clone(), Sequence(runs));
        Ok(())
    }

    fn runs(&self, name: &str) -> Result<Vec<Run>> {
        let sequence = self.sequences.get(name);
        Ok(sequence
            .with_context(|| format!("'{name}' is no sequence that the graph makes"))?
            .0
            .clone())
    }

    /// Returns the elements that a SplitToSequence makes.
    fn split(&mut self, node: &Node) -> Result<Run> {
        let tensor = &node.inputs[0];
        let rank = self.fact(tensor)?.rank();
        let axis = normalize_axis(node.int("axis").unwrap_or(0), rank)?;
        let Some(sizes) = node.input(1) else {
            return self.write(|b| {
                let rows = b.move_axis(tensor, rank, axis, 0);
                match node.int("keepdims") {
                    Some(0) => Run::Rows(rows),
                    _ => Run::Rows(b.unsqueeze(&rows, &[axis as i64 + 1])),
                }
            });
        };
        let is_one_size = self.fact(sizes)?.rank() == 0;
        self.write(|b| {
            let sizes = b.cast(sizes, DType::Int64);
            let starts = if is_one_size {
                let total = b.gather(&b.shape(tensor), &b.int(axis as i64), 0);
                b.op("Range", &[&b.int(0), &total, &sizes])
            } else {
                b.op_with("CumSum", &[&sizes, &b.int(0)], &[("exclusive", 1.into())])
            };
            Run::Slices {
                tensor: tensor.clone(),
                axis,
                ends: b.add(&starts, &sizes),
                starts,
            }
        })
    }

    /// Returns the sequence after a SequenceInsert or a SequenceErase.
    fn edited(&mut self, node: &Node) -> Result<Sequence> {
        let mut runs = self.runs(&node.inputs[0])?;
        let inserted = node.is("SequenceInsert").then(|| node.inputs[1].clone());
        let position = node.input(1 + usize::from(inserted.is_some()));
        if let (Some(tensor), None) = (&inserted, position) {
            runs.push(Run::One(tensor.clone()));
            return Ok(Sequence(runs));
        }
        let position = match position {
            Some(name) => self.position(name).with_context(|| {
                format!("its position '{name}' must follow from constants and fixed sizes")
            })?,
            None => -1,
        };
        let mut tensors = self.elements(&runs)?;
        match inserted {
            Some(tensor) if position == tensors.len() as i64 => tensors.push(tensor),
            Some(tensor) => tensors.insert(index(position, tensors.len())?, tensor),
            None => drop(tensors.remove(index(position, tensors.len())?)),
        }
        Ok(Sequence::of(tensors))
    }

    /// Returns the value of a position, if it is known.
    fn position(&self, name: &str) -> Option<i64> {
        self.facts.value(name)?.to_i64().first().copied()
    }

    /// Writes the number of elements.
    fn length(&mut self, runs: &[Run]) -> Result<String> {
        self.write(|b| {
            runs.iter().try_fold(b.int(0), |total, run| {
                let count = match run {
                    Run::One(_) => b.int(1),
                    Run::Rows(rows) | Run::Slices { starts: rows, .. } => {
                        b.gather(&b.shape(rows), &b.int(0), 0)
                    }
                    Run::Earlier(state) => return Err(read_in_loop(state)),
                };
                Ok(b.add(&total, &count))
            })
        })?
    }

    /// Writes the element at a position, which may depend on the data.
    fn element(&mut self, runs: &[Run], position: &str) -> Result<String> {
        if let [
            Run::Slices {
                tensor,
                axis,
                starts,
                ends,
            },
        ] = runs
        {
            return self.write(|b| {
                let position = b.reshape(position, &b.ints(&[1]));
                let [start, end] = [starts, ends].map(|bounds| b.gather(bounds, &position, 0));
                slice_axis(b, tensor, *axis as i64, &start, &end)
            });
        }
        if let Some(known) = self.position(position)
            && !runs.iter().any(|run| matches!(run, Run::Rows(_)))
        {
            let mut tensors = self.elements(runs)?;
            return Ok(tensors.swap_remove(index(known, tensors.len())?));
        }
        let rows = self.concatenate(runs, 0, true)?;
        self.write(|b| b.gather(&rows, &b.reshape(position, &b.ints(&[])), 0))
    }

    /// Writes each element as a tensor of its own. Their number must be known.
    fn elements(&mut self, runs: &[Run]) -> Result<Vec<String>> {
        let mut tensors = Vec::new();
        for run in runs {
            let rows = match run {
                Run::One(tensor) => {
                    tensors.push(tensor.clone());
                    continue;
                }
                Run::Rows(rows) | Run::Slices { starts: rows, .. } => rows,
                Run::Earlier(state) => return Err(read_in_loop(state)),
            };
            let count = self.fact(rows)?.shape.first().and_then(|size| size.known());
            let count =
                count.context("the length of its sequence must be the same for all inputs")?;
            ensure!(
                count <= MAX_LENGTH,
                "its sequence has {count} elements, and at most {MAX_LENGTH} are supported"
            );
            for position in 0..count {
                let position = self.write(|b| b.int(position as i64))?;
                tensors.push(self.element(std::slice::from_ref(run), &position)?);
            }
        }
        Ok(tensors)
    }

    /// Joins the elements along one of their axes, or stacks them along a new one.
    fn concatenate(&mut self, runs: &[Run], axis: i64, is_new_axis: bool) -> Result<String> {
        let mut parts = Vec::new();
        for run in runs {
            if let Run::Rows(rows) = run {
                let rank = self.fact(rows)?.rank();
                let axis = normalize_axis(axis, rank - usize::from(!is_new_axis))?;
                parts.push(self.write(|b| {
                    let stacked = b.move_axis(rows, rank, 0, axis);
                    if is_new_axis {
                        return stacked;
                    }
                    let axis = axis as i64;
                    let joined = b.mul(&b.dim(&stacked, axis), &b.dim(&stacked, axis + 1));
                    let before = b.dims(&stacked, 0, Some(axis));
                    b.reshape_to(
                        &stacked,
                        &[&before, &joined, &b.dims(&stacked, axis + 2, None)],
                    )
                })?);
            } else if let Run::Slices {
                tensor,
                axis: split_axis,
                ..
            } = run
                && !is_new_axis
                && self.fact(tensor)?.axis(axis)? == *split_axis
            {
                parts.push(tensor.clone());
            } else {
                for tensor in self.elements(std::slice::from_ref(run))? {
                    let axes = if is_new_axis { &[axis][..] } else { &[] };
                    parts.push(self.write(|b| b.unsqueeze(&tensor, axes))?);
                }
            }
        }
        if parts.is_empty() {
            bail!("its sequence is empty");
        }
        self.write(|b| b.concat_all(&parts, axis))
    }
}

/// Returns a position among so many elements as an index. A negative one counts from the end.
fn index(position: i64, length: usize) -> Result<usize> {
    normalize_axis(position, length)
        .ok()
        .with_context(|| format!("a sequence of {length} elements has no position {position}"))
}
