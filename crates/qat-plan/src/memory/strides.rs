//! Arithmetic on strides.

use std::cmp::Reverse;

use qat_graph::operators::slice::Span;

use super::{View, dense_strides};

/// Returns the order in which the last axis is the fastest.
pub fn row_major(rank: usize) -> Vec<usize> {
    (0..rank).collect()
}

/// Returns the order that has the other axes as they come, and then those in `last`.
pub fn ending_in(rank: usize, last: &[usize]) -> Vec<usize> {
    (0..rank)
        .filter(|axis| !last.contains(axis))
        .chain(last.iter().copied())
        .collect()
}

/// Returns the order of the axes from the slowest, unless these strides repeat elements.
pub fn order_of(shape: &[usize], strides: &[usize]) -> Option<Vec<usize>> {
    let mut order = row_major(shape.len());
    order.sort_by_key(|&axis| Reverse(strides[axis]));
    let is_whole = |(&stride, &size): (&usize, &usize)| stride > 0 || size == 1;
    strides.iter().zip(shape).all(is_whole).then_some(order)
}

impl View {
    /// Returns the size of a view that owns its storage.
    pub fn bytes(&self) -> usize {
        self.element.bytes(self.shape.iter().product())
    }

    /// Returns whether the elements fill their storage, with the axes in this order from the slowest.
    pub fn is_dense_in(&self, order: &[usize]) -> bool {
        let expected = dense_strides(&self.shape, order);
        self.shape.contains(&0)
            || self.part_start.is_none()
                && (0..order.len())
                    .all(|axis| self.shape[axis] == 1 || self.strides[axis] == expected[axis])
    }

    /// Returns the order of its axes from the slowest, unless it repeats elements.
    pub(super) fn order(&self) -> Option<Vec<usize>> {
        // The stride of an axis of size 1 says nothing of its place.
        let plain = Some(row_major(self.shape.len())).filter(|order| self.is_dense_in(order));
        plain.or_else(|| order_of(&self.shape, &self.strides))
    }

    /// Returns a view of some positions along each axis, or `None` if they run backwards.
    pub(super) fn sliced(&self, spans: &[Span]) -> Option<Self> {
        let mut part = self.clone();
        let mut start = self.part_start.unwrap_or(0);
        for (axis, span) in spans.iter().enumerate() {
            start += span.start * self.strides[axis];
            part.shape[axis] = span.count;
            if span.count > 1 {
                part.strides[axis] *= usize::try_from(span.step).ok()?;
            }
        }
        part.part_start = if part.shape == self.shape {
            self.part_start
        } else {
            Some(start)
        };
        Some(part)
    }

    /// Returns its strides as an operand of this shape, which differs from its own only in axes of
    /// size 1. Those get 0.
    pub fn strides_as(&self, shape: &[usize]) -> Vec<usize> {
        qat_expr::strides_as(&self.shape, &self.strides, shape)
    }

    /// Returns a view of the same elements in another shape, or `None` if no strides can show them
    /// so.
    pub(super) fn reshaped(&self, shape: &[usize]) -> Option<Self> {
        let mut axes = self
            .shape
            .iter()
            .zip(&self.strides)
            .rev()
            .filter(|(size, _)| **size != 1);
        // How many evenly spaced elements are still to be handed out, and how far apart they are.
        let mut strides = vec![0; shape.len()];
        let mut left = 1;
        let mut stride = 1;
        for (axis, &size) in shape.iter().enumerate().rev() {
            while left % size != 0 {
                let (&next, &next_stride) = axes.next()?;
                if left == 1 {
                    stride = next_stride;
                } else if next_stride != stride * left {
                    return None;
                }
                left *= next;
            }
            strides[axis] = stride;
            left /= size;
            stride *= size;
        }
        Some(Self {
            shape: shape.to_vec(),
            strides,
            ..self.clone()
        })
    }
}
