//! Reads the elements that follow a header, without trusting the header's size.

use std::io::{ErrorKind, Read};

use anyhow::{Context, Result, bail};
use bytemuck::Pod;
use qat_graph::{DType, Tensor, element_count};

/// What to do about a file that is not what its header says.
pub const DAMAGED: &str = "the file is cut short or damaged, so write or download it again";

const CHUNK_BYTES: usize = 1 << 20;

/// Reads a row-major tensor that must end where the stream does. `dtype` is at least a byte wide.
pub fn read_tensor(
    reader: &mut impl Read,
    dtype: DType,
    shape: &[usize],
    big_endian: bool,
) -> Result<Tensor> {
    let count = element_count(shape).context(DAMAGED)?;
    let mut payload = Payload {
        reader,
        dtype,
        shape,
        big_endian,
    };
    // Reading straight into the tensor's own element type avoids holding the data twice.
    match dtype {
        DType::Float32 => Ok(Tensor::from_f32(shape, payload.read(count)?)),
        DType::Int64 => Ok(Tensor::from_i64(shape, payload.read(count)?)),
        _ => Tensor::from_bytes(
            dtype,
            shape,
            payload.read::<u8>(count * (dtype.bits() / 8))?,
        ),
    }
}

/// The elements that a header has promised.
struct Payload<'a> {
    reader: &'a mut dyn Read,
    dtype: DType,
    shape: &'a [usize],
    big_endian: bool,
}

impl Payload<'_> {
    /// Reads `count` values, and checks that nothing follows them.
    fn read<T: Pod>(&mut self, count: usize) -> Result<Vec<T>> {
        let claim = format!(
            "{} of shape {:?} ({} bytes)",
            self.dtype,
            self.shape,
            count * size_of::<T>()
        );
        let mut values: Vec<T> = Vec::new();
        while values.len() < count {
            let start = values.len();
            let end = count.min(start + CHUNK_BYTES / size_of::<T>());
            // Memory grows only with the data that has really arrived.
            if end > values.capacity()
                && values
                    .try_reserve_exact(count.min(2 * end) - start)
                    .is_err()
            {
                bail!(
                    "{claim} does not fit in memory; save it uncompressed and in C order, and it \
                     is read as needed"
                );
            }
            values.resize(end, T::zeroed());
            match self
                .reader
                .read_exact(bytemuck::cast_slice_mut(&mut values[start..]))
            {
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                    bail!("the header promises {claim}, but the data ends sooner; {DAMAGED}")
                }
                result => result.context(DAMAGED)?,
            }
        }
        // Zip and gzip verify their checksums on reaching the end.
        if self.reader.read(&mut [0]).context(DAMAGED)? > 0 {
            bail!("the header promises {claim}, but more data follows; {DAMAGED}");
        }
        if self.big_endian {
            let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut values);
            bytes
                .chunks_exact_mut(self.dtype.bits() / 8)
                .for_each(<[u8]>::reverse);
        }
        Ok(values)
    }
}
