//! Reading images between their pixels, at places that the data decides.

use qat_expr::DType;

use super::indexing::product_of_sizes;
use crate::graph::Builder;

/// The slope at ±1 of the cubic kernel, as in PyTorch.
const CUBIC_SLOPE: f32 = -0.75;

/// How the pixels around a place are mixed.
#[derive(Clone, Copy, PartialEq)]
pub enum Kernel {
    /// The nearest pixel is taken, or the even one of two.
    Nearest,
    /// Two pixels along each axis are mixed.
    Linear,
    /// Four pixels along each axis are mixed.
    Cubic,
}

/// What lies outside an image.
#[derive(Clone, Copy, PartialEq)]
pub enum Outside {
    /// Zeros do.
    Zeros,
    /// The nearest pixel does.
    Border,
    /// Its mirror image does. The mirror stands at the centre of the last pixel, or else at its edge.
    Reflection { at_centre: bool },
}

/// A pixel for each place, and its weight.
struct Tap {
    position: String,
    weight: String,
}

/// Reads the images `x` at some places, and returns `[images, places, channels]`.
///
/// `coordinates` has a matrix of `[images, places]` for each spatial axis, in pixels.
pub fn interpolate(
    b: &Builder,
    x: &str,
    coordinates: &[String],
    kernel: Kernel,
    outside: Outside,
) -> String {
    let [images, channels] = [0, 1].map(|axis| b.dim(x, axis));
    let area = product_of_sizes(b, x, 2, None);
    let planes = b.reshape_to(x, &[&images, &channels, &area]);
    let pixels = b.reshape_to(
        &b.transpose(&planes, &[0, 2, 1]),
        &[&b.mul(&images, &area), &channels],
    );

    let mut corners = vec![Tap {
        position: b.unsqueeze(&b.range(&images), &[1]),
        weight: b.float(1.0),
    }];
    for (axis, coordinate) in (2..).zip(coordinates) {
        let size = b.dim(x, axis);
        let taps = axis_taps(b, coordinate, &size, kernel, outside);
        let pairs = (corners.iter()).flat_map(|corner| taps.iter().map(move |tap| (corner, tap)));
        corners = pairs
            .map(|(corner, tap)| Tap {
                position: b.add(&b.mul(&corner.position, &size), &tap.position),
                weight: b.mul(&corner.weight, &tap.weight),
            })
            .collect();
    }
    let term = |corner: &Tap| {
        let weight = b.unsqueeze(&corner.weight, &[2]);
        b.mul(&b.gather(&pixels, &corner.position, 0), &weight)
    };
    (corners[1..].iter()).fold(term(&corners[0]), |sum, corner| b.add(&sum, &term(corner)))
}

/// Returns the pixels that a coordinate reads along an axis of this size.
fn axis_taps(
    b: &Builder,
    coordinate: &str,
    size: &str,
    kernel: Kernel,
    outside: Outside,
) -> Vec<Tap> {
    // Even an infinite coordinate must fit an integer.
    let coordinate = b.op("Clip", &[coordinate, &b.float(-1e9), &b.float(1e9)]);
    let rounding = if kernel == Kernel::Nearest {
        "Round"
    } else {
        "Floor"
    };
    let whole = b.op(rounding, &[&coordinate]);
    let after = b.sub(&coordinate, &whole);
    let one = b.float(1.0);
    let before = b.sub(&one, &after);
    let weights = match kernel {
        Kernel::Nearest => vec![(0, b.op("Expand", &[&one, &b.shape(&whole)]))],
        Kernel::Linear => vec![(0, before), (1, after)],
        Kernel::Cubic => {
            let near = |distance: &str| {
                let line = b.sub(
                    &b.scaled(distance, CUBIC_SLOPE + 2.0),
                    &b.float(CUBIC_SLOPE + 3.0),
                );
                b.add(&b.mul(&line, &b.mul(distance, distance)), &one)
            };
            let both = b.scaled(&b.mul(&before, &after), CUBIC_SLOPE);
            vec![
                (-1, b.mul(&both, &before)),
                (0, near(&after)),
                (1, near(&before)),
                (2, b.mul(&both, &after)),
            ]
        }
    };
    let whole = b.cast(&whole, DType::Int64);
    let tap = |(offset, weight): (i64, String)| {
        let wanted = b.add(&whole, &b.int(offset));
        let position = inside(b, &wanted, size, outside);
        let weight = if outside == Outside::Zeros {
            b.only_where(&b.op("Equal", &[&position, &wanted]), &weight)
        } else {
            weight
        };
        Tap { position, weight }
    };
    weights.into_iter().map(tap).collect()
}

/// Returns the pixel that stands for a position, which may lie outside an axis of this size.
fn inside(b: &Builder, position: &str, size: &str, outside: Outside) -> String {
    let last = b.sub(size, &b.int(1));
    let Outside::Reflection { at_centre } = outside else {
        return b.op("Min", &[&b.op("Max", &[position, &b.int(0)]), &last]);
    };
    let period = b.mul(if at_centre { &last } else { size }, &b.int(2));
    let phase = b.op("Mod", &[position, &b.op("Max", &[&period, &b.int(1)])]);
    let mirrored = b.sub(&b.sub(&period, &b.int((!at_centre).into())), &phase);
    b.op("Min", &[&phase, &mirrored])
}
