//! The main part of each kind of loss: the one that reads the heads.

use anyhow::{Context, Result, ensure};
use qat_graph::{Builder, DType, Graph, ValueInfo};

use super::labelled::Written;
use super::{Head, LossKind, Writer, sum};

/// The part of a loss that reads the heads.
#[derive(Default)]
pub struct MainLoss {
    pub heads: Vec<Head>,
    /// The labels, targets or gradients that it takes.
    pub inputs: Vec<ValueInfo>,
    /// The names of the mean, and of the number of its terms.
    pub mean: String,
    pub count: String,
}

impl<'a> Writer<'a> {
    /// The loss that the model computes itself. Each sample counts as one term.
    pub(super) fn own_loss(&self, name: &str) -> MainLoss {
        let b = self.b;
        let mean = b.reshape(&b.cast(name, DType::Float32), &b.ints(&[]));
        MainLoss { mean, count: sample_count(self.anatomy.links.graph, b), ..MainLoss::default() }
    }

    /// The sum of each value's distance from the float model's.
    pub(super) fn distillation_loss(&self, read: &'a [String]) -> Result<MainLoss> {
        let missing = "the loss 'distill' needs the float model; name it with --float-model";
        let teacher = self.distillation.context(missing)?.teacher;
        let (heads, means): (_, Vec<_>) =
            read.iter().map(|name| self.imitation(teacher, name, self.options.class_axis)).collect::<Result<_>>()?;
        let count = sample_count(self.anatomy.links.graph, self.b);
        Ok(MainLoss { heads, inputs: Vec::new(), mean: sum(self.b, means), count })
    }

    /// A sum of products, whose gradient for each value is the one that the caller gave.
    pub(super) fn external_loss(&self, read: &'a [String], gradients: &[String]) -> Result<MainLoss> {
        let b = self.b;
        let mut loss = MainLoss::default();
        let mut products = Vec::new();
        for (name, gradient) in read.iter().zip(gradients) {
            let fact = &self.anatomy.facts[name];
            ensure!(fact.dtype.is_float(), "'{name}' is {}, and has no gradient", fact.dtype);
            products.push(b.sum_all(&b.mul(&self.loss_input(name, LossKind::External), gradient)));
            loss.heads.push(Head { output: name.clone(), expected: Some(gradient.clone()), ..Head::default() });
            loss.inputs.push(fact.with_dtype(DType::Float32).to_info(gradient));
        }
        Ok(MainLoss { mean: sum(b, products), count: sample_count(self.anatomy.links.graph, b), ..loss })
    }

    /// The mean over the terms of all values that have labels or targets.
    pub(super) fn label_loss(&self, read: &'a [String], expected: &[String]) -> Result<MainLoss> {
        let b = self.b;
        let written = read.iter().zip(expected).map(|(name, expected)| self.head(name, expected));
        let written: Vec<Written> = written.collect::<Result<_>>()?;
        let count = sum(b, written.iter().map(|head| head.count.clone()));
        let divisor = b.cast(&b.op("Max", &[&count, &b.int(1)]), DType::Float32);
        let totals: Vec<String> = written.iter().map(|head| b.sum_all(&head.terms)).collect();
        let mean = b.div(&sum(b, totals), &divisor);
        let (heads, inputs) = written.into_iter().map(|written| (written.head, written.input)).unzip();
        Ok(MainLoss { heads, inputs, mean, count })
    }
}

fn sample_count(graph: &Graph, b: &Builder) -> String {
    let batched = graph.inputs.iter().find(|info| info.shape.as_ref().is_some_and(|shape| !shape.is_empty()));
    batched.map_or_else(|| b.int(1), |info| b.gather(&b.shape(&info.name), &b.int(0), 0))
}
