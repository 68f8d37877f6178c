//! Writes the main part of each kind of loss: the part that reads the heads.

use anyhow::{Context, Result, ensure};
use qat_graph::{BatchAxis, DType, ValueInfo};

use super::head::Head;
use super::labelled::HeadTerms;
use super::options::LossKind;
use super::writer::LossWriter;

/// The part of a loss that reads the heads.
#[derive(Default)]
pub struct MainLoss {
    /// The outputs that it reads.
    pub heads: Vec<Head>,
    /// The labels, targets or gradients that it takes.
    pub inputs: Vec<ValueInfo>,
    /// The name of its value.
    pub mean: String,
    /// The name of the number of its terms.
    pub count: String,
}

impl<'a> LossWriter<'a> {
    /// Passes on the loss that the model computes itself. Each sample counts as one term.
    pub(super) fn own_loss(&self, name: &str) -> MainLoss {
        let b = self.b;
        let mean = b.reshape(&b.cast(name, DType::Float32), &b.ints(&[]));
        MainLoss {
            mean,
            count: self.sample_count(),
            ..MainLoss::default()
        }
    }

    /// Writes the sum of each value's distance from the float model's.
    pub(super) fn distillation_loss(&self, read: &'a [String]) -> Result<MainLoss> {
        let missing = "the loss 'distill' needs the float model; name it with `float_model`";
        let teacher = self.distillation.context(missing)?.teacher;
        let mut heads = Vec::new();
        let mut distances = Vec::new();
        for name in read {
            let (head, distance) = self.imitation(teacher, name, self.options.class_axis)?;
            heads.push(head);
            distances.push(distance);
        }
        let count = self.sample_count();
        Ok(MainLoss {
            heads,
            inputs: Vec::new(),
            mean: self.sum(distances),
            count,
        })
    }

    /// Writes a sum of products, whose gradient for each value is the one that the caller gave.
    pub(super) fn external_loss(
        &self,
        read: &'a [String],
        gradients: &[String],
    ) -> Result<MainLoss> {
        let b = self.b;
        let mut loss = MainLoss::default();
        let mut products = Vec::new();
        for (name, gradient) in read.iter().zip(gradients) {
            let fact = &self.analysis.facts[name];
            ensure!(
                fact.dtype.is_float(),
                "'{name}' is {}, and has no gradient",
                fact.dtype
            );
            products.push(b.sum_all(&b.mul(&self.loss_input(name, LossKind::External), gradient)));
            loss.heads.push(Head {
                output: name.clone(),
                expected: Some(gradient.clone()),
                ..Head::default()
            });
            loss.inputs
                .push(fact.with_dtype(DType::Float32).to_info(gradient));
        }
        Ok(MainLoss {
            mean: self.sum(products),
            count: self.sample_count(),
            ..loss
        })
    }

    /// Writes the loss of all values that have labels or targets.
    pub(super) fn label_loss(&self, read: &'a [String], expected: &[String]) -> Result<MainLoss> {
        let mut parts = Vec::new();
        for (name, expected) in read.iter().zip(expected) {
            parts.push(self.weighted_terms(name, expected)?);
        }
        let (mean, count) = if self.options.kinds.is_empty() {
            self.pooled_mean(&parts)
        } else {
            self.summed_means(&parts)
        };
        let (heads, inputs) = parts
            .into_iter()
            .map(|part| (part.head, part.input))
            .unzip();
        Ok(MainLoss {
            heads,
            inputs,
            mean,
            count,
        })
    }

    /// Writes the mean over the terms of all heads, and their number.
    fn pooled_mean(&self, parts: &[HeadTerms]) -> (String, String) {
        let b = self.b;
        let count = self.sum(parts.iter().map(|part| part.count.clone()));
        let divisor = self.divisor(&count);
        let totals: Vec<String> = parts.iter().map(|part| b.sum_all(&part.terms)).collect();
        (b.div(&self.sum(totals), &divisor), count)
    }

    /// Writes the sum of each head's own mean, so that a mask's many terms do not drown a class's
    /// one. An ignored term counts as 0, which keeps the loss the same however a batch is split.
    fn summed_means(&self, parts: &[HeadTerms]) -> (String, String) {
        let b = self.b;
        let mean = |part: &HeadTerms| {
            let size = b.op("Size", &[&part.input.name]);
            b.div(&b.sum_all(&part.terms), &self.divisor(&size))
        };
        (self.sum(parts.iter().map(mean)), self.sample_count())
    }

    /// Writes a number of terms as a float of at least 1, as all labels of a batch may be ignored.
    fn divisor(&self, count: &str) -> String {
        let b = self.b;
        b.cast(&b.op("Max", &[count, &b.int(1)]), DType::Float32)
    }

    /// Writes the batch size, from the first input that has a batch axis.
    fn sample_count(&self) -> String {
        let b = self.b;
        let inputs = &self.analysis.use_def.graph.inputs;
        let batch = BatchAxis::of(inputs);
        let mut declared = inputs.iter().filter(|info| info.shape.is_some());
        match declared.find_map(|info| Some((info, batch.as_ref()?.position_in(info)?))) {
            Some((input, axis)) => b.gather(&b.shape(&input.name), &b.int(axis as i64), 0),
            None => b.int(1),
        }
    }
}
