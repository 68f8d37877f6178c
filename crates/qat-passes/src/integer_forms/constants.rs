//! The constants of a lowered model, and the way from their trained values back to the source.

use std::collections::HashMap;

use indexmap::IndexMap;
use qat_graph::{Builder, Graph, Names, Node, Tensor};

use crate::constants::{replace_constants, writable_constants};

/// The source's constants, and those that lowering adds or replaces.
pub struct Constants {
    stored: HashMap<String, Tensor>,
    /// How often each value is read, in all graphs together.
    read_counts: HashMap<String, usize>,
    /// The new constants, and the new layouts of old ones.
    written: IndexMap<String, Tensor>,
    borrowed: Vec<Borrowed>,
}

/// A constant of the source that one node has for itself in the lowered model.
pub struct Borrowed {
    /// Its name in the source.
    original: String,
    /// Its name in the lowered model, which differs if other nodes read the original too.
    name: String,
    /// The outputs of the source's node that reads it.
    reader: Vec<String>,
    layout: Layout,
}

/// How the elements of a borrowed constant are ordered. Its shape may differ in either case.
#[derive(Clone, Copy)]
pub enum Layout {
    /// As in the source.
    Same,
    /// The source has a stack of matrices, each of which is transposed.
    Transposed,
}

impl Constants {
    /// Finds the constants of a source graph.
    pub fn of(graph: &Graph) -> Self {
        let mut read_counts = HashMap::new();
        for graph in graph.with_nested() {
            let inputs = graph.nodes.iter().flat_map(|node| &node.inputs);
            for name in inputs.map(String::as_str).chain(graph.output_names()) {
                *read_counts.entry(name.to_owned()).or_default() += 1;
            }
        }
        Self {
            stored: writable_constants(graph),
            read_counts,
            written: IndexMap::new(),
            borrowed: Vec::new(),
        }
    }

    /// Returns a constant as the lowered model has it.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.written.get(name).or_else(|| self.stored.get(name))
    }

    /// Adds a constant under a new name that starts with `stem`, and returns that name.
    pub fn add(&mut self, b: &Builder, stem: &str, value: Tensor) -> String {
        let name = b.fresh(stem);
        self.written.insert(name.clone(), value);
        name
    }

    /// Gives `reader` a constant of the source for itself, in this layout and shape, and returns its
    /// name. Returns `None` if the value is no constant, or does not fit the shape.
    pub fn borrow(
        &mut self,
        b: &Builder,
        reader: &Node,
        original: &str,
        layout: Layout,
        shape: &[usize],
    ) -> Option<String> {
        let stored = self.stored.get(original)?;
        if stored.len() != shape.iter().product::<usize>() {
            return None;
        }
        let value = match layout {
            Layout::Same => stored.reshaped(shape),
            Layout::Transposed => transposed_matrices(stored)?.reshaped(shape),
        };
        let name = if self.read_counts.get(original) == Some(&1) {
            original.to_owned()
        } else {
            b.fresh(original)
        };
        self.written.insert(name.clone(), value);
        self.borrowed.push(Borrowed {
            original: original.into(),
            name: name.clone(),
            reader: reader.outputs.clone(),
            layout,
        });
        Some(name)
    }

    /// Puts what was written in the lowered graph, and returns the record of what was borrowed.
    pub fn store_in(self, graph: &mut Graph) -> Vec<Borrowed> {
        let mut replaced = HashMap::new();
        for (name, value) in self.written {
            if self.stored.contains_key(&name) {
                replaced.insert(name, value);
            } else {
                graph.set_constant(&name, value);
            }
        }
        replace_constants(graph, &replaced);
        self.borrowed
    }
}

/// Transposes each matrix of a stack, or returns `None` if the tensor has not three axes.
fn transposed_matrices(stack: &Tensor) -> Option<Tensor> {
    let &[count, rows, columns] = stack.shape() else {
        return None;
    };
    let size = rows * columns;
    let position = |at: usize| at / size * size + at % rows * columns + at % size / rows;
    Some(stack.take(&[count, columns, rows], (0..stack.len()).map(position)))
}

impl Borrowed {
    /// Returns a value of the lowered model as the source stores `original`.
    fn as_stored(&self, value: &Tensor, original: &Tensor) -> Option<Tensor> {
        match (self.layout, original.shape()) {
            (Layout::Transposed, &[count, rows, columns]) => {
                transposed_matrices(&value.reshaped(&[count, columns, rows]))
            }
            (_, shape) => Some(value.reshaped(shape)),
        }
    }
}

/// Gives the constants of the source the values that they have in an export of its lowered graph.
/// Where the readers of one constant now need different numbers, each gets a copy.
pub fn copy_back(borrowed: &[Borrowed], exported: &Graph, source: &mut Graph) {
    let trained = writable_constants(exported);
    let originals = writable_constants(source);
    let mut values: HashMap<String, Tensor> = originals
        .keys()
        .filter_map(|name| Some((name.clone(), trained.get(name)?.clone())))
        .collect();
    let mut unborrowed_reads = Constants::of(source).read_counts;
    for own in borrowed {
        if let Some(count) = unborrowed_reads.get_mut(&own.original) {
            *count = count.saturating_sub(1);
        }
    }
    let mut names = Names::of(source);
    let mut rewired = HashMap::new();
    for own in borrowed {
        let pair = trained.get(&own.name).zip(originals.get(&own.original));
        let Some(value) = pair.and_then(|(value, original)| own.as_stored(value, original)) else {
            continue;
        };
        // The first borrower takes the original, unless some node reads that as it is.
        if unborrowed_reads.insert(own.original.clone(), 1) == Some(0) {
            values.insert(own.original.clone(), value);
        } else if values.get(&own.original) != Some(&value) {
            let copy = names.fresh(&own.original);
            source.set_constant(&copy, value);
            rewired.insert((own.reader.as_slice(), own.original.as_str()), copy);
        }
    }
    replace_constants(source, &values);
    rewire(source, &rewired);
}

/// Points inputs at other constants. Each is found by its node's outputs and its present name.
fn rewire(graph: &mut Graph, copies: &HashMap<(&[String], &str), String>) {
    for node in &mut graph.nodes {
        for inner in node.subgraphs_mut() {
            rewire(inner, copies);
        }
        for input in &mut node.inputs {
            let copy = copies.get(&(node.outputs.as_slice(), input.as_str()));
            if let Some(copy) = copy.cloned() {
                *input = copy;
            }
        }
    }
}
