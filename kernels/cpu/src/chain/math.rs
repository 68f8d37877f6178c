//! Functions of one float in plain arithmetic, without branches or calls, so that loops over them
//! vectorize.

use qat_expr::chain::FloatFormat;

use crate::simd::Vector;

/// Adding it rounds a small number to a whole one, and leaves that in the low bits.
const ROUNDER: f32 = 12_582_912.0;
/// ln 2 in two parts, the first so short that its multiples are exact.
const LN_2: [f32; 2] = [0.693_359_4, -2.121_944_4e-4];

/// The bound beyond which erf is 1 in float32. Up to it, erf is `x` times the ratio of these two
/// polynomials in `x * x`, which are fitted for the least relative error.
const ERF_BOUND: f32 = 3.9;
const ERF_NUMERATOR: [f32; 6] = [
    std::f32::consts::FRAC_2_SQRT_PI,
    0.189_668_63,
    0.052_668_322,
    0.003_738_424,
    2.850_641e-4,
    2.066_461e-6,
];
const ERF_DENOMINATOR: [f32; 6] = [
    1.0,
    0.501_422_2,
    0.113_819_7,
    0.014_914_432,
    0.001_157_395_4,
    3.826_999_5e-5,
];

/// Clamps `x` to the range. NaN stays NaN.
#[inline(always)]
pub fn clamp(x: f32, min: f32, max: f32) -> f32 {
    let raised = if x < min { min } else { x };
    if raised > max { max } else { raised }
}

/// Returns `x * factor + addend`, fused only where that is one instruction.
#[inline(always)]
fn multiply_add<V: Vector>(x: f32, factor: f32, addend: f32) -> f32 {
    if V::HAS_FMA {
        x.mul_add(factor, addend)
    } else {
        x * factor + addend
    }
}

/// Evaluates a polynomial whose coefficients start with the constant one.
#[inline(always)]
fn polynomial<V: Vector, const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    let mut sum = coefficients[N - 1];
    for index in (0..N - 1).rev() {
        sum = multiply_add::<V>(sum, x, coefficients[index]);
    }
    sum
}

/// Returns the exponential, within two units in the last place. Results that would be subnormal are
/// 0, as those are slow to compute with.
#[inline(always)]
pub fn exp<V: Vector>(x: f32) -> f32 {
    let bounded = clamp(x, -87.0, 89.0);
    let shifted = multiply_add::<V>(bounded, std::f32::consts::LOG2_E, ROUNDER);
    let whole = shifted - ROUNDER;
    let power = shifted.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
    let rest = multiply_add::<V>(whole, -LN_2[1], multiply_add::<V>(whole, -LN_2[0], bounded));
    let series = polynomial::<V, _>(
        rest,
        [
            1.0,
            1.0,
            0.5,
            1.0 / 6.0,
            1.0 / 24.0,
            1.0 / 120.0,
            1.0 / 720.0,
            1.0 / 5040.0,
        ],
    );
    // In two halves, as 2 to the power of 128 is no float.
    let two_to = |power: i32| f32::from_bits((power.wrapping_add(127) as u32) << 23);
    let result = series * two_to(power >> 1) * two_to(power - (power >> 1));
    if x < -87.0 { 0.0 } else { result }
}

/// Returns `1 / (1 + exp(-x))`.
#[inline(always)]
pub fn sigmoid<V: Vector>(x: f32) -> f32 {
    1.0 / (1.0 + exp::<V>(-x))
}

/// Returns the hyperbolic tangent. Taylor's series serves near 0, where the form with `exp` loses
/// its digits.
#[inline(always)]
pub fn tanh<V: Vector>(x: f32) -> f32 {
    let near = x * polynomial::<V, _>(
        x * x,
        [1.0, -1.0 / 3.0, 2.0 / 15.0, -17.0 / 315.0, 62.0 / 2835.0],
    );
    let far = (1.0 - 2.0 / (exp::<V>(2.0 * x.abs()) + 1.0)).copysign(x);
    if x.abs() < 0.3 { near } else { far }
}

/// Returns the error function.
#[inline(always)]
pub fn erf<V: Vector>(x: f32) -> f32 {
    let ratio =
        x * polynomial::<V, _>(x * x, ERF_NUMERATOR) / polynomial::<V, _>(x * x, ERF_DENOMINATOR);
    if x.abs() > ERF_BOUND {
        1.0_f32.copysign(x)
    } else {
        clamp(ratio, -1.0, 1.0)
    }
}

/// Rounds to the nearest value of the format, with ties to even.
#[inline(always)]
pub fn narrow(x: f32, format: FloatFormat) -> f32 {
    let dropped = 23 - format.mantissa_bits;
    let magnitude = x.abs().to_bits();
    let normal =
        (magnitude + (1 << (dropped - 1)) - 1 + (magnitude >> dropped & 1)) >> dropped << dropped;
    // Subnormal values lie on a fixed grid, which adding a large enough power of two rounds to.
    let grid = f32::from_bits(format.min_normal + (dropped << 23));
    let rounded = if magnitude < format.min_normal {
        (x.abs() + grid - grid).to_bits()
    } else {
        normal
    };
    let beyond = if format.saturates {
        format.max
    } else {
        f32::INFINITY.to_bits()
    };
    if x.is_nan() {
        x
    } else {
        f32::from_bits(if rounded > format.max {
            beyond
        } else {
            rounded
        })
        .copysign(x)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn functions_are_close_to_their_double_precision_forms() {
        check::<crate::simd::portable::Portable>();
        #[cfg(target_arch = "x86_64")]
        check::<crate::simd::avx2::Avx2>();
    }

    fn check<V: Vector>() {
        let exp = exp::<V>;
        let tanh = tanh::<V>;
        let erf = erf::<V>;
        let sigmoid = sigmoid::<V>;
        let series_erf = |x: f64| {
            let mut sum = 0.0;
            let mut term = x;
            for n in 0..200 {
                sum += term;
                term = term * 2.0 * x * x / f64::from(2 * n + 3);
            }
            sum * (-x * x).exp() * std::f64::consts::FRAC_2_SQRT_PI
        };
        for x in (-8600..8800).map(|at| at as f32 * 0.01003) {
            let relative_error =
                |ours: f32, exact: f64| (f64::from(ours) - exact).abs() / exact.abs().max(1e-300);
            assert!(relative_error(exp(x), f64::from(x).exp()) < 3e-7, "exp {x}");
            assert!(
                relative_error(tanh(x / 20.0), f64::from(x / 20.0).tanh()) < 1e-6,
                "tanh {x}"
            );
            assert!(
                relative_error(erf(x / 20.0), series_erf(f64::from(x / 20.0))) < 6e-7,
                "erf {x}"
            );
        }
        assert_eq!(
            [f32::NEG_INFINITY, 89.0, f32::INFINITY].map(exp),
            [0.0, f32::INFINITY, f32::INFINITY]
        );
        assert_eq!([tanh(f32::INFINITY), erf(f32::NEG_INFINITY)], [1.0, -1.0]);
        assert!(
            [exp, tanh, erf, sigmoid]
                .iter()
                .all(|function| function(f32::NAN).is_nan())
        );
    }
}
