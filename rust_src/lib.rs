//! CPU kernels of neurobench. The notebooks in `nbs/02_kernels` give the equations and the reference forms.
//!
//! The recurrences walk through time and vectorise across channels. No sum crosses from one thread's work
//! to another's, so results do not depend on the number of threads.

pub mod bank;
pub mod dropout;
mod math;
pub mod parallel;
#[cfg(feature = "python")]
mod python;
pub mod scan;
pub mod softmax;
pub mod vector;
