//! The bindings of the kernels that work on one token at a time, and of the small products.

use crate::python::{Either, In0, dropout_of, with_element};
use crate::vector::Bf16;
use crate::{activation, loss, norm, parallel, products, rotary};
use numpy::{
    PyArrayDescrMethods, PyReadonlyArray1 as In1, PyReadonlyArray2 as In2, PyReadwriteArray1 as Out1,
    PyReadwriteArray2 as Out2, PyUntypedArrayMethods,
};
use pyo3::prelude::*;

#[pyfunction]
fn one_row(py: Python, x: In1<f32>, weight: In2<f32>, mut out: Out1<f32>, threads: usize) -> PyResult<()> {
    let (x, weight, out) = (x.as_slice()?, weight.as_array(), out.as_slice_mut()?);
    py.detach(|| products::one_row(x, weight, out, threads));
    Ok(())
}

#[pyfunction]
fn copy_to_rows(py: Python, matrix: In2<f32>, mut out: Out2<f32>, threads: usize) {
    let (matrix, out) = (matrix.as_array(), out.as_array_mut());
    py.detach(|| products::copy_to_rows(matrix, out, threads));
}

#[pyfunction]
fn norm_forward(py: Python, x: In2<f32>, weight: In1<f32>, epsilon: f32, mut out: Out2<f32>, threads: usize) {
    let (x, weight, out) = (x.as_array(), weight.as_array(), out.as_array_mut());
    py.detach(|| norm::forward(x, weight, epsilon, out, threads));
}

#[pyfunction]
#[allow(clippy::too_many_arguments)]
fn norm_backward(
    py: Python,
    x: In2<f32>,
    weight: In1<f32>,
    epsilon: f32,
    grad: In2<f32>,
    mut to_x: Out2<f32>,
    mut to_weight: Out2<f32>,
    threads: usize,
) {
    let (x, weight, grad) = (x.as_array(), weight.as_array(), grad.as_array());
    let (to_x, to_weight) = (to_x.as_array_mut(), to_weight.as_array_mut());
    py.detach(|| norm::backward(x, weight, epsilon, grad, to_x, to_weight, threads));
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
#[allow(clippy::too_many_arguments)]
fn activate(
    py: Python,
    projected: Either,
    parts: usize,
    probability: f32,
    seed: In0,
    grad: Option<Either>,
    out: Either,
    threads: usize,
) -> PyResult<()> {
    with_element!(projected, {
        let (projected, mut out): (In2<T>, Out2<T>) = (projected.extract()?, out.extract()?);
        let grad: Option<In2<T>> = grad.map(|grad| grad.extract()).transpose()?;
        let apply =
            [activation::apply::<T, 1>, activation::apply::<T, 2>, activation::apply::<T, 3>][parts - 1];
        let (projected, grad, out) =
            (projected.as_array(), grad.as_ref().map(In2::as_array), out.as_array_mut());
        let dropout = dropout_of(probability, &seed);
        py.detach(|| apply(projected, dropout, grad, out, threads));
    })
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("ROWS", parallel::ROWS)?;
    module.add_function(wrap_pyfunction!(one_row, module)?)?;
    module.add_function(wrap_pyfunction!(copy_to_rows, module)?)?;
    module.add_function(wrap_pyfunction!(norm_forward, module)?)?;
    module.add_function(wrap_pyfunction!(norm_backward, module)?)?;
    module.add_function(wrap_pyfunction!(rotate, module)?)?;
    module.add_function(wrap_pyfunction!(cross_entropy, module)?)?;
    module.add_function(wrap_pyfunction!(activate, module)?)
}
