//! The update of all parameters. Those that lie in the same buffers, as the outputs of a run do,
//! share a launch.

use std::collections::{BTreeMap, HashMap};

use cubecl::server::Handle;
use parking_lot::Mutex;
use qat_kernels_gpu::{CheckId, Pieces, Span};
use qat_plan::{Parameter, Update};

use super::{GpuEngine, Kernel, Setup, launching};
use crate::check::Check;
use crate::gpu::tensors::{self, GpuArray, allocation};

/// The kernel that sums the squares of the gradients of these parameters, and checks that they are
/// finite.
pub fn sum_of_squares(engine: &GpuEngine, setup: &Setup, names: &[String]) -> Kernel {
    let check = engine.check_id(None, Check::Gradient(names.to_vec()));
    let tables = PieceTables::default();
    launching(engine, setup, move |engine, call| {
        let gradients: Vec<_> = call
            .inputs
            .iter()
            .flatten()
            .map(|array| vec![array.clone()])
            .collect();
        let (handle, count) =
            check_gradients(engine, &tables.groups(engine, &gradients, &[]), check);
        engine.gpu.sum_rows(&handle, [count, 1], call.output(0));
    })
}

/// The kernel that updates every parameter in place. After three scalars, its operands are each
/// parameter's gradient, value and state.
pub fn update(engine: &GpuEngine, setup: &Setup, update: Update) -> Kernel {
    let names = update
        .parameters
        .iter()
        .map(|parameter| parameter.name.clone())
        .collect();
    let check = engine.check_id(None, Check::Gradient(names));
    let tables = PieceTables::default();
    launching(engine, setup, move |engine, call| {
        let scalars: [&Handle; 3] = call.buffers();
        let operands: Vec<&GpuArray> = call.inputs[scalars.len()..].iter().flatten().collect();
        // For each parameter: its gradient, and then its value and state, moved to where their
        // results lie.
        let mut parameters: Vec<Vec<GpuArray>> = Vec::new();
        for (given, results) in operands
            .chunks(1 + update.tensors)
            .zip(call.outputs.chunks(update.tensors))
        {
            for (old, new) in given[1..].iter().zip(results) {
                engine.copy(old, new);
            }
            let gradient = given[0].clone();
            parameters.push([&[gradient], results].concat());
        }
        let groups = tables.groups(engine, &parameters, &update.parameters);
        if !update.follows_norm {
            check_gradients(engine, &groups, check);
        }
        for LaunchGroup { buffers, pieces } in &groups {
            engine.gpu.update(
                &update,
                pieces,
                scalars,
                &buffers.iter().collect::<Vec<_>>(),
            );
        }
    })
}

/// Checks that the gradients are finite. Returns partial sums of their squares, and how many there
/// are.
fn check_gradients(engine: &GpuEngine, groups: &[LaunchGroup], check: CheckId) -> (Handle, usize) {
    let sums = engine
        .gpu
        .client()
        .empty(4 * groups.iter().map(|group| group.pieces.count).sum::<usize>());
    let mut count = 0;
    for LaunchGroup { buffers, pieces } in groups {
        engine
            .gpu
            .sum_of_squares(pieces, &buffers[0], &sums, count, check);
        count += pieces.count;
    }
    (sums, count)
}

/// Parameters whose tensors lie in the same buffers, so that one launch reaches them all.
struct LaunchGroup {
    /// The whole buffers: one for the gradients, and then one for each other sort of tensor.
    buffers: Vec<Handle>,
    /// Where each parameter lies in them.
    pieces: Pieces,
}

/// The tables that have been uploaded. A captured run reads them, so they stay.
#[derive(Default)]
struct PieceTables(Mutex<HashMap<Vec<Span>, Pieces>>);

impl PieceTables {
    /// Sorts the parameters into groups, given each one's arrays, and uploads the tables that are
    /// new.
    fn groups(
        &self,
        engine: &GpuEngine,
        arrays: &[Vec<GpuArray>],
        parameters: &[Parameter],
    ) -> Vec<LaunchGroup> {
        let mut first_parameters = HashMap::new();
        let mut groups = BTreeMap::<usize, (Vec<Handle>, Vec<Span>)>::new();
        for (parameter, arrays) in arrays.iter().enumerate() {
            let mut buffers: Vec<Handle> = arrays
                .iter()
                .map(|array| tensors::of(array).handle.clone())
                .collect();
            let mut span = Span {
                parameter,
                starts: [0; 4],
                length: arrays[0].shape().iter().product(),
            };
            for (buffer, start) in buffers.iter_mut().zip(&mut span.starts) {
                *start = buffer.offset_start.take().unwrap_or(0) as usize / 4;
                buffer.offset_end = None;
            }
            // Groups follow the order of their first parameters, so that the norm is summed the
            // same way in every run.
            let allocations: Vec<_> = buffers.iter().map(allocation).collect();
            let first = *first_parameters.entry(allocations).or_insert(parameter);
            let (_, spans) = groups.entry(first).or_insert((buffers, Vec::new()));
            spans.push(span);
        }
        let mut tables = self.0.lock();
        let group = |(buffers, spans): (Vec<Handle>, Vec<Span>)| {
            let pieces = tables
                .entry(spans)
                .or_insert_with_key(|spans| engine.gpu.pieces(spans, parameters));
            LaunchGroup {
                buffers,
                pieces: pieces.clone(),
            }
        };
        groups.into_values().map(group).collect()
    }
}
