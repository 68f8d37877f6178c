//! Transposed convolution: the gradient of a convolution for its input, with the kernels of that.

use anyhow::{Context, Result, ensure};

use super::Declared::{Int, Ints};
use super::Operator;
use super::broadcast::{agree, common_type};
use super::conv::{groups, window};
use super::window::{AUTO_PAD, Window, sizes_attribute};
use crate::operators::layer::{LayerKind, LayerSpec};
use crate::{Builder, Node, Site, show_dims};

pub const OPERATORS: &[Operator] = &[Operator::composite("ConvTranspose", 2..=3, expand)
    .attributes(&[
        AUTO_PAD,
        Ints("dilations"),
        Int("group"),
        Ints("kernel_shape"),
        Ints("output_padding"),
        Ints("output_shape"),
        Ints("pads"),
        Ints("strides"),
    ])
    .layer(LayerSpec::new(LayerKind::TransposedConvolution).with_bias(2))
    .parameters(&[1, 2])];

fn expand(site: &Site, b: &Builder) -> Result<Vec<String>> {
    let (node, x, weight) = (site.node, site.float_input(0)?, site.input(1));
    let (window, groups) = (window(node, &weight.shape)?, groups(node)?);
    common_type(site.present())?;
    ensure!(
        x.rank() == weight.rank() && agree(&x.shape[1..2], &weight.shape[..1]).is_ok(),
        "an input of shape {} does not fit a weight of shape {}",
        show_dims(&x.shape),
        show_dims(&weight.shape)
    );
    let (rank, layer) = (window.rank(), Layer { site, b, window, groups });
    let extra = sizes_attribute(node, "output_padding", rank, 0)?;
    let pads = match node.text("auto_pad") {
        None | Some("NOTSET") => sizes_attribute(node, "pads", 2 * rank, 0)?,
        Some(_) => vec![0; 2 * rank],
    };
    let y = match layer.requested_sizes()? {
        Some(sizes) => layer.fitted(&sizes, &extra),
        None if extra.iter().zip(&layer.window.strides).all(|(extra, stride)| extra < stride) => {
            layer.spread(&pads, &extra)
        }
        // No convolution has an input with a whole stride to spare.
        None => {
            let amount = |at: usize| at.checked_sub(rank).map_or(0, |axis| extra[axis] as i64) - pads[at] as i64;
            layer.whole_padded(&b.ints(&(0..2 * rank).map(amount).collect::<Vec<_>>()))
        }
    };
    let Some(bias) = site.optional(2) else { return Ok(vec![y]) };
    let channels = weight.shape[1].map(|per_group| per_group.saturating_mul(groups));
    agree(&bias.shape, &[channels]).context("its bias does not fit its weight")?;
    Ok(vec![b.add(&y, &b.unsqueeze(site.name(2), &(1..=rank as i64).collect::<Vec<_>>()))])
}

/// Sizes are written one axis at a time, so that those which are static stay known.
struct Layer<'a> {
    site: &'a Site<'a>,
    b: &'a Builder,
    window: Window,
    groups: usize,
}

impl Layer<'_> {
    /// The input's size along a spatial axis, times the stride.
    fn strided(&self, axis: usize) -> String {
        self.b.mul(&self.b.dim(self.site.name(0), axis as i64 + 2), &self.b.indices([self.window.strides[axis]]))
    }

    /// How many positions the windows span, and `more`.
    fn reach(&self, axis: usize, more: i64) -> String {
        let overlap = self.window.extent(axis) as i64 - self.window.strides[axis] as i64;
        self.b.add(&self.strided(axis), &self.b.ints(&[overlap + more]))
    }

    /// The output's spatial sizes, where the pads follow from them.
    fn requested_sizes(&self) -> Result<Option<Vec<String>>> {
        let (node, rank) = (self.site.node, self.window.rank());
        let Some(given) = node.ints("output_shape").filter(|given| !given.is_empty()) else {
            let is_same = matches!(node.text("auto_pad"), Some("SAME_UPPER" | "SAME_LOWER"));
            return Ok(is_same.then(|| (0..rank).map(|axis| self.strided(axis)).collect()));
        };
        // Some exporters put the batch and the channels first.
        let sizes = if given.len() == rank + 2 { &given[2..] } else { given };
        let is_valid = sizes.len() == rank && sizes.iter().all(|size| (1..1 << 32).contains(size));
        ensure!(is_valid, "output_shape {given:?} must have {rank} positive values");
        Ok(Some(sizes.iter().map(|&size| self.b.ints(&[size])).collect()))
    }

    /// Each `extra` must be less than its stride.
    fn spread(&self, pads: &[usize], extra: &[usize]) -> String {
        let (b, x, weight, rank) = (self.b, self.site.name(0), self.site.name(1), self.window.rank());
        let mut shape = vec![b.dim(x, 0), b.mul(&b.dim(weight, 1), &b.indices([self.groups]))];
        shape.extend(
            (0..rank).map(|axis| self.reach(axis, extra[axis] as i64 - (pads[axis] + pads[rank + axis]) as i64)),
        );
        let convolution = Node::default()
            .with("kernel_shape", self.window.kernel.as_slice())
            .with("strides", self.window.strides.as_slice())
            .with("dilations", self.window.dilations.as_slice())
            .with("pads", pads)
            .with("group", self.groups);
        b.op_like("qat.ConvInputGrad", &[x, weight, &joined(b, &shape)], &convolution)
    }

    /// All that the windows span, padded by these amounts. Negative ones cut.
    fn whole_padded(&self, amounts: &str) -> String {
        let rank = self.window.rank();
        let whole = self.spread(&vec![0; 2 * rank], &vec![0; rank]);
        self.b.op("Pad", &[&whole, amounts, "", &self.b.indices(2..rank + 2)])
    }

    /// Cuts both ends evenly to reach these sizes. As in onnxruntime, a shortfall is made up at the end.
    fn fitted(&self, sizes: &[String], extra: &[usize]) -> String {
        let (b, cuts_more_first) = (self.b, self.site.node.text("auto_pad") != Some("SAME_UPPER"));
        let amounts = |(axis, size): (usize, &String)| {
            let surplus = b.op("Max", &[&b.sub(&self.reach(axis, extra[axis] as i64), size), &b.int(0)]);
            let cut = b.div(&b.add(&surplus, &b.int(cuts_more_first.into())), &b.int(2));
            (b.op("Neg", &[&cut]), b.sub(&b.add(size, &cut), &self.reach(axis, 0)))
        };
        let (before, after): (Vec<_>, Vec<_>) = sizes.iter().enumerate().map(amounts).unzip();
        self.whole_padded(&joined(b, &[before, after].concat()))
    }
}

fn joined(b: &Builder, pieces: &[String]) -> String {
    b.concat(&pieces.iter().map(String::as_str).collect::<Vec<_>>(), 0)
}
