//! The terms that make a model imitate the float one.

use anyhow::{Context, Result, ensure};
use qat_graph::{Builder, Dim, show_dims};

use super::{Head, LossKind, Writer};
use crate::float_model::Teacher;

/// It softens both models' class scores, so that the unlikely classes count too.
const TEMPERATURE: f32 = 2.0;

pub struct Distillation<'a> {
    pub teacher: &'a Teacher,
    /// Its share of each term of a label loss.
    pub weight: f32,
}

fn could_be_equal(a: &[Dim], b: &[Dim]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a.is_none() || b.is_none() || a == b)
}

impl<'a> Writer<'a> {
    /// The float model's value for what a head reads.
    pub(super) fn counterpart(&self, teacher: &'a Teacher, output: &str) -> Result<&'a str> {
        let position = self.links.graph.outputs.iter().take(self.own_outputs).position(|info| info.name == output);
        let found = position.map_or_else(|| teacher.value(output), |position| teacher.output(output, position));
        let found = found.with_context(|| format!("the float model has no value that matches '{output}'"))?;
        let [ours, theirs] = [output, found].map(|name| &self.facts[name].shape);
        ensure!(
            could_be_equal(ours, theirs) && self.facts[found].dtype.is_float(),
            "'{output}' has the shape {}, but the float model gives {} {}; name the model that this one was made from",
            show_dims(ours),
            self.facts[found].dtype,
            show_dims(theirs)
        );
        Ok(found)
    }

    /// Without labels: the head, and its mean loss.
    pub(super) fn imitation(&self, teacher: &'a Teacher, output: &'a str) -> Result<(Head, String)> {
        let (float, activation) = (self.counterpart(teacher, output)?, self.logits(output).map(|(_, node)| node));
        let is_log_softmax = self.links.producer(float).is_some_and(|node| node.is("LogSoftmax"));
        let kind = match activation {
            Some(node) if node.is("Sigmoid") => LossKind::BceWithLogits,
            _ if activation.is_some() || is_log_softmax || self.options.class_axis.is_some() => LossKind::CrossEntropy,
            // Nothing says that these are classes, and squared error is right for logits too.
            _ => LossKind::Mse,
        };
        let class_axis = match kind {
            LossKind::CrossEntropy => Some(self.class_axis(output)?),
            _ => self
                .find_class_axis(output)
                .filter(|&axis| kind == LossKind::Mse && self.facts[output].shape[axis] != Some(1)),
        };
        let terms = terms(self.b, kind, [output, float].map(|name| self.loss_input(name, kind)), class_axis);
        let logits_of = activation.map(|node| node.op_type.clone());
        let head =
            Head { output: output.into(), expected: None, class_axis, logits_of, float_output: Some(float.into()) };
        Ok((head, self.b.reduce("ReduceMean", &terms, &[], false)))
    }
}

/// Shaped like those of the label loss of this kind, which reads the same two values.
pub fn terms(b: &Builder, kind: LossKind, [y, float]: [String; 2], class_axis: Option<usize>) -> String {
    let soft = |logits: &str| b.scaled(logits, 1.0 / TEMPERATURE);
    let divergence = match (kind, class_axis) {
        (LossKind::CrossEntropy, Some(axis)) => {
            let [ours, theirs] = [&y, &float].map(|x| b.op_with("LogSoftmax", &[&soft(x)], &[("axis", axis.into())]));
            b.reduce("ReduceSum", &b.mul(&b.op("Exp", &[&theirs]), &b.sub(&theirs, &ours)), &[axis as i64], false)
        }
        (LossKind::BceWithLogits, _) => {
            let chance = b.op("Sigmoid", &[&soft(&float)]);
            let entropy = |x: &str| b.sub(&b.op("Softplus", &[&soft(x)]), &b.mul(&soft(x), &chance));
            b.sub(&entropy(&y), &entropy(&float))
        }
        (LossKind::L1, _) => return b.op("Abs", &[&b.sub(&y, &float)]),
        _ => return b.op("Pow", &[&b.sub(&y, &float), &b.float(2.0)]),
    };
    // This undoes what the temperature takes from the gradient.
    b.scaled(&divergence, TEMPERATURE * TEMPERATURE)
}
