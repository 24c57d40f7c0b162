//! Causal attention, a head at a time and in cache. What lies between its two products is the caller's.
//!
//! Forward takes a few queries with all the keys they see. Backward takes a few keys with all the queries
//! that see them, and works their weights out again, so nothing that grows with the square is kept.

use crate::kernels::dropout::Dropout;
use crate::kernels::matmul::{copy_to_rows, dot, multiply};
use crate::kernels::parallel::{Tiling, for_each};
use crate::kernels::vector::{Element, LANES, load, prefetch, row, row_mut, store};
use fearless_simd::{Level, dispatch, prelude::*};
use ndarray::{
    Array2, ArrayView1, ArrayView2, ArrayView3, ArrayView4, ArrayViewMut, ArrayViewMut2, ArrayViewMut3,
    ArrayViewMut4, RemoveAxis, s,
};
use std::ops::Range;

const QUERIES: usize = 32;
pub const KEYS: usize = 64;

/// Arrays are (batch, heads, time, head_dim). The queries are the last of the keys, which may have fewer heads.
pub struct Attention<'a, T> {
    pub query: ArrayView4<'a, T>,
    pub key: ArrayView4<'a, T>,
    pub value: ArrayView4<'a, T>,
    /// (batch or 1, queries): how many keys before its own each query sees; less than `window`.
    pub reach: ArrayView2<'a, i64>,
    pub window: usize,
    pub dropout: Dropout,
}

/// The scores of some queries of one head, against some keys.
pub struct Block<'a> {
    pub sequence: usize,
    pub head: usize,
    pub queries: Range<usize>,
    pub keys: Range<usize>,
    /// The keys to be weighed. The others are a margin, whose weights must be 0.
    pub inner: Range<usize>,
    pub dropout: Dropout,
    reach: ArrayView1<'a, i64>,
    cached: usize,
    first_row: usize,
}

impl Block<'_> {
    /// The keys that a query sees; the last is its own.
    #[inline(always)]
    pub fn seen(&self, query: usize) -> Range<usize> {
        (self.cached + query).saturating_sub(self.reach[query] as usize)..self.cached + query + 1
    }

    /// The block's columns in which a query sees a key.
    #[inline(always)]
    pub fn columns(&self, query: usize) -> Range<usize> {
        let (seen, Range { start, end }) = (self.seen(query), self.keys.clone());
        seen.start.clamp(start, end) - start..seen.end.clamp(start, end) - start
    }

    /// What a query's random numbers are drawn from.
    #[inline(always)]
    pub fn row_key<S: Simd>(&self, simd: S, query: usize) -> fearless_simd::u32x16<S> {
        self.dropout.row_key(simd, self.first_row + query)
    }
}

/// Each head's part of an array whose first two axes are the batch and the heads.
pub fn by_head<T: Send, D: RemoveAxis<Smaller: RemoveAxis>>(
    array: ArrayViewMut<'_, T, D>,
) -> impl Iterator<Item = ArrayViewMut<'_, T, <D::Smaller as ndarray::Dimension>::Smaller>> + Send {
    array.into_outer_iter_mut().flat_map(ArrayViewMut::into_outer_iter_mut)
}

/// Copies rows from one element type to another, times `scale`.
fn convert<A: Element, B: Element>(from: ArrayView2<A>, scale: f32, mut to: ArrayViewMut2<B>) {
    dispatch!(Level::new(), simd => {
        for index in 0..from.nrows() {
            let ahead = (index + 12).min(from.nrows() - 1);
            for i in 0..from.ncols().div_ceil(LANES) {
                prefetch(row(from.row(ahead)), i);
                prefetch(row(to.row(ahead)), i);
            }
            let (from, to) = (row(from.row(index)), row_mut(to.row_mut(index)));
            for i in 0..from.len().div_ceil(LANES) {
                store(load(simd, from, i) * scale, to, i);
            }
        }
    });
}

fn widened<T: Element>(from: ArrayView2<T>, scale: f32) -> Array2<f32> {
    let mut wide = Array2::zeros(from.dim());
    convert(from, scale, wide.view_mut());
    wide
}

fn matrix(room: &mut [f32], rows: usize, columns: usize) -> ArrayViewMut2<'_, f32> {
    ArrayViewMut2::from_shape((rows, columns), room).expect("there is room for the largest block")
}

/// The results of `forward`, and the gradient of its output.
pub struct Given<'a> {
    pub output: ArrayView4<'a, f32>,
    pub normaliser: ArrayView3<'a, f32>,
    pub grad: ArrayView4<'a, f32>,
}

impl<T: Element> Attention<'_, T> {
    fn scale(&self) -> f32 {
        (self.query.dim().3 as f32).sqrt().recip()
    }

    fn threads(&self, most: usize) -> usize {
        let (batch, heads, time, width) = self.query.dim();
        let keys = self.key.dim().2.min(self.window);
        Tiling::new((batch * heads, time + width, keys), usize::MAX, most).threads
    }

    /// The `index`th head of the batch, as a block of nothing yet, with its scaled query, its key and its value.
    fn head(&self, index: usize) -> (Block<'_>, [Array2<f32>; 3]) {
        let ((_, heads, time, _), (_, shared, total, _)) = (self.query.dim(), self.key.dim());
        let (sequence, head) = (index / heads, index % heads);
        let block = Block {
            sequence,
            head,
            queries: 0..0,
            keys: 0..0,
            inner: 0..0,
            dropout: self.dropout,
            reach: self.reach.row(sequence % self.reach.nrows()),
            cached: total - time,
            first_row: index * time,
        };
        let [key, value] = [&self.key, &self.value]
            .map(|array| widened(array.slice(s![sequence, head * shared / heads, .., ..]), 1.0));
        (block, [widened(self.query.slice(s![sequence, head, .., ..]), self.scale()), key, value])
    }

    /// `weigh` turns a block of scores into weights, and gives the log of each softmax's denominator. It is
    /// handed its head's item of `extras`.
    pub fn forward<E: Send>(
        &self,
        (output, normaliser): (ArrayViewMut4<f32>, ArrayViewMut3<f32>),
        extras: impl Iterator<Item = E>,
        weigh: impl Fn(&Block, &mut E, ArrayViewMut2<f32>, &mut [f32]) + Sync,
        threads: usize,
    ) {
        let (time, total) = (self.query.dim().2, self.key.dim().2);
        let heads = by_head(output).zip(by_head(normaliser)).zip(extras).enumerate();
        for_each(self.threads(threads), heads, |(index, ((mut output, normaliser), mut extra))| {
            let ((mut block, [query, key, value]), normaliser) = (self.head(index), row_mut(normaliser));
            let mut turned = Array2::zeros(key.t().dim());
            copy_to_rows(key.t(), turned.view_mut(), 1);
            let mut room = vec![0.0; QUERIES.min(time) * total.min(self.window + QUERIES)];
            for rows in (0..time).step_by(QUERIES).map(|start| start..time.min(start + QUERIES)) {
                let keys =
                    (block.cached + rows.start + 1).saturating_sub(self.window)..block.cached + rows.end;
                (block.queries, block.keys, block.inner) = (rows.clone(), keys.clone(), keys.clone());
                let mut scores = matrix(&mut room, rows.len(), keys.len());
                multiply(
                    query.slice(s![rows.clone(), ..]),
                    turned.slice(s![.., keys.clone()]),
                    false,
                    scores.view_mut(),
                );
                weigh(&block, &mut extra, scores.view_mut(), &mut normaliser[rows.clone()]);
                multiply(scores.view(), value.slice(s![keys, ..]), false, output.slice_mut(s![rows, ..]));
            }
        });
    }

    /// Fills the gradients of the query, the key and the value, all three with the query's heads. `weigh` is given
    /// each query's normaliser and the mean of its weights' gradients. It turns the scores into weights, and
    /// the weights' gradients into the scores'.
    pub fn backward<E: Send>(
        &self,
        (given, margin): (&Given, usize),
        [grad_query, grad_key, grad_value]: [ArrayViewMut4<T>; 3],
        extras: impl Iterator<Item = E>,
        weigh: impl Fn(&Block, &mut E, &[[f32; 2]], ArrayViewMut2<f32>, ArrayViewMut2<f32>) + Sync,
        threads: usize,
    ) {
        let (time, total) = (self.query.dim().2, self.key.dim().2);
        let heads =
            by_head(grad_query).zip(by_head(grad_key)).zip(by_head(grad_value)).zip(extras).enumerate();
        for_each(
            self.threads(threads),
            heads,
            |(index, (((grad_query, grad_key), grad_value), mut extra))| {
                let (mut block, [query, key, value]) = self.head(index);
                let [grad, output] = [&given.grad, &given.output]
                    .map(|array| array.slice(s![block.sequence, block.head, .., ..]));
                let (grad, normaliser) =
                    (widened(grad, 1.0), given.normaliser.slice(s![block.sequence, block.head, ..]));
                let (output, mut totals) = (widened(output, 1.0), vec![[0.0; 2]; time]);
                dispatch!(Level::new(), simd => for (t, total) in totals.iter_mut().enumerate() {
                    *total = [normaliser[t], dot(simd, row(output.row(t)), row(grad.row(t)))];
                });
                let mut sums = [&query, &key, &value].map(|like| Array2::zeros(like.dim()));
                let [mut room, mut more] =
                    [(); 2].map(|()| vec![0.0; time.min(self.window + KEYS) * (KEYS + 2 * margin)]);
                for start in ((block.cached + 1).saturating_sub(self.window)..total).step_by(KEYS) {
                    let inner = start..total.min(start + KEYS);
                    let rows = start.saturating_sub(block.cached)
                        ..time.min(inner.end + self.window - 1 - block.cached);
                    let keys = start.saturating_sub(margin)..total.min(inner.end + margin);
                    (block.queries, block.keys, block.inner) = (rows.clone(), keys.clone(), inner);
                    let (mut scores, mut grads) = (
                        matrix(&mut room, rows.len(), keys.len()),
                        matrix(&mut more, rows.len(), keys.len()),
                    );
                    let (by_query, by_key) = (s![rows.clone(), ..], s![keys, ..]);
                    multiply(query.slice(by_query), key.slice(by_key).t(), false, scores.view_mut());
                    multiply(grad.slice(by_query), value.slice(by_key).t(), false, grads.view_mut());
                    weigh(&block, &mut extra, &totals[rows], scores.view_mut(), grads.view_mut());
                    multiply(grads.view(), key.slice(by_key), true, sums[0].slice_mut(by_query));
                    multiply(grads.t(), query.slice(by_query), true, sums[1].slice_mut(by_key));
                    multiply(scores.t(), grad.slice(by_query), true, sums[2].slice_mut(by_key));
                }
                for ((sum, scale), out) in
                    sums.iter().zip([self.scale(), 1.0, 1.0]).zip([grad_query, grad_key, grad_value])
                {
                    convert(sum.view(), scale, out);
                }
            },
        );
    }
}
