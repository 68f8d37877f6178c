//! A 3 × 3 convolution of stride 1 and its gradients, with a quarter of the multiplications.
//!
//! A band of tiles at a time is transformed into 36 planes, which are 36 plain GEMMs, and
//! transformed back. The rounding errors are about ten times those of the direct sums, so a
//! forward pass that feeds a quantizer never comes here.
//!
//! The forward pass is computed like the input's gradient, with the two images changing places.

mod planes;
mod transform;

use std::ops::Range;

use qat_expr::WindowAxis;
use rayon::prelude::*;

use crate::chain::Sink;
use crate::convolution::{Convolution, Pass};
use crate::gemm::{BatchOffsets, Gemm, GemmOutput, Matrix, OperandLayout, OutputRows};
use crate::layer::Precision;
use crate::scratch::Scratch;
use crate::shared_slice::SharedSlice;
use crate::simd::{LINE_FLOATS, MAX_LANES, multiversion};
use crate::values::Values;
use planes::{TileRole, restore_kernels, restore_row, transform_kernels, transform_row};
use transform::{PLANES, STEP};

/// The size of both sets of a band's planes, which should stay in the last cache.
const BAND_FLOATS: usize = 3 << 19;
/// With fewer channels, the transforms cost more than they save.
const MIN_CHANNELS: usize = 32;
/// With fewer tiles, the transforms cost more than they save.
const MIN_TILES: usize = 128;
/// With more pairs of input and output channels, the kernels' planes outgrow the cache.
const MAX_WEIGHTS: usize = 256 * 256;

/// A channels-last tensor, cut into tiles.
#[derive(Clone, Copy, Debug)]
struct Image {
    height: usize,
    width: usize,
    channels: usize,
    /// How far above and to the left of the image its first tile starts.
    margins: [isize; 2],
}

/// One pass of a convolution, prepared for Winograd's algorithm.
#[derive(Clone, Debug)]
pub(crate) struct Winograd {
    x: Image,
    y: Image,
    is_forward: bool,
    /// The tiles across one image.
    across: usize,
    /// The tiles down one image.
    down: usize,
    /// The rows of tiles in each band but the last.
    band_rows: usize,
    /// The rows of tiles in the whole batch.
    rows: usize,
    /// The GEMMs of each band but the last.
    full_band: Gemm,
    /// The GEMMs of the last band, which may be short.
    last_band: Gemm,
}

/// Returns whether the algorithm can compute the convolution, with enough channels to pay.
fn is_suitable(conv: &Convolution) -> bool {
    let [depth, height, width] = conv.axes;
    let is_flat = depth.input == 1 && depth.output == 1 && depth.kernel == 1;
    let has_three_taps = |axis: WindowAxis| {
        axis.kernel == 3 && axis.stride == 1 && axis.dilation == 1 && axis.pad_before <= 2
    };
    let fills_vectors =
        |channels: usize| channels >= MIN_CHANNELS && channels.is_multiple_of(MAX_LANES);
    conv.groups == 1
        && is_flat
        && has_three_taps(height)
        && has_three_taps(width)
        && fills_vectors(conv.in_channels)
        && fills_vectors(conv.out_channels)
        && conv.in_channels * conv.out_channels <= MAX_WEIGHTS
}

/// Returns the 36 GEMMs of a band of so many `tiles`, whose planes have room for `max_tiles`.
fn band_gemm(conv: &Convolution, pass: Pass, tiles: usize, max_tiles: usize) -> Gemm {
    let (inputs, outputs) = if pass == Pass::Forward {
        (conv.out_channels, conv.in_channels)
    } else {
        (conv.in_channels, conv.out_channels)
    };
    let x_plane = plane_length(max_tiles * inputs);
    let y_plane = plane_length(max_tiles * outputs);
    let weight_plane = plane_length(inputs * outputs);
    let batch = |right: usize, output: usize| {
        let starts = |plane| BatchOffsets {
            left: plane * y_plane,
            right: plane * right,
            output: plane * output,
            channel: 0,
        };
        (0..PLANES).map(starts).collect()
    };
    let dy = Matrix::plain(outputs);
    let (rows, depth, left, batch) = if pass == Pass::WeightGradient {
        (
            outputs,
            tiles,
            OperandLayout::across_depth(dy),
            batch(x_plane, weight_plane),
        )
    } else {
        (
            tiles,
            outputs,
            OperandLayout::along_depth(dy),
            batch(weight_plane, x_plane),
        )
    };
    let right = if pass == Pass::Forward {
        OperandLayout::along_depth(Matrix::plain(outputs))
    } else {
        OperandLayout::across_depth(Matrix::plain(inputs))
    };
    Gemm {
        rows,
        columns: inputs,
        depth,
        left,
        right,
        batch,
        output: OutputRows::Strided(inputs),
        precision: Precision::Float32,
    }
}

impl Winograd {
    /// Prepares a pass, or returns `None` where the algorithm does not apply or would not win.
    pub fn new(conv: &Convolution, pass: Pass) -> Option<Self> {
        if !is_suitable(conv) {
            return None;
        }
        let [_, height, width] = conv.axes;
        let pads = [height.pad_before as isize, width.pad_before as isize];
        let mut x = Image {
            height: height.input,
            width: width.input,
            channels: conv.in_channels,
            margins: [0; 2],
        };
        let mut y = Image {
            height: height.output,
            width: width.output,
            channels: conv.out_channels,
            margins: [0; 2],
        };
        // One image is cut into squares that do not overlap. The kernel slides over the other.
        let tiled = match pass {
            Pass::Forward => {
                std::mem::swap(&mut x, &mut y);
                y.margins = pads;
                x
            }
            Pass::InputGradient => {
                y.margins = pads.map(|pad| 2 - pad);
                x
            }
            Pass::WeightGradient => {
                x.margins = pads;
                y
            }
        };
        let across = tiled.width.div_ceil(STEP);
        let down = tiled.height.div_ceil(STEP);
        let rows = conv.batch * down;
        let are_tiles_half_full = 2 * tiled.width * tiled.height >= across * down * STEP * STEP;
        if !are_tiles_half_full || rows * across < MIN_TILES {
            return None;
        }

        let max_rows = (BAND_FLOATS / (PLANES * (x.channels + y.channels)))
            .max(MIN_TILES)
            .div_ceil(across);
        let band_rows = rows.div_ceil(rows.div_ceil(max_rows));
        let last_rows = (rows - 1) % band_rows + 1;
        let gemm = |rows: usize| band_gemm(conv, pass, rows * across, band_rows * across);
        Some(Self {
            x,
            y,
            is_forward: pass == Pass::Forward,
            across,
            down,
            band_rows,
            rows,
            full_band: gemm(band_rows),
            last_band: gemm(last_rows),
        })
    }

    /// Yields each band's rows of tiles, with its GEMMs.
    fn bands(&self) -> impl Iterator<Item = (Range<usize>, &Gemm)> {
        (0..self.rows).step_by(self.band_rows).map(|first| {
            let end = self.rows.min(first + self.band_rows);
            (
                first..end,
                if end == self.rows {
                    &self.last_band
                } else {
                    &self.full_band
                },
            )
        })
    }

    /// Returns room for the planes of one band of this image.
    fn planes(&self, image: Image) -> Scratch {
        Scratch::new(PLANES * plane_length(self.band_rows * self.across * image.channels))
    }

    /// Computes the forward pass, or the gradient of the input. Both slide the weight over an image.
    /// The weight is `[outputs, 3, 3, inputs]`.
    pub fn slide(&self, dy: Values, weight: Values, sink: &mut Sink) {
        let inputs = self.x.channels;
        let outputs = self.y.channels;
        let length = self.x.width * self.x.channels;
        assert!(
            weight.len() == 9 * inputs * outputs
                && sink.len() == self.rows / self.down * self.x.height * length
        );
        let mut kernels = Scratch::new(PLANES * plane_length(inputs * outputs));
        let parts = SharedSlice::of(&mut kernels);
        let (filters, depth) = if self.is_forward {
            (inputs, outputs)
        } else {
            (outputs, inputs)
        };
        (0..filters).into_par_iter().for_each(|filter| {
            transform_kernels(
                weight,
                dy.common_scale(),
                filter,
                depth,
                !self.is_forward,
                parts,
            );
        });

        let mut y_planes = self.planes(self.y);
        let mut x_planes = self.planes(self.x);
        for (band, gemm) in self.bands() {
            self.transform(self.y, dy, band.clone(), TileRole::Input, &mut y_planes);
            let planes = SharedSlice::of(&mut x_planes);
            // SAFETY: each GEMM has a plane of its own.
            unsafe {
                gemm.run_into(Values::Floats(&y_planes), Values::Floats(&kernels), || {
                    PlaneOutput {
                        planes,
                        adds: false,
                    }
                })
            };
            sink.share(band.len(), 1, |rows, writer| {
                let mut lines = Scratch::new(STEP * length);
                for row in rows {
                    restore_row(self, &x_planes, row, &mut lines);
                    let image = (band.start + row) / self.down;
                    let first = (band.start + row) % self.down * STEP;
                    // SAFETY: each row of tiles belongs to one task.
                    unsafe {
                        writer.put(
                            (image * self.x.height + first) * length,
                            &lines[..STEP.min(self.x.height - first) * length],
                        )
                    };
                }
            });
        }
    }

    /// Computes the gradient of the weight, which is `[outputs, 3, 3, inputs]`.
    pub fn weight_gradient(&self, dy: Values, x: Values, sink: &mut Sink) {
        let inputs = self.x.channels;
        let outputs = self.y.channels;
        assert_eq!(sink.len(), 9 * inputs * outputs);
        let mut y_planes = self.planes(self.y);
        let mut x_planes = self.planes(self.x);
        let mut sums = Scratch::new(PLANES * plane_length(inputs * outputs));
        for (band, gemm) in self.bands() {
            self.transform(self.y, dy, band.clone(), TileRole::Output, &mut y_planes);
            self.transform(self.x, x, band.clone(), TileRole::Input, &mut x_planes);
            let planes = SharedSlice::of(&mut sums);
            let adds = band.start > 0;
            // SAFETY: each GEMM has a plane of its own.
            unsafe {
                gemm.run_into(Values::Floats(&y_planes), Values::Floats(&x_planes), || {
                    PlaneOutput { planes, adds }
                })
            };
        }
        sink.share(outputs, 8, |outputs, writer| {
            let mut gradient = Scratch::new(9 * inputs);
            for output in outputs {
                restore_kernels(
                    &sums,
                    output,
                    dy.common_scale() * x.common_scale(),
                    &mut gradient,
                );
                // SAFETY: each output channel belongs to one task.
                unsafe { writer.put(output * gradient.len(), &gradient) };
            }
        });
    }

    /// Transforms a band of an image's tiles into planes.
    fn transform(
        &self,
        image: Image,
        values: Values,
        band: Range<usize>,
        role: TileRole,
        planes: &mut [f32],
    ) {
        assert_eq!(
            values.len(),
            self.rows / self.down * image.height * image.width * image.channels
        );
        let planes = SharedSlice::of(planes);
        let first = band.start;
        band.into_par_iter()
            .for_each(|row| transform_row(self, image, values, [row, row - first], role, planes));
    }
}

/// Returns the distance to keep between planes of so many floats. It is an odd number of cache
/// lines, so that a tile's 36 numbers do not share a set of the cache.
fn plane_length(floats: usize) -> usize {
    (floats.div_ceil(LINE_FLOATS) | 1) * LINE_FLOATS
}

/// Takes a GEMM's results into planes.
struct PlaneOutput<'a> {
    planes: SharedSlice<'a, f32>,
    /// Whether the results are added to what the planes hold, instead of replacing it.
    adds: bool,
}

impl GemmOutput for PlaneOutput<'_> {
    unsafe fn put(&mut self, start: usize, values: &[f32]) {
        // SAFETY: the caller promises that no other call takes these elements.
        let own = unsafe { self.planes.get(start, values.len()) };
        if self.adds {
            add(values, own)
        } else {
            own.copy_from_slice(values)
        }
    }
}

multiversion! {
    fn add<V>(values: &[f32], sums: &mut [f32]) {
        for (sum, value) in sums.iter_mut().zip(values) {
            *sum += value;
        }
    }
}
