//! Copies tensors into onnxruntime and out of it.

use anyhow::{Result, bail};
use half::{bf16, f16};
use ort::memory::Allocator;
use ort::value::{DynValue, PrimitiveTensorElementType, TensorElementType};
use qat_graph::{DType, Tensor};

/// Defines both conversions for booleans and these types. Each has its name here, its name in
/// onnxruntime, and its Rust type.
macro_rules! conversions {
    ($($ours:ident, $theirs:ident, $element:ty;)*) => {
        /// Copies a tensor into onnxruntime's memory.
        pub fn to_value(tensor: &Tensor) -> Result<DynValue> {
            let bytes = tensor.bytes();
            match tensor.dtype() {
                DType::Bool => filled(tensor.shape(), bytes.iter().map(|&byte| byte != 0)),
                $(DType::$ours => {
                    let elements = bytes.chunks_exact(size_of::<$element>());
                    filled(tensor.shape(), elements.map(bytemuck::pod_read_unaligned::<$element>))
                })*
                other => bail!("a tensor of {other} cannot be passed to onnxruntime"),
            }
        }

        /// Copies a tensor out of onnxruntime's memory.
        pub fn to_tensor(value: &DynValue) -> Result<Tensor> {
            match value.dtype().tensor_type() {
                Some(TensorElementType::Bool) => copied::<bool>(value, DType::Bool),
                $(Some(TensorElementType::$theirs) => copied::<$element>(value, DType::$ours),)*
                _ => bail!("a {} cannot be taken from onnxruntime", value.dtype()),
            }
        }
    };
}

conversions! {
    Float32, Float32, f32;
    Float16, Float16, f16;
    BFloat16, Bfloat16, bf16;
    Float64, Float64, f64;
    Int8, Int8, i8;
    UInt8, Uint8, u8;
    Int16, Int16, i16;
    UInt16, Uint16, u16;
    Int32, Int32, i32;
    UInt32, Uint32, u32;
    Int64, Int64, i64;
    UInt64, Uint64, u64;
}

/// Makes a value of this shape. It may be empty, as a decoder's first cache is.
fn filled<T>(shape: &[usize], elements: impl Iterator<Item = T>) -> Result<DynValue>
where
    T: PrimitiveTensorElementType + std::fmt::Debug,
{
    let mut value = ort::value::Tensor::<T>::new(&Allocator::default(), shape.to_vec())?;
    let (_, places) = value.try_extract_tensor_mut::<T>()?;
    for (place, element) in places.iter_mut().zip(elements) {
        *place = element;
    }
    Ok(value.into_dyn())
}

fn copied<T>(value: &DynValue, dtype: DType) -> Result<Tensor>
where
    T: PrimitiveTensorElementType + bytemuck::NoUninit,
{
    let (sizes, elements) = value.try_extract_tensor::<T>()?;
    let shape: Vec<usize> = sizes.iter().map(|&size| size as usize).collect();
    Tensor::from_bytes(dtype, &shape, bytemuck::cast_slice::<T, u8>(elements))
}
