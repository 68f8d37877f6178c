//! Runs a node of a batch-1 model on a stack of samples, for nodes that work along the axis where the samples are.
//!
//! Each input gets a new first axis for the samples, so the node's own axes stay as they were for one sample.

use anyhow::{Context, Result, bail, ensure};
use qat_graph::operators::{self, Role, reduce, reshape};
use qat_graph::{Node, Site};

use super::{Place, Rewriter};

impl Rewriter<'_> {
    /// Writes the node. Its outputs have their samples first.
    pub(super) fn write_stacked(&self, source: &Node) -> Result<()> {
        let mut node = self.on_stacks(&self.declared.site(source))?;
        node.outputs = source.outputs.iter().map(|name| self.b.fresh(name)).collect();
        self.b.push(node.clone());
        for (name, stack) in source.outputs.iter().zip(&node.outputs).filter(|(name, _)| !name.is_empty()) {
            let (b, fact) = (&self.b, &self.declared[name]);
            ensure!(fact.rank() > 0, "its result has no axis for the samples");
            let sizes = fact.sizes().map_or_else(|_| b.dims(stack, 1, None), |sizes| b.indices(sizes));
            let shape = self.in_proportion(&sizes, fact.rank(), 0);
            self.b.push(Node::new("Reshape", &[stack, &shape], &[name]));
        }
        Ok(())
    }

    fn on_stacks(&self, site: &Site) -> Result<Node> {
        let (b, mut node) = (&self.b, site.node.clone());
        let varies = |index: usize| self.places.contains_key(site.name(index));
        let output = self.declared.get(site.node.output(0).unwrap_or_default()).context("it has no first output")?;
        let shifted = |default| site.axis(default).map(|axis| axis + 1);
        let all = node.inputs.len();

        // How many of the inputs are stacked. The others must be the same for all samples.
        let stacked = match site.node.op_type.as_str() {
            kind if operators::role(site.node) == Role::Elementwise && !kind.ends_with("Linear")
                || kind == "MatMul" && site.present().all(|fact| fact.rank() > 1) =>
            {
                for index in (0..all).filter(|&index| varies(index)) {
                    node.inputs[index] = self.stack(site.name(index), output.rank())?;
                }
                return Ok(node);
            }
            "Softmax" | "LogSoftmax" | "LpNormalization" | "TopK" => {
                node = node.with("axis", shifted(-1)?);
                1
            }
            "Split" | "ArgMax" | "ArgMin" => {
                node = node.with("axis", shifted(0)?);
                1
            }
            "Concat" | "GatherElements" | "ScatterElements" => {
                node = node.with("axis", shifted(0)?);
                all
            }
            "Gather" if !varies(1) => {
                node = node.with("axis", shifted(0)?);
                1
            }
            "Gather" if site.axis(0)? == 0 => {
                let indices = b.unsqueeze(&self.stack(site.name(1), 0)?, &[-1]);
                return Ok(Node::new("GatherND", &[&self.stack(site.name(0), 0)?, &indices], &[]).with("batch_dims", 1));
            }
            "GatherND" => {
                node = node.with("batch_dims", site.node.int("batch_dims").unwrap_or(0) + 1);
                2
            }
            "ScatterND" => {
                node.inputs = (0..3).map(|index| self.stack(site.name(index), 0)).collect::<Result<_>>()?;
                let axes: Vec<i64> = (1..=site.input(1).rank() as i64).collect();
                let samples = b.unsqueeze(&b.range(&self.count()), &axes);
                let column = b.concat(&[&b.dims(&node.inputs[1], 0, Some(-1)), &b.ints(&[1])], 0);
                node.inputs[1] = b.concat(&[&b.op("Expand", &[&samples, &column]), &node.inputs[1]], -1);
                return Ok(node);
            }
            "Slice" => {
                let count = site.input(1).count().context("its axes are unknown")? as i64;
                let axes = site.ints(3)?.unwrap_or_else(|| (0..count).collect());
                let axes: Vec<usize> = axes.iter().map(|&axis| site.input(0).axis(axis)).collect::<Result<_>>()?;
                let axes = b.indices(axes.into_iter().map(|axis| axis + 1));
                node.set_input(3, &b.cast(&axes, site.input(1).dtype));
                1
            }
            "Expand" if !varies(1) => {
                node.inputs[0] = self.stack(site.name(0), output.rank())?;
                return Ok(node);
            }
            "Reshape" => {
                node.inputs[1] = b.concat(&[&self.count(), site.name(1)], 0);
                1
            }
            "Identity" | "Flatten" | "Squeeze" | "Unsqueeze" if output.count().is_some() => {
                return Ok(Node::new("Identity", &[&self.stack(site.name(0), 0)?], &[]));
            }
            "Transpose" => {
                let order = reshape::permutation(site)?.into_iter().map(|axis| axis as i64 + 1);
                node = node.with("perm", [0].into_iter().chain(order).collect::<Vec<_>>());
                1
            }
            "Tile" => {
                node.inputs[1] = b.concat(&[&b.ints(&[1]), site.name(1)], 0);
                1
            }
            kind if kind.starts_with("Reduce") => {
                let axes = reduce::axes(site)?;
                ensure!(!axes.is_empty(), "it reduces no axis");
                node.set_input(1, &b.indices(axes.into_iter().map(|axis| axis + 1)));
                1
            }
            _ => bail!("it cannot take a stack of samples"),
        };
        ensure!(!(stacked..all).any(varies), "its settings differ between samples");
        for index in 0..stacked {
            node.inputs[index] = self.stack(site.name(index), 0)?;
        }
        Ok(node)
    }

    /// The value for each sample, along a new first axis. Axes of size 1 bring each up to `rank`.
    fn stack(&self, name: &str, rank: usize) -> Result<String> {
        let (b, fact) = (&self.b, &self.declared[name]);
        let padding = b.ints(&vec![1; rank.saturating_sub(fact.rank())]);
        let shape = b.concat(&[&self.count(), &padding, &self.sizes_of_one_sample(name, 0..fact.rank())], 0);
        let Some(&Place { axis, outer }) = self.places.get(name) else { return Ok(b.op("Expand", &[name, &shape])) };
        if outer == 1 && fact.shape[..axis].iter().all(|&size| size == Some(1)) {
            return Ok(b.reshape(name, &shape));
        }
        ensure!(outer == 1 || fact.shape[axis].is_some(), "the order of its samples depends on a size that varies");
        let before = b.concat(&[&b.indices([outer]), &self.sizes_of_one_sample(name, 0..axis)], 0);
        let split = b.op(
            "Reshape",
            &[name, &b.concat(&[&b.reduce("ReduceProd", &before, &[0], true), &self.count(), &b.ints(&[-1])], 0)],
        );
        Ok(b.reshape(&b.transpose(&split, &[1, 0, 2]), &shape))
    }
}
