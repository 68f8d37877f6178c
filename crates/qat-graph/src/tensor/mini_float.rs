//! The four float8 formats.

use super::DType;

/// The layout of a float8 type.
#[derive(Clone, Copy, Debug)]
pub struct MiniFloat {
    pub mantissa_bits: i32,
    bias: i32,
    /// The code of the greatest finite value. Codes up to it are in increasing order.
    max_code: u8,
    /// The code of negative zero means NaN instead.
    unsigned_zero: bool,
}

const SIGN: u8 = 0x80;

impl MiniFloat {
    pub(super) fn of(dtype: DType) -> Option<Self> {
        let (mantissa_bits, bias, max_code, unsigned_zero) = match dtype {
            DType::Float8E4M3FN => (3, 7, 0x7e, false),
            DType::Float8E4M3FNUZ => (3, 8, 0x7f, true),
            DType::Float8E5M2 => (2, 15, 0x7b, false),
            DType::Float8E5M2FNUZ => (2, 16, 0x7f, true),
            _ => return None,
        };
        Some(Self { mantissa_bits, bias, max_code, unsigned_zero })
    }

    pub fn max(self) -> f32 {
        self.decode(self.max_code)
    }

    pub fn min_normal(self) -> f32 {
        2f32.powi(1 - self.bias)
    }

    /// The nearest value of the format, ties to even, saturating. NaN stays NaN.
    pub fn round(self, value: f32) -> f32 {
        let value = value.clamp(-self.max(), self.max());
        let binade = f32::from_bits(value.to_bits() & 0x7f80_0000).max(self.min_normal());
        let step = binade * 2f32.powi(-self.mantissa_bits);
        (value / step).round_ties_even() * step
    }

    pub(super) fn decode(self, code: u8) -> f32 {
        let magnitude = code & !SIGN;
        let (exponent, mantissa) = (i32::from(magnitude) >> self.mantissa_bits, self.mantissa(magnitude));
        let value = if self.unsigned_zero && code == SIGN {
            f32::NAN
        } else if magnitude > self.max_code {
            if mantissa == 0 { f32::INFINITY } else { f32::NAN }
        } else {
            let leading = i32::from(exponent > 0) << self.mantissa_bits;
            (leading + mantissa) as f32 * 2f32.powi(exponent.max(1) - self.bias - self.mantissa_bits)
        };
        if code & SIGN == 0 { value } else { -value }
    }

    pub(super) fn encode(self, value: f32) -> u8 {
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
    use super::*;

    #[test]
    fn formats_have_their_documented_maxima_and_every_finite_code_survives() {
        for (dtype, max) in [
            (DType::Float8E4M3FN, 448.0),
            (DType::Float8E4M3FNUZ, 240.0),
            (DType::Float8E5M2, 57344.0),
            (DType::Float8E5M2FNUZ, 57344.0),
        ] {
            let format = MiniFloat::of(dtype).unwrap();
            assert_eq!(format.max(), max);
            for code in (0..=255).filter(|&code| format.decode(code).is_finite()) {
                assert_eq!(format.encode(format.decode(code)), code, "{dtype}");
            }
            assert!(format.decode(format.encode(f32::NAN)).is_nan());
        }
    }

    #[test]
    fn rounding_ties_to_even_and_saturates() {
        let format = MiniFloat::of(DType::Float8E4M3FN).unwrap();
        assert_eq!([17.0, 19.0, -1e9, 0.0009].map(|x| format.round(x)), [16.0, 20.0, -448.0, 0.0]);
    }
}
