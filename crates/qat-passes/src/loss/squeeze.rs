//! Pins down the axes of a Squeeze that names none. It would also drop the batch axis of a last
//! batch of one sample.

use anyhow::Result;
use qat_graph::Dim::Known;
use qat_graph::{Facts, Graph};

use crate::rewrite::{Check, Patch, rewrite};

/// Makes each such node drop only the axes whose size is always 1, so that the loss meets one rank.
pub fn with_fixed_axes(graph: &Graph, facts: &Facts) -> Result<Graph> {
    rewrite(graph, Check::Against(facts), |node, b| {
        if !node.is("Squeeze") || node.input(1).is_some() {
            return Ok(None);
        }
        let x = &node.inputs[0];
        let shape = &facts[x].shape;
        let axes: Vec<usize> = (0..shape.len())
            .filter(|&axis| shape[axis] == Known(1))
            .collect();
        let squeezed = if axes.is_empty() {
            x.clone()
        } else {
            b.op("Squeeze", &[x, &b.indices(axes)])
        };
        b.define(&node.outputs[0], &squeezed);
        Ok(Some(Patch::Written))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::probe;
    use crate::testing::{graph, node};

    #[test]
    fn a_batch_of_one_keeps_its_axis() {
        let source = graph(&[5, 1], &[], [node("y = Squeeze x")]);
        let fixed = with_fixed_axes(&source, &Facts::of(&source).unwrap()).unwrap();
        assert_eq!(
            probe::facts(&fixed, Some(1), 0).unwrap()["y"].shape,
            [Known(1), Known(5)]
        );
    }
}
