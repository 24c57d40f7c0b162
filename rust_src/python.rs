//! `neurobench._core`, and what each folder's `python.rs` uses: NumPy views in, results written in place, the
//! GIL released meanwhile. A binding's last argument is the number of threads.

use crate::kernels::dropout::Dropout;
pub use crate::kernels::vector::Bf16;
pub use numpy::{
    PyArrayDescrMethods, PyReadonlyArray0 as In0, PyReadonlyArray1 as In1, PyReadonlyArray2 as In2,
    PyReadonlyArray3 as In3, PyReadonlyArray4 as In4, PyReadwriteArray1 as Out1, PyReadwriteArray2 as Out2,
    PyReadwriteArray3 as Out3, PyReadwriteArray4 as Out4, PyReadwriteArray5 as Out5, PyUntypedArrayMethods,
};
pub use pyo3::prelude::*;

/// A float32 or bfloat16 array.
pub type Either<'py> = Bound<'py, numpy::PyUntypedArray>;

/// A seed is a tensor, so that torch's generator and compiler see where it comes from.
pub type Seed<'py> = In0<'py, i64>;

pub fn dropout_of(probability: f32, seed: &Seed) -> Dropout {
    Dropout { probability, seed: seed.as_array()[()] as u64 }
}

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

/// Defines a function of attention's own arguments and then `$rest`, whose `$body` has them as `$attention`.
macro_rules! attention_function {
    ($name:ident($py:ident, $attention:ident, $threads:ident, $($rest:tt)*) $body:block) => {
        #[pyfunction]
        fn $name(
            $py: Python, query: Either, key: Either, value: Either, reach: In2<i64>, window: usize,
            probability: f32, seed: Seed, $($rest)* $threads: usize,
        ) -> PyResult<()> {
            with_element!(query, {
                let inputs: [In4<T>; 3] = [query.extract()?, key.extract()?, value.extract()?];
                let ([query, key, value], reach) = (inputs.each_ref().map(In4::as_array), reach.as_array());
                let $attention = $crate::kernels::attention::Attention {
                    query, key, value, reach, window, dropout: dropout_of(probability, &seed),
                };
                $body
            })
        }
    };
}
pub(crate) use attention_function;

/// A name in `neurobench._core`, and what makes its value.
pub struct Export(pub &'static str, pub fn(&Bound<'_, PyModule>) -> PyResult<Py<PyAny>>);
inventory::collect!(Export);

/// Puts functions, or one `NAME = constant`, into `neurobench._core`.
macro_rules! export {
    ($($function:ident),+ $(,)?) => {
        $(inventory::submit!(Export(stringify!($function), |module| Ok(wrap_pyfunction!($function, module)?.into())));)+
    };
    ($name:ident = $value:expr) => {
        inventory::submit!(Export(stringify!($name), |module| pyo3::IntoPyObjectExt::into_py_any($value, module.py())));
    };
}
pub(crate) use export;

#[pymodule]
fn _core(module: &Bound<'_, PyModule>) -> PyResult<()> {
    for Export(name, value) in inventory::iter::<Export> {
        if module.hasattr(name)? {
            return Err(pyo3::exceptions::PyImportError::new_err(format!(
                "rust_src exports {name} twice; rename one"
            )));
        }
        module.add(name, value(module)?)?;
    }
    Ok(())
}
