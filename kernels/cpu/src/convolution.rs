//! Describes a convolution, for all the algorithms that compute one.

use qat_expr::WindowAxis;

/// One of the three computations that training a convolution takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pass {
    /// Computes `y` from the operands `x` and the weight.
    Forward,
    /// Computes the gradient of `x` from the operands `dy` and the weight.
    InputGradient,
    /// Computes the gradient of the weight from the operands `dy` and `x`.
    WeightGradient,
}

/// The sizes of a convolution.
///
/// Images and the weight have their channels last: the weight is
/// `[outputs, taps.., inputs of a group]`.
#[derive(Clone, Copy, Debug)]
pub struct Convolution {
    /// The batch size.
    pub batch: usize,
    /// The input's channels, of all groups.
    pub in_channels: usize,
    /// The output's channels, of all groups.
    pub out_channels: usize,
    /// The number of groups.
    pub groups: usize,
    /// The depth, height and width. A convolution of lower rank has leading axes of size 1.
    pub axes: [WindowAxis; 3],
}

impl Convolution {
    /// Describes a convolution over one to three spatial axes.
    pub fn new(
        batch: usize,
        [in_channels, out_channels]: [usize; 2],
        groups: usize,
        axes: &[WindowAxis],
    ) -> Self {
        assert!(in_channels.is_multiple_of(groups) && out_channels.is_multiple_of(groups));
        Self {
            batch,
            in_channels,
            out_channels,
            groups,
            axes: three_axes(axes),
        }
    }

    /// Returns the input channels of one group.
    pub(crate) fn group_inputs(&self) -> usize {
        self.in_channels / self.groups
    }

    /// Returns the output channels of one group.
    pub(crate) fn group_outputs(&self) -> usize {
        self.out_channels / self.groups
    }

    /// Returns the number of taps in a window.
    pub(crate) fn taps(&self) -> usize {
        self.axes.iter().map(|axis| axis.kernel).product()
    }

    /// Returns the number of input pixels in the whole batch.
    pub(crate) fn input_pixels(&self) -> usize {
        self.batch * self.axes.iter().map(|axis| axis.input).product::<usize>()
    }

    /// Returns the number of output pixels in the whole batch.
    pub(crate) fn output_pixels(&self) -> usize {
        self.batch * self.axes.iter().map(|axis| axis.output).product::<usize>()
    }
}

/// Fills spatial axes up to three, with leading axes of size 1.
pub(crate) fn three_axes(axes: &[WindowAxis]) -> [WindowAxis; 3] {
    let unit = WindowAxis {
        input: 1,
        output: 1,
        kernel: 1,
        stride: 1,
        dilation: 1,
        pad_before: 0,
        pad_after: 0,
    };
    let mut all = [unit; 3];
    all[3 - axes.len()..].copy_from_slice(axes);
    all
}
