//! Chooses our kernel for a step, and hands it its buffers.

mod attention;
mod indexing;
mod layers;
mod optimizer;
mod ordered;
mod pooling;
mod values;

use anyhow::Result;
use burn_cubecl::CubeBackend;
use cubecl::server::Handle;
use qat_kernels_gpu::{Format, Gpu};
use qat_plan::chain::Kind;
use qat_plan::memory::Memory;
use qat_plan::{Fused, Plan, Step};

use super::engine::GpuEngine;
use super::tensors::{self, GpuArray};
use crate::check::Check;
use crate::kernel::sizes;
use crate::operators::recurrent;
pub use values::{Values, storage};

type Kernel = crate::kernel::Kernel<CubeBackend>;
type Setup<'a> = crate::kernel::Setup<'a, CubeBackend>;

/// A function that launches the work of one step on the views of its values.
pub type ViewKernel = Box<dyn Fn(&Gpu, &Step, &Values) + Send + Sync>;

/// Our kernel for the step with this index, if it takes its values as the plan has laid them out.
pub fn on_views(
    engine: &GpuEngine,
    plan: &Plan,
    memory: &Memory,
    index: usize,
) -> Result<Option<ViewKernel>> {
    let step = &plan.steps[index];
    let check = match step.any_chain() {
        Some(chain) if chain.may_fail() => engine.check_id(Some(&step.node), Check::Undefined),
        _ => 0,
    };
    let allowed = if step.is_backward {
        engine.backward_format
    } else {
        Format::Float32
    };
    Ok(Some(match &step.fused {
        Some(Fused::Chain(_)) => {
            Box::new(move |gpu, _, values| gpu.chain(&values.bound_chain(index, check)))
        }
        Some(Fused::Layer(layer)) => layers::kernel(plan, index, layer, allowed, check)?,
        Some(Fused::Scores(_)) => attention::kernel(plan, index, engine.backward_format),
        None if memory.is_sliced[index] => {
            return ordered::kernel(engine, plan, step, &memory.orders[index]);
        }
        _ => return Ok(None),
    }))
}

/// Our kernel for a step that takes dense arrays, or `None` if burn's operator has to compute it.
pub fn whole(engine: &GpuEngine, setup: &Setup) -> Result<Option<Kernel>> {
    match &setup.step.fused {
        Some(Fused::SumOfSquares(names)) => {
            return Ok(Some(optimizer::sum_of_squares(engine, setup, names)));
        }
        Some(Fused::Update(update)) => {
            return Ok(Some(optimizer::update(engine, setup, update.clone())));
        }
        _ => {}
    }
    let kind = setup.node().kind();
    for family in [indexing::kernel, pooling::kernel] {
        if let Some(kernel) = family(&kind, engine, setup)? {
            return Ok(Some(kernel));
        }
    }
    recurrent::kernel(&kind, setup, || engine.clone())
}

/// The operands of a step, and a dense array for each result.
struct LaunchArrays {
    inputs: Vec<Option<GpuArray>>,
    outputs: Vec<GpuArray>,
}

impl LaunchArrays {
    /// A required input.
    fn input(&self, index: usize) -> &GpuArray {
        self.inputs[index]
            .as_ref()
            .expect("the shape rule has required this input")
    }

    /// The buffers of the first `N` inputs.
    fn buffers<const N: usize>(&self) -> [&Handle; N] {
        std::array::from_fn(|index| &tensors::of(self.input(index)).handle)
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
