//! Copies a node that leaves the samples where they are, and finds them in its outputs.

use anyhow::{Result, bail, ensure};
use qat_graph::Dim::Known;
use qat_graph::Node;

use super::{BatchRewriter, GROWTH, Place};
use crate::graph_analysis::reads_only_shape;

/// What a node's inputs tell about the samples in its outputs.
struct Expectation {
    /// Whether the node reads the samples' elements. Its outputs must then grow with the batch.
    reads_data: bool,
    /// Where the samples must end up, if the node is a reshape that has been made to carry them.
    after_reshape: Option<Place>,
    /// The [`Place::outer`] of the inputs, which any other node keeps.
    outer: usize,
}

impl BatchRewriter<'_> {
    /// Adds a node that works on the samples where they are. Fails if it might mix them.
    pub(super) fn add_in_place(&mut self, source: &Node) -> Result<()> {
        let ctx = self.base.ctx(source);
        let reads_data = !reads_only_shape(source)
            && source
                .inputs
                .iter()
                .any(|name| self.from_data.contains(name));
        let mut node = source.clone();
        let mut after_reshape = None;
        if let Some(&place) = self.places.get(ctx.name(0))
            && self.is_reshape(&ctx)
        {
            after_reshape = Some(self.rewrite_reshape(&mut node, place)?);
        } else if reads_data {
            self.grow_constant_inputs(&mut node)?;
        }
        self.b.push(node);
        self.keep_written()?;

        let mut outers = source
            .inputs
            .iter()
            .filter_map(|name| self.places.get(name))
            .map(|place| place.outer);
        let outer = outers.next().unwrap_or(1);
        ensure!(
            !reads_data || outers.all(|other| other == outer),
            "its inputs order their samples differently"
        );

        let expectation = Expectation {
            reads_data,
            after_reshape,
            outer,
        };
        for name in source.outputs.iter().filter(|name| !name.is_empty()) {
            if let Some(place) = self.find_samples(source, name, &expectation)? {
                self.places.insert(name.clone(), place);
                let is_output = self.graph.outputs.iter().any(|info| info.name == *name);
                ensure!(
                    place == Place::FIRST || !is_output,
                    "its samples are not first"
                );
            }
            if reads_data {
                self.from_data.insert(name.clone());
            }
        }
        ensure!(
            !reads_data || after_reshape.is_some() || self.keeps_samples_apart(&ctx),
            "it may mix samples"
        );
        Ok(())
    }

    /// Finds the samples in an output of a node: along the one axis that grows with the batch.
    /// Returns `None` if the output has none.
    fn find_samples(
        &self,
        source: &Node,
        output: &str,
        expectation: &Expectation,
    ) -> Result<Option<Place>> {
        let before = self.base[output].sizes()?;
        let after = self.grown[output].sizes()?;
        ensure!(
            before.len() == after.len(),
            "its rank depends on the batch size"
        );
        let changed: Vec<usize> = (0..before.len())
            .filter(|&axis| before[axis] != after[axis])
            .collect();
        let axis = match changed[..] {
            [] if !expectation.reads_data => return Ok(None),
            [axis] if after[axis] == before[axis] * GROWTH => axis,
            _ => bail!("it may mix samples"),
        };
        if let Some(place) = expectation.after_reshape {
            ensure!(place.axis == axis, "it may mix samples");
            return Ok(Some(place));
        }
        // Joining, repeating or resizing along their axis would reorder or blend the samples.
        let keeps_length = |input: &String| {
            self.places
                .get(input)
                .is_none_or(|place| self.base[input].shape[place.axis] == Known(before[axis]))
        };
        ensure!(source.inputs.iter().all(keeps_length), "it may mix samples");
        Ok(Some(Place {
            axis,
            outer: expectation.outer,
        }))
    }
}
