//! What a model takes and gives, for the choice of its loss.

use anyhow::Result;
use qat_graph::Dim::Known;
use qat_graph::ValueInfo;

use super::real_output::LossSubject;
use crate::analysis::AnalyzedModel;
use crate::graph_analysis::{OutputKind, OutputSpec};
use crate::loss::{LossKind, LossOptions, has_unread_outputs, read_values};
use crate::normalize::fact_of_end;

/// A model's inputs, and what is known of the first value that a label loss would read.
pub struct ModelSignature {
    /// The inputs that the data must give.
    pub inputs: Vec<ValueInfo>,
    /// What that value means, and along which axis.
    pub profile: OutputSpec,
    /// Whether that value has one number for each sample.
    pub has_one_number_a_sample: bool,
    /// Whether that value holds a language model's logits for the next token.
    pub predicts_next_token: bool,
    /// Whether that value is the model's own loss.
    pub has_own_loss: bool,
    /// Whether a loss with labels would say nothing about some outputs.
    pub has_unread_outputs: bool,
    /// All values that a label loss would read, from that one on.
    pub values: Vec<ValueSignature>,
}

/// What is known of one value that a label loss would read.
pub struct ValueSignature {
    /// Its name.
    pub name: String,
    /// What its numbers stand for.
    pub meaning: OutputKind,
    /// Whether it has one number for each sample.
    pub has_one_number_a_sample: bool,
}

impl AnalyzedModel {
    /// Describes what the model takes and gives. The kind of `loss` does not matter.
    pub fn signature(&self, loss: &LossOptions) -> Result<ModelSignature> {
        let LossSubject { model, loss, .. } = LossSubject::new(self, loss);
        let working = model.working()?;
        let analysis = working.graph_analysis();
        let plain = LossOptions {
            on: loss.on.clone(),
            ..LossOptions::default()
        };
        let describe = |name| {
            let fact = fact_of_end(working.graph, working.facts, name)?;
            Ok(ValueSignature {
                meaning: analysis.profile(name).meaning,
                has_one_number_a_sample: matches!(fact.shape[..], [_] | [_, Known(1)]),
                name: name.into(),
            })
        };
        let names = read_values(&analysis, &plain)?;
        let values: Vec<ValueSignature> = names
            .iter()
            .map(String::as_str)
            .map(describe)
            .collect::<Result<_>>()?;
        let read = &names[0];
        let labelled = LossOptions {
            kind: LossKind::CrossEntropy,
            class_weights: Vec::new(),
            ..loss
        };
        Ok(ModelSignature {
            has_own_loss: analysis.named_loss(&labelled.on).is_some(),
            has_unread_outputs: has_unread_outputs(&analysis, &labelled).unwrap_or(false),
            inputs: working.graph.inputs.clone(),
            profile: analysis.profile(read),
            has_one_number_a_sample: values[0].has_one_number_a_sample,
            predicts_next_token: analysis.predicts_next_token(read),
            values,
        })
    }
}
