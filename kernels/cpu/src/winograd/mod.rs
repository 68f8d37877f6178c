//! Both gradients of a 3 × 3 convolution of stride 1, with a quarter of the multiplications.
//!
//! A band of tiles at a time is transformed into 36 planes, which are 36 plain products, and transformed back. The
//! rounding errors are about ten times those of the direct sums, so the forward pass never comes here.

mod transform;

use std::ops::Range;

use rayon::prelude::*;

use crate::chain::Sink;
use crate::product::{Matrix, Output, Product, Rows, Side, Starts};
use crate::scratch::{Parts, Scratch};
use crate::simd::{LINE_FLOATS, MAX_LANES, Vector, multiversion};
use crate::values::{Centred, centred};
use crate::{Convolution, Values};
use transform::{Data, Kernel, Outputs, PLANES, STEP, TILE, Transform, gather, scatter};

/// Of both sets of planes of a band, which should stay in the last cache.
const BAND_FLOATS: usize = 3 << 19;
/// Below these, the transforms cost more than they save. With more weights, their planes outgrow the cache.
const LEAST_CHANNELS: usize = 32;
const LEAST_TILES: usize = 128;
const MOST_WEIGHTS: usize = 256 * 256;

/// A channels-last tensor, cut into tiles.
#[derive(Clone, Copy, Debug)]
struct Image {
    height: usize,
    width: usize,
    channels: usize,
    /// The first tile starts so far before it.
    margins: [isize; 2],
}

#[derive(Clone, Debug)]
pub(crate) struct Winograd {
    x: Image,
    y: Image,
    /// Of one image.
    across: usize,
    down: usize,
    /// The rows of tiles of each band, with its product. All but the last band have the same.
    band_rows: usize,
    rows: usize,
    products: [Product; 2],
}

impl Winograd {
    /// `None` where it would not win.
    pub fn new(conv: &Convolution, is_weight_gradient: bool) -> Option<Self> {
        let ([depth, height, width], inputs, outputs) = (conv.axes, conv.in_channels, conv.out_channels);
        let fits = [height, width]
            .iter()
            .all(|axis| (axis.kernel, axis.stride, axis.dilation) == (3, 1, 1) && axis.pad_before <= 2)
            && (depth.input, depth.output, depth.kernel, conv.groups) == (1, 1, 1, 1)
            && [inputs, outputs]
                .iter()
                .all(|&channels| channels >= LEAST_CHANNELS && channels.is_multiple_of(MAX_LANES));
        let pads = [height.pad_before as isize, width.pad_before as isize];
        let mut x = Image { height: height.input, width: width.input, channels: inputs, margins: pads };
        let mut y = Image { height: height.output, width: width.output, channels: outputs, margins: [0; 2] };
        if !is_weight_gradient {
            (x.margins, y.margins) = ([0; 2], pads.map(|pad| 2 - pad));
        }
        let tiled = if is_weight_gradient { y } else { x };
        let (across, down) = (tiled.width.div_ceil(STEP), tiled.height.div_ceil(STEP));
        let (rows, is_full) = (conv.batch * down, 2 * tiled.width * tiled.height >= across * down * STEP * STEP);
        (fits && is_full && rows * across >= LEAST_TILES && inputs * outputs <= MOST_WEIGHTS).then_some(())?;

        let most_rows = (BAND_FLOATS / (PLANES * (inputs + outputs))).max(LEAST_TILES).div_ceil(across);
        let band_rows = rows.div_ceil(rows.div_ceil(most_rows));
        let product = |rows: usize| {
            let (tiles, plane) = (rows * across, |channels| plane_length(band_rows * across * channels));
            let side = |channels, is_along_depth| Side::new(Matrix::plain(channels), is_along_depth);
            let (of_x, of_y, of_weights) = (plane(inputs), plane(outputs), plane_length(inputs * outputs));
            let (rows, depth, [right, output]) = match is_weight_gradient {
                true => (outputs, tiles, [of_x, of_weights]),
                false => (tiles, outputs, [of_weights, of_x]),
            };
            let starts =
                |index| Starts { left: index * of_y, right: index * right, output: index * output, channel: 0 };
            let (left, right, batch) =
                (side(outputs, !is_weight_gradient), side(inputs, false), (0..PLANES).map(starts).collect());
            Product {
                rows,
                columns: inputs,
                depth,
                left,
                right,
                batch,
                output: Rows::Apart(inputs),
                allows_bf16: false,
            }
        };
        let products = [product(band_rows), product((rows - 1) % band_rows + 1)];
        Some(Self { x, y, across, down, band_rows, rows, products })
    }

    fn bands(&self) -> impl Iterator<Item = (Range<usize>, &Product)> {
        let band = |first: usize| {
            (
                first..self.rows.min(first + self.band_rows),
                &self.products[usize::from(first + self.band_rows >= self.rows)],
            )
        };
        (0..self.rows).step_by(self.band_rows).map(band)
    }

    fn planes(&self, image: Image) -> Scratch {
        Scratch::new(PLANES * plane_length(self.band_rows * self.across * image.channels))
    }

    /// The weight is `[outputs, 3, 3, inputs]`.
    pub fn input_gradient(&self, dy: Values, weight: Values, sink: &mut Sink) {
        let (inputs, outputs, length) = (self.x.channels, self.y.channels, self.x.width * self.x.channels);
        assert!(weight.len() == 9 * inputs * outputs && sink.len() == self.rows / self.down * self.x.height * length);
        let mut kernels = Scratch::new(PLANES * plane_length(inputs * outputs));
        let parts = Parts::of(&mut kernels);
        (0..outputs)
            .into_par_iter()
            .for_each(|output| transform_kernels(weight, dy.common_scale(), output, inputs, parts));

        let (mut of_y, mut of_x) = (self.planes(self.y), self.planes(self.x));
        for (band, product) in self.bands() {
            self.transform(self.y, dy, band.clone(), false, &mut of_y);
            let planes = Parts::of(&mut of_x);
            // SAFETY: each product has a plane of its own.
            unsafe {
                product.run_into(Values::Floats(&of_y), Values::Floats(&kernels), || Planes { planes, adds: false })
            };
            sink.share(band.len(), 1, |rows, writer| {
                let mut lines = Scratch::new(STEP * length);
                for row in rows {
                    restore_row(self, &of_x, row, &mut lines);
                    let (image, first) = ((band.start + row) / self.down, (band.start + row) % self.down * STEP);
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

    pub fn weight_gradient(&self, dy: Values, x: Values, sink: &mut Sink) {
        let (inputs, outputs) = (self.x.channels, self.y.channels);
        assert_eq!(sink.len(), 9 * inputs * outputs);
        let (mut of_y, mut of_x) = (self.planes(self.y), self.planes(self.x));
        let mut sums = Scratch::new(PLANES * plane_length(inputs * outputs));
        for (band, product) in self.bands() {
            self.transform(self.y, dy, band.clone(), true, &mut of_y);
            self.transform(self.x, x, band.clone(), false, &mut of_x);
            let (planes, adds) = (Parts::of(&mut sums), band.start > 0);
            // SAFETY: each product has a plane of its own.
            unsafe { product.run_into(Values::Floats(&of_y), Values::Floats(&of_x), || Planes { planes, adds }) };
        }
        sink.share(outputs, 8, |outputs, writer| {
            let mut gradient = Scratch::new(9 * inputs);
            for output in outputs {
                restore_kernels(&sums, output, dy.common_scale() * x.common_scale(), &mut gradient);
                // SAFETY: each output channel belongs to one task.
                unsafe { writer.put(output * gradient.len(), &gradient) };
            }
        });
    }

    fn transform(&self, image: Image, values: Values, band: Range<usize>, is_outputs: bool, planes: &mut [f32]) {
        assert_eq!(values.len(), self.rows / self.down * image.height * image.width * image.channels);
        let (planes, first) = (Parts::of(planes), band.start);
        band.into_par_iter().for_each(|row| transform_row(self, image, values, [row, row - first], is_outputs, planes));
    }
}

/// An odd number of cache lines, so that a tile's 36 numbers do not share a set of the cache.
fn plane_length(floats: usize) -> usize {
    (floats.div_ceil(LINE_FLOATS) | 1) * LINE_FLOATS
}

struct Planes<'a> {
    planes: Parts<'a, f32>,
    adds: bool,
}

impl Output for Planes<'_> {
    unsafe fn put(&mut self, start: usize, values: &[f32]) {
        let own = unsafe { self.planes.get(start, values.len()) };
        if self.adds { add(values, own) } else { own.copy_from_slice(values) }
    }
}

multiversion! {
    fn add<V>(values: &[f32], sums: &mut [f32]) {
        for (sum, value) in sums.iter_mut().zip(values) {
            *sum += value;
        }
    }
}

impl Image {
    /// Zeros outside the image.
    #[inline(always)]
    fn square<V: Vector, const SIZE: usize>(
        self,
        values: impl Centred,
        image: usize,
        [top, left]: [isize; 2],
        channel: usize,
    ) -> [[V; SIZE]; SIZE] {
        let mut square = [[V::zero(); SIZE]; SIZE];
        assert!(
            (image + 1) * self.height * self.width * self.channels <= values.len()
                && channel + V::LANES <= self.channels
        );
        for (down, line) in square.iter_mut().enumerate() {
            for (across, vector) in line.iter_mut().enumerate() {
                let (row, column) = ((top + down as isize) as usize, (left + across as isize) as usize);
                if row < self.height && column < self.width {
                    // SAFETY: the pixel is in the image, which the assertion covers.
                    *vector = unsafe {
                        values.read(
                            ((image * self.height + row) * self.width + column) * self.channels + channel,
                            V::LANES,
                        )
                    };
                }
            }
        }
        square
    }
}

multiversion! {
    /// `rows` are the row of tiles in the batch, and in its band.
    fn transform_row<V>(plan: &Winograd, image: Image, values: Values, rows: [usize; 2], is_outputs: bool, planes: Parts<f32>) {
        let (index, top) = (rows[0] / plan.down, (rows[0] % plan.down * STEP) as isize - image.margins[0]);
        for column in 0..plan.across {
            let corner = [top, (column * STEP) as isize - image.margins[1]];
            for channel in (0..image.channels).step_by(V::LANES) {
                let tile = centred!(values, |values| match is_outputs {
                    true => Outputs::square(image.square::<V, STEP>(values, index, corner, channel)),
                    false => Data::square(image.square::<V, TILE>(values, index, corner, channel)),
                });
                // SAFETY: each row of tiles belongs to one task.
                unsafe { scatter(tile, planes, planes.len() / PLANES, (rows[1] * plan.across + column) * image.channels + channel) };
            }
        }
    }
}

multiversion! {
    /// Fills four lines of the input's gradient.
    fn restore_row<V>(plan: &Winograd, planes: &[f32], row: usize, lines: &mut [f32]) {
        let Image { width, channels, .. } = plan.x;
        for column in 0..plan.across {
            for channel in (0..channels).step_by(V::LANES) {
                let square: [[V; STEP]; STEP] = Outputs::square(gather(planes, planes.len() / PLANES, (row * plan.across + column) * channels + channel));
                for (down, line) in square.into_iter().enumerate() {
                    for (across, vector) in line.into_iter().enumerate() {
                        if column * STEP + across < width {
                            vector.store(&mut lines[(down * width + column * STEP + across) * channels + channel..][..V::LANES]);
                        }
                    }
                }
            }
        }
    }
}

multiversion! {
    /// The gradient slides the kernel turned by half a circle.
    fn transform_kernels<V>(weight: Values, factor: f32, output: usize, inputs: usize, planes: Parts<f32>) {
        for input in (0..inputs).step_by(V::LANES) {
            let mut kernel = [[V::zero(); 3]; 3];
            for (tap, vector) in kernel.as_flattened_mut().iter_mut().rev().enumerate() {
                let at = (output * 9 + tap) * inputs + input;
                *vector = match weight {
                    Values::Floats(floats) => floats.load::<V>(at, V::LANES).multiply(V::splat(factor)),
                    Values::Levels(levels) => {
                        let channel = output % levels.scales.len();
                        let centred = (levels.bytes, levels.zeros[channel]).load::<V>(at, V::LANES);
                        centred.multiply(V::splat(levels.scales[channel] * factor))
                    }
                };
            }
            // SAFETY: each output channel belongs to one task.
            unsafe { scatter(Kernel::square(kernel), planes, planes.len() / PLANES, output * inputs + input) };
        }
    }
}

multiversion! {
    fn restore_kernels<V>(planes: &[f32], output: usize, factor: f32, gradient: &mut [f32]) {
        let inputs = gradient.len() / 9;
        for input in (0..inputs).step_by(V::LANES) {
            let kernel: [[V; 3]; 3] = Kernel::square(gather(planes, planes.len() / PLANES, output * inputs + input));
            for (tap, vector) in kernel.as_flattened().iter().enumerate() {
                vector.multiply(V::splat(factor)).store(&mut gradient[tap * inputs + input..][..V::LANES]);
            }
        }
    }
}
