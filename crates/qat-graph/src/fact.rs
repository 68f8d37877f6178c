//! What is known about one value before the graph runs.

use anyhow::{Context, Result, bail, ensure};
use qat_expr::{DType, Dim, Term, show_dims};

use crate::graph::{Extent, ValueInfo};
use crate::tensor::Tensor;

/// The most elements of an unknown integer tensor that can still be read as a shape.
pub(crate) const MAX_UNKNOWN_ELEMENTS: usize = 64;

/// What is known about one value before the graph runs: its type, its rank, and perhaps its sizes
/// and its elements.
#[derive(Clone, Debug, PartialEq)]
pub struct Fact {
    /// The element type.
    pub dtype: DType,
    /// The size of each axis, where it is known.
    pub shape: Vec<Dim>,
    /// The value, if it follows from constants and shapes.
    pub value: Option<Tensor>,
    /// The elements of a shape-like value of which only some are known, or some are symbolic.
    pub partial: Option<Vec<Option<Term>>>,
}

impl Fact {
    /// Describes a tensor of this type and shape, whose elements are unknown.
    pub fn new(dtype: DType, shape: impl IntoIterator<Item = Dim>) -> Self {
        Self {
            dtype,
            shape: shape.into_iter().collect(),
            value: None,
            partial: None,
        }
    }

    /// Describes a tensor whose sizes are all known.
    pub fn fixed(dtype: DType, shape: &[usize]) -> Self {
        Self::new(dtype, known_dims(shape))
    }

    /// Describes a constant.
    pub fn constant(tensor: Tensor) -> Self {
        Self {
            value: Some(tensor.clone()),
            ..Self::fixed(tensor.dtype(), tensor.shape())
        }
    }

    /// Describes an int64 tensor of which these elements are known.
    pub fn integers(shape: &[usize], elements: Vec<Option<Term>>) -> Self {
        Self::whole_numbers(DType::Int64, shape, elements)
    }

    /// Describes a tensor of any type, of which these elements are known to be whole numbers.
    pub fn whole_numbers(dtype: DType, shape: &[usize], elements: Vec<Option<Term>>) -> Self {
        let known: Option<Vec<i64>> = elements.iter().map(|&term| term?.known()).collect();
        match known {
            Some(all) if dtype.is_float() => Self::constant(Tensor::from_reals(
                dtype,
                shape,
                all.iter().map(|&whole| whole as f64),
            )),
            Some(all) => Self::constant(Tensor::from_integers(dtype, shape, all)),
            None => Self {
                partial: Some(elements),
                ..Self::fixed(dtype, shape)
            },
        }
    }

    /// Describes a graph's input from its declaration, which must give a supported type and a rank.
    pub fn declared(info: &ValueInfo) -> Result<Self> {
        let dtype = info
            .dtype
            .with_context(|| format!("the input '{}' is not a tensor", info.name))?;
        ensure!(
            !matches!(dtype, DType::Other(_)),
            "the input '{}' has {dtype}, which is not supported",
            info.name
        );
        let Some(shape) = &info.shape else {
            bail!(
                "the input '{}' declares no shape; \
                 give it one, with a name for each size that varies",
                info.name
            );
        };
        Ok(Self::new(dtype, shape.iter().map(Extent::dim)))
    }

    /// Describes another tensor of the same type and shape, whose elements are unknown.
    pub fn like(&self) -> Self {
        self.with_dtype(self.dtype)
    }

    /// Describes a tensor of the same shape and another type.
    pub fn with_dtype(&self, dtype: DType) -> Self {
        Self::new(dtype, self.shape.iter().copied())
    }

    /// Describes a tensor of the same type and another shape.
    pub fn with_shape(&self, shape: impl IntoIterator<Item = Dim>) -> Self {
        Self::new(self.dtype, shape)
    }

    /// Describes a value that is either this one or another, as the result of an If is. Refuses two
    /// that differ in type or rank.
    pub fn either(&self, other: &Self) -> Result<Self> {
        ensure!(
            self.dtype == other.dtype && self.rank() == other.rank(),
            "a value is now {} {}, and now {} {}; its type and its rank must not change",
            self.dtype,
            show_dims(&self.shape),
            other.dtype,
            show_dims(&other.shape)
        );
        let sizes = self.shape.iter().zip(&other.shape);
        Ok(self.with_shape(sizes.map(|(&a, &b)| if a == b { a } else { Dim::Unknown })))
    }

    /// Declares a value with this name, type and shape.
    pub fn to_info(&self, name: &str) -> ValueInfo {
        ValueInfo::new(
            name,
            self.dtype,
            self.shape.iter().map(|dim| dim.known().into()),
        )
    }

    /// Returns the number of axes.
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// Returns the number of elements, if every size is known.
    pub fn count(&self) -> Option<usize> {
        self.shape.iter().copied().product::<Dim>().known()
    }

    /// Returns the shape, and fails unless every size is known.
    pub fn sizes(&self) -> Result<Vec<usize>> {
        let sizes: Option<_> = self.shape.iter().map(|dim| dim.known()).collect();
        sizes.with_context(|| {
            format!(
                "the shape {} depends on the values of the inputs",
                show_dims(&self.shape)
            )
        })
    }

    /// Returns an axis of this tensor as a position, as [`normalize_axis`] does.
    pub fn axis(&self, axis: i64) -> Result<usize> {
        normalize_axis(axis, self.rank())
    }

    /// Returns the elements of a short integer tensor, as far as they are known numbers.
    pub fn elements(&self) -> Result<Vec<Option<i64>>> {
        Ok(Vec::from_iter(
            self.terms()?.into_iter().map(|term| term?.known()),
        ))
    }

    /// Returns the elements of a short integer tensor, as far as anything is known about them.
    pub fn terms(&self) -> Result<Vec<Option<Term>>> {
        ensure!(
            self.dtype.is_integer(),
            "expected integers, but got {}",
            self.dtype
        );
        if let Some(value) = &self.value {
            return Ok(value
                .to_i64()
                .iter()
                .map(|&element| Some(element.into()))
                .collect());
        }
        if let Some(partial) = &self.partial {
            return Ok(partial.clone());
        }
        match self.count() {
            Some(count) if count <= MAX_UNKNOWN_ELEMENTS => Ok(vec![None; count]),
            _ => bail!("the rank of its result depends on the values of the inputs"),
        }
    }

    /// Reads the elements as a shape, and refuses negative ones.
    pub fn as_shape(&self) -> Result<Vec<Dim>> {
        let size = |term: Option<Term>| match term.and_then(Term::known) {
            Some(size @ ..0) => bail!("{size} is not a valid size"),
            _ => Ok(term.into()),
        };
        self.terms()?.into_iter().map(size).collect()
    }
}

/// Returns an axis of a tensor of this rank as a position. A negative one counts from the end, and
/// one that is out of range is refused.
pub fn normalize_axis(axis: i64, rank: usize) -> Result<usize> {
    let rank = rank as i64;
    ensure!(
        (-rank..rank).contains(&axis),
        "axis {axis} is out of range for a tensor of rank {rank}"
    );
    Ok(axis.rem_euclid(rank) as usize)
}

/// Converts a shape of which every size is known.
pub fn known_dims(shape: &[usize]) -> Vec<Dim> {
    shape.iter().copied().map(Dim::Known).collect()
}
