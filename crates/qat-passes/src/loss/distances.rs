//! The formulas by which a model's values are compared with the float model's.

use qat_graph::Builder;
use qat_graph::operators::divergence::KL_DIVERGENCE;

use super::options::LossKind;

/// What both models' logits are divided by, so that the unlikely classes count too.
const TEMPERATURE: f32 = 2.0;
/// A channel that is flat in one sample has at least this variance, and this share of its mean's
/// square.
const MIN_VARIANCE: f32 = 1e-4;

/// The names of one value in both models.
pub struct Pair {
    /// The value in the model that trains.
    pub student: String,
    /// The value in the float model.
    pub teacher: String,
}

impl Pair {
    /// Derives a pair from two names in the same way, first for the student.
    pub fn of<'a>(student: &'a str, teacher: &'a str, derive: impl Fn(&'a str) -> String) -> Self {
        Self {
            student: derive(student),
            teacher: derive(teacher),
        }
    }

    /// Writes each element's squared difference.
    pub fn squared_errors(&self, b: &Builder) -> String {
        square(b, &b.sub(&self.student, &self.teacher))
    }
}

/// Writes each element's square.
pub fn square(b: &Builder, x: &str) -> String {
    b.op("Pow", &[x, &b.float(2.0)])
}

/// Writes the mean along these axes, which it keeps, of the elements where `tokens` is 1. With no
/// axes, it averages nothing.
pub fn masked_mean(b: &Builder, x: &str, tokens: Option<&str>, axes: &[i64]) -> String {
    let mean = |x: &str| {
        if axes.is_empty() {
            x.into()
        } else {
            b.reduce("ReduceMean", x, axes, true)
        }
    };
    let Some(tokens) = tokens else { return mean(x) };
    // Padding may hold anything, even infinity.
    let kept = b.only_where(&b.op("Greater", &[tokens, &b.float(0.0)]), x);
    b.div(&mean(&kept), &b.op("Max", &[&mean(tokens), &b.float(1e-9)]))
}

/// Writes the variance that goes with [`masked_mean`], kept above 0 so that it can be divided by.
pub fn variance(b: &Builder, x: &str, tokens: Option<&str>, axes: &[i64]) -> String {
    let mean = masked_mean(b, x, tokens, axes);
    let floor = b.scaled(&b.add(&square(b, &mean), &b.float(1.0)), MIN_VARIANCE);
    b.add(
        &masked_mean(b, &square(b, &b.sub(x, &mean)), tokens, axes),
        &floor,
    )
}

/// Writes `log(1 + ratio)`, which is about the ratio while that is small. A sample with a flat
/// channel would otherwise outweigh all others.
pub fn damped(b: &Builder, ratio: &str) -> String {
    b.op("Log", &[&b.add(ratio, &b.float(1.0))])
}

/// Writes one minus the cosine of the vectors along an axis, by default the last.
///
/// It takes half the squared distance of their directions, which keeps its digits near 0.
pub fn cosine_distance(b: &Builder, pair: &Pair, axis: Option<usize>) -> String {
    let axes = [axis.map_or(-1, |axis| axis as i64)];
    let directions = Pair::of(&pair.student, &pair.teacher, |x| {
        let squares = b.add(
            &b.reduce("ReduceSum", &square(b, x), &axes, true),
            &b.float(1e-20),
        );
        b.div(x, &b.op("Sqrt", &[&squares]))
    });
    b.scaled(
        &b.reduce("ReduceSum", &directions.squared_errors(b), &axes, false),
        0.5,
    )
}

/// Writes the distillation terms that go with a label loss of this kind. They have the shape of its
/// terms, and read the values that it reads.
pub fn terms(b: &Builder, kind: LossKind, pair: &Pair, class_axis: Option<usize>) -> String {
    match (kind, class_axis) {
        (LossKind::CrossEntropy, Some(axis)) => kl_divergence(b, pair, axis),
        (LossKind::Ctc, _) => b.reduce("ReduceSum", &kl_divergence(b, pair, 2), &[1], true),
        (LossKind::BceWithLogits, _) => binary_kl_divergence(b, pair),
        (LossKind::L1, _) => b.op("Abs", &[&b.sub(&pair.student, &pair.teacher)]),
        _ => pair.squared_errors(b),
    }
}

/// Writes the KL divergence of the softened classes along an axis of logits.
fn kl_divergence(b: &Builder, logits: &Pair, axis: usize) -> String {
    let Pair { student, teacher } = Pair::of(&logits.student, &logits.teacher, |x| {
        b.op_with("LogSoftmax", &[&softened(b, x)], &[("axis", axis.into())])
    });
    let terms = b.mul(&b.op("Exp", &[&teacher]), &b.sub(&teacher, &student));
    at_full_gradient(b, &b.reduce("ReduceSum", &terms, &[axis as i64], false))
}

/// Writes the KL divergence of a language model's next token, whose logits have the vocabulary last.
///
/// They are not softened. That would give most of the weight to the thousands of unlikely tokens,
/// and take it from those that are sampled.
pub fn token_divergence(b: &Builder, logits: &Pair) -> String {
    b.op(KL_DIVERGENCE, &[&logits.student, &logits.teacher])
}

/// Writes the KL divergence of each softened logit, as one between two classes.
pub fn binary_kl_divergence(b: &Builder, logits: &Pair) -> String {
    let chance = b.op("Sigmoid", &[&softened(b, &logits.teacher)]);
    let cross_entropy = |x: &str| {
        b.sub(
            &b.op("Softplus", &[&softened(b, x)]),
            &b.mul(&softened(b, x), &chance),
        )
    };
    at_full_gradient(
        b,
        &b.sub(
            &cross_entropy(&logits.student),
            &cross_entropy(&logits.teacher),
        ),
    )
}

fn softened(b: &Builder, logits: &str) -> String {
    b.scaled(logits, 1.0 / TEMPERATURE)
}

/// Undoes what the temperature takes from a divergence's gradient.
fn at_full_gradient(b: &Builder, divergence: &str) -> String {
    b.scaled(divergence, TEMPERATURE * TEMPERATURE)
}
