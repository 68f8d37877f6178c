//! The constants of the user's graph, whether they are initializers or `Constant` nodes.

use std::collections::HashMap;

use qat_graph::{AttributeValue, DType, Graph, Tensor};

/// The constants that a name identifies: those of the graph and of its branches, unless two places define the name.
/// What both branches of an If hold alike is one constant.
pub fn writable_constants(graph: &Graph) -> HashMap<String, Tensor> {
    let mut found = HashMap::new();
    collect(graph, None, &mut found);
    found.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect()
}

fn collect<'a>(graph: &'a Graph, sibling: Option<&Graph>, found: &mut HashMap<&'a str, Option<Tensor>>) {
    let is_own = |name: &str, tensor| sibling.and_then(|other| other.constant(name)) != Some(tensor);
    let stored = graph.initializers.iter().filter(|(name, stored)| is_own(name, &stored.tensor));
    let made = graph.nodes.iter().flat_map(|node| node.outputs.iter().map(|name| (name, node.constant_value())));
    for (name, value) in stored.map(|(name, stored)| (name, Some(stored.tensor.clone()))).chain(made) {
        found.entry(name).and_modify(|earlier| *earlier = None).or_insert(value);
    }
    for node in &graph.nodes {
        let mut earlier = None;
        node.subgraphs().for_each(|branch| collect(branch, earlier.replace(branch), found));
    }
}

pub struct Sources<'a> {
    pub graph: &'a mut Graph,
    originals: HashMap<String, Tensor>,
    /// The new values, which [`Sources::finish`] puts in the graph.
    written: HashMap<String, Tensor>,
}

impl<'a> Sources<'a> {
    pub fn new(graph: &'a mut Graph) -> Self {
        Self { originals: writable_constants(graph), graph, written: HashMap::new() }
    }

    pub fn original(&self, name: &str) -> Option<Tensor> {
        self.originals.get(name).cloned()
    }

    /// The nearest positive value of the type that this scale is stored in, as float32.
    pub fn storable_scale(&self, name: &str, scale: &Tensor) -> Tensor {
        let dtype = self.originals.get(name).map_or(DType::Float32, Tensor::dtype);
        let (least, most) = if dtype == DType::Float16 { (2f64.powi(-24), 65504.0) } else { (0.0, f64::MAX) };
        let limited = scale.to_f64().into_iter().map(|value| value.clamp(least, most));
        Tensor::from_reals(dtype, scale.shape(), limited).cast(DType::Float32)
    }

    /// `value` in the type and shape of a constant.
    pub fn like(&self, name: &str, value: &Tensor) -> Option<Tensor> {
        let original = self.originals.get(name).filter(|original| original.len() == value.len())?;
        // A float64 constant that has not changed keeps the digits that float32 lacks.
        let is_unchanged = original.dtype() == DType::Float64 && original.to_f32() == value.to_f32();
        Some(if is_unchanged { original.clone() } else { value.cast(original.dtype()).reshaped(original.shape()) })
    }

    /// Whether writing this would undo an earlier write.
    pub fn would_conflict(&self, name: &str, value: &Tensor) -> bool {
        self.written.get(name).is_some_and(|earlier| Some(earlier) != self.like(name, value).as_ref())
    }

    /// Replaces the numbers of a constant, and keeps its type, shape and place in the file.
    pub fn write(&mut self, name: &str, value: &Tensor) {
        self.written.extend(self.like(name, value).map(|value| (name.to_owned(), value)));
    }

    pub fn finish(self) {
        replace_constants(self.graph, &self.written);
    }
}

/// Gives these constants new values, wherever the graph or its subgraphs hold them.
pub fn replace_constants(graph: &mut Graph, values: &HashMap<String, Tensor>) {
    for (name, stored) in &mut graph.initializers {
        stored.tensor = values.get(name).unwrap_or(&stored.tensor).clone();
    }
    for node in &mut graph.nodes {
        node.subgraphs_mut().for_each(|branch| replace_constants(branch, values));
        let Some(value) = node.output(0).and_then(|name| values.get(name).cloned()) else { continue };
        match &mut node.attributes[0].value {
            AttributeValue::Tensor(stored) => stored.tensor = value,
            AttributeValue::Float(number) => *number = value.to_f32()[0],
            AttributeValue::Floats(numbers) => *numbers = value.into_f32(),
            _ => {}
        }
    }
}
