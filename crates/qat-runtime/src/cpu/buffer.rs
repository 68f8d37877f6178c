//! Direct access to the values of a buffer in the CPU's memory.

use anyhow::{Result, ensure};
use burn_flex::FlexDevice;
use qat_graph::DType;

use super::Cpu;
use crate::array::Array;
use crate::buffer::Buffer;

impl Buffer {
    /// The values of a float32 buffer, to read or overwrite. That copies them unless they lie in
    /// the CPU's memory, in order, and this is the only handle on them.
    pub fn floats_mut(&mut self) -> Result<&mut [f32]> {
        let dtype = self.dtype();
        ensure!(
            dtype == DType::Float32,
            "a gradient is {dtype}, and not float32"
        );
        let count = self.shape().iter().product();
        let is_usable = match self.array_mut::<Cpu>() {
            Some(Array::Float(tensor)) => tensor.layout().contiguous_offsets() == Some((0, count)),
            _ => false,
        };
        if !is_usable {
            let copy = Array::upload(self.to_host()?, &FlexDevice);
            *self = Self::new::<Cpu>(dtype, self.shape().to_vec(), copy);
        }
        match self.array_mut::<Cpu>() {
            Some(Array::Float(tensor)) => Ok(&mut tensor.storage_mut()[..count]),
            _ => unreachable!("the values have been put there"),
        }
    }
}
