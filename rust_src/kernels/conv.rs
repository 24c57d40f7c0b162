//! A short causal convolution of each channel, added to its input; one pass in each direction.

use crate::kernels::parallel::{ROWS, for_rows};
use crate::kernels::vector::{LANES, load, load_all, row, row_mut, splat, store, store_all};
use fearless_simd::{Level, dispatch, prelude::*};
use ndarray::{ArrayView2, ArrayView3, ArrayViewMut2, Axis};

/// Tokens are numbered through the batch, as the rows of the output are.
pub struct Conv<'a> {
    pub x: ArrayView3<'a, f32>,
    pub weight: ArrayView2<'a, f32>,
    pub earlier: ArrayView3<'a, f32>,
    pub position: ArrayView2<'a, i64>,
}

impl<'a> Conv<'a> {
    /// The sequence of a token, and its place in that.
    #[inline(always)]
    fn locate(&self, token: usize) -> (usize, usize) {
        (token / self.x.dim().1, token % self.x.dim().1)
    }

    /// How many taps, from the token at `t` backwards, stay within its document.
    #[inline(always)]
    fn taps(&self, sequence: usize, t: usize) -> usize {
        let position = self.position[[sequence.min(self.position.nrows() - 1), t]];
        (position + 1).clamp(0, self.weight.nrows() as i64) as usize
    }

    /// The input `lag` tokens before `t`.
    #[inline(always)]
    fn input(&self, sequence: usize, t: usize, lag: usize) -> &'a [f32] {
        let (from, at) =
            if lag <= t { (self.x, t - lag) } else { (self.earlier, self.earlier.dim().1 + t - lag) };
        row(from.index_axis_move(Axis(0), sequence).index_axis_move(Axis(0), at))
    }
}

pub fn forward(conv: &Conv, out: ArrayViewMut2<f32>, threads: usize) {
    let vectors = out.ncols().div_ceil(LANES);
    for_rows(threads, out, std::iter::repeat(()), |tokens, mut out, ()| {
        dispatch!(Level::new(), simd => {
            let weights: Vec<_> = conv.weight.rows().into_iter().map(|tap| load_all(simd, row(tap))).collect();
            let mut taps = Vec::with_capacity(weights.len());
            for (token, out) in tokens.zip(out.rows_mut()) {
                let (sequence, t) = conv.locate(token);
                let (own, out) = (conv.input(sequence, t, 0), row_mut(out));
                taps.clear();
                taps.extend((0..conv.taps(sequence, t)).map(|lag| (&weights[lag], conv.input(sequence, t, lag))));
                for i in 0..vectors {
                    let mut sum = load(simd, own, i);
                    for (weight, input) in &taps {
                        sum = load(simd, input, i).mul_add(weight[i], sum);
                    }
                    store(sum, out, i);
                }
            }
        });
    });
}

/// `grad_weight` has a row of (taps × channels) for each `ROWS` tokens, for the caller to sum.
pub fn backward(
    conv: &Conv,
    grad: ArrayView2<f32>,
    grad_x: ArrayViewMut2<f32>,
    grad_weight: ArrayViewMut2<f32>,
    threads: usize,
) {
    let (time, channels) = (conv.x.dim().1, conv.x.dim().2);
    let vectors = channels.div_ceil(LANES);
    assert_eq!(grad_weight.nrows(), grad.nrows().div_ceil(ROWS));
    for_rows(threads, grad_x, grad_weight.into_outer_iter_mut(), |tokens, mut grad_x, grad_weight| {
        dispatch!(Level::new(), simd => {
            let weights: Vec<_> = conv.weight.rows().into_iter().map(|tap| load_all(simd, row(tap))).collect();
            let mut sums = vec![vec![splat(simd, 0.0); vectors]; weights.len()];
            let mut readers = Vec::with_capacity(weights.len());
            for (token, grad_x) in tokens.zip(grad_x.rows_mut()) {
                let (sequence, t) = conv.locate(token);
                let (own, grad_x) = (row(grad.row(token)), row_mut(grad_x));
                for (lag, sums) in sums.iter_mut().enumerate().take(conv.taps(sequence, t)) {
                    let input = conv.input(sequence, t, lag);
                    for (i, sum) in sums.iter_mut().enumerate() {
                        *sum = load(simd, own, i).mul_add(load(simd, input, i), *sum);
                    }
                }
                let lags = (0..weights.len().min(time - t)).filter(|&lag| lag < conv.taps(sequence, t + lag));
                readers.clear();
                readers.extend(lags.map(|lag| (&weights[lag], row(grad.row(token + lag)))));
                for i in 0..vectors {
                    let mut sum = load(simd, own, i);
                    for (weight, later) in &readers {
                        sum = load(simd, later, i).mul_add(weight[i], sum);
                    }
                    store(sum, grad_x, i);
                }
            }
            for (sum, tap) in sums.iter().zip(row_mut(grad_weight).chunks_mut(channels)) {
                store_all(sum, tap);
            }
        });
    });
}
