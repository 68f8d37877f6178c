//! Finds the weights in an encoded model, so that they can move between a file and their tensors without a copy.

use std::io::{self, BufRead, Read, Seek};

use prost::bytes::Bytes;
use prost::encoding::encode_varint;

/// The field numbers that lead to each initializer's `raw_data` in the main graph.
const RAW_DATA: [u64; 3] = [7, 5, 9];
const DELIMITED: u64 = 2;

pub trait Source: BufRead + Seek {}

impl<T: BufRead + Seek> Source for T {}

/// Given a source at the start of a value of this length, passes over that and returns what takes its place.
type Replace<'a> = &'a mut dyn FnMut(&mut dyn Source, u64) -> io::Result<Bytes>;

/// The model in the next `length` bytes, in pieces, with the `raw_data` of its initializers replaced.
pub fn replace_raw_data(source: &mut dyn Source, length: u64, replace: Replace) -> io::Result<Vec<Bytes>> {
    rewrite(source, length, &RAW_DATA, replace)
}

fn rewrite(source: &mut dyn Source, mut left: u64, path: &[u64], replace: Replace) -> io::Result<Vec<Bytes>> {
    let Some((&wanted, deeper)) = path.split_first() else { return Ok(vec![replace(source, left)?]) };
    let (mut pieces, mut kept) = (Vec::new(), Vec::new());
    while left > 0 {
        let key = read_varint(source, &mut left)?;
        encode_varint(key, &mut kept);
        let length = match key & 7 {
            0 => {
                encode_varint(read_varint(source, &mut left)?, &mut kept);
                continue;
            }
            1 => 8,
            5 => 4,
            DELIMITED => read_varint(source, &mut left)?,
            _ => return Err(io::ErrorKind::InvalidData.into()),
        };
        left = left.checked_sub(length).ok_or(io::ErrorKind::UnexpectedEof)?;
        if key == wanted << 3 | DELIMITED {
            let inner = rewrite(source, length, deeper, replace)?;
            encode_varint(inner.iter().map(|piece| piece.len() as u64).sum(), &mut kept);
            pieces.extend([std::mem::take(&mut kept).into()].into_iter().chain(inner));
            continue;
        }
        if key & 7 == DELIMITED {
            encode_varint(length, &mut kept);
        }
        if (&mut *source).take(length).read_to_end(&mut kept)? as u64 != length {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    pieces.push(kept.into());
    Ok(pieces)
}

fn read_varint(source: &mut dyn Source, left: &mut u64) -> io::Result<u64> {
    let (mut value, mut byte) = (0, [0]);
    for shift in (0..u64::BITS).step_by(7) {
        *left = left.checked_sub(1).ok_or(io::ErrorKind::UnexpectedEof)?;
        source.read_exact(&mut byte)?;
        value |= u64::from(byte[0] & 0x7f) << shift;
        if byte[0] < 0x80 {
            return Ok(value);
        }
    }
    Err(io::ErrorKind::InvalidData.into())
}
