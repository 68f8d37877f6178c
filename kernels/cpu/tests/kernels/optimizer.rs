//! Tests the optimizers' updates and the gradients' norm.

use qat_kernels_cpu::{AdamW, Sgd, adamw, sgd, sum_of_squares};

use crate::support::*;

const LENGTHS: [usize; 5] = [0, 1, 17, 100, 70_001];

#[test]
fn the_sum_of_squares_matches_the_reference() {
    for length in LENGTHS {
        let values = Random(1).integers(length);
        assert_eq!(
            sum_of_squares(&values),
            values
                .iter()
                .map(|&value| f64::from(value * value))
                .sum::<f64>()
        );
    }
}

#[test]
fn adamw_matches_the_reference() {
    let mut random = Random(4);
    for length in LENGTHS {
        let mut state = [random.floats(length), vec![0.0; length], vec![0.0; length]];
        for step in [1, 2, 1000] {
            let gradient = random.floats(length);
            let mut expected = state.clone();
            for index in 0..length {
                let [weight, mean, square] = [0, 1, 2].map(|part| f64::from(state[part][index]));
                let g = f64::from(gradient[index]) * 0.5;
                let mean = 0.9 * mean + 0.1 * g;
                let square = 0.99 * square + 0.01 * g * g;
                let update = mean
                    / (1.0 - 0.9f64.powi(step))
                    / ((square / (1.0 - 0.99f64.powi(step))).sqrt() + 1e-3);
                for (part, value) in [weight * (1.0 - 0.01 * 0.1) - 0.01 * update, mean, square]
                    .into_iter()
                    .enumerate()
                {
                    expected[part][index] = value as f32;
                }
            }
            let settings = AdamW {
                decays_last: false,
                learning_rate: 0.01,
                beta1: 0.9,
                beta2: 0.99,
                epsilon: 1e-3,
                weight_decay: 0.1,
                step: step.into(),
                gradient_factor: 0.5,
            };
            let [weight, mean, square] = &mut state;
            adamw(&settings, &gradient, weight, mean, square);
            assert_close(
                &state.concat(),
                &expected.concat(),
                3e-7,
                &format!("step {step}"),
            );
        }
    }
}

#[test]
fn sgd_is_exact() {
    let mut random = Random(5);
    for length in LENGTHS {
        let [gradient, mut weight, mut buffer] = [0; 3].map(|_| random.floats(length));
        let plain = Sgd {
            learning_rate: 0.1,
            momentum: 0.0,
            weight_decay: 0.0,
            gradient_factor: 1.0,
        };
        let expected: Vec<f32> = weight
            .iter()
            .zip(&gradient)
            .map(|(w, g)| w - 0.1 * g)
            .collect();
        sgd(&plain, &gradient, &mut weight, None);
        assert!(weight == expected);

        let full = Sgd {
            learning_rate: 0.1,
            momentum: 0.9,
            weight_decay: 0.01,
            gradient_factor: 0.3,
        };
        let direction: Vec<f32> = (0..length)
            .map(|i| 0.9 * buffer[i] + (gradient[i] * 0.3 + 0.01 * weight[i]))
            .collect();
        let expected: Vec<f32> = weight
            .iter()
            .zip(&direction)
            .map(|(w, d)| w - 0.1 * d)
            .collect();
        sgd(&full, &gradient, &mut weight, Some(&mut buffer));
        assert!(weight == expected && buffer == direction);
    }
}

#[test]
fn optimizer_state_decays_to_zero_without_turning_subnormal() {
    let settings = AdamW {
        decays_last: false,
        learning_rate: 1e-3,
        beta1: 0.9,
        beta2: 0.9,
        epsilon: 1e-8,
        weight_decay: 0.0,
        step: 1,
        gradient_factor: 1.0,
    };
    let mut weight = [1.0];
    let mut mean = [1.0_f32];
    let mut square = [1.0_f32];
    for _ in 0..1000 {
        adamw(&settings, &[0.0], &mut weight, &mut mean, &mut square);
        assert!(!mean[0].is_subnormal() && !square[0].is_subnormal());
    }
    assert_eq!([mean, square], [[0.0]; 2]);
}
