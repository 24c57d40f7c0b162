//! CaMKII, PP1 and BDNF of each unit, token by token. `nbs/09_synapses/02_hebbian/02_latch.ipynb` has the equations.

use crate::kernels::math::sigmoid;
use crate::kernels::parallel::{Tiling, for_each};
use crate::kernels::vector::{Element, LANES, Vector, load, row, row_mut, splat, store};
use fearless_simd::{Level, dispatch, prelude::*};
use ndarray::{ArrayView3, ArrayViewMut3, ArrayViewMut4, s};

#[derive(Clone, Copy)]
pub struct Latch {
    pub camkii_gain: f32,
    pub pp1_gain: f32,
    pub bdnf_gamma: f32,
    pub bistable: bool,
}

/// Activity, CaMKII, PP1 and BDNF at the start of a document.
const AT_REST: [f32; 4] = [1.0, 0.0, 1.0, 0.0];

impl Latch {
    /// The next activity, CaMKII, PP1 and BDNF, given a unit's size against the mean and the size of its write.
    #[inline(always)]
    fn step<S: Simd>(
        self,
        [activity, m, n, bdnf]: [Vector<S>; 4],
        size: Vector<S>,
        write: Vector<S>,
    ) -> [Vector<S>; 4] {
        let activity = activity.mul_add(0.9, size.min(3.0) * 0.1);
        let (up, down) = (sigmoid((activity - 1.8) * 12.0), sigmoid((activity - 0.4) * -12.0));
        let (rise, fall) = (up * (-m + 1.0) * self.camkii_gain, n * m * self.pp1_gain);
        let bdnf = bdnf.mul_add(0.985, write * 0.015);
        if !self.bistable {
            return [activity, m + rise * 0.05 - fall * 0.015, n.mul_add(0.985, down * 0.015), bdnf];
        }
        let hill = (m * m * m) * (m * m * m);
        let m = (m + rise * 0.4 - fall + hill * 0.45 / (hill + 0.046_656)).max(0.0).min(1.0);
        [activity, m, (n + down * (-n + 1.0) * 0.5 - m * n * 0.3).max(0.3).min(1.0), bdnf]
    }

    #[inline(always)]
    fn gain<S: Simd>(self, [_, m, n, bdnf]: [Vector<S>; 4]) -> Vector<S> {
        let gate = if self.bistable { sigmoid((m - n) * 6.0) } else { sigmoid(m - 0.5) - 0.3 };
        gate * bdnf.mul_add(self.bdnf_gamma, 1.0)
    }

    /// Fills `gain` from `output`, both (batch, time, units), and advances `state` (batch, 4, units). `tokens`
    /// (batch, time, 4) has one over the mean size, the size of the key, and flags for a reset and for a token
    /// that counts. `record` (batch, 0 or time, 3, units) gets CaMKII, PP1 and BDNF.
    pub fn run<T: Element>(
        self,
        output: ArrayView3<T>,
        tokens: ArrayView3<f32>,
        state: ArrayViewMut3<f32>,
        gain: ArrayViewMut3<T>,
        record: ArrayViewMut4<f32>,
        threads: usize,
    ) {
        let (tiling, recorded) = (Tiling::new(output.dim(), 1024, threads), !record.is_empty());
        let tasks = tiling.tiles().zip(tiling.split(state)).zip(tiling.split(gain)).zip(tiling.split(record));
        for_each(tiling.threads, tasks, |((((sequence, units), mut state), mut gain), mut record)| {
            dispatch!(Level::new(), simd => {
                let rest = [splat(simd, AT_REST[0]), splat(simd, AT_REST[1]), splat(simd, AT_REST[2]), splat(simd, AT_REST[3])];
                let mut levels = vec![rest; units.len().div_ceil(LANES)];
                for (i, level) in levels.iter_mut().enumerate() {
                    for (value, stored) in level.iter_mut().zip(state.rows()) {
                        *value = load(simd, row(stored), i);
                    }
                }
                for (time, gain) in gain.rows_mut().into_iter().enumerate() {
                    let [scale, key, reset, counts] = [0, 1, 2, 3].map(|field| tokens[[sequence, time, field]]);
                    let (output, gain) = (row(output.slice(s![sequence, time, units.clone()])), row_mut(gain));
                    if reset != 0.0 {
                        levels.fill(rest);
                    }
                    if counts != 0.0 {
                        for (i, level) in levels.iter_mut().enumerate() {
                            let size = load(simd, output, i).abs();
                            *level = self.step(*level, size * scale, size * key);
                        }
                    }
                    for (i, level) in levels.iter().enumerate() {
                        store(self.gain(*level), gain, i);
                        for signal in (0..3).filter(|_| recorded) {
                            store(level[signal + 1], row_mut(record.slice_mut(s![time, signal, ..])), i);
                        }
                    }
                }
                for (i, level) in levels.iter().enumerate() {
                    for (value, stored) in level.iter().zip(state.rows_mut()) {
                        store(*value, row_mut(stored), i);
                    }
                }
            });
        });
    }
}
