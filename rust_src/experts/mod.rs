//! Routing tokens to experts: the choice, a counting sort, and the moves between token order and expert order.
//!
//! A *pair* is a token and one of its experts, numbered `token * slots + slot`. `place` gives each pair's row in
//! expert order and `source` each row's pair; both are -1 where there is none.

#[cfg(feature = "python")]
mod python;

use crate::kernels::parallel::{Tiling, for_each};
use crate::kernels::vector::{Element, LANES, load, row, row_mut, splat, store};
use fearless_simd::{Level, dispatch, prelude::*};
use ndarray::{ArrayView1, ArrayView2, ArrayViewMut1, ArrayViewMut2, Axis};

/// Marks each token's `count` highest logits. Ties go to the lower slot, NaN ranks first, and -inf is never marked.
pub fn choose(logits: ArrayView2<f32>, count: usize, mut chosen: ArrayViewMut2<bool>) {
    let mut left = vec![0.0; logits.ncols()];
    chosen.fill(false);
    for (logits, mut chosen) in logits.rows().into_iter().zip(chosen.rows_mut()) {
        for (left, &logit) in left.iter_mut().zip(logits) {
            *left = if logit.is_nan() { f32::INFINITY } else { logit };
        }
        for _ in 0..count {
            let higher = |best: (usize, f32), next: (usize, f32)| if next.1 > best.1 { next } else { best };
            let (slot, logit) = left.iter().copied().enumerate().fold((0, f32::NEG_INFINITY), higher);
            chosen[slot] |= logit > f32::NEG_INFINITY;
            left[slot] = f32::NEG_INFINITY;
        }
    }
}

/// Sorts the chosen pairs by slot, then token. Each slot's rows start at its offset, a multiple of `block`.
pub fn sort(
    chosen: ArrayView2<bool>,
    block: usize,
    mut place: ArrayViewMut2<i64>,
    mut source: ArrayViewMut1<i64>,
    mut offsets: ArrayViewMut1<i64>,
) {
    let (slots, mut next) = (chosen.ncols(), 0_usize);
    source.fill(-1);
    offsets[0] = 0;
    for slot in 0..slots {
        for (token, (&taken, place)) in chosen.column(slot).iter().zip(place.column_mut(slot)).enumerate() {
            *place = if taken { next as i64 } else { -1 };
            if taken {
                source[next] = (token * slots + slot) as i64;
                next += 1;
            }
        }
        next = next.next_multiple_of(block);
        offsets[slot + 1] = next as i64;
    }
}

/// Calls `work` with the index of the first row of each run of rows of `output`, and that run.
fn in_runs<T: Send>(
    output: ArrayViewMut2<T>,
    width: usize,
    threads: usize,
    work: impl Fn(usize, ArrayViewMut2<T>) + Sync,
) {
    const ROWS: usize = 64;
    let threads = Tiling::new((output.nrows(), 1, width), usize::MAX, threads).threads;
    let runs = output.into_axis_chunks_iter_mut(Axis(0), ROWS).enumerate();
    for_each(threads, runs, |(run, rows)| work(run * ROWS, rows));
}

/// Each row becomes its token's vector times its pair's gate, or zero.
pub fn spread<T: Element>(
    tokens: ArrayView2<T>,
    gates: ArrayView2<f32>,
    source: ArrayView1<i64>,
    rows: ArrayViewMut2<T>,
    threads: usize,
) {
    let (slots, width) = (gates.ncols(), tokens.ncols());
    in_runs(rows, width, threads, |first, mut rows| {
        dispatch!(Level::new(), simd => {
            for (index, output) in (first..).zip(rows.rows_mut()) {
                let output = row_mut(output);
                let Ok(pair) = usize::try_from(source[index]) else {
                    output.fill(T::default());
                    continue;
                };
                let (input, gate) = (row(tokens.row(pair / slots)), gates[(pair / slots, pair % slots)]);
                for i in 0..width.div_ceil(LANES) {
                    store(load(simd, input, i) * gate, output, i);
                }
            }
        });
    });
}

/// Each token becomes the sum of its rows times their gates: the adjoint of `spread`.
pub fn collect<T: Element>(
    rows: ArrayView2<T>,
    gates: ArrayView2<f32>,
    place: ArrayView2<i64>,
    tokens: ArrayViewMut2<T>,
    threads: usize,
) {
    let width = rows.ncols();
    in_runs(tokens, width, threads, |first, mut tokens| {
        let mut terms = Vec::with_capacity(gates.ncols());
        dispatch!(Level::new(), simd => {
            for (token, output) in (first..).zip(tokens.rows_mut()) {
                let output = row_mut(output);
                terms.clear();
                for (&at, &gate) in place.row(token).iter().zip(gates.row(token)) {
                    terms.extend(usize::try_from(at).map(|at| (row(rows.row(at)), gate)));
                }
                for i in 0..width.div_ceil(LANES) {
                    let mut sum = splat(simd, 0.0);
                    for &(input, gate) in &terms {
                        sum += load(simd, input, i) * gate;
                    }
                    store(sum, output, i);
                }
            }
        });
    });
}

/// The dot product of each pair's token and row, or zero: the gradient of its gate.
pub fn dots<T: Element>(
    tokens: ArrayView2<T>,
    rows: ArrayView2<T>,
    place: ArrayView2<i64>,
    products: ArrayViewMut2<f32>,
    threads: usize,
) {
    let width = rows.ncols();
    in_runs(products, width, threads, |first, mut products| {
        dispatch!(Level::new(), simd => {
            for (token, products) in (first..).zip(products.rows_mut()) {
                for (product, &at) in products.into_iter().zip(place.row(token)) {
                    *product = 0.0;
                    let Ok(at) = usize::try_from(at) else { continue };
                    let (left, right, mut sum) = (row(tokens.row(token)), row(rows.row(at)), splat(simd, 0.0));
                    for i in 0..width.div_ceil(LANES) {
                        sum += load(simd, left, i) * load(simd, right, i);
                    }
                    *product = sum.to_array().iter().sum();
                }
            }
        });
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use ndarray::{Array1, Array2, array};

    #[test]
    fn ties_go_to_the_lower_slot_and_an_empty_slot_is_never_chosen() {
        let (empty, mut chosen) = (f32::NEG_INFINITY, Array2::default((2, 3)));
        choose(array![[1.0, 1.0, 1.0], [empty, f32::NAN, empty]].view(), 2, chosen.view_mut());
        assert_eq!(chosen, array![[true, true, false], [false, true, false]]);
    }

    #[test]
    fn groups_start_on_blocks_and_an_unchosen_slot_has_no_rows() {
        let chosen = array![[true, false, true], [false, false, true]];
        let (mut place, mut source, mut offsets) =
            (Array2::zeros((2, 3)), Array1::zeros(5), Array1::zeros(4));
        sort(chosen.view(), 2, place.view_mut(), source.view_mut(), offsets.view_mut());
        assert_eq!(place, array![[0, -1, 2], [-1, -1, 3]]);
        assert_eq!((source, offsets), (array![0, -1, 2, 5, -1], array![0, 2, 2, 4]));
    }
}
