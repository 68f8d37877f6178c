//! Writes the terms of a loss that reads labels or targets.

use anyhow::{Context, Result, ensure};
use qat_graph::Dim::Known;
use qat_graph::operators::ctc::CTC_LOSS;
use qat_graph::{DType, Extent, ValueInfo, show_dims};

use super::distances;
use super::head::Head;
use super::options::LossKind;
use super::weights::{Weighting, is_counted};
use super::writer::{Distillation, LossWriter};

/// One head's part of a label loss.
pub struct HeadTerms {
    /// The output that the terms are for.
    pub head: Head,
    /// The input that holds its labels or targets.
    pub input: ValueInfo,
    /// The name of the loss of each term.
    pub terms: String,
    /// The name of the number of terms that count.
    pub count: String,
}

impl<'a> LossWriter<'a> {
    /// Writes the terms for an output, with any share of distillation and with their weights.
    /// `expected` is the name for the input with its labels or targets.
    pub(super) fn weighted_terms(&self, output: &'a str, expected: &str) -> Result<HeadTerms> {
        let b = self.b;
        let mut part = self.plain_terms(output, expected)?;
        if let Some(distillation) = self.distillation {
            self.mix_in_distillation(&mut part, output, distillation)?;
        }
        let weighting = Weighting {
            classes: self.options.class_weights.clone(),
            ..Weighting::default()
        };
        part.head
            .check_class_weights(self.options.kind, &weighting.classes)?;
        let weights = b.fresh("loss/weights");
        b.define(&weights, &weighting.write(b, &part.input, 0));
        part.terms = b.mul(&part.terms, &weights);
        part.head.term_weights = Some(weights);
        Ok(part)
    }

    /// Pairs a head with the teacher's output, and gives the teacher its share of each term.
    fn mix_in_distillation(
        &self,
        part: &mut HeadTerms,
        output: &'a str,
        distillation: &Distillation<'a>,
    ) -> Result<()> {
        let float = self.counterpart(distillation.teacher, output)?;
        part.head.float_output = Some(float.into());
        part.head.profile = Some(self.analysis.profile(float));
        let weight = distillation.weight;
        if weight > 0.0 {
            let b = self.b;
            let kind = self.options.kind_for(output);
            let mut terms = self.distillation_terms(
                output,
                kind,
                &self.loss_inputs(output, float, kind),
                part.head.class_axis,
            );
            if kind == LossKind::CrossEntropy {
                terms = b.only_where(&is_counted(b, &part.input.name), &terms);
            }
            part.terms = b.add(
                &b.scaled(&part.terms, 1.0 - weight),
                &b.scaled(&terms, weight),
            );
        }
        Ok(())
    }

    /// Writes the terms that compare an output with its labels or targets alone.
    fn plain_terms(&self, output: &'a str, expected: &str) -> Result<HeadTerms> {
        let b = self.b;
        let kind = self.options.kind_for(output);
        let fact = &self.analysis.facts[output];
        ensure!(
            fact.dtype.is_float(),
            "the loss reads the output '{output}', which is {} and not float",
            fact.dtype
        );
        let y = &self.loss_input(output, kind);
        let mut head = Head {
            output: output.into(),
            expected: Some(expected.into()),
            own_loss: (!self.options.kinds.is_empty()).then_some(kind),
            ..Head::default()
        };
        if kind.reads_logits() {
            head.logits_of = self.logits(output).map(|logits| logits.operator.into());
        }
        let mut shape = self.target_shape(output);

        if kind == LossKind::Ctc {
            ensure!(
                fact.rank() == 3,
                "the CTC loss reads logits of the shape [samples, frames, letters], but '{output}' has {}",
                show_dims(&fact.shape)
            );
            head.class_count = fact.shape[2].known();
            let blank = [("blank", i64::from(self.options.ctc_blank).into())];
            let losses = b.op_with(CTC_LOSS, &[&b.op("LogSoftmax", &[y]), expected], &blank);
            let shape = [shape.remove(0), Extent::Named("letters".into())];
            // A sample's loss is that of all its letters, which count as its terms.
            return Ok(HeadTerms {
                head,
                input: ValueInfo::new(expected, DType::Int64, shape),
                terms: b.unsqueeze(&losses, &[1]),
                count: b.sum_all(&b.cast(&is_counted(b, expected), DType::Int64)),
            });
        }
        if kind == LossKind::CrossEntropy {
            let axis = self.class_axis(output)?;
            head.class_axis = Some(axis);
            head.class_count = fact.shape[axis].known();
            head.predicts_next_token = self.analysis.predicts_next_token(output);
            shape.remove(axis);
            let terms = b.op_with("qat.CrossEntropy", &[y, expected], &[("axis", axis.into())]);
            let count = b.sum_all(&b.cast(&is_counted(b, expected), DType::Int64));
            return Ok(HeadTerms {
                head,
                input: ValueInfo::new(expected, DType::Int64, shape),
                terms,
                count,
            });
        }

        // Reshaping refuses a target of another size, which would otherwise broadcast.
        let target = b.reshape(expected, &b.shape(y));
        let terms = match kind {
            LossKind::Mse => distances::square(b, &b.sub(y, &target)),
            LossKind::L1 => b.op("Abs", &[&b.sub(y, &target)]),
            _ => b.sub(&b.op("Softplus", &[y]), &b.mul(y, &target)),
        };
        Ok(HeadTerms {
            head,
            input: ValueInfo::new(expected, DType::Float32, shape),
            terms,
            count: b.op("Size", &[y]),
        })
    }

    /// Returns the shape to declare for an output's targets. A size that varies keeps the name that
    /// the model gives it.
    fn target_shape(&self, output: &str) -> Vec<Extent> {
        let mut shape: Vec<Extent> = self.analysis.facts[output]
            .shape
            .iter()
            .map(|dim| dim.known().into())
            .collect();
        let declared = self.declared_shape(output);
        for (extent, declared) in shape.iter_mut().zip(declared) {
            if *extent == Extent::Unknown && matches!(declared, Extent::Named(_)) {
                extent.clone_from(declared);
            }
        }
        if let (Some(first), Some(size)) = (shape.first_mut(), self.tied_batch_size(output)) {
            *first = Extent::Fixed(size);
        }
        shape
    }

    /// Returns the shape that the graph declares for an output. It is empty if there is none.
    fn declared_shape(&self, output: &str) -> &[Extent] {
        let info = self
            .analysis
            .use_def
            .graph
            .outputs
            .iter()
            .find(|info| info.name == output);
        info.and_then(|info| info.shape.as_deref())
            .unwrap_or_default()
    }

    /// Returns the batch size that the inputs are tied to, if the output's first axis has it too.
    fn tied_batch_size(&self, output: &str) -> Option<usize> {
        let mut sizes = self
            .analysis
            .use_def
            .graph
            .inputs
            .iter()
            .map(|info| info.shape.as_ref()?.first()?.size());
        let batch_size = sizes.next().flatten()?;
        if sizes.any(|size| size != Some(batch_size)) {
            return None;
        }
        let first_size = self.analysis.fullest_facts()[output].shape.first()?.known();
        let first_size = first_size.or_else(|| self.declared_shape(output).first()?.size());
        first_size.filter(|&size| size == batch_size)
    }

    /// Returns the axis of an output that holds the classes: the user's, or else the graph's.
    fn class_axis(&self, output: &str) -> Result<usize> {
        let fact = &self.analysis.facts[output];
        let shape = show_dims(&fact.shape);
        let axis = match self.options.class_axis {
            Some(axis) => fact.axis(axis).with_context(|| {
                format!("`class_axis` does not fit '{output}', of shape {shape}")
            })?,
            None => self.analysis.class_axis(output).with_context(|| {
                format!(
                    "cannot tell which axis of '{output}', of shape {shape}, holds the classes; \
                     name it with `class_axis`, or choose another `loss`"
                )
            })?,
        };
        let remedy = if self.options.on.len() > 1 {
            format!("`loss_for={output}=bce-with-logits`")
        } else {
            "`loss=bce-with-logits`".into()
        };
        ensure!(
            fact.shape[axis] != Known(1),
            "'{output}', of shape {shape}, has one class on axis {axis}, so cross-entropy would \
             always be 0; use {remedy} or mse, or name another `class_axis`"
        );
        Ok(axis)
    }
}
