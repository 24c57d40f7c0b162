//! The bindings of synaptic attention.

use super::Release;
use super::lateral::Lateral;
use super::synapse::Constants;
use super::vesicles::{Estimator, Vesicles};
use crate::kernels::attention::{Given, by_head};
use crate::python::*;

export!(synaptic_forward, synaptic_backward);

/// Defines a function of the fields of Python's `Call` up to its state, and then `$rest`.
macro_rules! release_function {
    ($name:ident($py:ident, $attention:ident, $release:ident, $threads:ident, $($rest:tt)*) $body:block) => {
        attention_function! {
            $name(
                $py, $attention, $threads, kinetics: In2<f32>, noisy: In2<bool>, lateral_gain: In0<f32>, radius: usize,
                estimator: usize, vesicles: usize, temperature: f32, $($rest)*
            ) {
                let estimator = [Estimator::StraightThrough, Estimator::Gumbel, Estimator::Normal][estimator];
                let $release = |constants: Constants| Release {
                    kinetics: kinetics.as_array(),
                    noisy: noisy.as_array(),
                    constants,
                    vesicles: Vesicles { estimator, count: vesicles, temperature, guard: constants.draw_guard },
                    lateral: Lateral { gain: lateral_gain.as_array()[()], radius },
                };
                $body
            }
        }
    };
}

release_function! {
    synaptic_forward(
        py, attention, release_with, threads, mut state: Out4<f32>, constants: Constants, mut output: Out4<f32>,
        mut normaliser: Out3<f32>, mut record: Out5<f32>,
    ) {
        let release = release_with(constants);
        let outputs = (output.as_array_mut(), normaliser.as_array_mut());
        let extras = by_head(state.as_array_mut()).zip(by_head(record.as_array_mut()));
        py.detach(|| attention.forward(outputs, extras, |b, e, s, n| release.forward(b, e, s, n), threads));
    }
}

release_function! {
    synaptic_backward(
        py, attention, release_with, threads, state: In4<f32>, constants: Constants, learn: bool, output: In4<f32>,
        normaliser: In3<f32>, grad: In4<f32>, grad_query: Either, grad_key: Either, grad_value: Either,
        mut grad_kinetics: Out3<f32>,
    ) {
        let release = release_with(constants);
        let given = Given { output: output.as_array(), normaliser: normaliser.as_array(), grad: grad.as_array() };
        let mut grads: [Out4<T>; 3] = [grad_query.extract()?, grad_key.extract()?, grad_value.extract()?];
        let (grads, given) = (grads.each_mut().map(Out4::as_array_mut), (&given, release.lateral.radius));
        let states = state.as_array().into_outer_iter().flat_map(|heads| heads.into_outer_iter());
        let extras = states.zip(by_head(grad_kinetics.as_array_mut()));
        let back = if learn { Release::backward::<true> } else { Release::backward::<false> };
        py.detach(|| attention.backward(given, grads, extras, |b, e, t, s, g| back(&release, b, e, t, s, g), threads));
    }
}
