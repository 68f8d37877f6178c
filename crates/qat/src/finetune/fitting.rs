//! Gives a model that was quantized elsewhere the methods of `quantize`, before it trains.

use anyhow::Result;
use qat_base::numbers;
use qat_eval::data::{samples_for_tokens, subsample};
use qat_eval::scoring::Scored;
use qat_passes::analysis::AnalyzedModel;
use qat_quantize::{Method, Requantizer};

use super::task::Task;
use crate::error::unless_cancelled;

/// With fewer samples to train on, too few are held back to judge a method.
const MIN_SAMPLES: usize = 32;
/// The most samples that the methods are fitted on, and the most tokens of a language model's.
const MAX_SAMPLES: usize = 256;
const MAX_TOKENS: usize = 8192;

/// Returns a QDQ model with fitted ranges and compensated weights, each where it gains on the
/// held-back data, and the scores of that model. `scores` are those of the given one.
pub fn fitted(
    task: &Task,
    model: AnalyzedModel,
    scores: Scored,
) -> Result<(AnalyzedModel, Scored)> {
    let observer = task.request.observer;
    let inputs = &task.signature.inputs;
    let data = &task.training_data;
    let mut count = MAX_SAMPLES.min(task.options.quantize.calibration_samples);
    let has_few = count.min(data.select(inputs)?.count()?) < MIN_SAMPLES;
    if !task.options.train.refit || has_few || is_packed(&model) {
        return Ok((model, scores));
    }
    if task.signature.predicts_next_token {
        count = count.min(samples_for_tokens(data, inputs, MAX_TOKENS)?);
    }
    let requantizer = Requantizer {
        training: &task.options.generate.to_pass_options(task.float.clone()),
        data: &subsample(data, inputs, count)?,
        device: task.request.device,
        monitor: observer,
    };

    let given = scores.evaluation.clone();
    let mut best = (model.clone(), scores);
    let outcome = requantizer.run(&model, |method, candidate| {
        let candidate = task.adapt_to_engine(candidate, None, data)?;
        let scores = task.score(&candidate)?;
        let what = match method {
            Method::Ranges => "fitting the ranges to the outputs",
            Method::Rounding => "compensated rounding",
        };
        let [before, after] = [&best.1, &scores].map(|own| own.evaluation.loss);
        let gains = after < before && task.beats(&scores.evaluation, &given);
        if gains {
            let [before, after] = [before, after].map(numbers::loss);
            observer.notice(&format!(
                "{what} lowers the held-back loss from {before} to {after}"
            ));
            best = (candidate, scores);
        } else {
            observer.notice(&format!(
                "{what} gains nothing on the held-back data, and is left out"
            ));
        }
        Ok(gains)
    });
    // Training does not depend on it, and says better what is wrong with a model.
    if let Err(error) = unless_cancelled(outcome)? {
        observer.notice(&format!(
            "fitting before the training is left out: {error:#}"
        ));
    }
    Ok(best)
}

/// Whether a model has packed weights. Those of a large one would not fit in memory as floats.
fn is_packed(model: &AnalyzedModel) -> bool {
    let graphs = model.source().graph.with_nested().into_iter();
    graphs
        .flat_map(|graph| &graph.nodes)
        .any(|node| node.op_type == "MatMulNBits")
}
