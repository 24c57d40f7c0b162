//! The bindings of plain and synaptic attention. Both take their first seven arguments alike.

use crate::attention::{Attention, Given, by_head};
use crate::lateral::Lateral;
use crate::python::{Either, In0, dropout_of, with_element};
use crate::release::Release;
use crate::softmax;
use crate::vector::Bf16;
use crate::vesicles::{Estimator, Vesicles};
use numpy::{
    PyArrayDescrMethods, PyReadonlyArray0, PyReadonlyArray2 as In2, PyReadonlyArray3 as In3,
    PyReadonlyArray4 as In4, PyReadwriteArray3 as Out3, PyReadwriteArray4 as Out4, PyReadwriteArray5 as Out5,
    PyUntypedArrayMethods,
};
use pyo3::prelude::*;
use std::iter::repeat;

/// Defines a function of attention's own arguments and then `$rest`, whose `$body` has them as `$attention`.
macro_rules! attention_function {
    ($name:ident($py:ident, $attention:ident, $threads:ident, $($rest:tt)*) $body:block) => {
        #[pyfunction]
        #[allow(clippy::too_many_arguments)]
        fn $name(
            $py: Python, query: Either, key: Either, value: Either, reach: In2<i64>, window: usize,
            probability: f32, seed: In0, $($rest)* $threads: usize,
        ) -> PyResult<()> {
            with_element!(query, {
                let inputs: [In4<T>; 3] = [query.extract()?, key.extract()?, value.extract()?];
                let ([query, key, value], reach) = (inputs.each_ref().map(In4::as_array), reach.as_array());
                let $attention = Attention { query, key, value, reach, window, dropout: dropout_of(probability, &seed) };
                $body
            })
        }
    };
}

/// The radius of lateral inhibition, the estimator, the vesicles and the temperature.
type Options = (usize, usize, usize, f32);

fn release_of<'a>(
    kinetics: &'a In2<f32>,
    noisy: &'a In2<bool>,
    lateral_gain: &PyReadonlyArray0<f32>,
    (radius, estimator, count, temperature): Options,
) -> Release<'a> {
    let estimator = [Estimator::StraightThrough, Estimator::Gumbel, Estimator::Normal][estimator];
    Release {
        kinetics: kinetics.as_array(),
        noisy: noisy.as_array(),
        vesicles: Vesicles { estimator, count, temperature },
        lateral: Lateral { gain: lateral_gain.as_array()[()], radius },
    }
}

attention_function! {
    attention_forward(py, attention, threads, mut output: Out4<f32>, mut normaliser: Out3<f32>,) {
        let outputs = (output.as_array_mut(), normaliser.as_array_mut());
        py.detach(|| attention.forward(outputs, repeat(()), softmax::forward, threads));
    }
}

attention_function! {
    attention_backward(
        py, attention, threads, output: In4<f32>, normaliser: In3<f32>, grad: In4<f32>,
        to_query: Either, to_key: Either, to_value: Either,
    ) {
        let given = Given { output: output.as_array(), normaliser: normaliser.as_array(), grad: grad.as_array() };
        let mut grads: [Out4<T>; 3] = [to_query.extract()?, to_key.extract()?, to_value.extract()?];
        let grads = grads.each_mut().map(Out4::as_array_mut);
        py.detach(|| attention.backward((&given, 0), grads, repeat(()), softmax::backward, threads));
    }
}

attention_function! {
    synaptic_forward(
        py, attention, threads, kinetics: In2<f32>, noisy: In2<bool>, lateral_gain: PyReadonlyArray0<f32>,
        options: Options, mut state: Out4<f32>, mut output: Out4<f32>, mut normaliser: Out3<f32>,
        mut record: Out5<f32>,
    ) {
        let release = release_of(&kinetics, &noisy, &lateral_gain, options);
        let outputs = (output.as_array_mut(), normaliser.as_array_mut());
        let extras = by_head(state.as_array_mut()).zip(by_head(record.as_array_mut()));
        py.detach(|| attention.forward(outputs, extras, |b, e, s, n| release.forward(b, e, s, n), threads));
    }
}

attention_function! {
    synaptic_backward(
        py, attention, threads, kinetics: In2<f32>, noisy: In2<bool>, lateral_gain: PyReadonlyArray0<f32>,
        options: Options, state: In4<f32>, learn: bool, output: In4<f32>, normaliser: In3<f32>, grad: In4<f32>,
        to_query: Either, to_key: Either, to_value: Either, mut to_kinetics: Out3<f32>,
    ) {
        let release = release_of(&kinetics, &noisy, &lateral_gain, options);
        let given = Given { output: output.as_array(), normaliser: normaliser.as_array(), grad: grad.as_array() };
        let mut grads: [Out4<T>; 3] = [to_query.extract()?, to_key.extract()?, to_value.extract()?];
        let (grads, given) = (grads.each_mut().map(Out4::as_array_mut), (&given, release.lateral.radius));
        let states = state.as_array().into_outer_iter().flat_map(|heads| heads.into_outer_iter());
        let extras = states.zip(by_head(to_kinetics.as_array_mut()));
        let back = if learn { Release::backward::<true> } else { Release::backward::<false> };
        py.detach(|| attention.backward(given, grads, extras, |b, e, t, s, g| back(&release, b, e, t, s, g), threads));
    }
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(attention_forward, module)?)?;
    module.add_function(wrap_pyfunction!(attention_backward, module)?)?;
    module.add_function(wrap_pyfunction!(synaptic_forward, module)?)?;
    module.add_function(wrap_pyfunction!(synaptic_backward, module)?)
}
