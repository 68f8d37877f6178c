//! Transposed convolution. It is the gradient of a convolution for its input, so it expands to
//! `qat.ConvInputGrad` and runs on that operator's kernels.

use anyhow::{Context, Result, ensure};
use qat_expr::Dim::Known;
use qat_expr::show_dims;

use super::Declared::{Int, Ints};
use super::Operator;
use super::broadcast::{agree, common_type};
use super::conv::{groups, window};
use super::layer::{LayerKind, LayerSpec};
use super::window::{AUTO_PAD, Window, sizes_attribute};
use crate::context::InferenceContext;
use crate::graph::{Builder, Node};

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[Operator::composite("ConvTranspose", 2..=3, expand)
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

fn expand(ctx: &InferenceContext, b: &Builder) -> Result<Vec<String>> {
    let x = ctx.float_input(0)?;
    let weight = ctx.input(1);
    let window = window(ctx.node, &weight.shape)?;
    let groups = groups(ctx.node)?;
    common_type(ctx.present())?;
    ensure!(
        x.rank() == weight.rank() && agree(&x.shape[1..2], &weight.shape[..1]).is_ok(),
        "an input of shape {} does not fit a weight of shape {}",
        show_dims(&x.shape),
        show_dims(&weight.shape)
    );
    let spatial_axes: Vec<i64> = (1..=window.rank() as i64).collect();
    let y = ConvTranspose {
        ctx,
        b,
        window,
        groups,
    }
    .without_bias()?;

    let Some(bias) = ctx.optional(2) else {
        return Ok(vec![y]);
    };
    let channels = weight.shape[1] * Known(groups);
    agree(&bias.shape, &[channels]).context("its bias does not fit its weight")?;
    Ok(vec![b.add(&y, &b.unsqueeze(ctx.name(2), &spatial_axes))])
}

/// A ConvTranspose node that is being expanded.
///
/// Its sizes are written one axis at a time, so that those which are static stay known.
struct ConvTranspose<'a> {
    ctx: &'a InferenceContext<'a>,
    b: &'a Builder,
    window: Window,
    groups: usize,
}

impl ConvTranspose<'_> {
    /// Writes the node's output before the bias is added.
    fn without_bias(&self) -> Result<String> {
        let node = self.ctx.node;
        let rank = self.window.rank();
        let output_padding = sizes_attribute(node, "output_padding", rank, 0)?;
        let pads = match node.text("auto_pad") {
            None | Some("NOTSET") => sizes_attribute(node, "pads", 2 * rank, 0)?,
            Some(_) => vec![0; 2 * rank],
        };
        if let Some(sizes) = self.requested_sizes()? {
            return Ok(self.fitted(&sizes, &output_padding));
        }
        if output_padding
            .iter()
            .zip(&self.window.strides)
            .all(|(extra, stride)| extra < stride)
        {
            return Ok(self.input_gradient(&pads, &output_padding));
        }
        // No convolution has an input with a whole stride to spare, so Pad must add that.
        let mut amounts: Vec<i64> = pads.iter().map(|&pad| -(pad as i64)).collect();
        for (after, &extra) in amounts[rank..].iter_mut().zip(&output_padding) {
            *after += extra as i64;
        }
        Ok(self.whole_padded(&self.b.ints(&amounts)))
    }

    /// Writes the input's size along a spatial axis, times the stride.
    fn strided_size(&self, axis: usize) -> String {
        let size = self.b.dim(self.ctx.name(0), axis as i64 + 2);
        self.b
            .mul(&size, &self.b.indices([self.window.strides[axis]]))
    }

    /// Writes the number of positions that the windows span along a spatial axis, plus `more`.
    fn reach(&self, axis: usize, more: i64) -> String {
        let overlap = self.window.extent(axis) as i64 - self.window.strides[axis] as i64;
        self.b
            .add(&self.strided_size(axis), &self.b.ints(&[overlap + more]))
    }

    /// Writes the output's spatial sizes, if the node fixes those and lets the pads follow.
    fn requested_sizes(&self) -> Result<Option<Vec<String>>> {
        let node = self.ctx.node;
        let rank = self.window.rank();
        let given = node.ints("output_shape").unwrap_or_default();
        if given.is_empty() {
            return Ok(match node.text("auto_pad") {
                Some("SAME_UPPER" | "SAME_LOWER") => {
                    Some((0..rank).map(|axis| self.strided_size(axis)).collect())
                }
                _ => None,
            });
        }
        // Some exporters put the batch and the channels first.
        let sizes = if given.len() == rank + 2 {
            &given[2..]
        } else {
            given
        };
        let is_valid = sizes.len() == rank && sizes.iter().all(|size| (1..1 << 32).contains(size));
        ensure!(
            is_valid,
            "output_shape {given:?} must have {rank} positive values"
        );
        Ok(Some(
            sizes.iter().map(|&size| self.b.ints(&[size])).collect(),
        ))
    }

    /// Writes the output as the input gradient of a convolution with these pads. Each
    /// `output_padding` must be less than its stride.
    fn input_gradient(&self, pads: &[usize], output_padding: &[usize]) -> String {
        let b = self.b;
        let x = self.ctx.name(0);
        let weight = self.ctx.name(1);
        let rank = self.window.rank();
        let batch_size = b.dim(x, 0);
        let channels = b.mul(&b.dim(weight, 1), &b.indices([self.groups]));
        let mut shape = vec![batch_size, channels];
        for axis in 0..rank {
            let cut = pads[axis] + pads[rank + axis];
            shape.push(self.reach(axis, output_padding[axis] as i64 - cut as i64));
        }
        let convolution = Node::default()
            .with("kernel_shape", self.window.kernel.as_slice())
            .with("strides", self.window.strides.as_slice())
            .with("dilations", self.window.dilations.as_slice())
            .with("pads", pads)
            .with("group", self.groups);
        b.op_like(
            "qat.ConvInputGrad",
            &[x, weight, &b.concat_all(&shape, 0)],
            &convolution,
        )
    }

    /// Writes all that the windows span, padded by these amounts. Negative ones cut.
    fn whole_padded(&self, amounts: &str) -> String {
        let rank = self.window.rank();
        let whole = self.input_gradient(&vec![0; 2 * rank], &vec![0; rank]);
        self.b
            .op("Pad", &[&whole, amounts, "", &self.b.indices(2..rank + 2)])
    }

    /// Writes the output with both ends cut evenly to reach these sizes. As in onnxruntime, a
    /// shortfall is made up at the end.
    fn fitted(&self, sizes: &[String], output_padding: &[usize]) -> String {
        let b = self.b;
        let cuts_more_first = self.ctx.node.text("auto_pad") != Some("SAME_UPPER");
        let mut before = Vec::new();
        let mut after = Vec::new();
        for (axis, size) in sizes.iter().enumerate() {
            let full_size = self.reach(axis, output_padding[axis] as i64);
            let surplus = b.op("Max", &[&b.sub(&full_size, size), &b.int(0)]);
            let cut = b.div(&b.add(&surplus, &b.int(cuts_more_first.into())), &b.int(2));
            before.push(b.op("Neg", &[&cut]));
            after.push(b.sub(&b.add(size, &cut), &self.reach(axis, 0)));
        }
        self.whole_padded(&b.concat_all(&[before, after].concat(), 0))
    }
}
