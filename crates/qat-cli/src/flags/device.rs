//! The flags that choose a device. [`DeviceOptions`] defines them.

use qat::{Device, DeviceOptions};

use super::given::Given;
use crate::output;

/// The flags `--device`, `--threads` and `--precision`.
pub type DeviceFlags = Given<DeviceOptions>;

impl DeviceFlags {
    /// Opens the device for a command whose work the ranks share.
    pub fn open_for_ranks(&self) -> qat::Result<Device> {
        open(&self.options())
    }

    /// Opens the device for a command that works by itself, without starting MPI.
    pub fn open(&self) -> qat::Result<Device> {
        let mut options = self.options();
        options.alone = true;
        open(&options)
    }
}

fn open(options: &DeviceOptions) -> qat::Result<Device> {
    let device = Device::new(options)?;
    device.notices().iter().for_each(output::notice);
    output::message(format_args!("device: {device}"));
    Ok(device)
}
