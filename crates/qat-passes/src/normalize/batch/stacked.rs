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
            let sizes = self.declared[name].sizes()?;
            ensure!(!sizes.is_empty(), "its result has no axis for the samples");
            let shape = self.in_proportion(&self.b.indices(sizes.clone()), sizes.len(), 0);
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
                let tuples = site.input(1).sizes()?;
                let samples = b.unsqueeze(&b.range(&self.count()), &(1..=tuples.len() as i64).collect::<Vec<_>>());
                let column = self.stack_shape(&[&tuples[..tuples.len() - 1], &[1]].concat());
                node.inputs = (0..3).map(|index| self.stack(site.name(index), 0)).collect::<Result<_>>()?;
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
                node.inputs = vec![self.stack(site.name(0), output.rank())?, b.indices(output.sizes()?)];
                return Ok(node);
            }
            _ if operators::role(site.node) == Role::Reshape
                && site.node.outputs.len() == 1
                && !site.node.is("qat.Assume") =>
            {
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

    fn stack_shape(&self, sample: &[usize]) -> String {
        self.b.concat(&[&self.count(), &self.b.indices(sample.iter().copied())], 0)
    }

    /// The value for each sample, along a new first axis. Axes of size 1 bring each up to `rank`.
    fn stack(&self, name: &str, rank: usize) -> Result<String> {
        let (b, sizes) = (&self.b, self.declared[name].sizes()?);
        let shape = self.stack_shape(&[vec![1; rank.saturating_sub(sizes.len())], sizes.clone()].concat());
        let Some(&Place { axis, outer }) = self.places.get(name) else { return Ok(b.op("Expand", &[name, &shape])) };
        let before = sizes[..axis].iter().product::<usize>() * outer;
        if before <= 1 {
            return Ok(b.reshape(name, &shape));
        }
        let after = sizes.iter().product::<usize>() / before;
        let split = b.reshape_to(name, &[&b.indices([before]), &self.count(), &b.indices([after])]);
        Ok(b.reshape(&b.transpose(&split, &[1, 0, 2]), &shape))
    }
}
