//! CPU kernels of neurobench. The notebooks in `nbs/02_kernels` give the equations and the reference forms.
//!
//! The recurrences walk through time and vectorise across channels. No sum crosses from one thread's work
//! to another's, so results do not depend on the number of threads.

pub mod bank;
pub mod dropout;
pub mod latch;
mod math;
pub mod parallel;
#[cfg(feature = "python")]
mod python;
#[cfg(feature = "python")]
mod python_routing;
pub mod release;
pub mod routing;
pub mod scan;
pub mod softmax;
mod synapse;
pub mod vector;
pub mod vesicles;
