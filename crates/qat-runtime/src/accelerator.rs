//! What only a GPU offers, beside running graphs: ways to use its tensors without reading them back.

use std::ffi::c_void;
use std::path::PathBuf;

use anyhow::Result;
use qat_graph::DType;
use qat_plan::chain::Kind;

use crate::buffer::Buffer;

/// The operations of a [`Device`](crate::device::Device) that is a GPU.
pub trait Accelerator {
    /// Sees to it that kept captures are not in the way of buffers with so many 32-bit words.
    fn make_room(&self, words: &[usize]);

    /// Does `work`, whose runs keep no memory for later ones, and so are never captured.
    fn keeping_nothing(&self, work: &mut dyn FnMut());

    /// Copies a run's output to memory of its own. While the output itself is held, the next run has
    /// to write elsewhere, and so cannot be replayed. A buffer on the host stays as it is.
    fn detached(&self, output: Buffer) -> Result<Buffer>;

    /// Finds the least and the greatest value of each float tensor, or `None` for an empty one. If it
    /// holds NaN, one of the two is NaN.
    fn extremes(&self, tensors: &[Buffer]) -> Result<Vec<Option<[f32; 2]>>>;

    /// Starts to count values in these bins.
    fn bin_counter(&self, bins: Bins) -> Box<dyn BinCounter>;

    /// Sorts each sample's values into bands, and sums over each band. The samples lie along the first
    /// axis, and the gradients have the values' shape.
    fn band_sums(&self, bands: Bands, values: &Buffer, gradients: &Buffer)
    -> Result<Vec<BandSums>>;

    /// Gives access to the memory of the float outputs of one run, so that they can be changed in
    /// place.
    fn stretches(&self, outputs: &[Buffer]) -> Result<Box<dyn Stretches>>;

    /// Opens the GPU for another of NVIDIA's libraries. It is `None` unless CUDA drives it.
    fn cuda(&self) -> Option<Result<Box<dyn CudaGpu>>>;
}

/// The number of 32-bit words that a tensor takes on a GPU, where every integer is an int64.
pub(crate) fn word_count(dtype: DType, shape: &[usize]) -> usize {
    let words = if Kind::of(dtype) == Kind::Int { 2 } else { 1 };
    shape
        .iter()
        .fold(words, |count, &size| size.saturating_mul(count))
}

/// Bins of one width. A value beyond the limits counts as the limit, and zeros are counted apart.
#[derive(Clone, Copy, Debug)]
pub struct Bins {
    /// The lower edge of the first bin, and the upper edge of the last.
    pub limits: [f32; 2],
    /// The inverse of a bin's width.
    pub per_unit: f32,
    /// The number of bins.
    pub count: usize,
}

/// Counts of values in [`Bins`], which stay on a GPU until they are complete.
pub trait BinCounter: Send + Sync {
    /// Counts the values of a float tensor.
    fn add(&mut self, values: &Buffer) -> Result<()>;

    /// Waits for the count of each bin, which that of the zeros follows.
    fn finish(self: Box<Self>) -> Result<Vec<u64>>;
}

/// Bands of *sizes*, on each side of 0. A value's size is its magnitude as a share of its side's
/// extreme, and 1 at most. The first band has the greatest sizes, and the last all that are left.
#[derive(Clone, Copy, Debug)]
pub struct Bands {
    /// The extreme of the negative side, and that of the positive.
    pub extremes: [f32; 2],
    /// The width of a band, as a difference between the bits of two float32s.
    pub step: u32,
    /// The number of bands on each side.
    pub count: usize,
}

/// Sums over the values of one sample, other than zeros, and over their gradients.
#[derive(Clone, Debug)]
pub struct BandSums {
    /// For each band, those of the negative side first: the number of its values, the sum of their
    /// gradients, and that of their gradients times their sizes.
    pub bands: Vec<[f32; 3]>,
    /// The sum of the squares of all gradients.
    pub squares: f32,
}

/// Float tensors on a GPU, as the few stretches of memory in which they lie side by side.
pub trait Stretches {
    /// Waits for the GPU, and returns the elements of one tensor after another.
    fn read(&self) -> Result<Vec<f32>>;

    /// Replaces the elements, which come as [`Stretches::read`] gives them.
    fn write(&self, elements: &[f32]);

    /// Waits for the GPU, and lends the memory to another library. Only CUDA can.
    fn lend(&self) -> Result<Box<dyn Loan>>;
}

/// Memory of a GPU that stays in place for as long as this lives.
///
/// # Safety
///
/// Until then, each of its spans must be valid for reads and writes by the GPU.
#[allow(unsafe_code, reason = "C libraries are handed these addresses")]
pub unsafe trait Loan: Send {
    /// The address of each stretch, and the number of floats in it. The gaps between its tensors
    /// count too, and may hold anything.
    fn spans(&self) -> Vec<(u64, usize)>;
}

/// One of NVIDIA's GPUs, with a stream on which another library can work.
///
/// # Safety
///
/// The stream must stay valid for as long as this lives.
#[allow(unsafe_code, reason = "C libraries are handed the stream")]
pub unsafe trait CudaGpu: Send {
    /// A name that no other GPU has, on any machine.
    fn uuid(&self) -> Result<String>;

    /// The copies of NCCL on this machine, with the preferred one first.
    fn nccl_files(&self) -> Vec<PathBuf>;

    /// Makes it the GPU of the calling thread, and returns the `cudaStream_t`.
    fn enter(&self) -> Result<*mut c_void>;

    /// Whether the stream has done all its work.
    fn is_idle(&self) -> Result<bool>;
}
