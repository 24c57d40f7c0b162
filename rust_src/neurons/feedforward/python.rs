//! The binding of the activations.

use crate::neurons::feedforward;
use crate::python::*;

export!(activate);

#[pyfunction]
fn activate(
    py: Python,
    projected: Either,
    parts: usize,
    probability: f32,
    seed: Seed,
    grad: Option<Either>,
    out: Either,
    threads: usize,
) -> PyResult<()> {
    with_element!(projected, {
        let (projected, mut out): (In2<T>, Out2<T>) = (projected.extract()?, out.extract()?);
        let grad: Option<In2<T>> = grad.map(|grad| grad.extract()).transpose()?;
        let apply =
            [feedforward::apply::<T, 1>, feedforward::apply::<T, 2>, feedforward::apply::<T, 3>][parts - 1];
        let (projected, grad, out) =
            (projected.as_array(), grad.as_ref().map(In2::as_array), out.as_array_mut());
        let dropout = dropout_of(probability, &seed);
        py.detach(|| apply(projected, dropout, grad, out, threads));
    })
}
