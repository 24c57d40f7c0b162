//! The step between attention's two matrix products: a causal, windowed softmax with dropout, in place.

use crate::kernels::attention::Block;
use crate::kernels::math::exp_and_expm1;
use crate::kernels::vector::{Element, LANES, Vector, load, row_mut, splat, store};
use fearless_simd::{Level, dispatch, prelude::*};
use ndarray::ArrayViewMut2;
use std::ops::Range;

/// Zeroes what a query does not see, and returns the rest.
#[inline(always)]
pub fn visible(row: &mut [f32], keys: Range<usize>) -> &mut [f32] {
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

/// Turns a block of scores into attention weights after dropout.
pub fn forward(block: &Block, _: &mut (), mut scores: ArrayViewMut2<f32>, normaliser: &mut [f32]) {
    dispatch!(Level::new(), simd => {
        let mut weights = Vec::new();
        for ((query, scores), normaliser) in block.queries.clone().zip(scores.rows_mut()).zip(normaliser) {
            let (columns, key) = (block.columns(query), block.row_key(simd, query));
            let (first, scores) = (block.keys.start + columns.start, visible(row_mut(scores), columns));
            *normaliser = softmax(simd, scores, &mut weights);
            for (i, weight) in weights.iter().enumerate() {
                store(block.dropout.apply(*weight, key, first + i * LANES), scores, i);
            }
        }
    });
}

/// A weight after dropout, and the gradient of its logit.
#[inline(always)]
pub fn weigh_again<S: Simd>(
    block: &Block,
    (key, first): (fearless_simd::u32x16<S>, usize),
    [normaliser, mean]: [f32; 2],
    logit: Vector<S>,
    grad: Vector<S>,
) -> (Vector<S>, Vector<S>) {
    let weight = exp_and_expm1(logit - normaliser).0;
    let dropped = block.dropout.apply(weight, key, first);
    (dropped, weight.mul_add(-mean, dropped * grad))
}

/// Does to `scores` what `forward` does, and turns `grads` from the weights' gradient into the scores'.
pub fn backward(
    block: &Block,
    _: &mut (),
    totals: &[[f32; 2]],
    mut scores: ArrayViewMut2<f32>,
    mut grads: ArrayViewMut2<f32>,
) {
    dispatch!(Level::new(), simd => {
        let rows = scores.rows_mut().into_iter().zip(grads.rows_mut());
        for ((query, totals), (scores, grads)) in block.queries.clone().zip(totals).zip(rows) {
            let (columns, key) = (block.columns(query), block.row_key(simd, query));
            let (first, scores) = (block.keys.start + columns.start, visible(row_mut(scores), columns.clone()));
            let grads = visible(row_mut(grads), columns);
            for i in 0..scores.len().div_ceil(LANES) {
                let (logit, grad) = (load(simd, scores, i), load(simd, grads, i));
                let (weight, grad_logit) = weigh_again(block, (key, first + i * LANES), *totals, logit, grad);
                store(weight, scores, i);
                store(grad_logit, grads, i);
            }
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::attention::Attention;
    use crate::kernels::dropout::Dropout;
    use ndarray::{Array3, Array4, array};

    #[test]
    fn equal_scores_share_the_visible_keys() {
        let (query, reach) = (Array4::zeros((1, 1, 2, 1)), array![[9, 1]]);
        let values = Array4::from_shape_fn((1, 1, 5, 1), |(_, _, key, _)| key as f32);
        let (key, value, dropout) = (values.view(), values.view(), Dropout { probability: 0.0, seed: 0 });
        let attention =
            Attention { query: query.view(), key, value, reach: reach.view(), window: 10, dropout };
        let (mut output, mut normaliser) = (Array4::zeros((1, 1, 2, 1)), Array3::zeros((1, 1, 2)));
        attention.forward((output.view_mut(), normaliser.view_mut()), std::iter::repeat(()), forward, 1);
        assert_eq!(output.as_slice(), Some(&[1.5, 3.5][..]));
        assert_eq!(normaliser, array![[[4f32.ln(), 2f32.ln()]]]);
    }
}
