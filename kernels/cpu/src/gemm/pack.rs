//! Packs a chunk of each operand into words, in the layout that the tiles multiply.

use std::cell::RefCell;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::blocking::{Blocking, CHUNK_WORDS};
use super::halves::{Pairing, pair_up};
use super::lines::{LineCopier, LineSource, OperandLayout, Pieces};
use super::rounding::{self, Lines};
use super::tiles::{WordFormat, Words};
use super::{Block, GemmJob};
use crate::scratch::Scratch;
use crate::simd::{LINE_FLOATS, MAX_LANES, Vector, multiversion};
use crate::values::{Levels, Values};

/// How many lines are narrowed to 16 bits at a time, so that their floats stay in L1.
const STRIP_LINES: usize = 8;

thread_local! {
    static PIECES: RefCell<Pieces> = RefCell::default();
}

/// Returns the distance to keep between lines of so many words. It is an odd number of cache lines,
/// so that lines spread over the cache's sets, with room to write a vector too many.
fn pitch_for(words: usize) -> usize {
    ((words.div_ceil(LINE_FLOATS) + 1) | 1) * LINE_FLOATS
}

/// Returns the floats between lines of this length as they are read, before they are narrowed to
/// words.
fn line_pitch(format: WordFormat, length: usize) -> usize {
    match format {
        WordFormat::Float => 0,
        WordFormat::Int8 => pitch_for(length.div_ceil(4)),
        _ => pitch_for(length + LINE_FLOATS),
    }
}

/// One task's buffers for packed operands.
pub struct Packer {
    left: Scratch,
    right: Scratch,
    /// Lines as they are read, before they are narrowed to words.
    lines: Scratch,
    /// The right operand's words before they are transposed.
    words: Scratch,
    /// The scales of the left operand's rows and of the right one's columns, where one is rounded.
    scales: [Scratch; 2],
    /// The levels' scale at each step of the depth, which goes into the operand that is rounded.
    depth_scales: Scratch,
    /// What `right` holds: the operand's start, the first column and the first step of the depth.
    packed_right: Option<(usize, usize, usize)>,
}

/// The part of an operand that is to be packed.
#[derive(Clone)]
struct OperandChunk<'a> {
    side: &'a OperandLayout,
    values: Values<'a>,
    /// The element at which the operand begins.
    start: usize,
    /// The GEMM's first channel among the scales.
    channel: usize,
    /// The rows of the left operand, or the columns of the right.
    free: Range<usize>,
    depth: Range<usize>,
    format: WordFormat,
    is_right: bool,
    /// What each step of the depth is multiplied by, if the operand is rounded.
    depth_scales: &'a [f32],
}

impl Packer {
    /// Makes room for the largest chunk of the job's blocks.
    pub fn new(job: &GemmJob) -> Self {
        let Blocking { rows, columns, .. } = job.blocking;
        let [left, right, words] = [rows, columns, columns]
            .map(|free| Scratch::new(pitch_for(free) * pitch_for(CHUNK_WORDS)));
        // Either operand may run along the depth or across it, and its lines are filled up to a
        // whole word.
        let free = rows.max(columns);
        let depth = CHUNK_WORDS * job.format.per_word();
        let (along_depth, across_depth) = match job.format {
            WordFormat::Int8 => (free, depth),
            // One more holds the factors of a rounded operand.
            _ => (STRIP_LINES, STRIP_LINES + 1),
        };
        let along_depth = along_depth * line_pitch(job.format, depth);
        let across_depth = across_depth * line_pitch(job.format, free);
        let lines = Scratch::new(along_depth.max(across_depth));
        Self {
            left,
            right,
            lines,
            words,
            scales: [rows, columns].map(|free| Scratch::new(free.next_multiple_of(MAX_LANES))),
            depth_scales: Scratch::new(depth),
            packed_right: None,
        }
    }

    /// Returns both operands of a block as words, for one chunk of the depth.
    pub fn pack<'a>(
        &'a mut self,
        job: &GemmJob<'a>,
        block: &Block,
        depth: Range<usize>,
    ) -> (Words<'a>, Words<'a>) {
        if job.format == WordFormat::Rounded {
            fill_depth_scales(job, block, &depth, &mut self.depth_scales);
        }
        let left = OperandChunk {
            side: &job.gemm.left,
            values: job.left,
            start: block.starts.left,
            channel: block.starts.channel,
            free: block.rows.clone(),
            depth: depth.clone(),
            format: job.format,
            is_right: false,
            depth_scales: &self.depth_scales,
        };
        let right = OperandChunk {
            side: &job.gemm.right,
            values: job.right,
            start: block.starts.right,
            free: block.columns.clone(),
            depth,
            is_right: true,
            ..left
        };
        let [left_scales, right_scales] = &mut self.scales;
        let pitch = pitch_for(right.free.len());
        let key = Some((right.start, right.free.start, right.depth.start));
        if std::mem::replace(&mut self.packed_right, key) != key {
            let lines = &mut self.lines;
            if right.side.is_along_depth {
                let sizes = [right.free.len(), right.depth_words()];
                let words_pitch = pitch_for(right.depth_words());
                copy(&right, lines, &mut self.words, words_pitch, right_scales);
                transpose(&self.words, words_pitch, sizes, &mut self.right, pitch);
            } else {
                copy(&right, lines, &mut self.right, pitch, right_scales);
            }
        }
        let right = Words {
            data: cast_slice(&self.right),
            free: right.free.len(),
            depth: right.depth_words(),
            free_stride: 4,
            depth_stride: 4 * pitch,
            scales: right_scales,
        };
        (
            left.as_left_words(&mut self.lines, &mut self.left, left_scales),
            right,
        )
    }
}

/// Writes the right operand's scale for each step of a chunk if that changes along the depth, and
/// else ones.
fn fill_depth_scales(job: &GemmJob, block: &Block, depth: &Range<usize>, to: &mut [f32]) {
    to.fill(1.0);
    let side = &job.gemm.right;
    if let Values::Levels(Levels { scales, .. }) = job.right
        && scales.len() > 1
        && !side.has_free_channels()
    {
        for (own, step) in to.iter_mut().zip(depth.clone()) {
            *own = scales[block.starts.channel + side.channel_at(step)];
        }
    }
}

impl<'a> OperandChunk<'a> {
    fn depth_words(&self) -> usize {
        self.depth.len().div_ceil(self.format.per_word())
    }

    /// Returns a left operand as words, which lie in the tensor itself if they can and else in
    /// `packed`. Tiles read the left operand word by word, so it is never transposed.
    fn as_left_words(
        &self,
        lines: &mut [f32],
        packed: &'a mut [f32],
        scales: &'a mut [f32],
    ) -> Words<'a> {
        let free = self.free.len();
        let depth = self.depth_words();
        if let Some((data, free_stride)) = self.in_place() {
            return Words {
                data,
                free,
                depth,
                free_stride,
                depth_stride: 4,
                scales,
            };
        }
        let pitch = pitch_for(if self.side.is_along_depth {
            depth
        } else {
            free
        });
        copy(self, lines, packed, pitch, scales);
        let (free_stride, depth_stride) = if self.side.is_along_depth {
            (4 * pitch, 4)
        } else {
            (4, 4 * pitch)
        };
        Words {
            data: cast_slice(packed),
            free,
            depth,
            free_stride,
            depth_stride,
            scales,
        }
    }

    /// If the operand already is rows of words, returns their bytes and their distance in bytes.
    fn in_place(&self) -> Option<(&'a [u8], usize)> {
        let LineSource::Matrix(matrix) = &self.side.source else {
            return None;
        };
        let (data, size): (&[u8], _) = match (self.values, self.format) {
            (Values::Floats(floats), WordFormat::Float) => (cast_slice(floats), 4),
            (Values::Levels(levels), WordFormat::Int8) if self.depth.len().is_multiple_of(4) => {
                (levels.bytes, 1)
            }
            _ => return None,
        };
        let first = self.start + self.free.start * matrix.stride + self.depth.start;
        (self.side.is_along_depth && matrix.starts == [0])
            .then(|| (&data[first * size..], matrix.stride * size))
    }

    /// Cuts the chunk into strips of lines, and yields each with the number of its first line.
    fn strips(&self) -> impl Iterator<Item = (usize, Self)> {
        let (lines, _) = self.ranges();
        lines.clone().step_by(STRIP_LINES).map(move |first| {
            let mut strip = self.clone();
            let own = if self.side.is_along_depth {
                &mut strip.free
            } else {
                &mut strip.depth
            };
            *own = first..lines.end.min(first + STRIP_LINES);
            (first - lines.start, strip)
        })
    }

    /// Reads the chunk as lines of floats.
    fn read_lines<'b>(&self, pieces: &mut Pieces, to: &'b mut [f32]) -> Lines<'b> {
        let (range, span) = self.ranges();
        let length = span.len();
        let pitch = line_pitch(self.format, length);
        read_floats(self, pieces, to, pitch);
        let values = &mut to[..range.len() * pitch];
        if !length.is_multiple_of(MAX_LANES) {
            for line in values.chunks_exact_mut(pitch) {
                line[length..][..MAX_LANES].copy_from_slice(&[0.0; MAX_LANES]);
            }
        }
        Lines {
            values,
            pitch,
            length,
        }
    }

    /// Returns the chunk's lines, and the span of each.
    fn ranges(&self) -> (Range<usize>, Range<usize>) {
        if self.side.is_along_depth {
            (self.free.clone(), self.depth.clone())
        } else {
            (self.depth.clone(), self.free.clone())
        }
    }
}

/// Makes a line of words for each row or column if the operand runs along the depth, and else for
/// each word of depth. For [`WordFormat::Rounded`] it also writes their `scales`.
fn copy(
    part: &OperandChunk,
    lines: &mut [f32],
    words: &mut [f32],
    pitch: usize,
    scales: &mut [f32],
) {
    let (range, span) = part.ranges();
    let count = range.len();
    let length = span.len();
    PIECES.with_borrow_mut(|pieces| match (part.format, part.side.is_along_depth) {
        (WordFormat::Float, _) => read_floats(part, pieces, words, pitch),
        (WordFormat::Int8, true) => {
            read_bytes(part, pieces, cast_slice_mut(words), 4 * pitch);
            finish_bytes(
                cast_slice_mut(&mut words[..count * pitch]),
                4 * pitch,
                length,
                part.is_right,
            );
        }
        (WordFormat::Int8, false) => {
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
        _ => copy_halves(part, pieces, lines, words, pitch, scales),
    });
}

/// Does what [`copy`] does for the formats of 16 bits, strip by strip.
fn copy_halves(
    part: &OperandChunk,
    pieces: &mut Pieces,
    lines: &mut [f32],
    words: &mut [f32],
    pitch: usize,
    scales: &mut [f32],
) {
    let is_along_depth = part.side.is_along_depth;
    let length = part.ranges().1.len();
    let line_pitch = line_pitch(part.format, length);
    let (lines, factors) = lines.split_at_mut(STRIP_LINES * line_pitch);
    let is_rounded = part.format == WordFormat::Rounded && matches!(part.values, Values::Floats(_));
    if is_rounded && !is_along_depth {
        let largest = &mut factors[..length.next_multiple_of(MAX_LANES)];
        largest.fill(0.0);
        for (first, strip) in part.strips() {
            let strip = &mut strip.read_lines(pieces, lines);
            rounding::measure_across(strip, &part.depth_scales[first..], largest);
        }
        rounding::to_factors(largest, scales);
    } else if let (WordFormat::Rounded, Values::Levels(levels)) = (part.format, part.values) {
        scales.fill(part.values.common_scale());
        if levels.scales.len() > 1 && part.side.has_free_channels() {
            let own = &levels.scales[part.channel..][part.free.clone()];
            scales[..own.len()].copy_from_slice(own);
        }
    }
    for (first, strip) in part.strips() {
        let read = &mut strip.read_lines(pieces, lines);
        if is_rounded && is_along_depth {
            rounding::fit_each_line(read, part.depth_scales, &mut scales[first..]);
        } else if is_rounded {
            rounding::fit_across(read, &part.depth_scales[first..], factors);
        }
        let pairing = Pairing {
            count: strip.ranges().0.len(),
            length,
            line_pitch,
            pitch,
            is_along_depth,
        };
        let first_word = if is_along_depth { first } else { first / 2 };
        pair_up(
            part.format,
            pairing,
            lines,
            &mut words[first_word * pitch..],
        );
    }
}

/// Copies lines as floats, and takes the zero points off levels.
struct FloatCopier<'a, V> {
    values: Values<'a>,
    /// The GEMM's first channel, from which lines count their channels.
    first_channel: usize,
    /// The channel at the start of the span, if channels run along the lines.
    span_channel: usize,
    channel_is_line: bool,
    /// Whether to apply the channels' scales now. Otherwise they wait for the sums.
    is_scaled: bool,
    lines: &'a mut [f32],
    pitch: usize,
    vector: std::marker::PhantomData<V>,
}

impl<V: Vector> LineCopier for FloatCopier<'_, V> {
    /// Writes whole vectors, so a line ends in zeros or in finite numbers.
    #[inline(always)]
    fn copy(&mut self, line: usize, channel: usize, at: usize, from: usize, length: usize) {
        let to = self.lines[line * self.pitch + at..][..length + V::LANES].as_mut_ptr();
        // Writes `$vector` for each vector of the piece. It may read `$count` elements at `$from`,
        // which is `$done` elements into the piece. A closure would be compiled without the
        // instruction set.
        macro_rules! each_vector {
            ($source:expr, |$done:ident, $count:ident, $from:ident| $vector:expr) => {{
                let source = $source[from..][..length].as_ptr();
                let mut $done = 0;
                let mut $count = V::LANES;
                // SAFETY: both slices have been cut to this length, and the destination to a vector
                // more.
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
            Values::Floats(floats) => {
                each_vector!(floats, |done, count, from| V::read(from, count))
            }
            // One scale waits for the sums, which leaves these whole numbers, exact in any format.
            Values::Levels(Levels {
                bytes,
                zeros: &[zero],
                ..
            }) => {
                each_vector!(bytes, |done, count, from| V::read_bytes(from, count)
                    .subtract(V::splat(zero)));
            }
            Values::Levels(Levels {
                bytes,
                scales,
                zeros,
            }) if self.channel_is_line => {
                let channel = self.first_channel + channel;
                let zero = V::splat(zeros[channel]);
                let scale = V::splat(if self.is_scaled { scales[channel] } else { 1.0 });
                each_vector!(bytes, |done, count, from| V::read_bytes(from, count)
                    .subtract(zero)
                    .multiply(scale));
            }
            Values::Levels(Levels { bytes, zeros, .. }) if !self.is_scaled => {
                let zeros = zeros[self.span_channel + at..][..length].as_ptr();
                each_vector!(bytes, |done, count, from| V::read_bytes(from, count)
                    .subtract(V::read(zeros.add(done), count)));
            }
            Values::Levels(Levels {
                bytes,
                scales,
                zeros,
            }) => {
                let [zeros, scales] =
                    [zeros, scales].map(|all| all[self.span_channel + at..][..length].as_ptr());
                each_vector!(bytes, |done, count, from| V::read_bytes(from, count)
                    .subtract(V::read(zeros.add(done), count))
                    .multiply(V::read(scales.add(done), count)));
            }
        }
    }

    #[inline(always)]
    fn pad(&mut self, line: usize, at: usize, length: usize) {
        for lanes in self.lines[line * self.pitch + at..][..length.next_multiple_of(V::LANES)]
            .chunks_exact_mut(V::LANES)
        {
            V::zero().store(lanes);
        }
    }
}

multiversion! {
    /// Reads a chunk as lines of floats, `pitch` apart.
    fn read_floats<V>(part: &OperandChunk, pieces: &mut Pieces, lines: &mut [f32], pitch: usize) {
        let (range, span) = part.ranges();
        let mut copier = FloatCopier {
            values: part.values,
            first_channel: part.channel,
            span_channel: part.channel + span.start,
            channel_is_line: part.side.channel_is_line,
            is_scaled: matches!(part.format, WordFormat::Float | WordFormat::Bf16),
            lines,
            pitch,
            vector: std::marker::PhantomData::<V>,
        };
        part.side
            .source
            .read(part.start, range, span, pieces, &mut copier);
    }
}

/// Copies lines of levels as they are. Padding becomes the zero point.
struct ByteCopier<'a, V> {
    bytes: &'a [u8],
    zero: u8,
    lines: &'a mut [u8],
    pitch: usize,
    vector: std::marker::PhantomData<V>,
}

impl<V: Vector> LineCopier for ByteCopier<'_, V> {
    #[inline(always)]
    fn copy(&mut self, line: usize, _: usize, at: usize, from: usize, length: usize) {
        let from = &self.bytes[from..][..length];
        let to = &mut self.lines[line * self.pitch + at..][..length + 64];
        // SAFETY: the slices have just been cut to these lengths.
        unsafe { V::copy_bytes(from.as_ptr(), to.as_mut_ptr(), length) };
    }

    #[inline(always)]
    fn pad(&mut self, line: usize, at: usize, length: usize) {
        for block in self.lines[line * self.pitch + at..][..length.next_multiple_of(64)]
            .as_chunks_mut::<64>()
            .0
        {
            *block = [self.zero; 64];
        }
    }
}

multiversion! {
    /// Reads a chunk of levels as lines of bytes, `pitch` apart.
    fn read_bytes<V>(part: &OperandChunk, pieces: &mut Pieces, lines: &mut [u8], pitch: usize) {
        let (range, span) = part.ranges();
        let Values::Levels(levels) = part.values else {
            unreachable!("int8 takes levels")
        };
        let vector = std::marker::PhantomData::<V>;
        let mut copier = ByteCopier {
            bytes: levels.bytes,
            zero: levels.zeros[0] as u8,
            lines,
            pitch,
            vector,
        };
        part.side
            .source
            .read(part.start, range, span, pieces, &mut copier);
    }
}

/// The top bit of a byte. Flipping it takes 128 off the byte, and makes it signed.
const SIGN: u8 = 0x80;

multiversion! {
    /// Makes lines of bytes signed if asked to, and fills each line's last word up with zeros.
    fn finish_bytes<V>(lines: &mut [u8], pitch: usize, length: usize, is_signed: bool) {
        for line in lines.chunks_exact_mut(pitch) {
            for block in line[..if is_signed {
                length.next_multiple_of(64)
            } else {
                0
            }]
                .as_chunks_mut::<64>()
                .0
            {
                *block = block.map(|byte| byte ^ SIGN);
            }
            if !length.is_multiple_of(4) {
                line[length..][..4].copy_from_slice(&[0; 4]);
            }
        }
    }
}

multiversion! {
    /// Makes each word of one byte from each of four lines. `sizes` are the number of lines and
    /// their length.
    fn interleave_bytes<V>(
        lines: &mut [u8],
        line_pitch: usize,
        sizes: [usize; 2],
        is_signed: bool,
        words: &mut [u32],
        pitch: usize,
    ) {
        let [count, length] = sizes;
        let sign = if is_signed { SIGN } else { 0 };
        lines[count * line_pitch..count.next_multiple_of(4) * line_pitch].fill(sign);
        let length = length.next_multiple_of(MAX_LANES);
        let signs = u32::from_ne_bytes([sign; 4]);
        for (four, words) in lines
            .chunks_exact(4 * line_pitch)
            .zip(words.chunks_exact_mut(pitch))
            .take(count.div_ceil(4))
        {
            let [a, b, c, d] = [0, 1, 2, 3].map(|line| &four[line * line_pitch..][..length]);
            for (at, word) in words[..length].iter_mut().enumerate() {
                *word = u32::from_le_bytes([a[at], b[at], c[at], d[at]]) ^ signs;
            }
        }
    }
}

multiversion! {
    /// Transposes a matrix of words whose rows and columns are `sizes`. Both buffers have room for
    /// whole squares of vectors.
    fn transpose<V>(
        from: &[f32],
        from_pitch: usize,
        sizes: [usize; 2],
        to: &mut [f32],
        to_pitch: usize,
    ) {
        let [rows, columns] = sizes.map(|size| size.next_multiple_of(V::LANES));
        assert!(
            columns <= from_pitch
                && rows * from_pitch <= from.len()
                && rows <= to_pitch
                && columns * to_pitch <= to.len()
        );
        for row in (0..rows).step_by(V::LANES) {
            for column in (0..columns).step_by(V::LANES) {
                let mut square = [V::zero(); MAX_LANES];
                // SAFETY: the assertion covers the last square on each side.
                unsafe {
                    for (index, vector) in square[..V::LANES].iter_mut().enumerate() {
                        *vector = V::read(
                            from.as_ptr().add((row + index) * from_pitch + column),
                            V::LANES,
                        );
                    }
                    V::transpose(&mut square);
                    for (index, vector) in square[..V::LANES].iter().enumerate() {
                        vector.write(
                            to.as_mut_ptr().add((column + index) * to_pitch + row),
                            V::LANES,
                        );
                    }
                }
            }
        }
    }
}
