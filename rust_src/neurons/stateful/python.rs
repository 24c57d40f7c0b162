//! The bindings of the stateful bank.

use crate::kernels::dropout::Dropout;
use crate::neurons::stateful;
use crate::python::*;

export!(bank_forward, bank_gates, bank_backward);
export!(BANK_CHUNK = stateful::CHUNK);

#[pyfunction]
fn bank_forward(
    py: Python,
    projected: Either,
    parameters: In2<f32>,
    reset: In2<bool>,
    probability: f32,
    seed: Seed,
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
        py.detach(|| stateful::forward(&bank, initial, hidden, checkpoints, last, threads));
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
    py.detach(|| stateful::gates(&bank, gates, threads));
}

#[pyfunction]
fn bank_backward(
    py: Python,
    projected: Either,
    parameters: In2<f32>,
    reset: In2<bool>,
    probability: f32,
    seed: Seed,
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
        let grads = stateful::Gradients {
            projected: grad_projected.as_array_mut(),
            parameters: grad_parameters.as_array_mut(),
            initial: grad_initial.as_array_mut(),
        };
        let (checkpoints, grad_hidden, grad_last) =
            (checkpoints.as_array(), grad_hidden.as_array(), grad_last.as_array());
        py.detach(|| stateful::backward(&bank, checkpoints, grad_hidden, grad_last, grads, threads));
    })
}

fn bank_of<'a, T: numpy::Element>(
    projected: &'a In4<T>,
    parameters: &'a In2<f32>,
    reset: &'a In2<bool>,
    dropout: Dropout,
) -> stateful::Bank<'a, T> {
    stateful::Bank {
        projected: projected.as_array(),
        parameters: parameters.as_array(),
        reset: reset.as_array(),
        dropout,
    }
}
