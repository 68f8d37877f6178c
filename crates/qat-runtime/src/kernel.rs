//! Kernels, which are what the steps of a plan become on a device, and helpers that build them.

use anyhow::Result;
use burn_backend::Backend;
use qat_graph::{DType, Fact, InferenceContext, Node, Tensor};
use qat_plan::Step;

use crate::array::Array;

/// A function that computes one step of a plan. It returns the step's outputs in row-major order,
/// and the program gives them their planned shapes.
pub type Kernel<B> = Box<dyn Fn(&mut Operands<B>) -> Result<Vec<Array<B>>> + Send + Sync>;

/// The arguments of one call of a kernel.
pub struct Operands<B: Backend> {
    /// The step's inputs, with `None` for an absent one. A kernel that takes an input which nobody
    /// else reads may overwrite it.
    pub inputs: Vec<Option<Array<B>>>,
    /// For each result, a dense array that the kernel may write it to, which saves a copy.
    #[cfg_attr(
        not(feature = "gpu"),
        expect(dead_code, reason = "only a GPU offers any")
    )]
    pub destinations: Vec<Option<Array<B>>>,
}

impl<B: Backend> Operands<B> {
    /// Moves a required input out.
    pub fn take(&mut self, index: usize) -> Array<B> {
        self.optional(index)
            .expect("the shape rule has required this input")
    }

    /// Moves an input out, if the step has it.
    pub fn optional(&mut self, index: usize) -> Option<Array<B>> {
        self.inputs.get_mut(index)?.take()
    }

    /// Borrows an input, if the step has it.
    pub fn get(&self, index: usize) -> Option<&Array<B>> {
        self.inputs.get(index)?.as_ref()
    }
}

/// All that is known when a kernel is chosen. Work done here is done once per plan.
pub struct Setup<'a, B: Backend> {
    /// The step's node, with what is known of its inputs.
    pub ctx: InferenceContext<'a>,
    /// The step that needs a kernel.
    pub step: &'a Step,
    /// The type and shape of each result.
    pub results: Vec<&'a Fact>,
    /// The device that the kernel will run on.
    pub device: &'a B::Device,
    /// Copies a tensor to that device.
    pub uploader: &'a dyn Fn(Tensor) -> Array<B>,
}

/// The shape of a value in a plan, where every size is known.
pub fn sizes(fact: &Fact) -> Vec<usize> {
    fact.shape
        .iter()
        .map(|size| size.known().expect("a plan knows every size"))
        .collect()
}

impl<'a, B: Backend> Setup<'a, B> {
    /// The node that the step computes.
    pub fn node(&self) -> &'a Node {
        self.ctx.node
    }

    /// Whether a result is read. A kernel may leave out unwanted ones at the end.
    pub fn wants(&self, result: usize) -> bool {
        self.step.wanted.get(result) == Some(&true)
    }

    /// The shape of a required input.
    pub fn input_shape(&self, index: usize) -> Vec<usize> {
        sizes(self.ctx.input(index))
    }

    /// The shape of the first result.
    pub fn output_shape(&self) -> Vec<usize> {
        sizes(self.results[0])
    }

    /// The element type of the first result.
    pub fn output_dtype(&self) -> DType {
        self.results[0].dtype
    }

    /// Copies a tensor to the device.
    pub fn upload(&self, tensor: Tensor) -> Array<B> {
        (self.uploader)(tensor)
    }

    /// A kernel that gives zeros for every result.
    pub fn zeros_kernel(&self) -> Kernel<B> {
        let zeros = |fact: &&Fact| self.upload(Tensor::zeros(fact.dtype, &sizes(fact)));
        let results: Vec<Array<B>> = self.results.iter().map(zeros).collect();
        Box::new(move |_| Ok(results.clone()))
    }
}

/// A kernel with one output.
pub fn single<B: Backend>(
    run: impl Fn(&mut Operands<B>) -> Array<B> + Send + Sync + 'static,
) -> Kernel<B> {
    Box::new(move |operands| Ok(vec![run(operands)]))
}

/// A kernel with one output, which reads only its first input.
pub fn unary<B: Backend>(run: impl Fn(Array<B>) -> Array<B> + Send + Sync + 'static) -> Kernel<B> {
    single(move |operands| run(operands.take(0)))
}

/// A kernel with one output, which reads its first two inputs.
pub fn binary<B: Backend>(
    run: impl Fn(Array<B>, Array<B>) -> Array<B> + Send + Sync + 'static,
) -> Kernel<B> {
    single(move |operands| run(operands.take(0), operands.take(1)))
}

/// A kernel that always gives the same array.
pub fn constant<B: Backend>(array: Array<B>) -> Kernel<B> {
    single(move |_| array.clone())
}
