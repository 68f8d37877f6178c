//! The update of all parameters. Those that lie in the same buffers, as the outputs of a run do, share a launch.

use std::collections::{BTreeMap, HashMap};

use cubecl::server::Handle;
use parking_lot::Mutex;
use qat_kernels_gpu::{CheckId, Pieces, Span, View};
use qat_plan::chain::{Chain, Fold};
use qat_plan::{Parameter, Update};

use super::{GpuEngine, Kernel, Setup, launching};
use crate::check::Check;
use crate::gpu::tensors::{self, GpuArray, allocation};

pub fn sum_of_squares(engine: &GpuEngine, setup: &Setup, names: &[String]) -> Kernel {
    let (check, tables) = (engine.check_id(None, Check::Gradient(names.to_vec())), Tables::default());
    launching(engine, setup, move |engine, call| {
        let gradients: Vec<_> = call.inputs.iter().flatten().map(|array| vec![engine.dense(array.clone())]).collect();
        let (handle, count) = survey(engine, &tables.groups(engine, &gradients, &[]), check);
        let sums = View { handle: &handle, shape: &[count], strides: &[1] };
        engine.gpu.chain(&Chain::folding(sums.shape, Fold::sum([1, 1, count, 1])), &[sums], &[call.output(0)], 0);
    })
}

pub fn update(engine: &GpuEngine, setup: &Setup, update: Update) -> Kernel {
    let names = update.parameters.iter().map(|parameter| parameter.name.clone()).collect();
    let (check, tables) = (engine.check_id(None, Check::Gradient(names)), Tables::default());
    launching(engine, setup, move |engine, call| {
        let scalars: [Handle; 3] = call.dense(engine);
        let operands: Vec<&GpuArray> = call.inputs[scalars.len()..].iter().flatten().collect();
        let in_place = |(given, results): (&[&GpuArray], &[GpuArray])| {
            given[1..].iter().zip(results).for_each(|(old, new)| engine.copy(old, new));
            [&[engine.dense(given[0].clone())], results].concat()
        };
        let parameters: Vec<_> =
            operands.chunks(1 + update.tensors).zip(call.outputs.chunks(update.tensors)).map(in_place).collect();
        let groups = tables.groups(engine, &parameters, &update.parameters);
        if !update.follows_norm {
            survey(engine, &groups, check);
        }
        for Group { buffers, pieces } in &groups {
            engine.gpu.update(&update, pieces, scalars.each_ref(), &buffers.iter().collect::<Vec<_>>());
        }
    })
}

/// Checks that the gradients are finite. Returns partial sums of their squares, and how many there are.
fn survey(engine: &GpuEngine, groups: &[Group], check: CheckId) -> (Handle, usize) {
    let sums = engine.gpu.client().empty(4 * groups.iter().map(|group| group.pieces.count).sum::<usize>());
    let count = groups.iter().fold(0, |first, Group { buffers, pieces }| {
        engine.gpu.sum_of_squares(pieces, &buffers[0], &sums, first, check);
        first + pieces.count
    });
    (sums, count)
}

struct Group {
    /// Whole, for the gradients and then for each other sort of tensor.
    buffers: Vec<Handle>,
    pieces: Pieces,
}

/// The tables that have been uploaded. A captured run reads them, so they stay.
#[derive(Default)]
struct Tables(Mutex<HashMap<Vec<Span>, Pieces>>);

impl Tables {
    fn groups(&self, engine: &GpuEngine, arrays: &[Vec<GpuArray>], parameters: &[Parameter]) -> Vec<Group> {
        let mut order = HashMap::new();
        let mut groups = BTreeMap::<usize, (Vec<Handle>, Vec<Span>)>::new();
        for (parameter, arrays) in arrays.iter().enumerate() {
            let mut buffers: Vec<Handle> = arrays.iter().map(|array| tensors::of(array).handle.clone()).collect();
            let mut span = Span { parameter, starts: [0; 4], length: arrays[0].shape().iter().product() };
            for (buffer, start) in buffers.iter_mut().zip(&mut span.starts) {
                (*start, buffer.offset_end) = (buffer.offset_start.take().unwrap_or(0) as usize / 4, None);
            }
            // In the parameters' order, so that the norm is summed the same way in every run.
            let first = *order.entry(buffers.iter().map(allocation).collect::<Vec<_>>()).or_insert(parameter);
            groups.entry(first).or_insert((buffers, Vec::new())).1.push(span);
        }
        let mut tables = self.0.lock();
        let group = |(buffers, spans): (Vec<Handle>, Vec<Span>)| {
            let pieces = tables.entry(spans).or_insert_with_key(|spans| engine.gpu.pieces(spans, parameters));
            Group { buffers, pieces: pieces.clone() }
        };
        groups.into_values().map(group).collect()
    }
}
