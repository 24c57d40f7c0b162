//! The step between attention's two matrix products: a causal, windowed softmax with dropout, in place.

use crate::dropout::Dropout;
use crate::math::exp_and_expm1;
use crate::parallel::{Tiling, for_each};
use crate::vector::{Element, LANES, Vector, load, row_mut, splat, store};
use fearless_simd::{Level, dispatch, prelude::*};
use ndarray::{ArrayView2, ArrayViewMut3};
use std::ops::Range;

/// What each query sees. Queries are the last of the keys, and each sees `reach` keys before itself.
#[derive(Clone, Copy)]
pub struct Sight<'a> {
    /// (batch * heads, queries)
    pub reach: ArrayView2<'a, i64>,
    pub dropout: Dropout,
}

impl Sight<'_> {
    fn keys(&self, head: usize, query: usize, keys: usize) -> Range<usize> {
        let end = keys - self.reach.ncols() + query + 1;
        (end - 1).saturating_sub(self.reach[[head, query]] as usize)..end
    }
}

/// Zeroes what a query does not see, and returns the rest.
#[inline(always)]
fn visible(row: &mut [f32], keys: Range<usize>) -> &mut [f32] {
    row[..keys.start].fill(0.0);
    row[keys.end..].fill(0.0);
    &mut row[keys]
}

/// Puts the softmax of `scores` in `weights`, whose lanes past the end are 0. Returns what `normalise` does.
#[inline(always)]
pub fn softmax<S: Simd, T: Element>(simd: S, scores: &[T], weights: &mut Vec<Vector<S>>) -> f32 {
    let (lanes, lowest) = (Vector::from_fn(simd, |lane| lane as f32), splat(simd, f32::NEG_INFINITY));
    weights.clear();
    for i in 0..scores.len().div_ceil(LANES) {
        weights.push(lanes.simd_lt((scores.len() - i * LANES) as f32).select(load(simd, scores, i), lowest));
    }
    normalise(simd, weights)
}

/// Turns logits into their softmax, and returns the log of its denominator.
#[inline(always)]
pub fn normalise<S: Simd>(simd: S, weights: &mut [Vector<S>]) -> f32 {
    let (mut top, mut sum) = (splat(simd, f32::NEG_INFINITY), splat(simd, 0.0));
    for logit in weights.iter() {
        top = top.max(*logit);
    }
    let top = top.reduce_max();
    for weight in weights.iter_mut() {
        *weight = exp_and_expm1(*weight - top).0;
        sum += *weight;
    }
    let scale = 1.0 / sum.reduce_sum();
    for weight in weights.iter_mut() {
        *weight *= scale;
    }
    top - scale.ln()
}

/// Turns `scores` (batch * heads, queries, keys) into attention weights after dropout.
pub fn forward(sight: Sight, scores: ArrayViewMut3<f32>, threads: usize) {
    let (_, queries, keys) = scores.dim();
    let threads = Tiling::new(scores.dim(), usize::MAX, threads).threads;
    for_each(threads, scores.into_outer_iter_mut().enumerate(), |(head, mut scores)| {
        dispatch!(Level::new(), simd => {
            let mut weights = Vec::new();
            for query in 0..queries {
                let scores = visible(row_mut(scores.row_mut(query)), sight.keys(head, query, keys));
                let key = sight.dropout.row_key(simd, head * queries + query);
                softmax(simd, scores, &mut weights);
                for (i, weight) in weights.iter().enumerate() {
                    store(sight.dropout.apply(*weight, key, i * LANES), scores, i);
                }
            }
        });
    });
}

/// Does to `scores` what `forward` does, and turns `grads` from the weights' gradient into the scores'.
pub fn backward(sight: Sight, scores: ArrayViewMut3<f32>, grads: ArrayViewMut3<f32>, threads: usize) {
    let (_, queries, keys) = scores.dim();
    let threads = Tiling::new(scores.dim(), usize::MAX, threads).threads;
    let heads = scores.into_outer_iter_mut().zip(grads.into_outer_iter_mut()).enumerate();
    for_each(threads, heads, |(head, (mut scores, mut grads))| {
        dispatch!(Level::new(), simd => {
            let (mut weights, mut products) = (Vec::new(), Vec::new());
            for query in 0..queries {
                let scores = visible(row_mut(scores.row_mut(query)), sight.keys(head, query, keys));
                let grads = visible(row_mut(grads.row_mut(query)), sight.keys(head, query, keys));
                let (key, mut sum) = (sight.dropout.row_key(simd, head * queries + query), splat(simd, 0.0));
                softmax(simd, scores, &mut weights);
                products.clear();
                for (i, weight) in weights.iter().enumerate() {
                    let dropped = sight.dropout.apply(*weight, key, i * LANES);
                    store(dropped, scores, i);
                    products.push(dropped * load(simd, grads, i));
                    sum += products[i];
                }
                let mean = sum.reduce_sum();
                for (i, (weight, product)) in weights.iter().zip(&products).enumerate() {
                    store(weight.mul_add(-mean, *product), grads, i);
                }
            }
        });
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use ndarray::{Array3, array};

    #[test]
    fn equal_scores_share_the_visible_keys_and_the_gradient_sums_to_zero() {
        let reach = array![[9, 1]];
        let sight = Sight { reach: reach.view(), dropout: Dropout { probability: 0.0, seed: 0 } };
        let (mut scores, mut grads) = (Array3::from_elem((1, 2, 5), -7.0), Array3::zeros((1, 2, 5)));
        grads[[0, 1, 4]] = 1.0;
        backward(sight, scores.view_mut(), grads.view_mut(), 1);
        assert_eq!(scores, array![[[0.25, 0.25, 0.25, 0.25, 0.0], [0.0, 0.0, 0.0, 0.5, 0.5]]]);
        assert_eq!(grads, array![[[0.0, 0.0, 0.0, 0.0, 0.0], [0.0, 0.0, 0.0, -0.25, 0.25]]]);
    }
}
