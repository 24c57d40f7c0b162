//! Lateral inhibition on a block of scores. `nbs/10_synapses/01_release/01_equations.ipynb` has the equations.

use crate::kernels::attention::Block;
use crate::kernels::math::{sigmoid, softplus};
use crate::kernels::vector::{LANES, Vector, load, row, row_mut, splat, store};
use fearless_simd::{Level, dispatch, prelude::*};
use ndarray::{ArrayView2, ArrayViewMut2};

#[derive(Clone, Copy)]
pub struct Lateral {
    pub gain: f32,
    /// 0 for no inhibition.
    pub radius: usize,
}

impl Lateral {
    /// The gain over the number of neighbours, for the `i`th vector of a row of `length` keys.
    #[inline(always)]
    fn share<S: Simd>(self, simd: S, length: usize, i: usize) -> Vector<S> {
        let (place, radius) =
            (Vector::from_fn(simd, |lane| lane as f32) + (i * LANES) as f32, self.radius as f32);
        splat(simd, self.gain) / (place.min(radius) + (-place + (length as f32 - 1.0)).min(radius)).max(1.0)
    }

    /// Makes `padded` a row of zeros, and returns its middle.
    #[inline(always)]
    fn padding(self, padded: &mut Vec<f32>, length: usize) -> &mut [f32] {
        padded.clear();
        padded.resize(length + 2 * self.radius + LANES, 0.0);
        &mut padded[self.radius..][..length]
    }

    #[inline(always)]
    fn neighbours<S: Simd>(self, simd: S, padded: &[f32], i: usize) -> Vector<S> {
        let mut sum = splat(simd, 0.0);
        for offset in 0..self.radius {
            sum += load(simd, &padded[offset..], i) + load(simd, &padded[self.radius + 1 + offset..], i);
        }
        sum
    }

    pub fn inhibit(self, block: &Block, scores: &mut ArrayViewMut2<f32>) {
        dispatch!(Level::new(), simd => {
            let mut padded = Vec::new();
            for (query, scores) in block.queries.clone().zip(scores.rows_mut()) {
                let scores = &mut row_mut(scores)[block.columns(query)];
                let (drives, vectors) = (self.padding(&mut padded, scores.len()), scores.len().div_ceil(LANES));
                for i in 0..vectors {
                    store(softplus(load(simd, scores, i)).0, drives, i);
                }
                for i in 0..vectors {
                    let inhibition = self.neighbours(simd, &padded, i) * self.share(simd, scores.len(), i);
                    store(load(simd, scores, i) - inhibition, scores, i);
                }
            }
        });
    }

    /// Turns the gradients of the inhibited scores into those of the `raw` ones.
    pub fn inhibit_backward(self, block: &Block, raw: ArrayView2<f32>, grads: &mut ArrayViewMut2<f32>) {
        dispatch!(Level::new(), simd => {
            let mut padded = Vec::new();
            for ((query, raw), grads) in block.queries.clone().zip(raw.rows()).zip(grads.rows_mut()) {
                let (raw, grads) = (&row(raw)[block.columns(query)], &mut row_mut(grads)[block.columns(query)]);
                let (spread, vectors) = (self.padding(&mut padded, raw.len()), raw.len().div_ceil(LANES));
                for i in 0..vectors {
                    store(load(simd, grads, i) * self.share(simd, raw.len(), i), spread, i);
                }
                for i in 0..vectors {
                    let through_others = self.neighbours(simd, &padded, i) * sigmoid(load(simd, raw, i));
                    store(load(simd, grads, i) - through_others, grads, i);
                }
            }
        });
    }
}
