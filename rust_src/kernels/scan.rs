//! The linear recurrence `state[t] = decay[t] * state[t - 1] + update[t]`.

use crate::kernels::parallel::{Tiling, for_each};
use crate::kernels::vector::{Element, LANES, load, load_all, row, row_mut, splat, store, store_all};
use fearless_simd::{Level, dispatch, prelude::*};
use ndarray::{ArrayView2, ArrayView3, ArrayViewMut2, ArrayViewMut3, s};

/// The carried row of this many channels stays in the first-level cache.
const WIDEST: usize = 2048;

/// Fills `states`. Arrays are (batch, time, channels), and `initial` is (batch, channels).
pub fn forward<T: Element>(
    decay: ArrayView3<T>,
    update: ArrayView3<T>,
    initial: ArrayView2<f32>,
    states: ArrayViewMut3<f32>,
    threads: usize,
) {
    let tiling = Tiling::new(update.dim(), WIDEST, threads);
    let tasks = tiling.tiles().zip(tiling.split(states));
    for_each(tiling.threads, tasks, |((sequence, channels), mut states)| {
        let tile = s![sequence, .., channels.clone()];
        let (decay, update) = (decay.slice(tile), update.slice(tile));
        dispatch!(Level::new(), simd => {
            let mut carried = load_all(simd, row(initial.slice(s![sequence, channels])));
            for t in 0..states.nrows() {
                let (decay, update, out) = (row(decay.row(t)), row(update.row(t)), row_mut(states.row_mut(t)));
                for (i, state) in carried.iter_mut().enumerate() {
                    *state = load(simd, decay, i).mul_add(*state, load(simd, update, i));
                    store(*state, out, i);
                }
            }
        });
    });
}

/// Where `backward` writes.
pub struct Gradients<'a, T> {
    pub decay: ArrayViewMut3<'a, T>,
    pub update: ArrayViewMut3<'a, T>,
    pub initial: ArrayViewMut2<'a, f32>,
}

/// The gradient of the state obeys the same recurrence, backwards in time.
pub fn backward<T: Element>(
    decay: ArrayView3<T>,
    initial: ArrayView2<f32>,
    states: ArrayView3<f32>,
    grad_states: ArrayView3<f32>,
    grads: Gradients<T>,
    threads: usize,
) {
    let tiling = Tiling::new(states.dim(), WIDEST, threads);
    let parts = tiling.split(grads.decay).zip(tiling.split(grads.update)).zip(tiling.split(grads.initial));
    for_each(tiling.threads, tiling.tiles().zip(parts), |((sequence, channels), parts)| {
        let ((mut grad_decay, mut grad_update), grad_initial) = parts;
        let tile = s![sequence, .., channels.clone()];
        let (decay, states, grad_states) = (decay.slice(tile), states.slice(tile), grad_states.slice(tile));
        let initial = row(initial.slice(s![sequence, channels]));
        dispatch!(Level::new(), simd => {
            let mut carried = vec![splat(simd, 0.0); initial.len().div_ceil(LANES)];
            for t in (0..states.nrows()).rev() {
                let previous = if t == 0 { initial } else { row(states.row(t - 1)) };
                let (decay, direct) = (row(decay.row(t)), row(grad_states.row(t)));
                let (grad_decay, grad_update) = (row_mut(grad_decay.row_mut(t)), row_mut(grad_update.row_mut(t)));
                for (i, from_later) in carried.iter_mut().enumerate() {
                    let total = load(simd, direct, i) + *from_later;
                    store(total, grad_update, i);
                    store(total * load(simd, previous, i), grad_decay, i);
                    *from_later = total * load(simd, decay, i);
                }
            }
            store_all(&carried, row_mut(grad_initial));
        });
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use ndarray::{Array2, Array3};

    #[test]
    fn a_halving_state_and_its_gradients_follow_the_geometric_series() {
        let shape = (2, 3, 19);
        let (decay, ones) = (Array3::from_elem(shape, 0.5f32), Array3::ones(shape));
        let (initial, mut states) = (Array2::from_elem((2, 19), 4.0), Array3::zeros(shape));
        forward(decay.view(), ones.view(), initial.view(), states.view_mut(), 2);
        assert_eq!(states.slice(s![1, .., 18]).to_vec(), [3.0, 2.5, 2.25]);

        let (mut grad_decay, mut grad_update, mut grad_initial) =
            (ones.clone(), ones.clone(), initial.clone());
        let grads = Gradients {
            decay: grad_decay.view_mut(),
            update: grad_update.view_mut(),
            initial: grad_initial.view_mut(),
        };
        backward(decay.view(), initial.view(), states.view(), ones.view(), grads, 2);
        assert_eq!(grad_update.slice(s![1, .., 18]).to_vec(), [1.75, 1.5, 1.0]);
        assert_eq!(grad_decay.slice(s![1, .., 18]).to_vec(), [7.0, 4.5, 2.5]);
        assert_eq!(grad_initial, Array2::from_elem((2, 19), 0.875));
    }
}
