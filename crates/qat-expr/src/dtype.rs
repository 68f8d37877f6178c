//! ONNX's element types.

use std::fmt;

use crate::mini_float::MiniFloat;

/// An element type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DType {
    /// An IEEE 754 single-precision float.
    Float32,
    /// An IEEE 754 half-precision float.
    Float16,
    /// The upper 16 bits of a float32.
    BFloat16,
    /// An IEEE 754 double-precision float.
    Float64,
    /// A signed 2-bit integer.
    Int2,
    /// An unsigned 2-bit integer.
    UInt2,
    /// A signed 4-bit integer.
    Int4,
    /// An unsigned 4-bit integer.
    UInt4,
    /// A signed 8-bit integer.
    Int8,
    /// An unsigned 8-bit integer.
    UInt8,
    /// A signed 16-bit integer.
    Int16,
    /// An unsigned 16-bit integer.
    UInt16,
    /// A signed 32-bit integer.
    Int32,
    /// An unsigned 32-bit integer.
    UInt32,
    /// A signed 64-bit integer.
    Int64,
    /// An unsigned 64-bit integer.
    UInt64,
    /// A boolean, stored in a byte.
    Bool,
    /// A float8 with 4 exponent bits and 3 mantissa bits, and no infinities.
    Float8E4M3FN,
    /// A float8 with 4 exponent bits and 3 mantissa bits, and no infinities or negative zero.
    Float8E4M3FNUZ,
    /// A float8 with 5 exponent bits and 2 mantissa bits.
    Float8E5M2,
    /// A float8 with 5 exponent bits and 2 mantissa bits, and no infinities or negative zero.
    Float8E5M2FNUZ,
    /// A type that is carried through reading and writing, but never computed with. It holds ONNX's
    /// number for the type.
    Other(i32),
}

/// What there is to know about a type, apart from its values.
struct TypeInfo {
    dtype: DType,
    onnx_number: i32,
    name: &'static str,
    bits: usize,
}

impl TypeInfo {
    const fn new(dtype: DType, onnx_number: i32, name: &'static str, bits: usize) -> Self {
        Self {
            dtype,
            onnx_number,
            name,
            bits,
        }
    }
}

/// Every type but [`DType::Other`].
const TYPES: [TypeInfo; 21] = [
    TypeInfo::new(DType::Float32, 1, "float32", 32),
    TypeInfo::new(DType::UInt8, 2, "uint8", 8),
    TypeInfo::new(DType::Int8, 3, "int8", 8),
    TypeInfo::new(DType::UInt16, 4, "uint16", 16),
    TypeInfo::new(DType::Int16, 5, "int16", 16),
    TypeInfo::new(DType::Int32, 6, "int32", 32),
    TypeInfo::new(DType::Int64, 7, "int64", 64),
    TypeInfo::new(DType::Bool, 9, "bool", 8),
    TypeInfo::new(DType::Float16, 10, "float16", 16),
    TypeInfo::new(DType::Float64, 11, "float64", 64),
    TypeInfo::new(DType::UInt32, 12, "uint32", 32),
    TypeInfo::new(DType::UInt64, 13, "uint64", 64),
    TypeInfo::new(DType::BFloat16, 16, "bfloat16", 16),
    TypeInfo::new(DType::Float8E4M3FN, 17, "float8e4m3fn", 8),
    TypeInfo::new(DType::Float8E4M3FNUZ, 18, "float8e4m3fnuz", 8),
    TypeInfo::new(DType::Float8E5M2, 19, "float8e5m2", 8),
    TypeInfo::new(DType::Float8E5M2FNUZ, 20, "float8e5m2fnuz", 8),
    TypeInfo::new(DType::UInt4, 21, "uint4", 4),
    TypeInfo::new(DType::Int4, 22, "int4", 4),
    TypeInfo::new(DType::UInt2, 25, "uint2", 2),
    TypeInfo::new(DType::Int2, 26, "int2", 2),
];

impl DType {
    /// Returns the type that has this name in a safetensors file, if it is at least a byte wide.
    pub fn from_safetensors(name: &str) -> Option<Self> {
        let spelled = match name.split_at_checked(1)? {
            ("F", bits) => format!("float{bits}"),
            ("I", bits) => format!("int{bits}"),
            ("U", bits) => format!("uint{bits}"),
            _ => name.replace("BF", "bfloat").to_lowercase(),
        };
        Self::from_name(&spelled).filter(|dtype| !dtype.is_sub_byte())
    }

    /// Returns the type that displays as this name. Where numpy has the type, it calls it so too.
    pub fn from_name(name: &str) -> Option<Self> {
        Some(TYPES.iter().find(|info| info.name == name)?.dtype)
    }

    /// Returns the type that has this number in ONNX's `TensorProto.DataType`.
    pub fn from_onnx(number: i64) -> Self {
        let known = TYPES
            .iter()
            .find(|info| i64::from(info.onnx_number) == number);
        known.map_or(Self::Other(number as i32), |info| info.dtype)
    }

    /// Returns the type's number in ONNX's `TensorProto.DataType`.
    pub fn to_onnx(self) -> i32 {
        match self {
            Self::Other(number) => number,
            _ => self.info().map_or(0, |info| info.onnx_number),
        }
    }

    /// Returns the width of an element in bits, or 0 for [`DType::Other`].
    pub fn bits(self) -> usize {
        self.info().map_or(0, |info| info.bits)
    }

    /// Returns whether several elements share a byte.
    pub fn is_sub_byte(self) -> bool {
        matches!(self.bits(), 2 | 4)
    }

    /// Returns whether models compute in this type. The float8 types only store quantized values.
    pub fn is_float(self) -> bool {
        matches!(
            self,
            Self::Float32 | Self::Float16 | Self::BFloat16 | Self::Float64
        )
    }

    /// Returns whether this is a signed or unsigned integer type.
    pub fn is_integer(self) -> bool {
        self.integer_range().is_some()
    }

    /// Returns the least and greatest value of an integer type, as far as `i64` reaches.
    #[inline]
    pub fn integer_range(self) -> Option<(i64, i64)> {
        Some(match self {
            Self::Int2 => (-2, 1),
            Self::UInt2 => (0, 3),
            Self::Int4 => (-8, 7),
            Self::UInt4 => (0, 15),
            Self::Int8 => (-128, 127),
            Self::UInt8 => (0, 255),
            Self::Int16 => (i16::MIN.into(), i16::MAX.into()),
            Self::UInt16 => (0, u16::MAX.into()),
            Self::Int32 => (i32::MIN.into(), i32::MAX.into()),
            Self::UInt32 => (0, u32::MAX.into()),
            Self::Int64 => (i64::MIN, i64::MAX),
            Self::UInt64 => (0, i64::MAX),
            _ => return None,
        })
    }

    /// Returns the format of a float8 type.
    #[inline]
    pub fn mini_float(self) -> Option<MiniFloat> {
        match self {
            Self::Float8E4M3FN => Some(MiniFloat::E4M3FN),
            Self::Float8E4M3FNUZ => Some(MiniFloat::E4M3FNUZ),
            Self::Float8E5M2 => Some(MiniFloat::E5M2),
            Self::Float8E5M2FNUZ => Some(MiniFloat::E5M2FNUZ),
            _ => None,
        }
    }

    /// Returns the narrowest type that numpy has and that holds every value of this one.
    pub fn widened(self) -> Self {
        match self {
            Self::Int2 | Self::Int4 => Self::Int8,
            Self::UInt2 | Self::UInt4 => Self::UInt8,
            Self::BFloat16 => Self::Float32,
            _ if self.mini_float().is_some() => Self::Float32,
            _ => self,
        }
    }

    fn info(self) -> Option<&'static TypeInfo> {
        TYPES.iter().find(|info| info.dtype == self)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.info() {
            Some(info) => f.write_str(info.name),
            None => write!(f, "ONNX type {}", self.to_onnx()),
        }
    }
}
