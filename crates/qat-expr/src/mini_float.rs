//! The four float8 formats.

/// The sign bit of a float8 code.
const SIGN: u8 = 0x80;

/// The layout of a float8 type, with its conversions to and from float32.
#[derive(Clone, Copy, Debug)]
pub struct MiniFloat {
    /// The number of stored mantissa bits.
    pub mantissa_bits: i32,
    /// The exponent's bias.
    bias: i32,
    /// The code of the greatest finite value. Codes up to it are in increasing order.
    max_code: u8,
    /// Whether the code of negative zero means NaN instead.
    unsigned_zero: bool,
}

impl MiniFloat {
    pub(crate) const E4M3FN: Self = Self {
        mantissa_bits: 3,
        bias: 7,
        max_code: 0x7e,
        unsigned_zero: false,
    };
    pub(crate) const E4M3FNUZ: Self = Self {
        mantissa_bits: 3,
        bias: 8,
        max_code: 0x7f,
        unsigned_zero: true,
    };
    pub(crate) const E5M2: Self = Self {
        mantissa_bits: 2,
        bias: 15,
        max_code: 0x7b,
        unsigned_zero: false,
    };
    pub(crate) const E5M2FNUZ: Self = Self {
        mantissa_bits: 2,
        bias: 16,
        max_code: 0x7f,
        unsigned_zero: true,
    };

    /// Returns the greatest finite value.
    #[inline]
    pub fn max(self) -> f32 {
        self.decode(self.max_code)
    }

    /// Returns the least positive normal value.
    #[inline]
    pub fn min_normal(self) -> f32 {
        2f32.powi(1 - self.bias)
    }

    /// Rounds to the nearest value of the format, with ties to even, and saturates. NaN stays NaN.
    #[inline]
    pub fn round(self, value: f32) -> f32 {
        let value = value.clamp(-self.max(), self.max());
        // The exponent bits alone give the power of two at or below the magnitude.
        let binade = f32::from_bits(value.to_bits() & 0x7f80_0000).max(self.min_normal());
        let step = binade * 2f32.powi(-self.mantissa_bits);
        (value / step).round_ties_even() * step
    }

    /// Returns the value that a stored byte stands for.
    #[inline]
    pub fn decode(self, code: u8) -> f32 {
        let magnitude = code & !SIGN;
        let exponent = i32::from(magnitude) >> self.mantissa_bits;
        let mantissa = self.mantissa(magnitude);
        let value = if self.unsigned_zero && code == SIGN {
            f32::NAN
        } else if magnitude > self.max_code {
            if mantissa == 0 {
                f32::INFINITY
            } else {
                f32::NAN
            }
        } else {
            let leading = i32::from(exponent > 0) << self.mantissa_bits;
            (leading + mantissa) as f32
                * 2f32.powi(exponent.max(1) - self.bias - self.mantissa_bits)
        };
        if code & SIGN == 0 { value } else { -value }
    }

    /// Rounds a value as [`MiniFloat::round`] does, and returns the byte that stores it.
    #[inline]
    pub fn encode(self, value: f32) -> u8 {
        if value.is_nan() {
            return if self.unsigned_zero { SIGN } else { !SIGN };
        }
        let magnitude = self.round(value).abs();
        let code = if magnitude < self.min_normal() {
            (magnitude / self.min_normal() * 2f32.powi(self.mantissa_bits)) as u8
        } else {
            let rebias = ((127 - self.bias) as u32) << self.mantissa_bits;
            ((magnitude.to_bits() >> (23 - self.mantissa_bits)) - rebias) as u8
        };
        let negative = value.is_sign_negative() && !(self.unsigned_zero && code == 0);
        if negative { code | SIGN } else { code }
    }

    fn mantissa(self, code: u8) -> i32 {
        i32::from(code) & ((1 << self.mantissa_bits) - 1)
    }
}

#[cfg(test)]
mod tests {
    use crate::dtype::DType;

    #[test]
    fn formats_have_their_documented_maxima_and_every_finite_code_survives() {
        for (dtype, max) in [
            (DType::Float8E4M3FN, 448.0),
            (DType::Float8E4M3FNUZ, 240.0),
            (DType::Float8E5M2, 57344.0),
            (DType::Float8E5M2FNUZ, 57344.0),
        ] {
            let format = dtype.mini_float().unwrap();
            assert_eq!(format.max(), max);
            for code in (0..=255).filter(|&code| format.decode(code).is_finite()) {
                assert_eq!(format.encode(format.decode(code)), code, "{dtype}");
            }
            assert!(format.decode(format.encode(f32::NAN)).is_nan());
        }
    }

    #[test]
    fn rounding_ties_to_even_and_saturates() {
        let format = DType::Float8E4M3FN.mini_float().unwrap();
        assert_eq!(
            [17.0, 19.0, -1e9, 0.0009].map(|x| format.round(x)),
            [16.0, 20.0, -448.0, 0.0]
        );
    }
}
