//! CaMKII, PP1 and BDNF of each unit, token by token.
//! `nbs/10_synapses/02_hebbian/02_latch.ipynb` has the equations.

use crate::kernels::math::sigmoid;
use crate::kernels::parallel::{Tiling, for_each};
use crate::kernels::vector::{Element, LANES, Vector, load, row, row_mut, splat, store};
use fearless_simd::{Level, dispatch, prelude::*};
use ndarray::{ArrayView3, ArrayViewMut3, ArrayViewMut4, s};

/// Python's `LatchConstants` gives and explains the values.
#[derive(Clone, Copy)]
#[cfg_attr(feature = "python", derive(pyo3::FromPyObject))]
pub struct Constants {
    pub activity_rate: f32,
    pub activity_cap: f32,
    pub bdnf_rate: f32,
    pub steepness: f32,
    pub high_activity: f32,
    pub low_activity: f32,
    pub leaky_rise: f32,
    pub leaky_fall: f32,
    pub leaky_pp1_rate: f32,
    pub leaky_midpoint: f32,
    pub leaky_offset: f32,
    pub latch_rise: f32,
    pub feedback: f32,
    pub hill_constant: f32,
    pub pp1_rise: f32,
    pub pp1_fall: f32,
    pub pp1_floor: f32,
    pub gate_slope: f32,
}

#[derive(Clone, Copy)]
#[cfg_attr(feature = "python", derive(pyo3::FromPyObject))]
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
        c: &Constants,
        [activity, m, n, bdnf]: [Vector<S>; 4],
        size: Vector<S>,
        write: Vector<S>,
    ) -> [Vector<S>; 4] {
        let activity = activity.mul_add(1.0 - c.activity_rate, size.min(c.activity_cap) * c.activity_rate);
        let up = sigmoid((activity - c.high_activity) * c.steepness);
        let down = sigmoid((activity - c.low_activity) * -c.steepness);
        let (rise, fall) = (up * (-m + 1.0) * self.camkii_gain, n * m * self.pp1_gain);
        let bdnf = bdnf.mul_add(1.0 - c.bdnf_rate, write * c.bdnf_rate);
        if !self.bistable {
            let n = n.mul_add(1.0 - c.leaky_pp1_rate, down * c.leaky_pp1_rate);
            return [activity, m + rise * c.leaky_rise - fall * c.leaky_fall, n, bdnf];
        }
        let hill = (m * m * m) * (m * m * m);
        let m =
            (m + rise * c.latch_rise - fall + hill * c.feedback / (hill + c.hill_constant)).max(0.0).min(1.0);
        let n = (n + down * (-n + 1.0) * c.pp1_rise - m * n * c.pp1_fall).max(c.pp1_floor).min(1.0);
        [activity, m, n, bdnf]
    }

    #[inline(always)]
    fn gain<S: Simd>(self, c: &Constants, [_, m, n, bdnf]: [Vector<S>; 4]) -> Vector<S> {
        let gate = if self.bistable {
            sigmoid((m - n) * c.gate_slope)
        } else {
            sigmoid(m - c.leaky_midpoint) - c.leaky_offset
        };
        gate * bdnf.mul_add(self.bdnf_gamma, 1.0)
    }

    /// Fills `gain` from `output`, both (batch, time, units), and advances `state` (batch, 4, units). `tokens`
    /// (batch, time, 4) has one over the mean size, the size of the key, and flags for a reset and for a token
    /// that counts. `record` (batch, 0 or time, 3, units) gets CaMKII, PP1 and BDNF.
    pub fn run<T: Element>(
        self,
        constants: Constants,
        (output, tokens): (ArrayView3<T>, ArrayView3<f32>),
        state: ArrayViewMut3<f32>,
        gain: ArrayViewMut3<T>,
        record: ArrayViewMut4<f32>,
        threads: usize,
    ) {
        let (tiling, recorded) = (Tiling::new(output.dim(), 1024, threads), !record.is_empty());
        let tasks = tiling.tiles().zip(tiling.split(state)).zip(tiling.split(gain)).zip(tiling.split(record));
        for_each(tiling.threads, tasks, |((((sequence, units), mut state), mut gain), mut record)| {
            dispatch!(Level::new(), simd => {
                let c = constants;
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
                            *level = self.step(&c, *level, size * scale, size * key);
                        }
                    }
                    for (i, level) in levels.iter().enumerate() {
                        store(self.gain(&c, *level), gain, i);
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
