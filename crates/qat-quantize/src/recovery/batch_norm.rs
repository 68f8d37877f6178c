//! Measures anew the statistics of BatchNormalization, which quantized weights have shifted.

use anyhow::Result;
use qat_data::Dataset;
use qat_graph::{Builder, Facts, Model, Tensor};
use qat_passes::pipeline::fused_graph;
use qat_runtime::Device;

use super::Updates;
use crate::probe::Probe;

/// The plain means over the batches, with the quantizers on and every layer normalizing by its batch's own statistics.
pub fn estimate_batch_norm(model: &Model, data: &Dataset, batch_size: usize, device: &Device) -> Result<Updates> {
    let mut graph = fused_graph(model)?;
    let (facts, reads, b) = (Facts::of(&graph)?, graph.read_counts(), Builder::beside(&graph));
    let (mut stored, mut measured) = (Vec::new(), Vec::new());
    for mut node in graph.nodes.iter().cloned() {
        let is_own = |name: &String| graph.constant(name).is_some() && reads[name.as_str()] == 1;
        if node.is("BatchNormalization") && node.inputs[3..].iter().all(is_own) {
            let x = node.inputs[0].clone();
            let axes: Vec<i64> = (0..facts[&x].rank() as i64).filter(|&axis| axis != 1).collect();
            let centred = b.sub(&x, &b.reduce("ReduceMean", &x, &axes, true));
            for (index, terms) in [(3, x), (4, b.mul(&centred, &centred))] {
                measured.push(b.reduce("ReduceMean", &terms, &axes, false));
                stored.push(std::mem::replace(&mut node.inputs[index], measured[measured.len() - 1].clone()));
            }
        }
        b.push(node);
    }
    if stored.is_empty() {
        return Ok(Updates::new());
    }
    graph.nodes = b.take_nodes();
    let (mut sums, mut batches) = (vec![Vec::new(); stored.len()], 0.0);
    let measured: Vec<&str> = measured.iter().map(String::as_str).collect();
    Probe::new(&graph, &measured, data, device)?.for_each(batch_size, |_, values| {
        for (sums, value) in sums.iter_mut().zip(values) {
            sums.resize(value.len(), 0.0);
            sums.iter_mut().zip(value.to_f64()).for_each(|(sum, value)| *sum += value);
        }
        batches += 1.0;
        Ok(())
    })?;
    let mean =
        |sums: Vec<f64>| Tensor::from_f32(&[sums.len()], sums.iter().map(|sum| (sum / batches) as f32).collect());
    Ok(stored.into_iter().zip(sums.into_iter().map(mean)).collect())
}
