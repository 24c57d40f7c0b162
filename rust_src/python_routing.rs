//! The expert kernels' part of `neurobench._core`.

use crate::python::{Either, with_element};
use crate::routing::{self, grouped};
use crate::vector::Bf16;
use numpy::{
    PyArrayDescrMethods, PyReadonlyArray1 as In1, PyReadonlyArray2 as In2, PyReadonlyArray3 as In3,
    PyReadwriteArray1 as Out1, PyReadwriteArray2 as Out2, PyReadwriteArray3 as Out3, PyUntypedArrayMethods,
};
use pyo3::prelude::*;

#[pyfunction]
fn route_choose(py: Python, logits: In2<f32>, count: usize, mut chosen: Out2<bool>, _threads: usize) {
    let (logits, chosen) = (logits.as_array(), chosen.as_array_mut());
    py.detach(|| routing::choose(logits, count, chosen));
}

#[pyfunction]
fn route_sort(
    py: Python,
    chosen: In2<bool>,
    block: usize,
    mut place: Out2<i64>,
    mut source: Out1<i64>,
    mut offsets: Out1<i64>,
    _threads: usize,
) {
    let (chosen, place) = (chosen.as_array(), place.as_array_mut());
    let (source, offsets) = (source.as_array_mut(), offsets.as_array_mut());
    py.detach(|| routing::sort(chosen, block, place, source, offsets));
}

#[pyfunction]
fn route_spread(
    py: Python,
    tokens: Either,
    gates: In2<f32>,
    source: In1<i64>,
    rows: Either,
    threads: usize,
) -> PyResult<()> {
    with_element!(tokens, {
        let (tokens, mut rows): (In2<T>, Out2<T>) = (tokens.extract()?, rows.extract()?);
        let (tokens, gates, source) = (tokens.as_array(), gates.as_array(), source.as_array());
        let rows = rows.as_array_mut();
        py.detach(|| routing::spread(tokens, gates, source, rows, threads));
    })
}

#[pyfunction]
fn route_collect(
    py: Python,
    rows: Either,
    gates: In2<f32>,
    place: In2<i64>,
    tokens: Either,
    threads: usize,
) -> PyResult<()> {
    with_element!(rows, {
        let (rows, mut tokens): (In2<T>, Out2<T>) = (rows.extract()?, tokens.extract()?);
        let (rows, gates, place) = (rows.as_array(), gates.as_array(), place.as_array());
        let tokens = tokens.as_array_mut();
        py.detach(|| routing::collect(rows, gates, place, tokens, threads));
    })
}

#[pyfunction]
fn route_dots(
    py: Python,
    tokens: Either,
    rows: Either,
    place: In2<i64>,
    mut products: Out2<f32>,
    threads: usize,
) -> PyResult<()> {
    with_element!(tokens, {
        let (tokens, rows): (In2<T>, In2<T>) = (tokens.extract()?, rows.extract()?);
        let (tokens, rows, place) = (tokens.as_array(), rows.as_array(), place.as_array());
        let products = products.as_array_mut();
        py.detach(|| routing::dots(tokens, rows, place, products, threads));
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

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(grouped_forward, module)?)?;
    module.add_function(wrap_pyfunction!(grouped_backward, module)?)?;
    module.add_function(wrap_pyfunction!(route_choose, module)?)?;
    module.add_function(wrap_pyfunction!(route_sort, module)?)?;
    module.add_function(wrap_pyfunction!(route_spread, module)?)?;
    module.add_function(wrap_pyfunction!(route_collect, module)?)?;
    module.add_function(wrap_pyfunction!(route_dots, module)?)
}
