//! What is known about one value before the graph runs.

use anyhow::{Context, Result, bail, ensure};

use crate::{DType, Extent, Tensor, ValueInfo};

pub use qat_expr::{Dim, show_dims};

#[derive(Clone, Debug, PartialEq)]
pub struct Fact {
    pub dtype: DType,
    pub shape: Vec<Dim>,
    /// The value, if it follows from constants and shapes.
    pub value: Option<Tensor>,
    /// The elements of a shape-like value of which only some are known.
    pub partial: Option<Vec<Option<i64>>>,
}

impl Fact {
    pub fn new(dtype: DType, shape: impl IntoIterator<Item = Dim>) -> Self {
        Self { dtype, shape: shape.into_iter().collect(), value: None, partial: None }
    }

    pub fn fixed(dtype: DType, shape: &[usize]) -> Self {
        Self::new(dtype, known_dims(shape))
    }

    pub fn constant(tensor: Tensor) -> Self {
        Self { value: Some(tensor.clone()), ..Self::fixed(tensor.dtype(), tensor.shape()) }
    }

    /// An int64 tensor of which these elements are known.
    pub fn integers(shape: &[usize], elements: Vec<Option<i64>>) -> Self {
        match elements.iter().copied().collect() {
            Some(all) => Self::constant(Tensor::from_i64(shape, all)),
            None => Self { partial: Some(elements), ..Self::fixed(DType::Int64, shape) },
        }
    }

    pub fn declared(info: &ValueInfo) -> Result<Self> {
        let dtype = info.dtype.with_context(|| format!("the input '{}' is not a tensor", info.name))?;
        ensure!(!matches!(dtype, DType::Other(_)), "the input '{}' has {dtype}, which is not supported", info.name);
        let Some(shape) = &info.shape else {
            bail!("the input '{}' declares no shape; give it one, with a name for each size that varies", info.name);
        };
        Ok(Self::new(dtype, shape.iter().map(Extent::size)))
    }

    /// The type and shape alone.
    pub fn like(&self) -> Self {
        self.with_dtype(self.dtype)
    }

    pub fn with_dtype(&self, dtype: DType) -> Self {
        Self::new(dtype, self.shape.iter().copied())
    }

    pub fn with_shape(&self, shape: impl IntoIterator<Item = Dim>) -> Self {
        Self::new(self.dtype, shape)
    }

    pub fn to_info(&self, name: &str) -> ValueInfo {
        ValueInfo::new(name, self.dtype, self.shape.iter().map(|&dim| dim.into()))
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements.
    pub fn count(&self) -> Dim {
        self.shape.iter().copied().product()
    }

    /// The shape, where every size must be known.
    pub fn sizes(&self) -> Result<Vec<usize>> {
        let sizes: Option<_> = self.shape.iter().copied().collect();
        sizes.with_context(|| format!("the shape {} depends on the values of the inputs", show_dims(&self.shape)))
    }

    /// Counts a negative axis from the end.
    pub fn axis(&self, axis: i64) -> Result<usize> {
        normalize_axis(axis, self.rank())
    }

    /// The elements of a short integer tensor, as far as they are known.
    pub fn elements(&self) -> Result<Vec<Option<i64>>> {
        ensure!(self.dtype.is_integer(), "expected integers, but got {}", self.dtype);
        Ok(match (&self.value, &self.partial, self.count()) {
            (Some(value), ..) => value.to_i64().iter().copied().map(Some).collect(),
            (_, Some(partial), _) => partial.clone(),
            (.., Some(count)) if count <= 64 => vec![None; count],
            _ => bail!("the rank of its result depends on the values of the inputs"),
        })
    }

    /// The elements, read as a shape.
    pub fn as_shape(&self) -> Result<Vec<Dim>> {
        let size = |size: i64| usize::try_from(size).ok().with_context(|| format!("{size} is not a valid size"));
        self.elements()?.into_iter().map(|element| element.map(size).transpose()).collect()
    }
}

pub fn normalize_axis(axis: i64, rank: usize) -> Result<usize> {
    let rank = rank as i64;
    ensure!((-rank..rank).contains(&axis), "axis {axis} is out of range for a tensor of rank {rank}");
    Ok(axis.rem_euclid(rank) as usize)
}

/// A shape of which every size is known.
pub fn known_dims(shape: &[usize]) -> Vec<Dim> {
    shape.iter().copied().map(Some).collect()
}
