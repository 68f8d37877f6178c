//! The sliding window that convolution and pooling share.

use anyhow::{Context, Result, ensure};
use qat_expr::Dim::Known;
pub use qat_expr::WindowAxis;
use qat_expr::{Dim, Term};

use super::Declared::{self, Choice};
use crate::graph::{AttributeValue, Builder, Node};

/// The attribute that makes the pads follow from the input's size.
pub const AUTO_PAD: Declared = Choice("auto_pad", &["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]);

/// The sliding window of a convolution or a pool, with one entry for each spatial axis.
#[derive(Clone, Debug)]
pub struct Window {
    /// The number of taps.
    pub kernel: Vec<usize>,
    /// The distance from one window to the next.
    pub strides: Vec<usize>,
    /// The distance from one tap to the next.
    pub dilations: Vec<usize>,
    padding: Padding,
    /// Whether a last window may hang over the end of the padding.
    ceil_mode: bool,
}

/// How much padding the input gets.
#[derive(Clone, Debug)]
enum Padding {
    /// The amounts before each axis, then the amounts after.
    Explicit(Vec<usize>),
    /// Enough padding to give one output per stride. An odd amount puts the extra position first if
    /// `lower`.
    Same { lower: bool },
}

/// Reads an attribute of `count` small sizes, one or two for each spatial axis. `min` is both the
/// lowest valid size and the default.
pub fn sizes_attribute(node: &Node, name: &str, count: usize, min: usize) -> Result<Vec<usize>> {
    let given = node.ints(name).unwrap_or_default();
    if given.is_empty() {
        return Ok(vec![min; count]);
    }
    ensure!(
        given.len() == count,
        "{name} {given:?} must have {count} values"
    );
    let valid_sizes = min as i64..1 << 24;
    ensure!(
        given.iter().all(|size| valid_sizes.contains(size)),
        "{name} {given:?} is out of range"
    );
    Ok(given.iter().map(|&size| size as usize).collect())
}

impl Window {
    /// Reads the window from a node's attributes. `weight` gives the spatial sizes of a
    /// convolution's weight, where `kernel_shape` is optional.
    pub fn parse(node: &Node, weight: Option<&[Dim]>) -> Result<Self> {
        let from_weight: Option<Vec<usize>> =
            weight.and_then(|sizes| sizes.iter().map(|size| size.known()).collect());
        let kernel = match node.ints("kernel_shape") {
            Some(given) => sizes_attribute(node, "kernel_shape", given.len(), 1)?,
            None => from_weight
                .clone()
                .context("it lacks the attribute 'kernel_shape'")?,
        };
        let fits = from_weight.is_none_or(|sizes| sizes == kernel) && !kernel.contains(&0);
        ensure!(fits, "kernel_shape {kernel:?} does not fit its weight");
        let rank = kernel.len();
        ensure!(
            (1..=3).contains(&rank),
            "it has {rank} spatial axes, and 1 to 3 are supported"
        );
        let auto_pad = node.text("auto_pad").unwrap_or("NOTSET");
        let padding = match auto_pad {
            "SAME_UPPER" | "SAME_LOWER" => Padding::Same {
                lower: auto_pad == "SAME_LOWER",
            },
            "VALID" => Padding::Explicit(vec![0; 2 * rank]),
            _ => Padding::Explicit(sizes_attribute(node, "pads", 2 * rank, 0)?),
        };
        Ok(Self {
            kernel,
            strides: sizes_attribute(node, "strides", rank, 1)?,
            dilations: sizes_attribute(node, "dilations", rank, 1)?,
            padding,
            ceil_mode: node.flag("ceil_mode"),
        })
    }

    /// Returns the number of spatial axes.
    pub fn rank(&self) -> usize {
        self.kernel.len()
    }

    /// Returns the distance that the taps of one window cover.
    pub fn extent(&self, axis: usize) -> usize {
        (self.kernel[axis] - 1) * self.dilations[axis] + 1
    }

    /// Works out the padding and the output size of one spatial axis, from the input's size.
    fn axis(&self, axis: usize, input: usize) -> Result<WindowAxis> {
        let extent = self.extent(axis);
        let stride = self.strides[axis];
        ensure!(input > 0, "its input is empty along spatial axis {axis}");
        let (pad_before, pad_after) = match &self.padding {
            Padding::Explicit(pads) => (pads[axis], pads[self.rank() + axis]),
            Padding::Same { lower } => {
                let total = ((input.div_ceil(stride) - 1) * stride + extent).saturating_sub(input);
                let before = (total + usize::from(*lower)) / 2;
                (before, total - before)
            }
        };
        let overhang = if self.ceil_mode { stride - 1 } else { 0 };
        let room = (input + pad_before + pad_after + overhang).checked_sub(extent);
        let room =
            room.with_context(|| format!("a window of {extent} does not fit an axis of {input}"))?;
        let mut output = room / stride + 1;
        // A last window that would start in the padding is dropped.
        if self.ceil_mode && (output - 1) * stride >= input + pad_before {
            output -= 1;
        }
        let kernel = self.kernel[axis];
        let dilation = self.dilations[axis];
        Ok(WindowAxis {
            input,
            output,
            kernel,
            stride,
            dilation,
            pad_before,
            pad_after,
        })
    }

    /// Returns the geometry of each spatial axis. The shape `input` includes the batch and the
    /// channels.
    pub fn axes(&self, input: &[usize]) -> Result<Vec<WindowAxis>> {
        self.check_rank(input.len())?;
        input[2..]
            .iter()
            .enumerate()
            .map(|(axis, &size)| self.axis(axis, size))
            .collect()
    }

    /// Returns the shape of the output, which has this many channels.
    pub fn output_shape(&self, input: &[Dim], channels: Dim) -> Result<Vec<Dim>> {
        self.check_rank(input.len())?;
        let mut shape = vec![input[0], channels];
        for (axis, &size) in input[2..].iter().enumerate() {
            shape.push(match size {
                Known(size) => Known(self.axis(axis, size)?.output),
                _ => self.symbolic_output(axis, size).into(),
            });
        }
        Ok(shape)
    }

    /// Returns the output's size along a spatial axis whose size varies.
    fn symbolic_output(&self, axis: usize, input: Dim) -> Option<Term> {
        let term = |size: usize| Known(size).term();
        let reach = match &self.padding {
            // Whether the last window counts depends on the size.
            Padding::Explicit(_) if self.ceil_mode => return None,
            Padding::Explicit(pads) => {
                term(self.extent(axis))? - term(pads[axis])? - term(pads[self.rank() + axis])?
            }
            Padding::Same { .. } => Term::from(1),
        };
        let steps = (input.term()? - reach).divided_by(term(self.strides[axis])?)?;
        Some(steps + Term::from(1))
    }

    fn check_rank(&self, rank: usize) -> Result<()> {
        ensure!(
            rank == self.rank() + 2,
            "a window of shape {:?} does not fit an input of rank {rank}",
            self.kernel
        );
        Ok(())
    }

    /// Returns the strides and dilations as attributes, for an operator in a function body.
    pub fn spacing(&self) -> Vec<(&'static str, AttributeValue)> {
        vec![
            ("strides", self.strides.as_slice().into()),
            ("dilations", self.dilations.as_slice().into()),
        ]
    }

    /// Writes where each tap of each window lies along one axis of the padded input, as a matrix
    /// of `[taps, windows]`. `counts` holds the number of windows along each axis.
    pub fn tap_positions(&self, b: &Builder, counts: &str, axis: usize) -> String {
        let along_axis = |sizes: &str, step: usize| {
            let size = b.gather(sizes, &b.indices([axis]), 0);
            let trailing_axes: Vec<i64> = (1..(self.rank() - axis) as i64).collect();
            let line = b.unsqueeze(&b.mul(&b.range(&size), &b.int(step as i64)), &trailing_axes);
            b.reshape(&b.op("Expand", &[&line, sizes]), &b.ints(&[-1]))
        };
        let taps = along_axis(&b.indices(self.kernel.clone()), self.dilations[axis]);
        b.add(
            &b.unsqueeze(&taps, &[1]),
            &along_axis(counts, self.strides[axis]),
        )
    }

    /// Writes the geometry as nodes, for an input of `input_shape` and its output `output`.
    pub fn write_geometry(&self, b: &Builder, input_shape: &str, output: &str) -> Geometry {
        let input = b.gather(input_shape, &b.indices(2..self.rank() + 2), 0);
        let last_start = b.mul(
            &b.sub(&b.dims(output, 2, None), &b.int(1)),
            &b.indices(self.strides.clone()),
        );
        let reach = b.add(
            &last_start,
            &b.indices((0..self.rank()).map(|axis| self.extent(axis))),
        );
        let (before, after) = match &self.padding {
            Padding::Explicit(pads) => (
                b.indices(pads[..self.rank()].to_vec()),
                b.indices(pads[self.rank()..].to_vec()),
            ),
            Padding::Same { lower } => {
                let total = b.op("Max", &[&b.sub(&reach, &input), &b.int(0)]);
                let before = b.div(&b.add(&total, &b.int((*lower).into())), &b.int(2));
                (before.clone(), b.sub(&total, &before))
            }
        };
        Geometry {
            rank: self.rank(),
            input,
            reach,
            before,
            after,
        }
    }
}

/// The sizes of a window's spatial axes, as the names of vectors in a function body. See
/// [`WindowAxis`].
pub struct Geometry {
    rank: usize,
    /// The sizes of the input.
    pub input: String,
    /// How many positions the windows span, from the start of the padding.
    pub reach: String,
    /// The padding before each axis.
    pub before: String,
    /// The padding after each axis.
    pub after: String,
}

impl Geometry {
    /// Pads the spatial axes of `x` with `before` zeros in front and enough behind, and then keeps
    /// `size` positions from `start`.
    pub fn reframe(&self, b: &Builder, x: &str, before: &str, start: &str, size: &str) -> String {
        let axes = b.indices(2..self.rank + 2);
        let end = b.add(start, size);
        let available = b.add(before, &b.dims(x, 2, None));
        let after = b.op("Max", &[&b.sub(&end, &available), &b.int(0)]);
        let padded = b.op("Pad", &[x, &b.concat(&[before, &after], 0), "", &axes]);
        b.op("Slice", &[&padded, start, &end, &axes])
    }

    /// Pads or cuts a tensor of the input's sizes to the positions that the windows span.
    pub fn input_to_reach(&self, b: &Builder, x: &str) -> String {
        self.reframe(
            b,
            x,
            &self.before,
            &b.ints(&vec![0; self.rank]),
            &self.reach,
        )
    }

    /// Cuts or pads the positions that the windows span to the input's sizes, which undoes
    /// [`Geometry::input_to_reach`].
    pub fn reach_to_input(&self, b: &Builder, x: &str) -> String {
        self.reframe(
            b,
            x,
            &b.ints(&vec![0; self.rank]),
            &self.before,
            &self.input,
        )
    }
}
