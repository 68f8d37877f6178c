//! The flags that choose a device. [`DeviceOptions`] defines them.

use qat::{Device, DeviceOptions};

use super::given::Given;
use crate::frontend::Shared;

/// The flags `--device`, `--threads` and `--precision`.
pub type DeviceFlags = Given<DeviceOptions>;

impl DeviceFlags {
    /// Opens the device for a command whose work the ranks share.
    pub fn open_for_ranks(&self, frontend: &Shared) -> qat::Result<Device> {
        open(&self.options(), frontend)
    }

    /// Opens the device for a command that works by itself, without starting MPI.
    pub fn open(&self, frontend: &Shared) -> qat::Result<Device> {
        let mut options = self.options();
        options.alone = true;
        open(&options, frontend)
    }
}

fn open(options: &DeviceOptions, frontend: &Shared) -> qat::Result<Device> {
    let device = Device::new(options)?;
    device
        .notices()
        .iter()
        .for_each(|text| frontend.notice(text));
    frontend.message(&format!("device: {device}"));
    Ok(device)
}
