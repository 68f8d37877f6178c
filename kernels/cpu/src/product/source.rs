//! An operand as lines of elements: the rows of a matrix, or the patches of an image.

use std::ops::Range;

#[derive(Clone, Debug)]
pub struct Side {
    pub source: Source,
    /// Each line is one row or column of the product, and runs along its depth. Otherwise each is one step of the depth.
    pub is_along_depth: bool,
    /// Of a weight with a scale for each channel: whether the channel changes with the line, or along it.
    pub channel_is_line: bool,
}

impl Side {
    pub fn new(source: Source, is_along_depth: bool) -> Self {
        Self { source, is_along_depth, channel_is_line: true }
    }

    /// Whether a channel's scale can wait until the sums are done.
    pub fn has_free_channels(&self) -> bool {
        self.is_along_depth == self.channel_is_line
    }
}

#[derive(Clone, Debug)]
pub enum Source {
    Matrix(Matrix),
    Patches(Patches),
}

/// Lines of adjacent elements: `lines` of them from each start. A line's channel is its number among those.
#[derive(Clone, Debug)]
pub struct Matrix {
    pub starts: Vec<usize>,
    pub lines: usize,
    pub stride: usize,
}

impl Matrix {
    pub fn plain(stride: usize) -> Source {
        Source::Matrix(Self { starts: vec![0], lines: usize::MAX, stride })
    }
}

/// A line for each image and position, with `channels` elements for each tap. The image has its channels last.
#[derive(Clone, Debug)]
pub struct Patches {
    pub axes: [PatchAxis; 3],
    pub channels: usize,
    /// The channels of all groups.
    pub pixel: usize,
}

/// Position `p`, tap `t` reads `origin + p * step + t * tap_step`, which is padding outside `0..size`.
#[derive(Clone, Copy, Debug)]
pub struct PatchAxis {
    pub size: usize,
    pub positions: usize,
    pub taps: usize,
    pub origin: isize,
    pub step: isize,
    pub tap_step: isize,
}

/// Takes the pieces of each line in order.
pub trait Reader {
    /// `line` counts from the first that was asked for, and `at` from the start of the span.
    fn copy(&mut self, line: usize, channel: usize, at: usize, from: usize, length: usize);
    fn pad(&mut self, line: usize, at: usize, length: usize);
}

/// The part of a span that one tap covers, or several taps that lie side by side.
#[derive(Clone, Copy)]
pub struct Piece {
    at: usize,
    length: usize,
    offset: isize,
    taps: [isize; 3],
}

/// Kept between calls, so that reading allocates nothing.
#[derive(Default)]
pub struct Pieces {
    by_tap: Vec<Piece>,
    merged: Vec<Piece>,
}

impl Source {
    #[inline(always)]
    pub fn read(
        &self,
        start: usize,
        lines: Range<usize>,
        span: Range<usize>,
        pieces: &mut Pieces,
        reader: &mut impl Reader,
    ) {
        match self {
            Self::Matrix(matrix) => {
                let (mut block, mut within) = (lines.start / matrix.lines, lines.start % matrix.lines);
                for line in 0..lines.len() {
                    let from = start + matrix.starts[block] + within * matrix.stride + span.start;
                    reader.copy(line, within, 0, from, span.len());
                    (block, within) = if within + 1 == matrix.lines { (block + 1, 0) } else { (block, within + 1) };
                }
            }
            Self::Patches(patches) => {
                patches.cut(span, pieces);
                patches.read(start, lines, pieces, reader);
            }
        }
    }
}

impl Patches {
    /// A matrix where each patch is one whole pixel.
    pub fn into_source(self) -> Source {
        let is_plain =
            |axis: &PatchAxis| axis.taps == 1 && axis.origin == 0 && axis.step == 1 && axis.positions == axis.size;
        if self.axes.iter().all(is_plain) { Matrix::plain(self.pixel) } else { Source::Patches(self) }
    }

    #[inline(always)]
    fn offset(&self, [d, h, w]: [isize; 3]) -> isize {
        ((d * self.axes[1].size as isize + h) * self.axes[2].size as isize + w) * self.pixel as isize
    }

    fn cut(&self, span: Range<usize>, Pieces { by_tap, merged }: &mut Pieces) {
        by_tap.clear();
        merged.clear();
        let [_, height, width] = self.axes.map(|axis| axis.taps);
        for tap in span.start / self.channels..span.end.div_ceil(self.channels) {
            let (first, end) = (span.start.max(tap * self.channels), span.end.min((tap + 1) * self.channels));
            let numbers = [tap / width / height, tap / width % height, tap % width];
            let taps = [0, 1, 2].map(|axis| numbers[axis] as isize * self.axes[axis].tap_step);
            let offset = self.offset(taps) + (first - tap * self.channels) as isize;
            let piece = Piece { at: first - span.start, length: end - first, offset, taps };
            by_tap.push(piece);
            match merged.last_mut() {
                Some(last) if last.offset + last.length as isize == offset => last.length += piece.length,
                _ => merged.push(piece),
            }
        }
    }

    #[inline(always)]
    fn read(&self, start: usize, lines: Range<usize>, pieces: &Pieces, reader: &mut impl Reader) {
        let (axes, mut positions, mut rest) = (&self.axes, [0; 3], lines.start);
        for axis in (0..3).rev() {
            (positions[axis], rest) = (rest % axes[axis].positions, rest / axes[axis].positions);
        }
        let image_length = axes.iter().map(|axis| axis.size).product::<usize>() * self.pixel;
        let (mut image, is_inside) =
            (start + rest * image_length, |axis: usize, at: isize| (at as usize) < axes[axis].size);
        for line in 0..lines.len() {
            let (mut corner, mut is_interior) = ([0; 3], true);
            for axis in 0..3 {
                let PatchAxis { origin, step, taps, tap_step, .. } = axes[axis];
                corner[axis] = origin + positions[axis] as isize * step;
                is_interior &=
                    is_inside(axis, corner[axis]) & is_inside(axis, corner[axis] + (taps as isize - 1) * tap_step);
            }
            let base = image as isize + self.offset(corner);
            for piece in if is_interior { &pieces.merged } else { &pieces.by_tap } {
                match is_interior || (0..3).all(|axis| is_inside(axis, corner[axis] + piece.taps[axis])) {
                    true => reader.copy(line, 0, piece.at, (base + piece.offset) as usize, piece.length),
                    false => reader.pad(line, piece.at, piece.length),
                }
            }
            let mut carries = true;
            for axis in (0..3).rev() {
                positions[axis] += usize::from(carries);
                carries = positions[axis] == axes[axis].positions;
                positions[axis] *= usize::from(!carries);
            }
            image += usize::from(carries) * image_length;
        }
    }
}
