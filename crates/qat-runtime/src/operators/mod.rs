//! The plain operators, written over burn's backend trait so that they run on every device.
//!
//! Each module is a family of operators. Its `kernel` parses a step's attributes once and returns a
//! closure, or `None` if the step is not of that family. Shape rules have checked the inputs.
//!
//! `recurrent` runs a program for each time step, so every engine asks for it by itself.

mod conv;
mod cumulative;
mod elementwise;
mod fourier;
mod gather;
mod host;
mod layout;
mod loss;
mod matmul;
mod optimizer;
mod pool;
mod quantize;
pub mod recurrent;
mod reduce;
mod resize;
mod roi_align;
mod standardize;

use anyhow::{Result, bail};
use burn_backend::Backend;

use crate::kernel::{Kernel, Setup};
pub use conv::ConvGeometry;
pub use matmul::as_matrices;
pub use resize::resized_axes;

/// The plain kernel for a step, from the first family that has one.
pub fn kernel<B: Backend>(setup: &Setup<B>) -> Result<Kernel<B>> {
    let families = [
        conv::kernel,
        cumulative::kernel,
        elementwise::kernel,
        fourier::kernel,
        gather::kernel,
        layout::kernel,
        loss::kernel,
        matmul::kernel,
        optimizer::kernel,
        pool::kernel,
        quantize::kernel,
        reduce::kernel,
        resize::kernel,
        roi_align::kernel,
        standardize::kernel,
        host::kernel,
    ];
    let kind = setup.node().kind();
    for family in families {
        if let Some(kernel) = family(&kind, setup)? {
            return Ok(kernel);
        }
    }
    bail!("the runtime has no kernel for this operator")
}
