//! Chooses a decoder's tokens one by one, each time the likeliest that is allowed.

use anyhow::{Context, Result};
use qat_data::{Generation, Target};
use qat_graph::Tensor;

use super::stepper::Stepper;
use crate::prediction::argmax;

/// Generates the tokens of one batch, given the encoder's inputs. A sample gets only its prompt
/// unless it `wants_text`.
pub fn generate(
    stepper: &mut Stepper,
    inputs: Vec<Tensor>,
    rules: &Generation,
    wants_text: &[bool],
) -> Result<Vec<Target>> {
    let prompt_length = rules.prompt.len();
    let mut rows: Vec<Vec<u32>> = vec![Vec::new(); wants_text.len()];
    let mut inputs = Some(inputs);
    for place in 0..prompt_length + rules.max_new_tokens {
        if let Some(&[forced]) = rules.prompt.get(place).map(Vec::as_slice) {
            rows.iter_mut().for_each(|row| row.push(forced));
            continue;
        }
        let is_open = |row: &[u32], wants_text: bool| {
            let text = row.get(prompt_length..);
            text.is_none_or(|text| {
                wants_text && !text.last().is_some_and(|last| rules.ends.contains(last))
            })
        };
        let open = Vec::from_iter((0..rows.len()).filter(|&at| is_open(&rows[at], wants_text[at])));
        if open.is_empty() {
            break;
        }
        if let Some(inputs) = inputs.take() {
            stepper.encode(inputs)?;
        }
        let tokens = Vec::from_iter(open.iter().map(|&at| (at, &rows[at][..])));
        let mut logits = stepper.next_logits(&tokens, rules)?;
        let classes = logits.len() / open.len();
        for (&at, scores) in open.iter().zip(logits.chunks_mut(classes.max(1))) {
            rows[at].push(choose(scores, place, rules)?);
        }
    }
    let target = |mut prompt: Vec<u32>| Target {
        text: prompt.split_off(prompt_length),
        prompt,
        is_generated: true,
    };
    Ok(rows.into_iter().map(target).collect())
}

/// Returns the best token that may stand at this place.
fn choose(scores: &mut [f32], place: usize, rules: &Generation) -> Result<u32> {
    if let Some(allowed) = rules.prompt.get(place) {
        let score = |&token: &u32| {
            scores.get(token as usize).copied().with_context(|| {
                format!(
                    "generation_config.json has the token {token}, but the model scores only {}",
                    scores.len()
                )
            })
        };
        let own = allowed.iter().map(score).collect::<Result<Vec<f32>>>()?;
        return Ok(allowed[argmax(own.into_iter())]);
    }
    let first = rules
        .suppressed_first
        .iter()
        .filter(|_| place == rules.prompt.len());
    for &token in rules.suppressed.iter().chain(first) {
        if let Some(score) = scores.get_mut(token as usize) {
            *score = f32::NEG_INFINITY;
        }
    }
    Ok(argmax(scores.iter().copied()) as u32)
}
