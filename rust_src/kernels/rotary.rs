//! Rotary positions for the queries and keys of a fused projection.

use crate::kernels::parallel::for_rows;
use crate::kernels::vector::{Element, LANES, load, row, row_mut, store};
use fearless_simd::{Level, dispatch, prelude::*};
use ndarray::{ArrayView2, ArrayViewMut2};

/// Turns the first `heads` heads of each row of `x` by `direction` times its angles, and copies the rest.
/// `cos` and `sin` are (rows of a period, head_dim), with the sine's first half negated.
pub fn apply<T: Element>(
    x: ArrayView2<T>,
    [cos, sin]: [ArrayView2<f32>; 2],
    (heads, direction): (usize, f32),
    out: ArrayViewMut2<T>,
    threads: usize,
) {
    let (period, width) = cos.dim();
    for_rows(threads, out, std::iter::repeat(()), |rows, mut out, ()| {
        dispatch!(Level::new(), simd => {
            for (index, out) in rows.zip(out.rows_mut()) {
                let (x, (turned, rest)) = (row(x.row(index)), row_mut(out).split_at_mut(heads * width));
                let [cos, sin] = [&cos, &sin].map(|angles| &row(angles.row(index % period))[width / 2..]);
                for (head, turned) in x.chunks_exact(width).zip(turned.chunks_exact_mut(width)) {
                    let ((low, high), (to_low, to_high)) = (head.split_at(width / 2), turned.split_at_mut(width / 2));
                    for i in 0..low.len().div_ceil(LANES) {
                        let (cos, sin) = (load(simd, cos, i), load(simd, sin, i) * direction);
                        let (low, high) = (load(simd, low, i), load(simd, high, i));
                        store(high.mul_add(-sin, low * cos), to_low, i);
                        store(low.mul_add(sin, high * cos), to_high, i);
                    }
                }
                rest.copy_from_slice(&x[heads * width..]);
            }
        });
    });
}
