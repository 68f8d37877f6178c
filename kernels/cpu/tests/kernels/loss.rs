//! Tests the losses and their gradients against float64.

use qat_kernels_cpu::{LogitPair, cross_entropy, cross_entropy_gradient};

use crate::support::*;

#[test]
fn cross_entropy_and_its_gradient_match_the_reference() {
    let mut random = Random(1);
    for (rows, classes) in [(1, 1), (70, 10), (5, 17), (3, 3001), (900, 100)] {
        let logits: Vec<f32> = random
            .floats(rows * classes)
            .iter()
            .map(|x| 100.0 + 20.0 * x)
            .collect();
        let labels: Vec<i64> = (0..rows)
            .map(|_| random.between(0, classes) as i64 - 1)
            .collect();
        let dy = random.floats(rows);
        let mut expected_losses = Vec::new();
        let mut expected_dx = Vec::new();
        for ((row, &label), &dy) in logits.chunks(classes).zip(&labels).zip(&dy) {
            let total = row.iter().map(|&x| f64::from(x).exp()).sum::<f64>();
            expected_losses.push(
                usize::try_from(label).map_or(0.0, |at| total.ln() - f64::from(row[at])) as f32,
            );
            let slope = |(at, &x): (usize, &f32)| {
                (f64::from(x).exp() / total) as f32 - f32::from(at as i64 == label)
            };
            expected_dx.extend(
                row.iter()
                    .enumerate()
                    .map(|pair| if label < 0 { 0.0 } else { dy * slope(pair) }),
            );
        }
        let mut losses = garbage(rows);
        let mut dx = garbage(logits.len());
        cross_entropy(&logits, &labels, &mut losses);
        cross_entropy_gradient(&logits, &labels, &dy, &mut dx);
        assert_close(&losses, &expected_losses, 1e-5, "losses");
        assert_close(&dx, &expected_dx, 1e-6, "dx");
    }
}

#[test]
fn the_kl_divergence_and_its_gradient_match_the_reference() {
    let mut random = Random(2);
    for (rows, classes, sharpness) in [(1, 1, 1.0), (70, 10, 0.5), (3, 3001, 1.0)] {
        let mut logits = || -> Vec<f32> {
            let values = random.floats(rows * classes);
            values.iter().map(|x| 100.0 + 3.0 * x).collect()
        };
        let [student, teacher] = [logits(), logits()];
        let dy = random.floats(rows);
        let softmax = |row: &[f32]| {
            let weights = row.iter().map(|&x| f64::from(sharpness * x).exp());
            let total: f64 = weights.clone().sum();
            weights.map(|weight| weight / total).collect::<Vec<_>>()
        };
        let mut expected_losses = Vec::new();
        let mut expected_dx = Vec::new();
        for ((ours, theirs), dy) in student
            .chunks(classes)
            .zip(teacher.chunks(classes))
            .zip(&dy)
        {
            let pairs = softmax(ours).into_iter().zip(softmax(theirs));
            expected_losses.push(pairs.clone().map(|(q, p)| p * (p / q).ln()).sum::<f64>() as f32);
            expected_dx.extend(pairs.map(|(q, p)| (q - p) as f32 * sharpness * dy));
        }
        let pair = LogitPair {
            student: &student,
            teacher: &teacher,
            sharpness,
        };
        let mut losses = garbage(rows);
        let mut dx = garbage(student.len());
        pair.divergence(&mut losses);
        pair.gradient(&dy, &mut dx);
        assert_close(&losses, &expected_losses, 1e-5, "losses");
        assert_close(&dx, &expected_dx, 1e-6, "dx");
    }
}
