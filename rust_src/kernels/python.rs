//! The bindings of the shared kernels.

use super::attention::Given;
use super::{conv, dropout, grouped, loss, matmul, norm, parallel, rotary, scan, softmax};
use crate::python::*;
use std::iter::repeat;

export!(
    scan_forward,
    scan_backward,
    drop_out,
    one_row,
    copy_to_rows,
    norm_forward,
    norm_backward,
    conv_forward,
    conv_backward,
    rotate,
    cross_entropy,
    grouped_forward,
    grouped_backward,
    attention_forward,
    attention_backward
);
export!(BLOCK_ROWS = parallel::ROWS);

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
fn drop_out(
    py: Python,
    input: Either,
    probability: f32,
    seed: Seed,
    output: Either,
    threads: usize,
) -> PyResult<()> {
    with_element!(input, {
        let (input, mut output): (In2<T>, Out2<T>) = (input.extract()?, output.extract()?);
        let (input, output, mask) = (input.as_array(), output.as_array_mut(), dropout_of(probability, &seed));
        py.detach(|| dropout::apply(input, mask, output, threads));
    })
}

#[pyfunction]
fn one_row(py: Python, x: In1<f32>, weight: In2<f32>, mut out: Out1<f32>, threads: usize) -> PyResult<()> {
    let (x, weight, out) = (x.as_slice()?, weight.as_array(), out.as_slice_mut()?);
    py.detach(|| matmul::one_row(x, weight, out, threads));
    Ok(())
}

#[pyfunction]
fn copy_to_rows(py: Python, matrix: In2<f32>, mut out: Out2<f32>, threads: usize) {
    let (matrix, out) = (matrix.as_array(), out.as_array_mut());
    py.detach(|| matmul::copy_to_rows(matrix, out, threads));
}

#[pyfunction]
fn norm_forward(py: Python, x: In2<f32>, weight: In1<f32>, epsilon: f32, mut out: Out2<f32>, threads: usize) {
    let (x, weight, out) = (x.as_array(), weight.as_array(), out.as_array_mut());
    py.detach(|| norm::forward(x, weight, epsilon, out, threads));
}

#[pyfunction]
fn norm_backward(
    py: Python,
    x: In2<f32>,
    weight: In1<f32>,
    epsilon: f32,
    grad: In2<f32>,
    mut grad_x: Out2<f32>,
    mut grad_weight: Out2<f32>,
    threads: usize,
) {
    let (x, weight, grad) = (x.as_array(), weight.as_array(), grad.as_array());
    let (grad_x, grad_weight) = (grad_x.as_array_mut(), grad_weight.as_array_mut());
    py.detach(|| norm::backward(x, weight, epsilon, grad, grad_x, grad_weight, threads));
}

#[pyfunction]
fn rotate(
    py: Python,
    x: Either,
    cos: In2<f32>,
    sin: In2<f32>,
    turn: (usize, f32),
    out: Either,
    threads: usize,
) -> PyResult<()> {
    with_element!(x, {
        let (x, mut out): (In2<T>, Out2<T>) = (x.extract()?, out.extract()?);
        let (x, angles, out) = (x.as_array(), [cos.as_array(), sin.as_array()], out.as_array_mut());
        py.detach(|| rotary::apply(x, angles, turn, out, threads));
    })
}

#[pyfunction]
fn cross_entropy(
    py: Python,
    targets: In1<i64>,
    logits: Either,
    mut losses: Out1<f32>,
    threads: usize,
) -> PyResult<()> {
    with_element!(logits, {
        let mut logits: Out2<T> = logits.extract()?;
        let (targets, logits, losses) = (targets.as_array(), logits.as_array_mut(), losses.as_array_mut());
        py.detach(|| loss::cross_entropy(targets, logits, losses, threads));
    })
}

#[pyfunction]
fn grouped_forward(
    py: Python,
    rows: In2<f32>,
    weights: In3<f32>,
    offsets: In1<i64>,
    mut output: Out2<f32>,
    threads: usize,
) {
    let (rows, weights, offsets, output) =
        (rows.as_array(), weights.as_array(), offsets.as_array(), output.as_array_mut());
    py.detach(|| grouped::forward(rows, weights, offsets, output, threads));
}

#[pyfunction]
fn grouped_backward(
    py: Python,
    grad: In2<f32>,
    rows: In2<f32>,
    offsets: In1<i64>,
    mut output: Out3<f32>,
    threads: usize,
) {
    let (grad, rows, offsets, output) =
        (grad.as_array(), rows.as_array(), offsets.as_array(), output.as_array_mut());
    py.detach(|| grouped::backward(grad, rows, offsets, output, threads));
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
        grad_query: Either, grad_key: Either, grad_value: Either,
    ) {
        let given = Given { output: output.as_array(), normaliser: normaliser.as_array(), grad: grad.as_array() };
        let mut grads: [Out4<T>; 3] = [grad_query.extract()?, grad_key.extract()?, grad_value.extract()?];
        let grads = grads.each_mut().map(Out4::as_array_mut);
        py.detach(|| attention.backward((&given, 0), grads, repeat(()), softmax::backward, threads));
    }
}

#[pyfunction]
fn conv_forward(
    py: Python,
    x: In3<f32>,
    weight: In2<f32>,
    earlier: In3<f32>,
    position: In2<i64>,
    mut out: Out2<f32>,
    threads: usize,
) {
    let (given, out) = (conv_of(&x, &weight, &earlier, &position), out.as_array_mut());
    py.detach(|| conv::forward(&given, out, threads));
}

#[pyfunction]
fn conv_backward(
    py: Python,
    x: In3<f32>,
    weight: In2<f32>,
    earlier: In3<f32>,
    position: In2<i64>,
    grad: In2<f32>,
    mut grad_x: Out2<f32>,
    mut grad_weight: Out2<f32>,
    threads: usize,
) {
    let (given, grad) = (conv_of(&x, &weight, &earlier, &position), grad.as_array());
    let (grad_x, grad_weight) = (grad_x.as_array_mut(), grad_weight.as_array_mut());
    py.detach(|| conv::backward(&given, grad, grad_x, grad_weight, threads));
}

fn conv_of<'a>(
    x: &'a In3<f32>,
    weight: &'a In2<f32>,
    earlier: &'a In3<f32>,
    position: &'a In2<i64>,
) -> conv::Conv<'a> {
    conv::Conv {
        x: x.as_array(),
        weight: weight.as_array(),
        earlier: earlier.as_array(),
        position: position.as_array(),
    }
}
