//! Protobuf's wire format, as far as it takes to find the weights in an encoded model. They can
//! then move between a file and their tensors without a copy.

use std::io::{self, BufRead, Read, Seek};

use prost::bytes::{Buf, Bytes};
use prost::encoding::encode_varint;

/// The field numbers that lead to each weight: `ModelProto.graph`, `GraphProto.initializer` and
/// `TensorProto.raw_data`.
const RAW_DATA_PATH: [u64; 3] = [7, 5, 9];

// The wire types, which are the low three bits of a field's key.
const VARINT: u64 = 0;
const FIXED_64: u64 = 1;
const DELIMITED: u64 = 2;
const FIXED_32: u64 = 5;

/// An encoded model, in a file or in memory.
pub trait ModelBytes: BufRead + Seek {}

impl<T: BufRead + Seek> ModelBytes for T {}

/// Where a weight's bytes lie in an encoded model.
pub struct Span {
    /// The position of the first byte.
    pub start: u64,
    /// The number of bytes.
    pub length: u64,
}

impl Span {
    /// Passes over the next `length` bytes, and returns their span, encoded to take their place.
    pub fn skip(source: &mut dyn ModelBytes, length: u64) -> io::Result<Bytes> {
        let start = source.stream_position()?;
        source.seek_relative(length.try_into().map_err(io::Error::other)?)?;
        Ok([start, length].map(u64::to_le_bytes).concat().into())
    }

    /// Decodes what [`Span::skip`] returned.
    pub fn decode(mut bytes: Bytes) -> Self {
        let start = bytes.get_u64_le();
        let length = bytes.get_u64_le();
        Self { start, length }
    }
}

/// A function that passes over a value of this length, at whose start the source stands, and
/// returns what takes its place.
type Replace<'a> = &'a mut dyn FnMut(&mut dyn ModelBytes, u64) -> io::Result<Bytes>;

/// Returns the model in the next `length` bytes, in pieces, with the `raw_data` of its main graph's
/// initializers replaced.
pub fn replace_raw_data(
    source: &mut dyn ModelBytes,
    length: u64,
    replace: Replace,
) -> io::Result<Vec<Bytes>> {
    rewrite(source, length, &RAW_DATA_PATH, replace)
}

/// Copies the message in the next `remaining` bytes, and replaces each value that the field numbers
/// in `path` lead to.
fn rewrite(
    source: &mut dyn ModelBytes,
    mut remaining: u64,
    path: &[u64],
    replace: Replace,
) -> io::Result<Vec<Bytes>> {
    let Some((&wanted_field, deeper)) = path.split_first() else {
        return Ok(vec![replace(source, remaining)?]);
    };
    let mut pieces = Vec::new();
    // What has been copied since the last piece.
    let mut copied = Vec::new();
    while remaining > 0 {
        let key = read_varint(source, &mut remaining)?;
        encode_varint(key, &mut copied);
        let field = key >> 3;
        let wire_type = key & 7;
        let length = match wire_type {
            VARINT => {
                encode_varint(read_varint(source, &mut remaining)?, &mut copied);
                continue;
            }
            FIXED_64 => 8,
            FIXED_32 => 4,
            DELIMITED => read_varint(source, &mut remaining)?,
            _ => return Err(io::ErrorKind::InvalidData.into()),
        };
        remaining = remaining
            .checked_sub(length)
            .ok_or(io::ErrorKind::UnexpectedEof)?;

        if field == wanted_field && wire_type == DELIMITED {
            let inner = rewrite(source, length, deeper, replace)?;
            let new_length = inner.iter().map(|piece| piece.len() as u64).sum();
            encode_varint(new_length, &mut copied);
            pieces.push(std::mem::take(&mut copied).into());
            pieces.extend(inner);
            continue;
        }
        if wire_type == DELIMITED {
            encode_varint(length, &mut copied);
        }
        let read = (&mut *source).take(length).read_to_end(&mut copied)?;
        if read as u64 != length {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    pieces.push(copied.into());
    Ok(pieces)
}

/// Reads a variable-length integer, and counts its bytes off `remaining`.
fn read_varint(source: &mut dyn ModelBytes, remaining: &mut u64) -> io::Result<u64> {
    let mut value = 0;
    for shift in (0..u64::BITS).step_by(7) {
        *remaining = remaining
            .checked_sub(1)
            .ok_or(io::ErrorKind::UnexpectedEof)?;
        let mut byte = [0];
        source.read_exact(&mut byte)?;
        value |= u64::from(byte[0] & 0x7f) << shift;
        if byte[0] < 0x80 {
            return Ok(value);
        }
    }
    Err(io::ErrorKind::InvalidData.into())
}
