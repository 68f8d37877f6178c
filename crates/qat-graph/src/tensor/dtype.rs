//! ONNX's element types.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::MiniFloat;

/// An element type. Its serialized names are part of the artifact format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DType {
    Float32,
    Float16,
    BFloat16,
    Float64,
    Int4,
    UInt4,
    Int8,
    UInt8,
    Int16,
    UInt16,
    Int32,
    UInt32,
    Int64,
    UInt64,
    Bool,
    Float8E4M3FN,
    Float8E4M3FNUZ,
    Float8E5M2,
    Float8E5M2FNUZ,
    /// A type that is carried through reading and writing, but never computed with. Holds ONNX's number for it.
    Other(i32),
}

/// Each type with its number in ONNX, its name and its width in bits.
const TYPES: [(DType, i32, &str, usize); 19] = [
    (DType::Float32, 1, "float32", 32),
    (DType::UInt8, 2, "uint8", 8),
    (DType::Int8, 3, "int8", 8),
    (DType::UInt16, 4, "uint16", 16),
    (DType::Int16, 5, "int16", 16),
    (DType::Int32, 6, "int32", 32),
    (DType::Int64, 7, "int64", 64),
    (DType::Bool, 9, "bool", 8),
    (DType::Float16, 10, "float16", 16),
    (DType::Float64, 11, "float64", 64),
    (DType::UInt32, 12, "uint32", 32),
    (DType::UInt64, 13, "uint64", 64),
    (DType::BFloat16, 16, "bfloat16", 16),
    (DType::Float8E4M3FN, 17, "float8e4m3fn", 8),
    (DType::Float8E4M3FNUZ, 18, "float8e4m3fnuz", 8),
    (DType::Float8E5M2, 19, "float8e5m2", 8),
    (DType::Float8E5M2FNUZ, 20, "float8e5m2fnuz", 8),
    (DType::UInt4, 21, "uint4", 4),
    (DType::Int4, 22, "int4", 4),
];

impl DType {
    /// By its name in a safetensors file, if it is at least a byte wide.
    pub fn from_safetensors(name: &str) -> Option<Self> {
        let spelled = match name.split_at_checked(1)? {
            ("F", bits) => format!("float{bits}"),
            ("I", bits) => format!("int{bits}"),
            ("U", bits) => format!("uint{bits}"),
            _ => name.replace("BF", "bfloat").to_lowercase(),
        };
        TYPES.iter().find(|(_, _, own, bits)| *own == spelled && *bits >= 8).map(|row| row.0)
    }

    pub fn from_onnx(number: i64) -> Self {
        let known = TYPES.iter().find(|row| i64::from(row.1) == number);
        known.map_or(Self::Other(number as i32), |row| row.0)
    }

    pub fn to_onnx(self) -> i32 {
        match self {
            Self::Other(number) => number,
            _ => TYPES.iter().find(|row| row.0 == self).map_or(0, |row| row.1),
        }
    }

    /// The width of an element; 0 for [`DType::Other`].
    pub fn bits(self) -> usize {
        TYPES.iter().find(|row| row.0 == self).map_or(0, |row| row.3)
    }

    /// Whether models compute in this type. The float8 types only store quantized values.
    pub fn is_float(self) -> bool {
        matches!(self, Self::Float32 | Self::Float16 | Self::BFloat16 | Self::Float64)
    }

    pub fn is_integer(self) -> bool {
        self.integer_range().is_some()
    }

    /// The least and greatest value of an integer type, as far as `i64` reaches.
    pub fn integer_range(self) -> Option<(i64, i64)> {
        Some(match self {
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

    pub fn mini_float(self) -> Option<MiniFloat> {
        MiniFloat::of(self)
    }

    /// The narrowest type that numpy has and that holds every value of this one.
    pub fn widened(self) -> Self {
        match self {
            Self::Int4 => Self::Int8,
            Self::UInt4 => Self::UInt8,
            Self::BFloat16 => Self::Float32,
            _ if self.mini_float().is_some() => Self::Float32,
            _ => self,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match TYPES.iter().find(|row| row.0 == *self) {
            Some(row) => f.write_str(row.2),
            None => write!(f, "ONNX type {}", self.to_onnx()),
        }
    }
}
