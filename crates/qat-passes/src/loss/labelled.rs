//! The terms of a loss that reads labels or targets.

use anyhow::{Context, Result, ensure};
use qat_graph::{DType, Extent, Node, ValueInfo};

use super::{Distillation, Head, LossKind, Weighting, Writer, counted, distill};
use crate::anatomy::SpelledSoftmax;

pub struct Written {
    pub head: Head,
    pub input: ValueInfo,
    /// The loss of each term, and how many of them count.
    pub terms: String,
    pub count: String,
}

impl<'a> Writer<'a> {
    /// What a loss of this kind reads for an output.
    pub(super) fn loss_input(&self, output: &'a str, kind: LossKind) -> String {
        let is_classifier = matches!(kind, LossKind::CrossEntropy | LossKind::BceWithLogits);
        // A float16 output is cast from float32, and the loss takes it from before that.
        let is_rounding = |node: &Node| node.is("Cast") && self.anatomy.facts[&node.outputs[0]].dtype != DType::Float32;
        let logits = self.logits(output).filter(|_| is_classifier);
        logits.map_or_else(|| self.anatomy.links.trace_back(output, is_rounding).0.into(), |(logits, _)| logits)
    }

    /// With any share of distillation in its terms, and with their weights.
    pub(super) fn head(&self, output: &'a str, expected: &str) -> Result<Written> {
        let (mut written, kind, b) = (self.labelled_head(output, expected)?, self.options.kind, self.b);
        if let Some(&Distillation { teacher, weight, .. }) = self.distillation {
            let float = self.counterpart(teacher, output)?;
            (written.head.float_output, written.head.profile) = (Some(float.into()), Some(self.anatomy.profile(float)));
            if weight > 0.0 {
                let pair = [output, float].map(|name| self.loss_input(name, kind));
                let mut terms = distill::terms(b, kind, pair, written.head.class_axis);
                if kind == LossKind::CrossEntropy {
                    terms = b.only_where(&counted(b, expected), &terms);
                }
                written.terms = b.add(&b.scaled(&written.terms, 1.0 - weight), &b.scaled(&terms, weight));
            }
        }
        let weighting = Weighting { classes: self.options.class_weights.clone(), ..Weighting::default() };
        written.head.check_class_weights(kind, &weighting.classes)?;
        let weights = written.head.term_weights.insert(b.fresh("loss/weights"));
        b.define(weights, &weighting.write(b, &written.input));
        written.terms = b.mul(&written.terms, weights);
        Ok(written)
    }

    fn labelled_head(&self, output: &'a str, expected: &str) -> Result<Written> {
        let (fact, kind, b) = (&self.anatomy.facts[output], self.options.kind, self.b);
        ensure!(fact.dtype.is_float(), "the loss reads the output '{output}', which is {} and not float", fact.dtype);
        let is_classifier = matches!(kind, LossKind::CrossEntropy | LossKind::BceWithLogits);
        let logits = self.logits(output).filter(|_| is_classifier);
        let y = &self.loss_input(output, kind);
        let mut head = Head {
            output: output.into(),
            expected: Some(expected.into()),
            logits_of: logits.map(|(_, kind)| kind.into()),
            ..Head::default()
        };

        let mut shape: Vec<Extent> = fact.shape.iter().map(|&dim| dim.into()).collect();
        let declared = self
            .anatomy
            .links
            .graph
            .outputs
            .iter()
            .find(|info| info.name == output)
            .and_then(|info| info.shape.as_ref());
        for (extent, declared) in shape.iter_mut().zip(declared.into_iter().flatten()) {
            if let (Extent::Unknown, Extent::Named(_)) = (&extent, declared) {
                extent.clone_from(declared);
            }
        }
        if let Some((first, size)) = shape.first_mut().zip(self.tied_batch_size(output, declared)) {
            *first = Extent::Fixed(size);
        }
        if kind == LossKind::CrossEntropy {
            let axis = self.class_axis(output)?;
            (head.class_axis, head.class_count) = (Some(axis), fact.shape[axis]);
            head.predicts_next_token = self.anatomy.predicts_next_token(output);
            shape.remove(axis);
            let terms = b.op_with("qat.CrossEntropy", &[y, expected], &[("axis", axis.into())]);
            let count = b.sum_all(&b.cast(&counted(b, expected), DType::Int64));
            return Ok(Written { head, input: ValueInfo::new(expected, DType::Int64, shape), terms, count });
        }

        // Reshaping refuses a target of another size, which would otherwise broadcast.
        let target = b.reshape(expected, &b.shape(y));
        let error = || b.sub(y, &target);
        let terms = match kind {
            LossKind::Mse => b.op("Pow", &[&error(), &b.float(2.0)]),
            LossKind::L1 => b.op("Abs", &[&error()]),
            _ => b.sub(&b.op("Softplus", &[y]), &b.mul(y, &target)),
        };
        Ok(Written { head, input: ValueInfo::new(expected, DType::Float32, shape), terms, count: b.op("Size", &[y]) })
    }

    /// If the output comes from a Softmax or Sigmoid: its logits in the output's layout, and which of the two it is.
    pub(super) fn logits(&self, output: &'a str) -> Option<(String, &'a str)> {
        let (last, path) = self.anatomy.computation(output)?;
        let (logits, kind) = match last.is_any(&["Softmax", "Sigmoid"]) {
            true => (last.inputs[0].clone(), last.op_type.as_str()),
            false => (SpelledSoftmax::rounded(self.anatomy, last)?.logits(self.b), "Softmax"),
        };
        Some((path.into_iter().fold(logits, |x, node| self.b.redo(node, &x)), kind))
    }

    /// The first size of an output, if the inputs are tied to a batch size and the output has it too.
    fn tied_batch_size(&self, output: &str, declared: Option<&Vec<Extent>>) -> Option<usize> {
        let mut sizes = self.anatomy.links.graph.inputs.iter().map(|info| info.shape.as_ref()?.first()?.size());
        let batch = sizes.next()?.filter(|&first| sizes.all(|size| size == Some(first)))?;
        let own = match self.anatomy.probed() {
            Some(facts) => *facts[output].shape.first()?,
            None => declared?.first()?.size(),
        };
        own.filter(|&own| own == batch)
    }

    fn class_axis(&self, output: &str) -> Result<usize> {
        let fact = &self.anatomy.facts[output];
        let shape = qat_graph::show_dims(&fact.shape);
        let axis = match self.options.class_axis {
            Some(axis) => {
                fact.axis(axis).with_context(|| format!("--class-axis does not fit '{output}', of shape {shape}"))?
            }
            None => self.anatomy.class_axis(output).with_context(|| {
                format!(
                    "cannot tell which axis of '{output}', of shape {shape}, holds the classes; name it with \
                     --class-axis, or choose another --loss"
                )
            })?,
        };
        ensure!(
            fact.shape[axis] != Some(1),
            "'{output}', of shape {shape}, has one class on axis {axis}, so cross-entropy would always be 0; \
             use --loss bce-with-logits or mse, or name another --class-axis"
        );
        Ok(axis)
    }
}
