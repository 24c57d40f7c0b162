//! The step between synaptic attention's two matrix products, in place on a block of scores.
//!
//! Keys are independent of each other, so backward can replay a block's synapses from their birth.

pub mod lateral;
#[cfg(feature = "python")]
mod python;
pub mod synapse;
pub mod vesicles;

use crate::kernels::attention::Block;
use crate::kernels::softmax::{normalise, visible, weigh_again};
use crate::kernels::vector::{LANES, Vector, load, row, row_mut, splat, store};
use fearless_simd::{Level, dispatch, prelude::*, u32x16};
use lateral::Lateral;
use ndarray::{ArrayView2, ArrayViewMut1, ArrayViewMut2, ArrayViewMut3, s};
use std::ops::Range;
use synapse::{Constants, ENERGY, Given, KINETICS, Kinetics, POOL, STORES, Step, Synapse};
use vesicles::Vesicles;

pub struct Release<'a> {
    /// (heads, 20)
    pub kinetics: ArrayView2<'a, f32>,
    /// (batch, queries): true where a query releases at random.
    pub noisy: ArrayView2<'a, bool>,
    pub constants: Constants,
    pub vesicles: Vesicles,
    pub lateral: Lateral,
}

/// One query, and the vectors of a block's inner keys in which it sees any.
struct Query<S: Simd> {
    index: usize,
    vectors: Range<usize>,
    first_key: usize,
    /// From the first inner key to the query's own.
    distance: f32,
    reach: f32,
    noisy: bool,
    floor: f32,
    row_key: u32x16<S>,
}

impl<S: Simd> Query<S> {
    #[inline(always)]
    fn new(simd: S, release: &Release, block: &Block, index: usize) -> Self {
        let (seen, Range { start, end }) = (block.seen(index), block.inner.clone());
        let noisy = release.noisy[[block.sequence, index]];
        Self {
            index,
            vectors: (seen.start.clamp(start, end) - start) / LANES
                ..(seen.end.clamp(start, end) - start).div_ceil(LANES),
            first_key: start,
            distance: (seen.end - 1 - start) as f32,
            reach: (seen.len() - 1) as f32,
            noisy,
            floor: if noisy { release.constants.draw_floor / release.vesicles.count as f32 } else { 0.0 },
            row_key: block.row_key(simd, index),
        }
    }

    #[inline(always)]
    fn key(&self, vector: usize) -> usize {
        self.first_key + vector * LANES
    }

    #[inline(always)]
    fn distances(&self, vector: usize) -> Vector<S> {
        let lanes = Vector::from_fn(self.row_key.simd, |lane| lane as f32);
        -lanes + (self.distance - (vector * LANES) as f32)
    }

    /// Zeroes a row of a block but for the vectors that this query sees, and returns its inner keys.
    #[inline(always)]
    fn keep<'a>(&self, block: &Block, values: ArrayViewMut1<'a, f32>) -> &'a mut [f32] {
        let inner = visible(
            row_mut(values),
            block.inner.start - block.keys.start..block.inner.end - block.keys.start,
        );
        visible(inner, self.vectors.start * LANES..inner.len().min(self.vectors.end * LANES));
        inner
    }
}

/// The synapses of one head, or their adjoints, by vector of keys.
struct Synapses<S: Simd> {
    stores: Vec<Synapse<S>>,
    /// The delay line, slot by slot; empty if there is no delay.
    in_flight: Vec<Vec<Vector<S>>>,
}

/// The place of a delay line that a query empties and fills.
#[inline(always)]
fn oldest<'a, S: Simd>(
    line: &'a mut [Vec<Vector<S>>],
    query: &Query<S>,
    vector: usize,
) -> Option<&'a mut Vector<S>> {
    Some(&mut line[query.index.checked_rem(line.len())?][vector])
}

impl<S: Simd> Synapses<S> {
    #[inline(always)]
    fn zeros(simd: S, (stores, keys): (usize, usize)) -> Self {
        let (zero, vectors) = (splat(simd, 0.0), keys.div_ceil(LANES));
        Self { stores: vec![[zero; STORES]; vectors], in_flight: vec![vec![zero; vectors]; stores - STORES] }
    }

    #[inline(always)]
    fn place(&mut self, store: usize, vector: usize) -> &mut Vector<S> {
        match store.checked_sub(STORES) {
            Some(slot) => &mut self.in_flight[slot][vector],
            None => &mut self.stores[vector][store],
        }
    }

    #[inline(always)]
    fn load(simd: S, state: ArrayView2<f32>) -> Self {
        let mut synapses = Self::zeros(simd, state.dim());
        for (index, values) in state.rows().into_iter().enumerate() {
            for vector in 0..synapses.stores.len() {
                *synapses.place(index, vector) = load(simd, row(values), vector);
            }
        }
        synapses
    }

    #[inline(always)]
    fn store(mut self, mut state: ArrayViewMut2<f32>) {
        for (index, values) in state.rows_mut().into_iter().enumerate() {
            let values = row_mut(values);
            for vector in 0..self.stores.len() {
                store(*self.place(index, vector), values, vector);
            }
        }
    }

    /// Answers one query: a step, and an attention logit, for each of its vectors.
    #[inline(always)]
    fn answer(
        &mut self,
        (vesicles, k, c): (Vesicles, &Kinetics<f32>, &Constants),
        query: &Query<S>,
        scores: &[f32],
        steps: &mut [Step<S>],
        logits: &mut [Vector<S>],
    ) {
        let (simd, vectors) = (query.row_key.simd, query.vectors.clone());
        let nearest = (query.distance + 1.0 - scores.len() as f32).max(0.0); // lanes past the block hold no key
        let (stores, steps) = (&mut self.stores[vectors.clone()], &mut steps[..vectors.len()]);
        for (step, vector) in steps.iter_mut().zip(vectors.clone()) {
            let distance = query.distances(vector);
            let unseen = distance.simd_lt(nearest) | distance.simd_gt(query.reach);
            step.excite(unseen.select(splat(simd, f32::NEG_INFINITY), load(simd, scores, vector)));
        }
        for (step, synapse) in steps.iter_mut().zip(stores.iter_mut()) {
            step.admit(synapse, k, c);
        }
        for step in steps.iter_mut() {
            step.sense(k, c);
        }
        if query.noisy {
            for (step, vector) in steps.iter_mut().zip(vectors.clone()) {
                step.share = vesicles.draw::<S, false>(step.share, query.row_key, query.key(vector)).0;
            }
        }
        for (((step, synapse), logit), vector) in steps.iter_mut().zip(stores).zip(logits).zip(vectors) {
            step.release(synapse, oldest(&mut self.in_flight, query, vector), k);
            *logit = step.transmit(query.floor, query.distances(vector), k, c);
        }
    }
}

impl Release<'_> {
    fn kinetics(&self, block: &Block) -> Kinetics<f32> {
        std::array::from_fn(|index| self.kinetics[[block.head, index]]).into()
    }

    /// Turns `scores` into attention weights after dropout, and advances a head's `state` (stores, keys). Its
    /// `record` (5, n, lags) gets the calcium, pool, release, energy and weights of the last n queries.
    pub fn forward(
        &self,
        block: &Block,
        (state, record): &mut (ArrayViewMut2<f32>, ArrayViewMut3<f32>),
        mut scores: ArrayViewMut2<f32>,
        normaliser: &mut [f32],
    ) {
        if self.lateral.radius > 0 {
            self.lateral.inhibit(block, &mut scores);
        }
        let (state, unrecorded) =
            (state.slice_mut(s![.., block.inner.clone()]), self.noisy.ncols() - record.dim().1);
        dispatch!(Level::new(), simd => {
            let (k, c) = (self.kinetics(block), self.constants);
            let mut synapses = Synapses::load(simd, state.view());
            let vectors = synapses.stores.len();
            let (mut steps, mut logits) = (vec![Step::blank(simd); vectors], vec![splat(simd, 0.0); vectors]);
            for ((index, scores), normaliser) in block.queries.clone().zip(scores.rows_mut()).zip(normaliser) {
                let query = Query::new(simd, self, block, index);
                let (scores, logits) = (query.keep(block, scores), &mut logits[..query.vectors.len()]);
                synapses.answer((self.vesicles, &k, &c), &query, scores, &mut steps, logits);
                *normaliser = normalise(simd, logits);
                for ((weight, step), vector) in logits.iter().zip(&steps).zip(query.vectors.clone()) {
                    store(block.dropout.apply(*weight, query.row_key, query.key(vector)), scores, vector);
                    if let Some(place) = index.checked_sub(unrecorded) {
                        let signals = [step.calcium, step.before[POOL], step.released(&k), step.before[ENERGY], *weight];
                        for (signal, mut rows) in signals.into_iter().zip(record.outer_iter_mut()) {
                            by_lag(signal.to_array(), query.distance as usize - vector * LANES, row_mut(rows.row_mut(place)));
                        }
                    }
                }
            }
            synapses.store(state);
        });
    }

    /// Does to `scores` what `forward` does, and turns `grads` from the weights' gradient into the scores'. With
    /// `LEARN`, the gradient of the kinetics is added to `grad_kinetics`.
    pub fn backward<const LEARN: bool>(
        &self,
        block: &Block,
        (state, grad_kinetics): &mut (ArrayView2<f32>, ArrayViewMut1<f32>),
        totals: &[[f32; 2]],
        mut scores: ArrayViewMut2<f32>,
        mut grads: ArrayViewMut2<f32>,
    ) {
        let (raw, state) =
            ((self.lateral.radius > 0).then(|| scores.to_owned()), state.slice(s![.., block.inner.clone()]));
        if raw.is_some() {
            self.lateral.inhibit(block, &mut scores);
        }
        dispatch!(Level::new(), simd => {
            let (k, c) = (self.kinetics(block), self.constants);
            let (zero, one) = (splat(simd, 0.0), splat(simd, 1.0));
            let (mut synapses, mut adjoints) = (Synapses::load(simd, state), Synapses::zeros(simd, state.dim()));
            let most = block.queries.len() * synapses.stores.len();
            let (mut steps, mut grad_logits) = (Vec::with_capacity(most), Vec::with_capacity(most));
            for (row, index) in block.queries.clone().enumerate() {
                let (query, taped) = (Query::new(simd, self, block, index), steps.len());
                let (scores, grads) = (query.keep(block, scores.row_mut(row)), query.keep(block, grads.row_mut(row)));
                steps.resize(taped + query.vectors.len(), Step::blank(simd));
                grad_logits.resize(steps.len(), zero);
                synapses.answer((self.vesicles, &k, &c), &query, scores, &mut steps[taped..], &mut grad_logits[taped..]);
                for (logit, vector) in grad_logits[taped..].iter_mut().zip(query.vectors.clone()) {
                    let (place, grad) = ((query.row_key, query.key(vector)), load(simd, grads, vector));
                    let (weight, grad_logit) = weigh_again(block, place, totals[row], *logit, grad);
                    store(weight, scores, vector);
                    *logit = grad_logit;
                }
            }
            let (mut sums, mut tape) = (Kinetics::from([zero; KINETICS]), steps.iter().zip(grad_logits).rev());
            for (row, index) in block.queries.clone().enumerate().rev() {
                let query = Query::new(simd, self, block, index);
                let grads = query.keep(block, grads.row_mut(row));
                for (vector, (step, grad_logit)) in query.vectors.clone().rev().zip(&mut tape) {
                    let slope = match query.noisy {
                        true => self.vesicles.draw::<_, true>(step.probability(), query.row_key, query.key(vector)).1,
                        false => one,
                    };
                    let given = Given { grad_logit, slope, floor: query.floor, distance: query.distances(vector) };
                    let (adjoint, in_flight) = (&mut adjoints.stores[vector], oldest(&mut adjoints.in_flight, &query, vector));
                    store(step.back::<LEARN>(given, adjoint, in_flight, &k, &c, &mut sums), grads, vector);
                }
            }
            for (total, sum) in grad_kinetics.iter_mut().zip(<[_; KINETICS]>::from(sums)) {
                *total += sum.reduce_sum();
            }
        });
        if let Some(raw) = raw {
            self.lateral.inhibit_backward(block, raw.view(), &mut grads);
        }
    }
}

/// Writes a vector of keys, the first of them `distance` back, to those of their lags that `lags` has.
fn by_lag(values: [f32; LANES], distance: usize, lags: &mut [f32]) {
    for (value, lag) in values.into_iter().zip((0..=distance).rev()) {
        if let Some(place) = lags.get_mut(lag) {
            *place = value;
        }
    }
}
