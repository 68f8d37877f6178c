//! `qat.CtcLoss`, the loss of connectionist temporal classification (Graves et al., ICML 2006).
//!
//! A sample's *states* are its labels with a blank before, between and after them. A path takes one
//! state at each frame: it stays, steps to the next, or skips a blank between two different labels.
//! The loss is minus the logarithm of the summed probability of all paths from end to end.

use anyhow::{Result, bail, ensure};
use qat_expr::DType;
use qat_expr::Dim::Known;

use super::Declared::{self, Int};
use super::Operator;
use super::broadcast::agree;
use super::loss::IGNORED_LABEL;
use crate::context::InferenceContext;
use crate::fact::Fact;
use crate::graph::{Attribute, Builder, Graph, Node, ValueInfo};
use crate::tensor::Tensor;

/// The operator. It takes log-probabilities of the shape [samples, frames, classes], and labels of
/// the shape [samples, length] whose rows are filled up with -100. It gives each sample's loss.
pub const CTC_LOSS: &str = "qat.CtcLoss";
/// For the same inputs, the probability that a sample's path has each class at each frame. That is
/// minus the gradient of its loss.
const CTC_POSTERIORS: &str = "qat.CtcPosteriors";

const ATTRIBUTES: &[Declared] = &[Int("blank")];
/// Stands for the logarithm of 0 in a body, where infinity would give NaN.
const IMPOSSIBLE: f32 = -1e30;

/// The operators of this family.
pub(super) const OPERATORS: &[Operator] = &[
    Operator::new(CTC_LOSS, 2..=2, |ctx| {
        let scores = checked_scores(ctx)?;
        Ok(vec![scores.with_shape([scores.shape[0]])])
    })
    .attributes(ATTRIBUTES)
    .gradient_of(&[0], |g, _| {
        let posteriors = g.op_like(CTC_POSTERIORS, &[g.x(0), g.x(1)], g.ctx.node);
        Ok(g.mul(&posteriors, &g.scaled(&g.unsqueeze(&g.dy(), &[1, 2]), -1.0)))
    })
    .evaluate(|ctx, _, shape| {
        let mut losses = Vec::new();
        for_each_sample(ctx, |sample| {
            losses.push(-sample.total(&sample.forward()) as f32)
        })?;
        Ok(Tensor::from_f32(shape, losses))
    })
    .body(|node, b| {
        let (_, paths) = write_paths(node, b);
        let totals = b.reduce(
            "ReduceLogSumExp",
            &b.gather(&paths, &b.int(0), 1),
            &[1],
            false,
        );
        Ok(vec![b.op("Neg", &[&totals])])
    }),
    Operator::new(CTC_POSTERIORS, 2..=2, |ctx| {
        Ok(vec![checked_scores(ctx)?.like()])
    })
    .attributes(ATTRIBUTES)
    .evaluate(|ctx, _, shape| {
        let mut all = Vec::new();
        for_each_sample(ctx, |sample| all.extend(sample.posteriors()))?;
        Ok(Tensor::from_f32(shape, all))
    })
    .body(|node, b| {
        let (has_class, paths) = write_paths(node, b);
        Ok(vec![
            b.op("MatMul", &[&b.op("Softmax", &[&paths]), &has_class]),
        ])
    }),
];

fn checked_scores<'a>(ctx: &InferenceContext<'a>) -> Result<&'a Fact> {
    let scores = ctx.float_input(0)?;
    let labels = ctx.input(1);
    ensure!(
        scores.rank() == 3 && labels.rank() == 2 && labels.dtype == DType::Int64,
        "it takes scores of three axes and int64 labels of two, but these have {} and {}",
        scores.rank(),
        labels.rank()
    );
    agree(&scores.shape[..1], &labels.shape[..1])?;
    let blank = blank_of(ctx.node);
    ensure!(
        blank >= 0
            && scores.shape[2]
                .known()
                .is_none_or(|classes| blank < classes as i64),
        "its blank, {blank}, is not among the classes"
    );
    ensure!(scores.shape[1] != Known(0), "its scores have no frames");
    Ok(scores)
}

fn blank_of(node: &Node) -> i64 {
    node.int("blank").unwrap_or(0)
}

/// One sample's scores, and the class of each of its states.
struct Sample<'a> {
    scores: &'a [f32],
    classes: usize,
    states: Vec<usize>,
}

/// Shows `visit` each sample. Fails on one whose labels no path can spell.
fn for_each_sample(ctx: &InferenceContext, mut visit: impl FnMut(Sample)) -> Result<()> {
    let scores = ctx.value(0)?;
    let &[count, frames, classes] = scores.shape() else {
        bail!("its scores have the shape {:?}", scores.shape());
    };
    let scores = scores.to_f32();
    let labels = ctx.value(1)?.to_i64();
    let length = labels.len() / count.max(1);
    let blank = blank_of(ctx.node);
    for (number, scores) in scores.chunks(frames * classes).enumerate() {
        let row = &labels[number * length..][..length];
        let own = &row[..row.iter().filter(|&&label| label != IGNORED_LABEL).count()];
        let mut states = vec![blank as usize];
        for &label in own {
            ensure!(
                label != blank && (0..classes as i64).contains(&label),
                "the label {label} is no letter: there are {classes} classes, the blank is {blank}, \
                 and {IGNORED_LABEL} may only fill up a row"
            );
            states.extend([label as usize, blank as usize]);
        }
        let needed = own.len() + own.windows(2).filter(|pair| pair[0] == pair[1]).count();
        ensure!(
            needed <= frames,
            "a text of {} letters needs {needed} frames, but its recording gives {frames}",
            own.len()
        );
        visit(Sample {
            scores,
            classes,
            states,
        });
    }
    Ok(())
}

fn log_sum_exp(values: impl Iterator<Item = f64> + Clone) -> f64 {
    let greatest = values.clone().fold(f64::MIN, f64::max);
    greatest
        + values
            .map(|value| (value - greatest).exp())
            .sum::<f64>()
            .ln()
}

/// Returns, for each frame and state, the log-probability of all paths from the start up to there.
fn sweep<'a>(frames: impl Iterator<Item = &'a [f32]>, states: &[usize]) -> Vec<Vec<f64>> {
    let mut rows: Vec<Vec<f64>> = Vec::new();
    for scores in frames {
        let arriving = |state: usize| {
            let Some(before) = rows.last() else {
                return if state < 2 { 0.0 } else { f64::NEG_INFINITY };
            };
            let can_skip = state >= 2 && states[state] != states[state - 2];
            let first = state.saturating_sub(1 + usize::from(can_skip));
            log_sum_exp(before[first..=state].iter().copied())
        };
        let row = (0..states.len()).map(|state| arriving(state) + f64::from(scores[states[state]]));
        rows.push(row.collect());
    }
    rows
}

impl Sample<'_> {
    fn forward(&self) -> Vec<Vec<f64>> {
        sweep(self.scores.chunks(self.classes), &self.states)
    }

    /// Returns the log-probability of all paths, which end in the last label or the blank after it.
    fn total(&self, forward: &[Vec<f64>]) -> f64 {
        let last = forward.last().map_or(&[][..], Vec::as_slice);
        log_sum_exp(last.iter().rev().take(2).copied())
    }

    fn posteriors(&self) -> Vec<f32> {
        let forward = self.forward();
        let total = self.total(&forward);
        let reversed = Vec::from_iter(self.states.iter().rev().copied());
        let backward = sweep(self.scores.chunks(self.classes).rev(), &reversed);
        let mut posteriors = vec![0.0; self.scores.len()];
        for (frame, (before, after)) in forward.iter().zip(backward.iter().rev()).enumerate() {
            for ((class, before), after) in self.states.iter().zip(before).zip(after.iter().rev()) {
                let at = frame * self.classes + class;
                // Both sweeps have counted the frame's own score.
                let own = f64::from(self.scores[at].max(f32::MIN));
                posteriors[at] += (before + after - own - total).exp() as f32;
            }
        }
        posteriors
    }
}

/// Writes each state's class as a one-hot row, and the log-probability of all paths through each
/// state at each frame, of the shape [samples, frames, states].
fn write_paths(node: &Node, b: &Builder) -> (String, String) {
    let [scores, labels] = node.first_inputs();
    let blank = b.int(blank_of(node));
    let equal = |x: &str, y: &str| b.op("Equal", &[x, y]);
    let log_of =
        |is_possible: &str| b.op("Where", &[is_possible, &b.float(0.0), &b.float(IMPOSSIBLE)]);

    let is_filler = equal(labels, &b.int(IGNORED_LABEL));
    let letters = b.unsqueeze(&b.op("Where", &[&is_filler, &blank, labels]), &[2]);
    let pairs = b.op("Pad", &[&letters, &b.ints(&[0, 0, 1, 0, 0, 0]), &blank]);
    let states = b.op(
        "Pad",
        &[&b.op("Flatten", &[&pairs]), &b.ints(&[0, 0, 0, 1]), &blank],
    );
    let in_rows = b.unsqueeze(&states, &[2]);
    let has_class = b.cast(
        &equal(&in_rows, &b.range(&b.dim(scores, 2))),
        DType::Float32,
    );
    let emitted = b.op("MatMul", &[scores, &b.transpose(&has_class, &[0, 2, 1])]);

    let numbers = b.range(&b.dim(&states, 1));
    let distances = b.sub(&numbers, &b.unsqueeze(&numbers, &[1]));
    let is_within_one = |x: &str| b.op("Or", &[&equal(x, &b.int(0)), &equal(x, &b.int(1))]);
    let differs = b.op("Not", &[&equal(&in_rows, &b.unsqueeze(&states, &[1]))]);
    let skips = b.op("And", &[&equal(&distances, &b.int(2)), &differs]);
    let moves = log_of(&b.op("Or", &[&is_within_one(&distances), &skips]));
    let lengths = b.reduce(
        "ReduceSum",
        &b.cast(&b.op("Not", &[&is_filler]), DType::Int64),
        &[1],
        true,
    );
    let starts = log_of(&is_within_one(
        &b.op("Expand", &[&numbers, &b.shape(&states)]),
    ));
    let ends = log_of(&is_within_one(&b.sub(&b.add(&lengths, &lengths), &numbers)));

    let forward = write_sweep(b, [&starts, &emitted, &moves], false);
    let backward = write_sweep(b, [&ends, &emitted, &b.transpose(&moves, &[0, 2, 1])], true);
    (has_class, b.sub(&b.add(&forward, &backward), &emitted))
}

/// Writes what [`sweep`] computes as a Scan over the frames. `moves` is 0 from each state to those
/// that may follow it.
fn write_sweep(b: &Builder, [first, emitted, moves]: [&str; 3], is_reversed: bool) -> String {
    let inputs = ["arriving", "frame"].map(|stem| b.fresh(stem));
    let (outputs, nodes) = b.apart(|| {
        let here = b.add(&inputs[0], &inputs[1]);
        let leaving = b.add(&b.unsqueeze(&here, &[2]), moves);
        [
            b.reduce("ReduceLogSumExp", &leaving, &[1], false),
            b.op("Identity", &[&here]),
        ]
    });
    let declared = |name: String| ValueInfo {
        shape: None,
        ..ValueInfo::new(&name, DType::Float32, [])
    };
    let body = Graph {
        name: "step".into(),
        inputs: inputs.map(declared).into(),
        outputs: outputs.map(declared).into(),
        nodes,
        ..Graph::default()
    };
    let direction = vec![i64::from(is_reversed)];
    let attributes = [
        Attribute::new("body", body),
        Attribute::new("num_scan_inputs", 1),
        Attribute::new("scan_input_axes", vec![1_i64]),
        Attribute::new("scan_output_axes", vec![1_i64]),
        Attribute::new("scan_input_directions", direction.clone()),
        Attribute::new("scan_output_directions", direction),
    ];
    b.multi("Scan", &[first, emitted], &attributes, 2).remove(1)
}
