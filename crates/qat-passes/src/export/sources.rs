//! The constants of the user's graph, whether they are initializers or `Constant` nodes.

use std::collections::HashMap;

use qat_graph::{DType, Graph, Tensor};

use crate::constants::{replace_constants, writable_constants};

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
