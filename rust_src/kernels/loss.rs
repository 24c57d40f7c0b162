//! Cross-entropy and its gradient, while a row of logits is in cache.

use crate::kernels::parallel::{ROWS, for_rows};
use crate::kernels::softmax::softmax;
use crate::kernels::vector::{Element, row_mut, store};
use fearless_simd::{Level, dispatch};
use ndarray::{ArrayView1, ArrayViewMut1, ArrayViewMut2, Axis};

/// Fills `losses`, and turns `logits` into their gradient. A row with a negative target gets zeros.
pub fn cross_entropy<T: Element>(
    targets: ArrayView1<i64>,
    logits: ArrayViewMut2<T>,
    losses: ArrayViewMut1<f32>,
    threads: usize,
) {
    for_rows(threads, logits, losses.into_axis_chunks_iter_mut(Axis(0), ROWS), |rows, mut logits, losses| {
        dispatch!(Level::new(), simd => {
            let mut weights = Vec::new();
            for ((index, logits), loss) in rows.zip(logits.rows_mut()).zip(losses) {
                let logits = row_mut(logits);
                let Ok(target) = usize::try_from(targets[index]) else {
                    logits.fill(T::default());
                    *loss = 0.0;
                    continue;
                };
                *loss = softmax(simd, logits, &mut weights) - logits[target].widen();
                for (i, weight) in weights.iter().enumerate() {
                    store(*weight, logits, i);
                }
                logits[target] = T::narrow((-*loss).exp_m1());
            }
        });
    });
}
