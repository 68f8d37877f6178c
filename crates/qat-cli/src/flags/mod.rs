//! The flags that several commands share. Nearly all derive from the libraries' options.

mod data;
mod device;
mod given;
mod loss;
mod quantize;
mod train;

pub use data::{DataFlags, metric, open_alike};
pub use device::DeviceFlags;
pub use given::Given;
pub use loss::{LOSS_FLAG, imply_distillation};
pub use quantize::{QuantizeFlags, TARGETS};
pub use train::TrainFlags;
