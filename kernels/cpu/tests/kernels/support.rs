//! Random shapes and operands, and the comparisons that the tests share.

use qat_expr::WindowAxis;
use qat_expr::chain::{Chain, Kind};
use qat_kernels_cpu::{Expression, Layer, Levels, Precision, Values};

/// What a layer of the backward pass may be prepared with.
pub const PRECISIONS: [Precision; 3] = [Precision::Float32, Precision::Int16, Precision::Bf16];

/// A seeded linear congruential generator.
pub struct Random(pub u64);

impl Random {
    /// Returns a number from `low` to `high`, both included.
    pub fn between(&mut self, low: usize, high: usize) -> usize {
        self.0 = self
            .0
            .wrapping_mul(6364136223846793005)
            .wrapping_add(1442695040888963407);
        low + (self.0 >> 33) as usize % (high - low + 1)
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.between(0, choices.len() - 1)]
    }

    /// Returns values in `[-1, 1]`.
    pub fn floats(&mut self, length: usize) -> Vec<f32> {
        (0..length)
            .map(|_| self.between(0, 2_000_000) as f32 / 1e6 - 1.0)
            .collect()
    }

    /// Returns small integers, whose sums and products are exact in any order.
    pub fn integers(&mut self, length: usize) -> Vec<f32> {
        (0..length)
            .map(|_| self.between(0, 8) as f32 - 4.0)
            .collect()
    }

    /// Returns windows of rank 1 to 3, which may stop short of the input's end or lie wholly in
    /// padding.
    pub fn axes(&mut self) -> [WindowAxis; 3] {
        let rank = self.between(1, 3);
        let mut axes = [axis(1, 1, 1, 0); 3];
        for axis in &mut axes[3 - rank..] {
            let input = self.between(1, [70, 14, 5][rank - 1]);
            let kernel = self.between(1, 4);
            let stride = self.pick(&[1, 1, 2, 3]);
            let dilation = self.pick(&[1, 1, 2, 3]);
            let pad = self.between(0, 3);
            let output = (input + pad + self.between(0, 4))
                .saturating_sub((kernel - 1) * dilation + 2)
                / stride
                + 1;
            *axis = WindowAxis {
                input,
                output,
                kernel,
                stride,
                dilation,
                pad_before: pad,
                pad_after: 0,
            };
        }
        axes
    }

    /// Returns windows of rank 1 or 2 with long kernels, and with padding and strides that may
    /// exceed the kernel or the input.
    pub fn extreme_axes(&mut self) -> [WindowAxis; 3] {
        let rank = self.between(1, 2);
        let mut axes = [axis(1, 1, 1, 0); 3];
        for (index, axis) in axes.iter_mut().enumerate().skip(3 - rank) {
            let is_last = index == 2;
            let input = self.between(1, if is_last { 270 } else { 6 });
            let kernel = if is_last {
                self.pick(&[1, 2, 9, 39, 64, 131])
            } else {
                self.between(1, 5)
            };
            let stride = self.pick(&[1, 1, 1, 2, 5, 70]);
            let dilation = self.pick(&[1, 1, 1, 2, 7]);
            let span = (kernel - 1) * dilation + 1;
            let pad_before = self.pick(&[0, span / 2, span - 1, span + 9]);
            let pad_after = self
                .pick(&[0, span / 2, span + 9])
                .max(span.saturating_sub(input + pad_before));
            let output = (input + pad_before + pad_after - span) / stride + 1;
            *axis = WindowAxis {
                input,
                output,
                kernel,
                stride,
                dilation,
                pad_before,
                pad_after,
            };
        }
        axes
    }
}

/// Returns an axis without dilation that has the same padding at both ends.
pub fn axis(input: usize, kernel: usize, stride: usize, pad: usize) -> WindowAxis {
    let output = (input + 2 * pad - kernel) / stride + 1;
    WindowAxis {
        input,
        output,
        kernel,
        stride,
        dilation: 1,
        pad_before: pad,
        pad_after: pad,
    }
}

/// Returns the axes of a square window over a square image.
pub fn square(input: usize, kernel: usize, stride: usize, pad: usize) -> [WindowAxis; 3] {
    [
        axis(1, 1, 1, 0),
        axis(input, kernel, stride, pad),
        axis(input, kernel, stride, pad),
    ]
}

/// Returns the number of elements in an input plane, an output plane and a window.
pub fn sizes(axes: &[WindowAxis; 3]) -> [usize; 3] {
    let volume = |size: fn(&WindowAxis) -> usize| axes.iter().map(size).product();
    [
        volume(|axis| axis.input),
        volume(|axis| axis.output),
        volume(|axis| axis.kernel),
    ]
}

/// Returns every `[output, tap, input]` of a plane that is not padding. Each output's taps come in
/// row-major order.
pub fn connections(axes: &[WindowAxis; 3]) -> Vec<[usize; 3]> {
    let mut all = vec![[0; 3]];
    for axis in axes {
        let mut finer = Vec::new();
        for [output, tap, input] in all {
            for (o, k) in (0..axis.output).flat_map(|o| (0..axis.kernel).map(move |k| (o, k))) {
                if let Some(i) = (o * axis.stride + k * axis.dilation)
                    .checked_sub(axis.pad_before)
                    .filter(|&i| i < axis.input)
                {
                    finer.push([
                        output * axis.output + o,
                        tap * axis.kernel + k,
                        input * axis.input + i,
                    ]);
                }
            }
        }
        all = finer;
    }
    all
}

/// An operand, with the numbers that it stands for.
pub struct Tensor {
    pub numbers: Vec<f32>,
    levels: Option<OwnedLevels>,
}

/// What [`Levels`] borrows.
struct OwnedLevels {
    bytes: Vec<u8>,
    scales: Vec<f32>,
    zeros: Vec<f32>,
}

impl Tensor {
    pub fn floats(numbers: Vec<f32>) -> Self {
        Self {
            numbers,
            levels: None,
        }
    }

    /// Returns floats or levels, with `channels` scales or one. Sums of their products are exact in
    /// any order and format.
    pub fn exact(
        random: &mut Random,
        length: usize,
        channels: usize,
        channel_of: impl Fn(usize) -> usize,
    ) -> Self {
        let integers = random.integers(length);
        let channels = random.pick(&[0, 1, channels, channels]);
        if channels == 0 {
            return Self::floats(integers);
        }
        let common = random.pick(&[None, Some(0), Some(128), Some(255)]);
        let zeros: Vec<f32> = (0..channels)
            .map(|_| common.unwrap_or(random.between(0, 255)) as f32)
            .collect();
        let scales: Vec<f32> = (0..channels)
            .map(|_| random.pick(&[0.5, 1.0, 2.0]))
            .collect();
        let for_element = |all: &[f32], at: usize| all[channel_of(at) % channels];
        let bytes: Vec<u8> = (0..length)
            .map(|at| (for_element(&zeros, at) + integers[at]) as u8)
            .collect();
        let numbers = (0..length)
            .map(|at| (f32::from(bytes[at]) - for_element(&zeros, at)) * for_element(&scales, at))
            .collect();
        Self {
            numbers,
            levels: Some(OwnedLevels {
                bytes,
                scales,
                zeros,
            }),
        }
    }

    pub fn values(&self) -> Values<'_> {
        match &self.levels {
            Some(OwnedLevels {
                bytes,
                scales,
                zeros,
            }) => Values::Levels(Levels {
                bytes,
                scales,
                zeros,
            }),
            None => Values::Floats(&self.numbers),
        }
    }
}

/// Runs a layer with an epilogue that only stores its `length` results.
pub fn run(layer: &Layer, a: Values, b: Values, length: usize) -> Vec<f32> {
    let copy = Expression::new(
        &Chain::copy(&[length], &[length], Kind::Float),
        &[0],
        &[None],
    );
    let mut results = garbage(length);
    assert!(layer.run(
        a,
        b,
        copy.bind(vec![&[]], vec![bytemuck::cast_slice_mut(&mut results)])
    ));
    results
}

/// Returns an output buffer that shows any element left unwritten.
pub fn garbage(length: usize) -> Vec<f32> {
    vec![f32::NAN; length]
}

/// Compares element by element. NaN passes only where NaN is expected.
#[track_caller]
pub fn assert_close(actual: &[f32], expected: &[f32], tolerance: f32, context: &str) {
    assert_eq!(actual.len(), expected.len(), "{context}");
    for (index, (a, e)) in actual.iter().zip(expected).enumerate() {
        let close =
            a == e || (a.is_nan() && e.is_nan()) || (e.is_finite() && (a - e).abs() <= tolerance);
        assert!(close, "element {index} is {a}, expected {e}: {context}");
    }
}

/// Returns the values' bits, with one pattern for every NaN.
pub fn bits(values: &[f32]) -> Vec<u32> {
    values
        .iter()
        .map(|value| if value.is_nan() { f32::NAN } else { *value }.to_bits())
        .collect()
}

/// Runs `body` in a pool of so many threads.
pub fn with_threads<T: Send>(threads: usize, body: impl FnOnce() -> T + Send) -> T {
    rayon::ThreadPoolBuilder::new()
        .num_threads(threads)
        .build()
        .unwrap()
        .install(body)
}
