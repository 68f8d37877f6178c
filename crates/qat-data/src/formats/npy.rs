//! numpy's format for one array: a magic string, a Python dictionary as text, and the elements.

use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use qat_graph::{DType, Tensor};

use crate::array::{Array, ArrayLayout, FileRegion, NamedArray, may_hold_pixels};
use crate::files::stem_of;
use crate::options::DataOptions;
use crate::payload::{DAMAGED, read_tensor};

/// The first bytes of an `.npy` file.
pub const MAGIC: &[u8] = b"\x93NUMPY";

/// The longest header that is read. Real ones take about 120 bytes.
const MAX_HEADER_BYTES: usize = 1 << 16;

/// numpy's codes for element types, without the byte order.
const TYPES: [(&str, DType); 12] = [
    ("f2", DType::Float16),
    ("f4", DType::Float32),
    ("f8", DType::Float64),
    ("i1", DType::Int8),
    ("i2", DType::Int16),
    ("i4", DType::Int32),
    ("i8", DType::Int64),
    ("u1", DType::UInt8),
    ("u2", DType::UInt16),
    ("u4", DType::UInt32),
    ("u8", DType::UInt64),
    ("b1", DType::Bool),
];

/// Reads an array. `region` is where the same bytes lie uncompressed, if they do.
pub fn read(reader: &mut impl Read, region: Option<FileRegion>) -> Result<Array> {
    let (header, header_bytes) = read_header(reader)?;
    let (layout, column_major) = parse_header(&header)?;
    if column_major && layout.shape.len() > 1 {
        let stored = read_tensor(reader, layout.dtype, &layout.shape, layout.big_endian)?;
        return Ok(Array::Loaded(from_column_major(&stored)));
    }
    Array::read(
        reader,
        layout,
        region.map(|region| region.after(header_bytes)),
    )
}

/// Returns the array of a file under the file's name. It is read when it is first asked for.
pub fn in_file(path: &Path, options: &DataOptions) -> NamedArray {
    let may_hold_pixels = File::open(path).is_ok_and(|mut file| promises_pixels(&mut file));
    let name = stem_of(path);
    let path = path.to_owned();
    let options = options.clone();
    NamedArray::lazy(&name, may_hold_pixels, move || {
        super::open(&path, &options).and_then(|(mut file, region)| read(&mut file, region))
    })
}

/// Reads only the header, and returns the array's type and shape.
pub fn header(reader: &mut impl Read) -> Result<(DType, Vec<usize>)> {
    let (layout, _) = parse_header(&read_header(reader)?.0)?;
    Ok((layout.dtype, layout.shape))
}

/// Reads only the header, and tells whether the array [`may_hold_pixels`].
pub fn promises_pixels(reader: &mut impl Read) -> bool {
    header(reader).is_ok_and(|(dtype, shape)| may_hold_pixels(dtype, &shape))
}

/// Returns what a header says, and whether the elements are in Fortran's order.
fn parse_header(header: &str) -> Result<(ArrayLayout, bool)> {
    let malformed = || {
        format!(
            "its header, {:?}, is not one that numpy writes; {DAMAGED}",
            header.trim_end()
        )
    };
    let (dtype, big_endian) = parse_type(field(header, "descr").with_context(malformed)?)?;
    let shape = field(header, "shape")
        .and_then(parse_shape)
        .with_context(malformed)?;
    let column_major = field(header, "fortran_order")
        .and_then(parse_bool)
        .with_context(malformed)?;
    let layout = ArrayLayout {
        dtype,
        shape,
        big_endian,
    };
    Ok((layout, column_major))
}

/// Returns the header's text, and how many bytes come before the elements.
fn read_header(reader: &mut impl Read) -> Result<(String, u64)> {
    let mut fill = |bytes: &mut [u8]| reader.read_exact(bytes).context(DAMAGED);
    let mut start = [0; 8];
    let mut length = [0; 4];
    fill(&mut start)?;
    let width = match start.strip_prefix(MAGIC) {
        Some([1, _]) => 2,
        Some([2 | 3, _]) => 4,
        _ => bail!(
            "it starts with \"{}\", and not as a numpy array does; save it with numpy.savez",
            start.escape_ascii()
        ),
    };
    fill(&mut length[..width])?;
    let length = u32::from_le_bytes(length) as usize;
    ensure!(
        length <= MAX_HEADER_BYTES,
        "its header claims {length} bytes; {DAMAGED}"
    );
    let mut header = vec![0; length];
    fill(&mut header)?;
    Ok((
        String::from_utf8_lossy(&header).into_owned(),
        (start.len() + width + length) as u64,
    ))
}

/// Returns the header from the start of this key's value.
fn field<'a>(header: &'a str, key: &str) -> Option<&'a str> {
    let (_, rest) = header.split_once(key)?;
    Some(
        rest.strip_prefix(['\'', '"'])?
            .trim_start()
            .strip_prefix(':')?
            .trim_start(),
    )
}

/// Returns the element type, and whether it is big-endian.
fn parse_type(text: &str) -> Result<(DType, bool)> {
    let Some(descr) = text
        .strip_prefix(['\'', '"'])
        .and_then(|rest| rest.split(['\'', '"']).next())
    else {
        bail!(
            "it is a structured array, but plain numbers are needed; save each field as an array \
             of its own"
        )
    };
    let code = descr.trim_start_matches(['<', '>', '|', '=']);
    ensure!(
        !code.starts_with('O'),
        "it holds pickled Python objects, which are never loaded; save it as numbers, padding \
         rows to one length"
    );
    let known = TYPES.iter().find(|row| row.0 == code).with_context(|| {
        format!(
            "its numpy type is '{descr}', but floats, integers or bools are needed; convert it \
             with astype"
        )
    })?;
    Ok((known.1, descr.starts_with('>')))
}

fn parse_shape(text: &str) -> Option<Vec<usize>> {
    let (sizes, _) = text.strip_prefix('(')?.split_once(')')?;
    // Python 2 wrote `3L`.
    sizes
        .trim()
        .split_terminator(',')
        .map(|size| size.trim().trim_end_matches('L').parse().ok())
        .collect()
}

fn parse_bool(text: &str) -> Option<bool> {
    if text.starts_with("True") {
        Some(true)
    } else {
        text.starts_with("False").then_some(false)
    }
}

/// Rearranges elements that were stored in Fortran's order.
fn from_column_major(stored: &Tensor) -> Tensor {
    let shape = stored.shape();
    // The row-major index gives up its digits last axis first, which is the most significant one in
    // storage.
    let position = |mut index: usize| {
        let mut position = 0;
        for size in shape.iter().rev() {
            position = position * size + index % size;
            index /= size;
        }
        position
    };
    stored.take(shape, (0..stored.len()).map(position))
}

/// Writes a tensor as an `.npy` file. Types that numpy lacks are widened.
pub fn write(writer: &mut impl Write, tensor: &Tensor) -> Result<()> {
    let dtype = tensor.dtype().widened();
    let (code, _) = TYPES
        .iter()
        .find(|row| row.1 == dtype)
        .with_context(|| format!("numpy has no {dtype}"))?;
    let order = if dtype.bits() == 8 { '|' } else { '<' };
    let sizes: String = tensor
        .shape()
        .iter()
        .map(|size| format!("{size},"))
        .collect();
    let mut header =
        format!("{{'descr': '{order}{code}', 'fortran_order': False, 'shape': ({sizes}), }}");
    // The format pads with spaces and a newline, so that the elements start at a multiple of 64
    // bytes.
    let unpadded = MAGIC.len() + 4 + header.len() + 1;
    header += &" ".repeat(unpadded.next_multiple_of(64) - unpadded);
    header.push('\n');
    let length = u16::try_from(header.len()).context("it has too many axes")?;
    writer.write_all(&[MAGIC, &[1, 0], &length.to_le_bytes(), header.as_bytes()].concat())?;
    Ok(writer.write_all(tensor.cast(dtype).bytes())?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(descr: &str, fortran: &str, shape: &str, data: &[u8]) -> Result<Tensor> {
        let header =
            format!("{{'descr': {descr}, 'fortran_order': {fortran}, 'shape': {shape}, }}\n");
        read(
            &mut &*[
                MAGIC,
                &[2, 0],
                &(header.len() as u32).to_le_bytes(),
                header.as_bytes(),
                data,
            ]
            .concat(),
            None,
        )?
        .load()
    }

    #[test]
    fn big_endian_and_column_major_arrays_are_rearranged() {
        assert_eq!(
            *parse("'>i2'", "False", "(2L,)", &[1, 0, 0xff, 0xfe])
                .unwrap()
                .to_i64(),
            [256, -2]
        );
        assert_eq!(
            parse("'>f4'", "True", "()", &1.5f32.to_be_bytes()).unwrap(),
            Tensor::scalar(1.5)
        );
        let tensor = parse(
            "'|u1'",
            "True",
            "(2, 3, 2)",
            &[0, 6, 2, 8, 4, 10, 1, 7, 3, 9, 5, 11],
        )
        .unwrap();
        assert!(tensor.shape() == [2, 3, 2] && tensor.bytes().iter().copied().eq(0..12));
        assert!(parse("'<f8'", "True", "(3, 0)", &[]).unwrap().is_empty());
    }

    #[test]
    fn bad_headers_are_explained() {
        for (descr, shape, text) in [
            ("'|O'", "(4,)", "pickled"),
            ("'<U1'", "(1,)", "'<U1'"),
            ("[('a', '<f4')]", "(1,)", "structured"),
            ("'<f4'", "(-1,)", "not one that numpy writes"),
            ("'<f4'", "(1000000, 1000000)", "ends sooner"),
            ("'<f8'", "(4294967296, 4294967296)", "too large"),
            ("'|u1'", "(3,)", "more data follows"),
        ] {
            let error = format!("{:#}", parse(descr, "False", shape, &[0; 4]).unwrap_err());
            assert!(error.contains(text), "{error}");
        }
    }
}
