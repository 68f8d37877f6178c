//! Passes over attention's scores.

use qat_kernels_gpu::{Format, ScorePass, ScoreSink, ScoreSource};
use qat_plan::{Factor, Plan, Slot};

use super::{Values, ViewKernel};

/// The kernel for the pass with this index. The backward pass may round its floats to `backward`.
pub fn kernel(plan: &Plan, index: usize, backward: Format) -> ViewKernel {
    let earlier = plan.steps[..index]
        .iter()
        .filter_map(|step| step.score_pass());
    let sources = earlier.flat_map(|pass| &pass.sources);
    let computed: Vec<Slot> = sources.map(|source| source.raw).collect();
    Box::new(move |gpu, step, values| {
        let pass = step.score_pass().expect("the step is a pass");
        gpu.score_pass(&bind(pass, values, backward, &computed));
    })
}

/// A pass with its tensors. Earlier passes have `computed` some of its sources too.
fn bind<'a>(
    pass: &'a qat_plan::ScorePass,
    values: &Values<'a>,
    backward: Format,
    computed: &[Slot],
) -> ScorePass<'a> {
    let allowed = |is_backward: bool| {
        if is_backward {
            backward
        } else {
            Format::Float32
        }
    };
    let operand = |factor: &Factor, is_transposed: bool| {
        let operand = values.operand(factor.slot, factor.levels);
        if is_transposed {
            operand.seen_as(operand.view.clone().transposed())
        } else {
            operand
        }
    };
    let source_of = |slot: Slot| pass.sources.iter().find(|source| source.raw == slot);
    let sources = pass
        .chain
        .reads
        .iter()
        .filter_map(|read| source_of(read.slot));
    let sources = sources.map(|source| ScoreSource {
        operands: [
            operand(&source.factors[0], false),
            operand(&source.factors[1], true),
        ],
        allowed: allowed(source.is_backward),
        is_repeated: computed.contains(&source.raw),
    });
    let sinks = pass.sinks.iter().zip(&pass.chain.writes);
    let sinks = sinks.map(|(sink, write)| match *sink {
        qat_plan::ScoreSink::Fold(folding) => ScoreSink::Fold(folding, values.buffer(write.slot)),
        qat_plan::ScoreSink::MatMul {
            factor,
            is_left,
            scale,
            is_backward,
        } => {
            let result = values.view(write.slot);
            ScoreSink::MatMul {
                operand: Box::new(operand(&factor, is_left)),
                scale: scale.map(|slot| values.parameter(slot)),
                allowed: allowed(is_backward),
                result: if is_left { result.transposed() } else { result },
            }
        }
    });
    let unstored: Vec<Slot> = pass.sources.iter().map(|source| source.raw).collect();
    ScorePass {
        sources: sources.collect(),
        chain: &pass.chain,
        inputs: values.reads(&pass.chain, &unstored),
        sinks: sinks.collect(),
        keeps_keys: pass.keeps_keys,
    }
}
