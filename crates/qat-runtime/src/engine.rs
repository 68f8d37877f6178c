//! The interface between a program and the device that it runs on.

use anyhow::Result;
use burn_backend::Backend;
use qat_graph::{Node, Tensor};

use crate::array::Array;
use crate::check::Check;
use crate::kernel::{Kernel, Setup};

/// A burn backend, and what a device adds to it.
pub trait Engine: Sized + Send + Sync + 'static {
    /// The burn backend that holds the arrays and runs the plain operators.
    type Backend: Backend;

    /// The backend's device.
    fn device(&self) -> &<Self::Backend as burn_backend::BackendTypes>::Device;

    /// Copies a tensor to the device.
    fn upload(&self, tensor: Tensor) -> Array<Self::Backend> {
        Array::upload(tensor, self.device())
    }

    /// Copies an array to the host, as float32 or int64.
    fn download(array: Array<Self::Backend>) -> Result<Tensor> {
        array.download()
    }

    /// Fails, now or when the device is next checked, unless all `lengths` lie in `0..=steps`.
    fn check_lengths(
        &self,
        _node: &Node,
        lengths: Array<Self::Backend>,
        steps: usize,
    ) -> Result<()> {
        match lengths
            .download()?
            .to_i64()
            .iter()
            .find(|&&length| !(0..=steps as i64).contains(&length))
        {
            Some(&length) => Err(Check::SequenceLength { steps }.error([length, 0])),
            None => Ok(()),
        }
    }

    /// The device's own kernel for a step, if it has one. The plain operator is its reference.
    fn fused_kernel(&self, _: &Setup<Self::Backend>) -> Result<Option<Kernel<Self::Backend>>> {
        Ok(None)
    }

    /// Offers the memory of an array that the program no longer needs.
    fn recycle(&self, _: Array<Self::Backend>) {}

    /// Frees the memory that is only kept for later runs.
    fn release_kept_memory(&self) {}
}
