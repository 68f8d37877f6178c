//! The geometry of the sliding window that convolution and pooling share.

/// One spatial axis of a sliding window, with all its sizes.
///
/// Tap `k` of output `o` reads input `o * stride + k * dilation - pad_before`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WindowAxis {
    /// The length of the input, without padding.
    pub input: usize,
    /// The length of the output, which is the number of windows.
    pub output: usize,
    /// The number of taps in a window.
    pub kernel: usize,
    /// The distance from one window to the next.
    pub stride: usize,
    /// The distance from one tap to the next.
    pub dilation: usize,
    /// The number of padding positions before the input.
    pub pad_before: usize,
    /// The number of padding positions after the input.
    pub pad_after: usize,
}

impl WindowAxis {
    /// Returns how many positions the windows span, from the start of the padding.
    pub fn reach(&self) -> usize {
        (self.output - 1) * self.stride + (self.kernel - 1) * self.dilation + 1
    }
}
