//! A dense tensor seen along one of its axes.

/// A dense tensor as `[outer, length, inner]`, with lines along its middle axis.
#[derive(Clone, Copy, Debug)]
pub struct Lines {
    /// The product of the sizes before the axis.
    pub outer: usize,
    /// The number of elements in a line.
    pub length: usize,
    /// The product of the sizes after the axis, which is the distance between a line's elements.
    pub inner: usize,
}

impl Lines {
    /// The lines along one axis of a shape.
    pub fn along(shape: &[usize], axis: usize) -> Self {
        Self {
            outer: shape[..axis].iter().product(),
            length: shape[axis],
            inner: shape[axis + 1..].iter().product(),
        }
    }

    /// The lines along one axis of a tensor whose axes lie in `order`, from the slowest.
    pub fn in_order(shape: &[usize], order: &[usize], axis: usize) -> Self {
        let ordered: Vec<usize> = order.iter().map(|&own| shape[own]).collect();
        let slower = order.iter().take_while(|&&own| own != axis);
        Self::along(&ordered, slower.count())
    }

    /// The number of elements.
    pub fn count(self) -> usize {
        self.outer * self.length * self.inner
    }
}
