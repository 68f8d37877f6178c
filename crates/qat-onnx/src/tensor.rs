//! Converts between raw bytes and the typed fields of a `TensorProto`, such as `float_data`.

use qat_graph::DType;

use crate::proto::TensorProto;

/// Empties the field that holds this type, and returns its values in the layout of `raw_data`.
pub fn take_typed(proto: &mut TensorProto, dtype: DType) -> Vec<u8> {
    /// Empties `values`, and returns the low `width` bytes of each.
    fn low_bytes<T, const N: usize>(
        values: &mut Vec<T>,
        to_bytes: fn(T) -> [u8; N],
        width: usize,
    ) -> Vec<u8> {
        std::mem::take(values)
            .into_iter()
            .flat_map(|value| to_bytes(value).into_iter().take(width))
            .collect()
    }
    // Each int32 holds one element, or a byte of narrower ones.
    let width = dtype.bits().div_ceil(8);
    match dtype {
        DType::Other(_) => Vec::new(),
        DType::Float32 => low_bytes(&mut proto.float_data, f32::to_le_bytes, width),
        DType::Float64 => low_bytes(&mut proto.double_data, f64::to_le_bytes, width),
        DType::Int64 => low_bytes(&mut proto.int64_data, i64::to_le_bytes, width),
        DType::UInt32 | DType::UInt64 => low_bytes(&mut proto.uint64_data, u64::to_le_bytes, width),
        _ => low_bytes(&mut proto.int32_data, i32::to_le_bytes, width),
    }
}

/// Fills the field that holds this type from bytes in the layout of `raw_data`, which undoes
/// [`take_typed`].
pub fn put_typed(proto: &mut TensorProto, dtype: DType, bytes: &[u8]) {
    let width = dtype.bits().div_ceil(8).max(1);
    let from_little_endian = |chunk: &[u8]| {
        chunk
            .iter()
            .rfold(0u64, |word, &byte| (word << 8) | u64::from(byte))
    };
    let words = bytes.chunks(width).map(from_little_endian);
    match dtype {
        DType::Other(_) => {}
        DType::Float32 => {
            proto.float_data = words.map(|word| f32::from_bits(word as u32)).collect()
        }
        DType::Float64 => proto.double_data = words.map(f64::from_bits).collect(),
        DType::Int64 => proto.int64_data = words.map(|word| word as i64).collect(),
        DType::UInt32 | DType::UInt64 => proto.uint64_data = words.collect(),
        DType::Int8 => proto.int32_data = words.map(|word| (word as i8).into()).collect(),
        DType::Int16 => proto.int32_data = words.map(|word| (word as i16).into()).collect(),
        _ => proto.int32_data = words.map(|word| word as i32).collect(),
    }
}
