//! A tensor that may be on a device, with no burn type in sight.

use std::any::Any;

use anyhow::Result;
use burn_backend::Backend;
use qat_graph::{DType, Tensor};

use crate::array::Array;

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

impl<B: Backend> Storage for Array<B> {
    fn share(&self) -> Box<dyn Storage> {
        Box::new(self.clone())
    }

    fn into_host(self: Box<Self>) -> Result<Tensor> {
        self.download()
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

    pub(crate) fn new<B: Backend>(dtype: DType, shape: Vec<usize>, array: Array<B>) -> Self {
        Self { dtype, shape, storage: Box::new(array) }
    }

    /// Copies the data unless it is already on this backend.
    pub(crate) fn into_array<B: Backend>(self, device: &B::Device) -> Result<Array<B>> {
        match (&*self.storage as &dyn Any).downcast_ref::<Array<B>>() {
            Some(array) => Ok(array.clone()),
            None => Ok(Array::upload(self.into_host()?, device)),
        }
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
