//! Keeps a value of a graph, so that data which comes again skips the nodes that make it.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use qat_graph::operators::random::UNIFORM;
use qat_graph::operators::sizing::value_sized_nodes;
use qat_graph::{Graph, Tensor, ValueInfo};
use xxhash_rust::xxh3::Xxh3Default;

use crate::buffer::Buffer;

/// The most bytes that are kept for single samples. A batch is only spared if all of its samples
/// are known, so a memo that would outgrow this is given up.
const MAX_SAMPLE_BYTES: usize = 512 << 20;
/// The most bytes that are kept for whole batches. Those that have come first stay.
const MAX_BATCH_BYTES: usize = 64 << 20;

/// A float value of a graph which follows from the samples, and from inputs that never change.
#[derive(Clone)]
pub struct Remembered {
    /// The value's name, type and shape.
    pub value: ValueInfo,
    /// The names of the inputs that hold the samples.
    pub sample_inputs: Vec<String>,
    /// Whether the value has a row for each sample, which follows from that sample alone. Otherwise
    /// it is only known for a batch that comes again as it was.
    pub is_by_sample: bool,
    /// Where the values are kept.
    pub memo: Memo,
}

/// The values that have been computed. Clones share them, so it may serve several graphs in which
/// one name means the same.
#[derive(Clone, Default)]
pub struct Memo(Arc<Mutex<Known>>);

#[derive(Default)]
struct Known {
    /// Each value or row, by the hash of its name and of what it follows from.
    values: HashMap<u128, Tensor>,
    bytes: usize,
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

    /// Whether the nodes that make the value serve nothing else, draw nothing at random, and read
    /// only the samples and inputs that are fixed.
    pub fn stands_alone(&self, graph: &Graph, is_fixed: impl Fn(&str) -> bool) -> bool {
        let [before, after] = self.cut(graph);
        let made = before.nodes.iter().flat_map(|node| &node.outputs);
        let made = HashSet::<&String>::from_iter(made.filter(|name| !name.is_empty()));
        let later_reads = after.read_counts();
        let is_shared = |name: &&String| {
            let is_output = after.output_names().contains(&name.as_str());
            **name != self.value.name && (is_output || later_reads.contains_key(name.as_str()))
        };
        let reads = before.read_counts();
        let varies = |ValueInfo { name, .. }: &ValueInfo| {
            reads.contains_key(name.as_str())
                && !self.sample_inputs.contains(name)
                && !is_fixed(name)
        };
        !made.is_empty()
            && !made.iter().any(is_shared)
            && !before.inputs.iter().any(varies)
            && !before.nodes.iter().any(|node| node.is(UNIFORM))
            && value_sized_nodes(graph).next().is_none()
    }

    /// Returns the positions of the inputs that hold samples, and that `before` reads.
    pub(crate) fn key_inputs(&self, before: &Graph) -> Vec<usize> {
        let reads = before.read_counts();
        let is_key =
            |name: &String| self.sample_inputs.contains(name) && reads.contains_key(name.as_str());
        let inputs = before.inputs.iter().enumerate();
        let keys = inputs.filter(|(_, info)| is_key(&info.name));
        keys.map(|(position, _)| position).collect()
    }

    /// Returns the value for these samples. It calls `compute` unless that is known.
    pub(crate) fn recall(
        &self,
        samples: &[Tensor],
        compute: impl FnOnce() -> Result<Buffer>,
    ) -> Result<Buffer> {
        let known = &mut *self.memo.0.lock().unwrap_or_else(PoisonError::into_inner);
        if self.is_by_sample {
            return self.recall_rows(known, samples, compute);
        }
        let key = self.key(samples, Tensor::bytes);
        if let Some(value) = known.values.get(&key) {
            return Ok(value.clone().into());
        }
        let value = compute()?;
        let bytes = size_of::<f32>() * value.shape().iter().product::<usize>();
        if known.bytes + bytes <= MAX_BATCH_BYTES {
            known.values.insert(key, value.to_host()?);
            known.bytes += bytes;
        }
        Ok(value)
    }

    fn recall_rows(
        &self,
        known: &mut Known,
        samples: &[Tensor],
        compute: impl FnOnce() -> Result<Buffer>,
    ) -> Result<Buffer> {
        let Some(keys) = self
            .row_keys(samples)
            .filter(|_| known.bytes <= MAX_SAMPLE_BYTES)
        else {
            return compute();
        };
        let rows: Option<Vec<&Tensor>> = keys.iter().map(|key| known.values.get(key)).collect();
        if let Some(rows) = rows {
            let shape = [&[rows.len()], rows[0].shape()].concat();
            let values: Vec<_> = rows.iter().map(|row| row.to_f32()).collect();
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
                if known
                    .values
                    .insert(key, Tensor::from_f32(row_shape, row))
                    .is_none()
                {
                    known.bytes += size_of::<f32>() * row_length;
                }
            }
        }
        if known.bytes > MAX_SAMPLE_BYTES {
            known.values = HashMap::new();
        }
        Ok(value)
    }

    /// Returns the key of each sample, unless the inputs do not agree on how many there are.
    fn row_keys(&self, samples: &[Tensor]) -> Option<Vec<u128>> {
        let count = *samples.first()?.shape().first()?;
        let is_shared = (samples.iter()).all(|other| other.shape().first() == Some(&count));
        let key = |sample: usize| {
            self.key(samples, |tensor| {
                let row_bytes = tensor.bytes().len() / count;
                &tensor.bytes()[sample * row_bytes..][..row_bytes]
            })
        };
        (is_shared && count > 0).then(|| (0..count).map(key).collect())
    }

    /// Returns the key for a part of each input.
    ///
    /// The batch's shapes count too. They decide the order of the kernels' sums, and a row must have
    /// the same bits whether it is remembered or not, or a resumed run would differ.
    fn key(&self, samples: &[Tensor], part: impl Fn(&Tensor) -> &[u8]) -> u128 {
        let mut hasher = Xxh3Default::new();
        hasher.update(self.value.name.as_bytes());
        for tensor in samples {
            hasher.update(bytemuck::cast_slice(tensor.shape()));
            hasher.update(part(tensor));
        }
        hasher.digest128()
    }
}

#[cfg(test)]
mod tests {
    use qat_graph::{DType, Node};

    use super::*;
    use crate::{Device, Session};

    /// Returns a function that runs a graph which remembers `x * w`. A weight that changes, against
    /// the rule, shows which values are old.
    fn runner(is_by_sample: bool, memo: &Memo) -> impl FnMut([f32; 2], f32) -> Vec<f32> + use<> {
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
            is_by_sample,
            memo: memo.clone(),
        };
        let session = Session::new(graph, &Device::cpu(Some(1)).unwrap()).unwrap();
        let mut session = session.remembering(&remembered).unwrap();
        move |x: [f32; 2], w: f32| {
            let inputs =
                [x.to_vec(), vec![w]].map(|values| Tensor::from_f32(&[values.len()], values));
            let mut outputs = session.run(inputs.map(Buffer::from).into()).unwrap();
            outputs.remove(0).into_host().unwrap().into_f32()
        }
    }

    #[test]
    fn only_the_same_batch_skips_the_nodes_also_in_another_session() {
        let memo = Memo::default();
        assert_eq!(runner(false, &memo)([1.0, 2.0], 10.0), [20.0, 30.0]);
        assert_eq!(runner(false, &memo)([1.0, 2.0], 0.0), [10.0, 20.0]);
        assert_eq!(runner(false, &memo)([2.0, 1.0], 1.0), [3.0, 2.0]);
    }

    #[test]
    fn only_a_batch_of_known_samples_skips_the_remembered_nodes() {
        let mut run = runner(true, &Memo::default());
        assert_eq!(run([1.0, 2.0], 10.0), [20.0, 30.0]);
        assert_eq!(run([2.0, 1.0], 0.0), [20.0, 10.0]);
        assert_eq!(run([2.0, 3.0], 1.0), [3.0, 4.0]);
    }
}
