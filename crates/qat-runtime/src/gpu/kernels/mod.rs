//! Chooses our kernel for a step, and hands it its buffers.

mod indexing;
mod layers;
mod optimizer;
mod product;

use anyhow::Result;
use burn_cubecl::CubeBackend;
use cubecl::server::Handle;
use qat_graph::operators::{self, Role};
use qat_plan::Fused;
use qat_plan::chain::{Chain, Kind};

use super::engine::GpuEngine;
use super::tensors::{self, GpuArray};
use crate::check::Check;
use crate::kernel::{sizes, unary};
use crate::operators::recurrent;

type Kernel = crate::kernel::Kernel<CubeBackend>;
type Setup<'a> = crate::kernel::Setup<'a, CubeBackend>;

pub fn kernel(engine: &GpuEngine, setup: &Setup) -> Result<Option<Kernel>> {
    match &setup.step.fused {
        Some(Fused::Chain(chain)) => return Ok(Some(chain_kernel(engine, setup, chain.clone()))),
        Some(Fused::SumOfSquares(names)) => return Ok(Some(optimizer::sum_of_squares(engine, setup, names))),
        Some(Fused::Update(update)) => return Ok(Some(optimizer::update(engine, setup, update.clone()))),
        Some(Fused::Layer(_)) | None => {}
    }
    if operators::role(setup.node()) == Role::Reshape {
        let (engine, keeps_order) = (engine.clone(), squeezed(setup.input_shape(0)) == squeezed(setup.output_shape()));
        return Ok(Some(unary(move |x| if keeps_order { x } else { engine.dense(x) })));
    }
    let kind = setup.node().kind();
    for family in [indexing::kernel, layers::kernel, product::kernel] {
        if let Some(kernel) = family(&kind, engine, setup)? {
            return Ok(Some(kernel));
        }
    }
    recurrent::kernel_on(&kind, setup, || engine.clone())
}

fn squeezed(mut shape: Vec<usize>) -> Vec<usize> {
    shape.retain(|&size| size != 1);
    shape
}

fn chain_kernel(engine: &GpuEngine, setup: &Setup, chain: Chain) -> Kernel {
    let check = chain.may_fail().then(|| engine.check_id(Some(setup.node()), Check::Undefined));
    launching(engine, setup, move |engine, call| {
        let inputs: Vec<_> = call.inputs.iter().flatten().map(tensors::view).collect();
        let outputs: Vec<_> = (0..call.outputs.len()).map(|index| call.output(index)).collect();
        engine.gpu.chain(&chain, &inputs, &outputs, check.unwrap_or(0));
    })
}

/// The operands of a step, and a dense array for each result.
struct Call {
    inputs: Vec<Option<GpuArray>>,
    outputs: Vec<GpuArray>,
}

impl Call {
    fn input(&self, index: usize) -> &GpuArray {
        self.optional(index).expect("the shape rule has required this input")
    }

    fn optional(&self, index: usize) -> Option<&GpuArray> {
        self.inputs.get(index)?.as_ref()
    }

    /// The first inputs, copied where they are not dense.
    fn dense<const N: usize>(&self, engine: &GpuEngine) -> [Handle; N] {
        std::array::from_fn(|index| tensors::of(&engine.dense(self.input(index).clone())).handle.clone())
    }

    fn output(&self, index: usize) -> &Handle {
        &tensors::of(&self.outputs[index]).handle
    }
}

/// A kernel that writes its results where the program wants them.
fn launching(engine: &GpuEngine, setup: &Setup, run: impl Fn(&GpuEngine, &Call) + Send + Sync + 'static) -> Kernel {
    let results: Vec<_> = setup.results.iter().map(|fact| (Kind::of(fact.dtype), sizes(fact))).collect();
    let engine = engine.clone();
    Box::new(move |operands| {
        let places = results.iter().zip(&mut operands.destinations);
        let outputs =
            places.map(|((kind, shape), place)| place.take().unwrap_or_else(|| engine.allocate(*kind, shape)));
        let call = Call { outputs: outputs.collect(), inputs: std::mem::take(&mut operands.inputs) };
        run(&engine, &call);
        Ok(call.outputs)
    })
}
