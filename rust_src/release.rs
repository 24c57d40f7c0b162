//! The step between synaptic attention's two matrix products, in place on a block of scores.
//!
//! Forward takes a few queries with all the keys they see. Backward takes a few keys with all the queries
//! that see them, and replays those synapses from birth, so nothing that grows with the square is kept.

use crate::dropout::Dropout;
use crate::math::exp_and_expm1;
use crate::parallel::{Tiling, for_each};
use crate::synapse::{Given, KINETICS, Kinetics, STORES, Step, Synapse};
use crate::vector::{LANES, Vector, load, row, row_mut, splat, store};
use crate::vesicles::Vesicles;
use fearless_simd::{Level, dispatch, prelude::*, u32x16};
use ndarray::{ArrayView2, ArrayView3, ArrayViewMut2, ArrayViewMut3, ArrayViewMut4, Axis};
use std::ops::Range;

/// What both directions know of a block. The first axis of every array is batch * heads.
pub struct Block<'a> {
    /// (heads, queries, 5): the first key seen, the query's own key, whether it releases at random, the row
    /// of its random numbers, and its place in the delay line.
    pub queries: ArrayView3<'a, i32>,
    /// (heads, 20)
    pub kinetics: ArrayView2<'a, f32>,
    /// The key of the block's first column.
    pub first_key: usize,
    pub vesicles: Vesicles,
    pub dropout: Dropout,
}

/// One query, and the vectors of a strip of the block's columns in which it sees a key.
struct Query<S: Simd> {
    vectors: Range<usize>,
    /// From the block's first column to the query's own key.
    distance: f32,
    reach: f32,
    noisy: bool,
    floor: f32,
    row_key: u32x16<S>,
    slot: usize,
}

impl<S: Simd> Query<S> {
    #[inline(always)]
    fn new(simd: S, block: &Block, head: usize, query: usize, strip: &Range<usize>) -> Self {
        let [first, own, noisy, id, slot] = [0, 1, 2, 3, 4].map(|field| block.queries[[head, query, field]]);
        let column = |key: i32| (key as usize).saturating_sub(block.first_key);
        let end = column(own + 1).div_ceil(LANES).clamp(strip.start, strip.end);
        Self {
            vectors: (column(first) / LANES).clamp(strip.start, end)..end,
            distance: (own - block.first_key as i32) as f32,
            reach: (own - first) as f32,
            noisy: noisy != 0,
            floor: if noisy != 0 { 0.5 / block.vesicles.count as f32 } else { 0.0 },
            row_key: block.dropout.row_key(simd, id as usize),
            slot: slot as usize,
        }
    }

    #[inline(always)]
    fn distances(&self, vector: usize) -> Vector<S> {
        let lanes = Vector::from_fn(self.row_key.simd, |lane| lane as f32);
        -lanes + (self.distance - (vector * LANES) as f32)
    }
}

/// The synapses of one head, or their adjoints, by vector of keys.
struct Synapses<S: Simd> {
    stores: Vec<Synapse<S>>,
    /// The delay line, slot by slot; empty if there is no delay.
    in_flight: Vec<Vec<Vector<S>>>,
}

#[inline(always)]
fn oldest<S: Simd>(line: &mut [Vec<Vector<S>>], slot: usize, vector: usize) -> Option<&mut Vector<S>> {
    line.get_mut(slot).map(|places| &mut places[vector])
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
        (block, k): (&Block, &Kinetics<f32>),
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
            step.admit(synapse, k);
        }
        for step in steps.iter_mut() {
            step.sense(k);
        }
        if query.noisy {
            for (step, vector) in steps.iter_mut().zip(vectors.clone()) {
                let first = block.first_key + vector * LANES;
                step.share = block.vesicles.draw::<S, false>(step.share, query.row_key, first).0;
            }
        }
        for (((step, synapse), logit), vector) in steps.iter_mut().zip(stores).zip(logits).zip(vectors) {
            step.release(synapse, oldest(&mut self.in_flight, query.slot, vector), k);
            *logit = step.transmit(query.floor, query.distances(vector), k);
        }
    }
}

fn kinetics_of(block: &Block, head: usize) -> Kinetics<f32> {
    std::array::from_fn(|index| block.kinetics[[head, index]]).into()
}

/// Zeroes the columns of a strip that lie outside the vectors that a query sees.
#[inline(always)]
fn clear(values: &mut [f32], strip: &Range<usize>, seen: &Range<usize>) {
    let columns = values.len();
    for unseen in [strip.start..seen.start, seen.end..strip.end] {
        values[columns.min(unseen.start * LANES)..columns.min(unseen.end * LANES)].fill(0.0);
    }
}

/// Turns `scores` (heads, queries, keys) into attention weights after dropout, and advances `state`
/// (heads, stores, keys). `normaliser` (heads, queries) gets the log of each softmax's denominator, and
/// `record` (heads, 5, n, keys) the calcium, pool, release, energy and weights of the last n queries.
pub fn forward(
    block: &Block,
    scores: ArrayViewMut3<f32>,
    state: ArrayViewMut3<f32>,
    normaliser: ArrayViewMut2<f32>,
    record: ArrayViewMut4<f32>,
    threads: usize,
) {
    let (_, queries, keys) = scores.dim();
    let (threads, all) = (Tiling::new(scores.dim(), usize::MAX, threads).threads, 0..keys.div_ceil(LANES));
    let unrecorded = queries - record.len_of(Axis(2));
    let outputs = normaliser.into_outer_iter_mut().zip(record.into_outer_iter_mut());
    let heads = scores.into_outer_iter_mut().zip(state.into_outer_iter_mut()).zip(outputs).enumerate();
    for_each(threads, heads, |(head, ((mut scores, state), (mut normaliser, mut record)))| {
        dispatch!(Level::new(), simd => {
            let (k, mut synapses) = (kinetics_of(block, head), Synapses::load(simd, state.view()));
            let (mut steps, mut logits) = (vec![Step::blank(simd); all.end], vec![splat(simd, 0.0); all.end]);
            for index in 0..queries {
                let (query, scores) = (Query::new(simd, block, head, index, &all), row_mut(scores.row_mut(index)));
                let logits = &mut logits[..query.vectors.len()];
                synapses.answer((block, &k), &query, scores, &mut steps, logits);
                normaliser[index] = crate::softmax::normalise(simd, logits);
                clear(scores, &all, &query.vectors);
                for ((weight, step), vector) in logits.iter().zip(&steps).zip(query.vectors) {
                    let first = block.first_key + vector * LANES;
                    store(block.dropout.apply(*weight, query.row_key, first), scores, vector);
                    if let Some(place) = index.checked_sub(unrecorded) {
                        let signals = [step.calcium, step.before[2], step.released(&k), step.before[4], *weight];
                        for (signal, mut rows) in signals.into_iter().zip(record.outer_iter_mut()) {
                            store(signal, row_mut(rows.row_mut(place)), vector);
                        }
                    }
                }
            }
            synapses.store(state);
        });
    });
}

/// Vectors of keys that are replayed together: enough to fill the processor, with a tape that fits its cache.
const STRIP: usize = 4;

/// Does to `scores` what `forward` does, and turns `grads` from the weights' gradient into the scores'.
/// `totals` (heads, queries, 2) has each query's normaliser and the mean of its `grads` under its weights.
/// With `LEARN`, the gradient of the kinetics is added to `to_kinetics` (heads, 20).
pub fn backward<const LEARN: bool>(
    block: &Block,
    state: ArrayView3<f32>,
    totals: ArrayView3<f32>,
    scores: ArrayViewMut3<f32>,
    grads: ArrayViewMut3<f32>,
    to_kinetics: ArrayViewMut2<f32>,
    threads: usize,
) {
    let (heads, queries, keys) = scores.dim();
    let (threads, vectors) = (Tiling::new(scores.dim(), usize::MAX, threads).threads, keys.div_ceil(LANES));
    let outputs = scores.into_outer_iter_mut().zip(grads.into_outer_iter_mut());
    let mut tasks: Vec<_> = outputs.zip(to_kinetics.into_outer_iter_mut()).enumerate().collect();
    // A tape is large, so each thread makes one and takes its share of the heads.
    for_each(threads, tasks.chunks_mut(heads.div_ceil(threads).max(1)), |tasks| {
        dispatch!(Level::new(), simd => {
            let (zero, one) = (splat(simd, 0.0), splat(simd, 1.0));
            let (mut steps, mut to_logits) = (vec![Step::blank(simd); STRIP * queries], vec![zero; STRIP * queries]);
            for (head, ((scores, grads), to_kinetics)) in tasks {
                let (head, state) = (*head, state.index_axis(Axis(0), *head));
                let (k, mut sums) = (kinetics_of(block, head), Kinetics::from([zero; KINETICS]));
                let (mut synapses, mut adjoints) = (Synapses::load(simd, state), Synapses::zeros(simd, state.dim()));
                for strip in (0..vectors).step_by(STRIP).map(|start| start..vectors.min(start + STRIP)) {
                    let mut taped = 0;
                    for index in 0..queries {
                        let query = Query::new(simd, block, head, index, &strip);
                        let (scores, grads) = (row_mut(scores.row_mut(index)), row_mut(grads.row_mut(index)));
                        let (normaliser, mean) = (totals[[head, index, 0]], totals[[head, index, 1]]);
                        synapses.answer((block, &k), &query, scores, &mut steps[taped..], &mut to_logits[taped..]);
                        for (logit, vector) in to_logits[taped..].iter_mut().zip(query.vectors.clone()) {
                            let weight = exp_and_expm1(*logit - normaliser).0;
                            let dropped = block.dropout.apply(weight, query.row_key, block.first_key + vector * LANES);
                            store(dropped, scores, vector);
                            *logit = weight.mul_add(-mean, dropped * load(simd, grads, vector));
                        }
                        clear(scores, &strip, &query.vectors);
                        clear(grads, &strip, &query.vectors);
                        taped += query.vectors.len();
                    }
                    for index in (0..queries).rev() {
                        let (query, grads) = (Query::new(simd, block, head, index, &strip), row_mut(grads.row_mut(index)));
                        for vector in query.vectors.clone().rev() {
                            taped -= 1;
                            let (step, first) = (&steps[taped], block.first_key + vector * LANES);
                            let slope = match query.noisy {
                                true => block.vesicles.draw::<_, true>(step.probability(), query.row_key, first).1,
                                false => one,
                            };
                            let given =
                                Given { to_logit: to_logits[taped], slope, floor: query.floor, distance: query.distances(vector) };
                            let in_flight = oldest(&mut adjoints.in_flight, query.slot, vector);
                            store(step.back::<LEARN>(given, &mut adjoints.stores[vector], in_flight, &k, &mut sums), grads, vector);
                        }
                    }
                }
                for (total, sum) in to_kinetics.iter_mut().zip(<[_; KINETICS]>::from(sums)) {
                    *total += sum.reduce_sum();
                }
            }
        });
    });
}
