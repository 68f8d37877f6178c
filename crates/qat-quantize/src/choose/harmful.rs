//! Finds the few quantizers that ruin a model's results, and widens or drops them.
//!
//! Their effects name the suspects, and each of those is then run alone. Effects miss what happens
//! behind an operator without a gradient, so a group that does far more harm than they predict is
//! halved until single quantizers are left.

use std::collections::HashSet;

use anyhow::Result;
use qat_calibration::reference::{Damage, FlatChannel};

use crate::draft::{Candidate, Draft};
use crate::judge::{Effects, Judge};

/// The least error of a culprit, as a share of the results' variance. Any less is what quantization
/// costs anyway.
const MIN_ERROR: f64 = 0.02;
/// A culprit alone causes at least this share of the error of all quantizers together.
const MIN_SHARE: f64 = 0.1;
/// The same where the user has asked for fewer than 8 bits, and so expects a large error.
const MIN_SHARE_IF_NARROW: f64 = 0.25;
/// A culprit causes at least so many times the mean error of the other quantizers.
const MIN_RATIO: f64 = 10.0;
/// The least effect of a suspect. It leaves room for what a first-order estimate misses.
const MIN_SUSPECT_EFFECT: f64 = MIN_ERROR / 4.0;
/// Effects explain an error that is at most so many times their sum.
const MAX_UNDERESTIMATE: f64 = 4.0;
/// One search stops after so many runs of the model.
const MAX_TRIALS: usize = 64;
/// The most searches for culprits. Mending one culprit may uncover the next.
const MAX_ROUNDS: usize = 4;
/// One in so many of the weights' elements may be widened for its error. More would give up the
/// size that narrow weights are for.
const ELEMENTS_PER_WIDENED: usize = 10;

/// How many elements of weights may still be widened.
struct Allowance(usize);

impl Allowance {
    /// Returns the allowance for all of a draft's layers. Under a limit on size there is none.
    fn of(draft: &Draft) -> Self {
        if draft.rules.options.max_size.is_some() {
            return Self(0);
        }
        let mut names: Vec<&str> = draft
            .placement
            .weights
            .keys()
            .map(|input| draft.node(input.node).inputs[input.index].as_str())
            .collect();
        names.sort_unstable();
        names.dedup();
        let elements = names
            .iter()
            .map(|name| draft.weights.float_values(name).len());
        Self(elements.sum::<usize>() / ELEMENTS_PER_WIDENED)
    }

    fn covers(&self, elements: usize) -> bool {
        elements <= self.0
    }

    fn spend(&mut self, elements: usize) {
        self.0 = self.0.saturating_sub(elements);
    }
}

/// Widens or drops the quantizers that ruin the results, where that is allowed. Returns a notice
/// for each culprit. It measures the `effects` if it needs them and has none.
pub fn mend_harmful<'a>(
    draft: &mut Draft<'a, '_>,
    effects: &mut Effects<'a>,
    judge: &Judge,
) -> Result<Vec<String>> {
    let mut notices = Vec::new();
    let mut allowance = Allowance::of(draft);
    let mut activations = draft.placement.activations.values();
    let is_narrow = activations.any(|quantizer| quantizer.dtype.bits() < 8)
        || draft
            .weight_reads()?
            .iter()
            .any(|read| read.grid.spec.dtype.bits() < 8);
    let min_share = if is_narrow {
        MIN_SHARE_IF_NARROW
    } else {
        MIN_SHARE
    };
    // The culprits that keep their types. Later rounds run without them.
    let mut kept = HashSet::new();
    for _ in 0..MAX_ROUNDS {
        let mut candidates = draft.candidates()?;
        candidates.retain(|candidate| !kept.contains(candidate));
        let damage_of =
            |chosen: &[Candidate<'a>]| judge.reference.damage(&judge.trial_graph(draft, chosen)?);
        let whole = damage_of(&candidates)?;
        let ranking = match &whole.flat_channel {
            Some(channel) => judge
                .effects_under(draft, &judge.reference.projection(Some(channel))?)?
                .in_draft(draft)?,
            None if whole.error >= MIN_ERROR => {
                if effects.is_empty() {
                    *effects = judge.effects_under(draft, &judge.projection)?;
                }
                effects.in_draft(draft)?
            }
            None => break,
        };
        let effect = |candidate: &Candidate| ranking.get(candidate).copied().unwrap_or(0.0);
        candidates.sort_by(|a, b| effect(b).total_cmp(&effect(a)));

        let mut has_changed = false;
        for (culprit, damage) in find_culprits(&candidates, effect, &whole, min_share, damage_of)? {
            let elements = match culprit {
                Candidate::Activation(_) => 0,
                Candidate::Weight(name) => draft.weights.float_values(name).len(),
            };
            let is_affordable = damage.flat_channel.is_some() || allowance.covers(elements);
            let finding = describe(culprit, &damage);
            if is_affordable && may_change(culprit, draft)? {
                allowance.spend(elements);
                has_changed = true;
                if let Candidate::Activation(name) = culprit {
                    effects.activations.remove(name);
                }
                let change = match draft.widen(culprit)? {
                    Some(dtype) => format!("is widened to {dtype}"),
                    None => "stays float".into(),
                };
                notices.push(format!(
                    "{finding}, so it {change}; `strict` keeps every type"
                ));
            } else {
                kept.insert(culprit);
                notices.push(format!(
                    "{finding}; it keeps its type, and `layer` or `exclude` would change that"
                ));
            }
        }
        if !has_changed {
            break;
        }
    }
    Ok(notices)
}

/// Whether a culprit may get another type. It may not if the user has asked for its type, or if it
/// is the model's only quantizer.
fn may_change(culprit: Candidate, draft: &Draft) -> Result<bool> {
    let is_alone = draft.candidates()?.len() == 1;
    Ok(!draft.rules.options.strict && !draft.is_chosen_by_user(culprit) && !is_alone)
}

/// Returns the candidates that alone make a channel constant, or cause an error that is both large
/// and far above the others'. They come sorted by their `effect`, the greatest first. `damage_of`
/// runs the model with only the given candidates, and `whole` is what it gives for all.
fn find_culprits<T: Copy + PartialEq>(
    candidates: &[T],
    effect: impl Fn(&T) -> f64,
    whole: &Damage,
    min_share: f64,
    damage_of: impl Fn(&[T]) -> Result<Damage>,
) -> Result<Vec<(T, Damage)>> {
    let min_error = MIN_ERROR.max(min_share * whole.error);
    let is_harmful = |damage: &Damage| damage.flat_channel.is_some() || damage.error >= min_error;
    let is_unexplained = |group: &[T], damage: &Damage| {
        let predicted: f64 = group.iter().map(&effect).sum();
        is_harmful(damage)
            && (damage.flat_channel.is_some() || damage.error > MAX_UNDERESTIMATE * predicted)
    };
    // Where errors level off, as those of a phase do, all effects are far too large.
    let overestimate = match whole.flat_channel {
        Some(_) => 1.0,
        None => (candidates.iter().map(&effect).sum::<f64>() / whole.error).max(1.0),
    };
    // No more than these can each have that share.
    let likeliest = candidates.iter().take(min_share.recip() as usize);
    let (suspects, others) = candidates.split_at(
        likeliest
            .filter(|one| effect(one) >= overestimate * MIN_SUSPECT_EFFECT)
            .count(),
    );

    // The last group is run first.
    let mut pending: Vec<&[T]> = suspects.rchunks(1).collect();
    if !others.is_empty() && is_unexplained(candidates, whole) {
        pending.insert(0, others);
    }
    let mut culprits = Vec::new();
    for _ in 0..MAX_TRIALS {
        let Some(group) = pending.pop() else { break };
        let damage = damage_of(group)?;
        if group.len() > 1 && is_unexplained(group, &damage) {
            let (first, second) = group.split_at(group.len() / 2);
            pending.extend([second, first]);
        } else if group.len() == 1 && is_harmful(&damage) {
            culprits.push((group[0], damage));
        }
    }

    if culprits
        .iter()
        .any(|(_, damage)| damage.flat_channel.is_none())
    {
        let is_innocent = |candidate: &T| culprits.iter().all(|(culprit, _)| culprit != candidate);
        let others: Vec<T> = candidates.iter().copied().filter(is_innocent).collect();
        let mean_error = if others.is_empty() {
            f64::INFINITY
        } else {
            damage_of(&others)?.error / others.len() as f64
        };
        culprits.retain(|(_, damage)| {
            damage.flat_channel.is_some() || damage.error >= MIN_RATIO * mean_error
        });
    }
    Ok(culprits)
}

/// Says what a culprit does to the results.
fn describe(culprit: Candidate, damage: &Damage) -> String {
    let quantizer = match culprit {
        Candidate::Activation(name) => format!("the quantizer of the activation '{name}'"),
        Candidate::Weight(name) => format!("the quantizer of the weight '{name}'"),
    };
    match &damage.flat_channel {
        Some(FlatChannel { result, index }) => {
            format!("{quantizer} makes channel {index} of '{result}' constant")
        }
        None => format!(
            "{quantizer} alone causes an error of {:.0}% of the output's variance, far more than \
             the others",
            100.0 * damage.error
        ),
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// Returns the positions of the culprits among quantizers whose errors add up, and the number
    /// of trials. Their effects are their errors times `seen`.
    fn culprits_among(errors: &[f64], seen: f64) -> (Vec<usize>, usize) {
        let effect = |index: &usize| seen * errors[*index];
        let mut all: Vec<usize> = (0..errors.len()).collect();
        all.sort_by(|a, b| effect(b).total_cmp(&effect(a)));
        let damage = |chosen: &[usize]| Damage {
            error: chosen.iter().map(|&index| errors[index]).sum(),
            flat_channel: None,
        };
        let trials = Cell::new(0);
        let culprits = find_culprits(&all, effect, &damage(&all), MIN_SHARE_IF_NARROW, |chosen| {
            trials.update(|count| count + 1);
            Ok(damage(chosen))
        });
        let positions = culprits.unwrap().into_iter().map(|(index, _)| index);
        (positions.collect(), trials.get())
    }

    #[test]
    fn a_culprit_is_both_large_and_far_above_the_others_whether_or_not_a_gradient_shows_it() {
        for seen in [1.0, 0.0] {
            let culprits = |errors: &[f64]| culprits_among(errors, seen).0;
            assert_eq!(culprits(&[0.001, 0.3, 0.002, 0.001, 0.2, 0.0]), [1, 4]);
            assert!(culprits(&[0.1, 0.2, 0.1, 0.05]).is_empty());
            assert!(culprits(&[0.0, 0.01, 0.0]).is_empty());
        }
    }

    #[test]
    fn effects_spare_the_halving() {
        let mut errors = [0.001; 100];
        errors[37] = 0.3;
        assert_eq!(culprits_among(&errors, 1.0), (vec![37], 2));
        assert_eq!(culprits_among(&errors, 100.0), (vec![37], 2));
    }
}
