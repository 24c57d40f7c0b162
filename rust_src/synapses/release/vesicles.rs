//! Random release: how many of a few vesicles go, and the gradient that each estimator gives that number.

use crate::kernels::dropout::draw;
use crate::kernels::math::{ln, sigmoid};
use crate::kernels::vector::{Vector, splat};
use fearless_simd::{prelude::*, u32x16};

#[derive(Clone, Copy)]
pub enum Estimator {
    StraightThrough,
    Gumbel,
    Normal,
}

#[derive(Clone, Copy)]
pub struct Vesicles {
    pub estimator: Estimator,
    pub count: usize,
    pub temperature: f32,
    /// Keeps the slope finite at probabilities of 0 and 1.
    pub guard: f32,
}

/// The `index`th number in (0, 1) for each of the keys from `first` on.
#[inline(always)]
fn uniform<S: Simd>(row_key: u32x16<S>, first: usize, index: usize) -> Vector<S> {
    let bits = draw(row_key, first + ((index + 1) << 24)) >> 1;
    Vector::from_bits(bits | 1f32.to_bits()) - (1.0 - f32::EPSILON / 2.0)
}

impl Vesicles {
    /// The share of the vesicles that is released with `probability` each. With `SLOPE`, also its slope.
    #[inline(always)]
    pub fn draw<S: Simd, const SLOPE: bool>(
        self,
        probability: Vector<S>,
        row_key: u32x16<S>,
        first: usize,
    ) -> (Vector<S>, Vector<S>) {
        let (zero, one) = (splat(probability.simd, 0.0), splat(probability.simd, 1.0));
        let each = 1.0 / self.count as f32;
        if let Estimator::Normal = self.estimator {
            let mut normal = zero - 6.0;
            for index in 0..12 {
                normal += uniform(row_key, first, index);
            }
            let spread = (probability * (one - probability)).mul_add(each, self.guard).sqrt();
            let share = spread.mul_add(normal, probability);
            let slope = normal * probability.mul_add(-each, each / 2.0) / spread + 1.0;
            return (share.max(0.0).min(1.0), (share.simd_lt(0.0) | share.simd_gt(1.0)).select(zero, slope));
        }
        let relaxed = SLOPE && matches!(self.estimator, Estimator::Gumbel);
        let (yes, no) = (probability + self.guard, one - probability + self.guard);
        let (mut released, mut bends) = (zero, zero);
        for index in 0..self.count {
            let uniform = uniform(row_key, first, index);
            released += uniform.simd_lt(probability).select(one, zero);
            if relaxed {
                let soft = sigmoid(ln(yes * (one - uniform) / (no * uniform)) / self.temperature);
                bends += soft * (one - soft);
            }
        }
        let slope = if relaxed { bends * (yes + no) / (yes * no) * (each / self.temperature) } else { one };
        (released * each, slope)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::dropout::Dropout;
    use fearless_simd::{Level, dispatch};

    #[test]
    fn a_draw_has_the_binomial_mean_and_variance() {
        let vesicles =
            Vesicles { estimator: Estimator::StraightThrough, count: 8, temperature: 1.0, guard: 0.0 };
        let shares: Vec<f32> = dispatch!(Level::new(), simd => (0..4000)
            .map(|row| Dropout { probability: 0.0, seed: 1 }.row_key(simd, row))
            .flat_map(|key| vesicles.draw::<_, false>(splat(simd, 0.3), key, 0).0.to_array())
            .collect());
        let mean_of = |f: fn(&f32) -> f32| shares.iter().map(f).sum::<f32>() / shares.len() as f32;
        assert!((mean_of(|share| *share) - 0.3).abs() < 0.003);
        assert!((mean_of(|share| (share - 0.3).powi(2)) - 0.3 * 0.7 / 8.0).abs() < 0.001);
    }
}
