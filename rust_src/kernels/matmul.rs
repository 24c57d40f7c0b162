//! Many small float32 matrix products, such as attention's. BLAS spends as long setting each one up as doing it.

use crate::kernels::parallel::{Tiling, for_each};
use crate::kernels::vector::{LANES, Vector, load, row, row_mut, splat, store};
use fearless_simd::{Level, dispatch, prelude::*};
use ndarray::{ArrayView2, ArrayView3, ArrayViewMut2, ArrayViewMut3, Axis};

/// Rows of the result that are kept in registers together.
const ROWS: usize = 4;

/// Four perfect shuffles transpose a 16 by 16 block.
#[inline(always)]
fn transposed<S: Simd>(mut block: [Vector<S>; LANES]) -> [Vector<S>; LANES] {
    for _ in 0..4 {
        let before = block;
        for i in 0..LANES / 2 {
            (block[2 * i], block[2 * i + 1]) =
                (before[i].zip_low(before[i + 8]), before[i].zip_high(before[i + 8]));
        }
    }
    block
}

/// Copies `WIDTH` vectors of columns of `right`, from the vector `first` on, into `panel`.
#[inline(always)]
fn pack<S: Simd, const WIDTH: usize>(
    simd: S,
    right: ArrayView2<f32>,
    first: usize,
    panel: &mut [[Vector<S>; WIDTH]],
) {
    if right.ncols() == 1 || right.stride_of(Axis(1)) == 1 {
        for (vectors, values) in panel.iter_mut().zip(right.rows()) {
            for (i, vector) in vectors.iter_mut().enumerate() {
                *vector = load(simd, row(values), first + i);
            }
        }
        return;
    }
    for i in 0..WIDTH {
        let mut columns: [&[f32]; LANES] = [&[]; LANES];
        for (lane, column) in columns.iter_mut().enumerate() {
            *column = row(right.column(((first + i) * LANES + lane).min(right.ncols() - 1)));
        }
        for (depth, rows) in panel.chunks_mut(LANES).enumerate() {
            let mut block = [splat(simd, 0.0); LANES];
            for (vector, column) in block.iter_mut().zip(columns) {
                *vector = load(simd, column, depth);
            }
            for (vectors, vector) in rows.iter_mut().zip(transposed(block)) {
                vectors[i] = vector;
            }
        }
    }
}

/// The part of one product that lies in `WIDTH` vectors of columns, from the vector `first` on.
#[inline(always)]
fn strip<S: Simd, const WIDTH: usize>(
    simd: S,
    (left, right): (ArrayView2<f32>, ArrayView2<f32>),
    out: &mut ArrayViewMut2<f32>,
    (first, add): (usize, bool),
    room: &mut [Vector<S>],
) -> usize {
    let panel = &mut room.as_chunks_mut::<WIDTH>().0[..left.ncols()];
    pack(simd, right, first, panel);
    for top in (0..left.nrows()).step_by(ROWS) {
        // Past the last row, that row is worked out again and not stored.
        let rows: [usize; ROWS] = std::array::from_fn(|i| (top + i).min(left.nrows() - 1));
        let mut sums = [[splat(simd, 0.0); WIDTH]; ROWS];
        for (depth, vectors) in panel.iter().enumerate() {
            for (sums, index) in sums.iter_mut().zip(rows) {
                // SAFETY: `index` is clamped to the rows of `left`, and the panel is as long as those rows.
                let factor = splat(simd, unsafe { *left.uget((index, depth)) });
                for (sum, vector) in sums.iter_mut().zip(vectors) {
                    *sum = vector.mul_add(factor, *sum);
                }
            }
        }
        for (index, sums) in (top..left.nrows()).zip(sums) {
            let out = row_mut(out.row_mut(index));
            for (i, sum) in (first..).zip(sums) {
                store(if add { sum + load(simd, out, i) } else { sum }, out, i);
            }
        }
    }
    WIDTH
}

/// A dot product in four running sums, so that no addition waits for the one before.
#[inline(always)]
pub fn dot<S: Simd>(simd: S, x: &[f32], y: &[f32]) -> f32 {
    let ((xs, x_rest), (ys, y_rest)) = (x.as_chunks::<{ 4 * LANES }>(), y.as_chunks::<{ 4 * LANES }>());
    let mut sums = [splat(simd, 0.0); 4];
    for (x, y) in xs.iter().zip(ys) {
        for (i, sum) in sums.iter_mut().enumerate() {
            *sum = load(simd, x, i).mul_add(load(simd, y, i), *sum);
        }
    }
    let mut sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    for i in 0..x_rest.len().div_ceil(LANES) {
        sum = load(simd, x_rest, i).mul_add(load(simd, y_rest, i), sum);
    }
    sum.reduce_sum()
}

/// One row times a matrix, as in decoding. Its time is that of reading `weight`, so every thread reads a part.
pub fn one_row(x: &[f32], weight: ArrayView2<f32>, out: &mut [f32], threads: usize) {
    let threads = Tiling::new((1, x.len() / 4, out.len()), usize::MAX, threads).threads;
    let share = out.len().div_ceil(threads).max(1);
    for_each(threads, out.chunks_mut(share).enumerate(), |(task, out)| {
        dispatch!(Level::new(), simd => {
            for (index, out) in (task * share..).zip(out) {
                *out = dot(simd, x, row(weight.row(index)));
            }
        });
    });
}

/// Sets `out` to `left @ right`, matrix by matrix, or adds that to it. `left` may have any strides; `right`
/// needs contiguous rows or columns.
pub fn batched(
    left: ArrayView3<f32>,
    right: ArrayView3<f32>,
    add: bool,
    out: ArrayViewMut3<f32>,
    threads: usize,
) {
    let ((batch, rows, depth), columns) = (left.dim(), right.dim().2);
    assert!(right.dim() == (batch, depth, columns) && out.dim() == (batch, rows, columns), "shapes differ");
    let threads = Tiling::new((batch, rows * depth / LANES, columns), usize::MAX, threads).threads;
    let share = batch.div_ceil(4 * threads).max(1);
    for_each(threads, out.into_axis_chunks_iter_mut(Axis(0), share).enumerate(), |(task, mut outs)| {
        dispatch!(Level::new(), simd => products(simd, left, right, add, task * share, &mut outs));
    });
}

/// One such product, on this thread.
pub fn multiply(left: ArrayView2<f32>, right: ArrayView2<f32>, add: bool, out: ArrayViewMut2<f32>) {
    batched(left.insert_axis(Axis(0)), right.insert_axis(Axis(0)), add, out.insert_axis(Axis(0)), 1);
}

#[inline(always)]
fn products<S: Simd>(
    simd: S,
    left: ArrayView3<f32>,
    right: ArrayView3<f32>,
    add: bool,
    start: usize,
    outs: &mut ArrayViewMut3<f32>,
) {
    // Only with registers of sixteen lanes is there room for more than one vector of each row.
    let (widest, vectors) =
        (if size_of::<S::f32s>() == 4 * LANES { 4 } else { 1 }, right.dim().2.div_ceil(LANES));
    let mut room = vec![splat(simd, 0.0); widest * left.dim().2];
    for (index, mut out) in (start..).zip(outs.outer_iter_mut()) {
        let (pair, mut first) = ((left.index_axis(Axis(0), index), right.index_axis(Axis(0), index)), 0);
        while first < vectors {
            first += match (vectors - first).min(widest) {
                4 => strip::<S, 4>(simd, pair, &mut out, (first, add), &mut room),
                1 => strip::<S, 1>(simd, pair, &mut out, (first, add), &mut room),
                _ => strip::<S, 2>(simd, pair, &mut out, (first, add), &mut room),
            };
        }
    }
}

/// Copies `matrix`, whose columns are contiguous, into `out`, whose rows are.
pub fn copy_to_rows(matrix: ArrayView2<f32>, out: ArrayViewMut2<f32>, threads: usize) {
    // Tasks are columns, so that the source, which has just been written, is read in its own order.
    const COLUMNS: usize = 4 * LANES;
    let threads = Tiling::new((1, out.nrows(), out.ncols()), usize::MAX, threads).threads;
    for_each(threads, out.into_axis_chunks_iter_mut(Axis(1), COLUMNS).enumerate(), |(task, mut out)| {
        dispatch!(Level::new(), simd => {
            let vectors = out.ncols().div_ceil(LANES);
            let mut panel = vec![[splat(simd, 0.0)]; vectors * out.nrows()];
            for (i, panel) in panel.chunks_mut(out.nrows()).enumerate() {
                pack(simd, matrix, task * COLUMNS / LANES + i, panel);
            }
            for (index, out) in out.rows_mut().into_iter().enumerate() {
                let out = row_mut(out);
                for i in 0..vectors {
                    store(panel[i * matrix.nrows() + index][0], out, i);
                }
            }
        });
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use ndarray::Array3;

    #[test]
    fn agrees_with_a_plain_product_in_either_layout_on_any_processor() {
        let left = Array3::from_shape_fn((2, 7, 19), |(b, i, k)| ((b + 3 * i + k) % 5) as f32);
        let columns = Array3::from_shape_fn((2, 117, 19), |(b, j, k)| ((b + j * k) % 7) as f32);
        let rows = columns.view().permuted_axes([0, 2, 1]).as_standard_layout().into_owned();
        for right in [rows.view(), columns.view().permuted_axes([0, 2, 1])] {
            for level in [Level::new(), Level::baseline()] {
                let mut out = Array3::ones((2, 7, 117));
                dispatch!(level, simd => products(simd, left.view(), right, true, 0, &mut out.view_mut()));
                let expected = left.index_axis(Axis(0), 1).dot(&right.index_axis(Axis(0), 1)) + 1.0;
                assert_eq!(out.index_axis(Axis(0), 1), expected);
            }
        }
    }
}
