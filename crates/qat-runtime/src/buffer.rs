//! A tensor that may be on a device, with no burn type in sight.

use std::any::Any;

use anyhow::Result;
use qat_graph::{DType, Tensor};

use crate::array::Array;
use crate::engine::Engine;

/// A tensor on the host or on a device.
///
/// Clones share the data. A run overwrites a buffer only if it was given the last handle on it.
pub struct Buffer {
    dtype: DType,
    shape: Vec<usize>,
    storage: Box<dyn BufferData>,
}

/// The elements of a buffer, wherever they lie.
trait BufferData: Any + Send + Sync {
    /// Another handle on the same elements.
    fn share(&self) -> Box<dyn BufferData>;
    /// Copies the elements to the host, unless they are there.
    fn into_host(self: Box<Self>) -> Result<Tensor>;
}

impl BufferData for Tensor {
    fn share(&self) -> Box<dyn BufferData> {
        Box::new(self.clone())
    }

    fn into_host(self: Box<Self>) -> Result<Tensor> {
        Ok(*self)
    }
}

/// Elements on the device of the engine `E`.
struct OnDevice<E: Engine>(Array<E::Backend>);

impl<E: Engine> BufferData for OnDevice<E> {
    fn share(&self) -> Box<dyn BufferData> {
        Box::new(Self(self.0.clone()))
    }

    fn into_host(self: Box<Self>) -> Result<Tensor> {
        E::download(self.0)
    }
}

impl Buffer {
    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Copies the tensor to the host, waiting for the device if need be.
    pub fn to_host(&self) -> Result<Tensor> {
        self.clone().into_host()
    }

    /// Moves the tensor to the host, waiting for the device if need be.
    pub fn into_host(self) -> Result<Tensor> {
        Ok(self
            .storage
            .into_host()?
            .reshaped(&self.shape)
            .cast(self.dtype))
    }

    /// Wraps an array of the engine `E`, with the type and shape that it stands for.
    pub(crate) fn new<E: Engine>(
        dtype: DType,
        shape: Vec<usize>,
        array: Array<E::Backend>,
    ) -> Self {
        Self {
            dtype,
            shape,
            storage: Box::new(OnDevice::<E>(array)),
        }
    }

    /// The data, if it is on this engine's device.
    pub(crate) fn own_array<E: Engine>(&self, engine: &E) -> Option<&Array<E::Backend>> {
        let OnDevice(array) = (&*self.storage as &dyn Any).downcast_ref::<OnDevice<E>>()?;
        (array.device() == *engine.device()).then_some(array)
    }

    /// The data, if it belongs to an engine of type `E`, on whatever device.
    pub(crate) fn array_mut<E: Engine>(&mut self) -> Option<&mut Array<E::Backend>> {
        let OnDevice(array) = (&mut *self.storage as &mut dyn Any).downcast_mut::<OnDevice<E>>()?;
        Some(array)
    }

    /// Takes the data out, if it is on this engine's device.
    pub(crate) fn into_own_array<E: Engine>(self, engine: &E) -> Option<Array<E::Backend>> {
        self.own_array(engine).cloned()
    }

    /// Takes the data out, copying it unless it is already on this engine's device.
    pub(crate) fn into_array<E: Engine>(self, engine: &E) -> Result<Array<E::Backend>> {
        match self.own_array(engine) {
            Some(array) => Ok(array.clone()),
            None => Ok(engine.upload(self.into_host()?)),
        }
    }

    /// The same tensor on this engine's device.
    pub(crate) fn held_by<E: Engine>(self, engine: &E) -> Result<Self> {
        if self.own_array(engine).is_some() {
            return Ok(self);
        }
        Ok(Self::new::<E>(
            self.dtype,
            self.shape.clone(),
            self.into_array(engine)?,
        ))
    }
}

impl From<Tensor> for Buffer {
    fn from(tensor: Tensor) -> Self {
        Self {
            dtype: tensor.dtype(),
            shape: tensor.shape().to_vec(),
            storage: Box::new(tensor),
        }
    }
}

impl Clone for Buffer {
    fn clone(&self) -> Self {
        Self {
            dtype: self.dtype,
            shape: self.shape.clone(),
            storage: self.storage.share(),
        }
    }
}
