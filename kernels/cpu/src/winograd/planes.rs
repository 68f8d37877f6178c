//! Moves images and kernels into Winograd's 36 planes, and results back out of them.

use super::transform::{
    InputTransform, KernelTransform, OutputTransform, PLANES, STEP, TILE, Transform, gather,
    scatter,
};
use super::{Image, Winograd};
use crate::shared_slice::SharedSlice;
use crate::simd::{Vector, multiversion};
use crate::values::{Centred, CentredLevels, Values, centred};

/// The part that an image plays in the algorithm, which decides its transform.
#[derive(Clone, Copy)]
pub enum TileRole {
    /// The kernel slides over it, so it is read in overlapping squares of 6 × 6.
    Input,
    /// It is the gradient of the outputs, and is read in squares of 4 × 4.
    Output,
}

impl Image {
    /// Reads a square of pixels, with a vector of channels for each. Pixels outside the image are
    /// zeros.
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
                let row = (top + down as isize) as usize;
                let column = (left + across as isize) as usize;
                if row < self.height && column < self.width {
                    // SAFETY: the pixel is in the image, which the assertion covers.
                    *vector = unsafe {
                        values.read(
                            ((image * self.height + row) * self.width + column) * self.channels
                                + channel,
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
    /// Transforms one row of tiles. `rows` are its number in the batch, and in its band.
    pub fn transform_row<V>(
        plan: &Winograd,
        image: Image,
        values: Values,
        rows: [usize; 2],
        role: TileRole,
        planes: SharedSlice<f32>,
    ) {
        let index = rows[0] / plan.down;
        let top = (rows[0] % plan.down * STEP) as isize - image.margins[0];
        for column in 0..plan.across {
            let corner = [top, (column * STEP) as isize - image.margins[1]];
            for channel in (0..image.channels).step_by(V::LANES) {
                let tile = centred!(values, |values| match role {
                    TileRole::Output => OutputTransform::square(
                        image.square::<V, STEP>(values, index, corner, channel)
                    ),
                    TileRole::Input => InputTransform::square(
                        image.square::<V, TILE>(values, index, corner, channel)
                    ),
                });
                let at = (rows[1] * plan.across + column) * image.channels + channel;
                // SAFETY: each row of tiles belongs to one task.
                unsafe { scatter(tile, planes, planes.len() / PLANES, at) };
            }
        }
    }
}

multiversion! {
    /// Transforms one row of a band's tiles back, into four lines of the result.
    pub fn restore_row<V>(plan: &Winograd, planes: &[f32], row: usize, lines: &mut [f32]) {
        let Image {
            width, channels, ..
        } = plan.x;
        for column in 0..plan.across {
            for channel in (0..channels).step_by(V::LANES) {
                let at = (row * plan.across + column) * channels + channel;
                let square: [[V; STEP]; STEP] =
                    OutputTransform::square(gather(planes, planes.len() / PLANES, at));
                for (down, line) in square.into_iter().enumerate() {
                    for (across, vector) in line.into_iter().enumerate() {
                        if column * STEP + across < width {
                            let pixel = down * width + column * STEP + across;
                            vector.store(&mut lines[pixel * channels + channel..][..V::LANES]);
                        }
                    }
                }
            }
        }
    }
}

multiversion! {
    /// Transforms the kernels of one output channel, times `factor`. The input's gradient slides
    /// each kernel turned by half a circle, and asks for the taps in reverse.
    pub fn transform_kernels<V>(
        weight: Values,
        factor: f32,
        output: usize,
        inputs: usize,
        is_reversed: bool,
        planes: SharedSlice<f32>,
    ) {
        for input in (0..inputs).step_by(V::LANES) {
            let mut kernel = [[V::zero(); 3]; 3];
            for (tap, vector) in kernel.as_flattened_mut().iter_mut().enumerate() {
                let tap = if is_reversed { 8 - tap } else { tap };
                let at = (output * 9 + tap) * inputs + input;
                *vector = match weight {
                    Values::Floats(floats) => {
                        floats.load::<V>(at, V::LANES).multiply(V::splat(factor))
                    }
                    Values::Levels(levels) => {
                        let channel = output % levels.scales.len();
                        let zero = levels.zeros[channel];
                        let centred = CentredLevels {
                            bytes: levels.bytes,
                            zero,
                        }
                        .load::<V>(at, V::LANES);
                        centred.multiply(V::splat(levels.scales[channel] * factor))
                    }
                };
            }
            // SAFETY: each output channel belongs to one task.
            unsafe {
                scatter(
                    KernelTransform::square(kernel),
                    planes,
                    planes.len() / PLANES,
                    output * inputs + input,
                )
            };
        }
    }
}

multiversion! {
    /// Transforms the planes back into the weight's gradient for one output channel, times
    /// `factor`.
    pub fn restore_kernels<V>(planes: &[f32], output: usize, factor: f32, gradient: &mut [f32]) {
        let inputs = gradient.len() / 9;
        for input in (0..inputs).step_by(V::LANES) {
            let kernel: [[V; 3]; 3] = KernelTransform::square(gather(
                planes,
                planes.len() / PLANES,
                output * inputs + input,
            ));
            for (tap, vector) in kernel.as_flattened().iter().enumerate() {
                vector
                    .multiply(V::splat(factor))
                    .store(&mut gradient[tap * inputs + input..][..V::LANES]);
            }
        }
    }
}
