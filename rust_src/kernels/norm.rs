//! RMSNorm, one pass in each direction.

use crate::kernels::parallel::{ROWS, for_rows};
use crate::kernels::vector::{LANES, Vector, load, load_all, row, row_mut, splat, store, store_all};
use fearless_simd::{Level, dispatch, prelude::*};
use ndarray::{ArrayView1, ArrayView2, ArrayViewMut2};

#[inline(always)]
fn inverse_rms<S: Simd>(simd: S, x: &[f32], epsilon: f32) -> f32 {
    let mut squares = splat(simd, 0.0);
    for i in 0..x.len().div_ceil(LANES) {
        let value: Vector<S> = load(simd, x, i);
        squares = value.mul_add(value, squares);
    }
    (squares.reduce_sum() / x.len() as f32 + epsilon).sqrt().recip()
}

pub fn forward(
    x: ArrayView2<f32>,
    weight: ArrayView1<f32>,
    epsilon: f32,
    out: ArrayViewMut2<f32>,
    threads: usize,
) {
    for_rows(threads, out, std::iter::repeat(()), |rows, mut out, ()| {
        dispatch!(Level::new(), simd => {
            let weight = load_all(simd, row(weight));
            for (index, out) in rows.zip(out.rows_mut()) {
                let (x, out) = (row(x.row(index)), row_mut(out));
                let scale = inverse_rms(simd, x, epsilon);
                for (i, weight) in weight.iter().enumerate() {
                    store(load(simd, x, i) * scale * *weight, out, i);
                }
            }
        });
    });
}

/// `grad_weight` has a row for each `ROWS` rows of `x`, for the caller to sum.
pub fn backward(
    x: ArrayView2<f32>,
    weight: ArrayView1<f32>,
    epsilon: f32,
    grad: ArrayView2<f32>,
    grad_x: ArrayViewMut2<f32>,
    grad_weight: ArrayViewMut2<f32>,
    threads: usize,
) {
    assert_eq!(grad_weight.nrows(), x.nrows().div_ceil(ROWS));
    for_rows(threads, grad_x, grad_weight.into_outer_iter_mut(), |rows, mut grad_x, grad_weight| {
        dispatch!(Level::new(), simd => {
            let weight = load_all(simd, row(weight));
            let mut sums = vec![splat(simd, 0.0); weight.len()];
            for (index, grad_x) in rows.zip(grad_x.rows_mut()) {
                let (x, grad, grad_x) = (row(x.row(index)), row(grad.row(index)), row_mut(grad_x));
                let (scale, mut along) = (inverse_rms(simd, x, epsilon), splat(simd, 0.0));
                for (i, (weight, sum)) in weight.iter().zip(&mut sums).enumerate() {
                    let product = load(simd, x, i) * scale * load(simd, grad, i);
                    (*sum, along) = (*sum + product, product.mul_add(*weight, along));
                }
                let along = along.reduce_sum() / x.len() as f32 * scale;
                for (i, weight) in weight.iter().enumerate() {
                    store(load(simd, x, i).mul_add(-along, load(simd, grad, i) * *weight) * scale, grad_x, i);
                }
            }
            store_all(&sums, row_mut(grad_weight));
        });
    });
}
