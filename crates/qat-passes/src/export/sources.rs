//! The constants of the user's graph, whether they are initializers or `Constant` nodes.

use std::collections::HashMap;

use qat_graph::{AttributeValue, DType, Graph, Tensor};

pub struct Sources<'a> {
    pub graph: &'a mut Graph,
    originals: HashMap<String, Tensor>,
    /// The values written so far.
    written: HashMap<String, Tensor>,
    /// The position of each `Constant` node.
    constant_nodes: HashMap<String, usize>,
}

impl<'a> Sources<'a> {
    /// Nodes must keep their positions for as long as values are written.
    pub fn new(graph: &'a mut Graph) -> Self {
        let mut originals: HashMap<_, _> =
            graph.initializers.iter().map(|(name, s)| (name.clone(), s.tensor.clone())).collect();
        let mut constant_nodes = HashMap::new();
        for (position, node) in graph.nodes.iter().enumerate() {
            if let Some((name, tensor)) = node.output(0).zip(node.constant_value()) {
                originals.insert(name.into(), tensor);
                constant_nodes.insert(name.into(), position);
            }
        }
        Self { graph, originals, written: HashMap::new(), constant_nodes }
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
        let Some(value) = self.like(name, value) else { return };
        self.written.insert(name.into(), value.clone());
        match self.constant_nodes.get(name).map(|&position| &mut self.graph.nodes[position].attributes[0].value) {
            Some(AttributeValue::Tensor(stored)) => stored.tensor = value,
            Some(AttributeValue::Float(number)) => *number = value.to_f32()[0],
            Some(AttributeValue::Floats(numbers)) => *numbers = value.into_f32(),
            Some(_) => {}
            None => self.graph.initializers[name].tensor = value,
        }
    }
}
