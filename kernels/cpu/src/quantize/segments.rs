//! Walks any scale layout as stretches of adjacent elements, with no division per stretch.

use std::ops::Range;

use super::QuantLayout;

/// Summing a scale's gradient a stretch at a time bounds its rounding error.
const MAX_LENGTH: usize = 4096;

/// Yields the elements of each stretch, counted from the start of the walk, and the index of its first scale.
///
/// The tensor is rows; a row is spans that share their scales, of which the last may be short; a span is lines. A line
/// has one scale, or with `varying` one for each element.
pub(super) struct Segments {
    pub varying: bool,
    row: Cycle,
    span: Cycle,
    line: Cycle,
    scale: Cycle,
    remaining: Range<usize>,
}

struct Cycle {
    position: usize,
    length: usize,
}

impl Cycle {
    fn new(position: usize, length: usize) -> Self {
        Self { position: position % length, length }
    }

    #[inline(always)]
    fn left(&self) -> usize {
        self.length - self.position
    }

    /// Returns whether it wrapped around.
    #[inline(always)]
    fn advance(&mut self, count: usize) -> bool {
        self.position += count;
        let wrapped = self.position == self.length;
        if wrapped {
            self.position = 0;
        }
        wrapped
    }
}

impl Segments {
    /// Walks `length` elements from `start`, in a tensor that is not empty.
    pub fn new(layout: &QuantLayout, start: usize, length: usize) -> Self {
        let QuantLayout { channels, inner, block, .. } = *layout;
        let (all, row) = (layout.elements(), channels * inner);
        let (row, span, line, varying) = match (block.min(channels), inner) {
            (0, _) if channels == 1 => (all, all, all, false),
            (0, 1) => (row, row, row, true),
            (0, _) => (row, inner, inner, false),
            (block, 1) => (row, block, block, false),
            (block, _) => (row, block * inner, inner, true),
        };
        let spans_before = start / row * row.div_ceil(span) + start % row / span;
        Self {
            varying,
            row: Cycle::new(start, row),
            span: Cycle::new(start % row, span),
            line: Cycle::new(start % row, line),
            scale: Cycle::new(spans_before * if varying { line } else { 1 }, layout.scales()),
            remaining: 0..length,
        }
    }
}

impl Iterator for Segments {
    type Item = (Range<usize>, usize);

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        if self.remaining.is_empty() {
            return None;
        }
        let start = self.remaining.start;
        let length = self.line.left().min(self.row.left()).min(self.remaining.len()).min(MAX_LENGTH);
        let scale = self.scale.position + if self.varying { self.line.position } else { 0 };
        self.remaining.start += length;
        self.line.advance(length);
        if self.span.advance(length) | self.row.advance(length) {
            (self.span.position, self.line.position) = (0, 0);
            self.scale.advance(if self.varying { self.line.length } else { 1 });
        }
        Some((start..start + length, scale))
    }
}
