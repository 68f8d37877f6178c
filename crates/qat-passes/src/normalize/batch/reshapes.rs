//! Makes a node that reshapes the samples carry any number of them.

use anyhow::{Context, Result};
use qat_graph::operators::{self, Role};
use qat_graph::{Fact, InferenceContext, Node, Tensor};

use super::{BatchRewriter, GROWTH, Place};

impl BatchRewriter<'_> {
    /// Whether the node keeps all elements in their order. At batch size 1, picking sample 0 does.
    pub(super) fn is_reshape(&self, ctx: &InferenceContext) -> bool {
        if operators::role(ctx.node) == Role::Reshape {
            return ctx.node.outputs.len() == 1;
        }
        if !ctx.node.is_any(&["Gather", "GatherND", "Slice"]) {
            return false;
        }
        let Some(picked) = self.picked_positions(ctx) else {
            return false;
        };
        picked.to_i64().iter().copied().eq(0..picked.len() as i64)
    }

    /// Returns where in its input the node takes each element from, if constants decide that and it
    /// takes as many as there are.
    fn picked_positions(&self, ctx: &InferenceContext) -> Option<Tensor> {
        let evaluate = operators::find(ctx.node)?.evaluate?;
        let output = self.declared.get(ctx.node.output(0)?)?;
        let shape = self.declared[ctx.name(0)].sizes().ok()?;
        let count = output.count()?;
        if count != shape.iter().product::<usize>()
            || ctx.present().skip(1).any(|fact| fact.value.is_none())
        {
            return None;
        }
        let positions = Fact::constant(Tensor::from_i64(&shape, (0..count as i64).collect()));
        let inputs = [Some(&positions)]
            .into_iter()
            .chain(ctx.inputs[1..].iter().copied())
            .collect();
        evaluate(
            &InferenceContext {
                node: ctx.node,
                inputs,
            },
            positions.dtype,
            &output.sizes().ok()?,
        )
        .ok()
    }

    /// Makes a reshaping node carry the samples, which are at `from` in its input. Returns where
    /// they end up.
    pub(super) fn rewrite_reshape(&self, node: &mut Node, from: Place) -> Result<Place> {
        let input = self.base[&node.inputs[0]].sizes()?;
        let output = self.base[&node.outputs[0]].sizes()?;
        let candidates = self.possible_places(&input, from, &output);

        let grown_output = self.grown_output_as_it_is(node);
        let grows_at = |place: &Place| {
            let mut expected = output.clone();
            expected[place.axis] *= GROWTH;
            grown_output == Some(expected)
        };
        // A literal shape is suspect even if it fits: `[1, -1]` would put all samples in one row.
        let is_literal = node.is("Reshape") && self.ignores_batch_size(&node.inputs[1]);
        if !is_literal && let Some(place) = candidates.iter().find(|place| grows_at(place)) {
            return Ok(*place);
        }

        // An axis of their own is best. Else the samples join the axes before them, if those after
        // them stay as they are. Else they keep off the last axis, along which layers compute.
        let own_axis = candidates
            .iter()
            .find(|place| output[place.axis] == self.batch_size && place.outer == 1);
        let keeps_rest = candidates
            .iter()
            .find(|place| output[place.axis + 1..] == input[from.axis + 1..]);
        let before_last = candidates
            .iter()
            .rfind(|place| place.axis + 1 < output.len());
        let place = own_axis
            .or(keeps_rest)
            .or(before_last)
            .or(candidates.last())
            .context("it splits the batch")?;
        if !grows_at(place) {
            *node = self.growing_reshape(node, output.len(), place.axis)?;
        }
        Ok(*place)
    }

    /// Lists the places that the samples could have after a reshape from `input` to `output`.
    fn possible_places(&self, input: &[usize], from: Place, output: &[usize]) -> Vec<Place> {
        // The elements lie in this many runs, each of which goes through all samples.
        let runs = input[..from.axis].iter().product::<usize>() * from.outer;
        let place_at = |axis: usize| {
            let before_axis: usize = output[..axis].iter().product();
            let outer = runs
                .checked_div(before_axis)
                .filter(|&outer| outer > 0 && outer * before_axis == runs)?;
            output[axis]
                .is_multiple_of(outer * self.batch_size)
                .then_some(Place { axis, outer })
        };
        (0..output.len()).filter_map(place_at).collect()
    }

    /// Returns the shape that the unchanged node would give for the grown batch, if it takes that.
    fn grown_output_as_it_is(&self, node: &Node) -> Option<Vec<usize>> {
        // A node that picks the one sample there is may pick in another order among several.
        if operators::role(node) != Role::Reshape {
            return None;
        }
        self.grown.outputs_of(node).ok()?[0].sizes().ok()
    }

    /// Returns a Reshape that does what the node does, with an `axis` that grows with the batch.
    fn growing_reshape(&self, node: &Node, rank: usize, axis: usize) -> Result<Node> {
        let shape = match self.declared[&node.outputs[0]].sizes() {
            Ok(sizes) => self.b.indices(sizes),
            Err(_) if node.is("Reshape") => node.inputs[1].clone(),
            Err(unknown) => return Err(unknown),
        };
        let shape = self.in_proportion(&shape, rank, axis);
        let reshape = Node::new("Reshape", &[&node.inputs[0], &shape], &[&node.outputs[0]]);
        Ok(Node {
            name: node.name.clone(),
            ..reshape
        })
    }
}
