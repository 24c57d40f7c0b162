//! The bindings of the fast-weight store and its latch.

use crate::fast_weights::Stream;
use crate::latch::Latch;
use crate::python::{Either, with_element};
use crate::vector::Bf16;
use numpy::{
    PyArrayDescrMethods, PyReadonlyArray0, PyReadonlyArray2 as In2, PyReadonlyArray3 as In3,
    PyReadwriteArray3 as Out3, PyReadwriteArray4 as Out4, PyUntypedArrayMethods,
};
use pyo3::prelude::*;

/// Defines a function of a `Stream`'s arguments and then `$rest`, whose `$body` has them as `$stream`.
macro_rules! stream_function {
    ($name:ident($py:ident, $stream:ident, $threads:ident, $($rest:tt)*) $body:block) => {
        #[pyfunction]
        #[allow(clippy::too_many_arguments)]
        fn $name(
            $py: Python, query: In3<f32>, key: In3<f32>, value: Either, log_decay: PyReadonlyArray0<f32>,
            initial: In3<f32>, reset: In2<bool>, active: In2<bool>, $($rest)* $threads: usize,
        ) -> PyResult<()> {
            with_element!(value, {
                let value: In3<T> = value.extract()?;
                let $stream = Stream {
                    query: query.as_array(), key: key.as_array(), value: value.as_array(), initial: initial.as_array(),
                    reset: reset.as_array(), active: active.as_array(), decay: log_decay.as_array()[()].exp(),
                };
                $body
            })
        }
    };
}

stream_function! {
    store_forward(py, stream, threads, read: Either, mut last: Out3<f32>,) {
        let mut read: Out3<T> = read.extract()?;
        let (read, last) = (read.as_array_mut(), last.as_array_mut());
        py.detach(|| stream.forward(read, last, threads));
    }
}

stream_function! {
    store_backward(
        py, stream, threads, grad: Either, mut to_query: Out3<f32>, mut to_key: Out3<f32>, to_value: Either,
        mut to_decay: numpy::PyReadwriteArray1<f32>,
    ) {
        let (grad, mut to_value): (In3<T>, Out3<T>) = (grad.extract()?, to_value.extract()?);
        let (grad, to_value) = (grad.as_array(), to_value.as_array_mut());
        let to_cues = [to_query.as_array_mut(), to_key.as_array_mut()];
        let to_decay = to_decay.as_slice_mut()?;
        py.detach(|| stream.backward(grad, to_cues, to_value, to_decay, threads));
    }
}

#[pyfunction]
#[allow(clippy::too_many_arguments)]
fn latch_forward(
    py: Python,
    output: Either,
    tokens: In3<f32>,
    options: (f32, f32, f32, bool),
    mut state: Out3<f32>,
    gain: Either,
    mut record: Out4<f32>,
    threads: usize,
) -> PyResult<()> {
    let (camkii_gain, pp1_gain, bdnf_gamma, bistable) = options;
    let latch = Latch { camkii_gain, pp1_gain, bdnf_gamma, bistable };
    with_element!(output, {
        let (output, mut gain): (In3<T>, Out3<T>) = (output.extract()?, gain.extract()?);
        let (output, tokens, gain) = (output.as_array(), tokens.as_array(), gain.as_array_mut());
        let (state, record) = (state.as_array_mut(), record.as_array_mut());
        py.detach(|| latch.run(output, tokens, state, gain, record, threads));
    })
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(store_forward, module)?)?;
    module.add_function(wrap_pyfunction!(store_backward, module)?)?;
    module.add_function(wrap_pyfunction!(latch_forward, module)?)
}
