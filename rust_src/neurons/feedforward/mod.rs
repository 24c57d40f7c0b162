//! The activations of the banks without state, with their dropout, one pass in each direction.

#[cfg(feature = "python")]
mod python;

use crate::kernels::dropout::Dropout;
use crate::kernels::math::{gelu, sigmoid};
use crate::kernels::parallel::for_rows;
use crate::kernels::vector::{Element, LANES, Vector, load, row, row_mut, splat, store};
use fearless_simd::{Level, dispatch, prelude::*};
use ndarray::{ArrayView2, ArrayViewMut2};

/// The `i`th vector of neurons of a row of `PARTS` projections, and its slope against each: one part is
/// `relu2`, two are `swiglu` and three are `gated`.
#[inline(always)]
fn activate<S: Simd, T: Element, const PARTS: usize>(
    simd: S,
    projected: &[T],
    i: usize,
) -> (Vector<S>, [Vector<S>; 3]) {
    let (neurons, zero) = (projected.len() / PARTS, splat(simd, 0.0));
    let first = load(simd, &projected[..neurons], i);
    if PARTS == 1 {
        let positive = first.simd_lt(0.0).select(zero, first);
        return (positive * positive, [positive * 2.0, zero, zero]);
    }
    let second = load(simd, &projected[neurons..2 * neurons], i);
    if PARTS == 2 {
        let gate = sigmoid(first);
        let silu = first * gate;
        return (silu * second, [silu.mul_add(-gate + 1.0, gate) * second, silu, zero]);
    }
    let ((direct, slope), gate) = (gelu(first), sigmoid(second));
    let gain = sigmoid(load(simd, &projected[2 * neurons..], i) * 2.0) * 2.0;
    let output = direct * gate * gain;
    (output, [slope * gate * gain, output * (-gate + 1.0), output * (-gain + 2.0)])
}

/// Without `grad`, fills `out` (rows, neurons) from `projected` (rows, parts * neurons). Given the gradient
/// of that, fills `out` with the gradient of `projected`.
pub fn apply<T: Element, const PARTS: usize>(
    projected: ArrayView2<T>,
    dropout: Dropout,
    grad: Option<ArrayView2<T>>,
    out: ArrayViewMut2<T>,
    threads: usize,
) {
    let neurons = projected.ncols() / PARTS;
    for_rows(threads, out, std::iter::repeat(()), |rows, mut out, ()| {
        dispatch!(Level::new(), simd => {
            for (index, out) in rows.zip(out.rows_mut()) {
                let (projected, out, key) = (row(projected.row(index)), row_mut(out), dropout.row_key(simd, index));
                let Some(grad) = grad.as_ref().map(|grad| row(grad.row(index))) else {
                    for i in 0..neurons.div_ceil(LANES) {
                        store(dropout.apply(activate::<_, T, PARTS>(simd, projected, i).0, key, i * LANES), out, i);
                    }
                    continue;
                };
                for i in 0..neurons.div_ceil(LANES) {
                    let grad_output = dropout.apply(load(simd, grad, i), key, i * LANES);
                    let (_, slopes) = activate::<_, T, PARTS>(simd, projected, i);
                    for part in 0..PARTS {
                        store(grad_output * slopes[part], &mut out[part * neurons..][..neurons], i);
                    }
                }
            }
        });
    });
}
