//! An operand of an Einsum, and the operations on one that keep track of its labels.

use anyhow::{Result, ensure};
use qat_expr::Dim;
use qat_expr::Dim::{Known, Unknown};

use crate::graph::Builder;

/// The name of an axis. Sorted labels are in the order of an implicit output.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Label {
    /// One of the axes under an ellipsis, counted from the last, which is -1.
    Elided(isize),
    /// An axis that the equation names with this letter.
    Letter(char),
}

/// One axis of a [`Term`].
#[derive(Clone, Copy)]
pub struct Axis {
    /// The axis's name in the equation.
    pub label: Label,
    /// The axis's size, if it is known.
    pub size: Dim,
}

/// A value of the graph, with the label and size of each axis.
#[derive(Clone)]
pub struct Term {
    /// The value's name.
    pub name: String,
    /// The value's axes, in order.
    pub axes: Vec<Axis>,
}

impl Term {
    /// Returns the label of each axis.
    pub fn labels(&self) -> impl Iterator<Item = Label> + '_ {
        self.axes.iter().map(|axis| axis.label)
    }

    /// Returns the first axis that has this label.
    fn position(&self, label: Label) -> Option<usize> {
        self.labels().position(|other| other == label)
    }

    /// Whether some axis has this label.
    pub fn has(&self, label: Label) -> bool {
        self.position(label).is_some()
    }

    fn permuted(self, b: &Builder, order: &[usize]) -> Self {
        let name = if order.is_sorted() {
            self.name
        } else {
            b.transpose(&self.name, order)
        };
        Self {
            name,
            axes: order.iter().map(|&axis| self.axes[axis]).collect(),
        }
    }

    /// Puts the axes in the order that they have in `labels`.
    pub fn arranged(self, b: &Builder, labels: &[Label]) -> Self {
        let order: Vec<usize> = labels
            .iter()
            .filter_map(|&label| self.position(label))
            .collect();
        self.permuted(b, &order)
    }

    /// Sums over the axes whose labels are not kept.
    pub fn sum(mut self, b: &Builder, is_kept: impl Fn(Label) -> bool) -> Self {
        let summed: Vec<i64> = (0..)
            .zip(self.labels())
            .filter(|&(_, label)| !is_kept(label))
            .map(|(axis, _)| axis)
            .collect();
        if !summed.is_empty() {
            self.name = b.reduce("ReduceSum", &self.name, &summed, false);
            self.axes.retain(|axis| is_kept(axis.label));
        }
        self
    }

    /// Returns the first two axes that have the same label.
    fn repeated_axes(&self) -> Option<(usize, usize)> {
        self.labels().enumerate().find_map(|(second, label)| {
            let first = self.position(label)?;
            (first < second).then_some((first, second))
        })
    }

    /// Takes diagonals until each label has one axis.
    pub fn diagonals(mut self, b: &Builder) -> Result<Self> {
        while let Some((first, second)) = self.repeated_axes() {
            if let (Known(one), Known(other)) = (self.axes[first].size, self.axes[second].size) {
                ensure!(
                    one == other,
                    "a diagonal needs axes of one size, not {one} and {other}"
                );
            }
            let others = (0..self.axes.len()).filter(|&axis| axis != first && axis != second);
            let order: Vec<usize> = others.chain([first, second]).collect();
            self = self.permuted(b, &order);
            self.axes.pop();
            // In a flattened square of side n, the diagonal is every (n + 1)th element.
            let side = b.dim(&self.name, -2);
            let area = b.mul(&side, &side);
            let flat = b.reshape_to(&self.name, &[&b.dims(&self.name, 0, Some(-2)), &area]);
            let start = b.ints(&[0]);
            let last_axis = b.ints(&[-1]);
            let step = b.add(&side, &b.int(1));
            let diagonal = b.op("Slice", &[&flat, &start, &area, &last_axis, &step]);
            // The reshape only tells later shape rules which sizes are known.
            self.name = b.reshape(&diagonal, &b.dims(&self.name, 0, Some(-1)));
        }
        Ok(self)
    }

    /// Broadcasts these labels against `other`, which MatMul does not do for the axis that it sums
    /// over.
    pub fn stretched(&self, b: &Builder, other: &Self, labels: &[Label]) -> Self {
        let mut stretched = self.clone();
        let mut wanted = Vec::new();
        let one = b.ints(&[1]);
        for axis in &mut stretched.axes {
            let may_stretch = labels.contains(&axis.label) && axis.size.may_equal(Known(1));
            wanted.push(match other.position(axis.label) {
                Some(position) if may_stretch => b.dim(&other.name, position as i64),
                _ => one.clone(),
            });
            if may_stretch {
                axis.size = Unknown;
            }
        }
        if wanted.iter().any(|size| *size != one) {
            stretched.name = b.op("Expand", &[&self.name, &b.concat_all(&wanted, 0)]);
        }
        stretched
    }

    /// Makes one axis out of `count` axes of `x`, from `start` on. Up to the last of those, `x`
    /// must have this term's shape.
    pub fn merged(&self, b: &Builder, x: &str, start: usize, count: usize) -> String {
        match count {
            0 => b.unsqueeze(x, &[start as i64]),
            1 => x.into(),
            _ => {
                let end = start + count;
                let known_size = self.axes[start..end]
                    .iter()
                    .try_fold(1usize, |size, axis| size.checked_mul(axis.size.known()?));
                let before = b.dims(x, 0, Some(start as i64));
                let merged = b.ints(&[known_size.map_or(-1, |size| size as i64)]);
                let after = b.dims(x, end as i64, None);
                b.reshape_to(x, &[&before, &merged, &after])
            }
        }
    }
}
