//! Keeps a value of a graph for each sample, so that a sample which comes again skips the nodes
//! that make it.

use std::collections::HashMap;

use anyhow::Result;
use qat_graph::{Graph, Tensor, ValueInfo};

use crate::buffer::Buffer;

/// The most bytes that are kept. A batch is only spared if all of its samples are known, so a memo
/// that would outgrow this is given up.
const MAX_BYTES: usize = 512 << 20;

/// A float value of a graph that has a row for each sample, which follows from that sample and from
/// inputs that never change.
#[derive(Clone, Debug)]
pub struct Remembered {
    /// The value's name, type and shape.
    pub value: ValueInfo,
    /// The names of the inputs that hold the samples.
    pub sample_inputs: Vec<String>,
}

impl Remembered {
    /// Returns the part of a sorted graph that makes the value, and the rest, which takes the value
    /// as its last input. Both keep all of the graph's inputs.
    pub(crate) fn cut(&self, graph: &Graph) -> [Graph; 2] {
        let mut before = Graph {
            outputs: vec![self.value.clone()],
            ..graph.clone()
        };
        before.prune();
        let mut after = graph.clone();
        after
            .nodes
            .retain(|node| !node.outputs.contains(&self.value.name));
        after.inputs.push(self.value.clone());
        after.prune();
        [before, after]
    }
}

/// The rows of a [`Remembered`] value that have been computed.
pub(crate) struct Memo {
    /// The positions of the inputs that hold samples and on which the value depends.
    keys: Vec<usize>,
    /// Each known sample's part of the value, or `None` once they have taken too much memory.
    rows: Option<HashMap<Vec<u8>, Tensor>>,
    bytes: usize,
}

impl Memo {
    /// Starts with no rows. `before` is the graph that makes the value.
    pub fn new(remembered: &Remembered, before: &Graph) -> Self {
        let is_key = |name: &String| {
            remembered.sample_inputs.contains(name)
                && before.nodes.iter().any(|node| node.inputs.contains(name))
        };
        let inputs = before.inputs.iter().enumerate();
        Self {
            keys: (inputs.filter(|(_, info)| is_key(&info.name)))
                .map(|(position, _)| position)
                .collect(),
            rows: Some(HashMap::new()),
            bytes: 0,
        }
    }

    /// Returns the value for these inputs of the graph. It calls `compute` unless every sample is
    /// known.
    pub fn value(
        &mut self,
        inputs: &[Buffer],
        compute: impl FnOnce() -> Result<Buffer>,
    ) -> Result<Buffer> {
        let (Some(keys), Some(rows)) = (self.sample_keys(inputs)?, &mut self.rows) else {
            return compute();
        };
        let known: Option<Vec<&Tensor>> = keys.iter().map(|key| rows.get(key)).collect();
        if let Some(known) = known {
            let shape = [&[known.len()], known[0].shape()].concat();
            let values: Vec<_> = known.iter().map(|row| row.to_f32()).collect();
            return Ok(Tensor::from_f32(&shape, values.concat()).into());
        }

        let value = compute()?;
        if let Some((_, row_shape)) = value
            .shape()
            .split_first()
            .filter(|(count, _)| **count == keys.len())
        {
            let values = value.to_host()?.into_f32();
            let row_length = values.len() / keys.len();
            for (sample, key) in keys.into_iter().enumerate() {
                let row = values[sample * row_length..][..row_length].to_vec();
                let bytes = key.len() + size_of_val(row.as_slice());
                if rows.insert(key, Tensor::from_f32(row_shape, row)).is_none() {
                    self.bytes += bytes;
                }
            }
        }
        if self.bytes > MAX_BYTES {
            self.rows = None;
        }
        Ok(value)
    }

    /// Returns what identifies each sample, unless the inputs do not agree on how many there are.
    ///
    /// The batch's shapes count too. They decide the order of the kernels' sums, and a row must have
    /// the same bits whether it is remembered or not, or a resumed run would differ.
    fn sample_keys(&self, inputs: &[Buffer]) -> Result<Option<Vec<Vec<u8>>>> {
        let tensors = self.keys.iter().map(|&position| inputs[position].to_host());
        let tensors: Vec<Tensor> = tensors.collect::<Result<_>>()?;
        let count = tensors.first().and_then(|tensor| tensor.shape().first());
        let is_shared =
            |count: &&usize| (tensors.iter()).all(|other| other.shape().first() == Some(count));
        let Some(&count) = count.filter(is_shared).filter(|count| **count > 0) else {
            return Ok(None);
        };
        let mut keys = vec![Vec::new(); count];
        for tensor in &tensors {
            let row_bytes = tensor.bytes().len() / count;
            for (sample, key) in keys.iter_mut().enumerate() {
                key.extend(tensor.shape().iter().flat_map(|size| size.to_le_bytes()));
                key.extend(&tensor.bytes()[sample * row_bytes..][..row_bytes]);
            }
        }
        Ok(Some(keys))
    }
}

#[cfg(test)]
mod tests {
    use qat_graph::{DType, Node};

    use super::*;
    use crate::{Device, Session};

    #[test]
    fn only_a_batch_of_known_samples_skips_the_remembered_nodes() {
        let vector = |name| ValueInfo::new(name, DType::Float32, [None.into()]);
        let graph = Graph {
            inputs: vec![vector("x"), vector("w")],
            nodes: vec![
                Node::new("Mul", &["x", "w"], &["kept"]),
                Node::new("Add", &["kept", "w"], &["y"]),
            ],
            outputs: vec![vector("y")],
            ..Graph::default()
        };
        let remembered = Remembered {
            value: vector("kept"),
            sample_inputs: vec!["x".into()],
        };
        let session = Session::new(graph, &Device::cpu(Some(1)).unwrap()).unwrap();
        let mut session = session.remembering(&remembered).unwrap();
        // A weight that changes, against the rule, shows which rows are old.
        let mut run = |x: [f32; 2], w: f32| {
            let inputs =
                [x.to_vec(), vec![w]].map(|values| Tensor::from_f32(&[values.len()], values));
            let mut outputs = session.run(inputs.map(Buffer::from).into()).unwrap();
            outputs.remove(0).into_host().unwrap().into_f32()
        };
        assert_eq!(run([1.0, 2.0], 10.0), [20.0, 30.0]);
        assert_eq!(run([2.0, 1.0], 0.0), [20.0, 10.0]);
        assert_eq!(run([2.0, 3.0], 1.0), [3.0, 4.0]);
    }
}
