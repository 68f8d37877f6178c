//! Chooses our kernel for a step, and hands it its buffers.

mod gemm;
mod indexing;
mod layers;
mod optimizer;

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

/// Our kernel for a step, or `None` if burn's operator has to compute it.
pub fn kernel(engine: &GpuEngine, setup: &Setup) -> Result<Option<Kernel>> {
    match &setup.step.fused {
        Some(Fused::Chain(chain)) => return Ok(Some(chain_kernel(engine, setup, chain.clone()))),
        Some(Fused::SumOfSquares(names)) => {
            return Ok(Some(optimizer::sum_of_squares(engine, setup, names)));
        }
        Some(Fused::Update(update)) => {
            return Ok(Some(optimizer::update(engine, setup, update.clone())));
        }
        Some(Fused::Layer(_)) | None => {}
    }
    if operators::role(setup.node()) == Role::Reshape {
        let engine = engine.clone();
        // Adding or dropping axes of size 1 works with any strides. Other reshapes need a dense
        // array.
        let keeps_order = squeezed(setup.input_shape(0)) == squeezed(setup.output_shape());
        return Ok(Some(unary(
            move |x| if keeps_order { x } else { engine.dense(x) },
        )));
    }
    let kind = setup.node().kind();
    for family in [indexing::kernel, layers::kernel, gemm::kernel] {
        if let Some(kernel) = family(&kind, engine, setup)? {
            return Ok(Some(kernel));
        }
    }
    recurrent::kernel(&kind, setup, || engine.clone())
}

/// A shape without its axes of size 1.
fn squeezed(mut shape: Vec<usize>) -> Vec<usize> {
    shape.retain(|&size| size != 1);
    shape
}

/// The kernel for a chain of elementwise operators.
fn chain_kernel(engine: &GpuEngine, setup: &Setup, chain: Chain) -> Kernel {
    let check = chain
        .may_fail()
        .then(|| engine.check_id(Some(setup.node()), Check::Undefined));
    launching(engine, setup, move |engine, call| {
        let inputs: Vec<_> = call.inputs.iter().flatten().map(tensors::view).collect();
        let outputs: Vec<_> = (0..call.outputs.len())
            .map(|index| call.output(index))
            .collect();
        engine
            .gpu
            .chain(&chain, &inputs, &outputs, check.unwrap_or(0));
    })
}

/// The operands of a step, and a dense array for each result.
struct LaunchArrays {
    inputs: Vec<Option<GpuArray>>,
    outputs: Vec<GpuArray>,
}

impl LaunchArrays {
    /// A required input.
    fn input(&self, index: usize) -> &GpuArray {
        self.optional(index)
            .expect("the shape rule has required this input")
    }

    /// An input, if the step has it.
    fn optional(&self, index: usize) -> Option<&GpuArray> {
        self.inputs.get(index)?.as_ref()
    }

    /// The buffers of the first `N` inputs, copied where they are not dense.
    fn dense<const N: usize>(&self, engine: &GpuEngine) -> [Handle; N] {
        std::array::from_fn(|index| {
            tensors::of(&engine.dense(self.input(index).clone()))
                .handle
                .clone()
        })
    }

    /// The buffer of a result.
    fn output(&self, index: usize) -> &Handle {
        &tensors::of(&self.outputs[index]).handle
    }
}

/// A kernel that has `run` launch its work. The results go where the program wants them, or else to
/// new memory.
fn launching(
    engine: &GpuEngine,
    setup: &Setup,
    run: impl Fn(&GpuEngine, &LaunchArrays) + Send + Sync + 'static,
) -> Kernel {
    let results: Vec<_> = setup
        .results
        .iter()
        .map(|fact| (Kind::of(fact.dtype), sizes(fact)))
        .collect();
    let engine = engine.clone();
    Box::new(move |operands| {
        let places = results.iter().zip(&mut operands.destinations);
        let outputs = places.map(|((kind, shape), place)| {
            place
                .take()
                .unwrap_or_else(|| engine.allocate(*kind, shape))
        });
        let call = LaunchArrays {
            outputs: outputs.collect(),
            inputs: std::mem::take(&mut operands.inputs),
        };
        run(&engine, &call);
        Ok(call.outputs)
    })
}
