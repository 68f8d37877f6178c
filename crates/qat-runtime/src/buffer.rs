//! A tensor that may be on a device, with no burn type in sight.

use std::any::Any;

use anyhow::{Result, ensure};
use qat_graph::{DType, Tensor};

use crate::array::Array;
use crate::cpu::Cpu;
use crate::kernel::Engine;

/// Clones share the data. A run overwrites a buffer only if it was given the last handle on it.
pub struct Buffer {
    dtype: DType,
    shape: Vec<usize>,
    storage: Box<dyn Storage>,
}

trait Storage: Any + Send + Sync {
    fn share(&self) -> Box<dyn Storage>;
    fn into_host(self: Box<Self>) -> Result<Tensor>;
}

impl Storage for Tensor {
    fn share(&self) -> Box<dyn Storage> {
        Box::new(self.clone())
    }

    fn into_host(self: Box<Self>) -> Result<Tensor> {
        Ok(*self)
    }
}

struct OnDevice<E: Engine>(Array<E::Backend>);

impl<E: Engine> Storage for OnDevice<E> {
    fn share(&self) -> Box<dyn Storage> {
        Box::new(Self(self.0.clone()))
    }

    fn into_host(self: Box<Self>) -> Result<Tensor> {
        E::download(self.0)
    }
}

impl Buffer {
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn to_host(&self) -> Result<Tensor> {
        self.clone().into_host()
    }

    pub fn into_host(self) -> Result<Tensor> {
        Ok(self.storage.into_host()?.reshaped(&self.shape).cast(self.dtype))
    }

    /// The values of a float32 buffer, to read or overwrite. That copies them unless they lie in the CPU's memory, in
    /// order, and this is the only handle on them.
    pub fn floats_mut(&mut self) -> Result<&mut [f32]> {
        ensure!(self.dtype == DType::Float32, "a gradient is {}, and not float32", self.dtype);
        let count = self.shape.iter().product();
        let on_cpu = (&*self.storage as &dyn Any).downcast_ref::<OnDevice<Cpu>>();
        if !matches!(on_cpu, Some(OnDevice(Array::Float(own))) if own.layout().contiguous_offsets() == Some((0, count)))
        {
            let copy = Cpu::new(false, None).upload(self.to_host()?);
            self.storage = Box::new(OnDevice::<Cpu>(copy));
        }
        match (&mut *self.storage as &mut dyn Any).downcast_mut() {
            Some(OnDevice::<Cpu>(Array::Float(own))) => Ok(&mut own.storage_mut()[..count]),
            _ => unreachable!("the values have been put there"),
        }
    }

    pub(crate) fn new<E: Engine>(dtype: DType, shape: Vec<usize>, array: Array<E::Backend>) -> Self {
        Self { dtype, shape, storage: Box::new(OnDevice::<E>(array)) }
    }

    /// The data, if it is on this engine's device.
    pub(crate) fn own_array<E: Engine>(&self, engine: &E) -> Option<&Array<E::Backend>> {
        let OnDevice(array) = (&*self.storage as &dyn Any).downcast_ref::<OnDevice<E>>()?;
        (array.device() == *engine.device()).then_some(array)
    }

    pub(crate) fn into_own_array<E: Engine>(self, engine: &E) -> Option<Array<E::Backend>> {
        self.own_array(engine).cloned()
    }

    /// Copies the data unless it is already on this engine's device.
    pub(crate) fn into_array<E: Engine>(self, engine: &E) -> Result<Array<E::Backend>> {
        match self.own_array(engine) {
            Some(array) => Ok(array.clone()),
            None => Ok(engine.upload(self.into_host()?)),
        }
    }

    pub(crate) fn held_by<E: Engine>(self, engine: &E) -> Result<Self> {
        if self.own_array(engine).is_some() {
            return Ok(self);
        }
        Ok(Self::new::<E>(self.dtype, self.shape.clone(), self.into_array(engine)?))
    }
}

impl From<Tensor> for Buffer {
    fn from(tensor: Tensor) -> Self {
        Self { dtype: tensor.dtype(), shape: tensor.shape().to_vec(), storage: Box::new(tensor) }
    }
}

impl Clone for Buffer {
    fn clone(&self) -> Self {
        Self { dtype: self.dtype, shape: self.shape.clone(), storage: self.storage.share() }
    }
}
