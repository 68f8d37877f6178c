//! A tensor on a burn backend, whose rank and kind (float, integer or boolean) are known only at
//! run time.
//!
//! On a device, every float is a float32 and every integer an int64; the execution plan remembers
//! the graph's own types. burn has no rank 0, so a scalar has shape `[1]`. Methods convert between
//! the three kinds as they need to.

mod layout;
mod math;

use anyhow::{Context, Result};
use burn_backend::tensor::{BoolTensor, FloatTensor, IntTensor};
use burn_backend::{
    Backend, BoolDType, FloatDType, IntDType, Shape, TensorData, TensorMetadata, try_read_sync,
};
use qat_graph::{DType, Tensor};

/// A tensor on a burn backend. Clones share the data.
#[derive(Clone)]
pub enum Array<B: Backend> {
    /// Float32 elements.
    Float(FloatTensor<B>),
    /// Int64 elements.
    Int(IntTensor<B>),
    /// Boolean elements.
    Bool(BoolTensor<B>),
}

/// A shape as burn takes it, with `[1]` for a scalar.
fn burn_shape(shape: &[usize]) -> Shape {
    if shape.is_empty() {
        Shape::from([1])
    } else {
        Shape::from(shape.to_vec())
    }
}

impl<B: Backend> Array<B> {
    /// Copies a tensor to a device, widening its elements to one of the three kinds.
    pub fn upload(tensor: Tensor, device: &B::Device) -> Self {
        let shape = burn_shape(tensor.shape());
        if tensor.dtype().is_integer() || tensor.dtype() == DType::Bool {
            let array = Self::Int(B::int_from_data(
                TensorData::new(tensor.to_i64().into_owned(), shape),
                device,
            ));
            if tensor.dtype() == DType::Bool {
                Self::Bool(array.bool())
            } else {
                array
            }
        } else {
            Self::Float(B::float_from_data(
                TensorData::new(tensor.into_f32(), shape),
                device,
            ))
        }
    }

    /// Copies the array to the host: floats as float32, integers and booleans as int64.
    pub fn download(self) -> Result<Tensor> {
        const NOT_READY: &str = "the device cannot be read";
        let shape = self.shape();
        if self.is_float() {
            let data = try_read_sync(B::float_into_data(self.float())).context(NOT_READY)??;
            Ok(Tensor::from_f32(&shape, data.try_into_vec()?))
        } else {
            let data = try_read_sync(B::int_into_data(self.int())).context(NOT_READY)??;
            Ok(Tensor::from_i64(&shape, data.try_into_vec()?))
        }
    }

    /// The size of each axis.
    pub fn shape(&self) -> Vec<usize> {
        match self {
            Self::Float(tensor) => tensor.shape().to_vec(),
            Self::Int(tensor) => tensor.shape().to_vec(),
            Self::Bool(tensor) => tensor.shape().to_vec(),
        }
    }

    /// The device that holds the array.
    pub fn device(&self) -> B::Device {
        match self {
            Self::Float(tensor) => tensor.device(),
            Self::Int(tensor) => tensor.device(),
            Self::Bool(tensor) => tensor.device(),
        }
    }

    /// Whether the elements are floats.
    pub fn is_float(&self) -> bool {
        matches!(self, Self::Float(_))
    }

    /// Creates a scalar of the same kind on the same device.
    ///
    /// The device fills it in, because a GPU run that is captured for replay cannot upload.
    pub fn scalar_like(&self, value: f32) -> Self {
        Self::Float(B::float_full(
            burn_shape(&[]),
            value.into(),
            &self.device(),
            FloatDType::F32,
        ))
        .same_kind_as(self)
    }

    /// Float zeros on the same device.
    pub fn zeros(&self, shape: &[usize]) -> Self {
        Self::Float(B::float_zeros(
            burn_shape(shape),
            &self.device(),
            FloatDType::F32,
        ))
    }

    /// Converts to burn's float tensor.
    pub fn float(self) -> FloatTensor<B> {
        match self {
            Self::Float(tensor) => tensor,
            Self::Int(tensor) => B::int_into_float(tensor, FloatDType::F32),
            Self::Bool(tensor) => B::bool_into_float(tensor, FloatDType::F32),
        }
    }

    /// Converts to burn's integer tensor.
    pub fn int(self) -> IntTensor<B> {
        match self {
            Self::Float(tensor) => B::float_into_int(tensor, IntDType::I64),
            Self::Int(tensor) => tensor,
            Self::Bool(tensor) => B::bool_into_int(tensor, IntDType::I64),
        }
    }

    /// Converts to burn's boolean tensor, which is true wherever an element is not 0.
    pub fn bool(self) -> BoolTensor<B> {
        let dtype = self.bool_dtype();
        match self {
            Self::Float(tensor) => B::float_not_equal_elem(tensor, 0.0.into(), dtype),
            Self::Int(tensor) => B::int_not_equal_elem(tensor, 0.into(), dtype),
            Self::Bool(tensor) => tensor,
        }
    }

    /// The same values as a float array.
    pub fn to_float(&self) -> Self {
        Self::Float(self.clone().float())
    }

    /// Converts to floats, integers or booleans, whichever `other` holds.
    pub fn same_kind_as(self, other: &Self) -> Self {
        match other {
            Self::Float(_) => Self::Float(self.float()),
            Self::Int(_) => Self::Int(self.int()),
            Self::Bool(_) => Self::Bool(self.bool()),
        }
    }

    /// Applies one of burn's float functions.
    pub fn map(self, function: impl FnOnce(FloatTensor<B>) -> FloatTensor<B>) -> Self {
        Self::Float(function(self.float()))
    }

    /// Applies the float or the integer form of one of burn's functions.
    pub fn map_number(
        self,
        float: impl FnOnce(FloatTensor<B>) -> FloatTensor<B>,
        int: impl FnOnce(IntTensor<B>) -> IntTensor<B>,
    ) -> Self {
        if self.is_float() {
            self.map(float)
        } else {
            Self::Int(int(self.int()))
        }
    }

    /// How booleans are stored on this device: natively, or else as `u32`. Our GPU kernels read
    /// 32-bit words, where CUDA's default would be bytes.
    fn bool_dtype(&self) -> BoolDType {
        match burn_backend::get_device_settings::<B>(&self.device()).bool_dtype {
            BoolDType::Native => BoolDType::Native,
            _ => BoolDType::U32,
        }
    }
}
