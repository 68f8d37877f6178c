//! Runs a node of a model of batch size 1 on a stack of samples. That serves the nodes that work
//! along the axis where the samples are.
//!
//! Each input gets a new first axis for the samples, so the node's own axes stay as they were for
//! one sample.

use anyhow::{Context, Result, bail, ensure};
use qat_graph::Dim::Known;
use qat_graph::operators::{self, Role, reduce, reshape};
use qat_graph::{InferenceContext, Node};

use super::{BatchRewriter, Place};

impl BatchRewriter<'_> {
    /// Adds the node, run on stacks. Its outputs have their samples first.
    pub(super) fn add_stacked(&mut self, source: &Node) -> Result<()> {
        self.write_stacked(source)?;
        self.keep_written()?;
        for name in source.outputs.iter().filter(|name| !name.is_empty()) {
            self.places.insert(name.clone(), Place::FIRST);
            self.from_data.insert(name.clone());
        }
        Ok(())
    }

    /// Writes the node on stacks, and then merges each output's stack into its first axis.
    fn write_stacked(&self, source: &Node) -> Result<()> {
        let b = &self.b;
        let mut node = self.on_stacks(&self.declared.ctx(source))?;
        node.outputs = source.outputs.iter().map(|name| b.fresh(name)).collect();
        b.push(node.clone());
        for (name, stack) in source
            .outputs
            .iter()
            .zip(&node.outputs)
            .filter(|(name, _)| !name.is_empty())
        {
            let fact = &self.declared[name];
            ensure!(fact.rank() > 0, "its result has no axis for the samples");
            let sizes = match fact.sizes() {
                Ok(sizes) => b.indices(sizes),
                Err(_) => b.dims(stack, 1, None),
            };
            let shape = self.in_proportion(&sizes, fact.rank(), 0);
            b.push(Node::new("Reshape", &[stack, &shape], &[name]));
        }
        Ok(())
    }

    /// Whether a node's input at this position differs between samples.
    fn varies(&self, ctx: &InferenceContext, index: usize) -> bool {
        self.places.contains_key(ctx.name(index))
    }

    /// Returns a node that does on stacks what this one does on one sample. The caller names its
    /// outputs.
    fn on_stacks(&self, ctx: &InferenceContext) -> Result<Node> {
        let b = &self.b;
        let mut node = ctx.node.clone();
        let output = self
            .declared
            .get(ctx.node.output(0).unwrap_or_default())
            .context("it has no first output")?;
        match ctx.node.op_type.as_str() {
            _ if broadcasts(ctx) => {
                for index in (0..node.inputs.len()).filter(|&index| self.varies(ctx, index)) {
                    node.inputs[index] = self.stack_at_rank(ctx.name(index), output.rank())?;
                }
            }
            "Expand" if !self.varies(ctx, 1) => {
                node.inputs[0] = self.stack_at_rank(ctx.name(0), output.rank())?
            }
            "Gather" if self.varies(ctx, 1) && ctx.axis(0)? == 0 => {
                let indices = b.unsqueeze(&self.stack(ctx.name(1))?, &[-1]);
                node = Node::new("GatherND", &[&self.stack(ctx.name(0))?, &indices], &[])
                    .with("batch_dims", 1);
            }
            "ScatterND" => {
                node.inputs = (0..3)
                    .map(|index| self.stack(ctx.name(index)))
                    .collect::<Result<_>>()?;
                node.inputs[1] = self.with_sample_numbers(&node.inputs[1], ctx.input(1).rank());
            }
            // The reshape that follows every stacked node does their work.
            "Identity" | "Flatten" | "Squeeze" | "Unsqueeze" if output.count().is_some() => {
                node = Node::new("Identity", &[&self.stack(ctx.name(0))?], &[]);
            }
            _ => {
                node = self.with_shifted_axes(ctx)?;
                let operands = operand_count(ctx.node);
                let settings_vary =
                    (operands..ctx.node.inputs.len()).any(|index| self.varies(ctx, index));
                ensure!(!settings_vary, "its settings differ between samples");
                for index in 0..operands {
                    node.inputs[index] = self.stack(ctx.name(index))?;
                }
            }
        }
        Ok(node)
    }

    /// Returns the node with its settings changed to skip a new first axis of its operands.
    fn with_shifted_axes(&self, ctx: &InferenceContext) -> Result<Node> {
        let b = &self.b;
        let mut node = ctx.node.clone();
        match ctx.node.op_type.as_str() {
            "Softmax" | "LogSoftmax" | "LpNormalization" | "TopK" => {
                node = node.with("axis", ctx.axis(-1)? + 1)
            }
            "Split" | "ArgMax" | "ArgMin" | "Concat" | "Gather" | "GatherElements"
            | "ScatterElements" => {
                node = node.with("axis", ctx.axis(0)? + 1);
            }
            "GatherND" => {
                node = node.with("batch_dims", ctx.node.int("batch_dims").unwrap_or(0) + 1)
            }
            "Slice" => {
                let count = ctx.input(1).count().context("its axes are unknown")? as i64;
                let axes = ctx.ints(3)?.unwrap_or_else(|| (0..count).collect());
                let axes: Vec<usize> = axes
                    .iter()
                    .map(|&axis| ctx.input(0).axis(axis))
                    .collect::<Result<_>>()?;
                let shifted = b.indices(axes.into_iter().map(|axis| axis + 1));
                node.set_input(3, &b.cast(&shifted, ctx.input(1).dtype));
            }
            "Reshape" => node.inputs[1] = b.concat(&[&self.sample_count(), ctx.name(1)], 0),
            "Transpose" => {
                let shifted = reshape::permutation(ctx)?
                    .into_iter()
                    .map(|axis| axis as i64 + 1);
                node = node.with("perm", [0].into_iter().chain(shifted).collect::<Vec<_>>());
            }
            "Tile" => node.inputs[1] = b.concat(&[&b.ints(&[1]), ctx.name(1)], 0),
            kind if kind.starts_with("Reduce") => {
                let axes = reduce::axes(ctx)?;
                ensure!(!axes.is_empty(), "it reduces no axis");
                node.set_input(1, &b.indices(axes.into_iter().map(|axis| axis + 1)));
            }
            _ => bail!("it cannot take a stack of samples"),
        }
        Ok(node)
    }

    /// Puts each sample's number before its indices, in a stack of ScatterND's indices of this
    /// rank.
    fn with_sample_numbers(&self, indices: &str, rank: usize) -> String {
        let b = &self.b;
        let axes: Vec<i64> = (1..=rank as i64).collect();
        let numbers = b.unsqueeze(&b.range(&self.sample_count()), &axes);
        let column = b.concat(&[&b.dims(indices, 0, Some(-1)), &b.ints(&[1])], 0);
        b.concat(&[&b.op("Expand", &[&numbers, &column]), indices], -1)
    }

    /// Writes the value for each sample, along a new first axis.
    fn stack(&self, name: &str) -> Result<String> {
        self.stack_at_rank(name, 0)
    }

    /// Like [`Self::stack`], with axes of size 1 that bring each sample up to `rank`.
    fn stack_at_rank(&self, name: &str, rank: usize) -> Result<String> {
        let b = &self.b;
        let fact = &self.declared[name];
        let padding = b.ints(&vec![1; rank.saturating_sub(fact.rank())]);
        let shape = b.concat(
            &[
                &self.sample_count(),
                &padding,
                &self.sizes_of_one_sample(name, 0..fact.rank()),
            ],
            0,
        );
        let Some(&Place { axis, outer }) = self.places.get(name) else {
            return Ok(b.op("Expand", &[name, &shape]));
        };
        let are_first = outer == 1 && fact.shape[..axis].iter().all(|&size| size == Known(1));
        if are_first {
            return Ok(b.reshape(name, &shape));
        }

        // See the value as [before, samples, after], and bring the samples to the front.
        ensure!(
            outer == 1 || fact.shape[axis].is_known(),
            "the order of its samples depends on a size that varies"
        );
        let sizes_before = b.concat(
            &[
                &b.indices([outer]),
                &self.sizes_of_one_sample(name, 0..axis),
            ],
            0,
        );
        let before = b.reduce("ReduceProd", &sizes_before, &[0], true);
        let three_axes = b.concat(&[&before, &self.sample_count(), &b.ints(&[-1])], 0);
        let split = b.op("Reshape", &[name, &three_axes]);
        Ok(b.reshape(&b.transpose(&split, &[1, 0, 2]), &shape))
    }
}

/// Whether the node broadcasts its inputs over any leading axes. Q and DQ do not, as they may count
/// an axis from the front.
fn broadcasts(ctx: &InferenceContext) -> bool {
    let node = ctx.node;
    let is_elementwise =
        operators::role(node) == Role::Elementwise && !node.op_type.ends_with("Linear");
    is_elementwise || (node.is("MatMul") && ctx.present().all(|fact| fact.rank() > 1))
}

/// Returns how many of a node's first inputs are operands, which are stacked. The rest are
/// settings, which must be the same for all samples.
fn operand_count(node: &Node) -> usize {
    match node.op_type.as_str() {
        "Concat" | "GatherElements" | "ScatterElements" => node.inputs.len(),
        "GatherND" => 2,
        _ => 1,
    }
}
