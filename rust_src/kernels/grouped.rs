//! Each expert's float32 product in one call, for matrices so narrow that a call for each would cost more.
//!
//! Slot `s` owns the rows from `offsets[s]` up to `offsets[s + 1]`.

use crate::kernels::matmul::batched;
use crate::kernels::parallel::{Tiling, for_each};
use ndarray::{ArrayView1, ArrayView2, ArrayView3, ArrayViewMut2, ArrayViewMut3, Axis, Slice};

fn group<'a>(rows: ArrayView2<'a, f32>, offsets: ArrayView1<i64>, slot: usize) -> ArrayView2<'a, f32> {
    rows.slice_axis_move(Axis(0), Slice::from(offsets[slot] as usize..offsets[slot + 1] as usize))
}

/// Sets `out` to `left @ right`, which is zero for a group with no rows.
fn multiply(left: ArrayView2<f32>, right: ArrayView2<f32>, mut out: ArrayViewMut2<f32>) {
    if left.is_empty() {
        return out.fill(0.0);
    }
    batched(left.insert_axis(Axis(0)), right.insert_axis(Axis(0)), false, out.insert_axis(Axis(0)), 1);
}

fn threads_for(rows: ArrayView2<f32>, threads: usize) -> usize {
    Tiling::new((rows.nrows(), 1, rows.ncols()), usize::MAX, threads).threads
}

/// Each group of `rows` times the transpose of its slot's matrix. Rows past the last group give zero.
pub fn forward(
    rows: ArrayView2<f32>,
    weights: ArrayView3<f32>,
    offsets: ArrayView1<i64>,
    mut output: ArrayViewMut2<f32>,
    threads: usize,
) {
    let mut tasks = Vec::new();
    for (slot, weight) in weights.outer_iter().enumerate() {
        let (own, out) = (group(rows, offsets, slot), output);
        let (out, rest) = out.split_at(Axis(0), own.nrows());
        tasks.push((own, weight, out));
        output = rest;
    }
    output.fill(0.0);
    for_each(threads_for(rows, threads), tasks.into_iter(), |(own, weight, out)| {
        multiply(own, weight.t(), out)
    });
}

/// The gradient of the weights: each group's `grad.T @ rows`.
pub fn backward(
    grad: ArrayView2<f32>,
    rows: ArrayView2<f32>,
    offsets: ArrayView1<i64>,
    output: ArrayViewMut3<f32>,
    threads: usize,
) {
    for_each(threads_for(rows, threads), output.into_outer_iter_mut().enumerate(), |(slot, out)| {
        multiply(group(grad, offsets, slot).t(), group(rows, offsets, slot), out);
    });
}
