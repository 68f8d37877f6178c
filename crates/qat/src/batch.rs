//! Tensors and named sets of them, as the API takes and returns them.

use std::borrow::Cow;

use anyhow::{Context, ensure};
use indexmap::IndexMap;
use qat_base::ErrorKind;
use qat_eval::data::NamedTensors;
use qat_graph::DType;

use crate::error::{Result, public};

/// An array of numbers with a shape, in row-major order. Clones share the data.
#[derive(Clone, Debug, PartialEq)]
pub struct Tensor(pub(crate) qat_graph::Tensor);

/// The types that a [`Tensor`] can be made from. They are converted to the type that the model
/// takes.
pub trait Element: sealed::Sealed {}

mod sealed {
    use crate::batch::Tensor;

    pub trait Sealed: Sized {
        fn tensor(shape: &[usize], values: &[Self]) -> Tensor;
    }
}

macro_rules! elements {
    ($($element:ty => |$shape:ident, $values:ident| $make:expr;)*) => {$(
        impl Element for $element {}

        impl sealed::Sealed for $element {
            fn tensor($shape: &[usize], $values: &[Self]) -> Tensor {
                Tensor($make)
            }
        }
    )*};
}
elements! {
    f32 => |shape, values| qat_graph::Tensor::from_f32(shape, values.to_vec());
    f64 => |shape, values| qat_graph::Tensor::from_reals(DType::Float64, shape, values.iter().copied());
    i64 => |shape, values| qat_graph::Tensor::from_i64(shape, values.to_vec());
    i32 => |shape, values| integers(DType::Int32, shape, values);
    i8 => |shape, values| integers(DType::Int8, shape, values);
    u8 => |shape, values| integers(DType::UInt8, shape, values);
    bool => |shape, values| integers(DType::Bool, shape, values);
}

fn integers<T: Copy + Into<i64>>(dtype: DType, shape: &[usize], values: &[T]) -> qat_graph::Tensor {
    qat_graph::Tensor::from_integers(
        dtype,
        shape,
        values.iter().map(|&value| value.into()).collect(),
    )
}

impl Tensor {
    /// Copies `values`, whose length must be the product of `shape`.
    ///
    /// ```
    /// let tensor = qat::Tensor::new(&[2, 2], &[1_u8, 2, 3, 4])?;
    /// assert_eq!(tensor.to_f32(), [1.0, 2.0, 3.0, 4.0]);
    /// assert!(qat::Tensor::new(&[3], &[1.0_f32]).is_err());
    /// # Ok::<(), qat::Error>(())
    /// ```
    pub fn new<T: Element>(shape: &[usize], values: &[T]) -> Result<Self> {
        public(ErrorKind::InvalidData, || {
            let needed = qat_graph::element_count(shape)?;
            let given = values.len();
            ensure!(
                needed == given,
                "the shape {shape:?} needs {needed} values, but {given} were given"
            );
            Ok(T::tensor(shape, values))
        })
    }

    /// Copies little-endian elements of a type that has numpy's name, such as `float16` or `bool`.
    ///
    /// ```
    /// let tensor = qat::Tensor::from_bytes("int16", &[2], &[1, 0, 0, 1])?;
    /// assert_eq!((tensor.dtype().as_str(), tensor.to_i64()), ("int16", vec![1, 256]));
    /// # Ok::<(), qat::Error>(())
    /// ```
    pub fn from_bytes(dtype: &str, shape: &[usize], bytes: &[u8]) -> Result<Self> {
        public(ErrorKind::InvalidData, || {
            let dtype = DType::from_name(dtype).with_context(|| {
                format!("its type is {dtype}, but floats, integers or bools are needed")
            })?;
            Ok(Self(qat_graph::Tensor::from_bytes(dtype, shape, bytes)?))
        })
    }

    /// Returns numpy's name for the type of [`Tensor::to_bytes`]. A type that numpy lacks, such as
    /// int4, is widened.
    pub fn dtype(&self) -> String {
        self.0.dtype().widened().to_string()
    }

    /// Returns the elements in little-endian order.
    pub fn to_bytes(&self) -> Cow<'_, [u8]> {
        match self.0.dtype().widened() {
            dtype if dtype == self.0.dtype() => self.0.bytes().into(),
            dtype => self.0.cast(dtype).bytes().to_vec().into(),
        }
    }

    /// Returns the size of each axis.
    pub fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    /// Returns the values as floats.
    pub fn to_f32(&self) -> Vec<f32> {
        self.0.to_f32().into_owned()
    }

    /// Returns the values as integers. Floats are cut toward zero.
    pub fn to_i64(&self) -> Vec<i64> {
        self.0.to_i64().into_owned()
    }
}

/// Tensors by name: the inputs of a step, or its outputs.
///
/// A batch for training holds each of the model's inputs, and `labels` or `target`. It may hold a
/// `sample_weight`. A decoder's cache and `position_ids` may be left out.
///
/// ```
/// let batch = qat::Batch::new().with("input", &[2, 3], &[0.5_f32; 6])?.with("labels", &[2], &[0_i64, 1])?;
/// assert_eq!(batch.get("labels").unwrap().to_i64(), [0, 1]);
/// # Ok::<(), qat::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Batch(IndexMap<String, Tensor>);

/// Equal batches also have the same order.
impl PartialEq for Batch {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

impl Batch {
    /// Makes a batch with no tensors yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a copy of `values`, whose length must be the product of `shape`.
    pub fn with<T: Element>(mut self, name: &str, shape: &[usize], values: &[T]) -> Result<Self> {
        self.insert(
            name,
            public(ErrorKind::InvalidData, || {
                Tensor::new(shape, values).with_context(|| format!("the array '{name}'"))
            })?,
        );
        Ok(self)
    }

    /// Adds a tensor, in place of any that has this name.
    pub fn insert(&mut self, name: &str, tensor: Tensor) {
        self.0.shift_remove(name);
        self.0.insert(name.into(), tensor);
    }

    /// Returns the tensor of this name.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.0.get(name)
    }

    /// Returns the names and tensors, in the order in which they were added.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.0.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }

    /// Writes the tensors as a numpy `.npz` file. In their names, a leading `/`, a `..` between
    /// slashes, backslashes and control characters are percent-encoded, so that unpacking the file
    /// writes nothing outside its folder.
    #[cfg(feature = "npz")]
    pub fn save_npz(&self, path: impl AsRef<std::path::Path>) -> Result<()> {
        let arrays = Vec::from_iter(self.to_tensors());
        public(ErrorKind::Io, || {
            qat_store::write_file(path.as_ref(), |file| qat_data::write_npz(file, &arrays))
        })
    }

    pub(crate) fn from_tensors(
        tensors: impl IntoIterator<Item = (String, qat_graph::Tensor)>,
    ) -> Self {
        Self(
            tensors
                .into_iter()
                .map(|(name, tensor)| (name, Tensor(tensor)))
                .collect(),
        )
    }

    /// Returns the tensors as the other crates take them. They share their data with these.
    pub(crate) fn to_tensors(&self) -> NamedTensors {
        self.iter()
            .map(|(name, tensor)| (name.to_owned(), tensor.0.clone()))
            .collect()
    }
}
