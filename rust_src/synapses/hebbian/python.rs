//! The bindings of the fast-weight store and its latch.

use super::latch::{Constants, Latch};
use super::store::Stream;
use crate::python::*;

export!(latch_forward, store_forward, store_backward);

#[pyfunction]
fn latch_forward(
    py: Python,
    output: Either,
    tokens: In3<f32>,
    latch: Latch,
    constants: Constants,
    mut state: Out3<f32>,
    gain: Either,
    mut record: Out4<f32>,
    threads: usize,
) -> PyResult<()> {
    with_element!(output, {
        let (output, mut gain): (In3<T>, Out3<T>) = (output.extract()?, gain.extract()?);
        let (output, tokens, gain) = (output.as_array(), tokens.as_array(), gain.as_array_mut());
        let (state, record) = (state.as_array_mut(), record.as_array_mut());
        py.detach(|| latch.run(constants, (output, tokens), state, gain, record, threads));
    })
}

/// Defines a function of a `Stream`'s arguments and then `$rest`, whose `$body` has them as `$stream`.
macro_rules! stream_function {
    ($name:ident($py:ident, $stream:ident, $threads:ident, $($rest:tt)*) $body:block) => {
        #[pyfunction]
        fn $name(
            $py: Python, query: In3<f32>, key: In3<f32>, value: Either, log_decay: In0<f32>,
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
        py, stream, threads, grad: Either, mut grad_query: Out3<f32>, mut grad_key: Out3<f32>, grad_value: Either,
        mut grad_decay: Out1<f32>,
    ) {
        let (grad, mut grad_value): (In3<T>, Out3<T>) = (grad.extract()?, grad_value.extract()?);
        let (grad, grad_value) = (grad.as_array(), grad_value.as_array_mut());
        let grad_cues = [grad_query.as_array_mut(), grad_key.as_array_mut()];
        let grad_decay = grad_decay.as_slice_mut()?;
        py.detach(|| stream.backward(grad, grad_cues, grad_value, grad_decay, threads));
    }
}
