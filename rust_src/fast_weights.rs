//! A fast-weight store, read and then written at each token. `nbs/02_kernels/26_fast_weights.ipynb` has the
//! equations. A sequence's store fits the first-level cache, so here the plain recurrence is the fastest form.

use crate::parallel::{Tiling, for_each};
use crate::vector::{Element, LANES, Vector, load, row, row_mut, splat, store, store_all};
use fearless_simd::{Level, dispatch, prelude::*};
use ndarray::{ArrayView1, ArrayView2, ArrayView3, ArrayViewMut1, ArrayViewMut3, Axis, s};

pub struct Stream<'a, T> {
    /// (batch, time, rank)
    pub query: ArrayView3<'a, f32>,
    pub key: ArrayView3<'a, f32>,
    /// (batch, time, units)
    pub value: ArrayView3<'a, T>,
    /// (batch, time)
    pub reset: ArrayView2<'a, bool>,
    pub active: ArrayView2<'a, bool>,
    pub decay: f32,
    /// (batch, rank, units)
    pub initial: ArrayView3<'a, f32>,
}

/// A (rank, units) matrix.
struct Matrix<S: Simd>(Vec<Vec<Vector<S>>>);

#[inline(always)]
fn fill<S: Simd, T: Element>(simd: S, vectors: &mut [Vector<S>], values: ArrayView1<T>) {
    for (i, vector) in vectors.iter_mut().enumerate() {
        *vector = load(simd, row(values), i);
    }
}

impl<S: Simd> Matrix<S> {
    #[inline(always)]
    fn load(simd: S, values: ArrayView2<f32>) -> Self {
        let mut rows = vec![vec![splat(simd, 0.0); values.ncols().div_ceil(LANES)]; values.nrows()];
        for (vectors, values) in rows.iter_mut().zip(values.rows()) {
            fill(simd, vectors, values);
        }
        Self(rows)
    }

    #[inline(always)]
    fn clear(&mut self, simd: S) {
        for vectors in &mut self.0 {
            vectors.fill(splat(simd, 0.0));
        }
    }

    /// Becomes `decay * self + left ⊗ right`.
    #[inline(always)]
    fn write(&mut self, decay: f32, left: ArrayView1<f32>, right: &[Vector<S>]) {
        for (vectors, left) in self.0.iter_mut().zip(left) {
            for (vector, right) in vectors.iter_mut().zip(right) {
                *vector = right.mul_add(*left, *vector * decay);
            }
        }
    }

    /// Sets `out` to `left @ self`.
    #[inline(always)]
    fn mix<T: Element>(&self, simd: S, left: ArrayView1<f32>, out: ArrayViewMut1<T>) {
        let out = row_mut(out);
        for i in 0..out.len().div_ceil(LANES) {
            let mut sum = splat(simd, 0.0);
            for (vectors, left) in self.0.iter().zip(row(left)) {
                sum = vectors[i].mul_add(*left, sum);
            }
            store(sum, out, i);
        }
    }

    /// Sets `out` to `self @ right`.
    #[inline(always)]
    fn dots(&self, simd: S, right: &[Vector<S>], out: ArrayViewMut1<f32>) {
        for (vectors, out) in self.0.iter().zip(out) {
            let mut sum = splat(simd, 0.0);
            for (vector, right) in vectors.iter().zip(right) {
                sum = vector.mul_add(*right, sum);
            }
            *out = sum.reduce_sum();
        }
    }
}

impl<T: Element> Stream<'_, T> {
    fn threads(&self, most: usize) -> usize {
        Tiling::new(self.value.dim(), usize::MAX, most).threads
    }

    /// Fills `read` (batch, time, units) and `last` (batch, rank, units).
    pub fn forward(&self, read: ArrayViewMut3<T>, last: ArrayViewMut3<f32>, threads: usize) {
        let sequences = read.into_outer_iter_mut().zip(last.into_outer_iter_mut()).enumerate();
        for_each(self.threads(threads), sequences, |(b, (mut read, mut last))| {
            dispatch!(Level::new(), simd => {
                let mut weights = Matrix::load(simd, self.initial.index_axis(Axis(0), b));
                let mut value = weights.0[0].clone();
                for (t, read) in read.rows_mut().into_iter().enumerate() {
                    if self.reset[[b, t]] {
                        weights.clear(simd);
                    }
                    weights.mix(simd, self.query.slice(s![b, t, ..]), read);
                    if self.active[[b, t]] {
                        fill(simd, &mut value, self.value.slice(s![b, t, ..]));
                        weights.write(self.decay, self.key.slice(s![b, t, ..]), &value);
                    }
                }
                for (vectors, last) in weights.0.iter().zip(last.rows_mut()) {
                    store_all(vectors, row_mut(last));
                }
            });
        });
    }

    /// From the gradient of the reads, fills those of the query, the key and the value. A first walk replays
    /// the store, and a second takes its gradient back through time.
    pub fn backward(
        &self,
        grad: ArrayView3<T>,
        [to_query, to_key]: [ArrayViewMut3<f32>; 2],
        to_value: ArrayViewMut3<T>,
        threads: usize,
    ) {
        let sequences = to_query
            .into_outer_iter_mut()
            .zip(to_key.into_outer_iter_mut())
            .zip(to_value.into_outer_iter_mut());
        for_each(
            self.threads(threads),
            sequences.enumerate(),
            |(b, ((mut to_query, mut to_key), mut to_value))| {
                dispatch!(Level::new(), simd => {
                    let mut weights = Matrix::load(simd, self.initial.index_axis(Axis(0), b));
                    let mut vectors = weights.0[0].clone();
                    for t in 0..to_query.nrows() {
                        if self.reset[[b, t]] {
                            weights.clear(simd);
                        }
                        fill(simd, &mut vectors, grad.slice(s![b, t, ..]));
                        weights.dots(simd, &vectors, to_query.row_mut(t));
                        if self.active[[b, t]] {
                            fill(simd, &mut vectors, self.value.slice(s![b, t, ..]));
                            weights.write(self.decay, self.key.slice(s![b, t, ..]), &vectors);
                        }
                    }
                    weights.clear(simd);
                    for t in (0..to_query.nrows()).rev() {
                        let active = self.active[[b, t]];
                        if active {
                            fill(simd, &mut vectors, self.value.slice(s![b, t, ..]));
                            weights.dots(simd, &vectors, to_key.row_mut(t));
                            weights.mix(simd, self.key.slice(s![b, t, ..]), to_value.row_mut(t));
                        } else {
                            to_key.row_mut(t).fill(0.0);
                            to_value.row_mut(t).fill(T::default());
                        }
                        fill(simd, &mut vectors, grad.slice(s![b, t, ..]));
                        weights.write(if active { self.decay } else { 1.0 }, self.query.slice(s![b, t, ..]), &vectors);
                        if self.reset[[b, t]] {
                            weights.clear(simd);
                        }
                    }
                });
            },
        );
    }
}
