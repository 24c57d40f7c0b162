//! CPU kernels of neurobench, in the folders of `nbs/`, whose notebooks give the equations and the reference forms.
//!
//! A folder has pure functions on arrays, and a `python.rs` that exports them to `neurobench._core`.
//!
//! The recurrences walk through time and vectorise across channels. No sum crosses from one thread's work
//! to another's, so results do not depend on the number of threads.

// A binding has the arguments of its Python caller.
#![cfg_attr(feature = "python", allow(clippy::too_many_arguments))]

#[cfg(feature = "python")]
mod python;

pub mod experts;
pub mod kernels;
pub mod neurons {
    pub mod feedforward;
    pub mod stateful;
}
pub mod synapses {
    pub mod hebbian;
    pub mod release;
}
