//! Recognizes constants whose values follow from a formula. Exporters store them as they do
//! weights.
//!
//! The tolerances allow for a table that is stored in 8 bits.

use qat_graph::Tensor;

/// A shorter line of values shows no pattern that chance could not give.
const MIN_LINE: usize = 4;
/// How far a value, or a square, may lie from its formula, as a share of the largest.
const TOLERANCE: f32 = 0.02;

/// Whether all elements are equal.
pub fn is_uniform(tensor: &Tensor) -> bool {
    tensor.to_f32().windows(2).all(|pair| pair[0] == pair[1])
}

/// Whether the tensor holds only zeros and ones, or zeros and huge negative numbers. All zeros or
/// all ones is a fresh bias or gain.
pub fn is_mask(tensor: &Tensor) -> bool {
    let values = tensor.to_f32();
    let has_only = |other: fn(f32) -> bool| {
        values.iter().all(|&v| v == 0.0 || other(v)) && values.iter().any(|&v| other(v))
    };
    has_only(hides) || (has_only(|value| (value - 1.0).abs() < 1e-6) && values.contains(&0.0))
}

/// Whether adding this to a score hides it. The mildest masks use -100, which quantization may
/// round up.
pub fn hides(value: f32) -> bool {
    value <= -99.0
}

/// Whether the tensor holds ALiBi's slopes, or distances times them: each head is the one before
/// times 2^(-8 / heads).
pub fn is_alibi(tensor: &Tensor) -> bool {
    let Some(&heads) = tensor.shape().iter().find(|&&size| size > 1) else {
        return false;
    };
    let values = tensor.to_f32();
    // The heads beyond a power of two have slopes from another series.
    let regular_heads = 1usize << heads.ilog2();
    let head_length = values.len() / heads;
    let ratio = (-8.0 / regular_heads as f32).exp2();
    let mut pairs = values
        .iter()
        .zip(&values[head_length..head_length * regular_heads]);
    values[..head_length].iter().any(|&value| value != 0.0)
        && pairs.all(|(before, after)| (before * ratio - after).abs() <= 2e-3 * after.abs())
}

/// Returns the values along one axis, for each place on the others.
fn lines<'a>(
    values: &'a [f32],
    shape: &[usize],
    axis: usize,
) -> impl Iterator<Item = Vec<f32>> + use<'a> {
    let length = shape[axis];
    let stride: usize = shape[axis + 1..].iter().product();
    (0..values.len() / length).map(move |line| {
        let first = line / stride * length * stride + line % stride;
        (0..length).map(|at| values[first + at * stride]).collect()
    })
}

/// Returns the axes that are long enough to show a pattern.
fn long_axes(shape: &[usize]) -> impl Iterator<Item = usize> {
    (0..shape.len()).filter(|&axis| shape[axis] >= MIN_LINE)
}

fn largest_magnitude(values: &[f32]) -> f32 {
    values
        .iter()
        .fold(0.0, |largest, value| value.abs().max(largest))
}

/// Whether the tensor holds sines and cosines of positions, in one or more dimensions, in any
/// layout and amplitude.
pub fn is_sinusoidal(tensor: &Tensor) -> bool {
    let values = tensor.to_f32();
    let amplitude = largest_magnitude(&values);
    let is_near = |value: f32, expected: f32| (value - expected).abs() <= TOLERANCE;
    let is_between = |value: &f32| (0.3..0.95).contains(&(value.abs() / amplitude));
    if !values.iter().any(is_between) {
        return false;
    }
    // Each sine has a cosine beside it, so the least square and the greatest add up to 1, and so on
    // inward.
    let has_pairs = |features: &[f32]| {
        let mut squares: Vec<f32> = features
            .iter()
            .map(|value| (value / amplitude).powi(2))
            .collect();
        squares.sort_by(f32::total_cmp);
        let paired = &squares[squares.len() % 2..];
        paired
            .iter()
            .zip(paired.iter().rev())
            .all(|(low, high)| is_near(low + high, 1.0))
    };
    // This also finds the tables whose sines and cosines have different frequencies.
    let has_angle_zero = |features: &[f32]| {
        let count = |expected: f32| {
            features
                .iter()
                .filter(|&&value| is_near(value / amplitude, expected))
                .count()
        };
        count(0.0) + count(1.0) == features.len() && count(0.0).abs_diff(count(1.0)) <= 1
    };
    long_axes(tensor.shape())
        .filter(|&axis| tensor.shape()[axis] < values.len())
        .any(|axis| {
            // A padding or class token has a row of zeros.
            let mut positions =
                lines(&values, tensor.shape(), axis).filter(|line| largest_magnitude(line) > 0.0);
            let Some(first) = positions.next() else {
                return false;
            };
            has_angle_zero(&first) || (has_pairs(&first) && positions.all(|line| has_pairs(&line)))
        })
}

/// Whether the tensor holds coordinates: along some axis, its values rise or fall evenly, or stay
/// as they are.
pub fn is_coordinate_grid(tensor: &Tensor) -> bool {
    if tensor.is_empty() {
        return false;
    }
    let values = tensor.to_f32();
    let tolerance = TOLERANCE / 2.0 * largest_magnitude(&values);
    let rise = |line: &[f32]| line[line.len() - 1] - line[0];
    let is_straight = |line: Vec<f32>| {
        let step = rise(&line) / (line.len() - 1) as f32;
        line.iter()
            .enumerate()
            .all(|(at, value)| (value - line[0] - step * at as f32).abs() <= tolerance)
    };
    long_axes(tensor.shape()).any(|axis| {
        let along = || lines(&values, tensor.shape(), axis);
        along().all(is_straight) && along().any(|line| rise(&line).abs() > 50.0 * tolerance)
    })
}

/// Whether a depthwise convolution has one filter for all its channels, as one that blurs or
/// interpolates does.
pub fn is_shared_filter(weight: &Tensor) -> bool {
    let &[(2..), 1, ref kernel @ ..] = weight.shape() else {
        return false;
    };
    let taps: usize = kernel.iter().product();
    let values = weight.to_f32();
    taps > 1 && !is_uniform(weight) && values.chunks(taps).all(|filter| filter == &values[..taps])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(shape: &[usize], at: impl Fn(usize, usize) -> f32) -> Tensor {
        let width = shape[shape.len() - 1];
        Tensor::from_f32(
            shape,
            (0..shape.iter().product())
                .map(|place| at(place / width, place % width))
                .collect(),
        )
    }

    fn wave(position: usize, frequency: usize, is_cosine: bool) -> f32 {
        let angle = position as f32 / 1e4_f32.powf(frequency as f32 / 8.0);
        if is_cosine { angle.cos() } else { angle.sin() }
    }

    fn noise(row: usize, column: usize) -> f32 {
        ((row * 7919 + column * 104_729 + 13).pow(2) % 1009) as f32 / 504.0 - 1.0
    }

    #[test]
    fn sinusoidal_positions_are_known_in_each_layout() {
        let interleaved = |position, feature| wave(position, feature / 2, feature % 2 == 1);
        let in_two_dimensions = |place: usize, feature: usize| {
            wave(
                if feature < 8 { place / 4 } else { place % 4 } + 1,
                feature % 4,
                feature % 8 >= 4,
            )
        };
        for (layout, tensor) in [
            ("interleaved", table(&[1, 20, 16], interleaved)),
            (
                "in halves",
                table(&[20, 1, 16], |position, feature| {
                    wave(position + 2, feature % 8, feature >= 8)
                }),
            ),
            (
                "features first",
                table(&[1, 16, 20], |feature, position| {
                    interleaved(position + 1, feature)
                }),
            ),
            (
                "scaled",
                table(&[20, 16], |position, feature| {
                    0.25 * interleaved(position + 1, feature)
                }),
            ),
            (
                "rounded",
                table(&[20, 16], |at, feature| {
                    (127.0 * interleaved(at + 1, feature)).round() / 127.0
                }),
            ),
            (
                "unpaired",
                table(&[20, 16], |position, feature| {
                    wave(position, feature, feature % 2 == 1)
                }),
            ),
            (
                "a class token",
                table(&[17, 16], |at, own| {
                    if at == 0 {
                        0.0
                    } else {
                        in_two_dimensions(at - 1, own)
                    }
                }),
            ),
        ] {
            assert!(is_sinusoidal(&tensor), "{layout}");
        }
    }

    #[test]
    fn grids_and_blurs_are_known() {
        let coordinate =
            |row: usize, column: usize| if row < 6 { column } else { row - 6 } as f32 / 2.5 - 1.0;
        assert!(is_coordinate_grid(&table(&[1, 2, 6, 6], coordinate)));
        assert!(is_shared_filter(&table(&[4, 1, 3], |_, tap| [
            0.25, 0.5, 0.25
        ][tap])));
    }

    #[test]
    fn learned_and_fresh_values_follow_no_formula() {
        for tensor in [
            table(&[20, 16], noise),
            table(
                &[20, 16],
                |row, column| if row == 0 { 0.0 } else { noise(row, column) },
            ),
            table(&[16], |row, column| 1.0 + 0.001 * noise(row, column)),
            table(&[4, 1, 3], noise),
            table(&[4, 1, 3], |_, _| 0.0),
            table(&[4, 0, 3], noise),
        ] {
            assert!(
                !is_sinusoidal(&tensor)
                    && !is_coordinate_grid(&tensor)
                    && !is_shared_filter(&tensor)
            );
        }
    }
}
