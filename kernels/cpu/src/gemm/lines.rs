//! Reads a GEMM's operand as lines of elements: the rows of a matrix, or the patches of an image.

use std::ops::Range;

/// How one operand of a GEMM lies in memory.
#[derive(Clone, Debug)]
pub struct OperandLayout {
    /// Where its lines are.
    pub source: LineSource,
    /// Whether each line runs along the depth, and so is one row or column of the GEMM. Otherwise
    /// each line is one step of the depth.
    pub is_along_depth: bool,
    /// Whether the channel changes from line to line, instead of along a line. It matters only for
    /// a weight with a scale for each channel.
    pub channel_is_line: bool,
}

impl OperandLayout {
    /// Returns an operand whose lines are its channels, and run along the depth.
    pub fn along_depth(source: LineSource) -> Self {
        Self {
            source,
            is_along_depth: true,
            channel_is_line: true,
        }
    }

    /// Returns an operand whose lines are its channels, and are steps of the depth.
    pub fn across_depth(source: LineSource) -> Self {
        Self {
            source,
            is_along_depth: false,
            channel_is_line: true,
        }
    }

    /// Returns the channel at a step of the depth, for an operand whose channels change along it.
    pub fn channel_at(&self, step: usize) -> usize {
        match &self.source {
            LineSource::Matrix(matrix) if self.channel_is_line => step % matrix.lines,
            _ => step,
        }
    }

    /// Returns whether the channel stays the same along the depth, so that its scale can wait until
    /// the sums are done.
    pub fn has_free_channels(&self) -> bool {
        self.is_along_depth == self.channel_is_line
    }
}

/// Where the lines of an operand come from.
#[derive(Clone, Debug)]
pub enum LineSource {
    Matrix(Matrix),
    Patches(Patches),
}

/// Lines of adjacent elements, in one or more matrices of the same shape.
#[derive(Clone, Debug)]
pub struct Matrix {
    /// The first element of each matrix.
    pub starts: Vec<usize>,
    /// The number of lines in each matrix. A line's channel is its number among those.
    pub lines: usize,
    /// The distance between lines.
    pub stride: usize,
}

impl Matrix {
    /// Returns a single matrix whose lines are `stride` apart.
    pub fn plain(stride: usize) -> LineSource {
        LineSource::Matrix(Self {
            starts: vec![0],
            lines: usize::MAX,
            stride,
        })
    }
}

/// The windows of a convolution over channels-last images (im2col). There is a line for each image
/// and position, with `channels` elements for each tap.
#[derive(Clone, Debug)]
pub struct Patches {
    pub axes: [PatchAxis; 3],
    /// The channels of one group.
    pub channels: usize,
    /// The channels of all groups, which is the distance between pixels.
    pub pixel: usize,
}

/// One spatial axis of [`Patches`]. Tap `t` of position `p` reads
/// `origin + p * step + t * tap_step`, which is padding outside `0..size`.
#[derive(Clone, Copy, Debug)]
pub struct PatchAxis {
    pub size: usize,
    pub positions: usize,
    pub taps: usize,
    pub origin: isize,
    pub step: isize,
    pub tap_step: isize,
}

/// Takes the pieces of each line in order. `line` counts from the first line that was asked for,
/// and `at` from the start of the span.
pub trait LineCopier {
    /// Copies `length` elements of the operand, from element `from` on.
    fn copy(&mut self, line: usize, channel: usize, at: usize, from: usize, length: usize);
    /// Fills `length` elements with padding.
    fn pad(&mut self, line: usize, at: usize, length: usize);
}

/// The part of a span that one tap covers, or several taps that lie side by side.
#[derive(Clone, Copy)]
pub struct Piece {
    /// Its position in the span.
    at: usize,
    length: usize,
    /// Its distance in the image from the patch's corner, in elements.
    offset: isize,
    /// That distance in positions along each axis.
    taps: [isize; 3],
}

/// The pieces of a span of patches. They are kept between calls, so that reading allocates nothing.
#[derive(Default)]
pub struct Pieces {
    /// One piece for each tap, for patches that reach into the padding.
    by_tap: Vec<Piece>,
    /// The same with adjacent pieces joined, for patches that lie inside the image.
    merged: Vec<Piece>,
}

impl LineSource {
    /// Hands the elements in `span` of each of these lines to the copier. The operand begins at
    /// element `start`.
    #[inline(always)]
    pub fn read(
        &self,
        start: usize,
        lines: Range<usize>,
        span: Range<usize>,
        pieces: &mut Pieces,
        copier: &mut impl LineCopier,
    ) {
        match self {
            Self::Matrix(matrix) => {
                let mut block = lines.start / matrix.lines;
                let mut within = lines.start % matrix.lines;
                for line in 0..lines.len() {
                    let from = start + matrix.starts[block] + within * matrix.stride + span.start;
                    copier.copy(line, within, 0, from, span.len());
                    if within + 1 == matrix.lines {
                        block += 1;
                        within = 0;
                    } else {
                        within += 1;
                    }
                }
            }
            Self::Patches(patches) => {
                patches.cut(span, pieces);
                patches.read(start, lines, pieces, copier);
            }
        }
    }
}

impl Patches {
    /// Wraps the patches, or returns a plain matrix where each patch is one whole pixel.
    pub fn into_source(self) -> LineSource {
        let is_plain = |axis: &PatchAxis| {
            axis.taps == 1 && axis.origin == 0 && axis.step == 1 && axis.positions == axis.size
        };
        if self.axes.iter().all(is_plain) {
            Matrix::plain(self.pixel)
        } else {
            LineSource::Patches(self)
        }
    }

    /// Returns the offset in elements of a position in an image.
    #[inline(always)]
    fn offset(&self, [d, h, w]: [isize; 3]) -> isize {
        ((d * self.axes[1].size as isize + h) * self.axes[2].size as isize + w)
            * self.pixel as isize
    }

    /// Cuts a span of a line into its pieces, which are the same for every line.
    fn cut(&self, span: Range<usize>, Pieces { by_tap, merged }: &mut Pieces) {
        by_tap.clear();
        merged.clear();
        let [_, height, width] = self.axes.map(|axis| axis.taps);
        for tap in span.start / self.channels..span.end.div_ceil(self.channels) {
            let first = span.start.max(tap * self.channels);
            let end = span.end.min((tap + 1) * self.channels);
            let numbers = [tap / width / height, tap / width % height, tap % width];
            let taps = [0, 1, 2].map(|axis| numbers[axis] as isize * self.axes[axis].tap_step);
            let offset = self.offset(taps) + (first - tap * self.channels) as isize;
            let piece = Piece {
                at: first - span.start,
                length: end - first,
                offset,
                taps,
            };
            by_tap.push(piece);
            match merged.last_mut() {
                Some(last) if last.offset + last.length as isize == offset => {
                    last.length += piece.length
                }
                _ => merged.push(piece),
            }
        }
    }

    /// Hands the pieces of each of these lines to the copier.
    #[inline(always)]
    fn read(
        &self,
        start: usize,
        lines: Range<usize>,
        pieces: &Pieces,
        copier: &mut impl LineCopier,
    ) {
        let axes = &self.axes;
        let mut positions = [0; 3];
        let mut rest = lines.start;
        for axis in (0..3).rev() {
            positions[axis] = rest % axes[axis].positions;
            rest /= axes[axis].positions;
        }
        let image_length = axes.iter().map(|axis| axis.size).product::<usize>() * self.pixel;
        let mut image = start + rest * image_length;
        // A negative position becomes a huge one, so one comparison covers both ends.
        let is_inside = |axis: usize, at: isize| (at as usize) < axes[axis].size;
        for line in 0..lines.len() {
            let mut corner = [0; 3];
            let mut is_interior = true;
            for axis in 0..3 {
                let PatchAxis {
                    origin,
                    step,
                    taps,
                    tap_step,
                    ..
                } = axes[axis];
                corner[axis] = origin + positions[axis] as isize * step;
                is_interior &= is_inside(axis, corner[axis])
                    & is_inside(axis, corner[axis] + (taps as isize - 1) * tap_step);
            }
            let base = image as isize + self.offset(corner);
            for piece in if is_interior {
                &pieces.merged
            } else {
                &pieces.by_tap
            } {
                if is_interior
                    || (0..3).all(|axis| is_inside(axis, corner[axis] + piece.taps[axis]))
                {
                    copier.copy(
                        line,
                        0,
                        piece.at,
                        (base + piece.offset) as usize,
                        piece.length,
                    );
                } else {
                    copier.pad(line, piece.at, piece.length);
                }
            }
            // Step to the next position like an odometer, without branches.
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
