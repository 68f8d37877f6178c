//! A tensor in host memory. Clones share the data.

use std::borrow::Cow;
use std::fmt;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use half::{bf16, f16};
use qat_expr::DType;

use crate::mapping::Mapping;

#[cfg(target_endian = "big")]
compile_error!("tensors are kept in ONNX's little-endian layout");

/// A tensor in host memory, with its elements in row-major order. Clones share the data.
#[derive(Clone)]
pub struct Tensor {
    dtype: DType,
    shape: Vec<usize>,
    data: Data,
}

impl AsRef<[u8]> for Tensor {
    fn as_ref(&self) -> &[u8] {
        self.bytes()
    }
}

/// The elements of a tensor. The two types that computation uses are aligned, and the rest stay in
/// the layout of ONNX's `raw_data`.
#[derive(Clone)]
enum Data {
    Float32(Arc<Vec<f32>>),
    Int64(Arc<Vec<i64>>),
    Packed(Arc<Vec<u8>>),
    /// Floats of any type that stay in their file, where they are aligned.
    Mapped(Arc<Mapping>),
}

/// The most elements that a shape may have. It is far above any tensor that fits in memory, and low
/// enough that sizes in bits cannot overflow.
const MAX_ELEMENTS: u64 = 1 << 48;

/// The most axes that a shape may have. Real models stay within 8.
const MAX_RANK: usize = 32;

/// A smaller tensor is not worth a mapping of its own.
const MIN_MAPPED_BYTES: u64 = 1 << 18;

/// Returns the number of elements in a shape that came from outside, and refuses an absurd one.
pub fn element_count(shape: &[usize]) -> Result<usize> {
    ensure!(
        shape.len() <= MAX_RANK,
        "a shape has {} axes, and the limit is {MAX_RANK}",
        shape.len()
    );
    // An empty axis must not excuse the others, whose product is still used for strides.
    let bound = shape
        .iter()
        .try_fold(1usize, |count, &size| count.checked_mul(size.max(1)));
    ensure!(
        bound.is_some_and(|count| count as u64 <= MAX_ELEMENTS),
        "the shape {shape:?} is too large"
    );
    Ok(shape.iter().product())
}

/// Returns how many bytes a tensor of this type and shape takes.
fn byte_length(dtype: DType, shape: &[usize]) -> Result<u64> {
    Ok((element_count(shape)? * dtype.bits()).div_ceil(8) as u64)
}

/// Checks that `length` bytes are what a tensor of this type and shape takes. Any length passes for
/// a type that is not supported.
fn check_length(dtype: DType, shape: &[usize], length: u64) -> Result<()> {
    let needed = byte_length(dtype, shape)?;
    ensure!(
        length == needed || matches!(dtype, DType::Other(_)),
        "it holds {length} bytes, but {dtype} of shape {shape:?} needs {needed}"
    );
    Ok(())
}

impl Tensor {
    /// Creates a float32 tensor.
    ///
    /// # Panics
    ///
    /// Panics if the length does not match the shape.
    pub fn from_f32(shape: &[usize], values: Vec<f32>) -> Self {
        assert_eq!(
            shape.iter().product::<usize>(),
            values.len(),
            "shape {shape:?}"
        );
        Self {
            dtype: DType::Float32,
            shape: shape.to_vec(),
            data: Data::Float32(Arc::new(values)),
        }
    }

    /// Creates an int64 tensor.
    ///
    /// # Panics
    ///
    /// Panics if the length does not match the shape.
    pub fn from_i64(shape: &[usize], values: Vec<i64>) -> Self {
        assert_eq!(
            shape.iter().product::<usize>(),
            values.len(),
            "shape {shape:?}"
        );
        Self {
            dtype: DType::Int64,
            shape: shape.to_vec(),
            data: Data::Int64(Arc::new(values)),
        }
    }

    /// Creates a float32 scalar.
    pub fn scalar(value: f32) -> Self {
        Self::from_f32(&[], vec![value])
    }

    /// Creates an int64 vector.
    pub fn vector(values: &[i64]) -> Self {
        Self::from_i64(&[values.len()], values.to_vec())
    }

    /// Creates a tensor of zeros.
    pub fn zeros(dtype: DType, shape: &[usize]) -> Self {
        let count: usize = shape.iter().product();
        match dtype {
            DType::Float32 => Self::from_f32(shape, vec![0.0; count]),
            _ => Self::encode(
                dtype,
                shape,
                vec![0; (count * dtype.bits()).div_ceil(8)].into(),
            ),
        }
    }

    /// Creates a tensor of zeros whose shape came from outside, and fails if it does not fit in
    /// memory.
    pub fn try_zeros(dtype: DType, shape: &[usize]) -> Result<Self> {
        Self::filled(dtype, shape, byte_length(dtype, shape)?, None)
    }

    /// Creates a tensor from little-endian elements in row-major order. Elements that share a byte
    /// fill it from its lowest bits.
    pub fn from_bytes<'a>(
        dtype: DType,
        shape: &[usize],
        bytes: impl Into<Cow<'a, [u8]>>,
    ) -> Result<Self> {
        let bytes = bytes.into();
        check_length(dtype, shape, bytes.len() as u64)?;
        Ok(Self::encode(dtype, shape, bytes))
    }

    /// Reads a tensor straight from the next `length` bytes of a file, in the layout of
    /// [`Tensor::from_bytes`].
    pub fn read(dtype: DType, shape: &[usize], file: &mut dyn Read, length: u64) -> Result<Self> {
        Self::filled(dtype, shape, length, Some(file))
    }

    /// Does what [`Tensor::read`] does for the bytes at this `offset`, but leaves a large tensor of
    /// floats in the file until its elements are used. The file must not change meanwhile.
    pub fn map(
        dtype: DType,
        shape: &[usize],
        mut file: &File,
        offset: u64,
        length: u64,
    ) -> Result<Self> {
        let is_aligned = offset.is_multiple_of(align_of::<f32>() as u64);
        if !dtype.is_float() || !is_aligned || length < MIN_MAPPED_BYTES {
            file.seek(SeekFrom::Start(offset))?;
            return Self::read(dtype, shape, &mut file, length);
        }
        check_length(dtype, shape, length)?;
        let mapping = Mapping::new(file, offset, usize::try_from(length)?);
        Ok(Self {
            dtype,
            shape: shape.to_vec(),
            data: Data::Mapped(Arc::new(mapping.context("cannot map its data")?)),
        })
    }

    /// Gives back the memory that the elements of a [mapped](Tensor::map) tensor have taken. They
    /// are read again when they are next used.
    pub fn evict(&self) {
        if let Data::Mapped(mapping) = &self.data {
            mapping.evict();
        }
    }

    /// Allocates a tensor of `length` bytes, and fills it from the file, or else with zeros.
    fn filled(
        dtype: DType,
        shape: &[usize],
        length: u64,
        file: Option<&mut dyn Read>,
    ) -> Result<Self> {
        fn allocate<T: bytemuck::Pod>(
            length: u64,
            file: Option<&mut dyn Read>,
        ) -> Result<Arc<Vec<T>>> {
            let values = bytemuck::try_zeroed_vec(usize::try_from(length)? / size_of::<T>()).ok();
            let mut values =
                values.with_context(|| format!("its {} MiB do not fit in memory", length >> 20))?;
            if let Some(file) = file {
                file.read_exact(bytemuck::cast_slice_mut(&mut values))
                    .context("cannot read its data")?;
            }
            Ok(Arc::new(values))
        }
        check_length(dtype, shape, length)?;
        let data = match dtype {
            DType::Float32 => Data::Float32(allocate(length, file)?),
            DType::Int64 => Data::Int64(allocate(length, file)?),
            _ => Data::Packed(allocate(length, file)?),
        };
        Ok(Self {
            dtype,
            shape: shape.to_vec(),
            data,
        })
    }

    /// Does the work of [`Tensor::from_bytes`], for bytes whose length is known to be right.
    fn encode(dtype: DType, shape: &[usize], bytes: Cow<[u8]>) -> Self {
        let data = match dtype {
            DType::Float32 => Data::Float32(Arc::new(elements(&bytes, f32::from_le_bytes))),
            DType::Int64 => Data::Int64(Arc::new(elements(&bytes, i64::from_le_bytes))),
            _ => Data::Packed(Arc::new(bytes.into_owned())),
        };
        Self {
            dtype,
            shape: shape.to_vec(),
            data,
        }
    }

    /// Creates a tensor of any type from integers. It converts as ONNX's Cast does: integers wrap.
    pub fn from_integers(dtype: DType, shape: &[usize], values: Vec<i64>) -> Self {
        let bytes: Vec<u8> = match (dtype, dtype.bits()) {
            (DType::Int64, _) => return Self::from_i64(shape, values),
            (DType::Bool, _) => values.iter().map(|&value| u8::from(value != 0)).collect(),
            _ if !dtype.is_integer() => {
                return Self::from_reals(dtype, shape, values.iter().map(|&v| v as f64));
            }
            (_, bits @ (2 | 4)) => {
                let pack = |values| pack_byte(values, bits);
                values.chunks(8 / bits).map(pack).collect()
            }
            (_, 8) => values.iter().map(|&value| value as u8).collect(),
            (_, bits) => values
                .iter()
                .flat_map(|value| value.to_le_bytes().into_iter().take(bits / 8))
                .collect(),
        };
        Self::encode(dtype, shape, bytes.into())
    }

    /// Creates a tensor of any type from floats. It converts as ONNX's Cast does: to the nearest
    /// float, or toward zero for integers.
    pub fn from_reals(
        dtype: DType,
        shape: &[usize],
        values: impl IntoIterator<Item = f64>,
    ) -> Self {
        let values = values.into_iter();
        let bytes: Vec<u8> = match (dtype, dtype.mini_float()) {
            (DType::Float32, _) => {
                return Self::from_f32(shape, values.map(|value| value as f32).collect());
            }
            (DType::Float64, _) => values.flat_map(f64::to_le_bytes).collect(),
            (DType::Float16, _) => values
                .flat_map(|value| f16::from_f64(value).to_le_bytes())
                .collect(),
            (DType::BFloat16, _) => values
                .flat_map(|value| bf16::from_f64(value).to_le_bytes())
                .collect(),
            (DType::Bool, _) => values.map(|value| u8::from(value != 0.0)).collect(),
            (DType::Other(_), _) => Vec::new(),
            (_, Some(format)) => values.map(|value| format.encode(value as f32)).collect(),
            _ => {
                return Self::from_integers(
                    dtype,
                    shape,
                    values.map(|value| value as i64).collect(),
                );
            }
        };
        Self::encode(dtype, shape, bytes.into())
    }

    /// Returns the element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Returns the size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Returns the number of elements.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether the tensor has no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Returns the elements in the layout of [`Tensor::from_bytes`].
    pub fn bytes(&self) -> &[u8] {
        match &self.data {
            Data::Float32(values) => bytemuck::cast_slice(values),
            Data::Int64(values) => bytemuck::cast_slice(values),
            Data::Packed(bytes) => bytes,
            Data::Mapped(mapping) => mapping.bytes(),
        }
    }

    /// Returns the bytes to be overwritten, unless a clone or a file shares them.
    pub fn bytes_mut(&mut self) -> Option<&mut [u8]> {
        match &mut self.data {
            Data::Float32(values) => {
                Arc::get_mut(values).map(|values| bytemuck::cast_slice_mut(values))
            }
            Data::Int64(values) => {
                Arc::get_mut(values).map(|values| bytemuck::cast_slice_mut(values))
            }
            Data::Packed(bytes) => Arc::get_mut(bytes).map(Vec::as_mut_slice),
            Data::Mapped(_) => None,
        }
    }

    /// Returns the elements as float32, without a copy if that is their type.
    pub fn to_f32(&self) -> Cow<'_, [f32]> {
        match (&self.data, self.dtype) {
            (Data::Float32(values), _) => Cow::Borrowed(values),
            (Data::Mapped(_), DType::Float32) => Cow::Borrowed(bytemuck::cast_slice(self.bytes())),
            (_, DType::Float16) => {
                Cow::Owned(elements(self.bytes(), |b| f16::from_le_bytes(b).into()))
            }
            (_, DType::UInt8) => self.bytes().iter().map(|&value| f32::from(value)).collect(),
            (_, DType::Int8) => self
                .bytes()
                .iter()
                .map(|&value| f32::from(value as i8))
                .collect(),
            _ => self
                .to_f64()
                .into_iter()
                .map(|value| value as f32)
                .collect(),
        }
    }

    /// Returns the elements as float32, without a copy if this is the only handle on float32 data.
    pub fn into_f32(self) -> Vec<f32> {
        match self.data {
            Data::Float32(values) => Arc::unwrap_or_clone(values),
            _ => self.to_f32().into_owned(),
        }
    }

    /// Returns the elements as float64. Those of a type that is not supported are NaN.
    pub fn to_f64(&self) -> Vec<f64> {
        let bytes = self.bytes();
        match (self.dtype, self.dtype.mini_float()) {
            (DType::Float32, _) => elements(bytes, |b| f32::from_le_bytes(b).into()),
            (DType::Float64, _) => elements(bytes, f64::from_le_bytes),
            (DType::Float16, _) => elements(bytes, |b| f16::from_le_bytes(b).into()),
            (DType::BFloat16, _) => elements(bytes, |b| bf16::from_le_bytes(b).into()),
            (DType::UInt64, _) => elements(bytes, |b| u64::from_le_bytes(b) as f64),
            (DType::Other(_), _) => vec![f64::NAN; self.len()],
            (_, Some(format)) => bytes
                .iter()
                .map(|&code| format.decode(code).into())
                .collect(),
            _ => self.to_i64().iter().map(|&value| value as f64).collect(),
        }
    }

    /// Returns the elements as int64, without a copy if that is their type. Floats are cut toward
    /// zero.
    pub fn to_i64(&self) -> Cow<'_, [i64]> {
        if let Data::Int64(values) = &self.data {
            return Cow::Borrowed(values);
        }
        let bytes = self.bytes();
        Cow::Owned(match self.dtype {
            dtype if dtype.is_sub_byte() => {
                let values = bytes.iter().flat_map(|&byte| unpack_byte(byte, dtype));
                values.take(self.len()).collect()
            }
            DType::Bool => bytes.iter().map(|&byte| i64::from(byte != 0)).collect(),
            DType::UInt8 => bytes.iter().map(|&byte| byte.into()).collect(),
            DType::Int8 => bytes.iter().map(|&byte| (byte as i8).into()).collect(),
            DType::UInt16 => elements(bytes, |b| u16::from_le_bytes(b).into()),
            DType::Int16 => elements(bytes, |b| i16::from_le_bytes(b).into()),
            DType::UInt32 => elements(bytes, |b| u32::from_le_bytes(b).into()),
            DType::Int32 => elements(bytes, |b| i32::from_le_bytes(b).into()),
            DType::UInt64 => elements(bytes, i64::from_le_bytes),
            _ => self
                .to_f64()
                .into_iter()
                .map(|value| value as i64)
                .collect(),
        })
    }

    /// Converts the tensor to another type, as ONNX's Cast does.
    pub fn cast(&self, dtype: DType) -> Self {
        if dtype == self.dtype {
            self.clone()
        } else if dtype == DType::Float32 {
            Self::from_f32(&self.shape, self.to_f32().into_owned())
        } else if self.dtype.is_integer() {
            Self::from_integers(dtype, &self.shape, self.to_i64().into_owned())
        } else {
            Self::from_reals(dtype, &self.shape, self.to_f64())
        }
    }

    /// Returns the same elements in another shape.
    ///
    /// # Panics
    ///
    /// Panics if the number of elements would change.
    pub fn reshaped(&self, shape: &[usize]) -> Self {
        assert_eq!(
            shape.iter().product::<usize>(),
            self.len(),
            "{:?} as {shape:?}",
            self.shape
        );
        Self {
            shape: shape.to_vec(),
            ..self.clone()
        }
    }

    /// Returns a matrix with its rows and columns exchanged, and any other tensor as it is.
    pub fn transposed(&self) -> Self {
        let &[rows, columns] = self.shape() else {
            return self.clone();
        };
        self.take(
            &[columns, rows],
            (0..self.len()).map(|at| at % rows * columns + at / rows),
        )
    }

    /// Returns a tensor of this shape with the elements at these row-major positions.
    pub fn take(&self, shape: &[usize], positions: impl IntoIterator<Item = usize>) -> Self {
        let positions = positions.into_iter();
        let width = self.dtype.bits() / 8;
        if self.dtype.is_sub_byte() {
            let values = self.to_i64();
            return Self::from_integers(
                self.dtype,
                shape,
                positions.map(|at| values[at]).collect(),
            );
        }
        let bytes = self.bytes();
        Self::encode(
            self.dtype,
            shape,
            positions
                .flat_map(|at| &bytes[at * width..][..width])
                .copied()
                .collect(),
        )
    }
}

/// Packs values of so many bits into a byte, the first in its lowest bits.
fn pack_byte(values: &[i64], bits: usize) -> u8 {
    let mask = u8::MAX >> (8 - bits);
    let push = |byte: u8, &value: &i64| (byte << bits) | (value as u8 & mask);
    values.iter().rfold(0, push)
}

/// Returns the values that share a byte.
fn unpack_byte(byte: u8, dtype: DType) -> impl Iterator<Item = i64> {
    let bits = dtype.bits();
    let is_signed = dtype.widened() == DType::Int8;
    (0..8).step_by(bits).map(move |shift| {
        let at_top = byte << (8 - bits - shift);
        if is_signed {
            i64::from(at_top as i8 >> (8 - bits))
        } else {
            i64::from(at_top >> (8 - bits))
        }
    })
}

/// Decodes bytes into elements of `WIDTH` bytes each.
fn elements<T, const WIDTH: usize>(bytes: &[u8], decode: impl Fn([u8; WIDTH]) -> T) -> Vec<T> {
    bytes
        .as_chunks()
        .0
        .iter()
        .map(|&chunk| decode(chunk))
        .collect()
}

/// Tensors are compared bit for bit, so NaN equals itself.
impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        // Clones are known to be equal without reading them.
        self.dtype == other.dtype
            && self.shape == other.shape
            && (std::ptr::eq(self.bytes(), other.bytes()) || self.bytes() == other.bytes())
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)?;
        if self.len() <= 32 {
            write!(f, " {:?}", self.to_f64())
        } else {
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn four_bit_values_pack_low_half_first() {
        let tensor = Tensor::from_integers(DType::Int4, &[3], vec![-8, 7, -1]);
        assert_eq!(tensor.bytes(), [0x78, 0x0f]);
        assert_eq!(*tensor.to_i64(), [-8, 7, -1]);
        assert_eq!(*tensor.take(&[2], [2, 0]).to_i64(), [-1, -8]);
    }

    #[test]
    fn two_bit_values_fill_a_byte_from_its_lowest_bits() {
        let tensor = Tensor::from_integers(DType::Int2, &[5], vec![-2, 1, 0, -1, 1]);
        assert_eq!(tensor.bytes(), [0b1100_0110, 0b01]);
        assert_eq!(*tensor.to_i64(), [-2, 1, 0, -1, 1]);
        assert_eq!(*tensor.cast(DType::UInt2).to_i64(), [2, 1, 0, 3, 1]);
    }

    #[test]
    fn a_mapped_tensor_equals_one_that_was_read_also_after_eviction() {
        let values: Vec<f32> = (0..100_000).map(|at| at as f32).collect();
        let expected = Tensor::from_f32(&[100, 1000], values);
        for offset in [0, 2, 4100] {
            let mut file = tempfile::tempfile().unwrap();
            file.write_all(&vec![7; offset]).unwrap();
            file.write_all(expected.bytes()).unwrap();
            let tensor =
                Tensor::map(DType::Float32, &[100, 1000], &file, offset as u64, 400_000).unwrap();
            assert_eq!(matches!(tensor.data, Data::Mapped(_)), offset != 2);
            assert_eq!(tensor, expected);
            tensor.evict();
            assert_eq!(tensor.into_f32(), *expected.to_f32());
        }
    }

    #[test]
    fn casts_wrap_integers_and_truncate_floats() {
        assert_eq!(
            *Tensor::vector(&[200, -1]).cast(DType::Int8).to_i64(),
            [-56, -1]
        );
        assert_eq!(
            *Tensor::from_f32(&[2], vec![-1.9, 2.9])
                .cast(DType::Int32)
                .to_i64(),
            [-1, 2]
        );
        assert_eq!(
            *Tensor::scalar(0.1).cast(DType::Float16).to_f32(),
            [0.099975586]
        );
        assert_eq!(
            *Tensor::vector(&[i64::MAX]).cast(DType::UInt64).to_i64(),
            [i64::MAX]
        );
    }

    #[test]
    fn bytes_must_match_the_shape() {
        let error = Tensor::from_bytes(DType::Float32, &[2, 2], vec![0; 12]).unwrap_err();
        assert_eq!(
            error.to_string(),
            "it holds 12 bytes, but float32 of shape [2, 2] needs 16"
        );
        assert!(Tensor::from_bytes(DType::Int8, &[usize::MAX, 0, 2], vec![]).is_err());
    }
}
