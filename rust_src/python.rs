//! `neurobench._core`: NumPy views in, results written in place, the GIL released meanwhile.

use crate::dropout::Dropout;
use crate::vector::Bf16;
use crate::{bank, dropout, scan};
use numpy::{
    PyArrayDescrMethods, PyReadonlyArray2 as In2, PyReadonlyArray3 as In3, PyReadonlyArray4 as In4,
    PyReadwriteArray2 as Out2, PyReadwriteArray3 as Out3, PyReadwriteArray4 as Out4, PyUntypedArray,
    PyUntypedArrayMethods,
};
use pyo3::prelude::*;

/// A float32 or bfloat16 array.
pub(crate) type Either<'py> = Bound<'py, PyUntypedArray>;

/// Runs `$body` with `T` as the element type of `$array`.
macro_rules! with_element {
    ($array:ident, $body:block) => {{
        if $array.dtype().itemsize() == size_of::<Bf16>() {
            type T = Bf16;
            $body
        } else {
            type T = f32;
            $body
        }
        Ok(())
    }};
}
pub(crate) use with_element;

#[pymodule]
#[allow(clippy::too_many_arguments)]
mod _core {
    use super::*;

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::python_attention::register(module)?;
        crate::python_synapses::register(module)?;
        crate::python_rows::register(module)?;
        crate::python_routing::register(module)
    }

    #[pymodule_export]
    const CHUNK: usize = bank::CHUNK;

    #[pyfunction]
    fn scan_forward(
        py: Python,
        decay: Either,
        update: Either,
        initial: In2<f32>,
        mut states: Out3<f32>,
        threads: usize,
    ) -> PyResult<()> {
        with_element!(decay, {
            let (decay, update): (In3<T>, In3<T>) = (decay.extract()?, update.extract()?);
            let (decay, update) = (decay.as_array(), update.as_array());
            let (initial, states) = (initial.as_array(), states.as_array_mut());
            py.detach(|| scan::forward(decay, update, initial, states, threads));
        })
    }

    #[pyfunction]
    fn scan_backward(
        py: Python,
        decay: Either,
        initial: In2<f32>,
        states: In3<f32>,
        grad_states: In3<f32>,
        grad_decay: Either,
        grad_update: Either,
        mut grad_initial: Out2<f32>,
        threads: usize,
    ) -> PyResult<()> {
        with_element!(decay, {
            let decay: In3<T> = decay.extract()?;
            let (mut grad_decay, mut grad_update): (Out3<T>, Out3<T>) =
                (grad_decay.extract()?, grad_update.extract()?);
            let grads = scan::Gradients {
                decay: grad_decay.as_array_mut(),
                update: grad_update.as_array_mut(),
                initial: grad_initial.as_array_mut(),
            };
            let (decay, initial) = (decay.as_array(), initial.as_array());
            let (states, grad_states) = (states.as_array(), grad_states.as_array());
            py.detach(|| scan::backward(decay, initial, states, grad_states, grads, threads));
        })
    }

    #[pyfunction]
    fn bank_forward(
        py: Python,
        projected: Either,
        parameters: In2<f32>,
        reset: In2<bool>,
        probability: f32,
        seed: In0,
        initial: In2<f32>,
        hidden: Either,
        mut checkpoints: Out3<f32>,
        mut last: Out2<f32>,
        threads: usize,
    ) -> PyResult<()> {
        with_element!(projected, {
            let (projected, mut hidden): (In4<T>, Out3<T>) = (projected.extract()?, hidden.extract()?);
            let bank = bank_of(&projected, &parameters, &reset, dropout_of(probability, &seed));
            let (initial, hidden) = (initial.as_array(), hidden.as_array_mut());
            let (checkpoints, last) = (checkpoints.as_array_mut(), last.as_array_mut());
            py.detach(|| bank::forward(&bank, initial, hidden, checkpoints, last, threads));
        })
    }

    #[pyfunction]
    fn bank_gates(
        py: Python,
        projected: In4<f32>,
        parameters: In2<f32>,
        reset: In2<bool>,
        mut gates: Out4<f32>,
        threads: usize,
    ) {
        let bank = bank_of(&projected, &parameters, &reset, Dropout { probability: 0.0, seed: 0 });
        let gates = gates.as_array_mut();
        py.detach(|| bank::gates(&bank, gates, threads));
    }

    #[pyfunction]
    fn bank_backward(
        py: Python,
        projected: Either,
        parameters: In2<f32>,
        reset: In2<bool>,
        probability: f32,
        seed: In0,
        checkpoints: In3<f32>,
        grad_hidden: Either,
        grad_last: In2<f32>,
        grad_projected: Either,
        mut grad_parameters: Out3<f32>,
        mut grad_initial: Out2<f32>,
        threads: usize,
    ) -> PyResult<()> {
        with_element!(projected, {
            let (projected, grad_hidden): (In4<T>, In3<T>) = (projected.extract()?, grad_hidden.extract()?);
            let mut grad_projected: Out4<T> = grad_projected.extract()?;
            let bank = bank_of(&projected, &parameters, &reset, dropout_of(probability, &seed));
            let grads = bank::Gradients {
                projected: grad_projected.as_array_mut(),
                parameters: grad_parameters.as_array_mut(),
                initial: grad_initial.as_array_mut(),
            };
            let (checkpoints, grad_hidden, grad_last) =
                (checkpoints.as_array(), grad_hidden.as_array(), grad_last.as_array());
            py.detach(|| bank::backward(&bank, checkpoints, grad_hidden, grad_last, grads, threads));
        })
    }

    #[pyfunction]
    fn drop_out(
        py: Python,
        input: Either,
        probability: f32,
        seed: In0,
        output: Either,
        threads: usize,
    ) -> PyResult<()> {
        with_element!(input, {
            let (input, mut output): (In2<T>, Out2<T>) = (input.extract()?, output.extract()?);
            let (input, output, mask) =
                (input.as_array(), output.as_array_mut(), dropout_of(probability, &seed));
            py.detach(|| dropout::apply(input, mask, output, threads));
        })
    }
}

/// A seed is a tensor, so that torch's generator and compiler see where it comes from.
pub(crate) type In0<'py> = numpy::PyReadonlyArray0<'py, i64>;

pub(crate) fn dropout_of(probability: f32, seed: &In0) -> Dropout {
    Dropout { probability, seed: seed.as_array()[()] as u64 }
}

fn bank_of<'a, T: numpy::Element>(
    projected: &'a In4<T>,
    parameters: &'a In2<f32>,
    reset: &'a In2<bool>,
    dropout: Dropout,
) -> bank::Bank<'a, T> {
    bank::Bank {
        projected: projected.as_array(),
        parameters: parameters.as_array(),
        reset: reset.as_array(),
        dropout,
    }
}
