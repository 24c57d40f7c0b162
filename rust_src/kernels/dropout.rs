//! Dropout whose mask is a hash of (seed, row, channel), so that backward redraws it and nothing is stored.

use crate::kernels::parallel::for_rows;
use crate::kernels::vector::{Element, LANES, Vector, load, row, row_mut, splat, store};
use fearless_simd::{Level, dispatch, prelude::*, u32x16};
use ndarray::{ArrayView2, ArrayViewMut2};
use std::ops::{BitXor, Mul, Shr};

/// The finaliser of MurmurHash3, on one number or on a vector of them.
#[inline(always)]
fn scramble<T>(x: T) -> T
where
    T: Copy + BitXor<Output = T> + Shr<u32, Output = T> + Mul<u32, Output = T>,
{
    let x = (x ^ (x >> 16)) * 0x85EB_CA6B;
    let x = (x ^ (x >> 13)) * 0xC2B2_AE35;
    x ^ (x >> 16)
}

/// 24 random bits for each of a row's channels from `first` on.
#[inline(always)]
pub fn draw<S: Simd>(row_key: u32x16<S>, first: usize) -> u32x16<S> {
    let channel = u32x16::from_fn(row_key.simd, |lane| lane as u32) + first as u32;
    scramble(row_key + channel * 0x9E37_79B9) >> 8
}

#[derive(Clone, Copy)]
pub struct Dropout {
    pub probability: f32,
    pub seed: u64,
}

impl Dropout {
    /// What all channels of a row share.
    #[inline(always)]
    pub fn row_key<S: Simd>(self, simd: S, row: usize) -> u32x16<S> {
        let (low, high) = (self.seed as u32, (self.seed >> 32) as u32);
        scramble(scramble(u32x16::splat(simd, row as u32 ^ low)) + high)
    }

    /// `values`, the channels from `first` on, each zeroed or scaled up.
    #[inline(always)]
    pub fn apply<S: Simd>(self, values: Vector<S>, row_key: u32x16<S>, first: usize) -> Vector<S> {
        if self.probability == 0.0 {
            return values;
        }
        let simd = values.simd;
        let dropped = draw(row_key, first).simd_lt((self.probability * 16_777_216.0) as u32);
        values * dropped.select(splat(simd, 0.0), splat(simd, 1.0 / (1.0 - self.probability)))
    }
}

/// Dropout on (rows, channels). It is linear, so the same call on a gradient is its backward pass.
pub fn apply<T: Element>(input: ArrayView2<T>, dropout: Dropout, output: ArrayViewMut2<T>, threads: usize) {
    for_rows(threads, output, std::iter::repeat(()), |rows, mut output, ()| {
        dispatch!(Level::new(), simd => {
            for (index, output) in rows.zip(output.rows_mut()) {
                let (key, input, output) = (dropout.row_key(simd, index), row(input.row(index)), row_mut(output));
                for i in 0..input.len().div_ceil(LANES) {
                    store(dropout.apply(load(simd, input, i), key, i * LANES), output, i);
                }
            }
        });
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use ndarray::Array2;

    fn mask(seed: u64) -> Array2<f32> {
        let mut output = Array2::zeros((500, 203));
        apply(Array2::ones((500, 203)).view(), Dropout { probability: 0.25, seed }, output.view_mut(), 2);
        output
    }

    #[test]
    fn masks_keep_the_mean_repeat_by_seed_and_are_independent_between_seeds() {
        assert!((mask(1).mean().unwrap() - 1.0).abs() < 0.01);
        assert_eq!(mask(1), mask(1));
        assert!(((mask(1) * mask(2)).mean().unwrap() - 1.0).abs() < 0.01);
    }
}
