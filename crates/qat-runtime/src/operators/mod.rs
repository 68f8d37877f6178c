//! Each operator over burn's backend trait, so that it runs on every device. Shape rules have checked the inputs.

mod conv;
mod cumulative;
mod elementwise;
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
mod standardize;

use anyhow::{Result, bail};
use burn_backend::Backend;

use crate::kernel::{Kernel, Setup};
#[cfg(feature = "gpu")]
pub use conv::ConvGeometry;
#[cfg(feature = "gpu")]
pub use matmul::MatMulShapes;
pub use resize::resize_weights;

pub fn kernel<B: Backend>(setup: &Setup<B>) -> Result<Kernel<B>> {
    let families = [
        conv::kernel,
        cumulative::kernel,
        elementwise::kernel,
        gather::kernel,
        layout::kernel,
        loss::kernel,
        matmul::kernel,
        optimizer::kernel,
        pool::kernel,
        quantize::kernel,
        recurrent::kernel,
        reduce::kernel,
        resize::kernel,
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
