//! Writes the sizes that depend on the number of samples.

use std::ops::Range;

use qat_graph::Dim::Known;
use qat_graph::Node;

use super::BatchRewriter;

impl BatchRewriter<'_> {
    /// Writes the number of samples, as a vector of length 1.
    pub(super) fn sample_count(&self) -> String {
        self.b.dim(&self.graph.inputs[0].name, 0)
    }

    /// Writes a Shape or Size node so that it gives what it would for one sample. The positions,
    /// masks and divisors that a model computes from sizes must not change with the batch.
    pub(super) fn write_sizes_of_one_sample(&self, source: &Node) {
        let b = &self.b;
        let x = source.inputs[0].as_str();
        let output = &source.outputs[0];
        if let Some(sizes) = self.declared.value(output) {
            b.define(output, &b.constant(sizes.clone()));
            return;
        }
        let shape = self.sizes_of_one_sample(x, 0..self.declared[x].rank());
        let result = if source.is("Size") {
            b.reduce("ReduceProd", &shape, &[], false)
        } else {
            let start = source.int("start").unwrap_or(0);
            let end = source.int("end").unwrap_or(i64::MAX);
            b.op("Slice", &[&shape, &b.ints(&[start]), &b.ints(&[end])])
        };
        b.define(output, &result);
    }

    /// Writes the sizes that these axes of a value have at batch size 1.
    pub(super) fn sizes_of_one_sample(&self, x: &str, axes: Range<usize>) -> String {
        let b = &self.b;
        let size = |axis: usize| match (self.declared[x].shape[axis], self.places.get(x)) {
            (Known(size), _) => b.indices([size]),
            (_, Some(place)) if place.axis == axis => {
                b.div(&b.dim(x, axis as i64), &self.sample_count())
            }
            _ => b.dim(x, axis as i64),
        };
        let sizes: Vec<String> = axes.map(size).collect();
        if sizes.is_empty() {
            b.ints(&[])
        } else {
            b.concat_all(&sizes, 0)
        }
    }

    /// Writes the `rank` sizes in `shape`, with the one at `axis` in proportion to the batch size.
    pub(super) fn in_proportion(&self, shape: &str, rank: usize, axis: usize) -> String {
        let b = &self.b;
        let mut sizes = Vec::new();
        for at in 0..rank {
            let mut size = b.gather(shape, &b.indices([at]), 0);
            if at == axis {
                let grown = b.div(
                    &b.mul(&size, &self.sample_count()),
                    &b.indices([self.batch_size]),
                );
                // A size of -1 stays.
                size = b.op("Max", &[&grown, &b.ints(&[-1])]);
            }
            sizes.push(size);
        }
        b.concat_all(&sizes, 0)
    }
}
