//! What a step of a plan becomes on a device.

use std::sync::Arc;

use anyhow::Result;
use burn_backend::Backend;
use qat_graph::{DType, Fact, Node, Site, Tensor};
use qat_plan::{Plan, Step};

use crate::array::Array;
use crate::check::Check;
use crate::program::{Program, Runnable};

/// Returns the step's outputs in row-major order; the program gives them their planned shapes.
pub type Kernel<B> = Box<dyn Fn(&mut Operands<B>) -> Result<Vec<Array<B>>> + Send + Sync>;

/// The inputs of one call. A kernel that takes an input nobody else reads may overwrite it.
pub struct Operands<B: Backend> {
    pub inputs: Vec<Option<Array<B>>>,
    /// For each result, a dense array that the kernel may write it to, which saves a copy.
    pub destinations: Vec<Option<Array<B>>>,
}

impl<B: Backend> Operands<B> {
    pub fn take(&mut self, index: usize) -> Array<B> {
        self.optional(index).expect("the shape rule has required this input")
    }

    pub fn optional(&mut self, index: usize) -> Option<Array<B>> {
        self.inputs.get_mut(index)?.take()
    }

    pub fn get(&self, index: usize) -> Option<&Array<B>> {
        self.inputs.get(index)?.as_ref()
    }
}

/// All that is known when a kernel is chosen. Work done here is done once per plan.
pub struct Setup<'a, B: Backend> {
    pub site: Site<'a>,
    pub step: &'a Step,
    pub results: Vec<&'a Fact>,
    pub device: &'a B::Device,
    pub uploader: &'a dyn Fn(Tensor) -> Array<B>,
}

pub fn sizes(fact: &Fact) -> Vec<usize> {
    fact.shape.iter().map(|size| size.expect("a plan knows every size")).collect()
}

impl<'a, B: Backend> Setup<'a, B> {
    pub fn node(&self) -> &'a Node {
        self.site.node
    }

    /// Whether a result is read. A kernel may leave out unwanted ones at the end.
    pub fn wants(&self, result: usize) -> bool {
        self.step.wanted.get(result) == Some(&true)
    }

    pub fn input_shape(&self, index: usize) -> Vec<usize> {
        sizes(self.site.input(index))
    }

    pub fn output_shape(&self) -> Vec<usize> {
        sizes(self.results[0])
    }

    pub fn output_dtype(&self) -> DType {
        self.results[0].dtype
    }

    pub fn upload(&self, tensor: Tensor) -> Array<B> {
        (self.uploader)(tensor)
    }
}

/// A kernel with one output.
pub fn single<B: Backend>(run: impl Fn(&mut Operands<B>) -> Array<B> + Send + Sync + 'static) -> Kernel<B> {
    Box::new(move |operands| Ok(vec![run(operands)]))
}

/// A kernel with one output, which reads only its first input.
pub fn unary<B: Backend>(run: impl Fn(Array<B>) -> Array<B> + Send + Sync + 'static) -> Kernel<B> {
    single(move |operands| run(operands.take(0)))
}

pub fn binary<B: Backend>(run: impl Fn(Array<B>, Array<B>) -> Array<B> + Send + Sync + 'static) -> Kernel<B> {
    single(move |operands| run(operands.take(0), operands.take(1)))
}

/// A kernel that always gives the same array.
pub fn constant<B: Backend>(array: Array<B>) -> Kernel<B> {
    single(move |_| array.clone())
}

/// A burn backend, and what a device adds to it.
pub trait Engine: Sized + Send + Sync + 'static {
    type Backend: Backend;

    fn device(&self) -> &<Self::Backend as burn_backend::BackendTypes>::Device;

    fn compile(self: Arc<Self>, plan: Plan) -> Result<Box<dyn Runnable>> {
        Ok(Box::new(Program::new(self, plan)?))
    }

    fn upload(&self, tensor: Tensor) -> Array<Self::Backend> {
        Array::upload(tensor, self.device())
    }

    /// As float32 or int64.
    fn download(array: Array<Self::Backend>) -> Result<Tensor> {
        array.download()
    }

    /// Fuses the steps that the device has kernels for, and refuses a plan that it cannot hold.
    fn adapt(&self, _: &mut Plan) -> Result<()> {
        Ok(())
    }

    /// Fails, now or when the device is next checked, unless all `lengths` lie in `0..=steps`.
    fn check_lengths(&self, _node: &Node, lengths: Array<Self::Backend>, steps: usize) -> Result<()> {
        match lengths.download()?.to_i64().iter().find(|&&length| !(0..=steps as i64).contains(&length)) {
            Some(&length) => Err(Check::SequenceLength { steps }.error([length, 0])),
            None => Ok(()),
        }
    }

    /// A kernel of the device's own for this step. The plain operator is its reference.
    fn fused_kernel(&self, _: &Setup<Self::Backend>) -> Result<Option<Kernel<Self::Backend>>> {
        Ok(None)
    }

    /// Offers the memory of an array that the program no longer needs.
    fn recycle(&self, _: Array<Self::Backend>) {}
}

/// A backend with nothing added.
pub struct Plain<B: Backend>(pub B::Device);

impl<B: Backend> Engine for Plain<B> {
    type Backend = B;

    fn device(&self) -> &B::Device {
        &self.0
    }
}
