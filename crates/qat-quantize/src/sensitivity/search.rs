//! Finds by halving the few quantizers that cause most of the damage.

use anyhow::Result;

use qat_calibration::reference::Damage;

/// The least error of a culprit, as a share of the results' variance. Any less is what quantization
/// costs anyway.
const MIN_ERROR: f64 = 0.02;
/// A culprit alone causes at least this share of the error of all quantizers together.
const MIN_SHARE: f64 = 0.25;
/// A culprit causes at least so many times the mean error of the other quantizers.
const MIN_RATIO: f64 = 10.0;
/// The halving stops after so many runs of the model.
const MAX_TRIALS: usize = 64;

/// Returns the candidates that alone make a channel constant, or cause an error that is both large
/// and far above the others'. `damage_of` runs the model with only the given candidates.
pub fn find_culprits<T: Copy + PartialEq>(
    candidates: &[T],
    damage_of: impl Fn(&[T]) -> Result<Damage>,
) -> Result<Vec<(T, Damage)>> {
    let whole = damage_of(candidates)?;
    let min_error = MIN_ERROR.max(MIN_SHARE * whole.error);
    let mut pending = vec![(candidates, whole)];
    let mut culprits = Vec::new();
    let mut trials = 0;
    while let Some((group, damage)) = pending.pop() {
        let is_harmless = damage.flat_channel.is_none() && damage.error < min_error;
        if is_harmless || group.is_empty() {
            continue;
        }
        if let [only] = group {
            culprits.push((*only, damage));
        } else if trials < MAX_TRIALS {
            // The first half goes on top, so that culprits are found in their order.
            let (first, second) = group.split_at(group.len() / 2);
            pending.push((second, damage_of(second)?));
            pending.push((first, damage_of(first)?));
            trials += 2;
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

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the positions of the culprits among quantizers whose errors add up.
    fn culprits_among(errors: &[f64]) -> Vec<usize> {
        let all: Vec<usize> = (0..errors.len()).collect();
        let damage_of = |chosen: &[usize]| {
            let error = chosen.iter().map(|&index| errors[index]).sum();
            Ok(Damage {
                error,
                flat_channel: None,
            })
        };
        find_culprits(&all, damage_of)
            .unwrap()
            .into_iter()
            .map(|(index, _)| index)
            .collect()
    }

    #[test]
    fn a_culprit_is_both_large_and_far_above_the_others() {
        assert_eq!(
            culprits_among(&[0.001, 0.3, 0.002, 0.001, 0.2, 0.0]),
            [1, 4]
        );
        assert!(culprits_among(&[0.1, 0.2, 0.1, 0.05]).is_empty());
        assert!(culprits_among(&[0.0, 0.01, 0.0]).is_empty());
    }
}
