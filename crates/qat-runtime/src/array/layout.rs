//! The methods of an array that move its elements around.

use burn_backend::{Backend, Slice};
use qat_graph::operators::slice::Span;

use super::{Array, burn_shape};

/// Calls the form of a burn function that fits the array's kind.
macro_rules! by_kind {
    ($array:expr, $float:ident | $int:ident | $bool:ident ($($argument:expr),*)) => {
        match $array {
            Array::Float(tensor) => Array::Float(B::$float(tensor, $($argument),*)),
            Array::Int(tensor) => Array::Int(B::$int(tensor, $($argument),*)),
            Array::Bool(tensor) => Array::Bool(B::$bool(tensor, $($argument),*)),
        }
    };
}

/// Converts spans to burn's slices.
/// burn reads a slice with a negative step from the end of its range.
fn slices(spans: &[Span]) -> Vec<Slice> {
    let slice = |span: &Span| {
        let first = span.start as isize;
        let last = span.start as isize + (span.count as isize - 1) * span.step;
        Slice::new(first.min(last), Some(first.max(last) + 1), span.step)
    };
    spans.iter().map(slice).collect()
}

impl<B: Backend> Array<B> {
    /// The same elements, in row-major order, in another shape.
    pub fn reshape(self, shape: &[usize]) -> Self {
        let shape = burn_shape(shape);
        if self.shape() == shape[..] {
            self
        } else {
            by_kind!(self, float_reshape | int_reshape | bool_reshape(shape))
        }
    }

    /// Adds leading axes of size 1 until the array has this rank.
    pub fn with_rank(self, rank: usize) -> Self {
        let shape = self.shape();
        self.reshape(&[vec![1; rank.saturating_sub(shape.len())], shape].concat())
    }

    /// Broadcasts the array to a shape.
    pub fn expand(self, shape: &[usize]) -> Self {
        let array = self.with_rank(shape.len());
        let shape = burn_shape(shape);
        if array.shape() == shape[..] {
            array
        } else {
            by_kind!(array, float_expand | int_expand | bool_expand(shape))
        }
    }

    /// Reorders the axes.
    pub fn permute(self, axes: &[usize]) -> Self {
        if axes.is_sorted() {
            self
        } else {
            by_kind!(self, float_permute | int_permute | bool_permute(axes))
        }
    }

    /// Reverses the order of the positions along an axis.
    pub fn flip(self, axis: usize) -> Self {
        self.map_number(|x| B::float_flip(x, &[axis]), |x| B::int_flip(x, &[axis]))
    }

    /// Takes one span of each axis. No span may be empty.
    pub fn slice(self, spans: &[Span]) -> Self {
        by_kind!(self, float_slice | int_slice | bool_slice(&slices(spans)))
    }

    /// Takes `count` positions of one axis, from `start` on.
    pub fn narrow(self, axis: usize, start: usize, count: usize) -> Self {
        let mut spans: Vec<Span> = self.shape().into_iter().map(Span::whole).collect();
        spans[axis] = Span {
            start,
            count,
            step: 1,
        };
        self.slice(&spans)
    }

    /// Overwrites a slice.
    pub fn assign(self, spans: &[Span], values: Self) -> Self {
        match self {
            Self::Float(tensor) => Self::Float(B::float_slice_assign(
                tensor,
                &slices(spans),
                values.float(),
            )),
            Self::Int(tensor) => {
                Self::Int(B::int_slice_assign(tensor, &slices(spans), values.int()))
            }
            Self::Bool(tensor) => {
                Self::Bool(B::bool_slice_assign(tensor, &slices(spans), values.bool()))
            }
        }
    }

    /// Adds `fill` before and after each axis. Negative amounts cut.
    pub fn pad(self, amounts: &[(i64, i64)], fill: Self) -> Self {
        let mut kept = Vec::new();
        let mut placed = Vec::new();
        let mut shape = Vec::new();
        for (size, &(before, after)) in self.shape().into_iter().zip(amounts) {
            let count = (size as i64 + before.min(0) + after.min(0)).max(0) as usize;
            kept.push(Span {
                start: (-before).max(0) as usize,
                count,
                step: 1,
            });
            placed.push(Span {
                start: before.max(0) as usize,
                count,
                step: 1,
            });
            shape.push((size as i64 + before + after) as usize);
        }
        if kept.iter().any(|span| span.count == 0) {
            fill.expand(&shape)
        } else if amounts
            .iter()
            .all(|&(before, after)| before <= 0 && after <= 0)
        {
            self.slice(&kept)
        } else {
            fill.expand(&shape).assign(&placed, self.slice(&kept))
        }
    }

    /// Joins arrays along an axis. `parts` must not be empty.
    pub fn concat(parts: Vec<Self>, axis: usize) -> Self {
        match parts[0] {
            Self::Float(_) => Self::Float(B::float_cat(
                parts.into_iter().map(Self::float).collect(),
                axis,
            )),
            Self::Int(_) => Self::Int(B::int_cat(parts.into_iter().map(Self::int).collect(), axis)),
            Self::Bool(_) => Self::Bool(B::bool_cat(
                parts.into_iter().map(Self::bool).collect(),
                axis,
            )),
        }
    }

    /// Takes the slices at `indices`, a vector of valid positions along `axis`.
    pub fn select(self, axis: usize, indices: Self) -> Self {
        match self {
            Self::Float(tensor) => Self::Float(B::float_select(tensor, axis, indices.int())),
            Self::Int(tensor) => Self::Int(B::int_select(tensor, axis, indices.int())),
            // burn-flex's `bool_select` returns bytes, which its boolean operators then refuse.
            Self::Bool(_) => Self::Bool(Self::Int(self.int()).select(axis, indices).bool()),
        }
    }
}
