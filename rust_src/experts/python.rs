//! The bindings of routing.

use crate::experts;
use crate::python::*;

export!(route_choose, route_sort, route_spread, route_collect, route_dots);

#[pyfunction]
fn route_choose(py: Python, logits: In2<f32>, count: usize, mut chosen: Out2<bool>, _threads: usize) {
    let (logits, chosen) = (logits.as_array(), chosen.as_array_mut());
    py.detach(|| experts::choose(logits, count, chosen));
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
    py.detach(|| experts::sort(chosen, block, place, source, offsets));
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
        py.detach(|| experts::spread(tokens, gates, source, rows, threads));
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
        py.detach(|| experts::collect(rows, gates, place, tokens, threads));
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
        py.detach(|| experts::dots(tokens, rows, place, products, threads));
    })
}
