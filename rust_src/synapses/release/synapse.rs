//! One query's effect on a row of synapses, and the adjoint of that.
//! `nbs/10_synapses/01_release/01_equations.ipynb` has the equations.

use crate::kernels::math::{ln, sigmoid, softplus};
use crate::kernels::vector::{Vector, splat};
use fearless_simd::prelude::*;

/// Declares `Kinetics`, whose fields are in the order of the Python side's `Kinetics`.
macro_rules! kinetics {
    ($($name:ident),*) => {
        /// The constants of a head's synapses, or their gradients.
        #[derive(Clone, Copy)]
        pub struct Kinetics<T> { $(pub $name: T),* }

        impl<T> From<[T; KINETICS]> for Kinetics<T> {
            #[inline(always)]
            fn from([$($name),*]: [T; KINETICS]) -> Self { Self { $($name),* } }
        }

        impl<T> From<Kinetics<T>> for [T; KINETICS] {
            #[inline(always)]
            fn from(kinetics: Kinetics<T>) -> Self { [$(kinetics.$name),*] }
        }
    };
}

pub const KINETICS: usize = 20;
kinetics! {
    calcium_leak, buffer_leak, refill, reprime, recharge, early_rate, late_rate, alpha_ca, buf_on, buf_off,
    syt_fast_kd, syt_slow_kd, doc2_gain, complexin, unprime, energy_cost, q_beta, lambda_loge, barrier,
    doc2_rate
}

/// What all synapses have in common. Python's `ReleaseConstants` gives and explains the values.
#[derive(Clone, Copy)]
#[cfg_attr(feature = "python", derive(pyo3::FromPyObject))]
pub struct Constants {
    pub doc2_slope: f32,
    pub doc2_threshold: f32,
    pub fast_weight: f32,
    pub slow_weight: f32,
    pub sensor_gain: f32,
    pub priming_gain: f32,
    pub energy_midpoint: f32,
    pub epsilon: f32,
    pub draw_floor: f32,
    pub draw_guard: f32,
}

/// The stores of a synapse, in the order of Python's `Synapse`. Vesicles in flight are kept apart.
pub const STORES: usize = 8;
const CALCIUM: usize = 0;
const BUFFER: usize = 1;
pub const POOL: usize = 2;
const PRIMED: usize = 3;
pub const ENERGY: usize = 4;
const RESERVE: usize = 5;
const EARLY: usize = 6;
const LATE: usize = 7;
pub type Synapse<S> = [Vector<S>; STORES];

/// All that one step of sixteen synapses computes and its adjoint needs.
///
/// The step is one long chain of dependent operations, too long for the processor to overlap with the next.
/// So it is cut into stages, and the caller runs each stage over a whole row before the next.
#[derive(Clone, Copy)]
pub struct Step<S: Simd> {
    /// Minus infinity for a key that the query does not see.
    pub logit: Vector<S>,
    pub before: [Vector<S>; 5],
    drive: Vector<S>,
    gate: Vector<S>,
    pub calcium: Vector<S>,
    doc2: Vector<S>,
    open: Vector<S>,
    /// The share of the pool that is released at once: its probability, or a draw.
    pub share: Vector<S>,
    amplitude: Vector<S>,
    log: Vector<S>,
    /// The stages and the reserve, after taking in and before passing on.
    held: [Vector<S>; 3],
}

impl<S: Simd> Step<S> {
    #[inline(always)]
    pub fn blank(simd: S) -> Self {
        let zero = splat(simd, 0.0);
        Self {
            logit: zero,
            before: [zero; 5],
            drive: zero,
            gate: zero,
            calcium: zero,
            doc2: zero,
            open: zero,
            share: zero,
            amplitude: zero,
            log: zero,
            held: [zero; 3],
        }
    }

    #[inline(always)]
    pub fn excite(&mut self, logit: Vector<S>) {
        self.logit = logit;
        (self.drive, self.gate) = softplus(logit);
    }

    /// The bound share of the buffer's capacity, and the buffer and the flow into it before clipping.
    #[inline(always)]
    fn buffering(&self, k: &Kinetics<f32>) -> (Vector<S>, Vector<S>, Vector<S>) {
        let [calcium, buffer, ..] = self.before;
        let binding = (calcium * k.buf_on).min(1.0);
        let flow = buffer.mul_add(-k.buf_off, binding.mul_add(-buffer, binding));
        (binding, buffer.mul_add(1.0 - k.buffer_leak, flow), flow)
    }

    #[inline(always)]
    pub fn admit(&mut self, synapse: &mut Synapse<S>, k: &Kinetics<f32>, c: &Constants) {
        self.before = [synapse[CALCIUM], synapse[BUFFER], synapse[POOL], synapse[PRIMED], synapse[ENERGY]];
        let (_, buffer, flow) = self.buffering(k);
        self.calcium =
            synapse[CALCIUM].mul_add(1.0 - k.calcium_leak, self.drive.mul_add(k.alpha_ca, -flow)).max(0.0);
        (synapse[CALCIUM], synapse[BUFFER]) = (self.calcium, buffer.max(0.0).min(1.0));
        self.doc2 = sigmoid(self.calcium.mul_add(c.doc2_slope, -c.doc2_slope * c.doc2_threshold));
        self.amplitude = sigmoid((synapse[ENERGY] - c.energy_midpoint) * k.q_beta);
    }

    /// One over calcium plus each sensor's constant, for the price of one division.
    #[inline(always)]
    fn sensors(&self, k: &Kinetics<f32>) -> (Vector<S>, Vector<S>) {
        let (fast, slow) = (self.calcium + k.syt_fast_kd, self.calcium + k.syt_slow_kd);
        let both = splat(fast.simd, 1.0) / (fast * slow);
        (both * slow, both * fast)
    }

    #[inline(always)]
    pub fn sense(&mut self, k: &Kinetics<f32>, c: &Constants) {
        let (fast, slow) = self.sensors(k);
        let syt =
            self.doc2.mul_add(k.doc2_gain, self.calcium * fast.mul_add(c.fast_weight, slow * c.slow_weight));
        self.open = sigmoid(syt.mul_add(c.sensor_gain, (self.before[PRIMED] - k.complexin) * c.priming_gain));
        self.share = self.probability();
    }

    #[inline(always)]
    pub fn probability(&self) -> Vector<S> {
        self.open * self.gate
    }

    #[inline(always)]
    fn if_seen(&self, value: Vector<S>) -> Vector<S> {
        self.logit.simd_eq(f32::NEG_INFINITY).select(splat(value.simd, 0.0), value)
    }

    /// The share of the pool released by both channels.
    #[inline(always)]
    fn fraction(&self, k: &Kinetics<f32>) -> Vector<S> {
        self.if_seen((self.doc2 * k.doc2_rate).mul_add(-self.share + 1.0, self.share))
    }

    #[inline(always)]
    pub fn released(&self, k: &Kinetics<f32>) -> Vector<S> {
        self.fraction(k) * self.before[POOL]
    }

    /// Moves the vesicles on. `in_flight` is the oldest place of the delay line, if there is one.
    #[inline(always)]
    pub fn release(
        &mut self,
        synapse: &mut Synapse<S>,
        in_flight: Option<&mut Vector<S>>,
        k: &Kinetics<f32>,
    ) {
        let (released, [_, _, pool, primed, energy, reserve, early, late]) = (self.released(k), *synapse);
        let early = early + delayed(in_flight, released);
        let late = early.mul_add(k.early_rate, late);
        let reserve = late.mul_add(k.late_rate, reserve);
        self.held = [early, late, reserve];
        synapse[POOL] = reserve.mul_add(k.refill, pool - released);
        synapse[PRIMED] = (primed * released.mul_add(-k.unprime, 1.0)).mul_add(1.0 - k.reprime, k.reprime);
        synapse[ENERGY] =
            released.mul_add(-k.energy_cost, energy).max(0.0).mul_add(1.0 - k.recharge, k.recharge);
        synapse[RESERVE] = reserve * (1.0 - k.refill);
        (synapse[EARLY], synapse[LATE]) = (early * (1.0 - k.early_rate), late * (1.0 - k.late_rate));
    }

    /// The attention logit. `floor` is the half vesicle that keeps the logarithm of a draw finite.
    #[inline(always)]
    pub fn transmit(
        &mut self,
        floor: f32,
        distance: Vector<S>,
        k: &Kinetics<f32>,
        c: &Constants,
    ) -> Vector<S> {
        self.log = ln(((self.fraction(k) + floor) * self.before[POOL]).mul_add(self.amplitude, c.epsilon));
        distance.mul_add(-k.barrier, self.log.mul_add(k.lambda_loge, self.logit))
    }

    /// Takes `adjoint` from the gradient of the state after this step to that of the state before it, and
    /// returns the gradient of the raw logit. With `LEARN`, adds to `sums` the gradients of the kinetics.
    #[inline(always)]
    pub fn back<const LEARN: bool>(
        &self,
        given: Given<S>,
        adjoint: &mut Synapse<S>,
        in_flight: Option<&mut Vector<S>>,
        k: &Kinetics<f32>,
        c: &Constants,
        sums: &mut Kinetics<Vector<S>>,
    ) -> Vector<S> {
        let Given { grad_logit, slope, floor, distance } = given;
        let [
            grad_calcium,
            grad_buffer,
            grad_pool,
            grad_primed,
            grad_energy,
            grad_reserve,
            grad_early,
            grad_late,
        ] = *adjoint;
        let ([calcium, buffer, pool, primed, energy], zero) = (self.before, splat(slope.simd, 0.0));
        let (fraction, released) = (self.fraction(k), self.released(k));

        let (left, kept) = (released.mul_add(-k.energy_cost, energy), released.mul_add(-k.unprime, 1.0));
        let grad_left = left.simd_lt(0.0).select(zero, grad_energy * (1.0 - k.recharge));
        let grad_kept = grad_primed * (1.0 - k.reprime);
        let into_reserve = (grad_pool - grad_reserve).mul_add(k.refill, grad_reserve);
        let into_late = (into_reserve - grad_late).mul_add(k.late_rate, grad_late);
        let into_early = (into_late - grad_early).mul_add(k.early_rate, grad_early);
        let grad_released = delayed(in_flight, into_early)
            - grad_pool
            - grad_kept * primed * k.unprime
            - grad_left * k.energy_cost;

        let heard = (fraction + floor) * pool;
        let grad_heard =
            grad_logit * k.lambda_loge * self.amplitude / heard.mul_add(self.amplitude, c.epsilon);
        let grad_amplitude = grad_heard * heard * (-self.amplitude + 1.0);
        let grad_fraction = self.if_seen((grad_released + grad_heard) * pool);
        let grad_async = grad_fraction * (-self.share + 1.0);
        let grad_probability =
            grad_fraction * self.doc2.mul_add(-k.doc2_rate, 1.0) * slope * self.probability();
        let grad_open = grad_probability * (-self.open + 1.0);

        let ((fast, slow), grad_syt) = (self.sensors(k), grad_open * c.sensor_gain);
        let (grad_fast, grad_slow) =
            (grad_syt * fast * fast * c.fast_weight, grad_syt * slow * slow * c.slow_weight);
        let grad_doc2 =
            grad_syt.mul_add(k.doc2_gain, grad_async * k.doc2_rate) * self.doc2 * (-self.doc2 + 1.0);
        let grad_sensed =
            grad_fast.mul_add(k.syt_fast_kd, grad_slow.mul_add(k.syt_slow_kd, grad_doc2 * c.doc2_slope));
        let grad_calcium = self.calcium.simd_gt(0.0).select(grad_calcium + grad_sensed, zero);
        let (binding, unclipped, _) = self.buffering(k);
        let grad_buffer = (unclipped.simd_lt(0.0) | unclipped.simd_gt(1.0)).select(zero, grad_buffer);
        let grad_flow = grad_buffer - grad_calcium;
        let grad_binding = binding.simd_lt(1.0).select(grad_flow * (-buffer + 1.0), zero);

        *adjoint = [
            grad_calcium.mul_add(1.0 - k.calcium_leak, grad_binding * k.buf_on),
            grad_buffer.mul_add(1.0 - k.buffer_leak, -grad_flow * (binding + k.buf_off)),
            grad_released.mul_add(fraction, grad_heard.mul_add(fraction + floor, grad_pool)),
            grad_kept.mul_add(kept, grad_open * c.priming_gain),
            grad_amplitude.mul_add(k.q_beta, grad_left),
            into_reserve,
            into_early,
            into_late,
        ];
        if LEARN {
            let [early, late, reserve] = self.held;
            sums.calcium_leak -= grad_calcium * calcium;
            sums.buffer_leak -= grad_buffer * buffer;
            sums.refill += (grad_pool - grad_reserve) * reserve;
            sums.reprime += grad_primed * primed.mul_add(-kept, 1.0);
            sums.recharge += grad_energy * (-left.max(0.0) + 1.0);
            sums.early_rate += (into_late - grad_early) * early;
            sums.late_rate += (into_reserve - grad_late) * late;
            sums.alpha_ca += grad_calcium * self.drive;
            sums.buf_on += grad_binding * calcium;
            sums.buf_off -= grad_flow * buffer;
            sums.syt_fast_kd -= grad_fast * self.calcium;
            sums.syt_slow_kd -= grad_slow * self.calcium;
            sums.doc2_gain += grad_syt * self.doc2;
            sums.complexin -= grad_open * c.priming_gain;
            sums.unprime -= grad_kept * primed * released;
            sums.energy_cost -= grad_left * released;
            sums.q_beta += grad_amplitude * (energy - c.energy_midpoint);
            sums.lambda_loge += grad_logit * self.log;
            sums.barrier -= grad_logit * distance;
            sums.doc2_rate += grad_async * self.doc2;
        }
        grad_probability.mul_add(-self.gate + 1.0, (grad_calcium * k.alpha_ca).mul_add(self.gate, grad_logit))
    }
}

/// What the adjoint of a step is told.
pub struct Given<S: Simd> {
    /// The gradient of what `transmit` returned.
    pub grad_logit: Vector<S>,
    /// Of the share, against its probability.
    pub slope: Vector<S>,
    pub floor: f32,
    pub distance: Vector<S>,
}

/// What leaves a delay line as `value` enters it. Run backwards in time, it is its own adjoint.
#[inline(always)]
fn delayed<S: Simd>(oldest: Option<&mut Vector<S>>, value: Vector<S>) -> Vector<S> {
    match oldest {
        Some(place) => std::mem::replace(place, value),
        None => value,
    }
}
