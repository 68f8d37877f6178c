//! The geometry of sliding windows, shared by pooling and convolution.

mod bands;

pub(crate) use bands::{Band, Bands, WINDOWS, store_windows};

/// One spatial axis of a sliding window.
///
/// Output position `o`, tap `k` reads input `o * stride + k * dilation - pad`, which is padding when out of range.
/// `output` is given, so end padding and ceil mode are implied, and trailing input may go unread.
#[derive(Clone, Copy, Debug)]
pub struct WindowAxis {
    pub input: usize,
    pub output: usize,
    pub kernel: usize,
    pub stride: usize,
    pub dilation: usize,
    pub pad: usize,
}

/// Element counts of one input plane, one output plane and one window.
#[derive(Clone, Copy)]
pub(crate) struct Sizes {
    pub input: usize,
    pub output: usize,
    pub taps: usize,
}

impl Sizes {
    pub fn of(axes: &[WindowAxis; 3]) -> Self {
        assert!(axes.iter().all(|axis| axis.stride > 0 && axis.dilation > 0), "a zero stride or dilation in {axes:?}");
        let product = |size: fn(&WindowAxis) -> usize| axes.iter().map(size).product();
        Self {
            input: product(|axis| axis.input),
            output: product(|axis| axis.output),
            taps: product(|axis| axis.kernel),
        }
    }
}
