//! A fast-weight store, read and then written at each token. `nbs/10_synapses/02_hebbian/01_store.ipynb` has the
//! equations. A sequence's store fits the first-level cache, so here the plain recurrence is the fastest form.

use crate::kernels::parallel::{Tiling, for_each};
use crate::kernels::vector::{Element, LANES, Vector, load, row, row_mut, splat, store, store_all};
use fearless_simd::{Level, dispatch, prelude::*};
use ndarray::{ArrayView1, ArrayView2, ArrayView3, ArrayViewMut1, ArrayViewMut2, ArrayViewMut3, Axis, s};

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
#[derive(Clone)]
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

    /// For `self`, the slope of `weights` against the log of their decay: returns `left @ self @ right`, lane
    /// by lane, and then follows `weights` through a write if there is one.
    #[inline(always)]
    fn read_slope(
        &mut self,
        weights: &Self,
        decay: Option<f32>,
        left: ArrayView1<f32>,
        right: &[Vector<S>],
    ) -> Vector<S> {
        let zero = splat(right[0].simd, 0.0);
        let mut total = zero;
        for ((slopes, vectors), left) in self.0.iter_mut().zip(&weights.0).zip(left) {
            let mut sum = zero;
            for ((slope, vector), right) in slopes.iter_mut().zip(vectors).zip(right) {
                sum = slope.mul_add(*right, sum);
                if let Some(decay) = decay {
                    *slope = (*slope + *vector) * decay;
                }
            }
            total = sum.mul_add(*left, total);
        }
        total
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

    /// From the gradient of the reads, fills those of the query, the key and the value, and each sequence's of
    /// the log of the decay unless that is empty.
    pub fn backward(
        &self,
        grad: ArrayView3<T>,
        grad_cues: [ArrayViewMut3<f32>; 2],
        grad_value: ArrayViewMut3<T>,
        grad_decay: &mut [f32],
        threads: usize,
    ) {
        let ([grad_query, grad_key], mut grad_decay) =
            (grad_cues.map(|grad| grad.into_outer_iter_mut()), grad_decay.iter_mut());
        let sequences = grad_query.zip(grad_key).zip(grad_value.into_outer_iter_mut()).enumerate();
        let tasks = sequences.map(|task| (task, grad_decay.next()));
        for_each(self.threads(threads), tasks, |((b, ((grad_query, grad_key), grad_value)), grad_decay)| {
            let grad = grad.index_axis(Axis(0), b);
            dispatch!(Level::new(), simd => {
                let store = self.replay(simd, b, grad, grad_query, grad_decay);
                self.walk_back(store, b, grad, grad_key, grad_value);
            });
        });
    }

    /// The gradients that need the store as it was at each token. Returns it, for its room.
    #[inline(always)]
    fn replay<S: Simd>(
        &self,
        simd: S,
        b: usize,
        grad: ArrayView2<T>,
        mut grad_query: ArrayViewMut2<f32>,
        grad_decay: Option<&mut f32>,
    ) -> Matrix<S> {
        let mut weights = Matrix::load(simd, self.initial.index_axis(Axis(0), b));
        let (mut vectors, mut slopes, mut total) = (weights.0[0].clone(), weights.clone(), splat(simd, 0.0));
        slopes.clear(simd);
        for t in 0..grad.nrows() {
            let decay = self.active[[b, t]].then_some(self.decay);
            if self.reset[[b, t]] {
                weights.clear(simd);
                slopes.clear(simd);
            }
            fill(simd, &mut vectors, grad.row(t));
            weights.dots(simd, &vectors, grad_query.row_mut(t));
            if grad_decay.is_some() {
                total += slopes.read_slope(&weights, decay, self.query.slice(s![b, t, ..]), &vectors);
            }
            if let Some(decay) = decay {
                fill(simd, &mut vectors, self.value.slice(s![b, t, ..]));
                weights.write(decay, self.key.slice(s![b, t, ..]), &vectors);
            }
        }
        if let Some(grad_decay) = grad_decay {
            *grad_decay = total.reduce_sum();
        }
        weights
    }

    /// The gradients that need the store's own, which is the same recurrence backwards.
    #[inline(always)]
    fn walk_back<S: Simd>(
        &self,
        mut adjoint: Matrix<S>,
        b: usize,
        grad: ArrayView2<T>,
        mut grad_key: ArrayViewMut2<f32>,
        mut grad_value: ArrayViewMut2<T>,
    ) {
        let mut vectors = adjoint.0[0].clone();
        let simd = vectors[0].simd;
        adjoint.clear(simd);
        for t in (0..grad.nrows()).rev() {
            let active = self.active[[b, t]];
            if active {
                fill(simd, &mut vectors, self.value.slice(s![b, t, ..]));
                adjoint.dots(simd, &vectors, grad_key.row_mut(t));
                adjoint.mix(simd, self.key.slice(s![b, t, ..]), grad_value.row_mut(t));
            } else {
                grad_key.row_mut(t).fill(0.0);
                grad_value.row_mut(t).fill(T::default());
            }
            fill(simd, &mut vectors, grad.row(t));
            adjoint.write(if active { self.decay } else { 1.0 }, self.query.slice(s![b, t, ..]), &vectors);
            if self.reset[[b, t]] {
                adjoint.clear(simd);
            }
        }
    }
}
