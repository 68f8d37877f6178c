//! Gives a model that was quantized elsewhere the methods of `quantize`, before it trains.

use anyhow::Result;
use qat_base::numbers;
use qat_eval::data::{samples_for_tokens, subsample};
use qat_eval::scoring::Scored;
use qat_passes::analysis::AnalyzedModel;
use qat_passes::packed::MATMUL_NBITS;
use qat_quantize::{Method, Requantizer, round_again};

use super::request::Request;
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
    let data = &task.training_data;
    if !task.options.train.refit {
        return Ok((model, scores));
    }

    let given = scores.evaluation.clone();
    let mut best = (model.clone(), scores);
    let outcome = try_methods(task, &model, |method, candidate| {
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

/// Tries each method that suits a model, and asks `keeps` about what it gives.
fn try_methods(
    task: &Task,
    model: &AnalyzedModel,
    mut keeps: impl FnMut(Method, &AnalyzedModel) -> Result<bool>,
) -> Result<()> {
    let Request {
        device, observer, ..
    } = *task.request;
    let options = &task.options.quantize;
    let data = &task.training_data;
    if is_packed(model) {
        // A layer that the user has frozen must keep its numbers.
        let generate = &task.options.generate;
        if let Some(float) = &task.float
            && generate.freeze.is_empty()
            && generate.train.is_empty()
            && let Some(rounded) = round_again(model, float, data, device, options, observer)?
        {
            keeps(Method::Rounding, &rounded)?;
        }
        return Ok(());
    }

    let inputs = &task.signature.inputs;
    let mut count = MAX_SAMPLES.min(options.calibration_samples);
    if count.min(data.select(inputs)?.count()?) < MIN_SAMPLES {
        return Ok(());
    }
    if task.signature.predicts_next_token {
        count = count.min(samples_for_tokens(data, inputs, MAX_TOKENS)?);
    }
    let requantizer = Requantizer {
        training: &task.options.generate.to_pass_options(task.float.clone()),
        data: &subsample(data, inputs, count)?,
        device,
        monitor: observer,
    };
    requantizer.run(model, keeps)
}

/// Whether a model has packed weights. Those of a large one would not fit in memory as floats.
fn is_packed(model: &AnalyzedModel) -> bool {
    let graphs = model.source().graph.with_nested().into_iter();
    graphs
        .flat_map(|graph| &graph.nodes)
        .any(|node| node.is(MATMUL_NBITS))
}
