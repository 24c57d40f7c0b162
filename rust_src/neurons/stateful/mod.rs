//! A bank of stateful neurons between its two matrix products: gates, scan, mix and dropout in one pass.
//!
//! Forward keeps the state only once every `CHUNK` tokens. Backward takes the chunks last to first; it
//! replays each one, noting how the gradient of the state spreads, and then walks those notes in reverse.

#[cfg(feature = "python")]
mod python;

use crate::kernels::dropout::Dropout;
use crate::kernels::math::{exp_and_expm1, gelu, sigmoid, softplus, tanh};
use crate::kernels::parallel::{Tiling, for_each};
use crate::kernels::vector::{
    Element, LANES, Vector, load, load_all, prefetch, row, row_mut, splat, store, store_all,
};
use fearless_simd::{Level, dispatch, prelude::*};
use ndarray::{
    ArrayView1, ArrayView2, ArrayView3, ArrayView4, ArrayViewMut1, ArrayViewMut2, ArrayViewMut3,
    ArrayViewMut4, Axis, s,
};
use std::ops::Range;

pub const CHUNK: usize = 16;
/// A chunk's notes on this many neurons stay in the second-level cache.
const WIDEST: usize = 256;

// The parts of a projection, and the rows of the per-neuron parameters.
const RAW: usize = 0;
const GATE: usize = 1;
const MODULATION: usize = 2;
const DELTA: usize = 3;
const RATE: usize = 0;
const STATE_WEIGHT: usize = 1;
const DELTA_BIAS: usize = 2;

/// What both passes read.
pub struct Bank<'a, T> {
    /// (batch, time, parts, neurons). With three parts there is no delta, and the decay is fixed.
    pub projected: ArrayView4<'a, T>,
    /// (3, neurons)
    pub parameters: ArrayView2<'a, f32>,
    /// (batch, time)
    pub reset: ArrayView2<'a, bool>,
    pub dropout: Dropout,
}

impl<T: Element> Bank<'_, T> {
    fn tiling(&self, threads: usize) -> Tiling {
        let (batch, time, _, neurons) = self.projected.dim();
        Tiling::new((batch, time, neurons), WIDEST, threads)
    }

    fn tile(&self, sequence: usize, neurons: Range<usize>) -> Tile<'_, T> {
        Tile {
            projected: self.projected.slice(s![sequence, .., .., neurons.clone()]),
            parameters: [RATE, STATE_WEIGHT, DELTA_BIAS]
                .map(|i| &row(self.parameters.row(i))[neurons.clone()]),
            reset: self.reset.row(sequence),
            dropout: self.dropout,
            first_row: sequence * self.reset.ncols(),
            first_neuron: neurons.start,
        }
    }
}

/// One sequence's share of a `Bank`, over a range of neurons.
struct Tile<'a, T> {
    projected: ArrayView3<'a, T>,
    parameters: [&'a [f32]; 3],
    reset: ArrayView1<'a, bool>,
    dropout: Dropout,
    first_row: usize,
    first_neuron: usize,
}

type Delta<S> = (Vector<S>, Vector<S>);

#[inline(always)]
fn unit_deltas<S: Simd>(simd: S, vectors: usize) -> Vec<Delta<S>> {
    vec![(splat(simd, 1.0), splat(simd, 0.0)); vectors]
}

/// One vector of neurons at one token. Forward never reads the slopes, so it does not compute them.
struct Neurons<S: Simd> {
    direct: Vector<S>,
    direct_slope: Vector<S>,
    content: Vector<S>,
    gate: Vector<S>,
    gain: Vector<S>,
    delta: Vector<S>,
    delta_slope: Vector<S>,
    rate: Vector<S>,
    decay: Vector<S>,
    intake: Vector<S>,
    state_weight: Vector<S>,
    state: Vector<S>,
    mixed: Vector<S>,
}

/// A gradient `g` of one token's state sends `g * factor` to each of these, on top of the two `direct_*`.
#[derive(Clone, Copy)]
struct Note<S: Simd> {
    direct_grad_state: Vector<S>,
    direct_grad_raw: Vector<S>,
    raw: Vector<S>,
    gate: Vector<S>,
    delta: Vector<S>,
    rate: Vector<S>,
    /// The share of `g` that does not reach the previous state.
    forgotten: Vector<S>,
}

/// `value * decay`, from `intake = 1 - decay`: a decay close to 1 would have lost digits that this keeps.
#[inline(always)]
fn decayed<S: Simd>(value: Vector<S>, intake: Vector<S>) -> Vector<S> {
    (-intake).mul_add(value, value)
}

impl<T: Element> Tile<'_, T> {
    /// The rows of token `t`; the last is empty when the decay is fixed.
    #[inline(always)]
    fn token(&self, t: usize) -> [&[T]; 4] {
        let mut parts: [&[T]; 4] = [&[]; 4];
        for (slot, part) in parts.iter_mut().zip(self.projected.index_axis(Axis(0), t).into_outer_iter()) {
            *slot = row(part);
        }
        parts
    }

    /// A token's step sizes and their slopes. They head the longest chain of dependent operations, which
    /// the processor overlaps far better when it is cut here. With a fixed decay they stay as they are.
    #[inline(always)]
    fn deltas<S: Simd>(&self, simd: S, token: [&[T]; 4], deltas: &mut [Delta<S>]) {
        if !token[DELTA].is_empty() {
            for (i, delta) in deltas.iter_mut().enumerate() {
                *delta = softplus(load(simd, token[DELTA], i) + load(simd, self.parameters[DELTA_BIAS], i));
            }
        }
    }

    /// The rest of the bank's equations, for the `i`th vector of neurons.
    #[inline(always)]
    fn step<S: Simd>(
        &self,
        token: [&[T]; 4],
        i: usize,
        (delta, delta_slope): Delta<S>,
        previous: Vector<S>,
    ) -> Neurons<S> {
        let simd = previous.simd;
        let raw = load(simd, token[RAW], i);
        let (direct, direct_slope) = gelu(raw);
        let content = tanh(raw);
        let gate = sigmoid(load(simd, token[GATE], i));
        // 1 + tanh(m), in a form that does not cancel when m is very negative.
        let gain = sigmoid(load(simd, token[MODULATION], i) * 2.0) * 2.0;

        let rate = load(simd, self.parameters[RATE], i);
        let (decay, decay_minus_one) = exp_and_expm1(-(delta * rate));
        let intake = -decay_minus_one;
        let state = (intake * gate).mul_add(content, decayed(previous, intake));
        let state_weight = load(simd, self.parameters[STATE_WEIGHT], i);
        let mixed = state_weight.mul_add(state - direct, direct);
        #[rustfmt::skip]
        return Neurons {
            direct, direct_slope, content, gate, gain, delta, delta_slope, rate, decay, intake,
            state_weight, state, mixed,
        };
    }

    #[inline(always)]
    fn forward<S: Simd>(
        &self,
        simd: S,
        initial: &[f32],
        mut hidden: ArrayViewMut2<T>,
        mut checkpoints: ArrayViewMut2<f32>,
        last: &mut [f32],
    ) {
        let mut states = load_all(simd, initial);
        let mut deltas = unit_deltas(simd, states.len());
        for t in 0..hidden.nrows() {
            if t % CHUNK == 0 {
                store_all(&states, row_mut(checkpoints.row_mut(t / CHUNK)));
            }
            if self.reset[t] {
                states.fill(splat(simd, 0.0));
            }
            let (token, hidden) = (self.token(t), row_mut(hidden.row_mut(t)));
            let key = self.dropout.row_key(simd, self.first_row + t);
            let ahead = self.token((t + 2).min(self.reset.len() - 1));
            self.deltas(simd, token, &mut deltas);
            for (i, (state, delta)) in states.iter_mut().zip(&deltas).enumerate() {
                ahead.iter().for_each(|part| prefetch(part, i));
                let neurons = self.step(token, i, *delta, *state);
                *state = neurons.state;
                let output = neurons.mixed * neurons.gain;
                store(self.dropout.apply(output, key, self.first_neuron + i * LANES), hidden, i);
            }
        }
        store_all(&states, last);
    }

    /// Advances `states` over token `t`, takes its notes, and writes the gradients that need no later token.
    #[inline(always)]
    fn replay<S: Simd>(
        &self,
        t: usize,
        (states, deltas): (&mut [Vector<S>], &mut [Delta<S>]),
        grad_hidden: ArrayView2<T>,
        grad_token: [&mut [T]; 4],
        grad_state_weight: &mut [Vector<S>],
        notes: &mut Vec<Note<S>>,
    ) {
        let simd = states[0].simd;
        let (zero, one) = (splat(simd, 0.0), splat(simd, 1.0));
        let (token, key, reset) =
            (self.token(t), self.dropout.row_key(simd, self.first_row + t), self.reset[t]);
        // The chunk before this one comes next.
        let next = t.saturating_sub(CHUNK);
        let (ahead, grad_ahead, grad_hidden) =
            (self.token(next), row(grad_hidden.row(next)), row(grad_hidden.row(t)));
        self.deltas(simd, token, deltas);
        for (i, (state, delta)) in states.iter_mut().zip(deltas).enumerate() {
            ahead.iter().for_each(|part| prefetch(part, i));
            grad_token.iter().for_each(|part| prefetch(part, i));
            prefetch(grad_ahead, i);
            let previous = if reset { zero } else { *state };
            let n = self.step(token, i, *delta, previous);
            *state = n.state;
            let grad_output =
                self.dropout.apply(load(simd, grad_hidden, i), key, self.first_neuron + i * LANES);
            let grad_mixed = grad_output * n.gain;
            store(grad_mixed * n.mixed * (-n.gain + 2.0), grad_token[MODULATION], i);
            grad_state_weight[i] += grad_mixed * (n.state - n.direct);
            let grad_exponent = n.decay * (n.gate * n.content - previous);
            notes.push(Note {
                direct_grad_state: grad_mixed * n.state_weight,
                direct_grad_raw: grad_mixed * (one - n.state_weight) * n.direct_slope,
                raw: n.intake * n.gate * (one - n.content * n.content),
                gate: n.intake * n.content * n.gate * (one - n.gate),
                delta: grad_exponent * n.rate * n.delta_slope,
                rate: grad_exponent * n.delta,
                forgotten: if reset { one } else { n.intake },
            });
        }
    }

    #[inline(always)]
    fn backward<S: Simd>(&self, simd: S, given: TileGiven<T>, mut grads: TileGradients<T>) {
        let (time, parts, _) = self.projected.dim();
        let mut from_later = load_all(simd, given.grad_last);
        let vectors = from_later.len();
        let mut sums = [(); 3].map(|()| vec![splat(simd, 0.0); vectors]);
        let (mut notes, mut deltas) = (Vec::with_capacity(CHUNK * vectors), unit_deltas(simd, vectors));
        for start in (0..time).step_by(CHUNK).rev() {
            let chunk = start..time.min(start + CHUNK);
            let mut states = load_all(simd, row(given.checkpoints.row(start / CHUNK)));
            notes.clear();
            for t in chunk.clone() {
                let (grad_token, grad_hidden) = (token_mut(&mut grads.projected, t), given.grad_hidden);
                self.replay(
                    t,
                    (&mut states, &mut deltas),
                    grad_hidden,
                    grad_token,
                    &mut sums[STATE_WEIGHT],
                    &mut notes,
                );
            }
            for (t, notes) in chunk.zip(notes.chunks_exact(vectors)).rev() {
                let [grad_raw, grad_gate, _, grad_delta] = token_mut(&mut grads.projected, t);
                for (i, note) in notes.iter().enumerate() {
                    let grad_state = note.direct_grad_state + from_later[i];
                    from_later[i] = decayed(grad_state, note.forgotten);
                    store(grad_state.mul_add(note.raw, note.direct_grad_raw), grad_raw, i);
                    store(grad_state * note.gate, grad_gate, i);
                    sums[RATE][i] += grad_state * note.rate;
                    if parts > DELTA {
                        store(grad_state * note.delta, grad_delta, i);
                        sums[DELTA_BIAS][i] += grad_state * note.delta;
                    }
                }
            }
        }
        store_all(&from_later, row_mut(grads.initial));
        for (sum, out) in sums.iter().zip(grads.parameters.rows_mut()) {
            store_all(sum, row_mut(out));
        }
    }
}

#[inline(always)]
fn token_mut<'a, T>(projected: &'a mut ArrayViewMut3<T>, t: usize) -> [&'a mut [T]; 4] {
    let mut parts = projected.index_axis_mut(Axis(0), t).into_outer_iter_mut();
    [(); 4].map(|()| parts.next().map_or(&mut [][..], row_mut))
}

struct TileGiven<'a, T> {
    checkpoints: ArrayView2<'a, f32>,
    grad_hidden: ArrayView2<'a, T>,
    grad_last: &'a [f32],
}

struct TileGradients<'a, T> {
    projected: ArrayViewMut3<'a, T>,
    parameters: ArrayViewMut2<'a, f32>,
    initial: ArrayViewMut1<'a, f32>,
}

/// Fills `hidden` (batch, time, neurons), `checkpoints` (batch, chunks, neurons) and `last` (batch, neurons).
pub fn forward<T: Element>(
    bank: &Bank<T>,
    initial: ArrayView2<f32>,
    hidden: ArrayViewMut3<T>,
    checkpoints: ArrayViewMut3<f32>,
    last: ArrayViewMut2<f32>,
    threads: usize,
) {
    let tiling = bank.tiling(threads);
    let parts = tiling.split(hidden).zip(tiling.split(checkpoints)).zip(tiling.split(last));
    for_each(tiling.threads, tiling.tiles().zip(parts), |((sequence, neurons), parts)| {
        let ((hidden, checkpoints), last) = parts;
        let initial = &row(initial.row(sequence))[neurons.clone()];
        let tile = bank.tile(sequence, neurons);
        dispatch!(Level::new(), simd => tile.forward(simd, initial, hidden, checkpoints, row_mut(last)));
    });
}

/// Fills `gates` (batch, 3, time, neurons) with the gate, the decay and the update, none of which needs the state.
pub fn gates(bank: &Bank<f32>, gates: ArrayViewMut4<f32>, threads: usize) {
    let tiling = bank.tiling(threads);
    for_each(tiling.threads, tiling.tiles().zip(tiling.split(gates)), |((sequence, neurons), mut gates)| {
        let (vectors, tile) = (neurons.len().div_ceil(LANES), bank.tile(sequence, neurons));
        dispatch!(Level::new(), simd => {
            let mut deltas = unit_deltas(simd, vectors);
            for (t, mut gates) in gates.axis_iter_mut(Axis(1)).enumerate() {
                let (token, mut rows) = (tile.token(t), gates.rows_mut().into_iter().map(row_mut));
                let mut rows = [(); 3].map(|()| rows.next().expect("there are three"));
                tile.deltas(simd, token, &mut deltas);
                for (i, delta) in deltas.iter().enumerate() {
                    let n = tile.step(token, i, *delta, splat(simd, 0.0));
                    for (value, row) in [n.gate, n.decay, n.state].into_iter().zip(&mut rows) {
                        store(value, row, i);
                    }
                }
            }
        });
    });
}

/// Where `backward` writes. `parameters` is (batch, 3, neurons), for the caller to sum over the batch.
pub struct Gradients<'a, T> {
    pub projected: ArrayViewMut4<'a, T>,
    pub parameters: ArrayViewMut3<'a, f32>,
    pub initial: ArrayViewMut2<'a, f32>,
}

pub fn backward<T: Element>(
    bank: &Bank<T>,
    checkpoints: ArrayView3<f32>,
    grad_hidden: ArrayView3<T>,
    grad_last: ArrayView2<f32>,
    grads: Gradients<T>,
    threads: usize,
) {
    let tiling = bank.tiling(threads);
    let parts =
        tiling.split(grads.projected).zip(tiling.split(grads.parameters)).zip(tiling.split(grads.initial));
    for_each(tiling.threads, tiling.tiles().zip(parts), |((sequence, neurons), parts)| {
        let ((projected, parameters), initial) = parts;
        let given = TileGiven {
            checkpoints: checkpoints.slice(s![sequence, .., neurons.clone()]),
            grad_hidden: grad_hidden.slice(s![sequence, .., neurons.clone()]),
            grad_last: &row(grad_last.row(sequence))[neurons.clone()],
        };
        let (tile, grads) = (bank.tile(sequence, neurons), TileGradients { projected, parameters, initial });
        dispatch!(Level::new(), simd => tile.backward(simd, given, grads));
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use ndarray::{Array2, Array3, Array4};

    const TIME: usize = CHUNK + 3;

    /// The sum of a bank's output, and its gradient with respect to `projected`.
    fn sum_and_gradient(projected: &Array4<f32>) -> (f64, Array4<f32>) {
        let (parameters, initial) = (Array2::from_elem((3, 5), 0.4), Array2::from_elem((1, 5), 0.3));
        let reset = Array2::from_shape_fn((1, TIME), |(_, t)| t == 7);
        let dropout = Dropout { probability: 0.2, seed: 3 };
        let bank =
            Bank { projected: projected.view(), parameters: parameters.view(), reset: reset.view(), dropout };
        let (mut hidden, mut saved) = (Array3::zeros((1, TIME, 5)), Array3::zeros((1, 2, 5)));
        let (mut last, mut grad_parameters) = (initial.clone(), Array3::zeros((1, 3, 5)));
        forward(&bank, initial.view(), hidden.view_mut(), saved.view_mut(), last.view_mut(), 1);
        let mut gradient = projected.clone();
        let grads = Gradients {
            projected: gradient.view_mut(),
            parameters: grad_parameters.view_mut(),
            initial: last.view_mut(),
        };
        backward(
            &bank,
            saved.view(),
            Array3::ones(hidden.dim()).view(),
            Array2::zeros((1, 5)).view(),
            grads,
            1,
        );
        (hidden.mapv(f64::from).sum(), gradient)
    }

    #[test]
    fn backward_matches_finite_differences_across_a_reset_and_a_chunk() {
        for parts in [3, 4] {
            let projected = Array4::from_shape_fn((1, TIME, parts, 5), |(_, t, p, n)| {
                ((t * 31 + p * 7 + n) as f32).sin()
            });
            for (index, slope) in sum_and_gradient(&projected).1.indexed_iter() {
                let [up, down] = [0.01, -0.01].map(|step| {
                    let mut moved = projected.clone();
                    moved[index] += step;
                    sum_and_gradient(&moved).0
                });
                assert!(((up - down) / 0.02 - f64::from(*slope)).abs() < 2e-4, "at {index:?}");
            }
        }
    }
}
