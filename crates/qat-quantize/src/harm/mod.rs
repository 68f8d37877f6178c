//! Finds the few quantizers that ruin a model's results, by running it on some samples with only some of them.

mod measure;
mod suspects;

use std::collections::HashSet;

use anyhow::Result;
use qat_calibration::probe::Progress;

use crate::calibrate::{Ranges, Run};
use crate::options::Rules;
use crate::placement::Plan;
use crate::source::Source;
use crate::weight_fits::WeightFits;
use measure::Harm;
pub use measure::Reference;
use suspects::Suspect;

/// A smaller error, as a share of the results' variance, is what quantization costs anyway.
const LEAST_ERROR: f64 = 0.02;
/// A culprit causes this share of the whole error alone, and so many times the mean of the others.
const LEAST_SHARE: f64 = 0.25;
const LEAST_RATIO: f64 = 10.0;
/// Mending one may uncover the next.
const MOST_ROUNDS: usize = 3;
const MOST_TRIALS: usize = 64;
/// Of the weights and of their elements, one in so many may be widened for its error. Size is what they are narrow for.
const WIDENED_WEIGHTS: usize = 10;

pub struct Check<'a, 'r> {
    pub source: &'r Source<'a>,
    pub rules: &'r Rules<'r>,
    pub weights: &'r WeightFits,
    pub run: Run<'r>,
    pub opset: i64,
}

impl<'a> Check<'a, '_> {
    /// Widens or drops the culprits, where that is allowed. Returns a notice for each.
    pub fn mend(&self, plan: &mut Plan<'a>, ranges: &mut Ranges<'a>, progress: &Progress) -> Result<Vec<String>> {
        let (results, mut notices) = (&self.source.working.results, Vec::new());
        if results.is_empty() {
            return Ok(notices);
        }
        let reference = Reference::new(self.run, results, progress)?;
        let (mut allowance, mut kept) =
            (self.weight_sizes(plan, None).map(|size| size / WIDENED_WEIGHTS), HashSet::new());
        for _ in 0..MOST_ROUNDS {
            let mut suspects = self.suspects(plan)?;
            suspects.retain(|suspect| !kept.contains(suspect));
            let culprits = find_culprits(&suspects, |some| reference.compare(&self.with_only(some, plan, ranges)?))?;
            for (culprit, harm) in &culprits {
                let (noun, name, sizes) = match *culprit {
                    Suspect::Activation(name) => ("activation", name, [0; 2]),
                    Suspect::Weight(name) => ("weight", name, self.weight_sizes(plan, Some(name))),
                };
                let is_affordable = harm.flat.is_some() || sizes[0] <= allowance[0] && sizes[1] <= allowance[1];
                let is_alone = self.suspects(plan)?.len() == 1;
                let outcome =
                    if self.rules.options.strict || self.is_chosen(*culprit, plan) || !is_affordable || is_alone {
                        kept.insert(*culprit);
                        "; it keeps its type, and --layer or --exclude would change that".into()
                    } else {
                        allowance = [0, 1].map(|at| allowance[at].saturating_sub(sizes[at]));
                        let wider = self.relieve(*culprit, plan, ranges)?;
                        let change = wider.map_or("stays float".into(), |dtype| format!("is widened to {dtype}"));
                        format!(", so it {change}; --strict keeps every type")
                    };
                let damage = match &harm.flat {
                    Some((result, channel)) => format!("makes channel {channel} of '{result}' constant"),
                    None => format!(
                        "alone causes an error of {:.0}% of the output's variance, far more than the others",
                        100.0 * harm.error
                    ),
                };
                notices.push(format!("the quantizer of the {noun} '{name}' {damage}{outcome}"));
            }
            if culprits.iter().all(|(culprit, _)| kept.contains(culprit)) {
                break;
            }
        }
        Ok(notices)
    }
}

/// By halving. `harm_of` runs the model with some of the quantizers.
fn find_culprits<T: Copy + PartialEq>(
    suspects: &[T],
    harm_of: impl Fn(&[T]) -> Result<Harm>,
) -> Result<Vec<(T, Harm)>> {
    let whole = harm_of(suspects)?;
    let least = LEAST_ERROR.max(LEAST_SHARE * whole.error);
    let (mut pending, mut culprits, mut trials) = (vec![(suspects, whole)], Vec::new(), 0);
    while let Some((group, harm)) = pending.pop() {
        match group {
            _ if harm.flat.is_none() && harm.error < least => {}
            [] => {}
            [only] => culprits.push((*only, harm)),
            _ if trials >= MOST_TRIALS => {}
            _ => {
                let (first, second) = group.split_at(group.len() / 2);
                pending.extend([(second, harm_of(second)?), (first, harm_of(first)?)]);
                trials += 2;
            }
        }
    }
    if culprits.iter().any(|(_, harm)| harm.flat.is_none()) {
        let others: Vec<T> =
            suspects.iter().copied().filter(|own| culprits.iter().all(|(culprit, _)| culprit != own)).collect();
        let usual = if others.is_empty() { f64::INFINITY } else { harm_of(&others)?.error / others.len() as f64 };
        culprits.retain(|(_, harm)| harm.flat.is_some() || harm.error >= LEAST_RATIO * usual);
    }
    Ok(culprits)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn culprits_among(errors: &[f64]) -> Vec<usize> {
        let all: Vec<usize> = (0..errors.len()).collect();
        let harm_of = |some: &[usize]| Ok(Harm { error: some.iter().map(|&at| errors[at]).sum(), flat: None });
        find_culprits(&all, harm_of).unwrap().into_iter().map(|(at, _)| at).collect()
    }

    #[test]
    fn a_culprit_is_both_large_and_far_above_the_others() {
        assert_eq!(culprits_among(&[0.001, 0.3, 0.002, 0.001, 0.2, 0.0]), [1, 4]);
        assert!(culprits_among(&[0.1, 0.2, 0.1, 0.05]).is_empty());
        assert!(culprits_among(&[0.0, 0.01, 0.0]).is_empty());
    }
}
