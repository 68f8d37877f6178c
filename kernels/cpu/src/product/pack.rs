//! Copies a chunk of each operand into words.

use std::cell::RefCell;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::blocking::{Blocking, CHUNK_WORDS};
use super::source::{Pieces, Reader, Side, Source};
use super::{Block, Format, Job, Words};
use crate::scratch::Scratch;
use crate::simd::{LINE_FLOATS, MAX_LANES, Vector, multiversion};
use crate::{Levels, Values};

thread_local! {
    static PIECES: RefCell<Pieces> = RefCell::default();
}

/// An odd number of cache lines, so that lines spread over the cache's sets, with room to write a vector too many.
fn pitch_for(words: usize) -> usize {
    ((words.div_ceil(LINE_FLOATS) + 1) | 1) * LINE_FLOATS
}

/// The floats between the lines of this length that are read before they are narrowed to words.
fn line_pitch(format: Format, length: usize) -> usize {
    match format {
        Format::Float => 0,
        Format::Int8 => pitch_for(length.div_ceil(4)),
        Format::Int16 | Format::Bf16 => pitch_for(length + LINE_FLOATS),
    }
}

pub struct Packer {
    left: Scratch,
    right: Scratch,
    /// Lines as they are read, and as words before they are transposed.
    lines: Scratch,
    words: Scratch,
    /// What `right` holds: the operand's start, the first column and the first step of the depth.
    packed_right: Option<(usize, usize, usize)>,
}

/// The part of an operand that is to be packed.
struct Part<'a> {
    side: &'a Side,
    values: Values<'a>,
    start: usize,
    channel: usize,
    free: Range<usize>,
    depth: Range<usize>,
    format: Format,
    is_right: bool,
}

impl Packer {
    pub fn new(job: &Job) -> Self {
        let Blocking { rows, columns, .. } = job.blocking;
        let [left, right, words] =
            [rows, columns, columns].map(|free| Scratch::new(pitch_for(free) * pitch_for(CHUNK_WORDS)));
        // Either operand may run along the depth or across it, and its lines are filled up to a whole word.
        let free = rows.max(columns);
        let depth = CHUNK_WORDS * job.format.per_word();
        let along_depth = free * line_pitch(job.format, depth);
        let across_depth = depth * line_pitch(job.format, free);
        let lines = Scratch::new(along_depth.max(across_depth));
        Self { left, right, lines, words, packed_right: None }
    }

    pub fn pack<'a>(&'a mut self, job: &Job<'a>, block: &Block, depth: Range<usize>) -> (Words<'a>, Words<'a>) {
        let (product, format, starts) = (job.product, job.format, block.starts);
        let words = depth.len().div_ceil(format.per_word());
        let part = |side, values, start, free: &Range<usize>, is_right| Part {
            side,
            values,
            start,
            channel: starts.channel,
            free: free.clone(),
            depth: depth.clone(),
            format,
            is_right,
        };
        let left = part(&product.left, job.left, starts.left, &block.rows, false);
        let right = part(&product.right, job.right, starts.right, &block.columns, true);

        let (pitch, key) = (pitch_for(block.columns.len()), Some((starts.right, block.columns.start, depth.start)));
        if std::mem::replace(&mut self.packed_right, key) != key {
            if right.side.is_along_depth {
                copy(&right, &mut self.lines, &mut self.words, pitch_for(words));
                transpose(&self.words, pitch_for(words), [block.columns.len(), words], &mut self.right, pitch);
            } else {
                copy(&right, &mut self.lines, &mut self.right, pitch);
            }
        }
        let right = Words {
            data: cast_slice(&self.right),
            free: block.columns.len(),
            depth: words,
            free_stride: 4,
            depth_stride: 4 * pitch,
        };

        let free = block.rows.len();
        if let Some((data, free_stride)) = left.in_place() {
            return (Words { data, free, depth: words, free_stride, depth_stride: 4 }, right);
        }
        let pitch = pitch_for(if left.side.is_along_depth { words } else { free });
        copy(&left, &mut self.lines, &mut self.left, pitch);
        let (free_stride, depth_stride) = if left.side.is_along_depth { (4 * pitch, 4) } else { (4, 4 * pitch) };
        (Words { data: cast_slice(&self.left), free, depth: words, free_stride, depth_stride }, right)
    }
}

impl<'a> Part<'a> {
    /// A left operand that already is rows of words, and their distance in bytes.
    fn in_place(&self) -> Option<(&'a [u8], usize)> {
        let Source::Matrix(matrix) = &self.side.source else { return None };
        let (data, size): (&[u8], _) = match (self.values, self.format) {
            (Values::Floats(floats), Format::Float) => (cast_slice(floats), 4),
            (Values::Levels(levels), Format::Int8) if self.depth.len().is_multiple_of(4) => (levels.bytes, 1),
            _ => return None,
        };
        let first = self.start + self.free.start * matrix.stride + self.depth.start;
        (self.side.is_along_depth && matrix.starts == [0]).then(|| (&data[first * size..], matrix.stride * size))
    }

    /// Its lines, and the span of each.
    fn ranges(&self) -> (Range<usize>, Range<usize>) {
        if self.side.is_along_depth {
            (self.free.clone(), self.depth.clone())
        } else {
            (self.depth.clone(), self.free.clone())
        }
    }
}

/// Makes a line of words for each row or column if the operand runs along the depth, and else for each word of depth.
fn copy(part: &Part, lines: &mut [f32], words: &mut [f32], pitch: usize) {
    let (count, length) = (part.ranges().0.len(), part.ranges().1.len());
    PIECES.with_borrow_mut(|pieces| match (part.format, part.side.is_along_depth) {
        (Format::Float, _) => read_floats(part, pieces, words, pitch),
        (Format::Int8, true) => {
            read_bytes(part, pieces, cast_slice_mut(words), 4 * pitch);
            finish_bytes(cast_slice_mut(&mut words[..count * pitch]), 4 * pitch, length, part.is_right);
        }
        (Format::Int8, false) => {
            let line_pitch = 4 * line_pitch(part.format, length);
            read_bytes(part, pieces, cast_slice_mut(lines), line_pitch);
            interleave_bytes(
                cast_slice_mut(lines),
                line_pitch,
                [count, length],
                part.is_right,
                cast_slice_mut(words),
                pitch,
            );
        }
        (Format::Int16 | Format::Bf16, is_along_depth) => {
            let line_pitch = line_pitch(part.format, length);
            read_floats(part, pieces, lines, line_pitch);
            super::halves::pair_up(part.format, lines, line_pitch, [count, length], is_along_depth, words, pitch);
        }
    });
}

struct FloatReader<'a, V> {
    values: Values<'a>,
    /// The first channel of the product, and that of the span.
    channels: (usize, usize),
    channel_is_line: bool,
    /// Otherwise the channels' scales wait for the sums.
    is_scaled: bool,
    lines: &'a mut [f32],
    pitch: usize,
    vector: std::marker::PhantomData<V>,
}

impl<V: Vector> Reader for FloatReader<'_, V> {
    /// Writes whole vectors, so a line ends in zeros or in finite numbers.
    #[inline(always)]
    fn copy(&mut self, line: usize, channel: usize, at: usize, from: usize, length: usize) {
        let to = self.lines[line * self.pitch + at..][..length + V::LANES].as_mut_ptr();
        macro_rules! each_vector {
            ($source:expr, |$done:ident, $count:ident, $from:ident| $vector:expr) => {{
                let source = $source[from..][..length].as_ptr();
                let (mut $done, mut $count) = (0, V::LANES);
                // SAFETY: both slices have been cut to this length, and the destination to a vector more.
                unsafe {
                    while $done + V::LANES <= length {
                        let $from = source.add($done);
                        $vector.write(to.add($done), V::LANES);
                        $done += V::LANES;
                    }
                    $count = length - $done;
                    if $count > 0 {
                        let $from = source.add($done);
                        $vector.write(to.add($done), V::LANES);
                    }
                }
            }};
        }
        match self.values {
            Values::Floats(floats) => each_vector!(floats, |done, count, from| V::read(from, count)),
            // One scale waits for the sums, which leaves these whole numbers, exact in any format.
            Values::Levels(Levels { bytes, zeros: &[zero], .. }) => {
                each_vector!(bytes, |done, count, from| V::read_bytes(from, count).subtract(V::splat(zero)));
            }
            Values::Levels(Levels { bytes, scales, zeros }) if self.channel_is_line => {
                let channel = self.channels.0 + channel;
                let (zero, scale) =
                    (V::splat(zeros[channel]), V::splat(if self.is_scaled { scales[channel] } else { 1.0 }));
                each_vector!(bytes, |done, count, from| V::read_bytes(from, count).subtract(zero).multiply(scale));
            }
            Values::Levels(Levels { bytes, zeros, .. }) if !self.is_scaled => {
                let zeros = zeros[self.channels.1 + at..][..length].as_ptr();
                each_vector!(bytes, |done, count, from| V::read_bytes(from, count)
                    .subtract(V::read(zeros.add(done), count)));
            }
            Values::Levels(Levels { bytes, scales, zeros }) => {
                let [zeros, scales] = [zeros, scales].map(|all| all[self.channels.1 + at..][..length].as_ptr());
                each_vector!(bytes, |done, count, from| V::read_bytes(from, count)
                    .subtract(V::read(zeros.add(done), count))
                    .multiply(V::read(scales.add(done), count)));
            }
        }
    }

    #[inline(always)]
    fn pad(&mut self, line: usize, at: usize, length: usize) {
        for lanes in
            self.lines[line * self.pitch + at..][..length.next_multiple_of(V::LANES)].chunks_exact_mut(V::LANES)
        {
            V::zero().store(lanes);
        }
    }
}

multiversion! {
    fn read_floats<V>(part: &Part, pieces: &mut Pieces, lines: &mut [f32], pitch: usize) {
        let ((range, span), channel_is_line) = (part.ranges(), part.side.channel_is_line);
        let (channels, vector) = ((part.channel, part.channel + span.start), std::marker::PhantomData::<V>);
        let is_scaled = !part.format.is_integer();
        let mut reader = FloatReader { values: part.values, channels, channel_is_line, is_scaled, lines, pitch, vector };
        part.side.source.read(part.start, range, span, pieces, &mut reader);
    }
}

struct ByteReader<'a, V> {
    bytes: &'a [u8],
    zero: u8,
    lines: &'a mut [u8],
    pitch: usize,
    vector: std::marker::PhantomData<V>,
}

impl<V: Vector> Reader for ByteReader<'_, V> {
    #[inline(always)]
    fn copy(&mut self, line: usize, _: usize, at: usize, from: usize, length: usize) {
        let (from, to) = (&self.bytes[from..][..length], &mut self.lines[line * self.pitch + at..][..length + 64]);
        // SAFETY: the slices have just been cut to these lengths.
        unsafe { V::copy_bytes(from.as_ptr(), to.as_mut_ptr(), length) };
    }

    #[inline(always)]
    fn pad(&mut self, line: usize, at: usize, length: usize) {
        for block in self.lines[line * self.pitch + at..][..length.next_multiple_of(64)].as_chunks_mut::<64>().0 {
            *block = [self.zero; 64];
        }
    }
}

multiversion! {
    fn read_bytes<V>(part: &Part, pieces: &mut Pieces, lines: &mut [u8], pitch: usize) {
        let (Values::Levels(levels), (range, span)) = (part.values, part.ranges()) else { unreachable!("int8 takes levels") };
        let vector = std::marker::PhantomData::<V>;
        let mut reader = ByteReader { bytes: levels.bytes, zero: levels.zeros[0] as u8, lines, pitch, vector };
        part.side.source.read(part.start, range, span, pieces, &mut reader);
    }
}

/// Flipping it takes 128 off a byte, and makes it signed.
const SIGN: u8 = 0x80;

multiversion! {
    /// Fills each line's last word up with zeros.
    fn finish_bytes<V>(lines: &mut [u8], pitch: usize, length: usize, is_signed: bool) {
        for line in lines.chunks_exact_mut(pitch) {
            for block in line[..if is_signed { length.next_multiple_of(64) } else { 0 }].as_chunks_mut::<64>().0 {
                *block = block.map(|byte| byte ^ SIGN);
            }
            if !length.is_multiple_of(4) {
                line[length..][..4].copy_from_slice(&[0; 4]);
            }
        }
    }
}

multiversion! {
    /// Makes each word of the bytes of four lines.
    fn interleave_bytes<V>(lines: &mut [u8], line_pitch: usize, sizes: [usize; 2], is_signed: bool, words: &mut [u32], pitch: usize) {
        let ([count, length], sign) = (sizes, if is_signed { SIGN } else { 0 });
        lines[count * line_pitch..count.next_multiple_of(4) * line_pitch].fill(sign);
        let (length, signs) = (length.next_multiple_of(MAX_LANES), u32::from_ne_bytes([sign; 4]));
        for (four, words) in lines.chunks_exact(4 * line_pitch).zip(words.chunks_exact_mut(pitch)).take(count.div_ceil(4)) {
            let [a, b, c, d] = [0, 1, 2, 3].map(|line| &four[line * line_pitch..][..length]);
            for (at, word) in words[..length].iter_mut().enumerate() {
                *word = u32::from_le_bytes([a[at], b[at], c[at], d[at]]) ^ signs;
            }
        }
    }
}

multiversion! {
    /// Both sides have room for whole squares.
    fn transpose<V>(from: &[f32], from_pitch: usize, sizes: [usize; 2], to: &mut [f32], to_pitch: usize) {
        let [rows, columns] = sizes.map(|size| size.next_multiple_of(V::LANES));
        assert!(columns <= from_pitch && rows * from_pitch <= from.len() && rows <= to_pitch && columns * to_pitch <= to.len());
        for row in (0..rows).step_by(V::LANES) {
            for column in (0..columns).step_by(V::LANES) {
                let mut square = [V::zero(); MAX_LANES];
                // SAFETY: the assertion covers the last square on each side.
                unsafe {
                    for (index, vector) in square[..V::LANES].iter_mut().enumerate() {
                        *vector = V::read(from.as_ptr().add((row + index) * from_pitch + column), V::LANES);
                    }
                    V::transpose(&mut square);
                    for (index, vector) in square[..V::LANES].iter().enumerate() {
                        vector.write(to.as_mut_ptr().add((column + index) * to_pitch + row), V::LANES);
                    }
                }
            }
        }
    }
}
