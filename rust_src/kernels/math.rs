//! Elementary functions as polynomials, because calls to libm do not vectorise. NaN in gives NaN out.

use crate::kernels::vector::{Vector, splat};
use fearless_simd::prelude::*;
use std::f32::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E};

/// Horner's rule; the highest power comes first.
#[inline(always)]
fn polynomial<S: Simd, const N: usize>(x: Vector<S>, coefficients: [f32; N]) -> Vector<S> {
    let mut sum = splat(x.simd, coefficients[0]);
    for coefficient in &coefficients[1..] {
        sum = sum.mul_add(x, *coefficient);
    }
    sum
}

/// `exp(x)` and `exp(x) - 1` for `x <= 0`, each to float32 precision. Below -88 the first is exactly 0.
#[inline(always)]
pub fn exp_and_expm1<S: Simd>(x: Vector<S>) -> (Vector<S>, Vector<S>) {
    // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits, here with the exponent's bias.
    const SHIFTER: f32 = 12_582_912.0 + 127.0;
    // ln 2 in two parts; the first is short enough that its product with the exponent is exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = -2.121_944_4e-4;
    let x = x.simd_lt(-88.0).select(splat(x.simd, -88.0), x);
    let shifted = x.mul_add(LOG2_E, SHIFTER);
    let exponent = shifted - SHIFTER;
    let rest = exponent.mul_add(-LN_2_LOW, exponent.mul_add(-LN_2_HIGH, x));
    // Chebyshev's interpolant of (exp(r) - 1 - r) / r^2, for |r| up to ln(2) / 2.
    let series = polynomial(rest, [0.0013926176, 0.008363173, 0.041666556, 0.16666578, 0.5]);
    let rest_expm1 = (rest * rest).mul_add(series, rest);
    let scale = Vector::from_bits(shifted.to_bits() << 23);
    (scale.mul_add(rest_expm1, scale), scale.mul_add(rest_expm1, scale - 1.0))
}

/// `sigmoid(x)`, given `tail = exp(-|x|)`.
#[inline(always)]
fn sigmoid_from<S: Simd>(x: Vector<S>, tail: Vector<S>) -> Vector<S> {
    x.simd_lt(0.0).select(tail, splat(x.simd, 1.0)) / (tail + 1.0)
}

#[inline(always)]
pub fn sigmoid<S: Simd>(x: Vector<S>) -> Vector<S> {
    sigmoid_from(x, exp_and_expm1(-x.abs()).0)
}

#[inline(always)]
pub fn tanh<S: Simd>(x: Vector<S>) -> Vector<S> {
    let (_, expm1) = exp_and_expm1(x.abs() * -2.0);
    (expm1 / (expm1 + 2.0)).copysign(x)
}

/// `2 atanh(z) / z`, for `|z|` up to 1/3.
#[inline(always)]
fn atanh_series<S: Simd>(z: Vector<S>) -> Vector<S> {
    polynomial(z * z, [2. / 13., 2. / 11., 2. / 9., 2. / 7., 2. / 5., 2. / 3., 2.])
}

/// The natural logarithm of a positive, normal number.
#[inline(always)]
pub fn ln<S: Simd>(x: Vector<S>) -> Vector<S> {
    // The exponent is chosen so that the mantissa lies between 1/sqrt(2) and sqrt(2).
    let biased = (x.to_bits() + (1f32.to_bits() - FRAC_1_SQRT_2.to_bits())) >> 23;
    let mantissa = Vector::from_bits(x.to_bits() - (biased << 23) + 1f32.to_bits());
    let exponent = Vector::from_bits(biased | 8_388_608f32.to_bits()) - (8_388_608.0 + 127.0);
    let z = (mantissa - 1.0) / (mantissa + 1.0);
    z.mul_add(atanh_series(z), x.mul_add(0.0, exponent * LN_2))
}

/// `ln(1 + exp(x))` and its slope.
#[inline(always)]
pub fn softplus<S: Simd>(x: Vector<S>) -> (Vector<S>, Vector<S>) {
    let (tail, _) = exp_and_expm1(-x.abs());
    // ln(1 + tail) = 2 atanh(z), and z is at most 1/3.
    let z = tail / (tail + 2.0);
    (z.mul_add(atanh_series(z), x.max(0.0)), sigmoid_from(x, tail))
}

/// The erf form of GELU and its slope, by Abramowitz and Stegun's formula 7.1.26.
#[inline(always)]
pub fn gelu<S: Simd>(x: Vector<S>) -> (Vector<S>, Vector<S>) {
    const FRAC_1_SQRT_2PI: f32 = 0.398_942_3;
    let (bell, _) = exp_and_expm1(x * x * -0.5);
    let t = splat(x.simd, 1.0) / x.abs().mul_add(0.327_591_1 * FRAC_1_SQRT_2, 1.0);
    let series = polynomial(t, [1.061_405_4, -1.453_152, 1.421_413_8, -0.284_496_72, 0.254_829_6]);
    let tail = series * t * bell * 0.5;
    let cdf = x.simd_lt(0.0).select(tail, -tail + 1.0);
    (x * cdf, (x * bell).mul_add(FRAC_1_SQRT_2PI, cdf))
}

#[cfg(test)]
mod tests {
    use super::*;
    use fearless_simd::{Level, dispatch};

    /// exp(-|x|), expm1(-|x|), sigmoid, tanh, softplus and its slope, on this processor and on the oldest.
    fn ours(x: f32) -> [[f32; 6]; 2] {
        [Level::new(), Level::baseline()].map(|level| {
            dispatch!(level, simd => {
                let x = splat(simd, x);
                let ((exp, expm1), (soft, slope)) = (exp_and_expm1(-x.abs()), softplus(x));
                [exp[0], expm1[0], sigmoid(x)[0], tanh(x)[0], soft[0], slope[0]]
            })
        })
    }

    #[test]
    fn agrees_with_float64_from_tiny_to_large() {
        for magnitude in (-400..=38).map(|i| 10f32.powf(i as f32 / 20.0)) {
            for input in [magnitude, -magnitude] {
                let x = f64::from(input);
                let (down, logistic) = (-x.abs(), 1.0 / (1.0 + (-x).exp()));
                let exact = [down.exp(), down.exp_m1(), logistic, x.tanh(), x.exp().ln_1p(), logistic];
                for (got, want) in ours(input).into_iter().flat_map(|values| values.into_iter().zip(exact)) {
                    assert!((f64::from(got) / want - 1.0).abs() < 5e-7, "at {x}: {got} is not {want}");
                }
            }
        }
    }

    #[test]
    fn the_logarithm_agrees_with_float64() {
        let ours = |x: f32| dispatch!(Level::new(), simd => ln(splat(simd, x))[0]);
        for x in (-600..=600).map(|i| 10f32.powf(i as f32 / 20.0 + 0.01)) {
            assert!((f64::from(ours(x)) / f64::from(x).ln() - 1.0).abs() < 5e-7, "at {x}");
        }
        assert!(ours(f32::NAN).is_nan());
    }

    #[test]
    fn keeps_nan_and_saturates() {
        assert!(ours(f32::NAN).as_flattened().iter().all(|value| value.is_nan()));
        assert_eq!(ours(f32::NEG_INFINITY), [[0.0, -1.0, 0.0, -1.0, 0.0, 0.0]; 2]);
    }

    #[test]
    fn gelu_matches_the_normal_table() {
        for (x, cdf, density) in [(1.0, 0.841_344_7, 0.241_970_7), (-2.0, 0.022_750_13, 0.053_990_97)] {
            let (value, slope) = dispatch!(Level::new(), simd => {
                let (value, slope) = gelu(splat(simd, x));
                (value[0], slope[0])
            });
            assert!((value - x * cdf).abs() < 5e-7 && (slope - cdf - x * density).abs() < 5e-7);
        }
    }
}
