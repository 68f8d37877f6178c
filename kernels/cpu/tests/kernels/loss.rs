//! Tests the cross-entropy and its gradient against float64.

use qat_kernels_cpu::{cross_entropy, cross_entropy_gradient};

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
