//! Where a tensor has the elements that a chain meets one after the other.

/// Axes of size 1 drop out and neighbours merge, so this is more than a tensor that fits in memory can have.
const MOST_PARTS: usize = 40;

#[derive(Clone, Debug, PartialEq)]
pub enum Access {
    Dense,
    /// From the fastest part on. There is at least one.
    Strided(Vec<Part>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Part {
    size: usize,
    stride: usize,
    /// So many positions in a row share an element.
    block: usize,
}

/// Elements `stride` apart from `from` on, which go to a tile's positions from `to` on.
pub struct Run {
    pub to: usize,
    pub from: usize,
    pub length: usize,
    pub stride: usize,
}

impl Access {
    /// For a chain of this shape whose axes run in this order, and a tensor with a stride for each of them.
    pub fn new(shape: &[usize], order: &[usize], strides: &[usize], block: Option<(usize, usize)>) -> Self {
        let mut parts: Vec<Part> = Vec::new();
        for &axis in order.iter().rev().filter(|&&axis| shape[axis] != 1) {
            let block = block.filter(|&(at, _)| at == axis).map_or(1, |(_, block)| block);
            let part = Part { size: shape[axis], stride: strides[axis], block };
            match parts.last_mut() {
                Some(last) if last.block == 1 && block == 1 && last.stride * last.size == part.stride => {
                    last.size *= part.size
                }
                _ => parts.push(part),
            }
        }
        assert!(parts.len() <= MOST_PARTS);
        match parts[..] {
            [] | [Part { stride: 1, block: 1, .. }] => Self::Dense,
            _ => Self::Strided(parts),
        }
    }

    /// After how many elements it starts again, if it does.
    pub fn period(&self) -> Option<usize> {
        let Self::Strided(parts) = self else { return None };
        let (last, faster) = parts.split_last()?;
        (last.stride == 0).then(|| faster.iter().map(|part| part.size).product())
    }

    /// One more than the greatest offset, for a chain of `count` elements.
    pub fn reach(&self, count: usize) -> usize {
        self.offset(count - 1) + 1
    }

    pub fn offset(&self, mut element: usize) -> usize {
        let Self::Strided(parts) = self else { return element };
        let mut offset = 0;
        for part in parts {
            offset += element % part.size / part.block * part.stride;
            element /= part.size;
        }
        offset
    }

    /// Past the chain's last element, they start again.
    #[inline(always)]
    pub fn runs(&self, start: usize, length: usize) -> Runs<'_> {
        let parts = if let Self::Strided(parts) = self { &parts[..] } else { &[] };
        let mut runs = Runs { parts, positions: [0; MOST_PARTS], base: 0, done: 0, length };
        let mut rest = start;
        for (index, part) in parts.iter().enumerate() {
            (runs.positions[index], rest) = (rest % part.size, rest / part.size);
            runs.base += if index == 0 { 0 } else { part.offset(runs.positions[index]) };
        }
        runs.base += if parts.is_empty() { start } else { 0 };
        runs
    }
}

impl Part {
    #[inline(always)]
    fn offset(&self, position: usize) -> usize {
        (if self.block == 1 { position } else { position / self.block }) * self.stride
    }
}

pub struct Runs<'a> {
    parts: &'a [Part],
    positions: [usize; MOST_PARTS],
    /// The offset of all parts but the first.
    base: usize,
    done: usize,
    length: usize,
}

impl Iterator for Runs<'_> {
    type Item = Run;

    #[inline(always)]
    fn next(&mut self) -> Option<Run> {
        let (to, left) = (self.done, self.length - self.done);
        if left == 0 {
            return None;
        }
        let Some((first, slower)) = self.parts.split_first() else {
            self.done = self.length;
            return Some(Run { to, from: self.base, length: left, stride: 1 });
        };
        let position = self.positions[0];
        let mut run = Run {
            to,
            from: self.base + first.offset(position),
            length: left.min(first.size - position),
            stride: first.stride,
        };
        if first.block != 1 {
            (run.length, run.stride) = (run.length.min(first.block - position % first.block), 0);
        }
        self.done += run.length;
        self.positions[0] += run.length;
        if self.positions[0] == first.size {
            self.positions[0] = 0;
            for (part, position) in slower.iter().zip(&mut self.positions[1..]) {
                self.base -= part.offset(*position);
                *position = if *position + 1 == part.size { 0 } else { *position + 1 };
                self.base += part.offset(*position);
                if *position != 0 {
                    break;
                }
            }
        }
        Some(run)
    }
}
